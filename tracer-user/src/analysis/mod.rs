//! From snapshots to a report: trends, verdicts, findings and advice. There is no I/O here, so a live trace and a
//! recording give the same answer.

mod advice;
pub mod diff;
mod findings;
mod forecast;
mod history;
mod hostlist;
mod jobs;
mod managed;
mod merge;
mod report;
mod shares;
mod sites;
mod suppressions;
#[cfg(test)]
pub mod tests;
mod timeline;
pub(crate) mod trend;
mod verdict;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub use findings::{caller, is_users_code};
pub use history::History;
pub use hostlist::expand_hosts;
pub use merge::{Merger, Part};
pub use report::*;
pub use suppressions::Suppressions;

use crate::ids::{StackId, Tid};
use crate::ledger::{Ending, Filter, HeapProbes, Losses, Memory};
use crate::stacks::NamedStack;
use history::ProcessHistory;

pub type Names = BTreeMap<StackId, NamedStack>;

/// What is known of a trace from its start.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct About {
    pub host: String,
    pub mode: String,
    /// Seconds since 1970.
    pub started_at: u64,
    /// The group that was audited, in words.
    pub group: Option<String>,
    /// Under Slurm: its name for this node, and the list of all that the audit was started on.
    pub node: Option<String>,
    pub node_list: Option<String>,
    pub filter: Filter,
}

/// Everything that a report is made from. `names` covers the stacks that `history` mentions.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Trace {
    pub about: About,
    pub history: History,
    pub names: Names,
}

/// A report on one trace.
pub fn report(trace: &Trace, suppressions: &Suppressions) -> Report {
    let mut merger = Merger::default();
    merger.add(Part::of(trace, suppressions, true));
    merger.finish()
}

