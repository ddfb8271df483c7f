//! Draws the terminal view. All of it fits 80 columns by 24 rows.

use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::{Line, Span, Text};
use ratatui::widgets::{Block, Borders, Paragraph, Row, Table, TableState, Wrap};

use super::view::{Level, Order, View};
use crate::analysis::{Finding, ProcessReport, TrendLine, Verdict, is_users_code};
use crate::output::text::{audit, finding, stack};
use crate::output::{printable, words};
use crate::units::{Bytes, Count, Delta};

const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
const TREND_COLUMNS: u16 = 12;
/// From this width on, a process's row has its first line too.
const WIDE: u16 = 120;
const DETAIL_ROWS: u16 = 6;

pub fn all(frame: &mut Frame, view: &mut View, has_colour: bool) {
    let detail_rows = if frame.area().height >= 3 * DETAIL_ROWS { DETAIL_ROWS } else { 0 };
    let [head, list, detail, foot] =
        Layout::vertical([Length(1), Fill(1), Length(detail_rows), Length(1)]).areas(frame.area());
    view.page = usize::from(list.height.saturating_sub(1));
    match view.level {
        Level::Processes => processes(frame, view, list),
        Level::Sites => sites(frame, view, list),
        Level::Stack => frames(frame, view, list),
    }
    heading(frame, view, head);
    let details = Paragraph::new(details(view)).wrap(Wrap { trim: false });
    frame.render_widget(
        details.block(Block::new().borders(Borders::TOP).border_style(Style::new().dim())),
        detail,
    );
    frame.render_widget(keys(view), foot);
    if !has_colour {
        frame.buffer_mut().content.iter_mut().for_each(|cell| cell.fg = Color::Reset);
    }
}

fn verdict(verdict: Verdict, text: impl Into<String>) -> Span<'static> {
    let colour = match verdict {
        Verdict::Leak => Color::Red,
        Verdict::AllocatorRetention | Verdict::GcSlack => Color::Yellow,
        Verdict::Inconclusive => Color::Reset,
        Verdict::Plateau | Verdict::Stable => Color::Green,
    };
    text.into().fg(colour).bold()
}

fn trend(line: &TrendLine) -> Line<'static> {
    let heights = line.heights(TREND_COLUMNS.into(), BARS.len() as u8 - 1);
    heights
        .iter()
        .map(|height| BARS[usize::from(*height).min(BARS.len() - 1)])
        .collect::<String>()
        .cyan()
        .into()
}

fn number(text: impl ToString) -> Line<'static> {
    Line::from(text.to_string()).right_aligned()
}

fn heading(frame: &mut Frame, view: &View, area: Rect) {
    let subject = match view.process().filter(|_| view.level != Level::Processes) {
        Some(process) => {
            words::title(process, words::has_hosts(&view.report))
                + if process.has_let_go() { ", at its peak" } else { "" }
        }
        None => match view.report.jobs.iter().find(|job| job.is_own_cause) {
            Some(job) => format!("{}: {}", words::job_title(job, false), words::job_verdict(job)),
            None => audit::summary(&view.report),
        },
    };
    let lost = view.report.quality.lost_events;
    let lost = (lost > 0).then(|| format!("{} LOST, ", Count(lost, "event")).red().bold());
    let status = Line::from_iter(
        lost.into_iter().chain([if view.is_paused { "paused" } else { &view.status }.into()]),
    );
    let [left, right] = Layout::horizontal([Fill(1), Length(status.width() as u16)]).spacing(2).areas(area);
    frame.render_widget(Line::from(vec!["leakbpf  ".bold(), subject.into()]), left);
    frame.render_widget(status, right);
}

/// Only the page with the chosen row is made, as a list can have many thousands.
fn table<T>(
    frame: &mut Frame,
    area: Rect,
    columns: Vec<(Line, ratatui::layout::Constraint)>,
    (items, chosen): (&[T], Option<usize>),
    row: impl Fn(&T) -> Vec<Line<'static>>,
) {
    let (page, chosen) = (usize::from(area.height.max(2) - 1), chosen.unwrap_or(0));
    let rows = items.iter().skip(chosen / page * page).take(page).map(|item| Row::new(row(item)));
    let (names, widths): (Vec<_>, Vec<_>) = columns.into_iter().unzip();
    let table = Table::new(rows, widths)
        .header(Row::new(names).bold().underlined())
        .row_highlight_style(Style::new().bold());
    let table = table.highlight_symbol("> ".cyan());
    frame.render_stateful_widget(table, area, &mut TableState::new().with_selected(chosen % page));
}

fn processes(frame: &mut Frame, view: &View, area: Rect) {
    let (processes, has_hosts) = (view.processes(), words::has_hosts(&view.report));
    let name =
        |process: &ProcessReport| words::verdict_name(process.verdict).trim_start_matches("ALLOCATOR ");
    let widest = processes.iter().map(|process| name(process).len()).max().unwrap_or(0).max("Verdict".len());
    let mut columns = vec![
        ("Verdict".into(), Length(widest as u16)),
        (number("Growth"), Length(11)),
        (number("Resident"), Length(8)),
        ("Trend".into(), Length(TREND_COLUMNS)),
        (number("Full in"), Length(8)),
        ("Process".into(), Fill(1)),
    ];
    columns.extend((area.width >= WIDE).then(|| ("Where".into(), Fill(1))));
    table(frame, area, columns, (&processes, view.process_position()), |process| {
        let first = process.findings.first().filter(|_| process.is_suspect());
        let host = if has_hosts { format!(" {}", process.host) } else { String::new() };
        vec![
            verdict(process.verdict, name(process)).into(),
            number(words::rate(process.climb())),
            number(Bytes(process.rss_end_bytes)),
            trend(&process.line),
            number(words::time_left(process)),
            printable(&format!("{} {}{host}", process.comm, process.pid)).into_owned().into(),
            first.map(|first| stack::place(first.frame.as_deref())).unwrap_or_default().into(),
        ]
    });
}

