//! Judges a process together with its descendants. A job can grow while each of its processes is flat.

use serde::{Deserialize, Serialize};

use super::history::MAX_SAMPLES;
use super::trend::{self, Point, Trend};
use super::verdict::{NOISE, NOTABLE};
use super::{JobReport, ProcessReport, Shape, Verdict};
use crate::ledger::{JobSnapshot, Time};
use crate::units::Bytes;

/// One process more or less is a command that happens to be running.
const PROCESS_NOISE: f64 = 1.5;

/// Recordings store it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobHistory {
    latest: JobSnapshot,
    /// Of the times at which it had a process.
    samples: Vec<JobSample>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
struct JobSample {
    time: Time,
    processes: u32,
    resident: u64,
    committed: u64,
}

impl JobHistory {
    pub fn new(latest: JobSnapshot) -> Self {
        Self { latest, samples: Vec::new() }
    }

    pub fn absorb(&mut self, latest: JobSnapshot) {
        let JobSnapshot { time, processes, resident, committed, .. } = latest;
        let has_descendants = self.latest.has_descendants || latest.has_descendants;
        self.latest = JobSnapshot { has_descendants, ..latest };
        if processes > 0 {
            self.samples.push(JobSample { time, processes, resident, committed });
        }
        if self.samples.len() > MAX_SAMPLES {
            let gap =
                |index: &usize| self.samples[index + 1].time.0.saturating_sub(self.samples[index - 1].time.0);
            let densest = (1..MAX_SAMPLES).min_by_key(gap).unwrap_or(1);
            self.samples.remove(densest);
        }
    }

    pub fn is_sound(&self) -> bool {
        self.samples.len() <= MAX_SAMPLES && self.samples.is_sorted_by_key(|sample| sample.time)
    }

    fn series(&self, value: fn(&JobSample) -> f64) -> Vec<Point> {
        self.samples.iter().map(|sample| (sample.time.seconds(), value(sample))).collect()
    }

    /// `processes` are those of the whole trace. A process that has had no descendants is no job.
    pub fn report(&self, host: &str, processes: &[ProcessReport]) -> Option<JobReport> {
        let job = Some(&self.latest).filter(|job| job.has_descendants)?;
        let (first, last) = (self.samples.first()?, self.samples.last()?);
        let members: Vec<_> = processes.iter().filter(|process| process.job == Some(job.pid)).collect();
        let suppressed = members.iter().flat_map(|process| &process.sites).filter(|site| site.suppressed);
        let suppressed_rate: i64 = suppressed.map(|site| site.growth_bytes_per_s.max(0)).sum();
        let committed = self.series(|sample| sample.committed as f64);
        let total = trend::classify(&committed, NOISE);
        let count = trend::classify(&self.series(|sample| sample.processes.into()), PROCESS_NOISE);

        let living = || members.iter().filter(|process| process.ended.is_none());
        let members_rate = living().map(|process| process.climb() as f64).sum::<f64>();
        let is_unexplained = total.is_growing()
            && total.rise >= NOTABLE
            && members_rate + (suppressed_rate as f64) < total.rate / 2.0;
        let suspects =
            members.iter().filter(|process| process.verdict < Verdict::Plateau || process.is_climbing);
        let worst = suspects.min_by_key(|process| (process.verdict, -process.growth_bytes_per_s));
        let worst = worst.filter(|worst| worst.verdict == Verdict::Leak || !is_unexplained);

        // A job that has finished its work has ended its workers too.
        let has_finished = living().next().is_none()
            && members.iter().any(|process| process.pid == job.pid && process.exit_code == Some(0));
        let piles_up = is_unexplained && count.is_growing() && !has_finished;
        let (verdict, reason) = match worst {
            _ if piles_up => (
                Verdict::Leak,
                format!(
                    "Its processes pile up, from {} to {}.{} End each one and wait for it when its work is done, or \
                     use a pool of a fixed size.",
                    first.processes,
                    last.processes,
                    commonest(living().copied()).unwrap_or_default()
                ),
            ),
            Some(worst) => (worst.verdict, format!("The worst is {} (pid {}).", worst.comm, worst.pid)),
            None if total.is_growing() && suppressed_rate > 0 && !is_unexplained => {
                (Verdict::Stable, "Apart from suppressed sites, its total is not growing.".into())
            }
            None if is_unexplained && has_finished => (
                Verdict::Inconclusive,
                "Its total grew until it finished. That is a leak only if more work would take more memory."
                    .into(),
            ),
            None => by_total(&committed, &total),
        };
        Some(JobReport {
            host: host.to_owned(),
            pid: job.pid,
            comm: job.name.clone(),
            verdict,
            reason,
            growth_bytes_per_s: if total.is_growing() && verdict != Verdict::Stable {
                total.rate
            } else {
                members_rate
            } as i64,
            start_bytes: first.resident,
            end_bytes: last.resident,
            start_processes: first.processes,
            end_processes: last.processes,
            untraced_processes: job.untraced,
            overhead_percent: (job.time_share * 1e4).round() / 1e2,
            is_own_cause: piles_up || (worst.is_none() && is_unexplained),
        })
    }
}

