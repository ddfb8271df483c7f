//! Joins traces into one report: one cause is one finding, whichever ranks and hosts have it. Each trace is judged
//! by itself first, so that only one at a time need be in memory.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::{
    About, Cause, JobReport, Node, NodeStatus, ProcessReport, Report, SCHEMA, Suppressions, Trace, Verdict,
    expand_hosts, forecast,
};
use crate::ledger::{Filter, Losses};
use crate::stacks::Frame;
use crate::units::Count;

/// An outlier grows this many times as fast as the median of its kind.
const OUTLIER_FACTOR: i64 = 3;
/// A finding is a cause if it has this share of what its process's first one has.
const LESSER_SHARE: i64 = 10;

/// What one trace comes to.
pub struct Part {
    about: About,
    duration_s: f64,
    losses: Losses,
    forgotten: u64,
    processes: Vec<ProcessReport>,
    jobs: Vec<JobReport>,
    pub node: Node,
}

impl Part {
    pub fn of(trace: &Trace, suppressions: &Suppressions, has_detail: bool) -> Self {
        let history = &trace.history;
        let mut processes: Vec<_> =
            history.processes().map(|found| super::process(trace, found, suppressions, has_detail)).collect();
        forecast::forecast(&mut processes);
        let jobs =
            history.jobs.values().filter_map(|job| job.report(&trace.about.host, &processes)).collect();
        let lost = history.losses.total();
        let node = Node {
            host: Some(trace.about.host.clone()),
            status: if lost > 0 { NodeStatus::Lossy } else { NodeStatus::Ok },
            problem: (lost > 0).then(|| format!("it lost {}", Count(lost, "event"))),

            ..Node::default()
        };
        let (about, duration_s) = (trace.about.clone(), history.time.seconds());
        Self {
            about,
            duration_s,
            losses: history.losses,
            forgotten: history.forgotten,
            processes,
            jobs,
            node,
        }
    }
}

impl ProcessReport {
    pub fn is_suspect(&self) -> bool {
        self.verdict < Verdict::Plateau
            || self.is_climbing
            || self.seconds_to_limit.is_some()
            || self.ended == Some(super::Ended::OomKill)
    }

    pub fn climb(&self) -> i64 {
        if self.is_climbing { self.growth_bytes_per_s } else { 0 }
    }

    /// The label, and its value, by which it is listed.
    pub fn group(&self) -> Option<(&'static str, &str)> {
        let names = ["slurm_job", "slurm_uid", "pod_name", "pod", "container", "unit"];
        names.into_iter().find_map(|name| Some((name, self.labels.get(name)?.as_str())))
    }
}

impl Report {
    pub fn has_leak(&self) -> bool {
        let verdicts = self.processes.iter().map(|process| process.verdict);
        verdicts.chain(self.jobs.iter().map(|job| job.verdict)).any(|verdict| verdict == Verdict::Leak)
    }
}

#[derive(Default)]
pub struct Merger {
    report: Report,
    /// Every recording has its own copies of the same frames.
    frames: FxHashSet<Arc<Frame>>,
    /// By host, pid and start: the position of a process, and the start of its trace.
    seen: FxHashMap<(String, u32, u64), (usize, u64)>,
    node_lists: HashSet<String>,
    expected: BTreeSet<String>,
    present: HashSet<String>,
}

/// A script's or a server's many small helpers would otherwise bury the process that the user asked about.
fn mark_passing(processes: &mut [ProcessReport]) {
    const NOTABLE_HELD: u64 = 4 << 20;
    /// Loading a program's libraries takes some of this.
    const NOTABLE_RISE: u64 = 16 << 20;
    let longest = processes.iter().map(|process| process.duration_s).fold(0.0, f64::max);
    for process in processes {
        process.is_passing = process.verdict == Verdict::Inconclusive
            && !process.is_suspect()
            && process.duration_s < longest / 2.0
            && process.telling().held_bytes() + process.unseen_bytes < NOTABLE_HELD
            && process.peak.rss_bytes.saturating_sub(process.rss_start_bytes) < NOTABLE_RISE;
    }
}