fn sites(frame: &mut Frame, view: &View, area: Rect) {
    let Some(process) = view.holder() else { return };
    let columns = vec![
        (number("Growth"), Length(11)),
        (number("Retained"), Length(9)),
        (number("Resident"), Length(8)),
        ("Trend".into(), Length(TREND_COLUMNS)),
        ("Where".into(), Fill(1)),
    ];
    table(frame, area, columns, (&view.findings(), view.finding_position()), |finding| {
        let mark = if process.sites_of(finding).any(|site| site.estimated) { "~" } else { "" };
        vec![
            number(words::rate(process.climb_of(finding))).red(),
            number(format!("{mark}{}", Bytes(finding.retained_bytes))),
            number(Bytes(finding.resident_bytes)),
            trend(&TrendLine::sum(process.sites_of(finding).map(|site| &site.line))),
            (stack::place(finding.frame.as_deref()) + &words::distinction(process, finding)).into(),
        ]
    });
}

fn frames(frame: &mut Frame, view: &mut View, area: Rect) {
    let Some((process, finding)) = view.holder().zip(view.finding()) else { return };
    let position = view.site % finding.sites.len();
    let site = &process.sites[finding.sites[position]];
    let rows: Vec<Line> = if view.is_unfolded {
        let room = usize::from(area.width) * 2 / 3;
        let row = |found: &std::sync::Arc<crate::stacks::Frame>| {
            let (name, place) = (stack::shorten(&found.function), stack::location(found));
            let line = Line::from(format!("{:room$.room$}  {}", printable(&name), printable(&place)));
            if is_users_code(found) { line.bold() } else { line.dim() }
        };
        site.stack.iter().map(row).chain(site.truncated.then(|| stack::CUT.into())).collect()
    } else {
        stack::lines(&site.stack, site.truncated).into_iter().map(Line::from).collect()
    };
    let first = view.first_frame.min(rows.len().saturating_sub(view.page));
    let title = format!(
        "Stack {} of {}: {} in {}",
        position + 1,
        finding.sites.len(),
        Bytes(site.retained_bytes),
        finding::threads(&[site])
    );
    frame.render_widget(
        Text::from_iter(
            [Line::from(title.bold().underlined())].into_iter().chain(rows.into_iter().skip(first)),
        ),
        area,
    );
    view.first_frame = first;
}

fn about_finding(process: &ProcessReport, found: &Finding) -> Vec<Line<'static>> {
    let sites: Vec<_> = process.sites_of(found).collect();
    let place = stack::place(found.frame.as_deref()).bold();
    let figures = format!(": {}", finding::figures(found, &sites, process.peak.rss_bytes));
    let caveat = finding::caveat(sites[0]).map(|caveat| format!("Note: {caveat}.").dim().into());
    [Line::from(vec![place, figures.into()])].into_iter().chain(caveat).collect()
}

fn details(view: &View) -> Text<'static> {
    let Some(process) = view.process() else {
        return if view.search.is_empty() { "No process yet." } else { "No process matches." }.into();
    };
    let name = verdict(process.verdict, words::verdict(process));
    let mut lines = vec![Line::from(vec![name, format!(". {}", words::explanation(process)).into()])];
    if view.level == Level::Processes {
        let parts = words::CATEGORIES.iter().zip(process.growth.parts());
        let parts: Vec<String> = parts
            .filter(|(_, bytes)| bytes.abs() >= 1 << 18)
            .map(|(name, bytes)| format!("{} {name}", Delta(bytes)))
            .collect();
        lines.extend(words::ending(process).map(Line::from));
        lines.extend((!parts.is_empty()).then(|| parts.join("; ").into()));
        let first =
            process.telling().findings.first().filter(|_| process.is_suspect() || process.has_let_go());
        lines.extend(first.into_iter().flat_map(|first| about_finding(process.telling(), first)));
    } else {
        let nothing = if view.search.is_empty() { words::no_sites(process) } else { "No line matches." };
        lines.extend(
            view.finding().map_or(vec![nothing.into()], |found| about_finding(process.telling(), found)),
        );
    }
    lines.extend(
        process.advice.iter().chain(&process.notes).map(|text| printable(text).into_owned().dim().into()),
    );
    lines.into()
}

fn keys(view: &View) -> Line<'static> {
    let search = printable(&view.search).into_owned();
    if view.is_typing {
        return Line::from(vec!["/".bold(), search.into(), " ".reversed()]);
    }
    let order = match view.order {
        Order::Suspicion => "sort: suspicion",
        Order::Growth => "sort: growth",
        Order::Size => "sort: size",
    };
    let keys = [
        (view.level == Level::Processes, "Enter", "sites"),
        (view.level == Level::Sites, "Enter", "stack"),
        (view.level == Level::Stack, "↑↓", "scroll"),
        (view.level == Level::Stack, "n", "next"),
        (view.level == Level::Stack, "f", if view.is_unfolded { "fold" } else { "all frames" }),
        (view.level != Level::Processes, "Esc", "back"),
        (view.level != Level::Stack, "s", order),
        (view.level != Level::Stack, "/", if search.is_empty() { "find" } else { &search }),
        (view.is_live, "Space", if view.is_paused { "go on" } else { "pause" }),
        (true, "q", "quit"),
    ];
    let shown = keys.into_iter().filter(|(is_shown, ..)| *is_shown);
    shown.flat_map(|(_, key, effect)| [key.bold().cyan(), format!(" {effect}  ").into()]).collect()
}
