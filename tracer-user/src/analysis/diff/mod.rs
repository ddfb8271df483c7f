//! Compares two reports: did the change mend the growth? Serialized, these types are the JSON output of `diff`.
//!
//! Traces differ in length, so rates decide wherever something grows, and sizes only where nothing does.

mod matching;
mod outcome;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Serialize;

pub use matching::lasting_name;
pub use outcome::{Outcome, Side};

use super::{Report, SCHEMA};
use crate::ledger::Memory;
use crate::stacks::Frame;

/// Two runs of one program differ by this much for no reason.
const SAME_FACTOR: f64 = 1.25;
const SAME_BYTES: u64 = 64 << 10;

#[derive(Serialize)]
pub struct Diff<'a> {
    pub schema: u32,
    pub outcome: Outcome,
    pub reason: String,
    /// Why the two may not be comparable.
    pub notes: Vec<String>,
    pub before: Side<'a>,
    pub after: Side<'a>,
    /// The largest change first.
    pub changes: Vec<Change>,
}

#[derive(Debug, Serialize)]
pub struct Change {
    pub status: Status,
    pub memory: Memory,
    /// Where several functions lead to the line, the one under which it changed the most.
    pub caller: Option<String>,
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
    /// The rate and the retained bytes, by the function that leads to the line.
    #[serde(skip)]
    callers: BTreeMap<String, (i64, i64)>,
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
    let (outcome, reason) = outcome::judge(&before, &after, &changes);
    Diff { schema: SCHEMA, outcome, reason, notes: outcome::notes(&before, &after), before, after, changes }
}

impl Diff<'_> {
    /// The length of the shorter trace, if sizes at their ends cannot be compared.
    pub fn common_seconds(&self) -> Option<f64> {
        outcome::common_seconds(&self.before, &self.after)
    }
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
    let mut callers = new.callers.clone();
    for (name, (rate, bytes)) in &old.callers {
        let entry = callers.entry(name.clone()).or_default();
        *entry = (entry.0 - rate, entry.1 - bytes);
    }
    let has_several = callers.len() > 1;
    let caller =
        callers.into_iter().max_by_key(|(_, (rate, bytes))| (rate.abs(), bytes.abs())).map(|(name, _)| name);
    Change {
        status,
        memory,
        caller: caller.filter(|name| has_several && !name.is_empty() && status != Status::Same),
        retained_change_bytes: new.retained_bytes as i64 - old.retained_bytes as i64,
        growth_change_bytes_per_s: new.growth_bytes_per_s - old.growth_bytes_per_s,
        before,
        after,
    }
}
