//! Decides whether a change has mended a program. It says so only if the new trace could have shown otherwise.

use serde::Serialize;

use super::{Change, by_ratio};
use crate::analysis::{Ended, ProcessReport, Report, Verdict};
use crate::units::{Bytes, Seconds};

/// The old growth must have had time to come to this much in the new trace, and for at least so long.
const TELLING_BYTES: f64 = 1024.0 * 1024.0;
const TELLING_SECONDS: f64 = 3.0;
/// Peaks that are closer are the same.
const NOTABLE_BYTES: u64 = 4 << 20;
const CRASHES: [i32; 5] = [libc::SIGSEGV, libc::SIGABRT, libc::SIGBUS, libc::SIGILL, libc::SIGFPE];

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Fixed,
    Better,
    NotFixed,
    Worse,
    Same,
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
    pub peak_growth_bytes: i64,
    pub retained_bytes: u64,
    pub lost_events: u64,
    #[serde(skip)]
    pub report: &'a Report,
}

impl<'a> Side<'a> {
    pub(super) fn of(report: &'a Report) -> Self {
        let processes = &report.processes;
        let first = processes.iter().find(|process| process.is_suspect()).or_else(|| lasting(report).next());
        let sum = |value: fn(&ProcessReport) -> i64| processes.iter().map(value).sum::<i64>();
        let sites = processes.iter().flat_map(|process| &process.telling().sites);
        let verdict = first.map_or(Verdict::Inconclusive, |first| first.verdict);
        let job = report.jobs.iter().find(|job| job.is_own_cause && job.verdict < verdict);
        Self {
            verdict: job.map_or(verdict, |job| job.verdict),
            comm: job
                .map(|job| &job.comm)
                .or(first.or(processes.first()).map(|first| &first.comm))
                .map_or("", String::as_str),
            processes: processes.len(),
            duration_s: report.duration_s,
            growth_bytes_per_s: job.map_or_else(|| sum(ProcessReport::climb), |job| job.growth_bytes_per_s),
            rss_growth_bytes: sum(|process| process.rss_end_bytes as i64 - process.rss_start_bytes as i64),
            peak_growth_bytes: lasting(report)
                .map(|process| process.peak.rss_bytes as i64 - process.rss_start_bytes as i64)
                .sum(),
            retained_bytes: sites.map(|site| site.retained_bytes).sum(),
            lost_events: report.quality.lost_events,
            report,
        }
    }

    fn has_problem(&self) -> bool {
        self.verdict < Verdict::Plateau
    }

    fn problem(&self) -> String {
        let name = match self.verdict {
            Verdict::AllocatorRetention => "allocator retention",
            Verdict::GcSlack => "build-up of garbage",
            _ => "leak",
        };
        match self.growth_bytes_per_s {
            rate @ 1.. => format!("{name} of {}/s", Bytes(rate as u64)),
            _ => name.to_owned(),
        }
    }

    /// It did all its work, so its peak can be compared whatever its length and its verdict.
    fn is_whole_run(&self) -> bool {
        lasting(self.report).next().is_some()
            && lasting(self.report).all(|process| process.exit_code == Some(0))
    }

    fn doubt(&self) -> Option<&'a str> {
        let unclear = lasting(self.report).find(|process| process.verdict == Verdict::Inconclusive);
        let nothing = lasting(self.report).next().is_none().then_some("No process lasted for half of it.");
        unclear.map(|process| process.reason.as_str()).or(nothing).filter(|_| !self.has_problem())
    }

    /// How long another trace must be to show this one's growth, which may have begun late.
    fn telling_seconds(&self) -> f64 {
        let Some(first) = self.report.processes.first().filter(|_| self.growth_bytes_per_s > 0) else {
            return self.duration_s / 2.0;
        };
        let growing = first.findings.iter().filter(|finding| first.climb_of(finding) > 0);
        let (bytes, rate) = growing.fold((0, 0), |(bytes, rate), found| {
            (bytes + found.resident_bytes, rate + found.growth_bytes_per_s)
        });
        let began = (self.duration_s - bytes as f64 / rate.max(1) as f64).max(0.0);
        (1.5 * began + TELLING_SECONDS.max(TELLING_BYTES / self.growth_bytes_per_s as f64))
            .min(0.9 * self.duration_s)
    }
}

/// A short-lived helper says nothing, and does not count.
fn lasting(report: &Report) -> impl Iterator<Item = &ProcessReport> {
    report.processes.iter().filter(|process| process.duration_s >= report.duration_s / 2.0)
}

pub fn common_seconds(before: &Side, after: &Side) -> Option<f64> {
    let are_whole =
        before.is_whole_run() && after.is_whole_run() && !(before.has_problem() && after.has_problem());
    (!are_whole && by_ratio(before.duration_s, after.duration_s, [true, false, true]))
        .then(|| before.duration_s.min(after.duration_s))
}