/// Slurm knows a host by the first part of its name.
fn short(host: &str) -> &str {
    host.split('.').next().unwrap_or(host)
}

impl Merger {
    pub fn expect(&mut self, hosts: impl IntoIterator<Item = String>) {
        self.expected.extend(hosts);
    }

    pub fn add_damaged(&mut self, file: String, problem: String) {
        self.present
            .extend(file.rsplit('/').next().and_then(|name| name.strip_suffix(".leakbpf")).map(Into::into));
        let node =
            Node { file: Some(file), status: NodeStatus::Damaged, problem: Some(problem), ..Node::default() };
        self.report.nodes.push(node);
    }

    pub fn add(&mut self, part: Part) {
        let Part { about, duration_s, losses, forgotten, processes, jobs, node } = part;
        let earlier = self.report.processes.len();
        for mut process in processes {
            self.share_frames(&mut process);
            // An agent's recordings follow one another, and have the same processes. The latest that says anything counts.
            let key = (process.host.clone(), process.pid.0, process.start_ticks);
            match self.seen.get_mut(&key).filter(|(position, _)| *position < earlier && about.group.is_some())
            {
                Some((position, started_at)) => {
                    let known = &mut self.report.processes[*position];
                    let says = |process: &ProcessReport| process.verdict != Verdict::Inconclusive;
                    if (says(&process), about.started_at) > (says(known), *started_at) {
                        (*known, *started_at) = (process, about.started_at);
                    }
                }
                None => {
                    self.seen.insert(key, (self.report.processes.len(), about.started_at));
                    self.report.processes.push(process);
                }
            }
        }
        let report = &mut self.report;
        report.is_audit |= about.group.is_some();
        (report.mode, report.duration_s) = (about.mode, report.duration_s.max(duration_s));
        if about.filter != Filter::default() {
            report.filter = about.filter;
        }
        report.quality.lost.add(&losses);
        report.quality.omitted_processes += forgotten;
        report.jobs.extend(jobs);
        report.nodes.push(node);
        self.present.extend(about.node.into_iter().chain([about.host]));
        if let Some(list) = about.node_list.filter(|list| self.node_lists.insert(list.clone())) {
            self.expected.extend(expand_hosts(&list).unwrap_or_default());
        }
    }

    fn share_frames(&mut self, process: &mut ProcessReport) {
        let mut shared: FxHashMap<*const Frame, (Arc<Frame>, Arc<Frame>)> = FxHashMap::default();
        let stacks = process
            .sites
            .iter_mut()
            .flat_map(|site| site.stack.iter_mut().chain(site.touched_by.iter_mut().flatten()));
        let stacks = stacks.chain(
            process.at_peak.iter_mut().flat_map(|peak| &mut peak.sites).flat_map(|site| &mut site.stack),
        );
        let stacks = stacks.chain(process.faults.iter_mut().flat_map(|site| &mut site.stack));
        for frame in stacks.chain(process.peak.sites.iter_mut().flat_map(|site| &mut site.stack)) {
            // The entry keeps the original alive, so that its address stays its own.
            let (_, known) = shared.entry(Arc::as_ptr(frame)).or_insert_with(|| {
                self.frames.insert(Arc::clone(frame));
                (Arc::clone(frame), Arc::clone(self.frames.get(frame).unwrap_or(frame)))
            });
            *frame = Arc::clone(known);
        }
    }

