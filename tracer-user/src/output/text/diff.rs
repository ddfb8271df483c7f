//! The comparison of two traces: the answer, the totals, and the lines that changed.

use std::io::{self, Write};

use super::paint::{BAD, DOUBTFUL, GOOD, STRONG};
use super::words::{self, verdict_name};
use super::{printable, stack};
use crate::analysis::diff::{Change, Diff, Figures, Outcome, Side, Status};
use crate::units::{Bytes, Count, Delta, Seconds};

/// A line is shown if it has a hundredth of the growth, or changed by a hundredth of all and by this much.
const WORTH_A_ROW: u64 = 64 << 10;

pub fn write(diff: &Diff, top: usize, to: &mut dyn Write) -> io::Result<()> {
    let outcome = words::outcome_name(diff.outcome);
    let colour = match diff.outcome {
        Outcome::Fixed => GOOD,
        Outcome::Better => DOUBTFUL,
        Outcome::NotFixed | Outcome::Worse => BAD,
        Outcome::Same | Outcome::Inconclusive => STRONG,
    };
    writeln!(to, "{colour}{outcome}{colour:#}. {}\n", printable(&diff.reason))?;
    let labels = [
        "",
        "Program",
        "Verdict",
        "Growth",
        "Traced for",
        "Resident memory",
        "At its peak",
        "Retained by sites",
    ];
    let [before, after] = [("Before", &diff.before), ("After", &diff.after)].map(totals);
    let width = before.iter().map(|cell| cell.chars().count()).max().unwrap_or(0);
    for ((label, before), after) in labels.iter().zip(before).zip(after) {
        writeln!(to, "  {label:<18} {before:<width$}    {after}")?;
    }
    write_changes(diff, top, to)?;
    diff.notes.iter().try_for_each(|note| writeln!(to, "Note: {}", printable(note)))?;
    for (name, side) in [("Before", &diff.before), ("After", &diff.after)] {
        writeln!(to, "{name}: {}", words::quality(side.report))?;
    }
    Ok(())
}

fn totals((heading, side): (&str, &Side)) -> [String; 8] {
    let others = (side.processes > 1).then(|| format!(" and {}", Count(side.processes as u64 - 1, "other")));
    [
        heading.into(),
        format!("{}{}", printable(side.comm), others.unwrap_or_default()),
        verdict_name(side.verdict).into(),
        if side.growth_bytes_per_s > 0 { words::rate(side.growth_bytes_per_s) } else { "none".into() },
        Seconds(side.duration_s).to_string(),
        Delta(side.rss_growth_bytes).to_string(),
        Delta(side.peak_growth_bytes).to_string(),
        Bytes(side.retained_bytes).to_string(),
    ]
}

fn write_changes(diff: &Diff, top: usize, to: &mut dyn Write) -> io::Result<()> {
    let least = WORTH_A_ROW.max(diff.before.retained_bytes.max(diff.after.retained_bytes) / 100);
    let least_rate = diff.before.growth_bytes_per_s.max(diff.after.growth_bytes_per_s) / 100;
    let is_notable = |change: &&Change| {
        change.before.iter().chain(&change.after).any(|figures| figures.growth_bytes_per_s > least_rate)
            || (change.status != Status::Same && change.retained_change_bytes.unsigned_abs() >= least)
    };
    let notable: Vec<&Change> = diff.changes.iter().filter(is_notable).collect();
    if notable.is_empty() {
        return writeln!(to, "\nNo line changed by more than {}.\n", Bytes(least));
    }
    let rows: Vec<_> = notable
        .iter()
        .take(top)
        .map(|change| (change, [&change.before, &change.after].map(figures)))
        .collect();
    let [a, b] = [0, 1].map(|side| rows.iter().map(|(_, cells)| cells[side].len()).max().unwrap_or(0).max(6));
    writeln!(to, "\n  {:<7}  {:<a$}    {:<b$}    Where", "Change", "Before", "After")?;
    for (change, [before, after]) in rows {
        let colour = match change.status {
            Status::Gone | Status::Stopped | Status::Slower | Status::Smaller => GOOD,
            Status::Same => DOUBTFUL,
            Status::Larger | Status::Faster | Status::Started | Status::New => BAD,
        };
        let status = format!("{:?}", change.status).to_lowercase();
        writeln!(to, "  {colour}{status:<7}{colour:#}  {before:<a$}    {after:<b$}    {}", place(change))?;
    }
    if notable.len() > top {
        writeln!(to, "  and {} more (see --top)", notable.len() - top)?;
    }
    writeln!(to)
}

fn figures(figures: &Option<Figures>) -> String {
    let Some(figures) = figures else { return "-".into() };
    let size = format!("{}{}", if figures.estimated { "~" } else { "" }, Bytes(figures.retained_bytes));
    if figures.growth_bytes_per_s > 0 {
        format!("{size}, {}", words::rate(figures.growth_bytes_per_s))
    } else {
        size
    }
}

fn place(change: &Change) -> String {
    let [old, new] = [&change.before, &change.after].map(|figures| figures.as_ref()?.frame.as_deref());
    let moved = old.zip(new).and_then(|(old, new)| old.line.filter(|line| Some(*line) != new.line));
    stack::place(new.or(old))
        + &words::suffix(change.memory, change.caller.as_deref())
        + &moved.map(|line| format!(" (was line {line})")).unwrap_or_default()
}