pub fn notes(before: &Side, after: &Side) -> Vec<String> {
    let sees_heap = |side: &Side| side.report.mode != "pages";
    let notes = [
        (before.comm != after.comm)
            .then(|| format!("the programs have different names, {} and {}.", before.comm, after.comm)),
        common_seconds(before, after)
            .map(|_| "the traces differ in length, so compare rates and not sizes.".into()),
        (before.report.filter != after.report.filter || sees_heap(before) != sees_heap(after)).then(|| {
            "the traces differ in their filters or modes, so a line can seem gone or new for that alone."
                .into()
        }),
    ];
    notes.into_iter().flatten().collect()
}

pub fn judge(before: &Side, after: &Side, changes: &[Change]) -> (Outcome, String) {
    let unclear = |reason: String| (Outcome::Inconclusive, reason);
    let has_crashed =
        |process: &ProcessReport| process.signal.is_some_and(|signal| CRASHES.contains(&signal.into()));
    let was_killed =
        |side: &Side| side.report.processes.iter().any(|process| process.ended == Some(Ended::OomKill));
    if was_killed(after) {
        let outcome =
            if was_killed(before) || before.has_problem() { Outcome::NotFixed } else { Outcome::Worse };
        return (outcome, "The new run was killed for lack of memory.".into());
    }
    if !after.has_problem() && lasting(after.report).any(has_crashed) {
        return unclear(format!("The new run crashed after {}.", Seconds(after.duration_s)));
    }
    let are_whole = before.is_whole_run() && after.is_whole_run();
    let has_problem = before.has_problem() || after.has_problem();
    match (before.doubt(), after.doubt()) {
        (Some(_), _) | (_, Some(_)) if are_whole => by_peaks(before, after),
        (_, Some(reason)) => unclear(format!("The new trace has no verdict. {reason}")),
        (Some(reason), _) => unclear(format!("The old trace has no verdict. {reason}")),
        _ if !has_problem => by_peaks(before, after),
        _ if !before.has_problem() => (Outcome::Worse, format!("The {} is new.", after.problem())),
        _ if !after.has_problem() => without_the_problem(before, after, changes),
        _ => {
            let are_growing = before.growth_bytes_per_s > 0 || after.growth_bytes_per_s > 0;
            let [old, new] = [before, after]
                .map(|side| if are_growing { side.growth_bytes_per_s } else { side.rss_growth_bytes });
            let outcome =
                by_ratio(old as f64, new as f64, [Outcome::Better, Outcome::NotFixed, Outcome::Worse]);
            (outcome, format!("Before: {}. Now: {}.", before.problem(), after.problem()))
        }
    }
}

fn by_peaks(before: &Side, after: &Side) -> (Outcome, String) {
    let [old, new] = [before, after].map(|side| side.peak_growth_bytes.max(0) as u64);
    let outcome = by_ratio(old as f64, new as f64, [Outcome::Better, Outcome::Same, Outcome::Worse]);
    let reason = format!("At its peak it has grown by {}, where it had by {}.", Bytes(new), Bytes(old));
    match outcome {
        _ if old.abs_diff(new) < NOTABLE_BYTES => (Outcome::Same, reason),
        Outcome::Better if common_seconds(before, after) == Some(after.duration_s) => {
            (Outcome::Inconclusive, format!("{reason} But the new trace is shorter."))
        }
        outcome => (outcome, reason),
    }
}

fn without_the_problem(before: &Side, after: &Side, changes: &[Change]) -> (Outcome, String) {
    let problem = before.problem();
    if after.duration_s < before.telling_seconds() {
        let remedy = format!("trace it for {} or more", Seconds(before.telling_seconds().ceil()));
        return (
            Outcome::Inconclusive,
            format!("The new trace is too short to show the {problem}; {remedy}."),
        );
    }
    // It is too little for a verdict, but it is on a line that was known to leak.
    let rates = changes.iter().filter_map(|change| {
        Some([change.before.as_ref()?, change.after.as_ref()?].map(|found| found.growth_bytes_per_s))
    });
    let rest: i64 = rates.filter(|[old, _]| *old > before.growth_bytes_per_s / 10).map(|[_, new]| new).sum();
    match by_peaks(before, after) {
        _ if rest > 0 => (Outcome::Better, format!("The {problem} has slowed to {}/s.", Bytes(rest as u64))),
        (Outcome::Worse, peaks) if after.peak_growth_bytes > 2 * before.peak_growth_bytes => {
            (Outcome::Worse, format!("The {problem} is gone, but it takes more memory. {peaks}"))
        }
        _ => (Outcome::Fixed, format!("The {problem} is gone.")),
    }
}