/// Charts and graphs need the detail, which would add up over thousands of recordings.
fn process(
    trace: &Trace,
    history: &ProcessHistory,
    suppressions: &Suppressions,
    has_detail: bool,
) -> ProcessReport {
    let (latest, losses): (_, &Losses) = (&history.latest, &trace.history.losses);
    let (account, cost) = (&latest.account, &latest.cost);
    let percent = |share: f64| (share * 1e4).round() / 1e2;
    let mut assessed = sites::assess(history, &trace.names, suppressions);
    let managed = managed::Managed::of(history, &assessed);
    managed.iter().for_each(|managed| managed.discount(&mut assessed));
    let judgement = verdict::judge(history, &assessed, managed.as_ref(), losses);
    let filtered_bytes = assessed.iter().flat_map(|site| &site.held.left_out).map(|part| part.retained).sum();
    let ranked = |mut assessed: Vec<sites::Assessed>, history: &ProcessHistory| {
        // This comes after the verdict, as a trend that a site has from the pool is no evidence of its own.
        if judgement.verdict == Verdict::Leak {
            shares::give_pools_trend(history, &mut assessed);
        }
        sites::rank(assessed, &judgement, &history.latest, &trace.names)
    };
    let sites = ranked(assessed, history);
    let (ended, exit_code, signal) = match latest.ended {
        None => (None, None, None),
        Some(Ending::Exit(code)) => (Some(Ended::Exit), Some(code), None),
        Some(Ending::Unknown) => (Some(Ended::Unknown), None, None),
        Some(Ending::Signal(signal)) => (Some(Ended::Signal), None, Some(signal)),
        Some(Ending::OomKill) => (Some(Ended::OomKill), None, Some(libc::SIGKILL as u8)),
    };
    let mut report = ProcessReport {
        host: trace.about.host.clone(),
        pid: latest.id.pid,
        ppid: latest.context.ppid,
        job: latest.context.job,
        unseen_bytes: if latest.context.is_traced_late { account.start.anonymous } else { 0 },
        start_ticks: latest.context.start_ticks,
        comm: latest.name.clone(),
        labels: latest.context.labels.clone(),
        verdict: judgement.verdict,
        reason: judgement.reason.clone(),
        growth_bytes_per_s: judgement.rate as i64,
        seconds_to_limit: None,
        limits: forecast::limits(&latest.context),
        pace: forecast::Pace::of(history),
        filling_bytes_per_s: verdict::filling_rate(history, judgement.rate) as i64,
        is_climbing: judgement.is_climbing,
        is_passing: false,
        outlier: false,
        traced: !matches!(latest.heap_probes, HeapProbes::Watched | HeapProbes::NoRights),
        duration_s: latest.time.seconds() - latest.started.seconds(),
        rss_start_bytes: account.start.rss(),
        rss_end_bytes: account.now.rss(),
        growth: account.growth,
        before_trace: account.before,
        outside_rss: OutsideRss {
            swap_growth_bytes: account.now.swap as i64 - account.start.swap as i64,
            copied_on_write_bytes: account.copied_on_write,
            memory_files_growth_bytes: account.left_in_files,
        },
        free_heap: account.free_heap.as_ref().map(|free| FreeHeapReport {
            resident_bytes: free.resident,
            pinned_bytes: free.pinned.min(free.resident),
            arena_bytes: free.arenas.clone(),
        }),
        cgroup: latest.context.cgroup.clone(),
        machine: Machine {
            memory_bytes: latest.context.machine_bytes,
            available_bytes: latest.context.machine_available_bytes,
        },
        ended,
        exit_code,
        signal,
        peak: sites::peak(history, &trace.names),
        overhead: Overhead {
            percent: percent(cost.time_share),
            toll_percent: percent(cost.toll_share),
            budget_percent: cost.budget.map(percent),
            heap_traced_percent: match (&latest.heap_probes, cost.budget) {
                (HeapProbes::On { .. }, Some(_)) => percent(cost.window_share),
                (HeapProbes::On { .. }, None) => 100.0,
                _ => 0.0,
            },
        },
        allocator: match &latest.heap_probes {
            HeapProbes::On { allocator, .. } => Some(allocator.clone()),
            _ => None,
        },
        runtimes: (latest.context.runtimes.iter().cloned())
            .map(|found| Runtime { name: found.name, version: found.version, supported: found.is_known })
            .collect(),
        managed_heap: managed_heap(history),
        advice: None,
        notes: Vec::new(),
        threads: threads(&sites),
        findings: Vec::new(),
        sites: Vec::new(),
        filtered_bytes,
        at_peak: None,
        page_faults: history.faults.values().sum(),
        faults: Vec::new(),
        timeline: Vec::new(),
        line: TrendLine::of(&timeline::line_positions(&history.samples), |position| {
            let sample = &history.samples[position];
            (sample.live + sample.free) as f64
        }),
    };
    if has_detail || ended.is_some() {
        let peak = history.at_peak();
        let mut assessed = sites::assess(&peak, &trace.names, suppressions);
        managed.iter().for_each(|managed| managed.discount(&mut assessed));
        let sites = ranked(assessed, &peak);
        let duration_s = peak.latest.time.seconds() - latest.started.seconds();
        report.at_peak = Some(Box::new(ProcessReport {
            duration_s,
            findings: findings::group(&sites),
            sites,
            ..report.clone()
        }));
    }
    (report.findings, report.sites) = (findings::group(&sites), sites);
    if has_detail {
        (report.faults, report.timeline) = (sites::faults(history, &trace.names), timeline::moments(history));
    } else {
        report.sites.iter_mut().for_each(|site| site.line = TrendLine::default());
    }
    report.advice = advice::advice(&report, latest);
    report.notes = advice::notes(&report, history);
    report
}

fn managed_heap(history: &ProcessHistory) -> Option<ManagedHeap> {
    let context = &history.latest.context;
    let (now, (_, first, _)) =
        (context.reachable.clone()?, history.samples.iter().find_map(|sample| sample.reachable)?);
    let wrappers = now.wrappers.into_iter();
    Some(ManagedHeap {
        runtime: context.runtime.clone()?,
        reachable_bytes: now.bytes,
        reachable_growth_bytes: now.bytes as i64 - first as i64,
        growing_types: now.growing_types,
        growing_holders: now.growing_holders,
        wrappers: wrappers
            .map(|found| Wrappers {
                class: found.class,
                reachable_growth: found.live_growth,
                dead: found.dead,
            })
            .collect(),
    })
}

fn threads(sites: &[Site]) -> Vec<Thread> {
    let mut threads: BTreeMap<Tid, Thread> = BTreeMap::new();
    for (site, share) in sites.iter().flat_map(|site| site.threads.iter().map(move |share| (site, share))) {
        let thread = threads.entry(share.tid).or_insert_with(|| Thread {
            tid: share.tid,
            name: share.name.clone(),
            retained_bytes: 0,
            heap_bytes: 0,
        });
        thread.retained_bytes += share.retained_bytes;
        thread.heap_bytes += if site.memory == Memory::Blocks { share.retained_bytes } else { 0 };
    }
    let mut threads: Vec<Thread> = threads.into_values().collect();
    threads.sort_by_key(|thread| std::cmp::Reverse(thread.retained_bytes));
    threads
}