/// Which program most of the processes run, and who has started most of those.
fn commonest<'a>(processes: impl Iterator<Item = &'a ProcessReport>) -> Option<String> {
    let mut counts = std::collections::BTreeMap::new();
    processes.for_each(|process| *counts.entry((&process.comm, process.ppid)).or_insert(0) += 1);
    let ((name, parent), count) = counts.into_iter().max_by_key(|(_, count)| *count)?;
    let parent = parent.filter(|_| count > 1)?;
    Some(format!(" {count} of them are {name}, started by pid {parent}."))
}

/// For a job in which no process is a suspect.
fn by_total(committed: &[Point], total: &Trend) -> (Verdict, String) {
    let (verdict, reason) = match total.shape {
        _ if trend::is_too_short(committed) => {
            (Verdict::Inconclusive, "The trace is too short to show a trend.")
        }
        Shape::Growing if total.rise >= NOTABLE => (
            Verdict::Inconclusive,
            "Its total keeps growing, though no single process clearly does; trace it for longer.",
        ),
        Shape::Unclear if total.rise.max(total.fall) >= NOTABLE => (
            Verdict::Inconclusive,
            "Its total has changed, and it is too early to tell where it is going; trace it for longer.",
        ),
        Shape::Plateau if total.rise >= NOTABLE => {
            return (
                Verdict::Plateau,
                format!("Its total grew by {}, and then stopped.", Bytes(total.rise as u64)),
            );
        }
        _ => (Verdict::Stable, "Its total is not growing."),
    };
    (verdict, reason.into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::tests::trace;
    use crate::analysis::{Report, Suppressions, report};
    use crate::ids::Pid;

    /// One traced process that leaks `own_rate` MiB a second, and `workers(t)` flat ones of 2 MiB.
    fn judged(own_rate: f64, workers: impl Fn(f64) -> f64) -> Report {
        let add_job = |snapshot: &mut crate::ledger::Snapshot| {
            let (process, workers) = (&mut snapshot.processes[0], workers(snapshot.time.seconds()) as u32);
            process.context.job = Some(Pid(7));
            let committed = process.account.now.anonymous + (u64::from(workers) << 21);
            snapshot.jobs = vec![JobSnapshot {
                pid: Pid(7),
                name: "launcher".into(),
                time: snapshot.time,
                processes: 1 + workers,
                resident: committed,
                committed,
                has_descendants: workers > 0,
                time_share: 0.0,
                untraced: 0,
            }];
        };
        report(&trace(|t| vec![t * own_rate], add_job), &Suppressions::default())
    }

    #[test]
    fn flat_workers_that_pile_up_are_a_leak_and_a_pool_that_fills_or_turns_over_is_none() {
        let verdict = |workers: fn(f64) -> f64| judged(0.0, workers).jobs[0].verdict;
        assert_eq!(verdict(|t| 2.0 * t), Verdict::Leak);
        assert_eq!(verdict(|t| (8.0 * t).min(16.0)), Verdict::Plateau);
        assert_eq!(verdict(|t| 4.0 + (t * 2.0) % 3.0), Verdict::Stable);
    }

    #[test]
    fn a_job_leaks_if_one_of_its_processes_does() {
        let report = judged(3.0, |_| 4.0);
        assert!(matches!(&report.jobs[..], [job] if job.verdict == Verdict::Leak && !job.is_own_cause));
        assert!(judged(3.0, |_| 0.0).jobs.is_empty());
    }

    #[test]
    fn a_long_history_keeps_its_ends_and_samples_from_all_of_it() {
        let at = |ms| JobSnapshot {
            pid: Pid(7),
            name: String::new(),
            time: Time(ms),
            processes: 1,
            resident: ms,
            committed: ms,
            has_descendants: true,
            time_share: 0.0,
            untraced: 0,
        };
        let mut history = JobHistory::new(at(0));
        (0..=10_000).for_each(|ms| history.absorb(at(ms)));
        let widest = history.samples.windows(2).map(|pair| pair[1].time.0 - pair[0].time.0).max();
        assert!(history.is_sound() && widest < Some(100), "{widest:?}");
        assert_eq!([0, MAX_SAMPLES - 1].map(|index| history.samples[index].resident), [0, 10_000]);
    }
}