    pub fn finish(self) -> Report {
        let mut report = Report { schema: SCHEMA, ..self.report };
        report.quality.lost_events = report.quality.lost.total();
        for site in report.processes.iter().flat_map(|process| &process.sites).filter(|site| site.truncated) {
            report.quality.truncated_stacks += 1;
            report.quality.truncated_bytes += site.retained_bytes;
        }
        mark_passing(&mut report.processes);
        report.processes.sort_by_cached_key(|process| {
            (
                !process.is_suspect(),
                process.is_passing,
                process.verdict,
                -process.growth_bytes_per_s,
                Reverse(process.telling().held_bytes() + process.unseen_bytes),
                Reverse(process.rss_end_bytes),
            )
        });
        report.jobs.sort_by_key(|job| (job.verdict, -job.growth_bytes_per_s));
        mark_outliers(&mut report);
        report.causes = causes(&report.processes);
        let shortened: HashSet<&str> = self.present.iter().map(|host| short(host)).collect();
        let is_present = |host: &str| {
            self.present.contains(host) || self.present.contains(short(host)) || shortened.contains(host)
        };
        let mut missing: Vec<String> = self.expected.into_iter().filter(|host| !is_present(host)).collect();
        missing.sort_by_key(String::len);
        let problem = || Some("there is no recording from it".into());
        report.nodes.extend(missing.into_iter().map(|host| Node {
            host: Some(host),
            status: NodeStatus::Missing,
            problem: problem(),
            ..Node::default()
        }));
        report
    }
}

/// The rate above which one of `rates` stands out.
fn outlier_rate(mut rates: Vec<i64>) -> i64 {
    rates.sort_unstable();
    if rates.len() < 2 { i64::MAX } else { rates[(rates.len() - 1) / 2].saturating_mul(OUTLIER_FACTOR) }
}

fn mark_outliers(report: &mut Report) {
    let mut kinds: FxHashMap<_, Vec<&mut ProcessReport>> = FxHashMap::default();
    for process in report.processes.iter_mut().filter(|process| process.labels.contains_key("rank")) {
        kinds
            .entry((process.group().map(|(_, id)| id.to_owned()), process.comm.clone()))
            .or_default()
            .push(process);
    }
    for ranks in kinds.into_values() {
        let bound = outlier_rate(ranks.iter().map(|rank| rank.climb()).collect());
        ranks.into_iter().for_each(|rank| rank.outlier = rank.climb() > bound);
    }
    let mut rates: FxHashMap<String, i64> =
        report.nodes.iter().filter_map(|node| Some((node.host.clone()?, 0))).collect();
    report
        .processes
        .iter()
        .for_each(|process| *rates.entry(process.host.clone()).or_default() += process.climb());
    let bound = outlier_rate(rates.values().copied().collect());
    // A host with several recordings stands out once.
    for node in &mut report.nodes {
        node.growth_bytes_per_s = node.host.as_ref().and_then(|host| rates.remove(host)).unwrap_or(0);
        node.outlier = node.growth_bytes_per_s > bound;
    }
}

