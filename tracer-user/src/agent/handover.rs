//! A new period knows nothing yet. What the last one knew stands in for a while, so that alerts do not lapse.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::analysis::{ProcessReport, Report, Verdict};

const LONGEST: Duration = Duration::from_secs(600);

pub struct Handover {
    /// The last period's.
    pub report: Report,
    length: Duration,
}

impl Handover {
    pub fn new(report: Report, period: Duration) -> Self {
        Self { report, length: (period / 2).min(LONGEST) }
    }

    /// `age` is the new period's, so that a slow change of probes takes nothing away.
    pub fn is_over(&self, age: Duration) -> bool {
        age > self.length
    }

    /// Puts into the new period's report what it has not found out yet.
    pub fn fill(&self, report: &mut Report, is_alive: impl Fn(&ProcessReport) -> bool) {
        let key = |process: &ProcessReport| (process.pid, process.start_ticks);
        let live = self.report.processes.iter().filter(|process| process.ended.is_none());
        let mut unseen: BTreeMap<_, _> = live.map(|process| (key(process), process)).collect();
        for process in report.processes.iter_mut().filter(|process| process.ended.is_none()) {
            let Some(earlier) = unseen.remove(&key(process)) else { continue };
            let is_unknown = process.verdict == Verdict::Inconclusive && !process.is_climbing;
            if is_unknown || (earlier.is_suspect() && earlier.verdict < process.verdict) {
                *process = ProcessReport { rss_end_bytes: process.rss_end_bytes, ..earlier.clone() };
            }
        }
        // Before its first snapshot a period has no processes at all. One that ended between periods never comes.
        report.processes.extend(unseen.into_values().filter(|process| is_alive(process)).cloned());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::tests::trace;
    use crate::analysis::{Suppressions, Trace, report};

    /// The verdicts in a period that follows one with a leak.
    fn after_a_leak(new: &Trace, is_alive: bool) -> Vec<Verdict> {
        let of = |trace: &Trace| report(trace, &Suppressions::default());
        let mut new = of(new);
        Handover::new(of(&trace(|t| vec![t], |_| {})), LONGEST).fill(&mut new, |_| is_alive);
        new.processes.iter().map(|process| process.verdict).collect()
    }

    #[test]
    fn a_leak_stands_before_the_first_snapshot() {
        assert_eq!(after_a_leak(&Trace::default(), true), [Verdict::Leak]);
    }

    #[test]
    fn a_leak_stands_in_for_a_milder_verdict() {
        assert_eq!(after_a_leak(&trace(|_| vec![1.0], |_| {}), true), [Verdict::Leak]);
    }

    #[test]
    fn a_process_that_ended_between_periods_is_dropped() {
        assert_eq!(after_a_leak(&Trace::default(), false), []);
    }

    #[test]
    fn a_new_process_with_the_same_pid_inherits_nothing() {
        let other = trace(|_| vec![1.0], |snapshot| snapshot.processes[0].context.start_ticks = 9);
        assert_eq!(after_a_leak(&other, false), [Verdict::Stable]);
    }
}
