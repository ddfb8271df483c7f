//! What the page's scripts are given. `model.js` describes the same types.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde::Serialize;

use crate::analysis::{self, NodeStatus, ProcessReport, Report, TrendLine, Verdict, is_users_code};
use crate::output::text::{account, audit, finding, stack};
use crate::output::{Style, Weight, limits, printable, shares, words};
use crate::stacks::{self, is_in_runtime};

/// The charts of all processes together have at most about this many points, and the suspects' have all theirs.
const MAX_MOMENTS: usize = 100_000;
const FEWEST_MOMENTS: usize = 8;
const FULL_CHARTS: usize = 50;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Page {
    quality: String,
    is_incomplete: bool,
    summary: String,
    categories: [&'static str; 6],
    weight: Option<usize>,
    split: Option<usize>,
    processes: Vec<Process>,
    jobs: Vec<Job>,
    causes: Vec<Cause>,
    troubles: Vec<(String, String)>,
    frames: Vec<Frame>,
    /// Stacks share their outer frames. Each node has its caller's position, or -1, and its frame's.
    parents: Vec<i64>,
    frame_of: Vec<usize>,
}

#[derive(Serialize)]
struct Frame {
    name: String,
    short: String,
    place: String,
    path: String,
    owner: &'static str,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Job {
    title: String,
    verdict: Verdict,
    verdict_name: &'static str,
    rate: i64,
    reason: String,
    total: String,
    is_own_cause: bool,
}

#[derive(Serialize)]
struct Cause {
    place: String,
    details: String,
    verdict: Verdict,
    processes: Vec<usize>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Process {
    title: String,
    host: String,
    verdict: Verdict,
    verdict_name: &'static str,
    explanation: String,
    ending: Option<String>,
    is_suspect: bool,
    is_outlier: bool,
    rate: i64,
    rss: u64,
    time_left: String,
    line: String,
    limit: Option<u64>,
    limit_name: &'static str,
    limit_group: Option<String>,
    machine: u64,
    before: [i64; 6],
    growth: [i64; 6],
    remarks: Vec<String>,
    advice: Option<String>,
    notes: Vec<String>,
    /// Milliseconds, and then the bytes of each category, and those outside RSS.
    timeline: Vec<Vec<u64>>,
    threads: Vec<String>,
    findings: Vec<Finding>,
    no_sites: &'static str,
    /// Then the findings are those of its peak.
    has_let_go: bool,
    shares: Vec<Share>,
    peak_shares: Vec<Share>,
}

/// The stack, the thread, the finding or -1, and the amount of each weight.
type Share = (usize, usize, i64, [u64; 4]);

#[derive(Serialize)]
struct Finding {
    place: String,
    figures: String,
    caveat: Option<&'static str>,
    estimated: bool,
    distinction: String,
    rate: i64,
    line: String,
}

/// `None` is the mark of a cut stack.
#[derive(Default)]
struct Tree<'a> {
    frames: FxHashMap<Option<&'a stacks::Frame>, usize>,
    by_address: FxHashMap<*const stacks::Frame, usize>,
    nodes: FxHashMap<(i64, usize), usize>,
}

impl<'a> Tree<'a> {
    fn frame(&mut self, frame: Option<&'a stacks::Frame>) -> usize {
        *self.by_address.entry(frame.map_or(std::ptr::null(), std::ptr::from_ref)).or_insert_with(|| {
            let count = self.frames.len();
            *self.frames.entry(frame).or_insert(count)
        })
    }

    /// The node of a stack's innermost frame.
    fn node(&mut self, stack: &'a [Arc<stacks::Frame>], is_cut: bool) -> usize {
        let mark = (is_cut || stack.is_empty()).then_some(None);
        mark.into_iter().chain(stack.iter().rev().map(|frame| Some(&**frame))).fold(-1, |parent, frame| {
            let (frame, count) = (self.frame(frame), self.nodes.len());
            *self.nodes.entry((parent, frame)).or_insert(count) as i64
        }) as usize
    }
}

/// The keys in the order of their values.
fn in_order<K>(positions: FxHashMap<K, usize>) -> impl Iterator<Item = K> {
    let mut pairs: Vec<(K, usize)> = positions.into_iter().collect();
    pairs.sort_unstable_by_key(|(_, position)| *position);
    pairs.into_iter().map(|(key, _)| key)
}

fn text(name: &str) -> String {
    printable(name).into_owned()
}

/// A character for each height, from `0` up.
fn line(line: &TrendLine) -> String {
    line.heights(32, 40).into_iter().map(|height| char::from(b'0' + height.min(40))).collect()
}

fn frame(frame: Option<&stacks::Frame>) -> Frame {
    let unknown = stacks::Frame { function: shares::CUT.into(), ..stacks::Frame::default() };
    let owner = match frame {
        None => "mark",
        Some(frame) if is_users_code(frame) => "own",
        Some(frame) if is_in_runtime(frame) => "runtime",
        Some(_) => "library",
    };
    let frame = frame.unwrap_or(&unknown);
    Frame {
        name: text(&frame.function),
        short: text(&stack::shorten(&frame.function)),
        place: text(&stack::location(frame)),
        path: text(frame.file.as_deref().or(frame.module.as_deref()).unwrap_or_default()),
        owner,
    }
}

pub fn page(report: &Report, style: Style) -> Page {
    let (mut tree, has_hosts) = (Tree::default(), words::has_hosts(report));
    let room = (MAX_MOMENTS / report.processes.len().max(1)).max(FEWEST_MOMENTS);
    let processes = report.processes.iter().enumerate().map(|(rank, found)| {
        let moments = if rank < FULL_CHARTS { usize::MAX } else { room };
        process(found, words::title(found, has_hosts), moments, &mut tree)
    });
    let processes = processes.collect();
    let cause = |cause: &analysis::Cause| Cause {
        place: stack::place(cause.frame.as_deref()),
        details: text(&audit::describe(cause, report)),
        verdict: cause.verdict,
        processes: cause.processes.clone(),
    };
    let (parents, frame_of) = in_order(tree.nodes).unzip();
    Page {
        quality: words::quality(report),
        is_incomplete: report.nodes.iter().any(|node| node.status != NodeStatus::Ok),
        summary: audit::summary(report),
        jobs: report
            .jobs
            .iter()
            .map(|job| Job {
                title: words::job_title(job, words::has_hosts(report)),
                verdict: job.verdict,
                verdict_name: words::verdict_name(job.verdict),
                rate: job.growth_bytes_per_s,
                reason: printable(&job.reason).into_owned(),
                total: words::job_total(job),
                is_own_cause: job.is_own_cause,
            })
            .collect(),
        categories: words::CATEGORIES,
        weight: style.weight.map(|weight| weight as usize),
        split: style.split.map(|split| split as usize),
        processes,
        causes: report.causes.iter().map(cause).collect(),
        troubles: audit::notable_nodes(report),
        frames: in_order(tree.frames).map(frame).collect(),
        parents,
        frame_of,
    }
}

fn process<'a>(process: &'a ProcessReport, title: String, moments: usize, tree: &mut Tree<'a>) -> Process {
    let (telling, mut threads) = (process.telling(), FxHashMap::default());
    let [shares, peak_shares] = [process, shares::source(process, Weight::Peak)].map(|state| {
        let mut finding_of = vec![-1; state.sites.len()];
        for (position, finding) in (0..).zip(&state.findings) {
            finding.sites.iter().for_each(|site| finding_of[*site] = position);
        }
        let share = |share: shares::Share<'a>| {
            let count = threads.len();
            let thread = *threads.entry(text(&share.thread_name())).or_insert(count);
            (
                tree.node(share.stack, share.is_cut),
                thread,
                share.site.map_or(-1, |site| finding_of[site]),
                share.amounts,
            )
        };
        shares::of(state).map(share).collect()
    });
    let limit = process.lowest_limit();
    Process {
        title,
        host: text(&process.host),
        verdict: process.verdict,
        verdict_name: words::verdict_name(process.verdict),
        explanation: words::explanation(process),
        ending: words::ending(process),
        is_suspect: process.is_suspect(),
        is_outlier: process.outlier,
        rate: process.climb(),
        rss: process.rss_end_bytes,
        time_left: words::time_left(process),
        line: line(&process.line),
        limit: limit.map(|limit| limit.limit_bytes),
        limit_name: limit.map_or("", |limit| limits::name(limit.kind)),
        limit_group: limit.and_then(|limit| limit.scope.as_deref()).map(text),
        machine: process.machine.memory_bytes,
        before: process.before_trace.parts(),
        growth: process.growth.parts(),
        remarks: account::remarks(process).collect(),
        advice: process.advice.as_deref().map(text),
        notes: process.notes.iter().map(|note| text(note)).collect(),
        timeline: timeline(process, moments),
        threads: in_order(threads).collect(),
        findings: telling.findings.iter().map(|found| describe(found, telling)).collect(),
        no_sites: words::no_sites(process),
        has_let_go: process.has_let_go(),
        peak_shares,
        shares,
    }
}

fn timeline(process: &ProcessReport, most: usize) -> Vec<Vec<u64>> {
    let (count, step) = (process.timeline.len(), process.timeline.len().div_ceil(most).max(1));
    let kept =
        process.timeline.iter().enumerate().filter(|(index, _)| index % step == 0 || index + 1 == count);
    kept.map(|(_, moment)| {
        let values = [moment.seconds * 1e3].into_iter().chain(moment.resident).chain([moment.outside_rss]);
        values.map(|value| value.round() as u64).collect()
    })
    .collect()
}

fn describe(found: &analysis::Finding, process: &ProcessReport) -> Finding {
    let sites: Vec<_> = process.sites_of(found).collect();
    Finding {
        place: stack::place(found.frame.as_deref()),
        figures: finding::figures(found, &sites, process.peak.rss_bytes),
        caveat: finding::caveat(sites[0]),
        estimated: sites.iter().any(|site| site.estimated),
        rate: process.climb_of(found),
        distinction: words::distinction(process, found),
        line: line(&TrendLine::sum(sites.iter().map(|site| &site.line))),
    }
}
