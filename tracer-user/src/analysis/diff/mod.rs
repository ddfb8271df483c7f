//! Compares two reports: did the change mend the growth? Serialized, these types are the JSON output of `diff`.
//!
//! Traces differ in length, so rates decide wherever something grows, and sizes only where nothing does.

mod matching;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::sync::Arc;

use serde::Serialize;

pub use matching::lasting_name;

use super::{ProcessReport, Report, SCHEMA, Verdict};
use crate::ledger::Memory;
use crate::stacks::Frame;
use crate::units::{Bytes, Seconds};

/// Two runs of one program differ by this much for no reason.
const SAME_FACTOR: f64 = 1.25;
const SAME_BYTES: u64 = 64 << 10;
/// A trace clears a program only if the old growth would have come to this much in it.
const TELLING_BYTES: f64 = 1024.0 * 1024.0;

#[derive(Serialize)]
pub struct Diff<'a> {
    pub schema: u32,
    pub outcome: Outcome,
    pub reason: String,
    pub before: Side<'a>,
    pub after: Side<'a>,
    /// The largest change first.
    pub changes: Vec<Change>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Fixed,
    Better,
    NotFixed,
    Worse,
    NoGrowth,
    Inconclusive,
}

#[derive(Serialize)]
pub struct Side<'a> {
    /// Of the likeliest cause.
    pub verdict: Verdict,
    pub comm: &'a str,
    pub processes: usize,
    pub duration_s: f64,
    /// The rest are sums over the processes.
    pub growth_bytes_per_s: i64,
    pub rss_growth_bytes: i64,
    pub retained_bytes: u64,
    pub lost_events: u64,
    #[serde(skip)]
    pub report: &'a Report,
}

#[derive(Debug, Serialize)]
pub struct Change {
    pub status: Status,
    pub memory: Memory,
    pub before: Option<Figures>,
    pub after: Option<Figures>,
    pub retained_change_bytes: i64,
    pub growth_change_bytes_per_s: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Gone,
    Stopped,
    Slower,
    Smaller,
    Same,
    Larger,
    Faster,
    Started,
    New,
}

/// What one line holds in all of a report's processes.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Figures {
    pub frame: Option<Arc<Frame>>,
    pub retained_bytes: u64,
    pub resident_bytes: u64,
    pub count: u64,
    pub growth_bytes_per_s: i64,
    pub estimated: bool,
}

impl<'a> Side<'a> {
    fn of(report: &'a Report) -> Self {
        let (processes, first) = (&report.processes, report.processes.first());
        let sum = |value: fn(&ProcessReport) -> i64| processes.iter().map(value).sum::<i64>();
        Self {
            verdict: first.map_or(Verdict::Inconclusive, |first| first.verdict),
            comm: first.map_or("", |first| &first.comm),
            processes: processes.len(),
            duration_s: report.duration_s,
            growth_bytes_per_s: sum(ProcessReport::climb),
            rss_growth_bytes: sum(|process| process.rss_end_bytes as i64 - process.rss_start_bytes as i64),
            retained_bytes: processes
                .iter()
                .flat_map(|found| &found.sites)
                .map(|site| site.retained_bytes)
                .sum(),
            lost_events: report.quality.lost_events,
            report,
        }
    }

    fn has_problem(&self) -> bool {
        self.verdict < Verdict::Plateau
    }

    /// Beside a problem, a short-lived helper that says nothing does not count.
    fn doubt(&self) -> Option<&'a str> {
        let is_lasting = |process: &&ProcessReport| process.duration_s >= self.duration_s / 2.0;
        let mut lasting = self.report.processes.iter().filter(is_lasting).peekable();
        let is_empty = lasting.peek().is_none();
        let unclear = lasting.find(|process| process.verdict == Verdict::Inconclusive);
        let reason = unclear.map(|process| process.reason.as_str());
        reason.or(is_empty.then_some("No process lasted for half of it.")).filter(|_| !self.has_problem())
    }

    /// How bad its problem is: the rate, or where it has stopped, the size.
    fn severity(&self, other: &Self) -> f64 {
        let are_growing = self.growth_bytes_per_s > 0 || other.growth_bytes_per_s > 0;
        (if are_growing { self.growth_bytes_per_s } else { self.rss_growth_bytes }) as f64
    }
}