fn causes(processes: &[ProcessReport]) -> Vec<Cause> {
    let (mut causes, mut positions) = (Vec::<Cause>::new(), FxHashMap::default());
    for (index, process) in processes.iter().enumerate().filter(|(_, process)| process.is_suspect()) {
        let least =
            process.findings.first().map_or(0, |first| first.growth_bytes_per_s / LESSER_SHARE).max(1);
        let findings = process.findings.iter().enumerate();
        for (_, finding) in
            findings.filter(|(rank, finding)| *rank == 0 || finding.growth_bytes_per_s >= least)
        {
            // The folder of a file can differ from host to host, and the address of JIT code from run to run.
            let place = finding.frame.as_deref().map(|frame| {
                let file = frame.file.as_deref().and_then(|path| path.rsplit('/').next());
                (frame.module.as_ref().map(|_| &frame.function), file, frame.line)
            });
            let position = *positions.entry((place, process.verdict)).or_insert(causes.len());
            if position == causes.len() {
                let (frame, verdict) = (finding.frame.clone(), process.verdict);
                causes.push(Cause {
                    frame,
                    verdict,
                    retained_bytes: 0,
                    resident_bytes: 0,
                    growth_bytes_per_s: 0,
                    processes: Vec::new(),
                    hosts: BTreeSet::new(),
                });
            }
            let cause = &mut causes[position];
            cause.retained_bytes += finding.retained_bytes;
            cause.resident_bytes += finding.resident_bytes;
            cause.growth_bytes_per_s += finding.growth_bytes_per_s;
            cause.processes.extend((cause.processes.last() != Some(&index)).then_some(index));
            cause.hosts.insert(process.host.clone());
        }
    }
    causes.sort_by_key(|cause| (cause.verdict, Reverse((cause.growth_bytes_per_s, cause.resident_bytes))));
    causes
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::tests::trace;
    use crate::output::Document;

    #[test]
    fn a_short_lived_helper_ranks_below_a_stable_process_unless_it_took_much() {
        for (helper_bytes, first) in [(100 << 10, "app"), (50 << 20, "helper")] {
            let add_helper = |snapshot: &mut crate::ledger::Snapshot| {
                if snapshot.time.0 == 250 {
                    let mut helper =
                        crate::analysis::tests::snapshot(250, &[helper_bytes]).processes.remove(0);
                    (helper.id.image, helper.name) = (2, "helper".into());
                    helper.ended = Some(crate::ledger::Ending::Exit(0));
                    snapshot.processes.push(helper);
                }
            };
            let report =
                crate::analysis::report(&trace(|_| vec![0.05], add_helper), &Suppressions::default());
            let mut text = Vec::new();
            report.write(crate::output::Format::Text, Default::default(), &mut text).unwrap();
            assert_eq!((report.processes.len(), report.processes[0].comm.as_str()), (2, first));
            assert!(text.starts_with(first.as_bytes()));
        }
    }

    /// A host for each rate, with one rank that leaks that many MiB a second.
    fn merged(rates: &[f64]) -> Report {
        let mut merger = Merger::default();
        for (rank, rate) in rates.iter().enumerate() {
            let labels = [("slurm_job".into(), "81".into()), ("rank".into(), rank.to_string())];
            let mut trace = trace(
                |t| vec![t * rate],
                |snapshot| snapshot.processes[0].context.labels = labels.clone().into(),
            );
            trace.about = About {
                host: format!("n{rank}.site"),
                node_list: Some("n[0-3]".into()),
                group: Some("a job".into()),
                ..About::default()
            };
            merger.add(Part::of(&trace, &Suppressions::default(), false));
            // The same recording twice counts once.
            merger.add(Part::of(&trace, &Suppressions::default(), false));
        }
        merger.finish()
    }

    #[test]
    fn a_leak_on_every_rank_is_one_cause_and_no_outlier() {
        let report = merged(&[1.0, 1.2, 0.9, 1.0]);
        assert!(matches!(&report.causes[..], [only] if only.processes.len() == 4 && only.hosts.len() == 4));
        assert!(
            !report.processes.iter().any(|process| process.outlier)
                && !report.nodes.iter().any(|node| node.outlier)
        );
    }

    #[test]
    fn a_later_process_with_the_same_pid_does_not_hide_a_leak() {
        let mut merger = Merger::default();
        for (start, rate) in [(1, 1.0), (2, 0.0)] {
            let mut trace =
                trace(|t| vec![t * rate], |snapshot| snapshot.processes[0].context.start_ticks = start);
            trace.about = About { group: Some("a job".into()), started_at: start, ..About::default() };
            merger.add(Part::of(&trace, &Suppressions::default(), false));
        }
        assert_eq!(
            merger.finish().processes.iter().map(|process| process.verdict).collect::<Vec<_>>(),
            [Verdict::Leak, Verdict::Stable]
        );
    }

    #[test]
    fn the_rank_and_the_host_that_grow_faster_stand_out_and_a_missing_host_is_listed() {
        let report = merged(&[1.0, 9.0, 1.0]);
        let outliers = report.processes.iter().filter(|process| process.outlier);
        assert_eq!(outliers.map(|process| &process.labels["rank"]).collect::<Vec<_>>(), ["1"]);
        assert_eq!(
            report.nodes.iter().filter(|node| node.outlier).flat_map(|node| &node.host).collect::<Vec<_>>(),
            ["n1.site"]
        );
        let missing = report.nodes.iter().filter(|node| node.status == NodeStatus::Missing);
        assert_eq!(missing.flat_map(|node| &node.host).collect::<Vec<_>>(), ["n3"]);
    }
}