pub fn compare<'a>(before: &'a Report, after: &'a Report) -> Diff<'a> {
    let mut changes: Vec<Change> = matching::pairs(before, after).into_iter().map(change).collect();
    changes.sort_by_key(|change| {
        let resident = |figures: &Option<Figures>| figures.as_ref().map_or(0, |found| found.resident_bytes);
        let sizes = (
            change.growth_change_bytes_per_s.abs(),
            resident(&change.before).abs_diff(resident(&change.after)),
        );
        (change.status == Status::Same && !change.is_growing(), Reverse(sizes))
    });
    let (before, after) = (Side::of(before), Side::of(after));
    let (outcome, reason) = judge(&before, &after);
    Diff { schema: SCHEMA, outcome, reason, before, after, changes }
}

impl Change {
    pub fn is_growing(&self) -> bool {
        self.before.iter().chain(&self.after).any(|figures| figures.growth_bytes_per_s > 0)
    }
}

/// Picks what stands for less, about the same, or more.
fn by_ratio<T>(before: f64, after: f64, [less, same, more]: [T; 3]) -> T {
    if after * SAME_FACTOR < before {
        less
    } else if after > before * SAME_FACTOR {
        more
    } else {
        same
    }
}

fn change((memory, before, after): (Memory, Option<Figures>, Option<Figures>)) -> Change {
    let [old, new] = [&before, &after].map(|figures| figures.clone().unwrap_or_default());
    let status = match (old.growth_bytes_per_s, new.growth_bytes_per_s) {
        _ if after.is_none() => Status::Gone,
        _ if before.is_none() => Status::New,
        (1.., ..=0) => Status::Stopped,
        (..=0, 1..) => Status::Started,
        (old @ 1.., new) => by_ratio(old as f64, new as f64, [Status::Slower, Status::Same, Status::Faster]),
        _ if old.retained_bytes.abs_diff(new.retained_bytes) < SAME_BYTES => Status::Same,
        _ => by_ratio(
            old.retained_bytes as f64,
            new.retained_bytes as f64,
            [Status::Smaller, Status::Same, Status::Larger],
        ),
    };
    Change {
        status,
        memory,
        retained_change_bytes: new.retained_bytes as i64 - old.retained_bytes as i64,
        growth_change_bytes_per_s: new.growth_bytes_per_s - old.growth_bytes_per_s,
        before,
        after,
    }
}

fn judge(before: &Side, after: &Side) -> (Outcome, String) {
    let problem = |side: &Side| {
        let name = match side.verdict {
            Verdict::AllocatorRetention => "allocator retention",
            Verdict::GcSlack => "build-up of garbage",
            _ => "leak",
        };
        match side.growth_bytes_per_s {
            rate @ 1.. => format!("{name} of {}/s", Bytes(rate as u64)),
            _ => name.to_owned(),
        }
    };
    let (old, new) = (problem(before), problem(after));
    if let Some(reason) = after.doubt() {
        return (Outcome::Inconclusive, format!("The new trace has no verdict. {reason}"));
    }
    if before.doubt().is_some() {
        let now = if after.has_problem() { format!("has a {new}") } else { "does not keep growing".into() };
        return (Outcome::Inconclusive, format!("The old trace has no verdict. The new one {now}."));
    }
    let telling_s = TELLING_BYTES / before.growth_bytes_per_s as f64;
    match (before.has_problem(), after.has_problem()) {
        (false, false) => (Outcome::NoGrowth, "Memory keeps growing in neither trace.".into()),
        (false, true) => (Outcome::Worse, format!("The {new} is new.")),
        (true, false)
            if before.growth_bytes_per_s > 0 && after.duration_s < telling_s.min(before.duration_s * 0.9) =>
        {
            let remedy = format!("trace it for {} or more", Seconds(telling_s.min(before.duration_s)));
            (Outcome::Inconclusive, format!("The new trace is too short to show a {old}; {remedy}."))
        }
        (true, false) => (Outcome::Fixed, format!("The {old} is gone.")),
        (true, true) => {
            let outcomes = [Outcome::Better, Outcome::NotFixed, Outcome::Worse];
            let outcome = by_ratio(before.severity(after), after.severity(before), outcomes);
            (outcome, format!("There is still a problem: {new}, where it was {old}."))
        }
    }
}
