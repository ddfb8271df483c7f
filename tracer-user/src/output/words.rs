//! The sentences that the text, the HTML page and the terminal view share.

use nix::sys::signal::Signal;

use super::text::stack;
use super::{limits, printable};
use crate::analysis::diff::Outcome;
use crate::analysis::{Ended, Finding, JobReport, Kind, NodeStatus, ProcessReport, Report, Verdict, caller};
use crate::ledger::{Filter, Memory};
use crate::units::{Bytes, Count, Delta, Seconds};

/// In the order of `Breakdown::parts`.
pub const CATEGORIES: [&str; 6] =
    ["live heap", "freed, not returned", "other mappings", "mapped files", "shared memory", "unexplained"];

pub fn has_hosts(report: &Report) -> bool {
    report.processes.iter().any(|process| process.host != report.processes[0].host)
}

/// "Slurm job 81"
pub fn group(process: &ProcessReport) -> Option<String> {
    process.group().map(|(label, id)| match label {
        "slurm_job" | "slurm_uid" => format!("Slurm job {id}"),
        "container" if id.len() == 64 => format!("container {}", id.get(..12).unwrap_or(id)),
        "pod_name" => format!("pod {id}"),
        label => format!("{label} {id}"),
    })
}

/// "python3 (pid 4242, Slurm job 81, rank 3)"
pub fn title(process: &ProcessReport, with_host: bool) -> String {
    let host = if with_host { format!(" on {}", process.host) } else { String::new() };
    let group = group(process).filter(|_| process.group().is_some_and(|(label, _)| label != "unit"));
    let rank = process.labels.get("rank").map(|rank| format!("rank {rank}"));
    let labels: String = group.into_iter().chain(rank).map(|label| format!(", {label}")).collect();
    printable(&format!("{} (pid {}{host}{labels})", process.comm, process.pid)).into_owned()
}

/// "mpirun (pid 4240) and its descendants"
pub fn job_title(job: &JobReport, with_host: bool) -> String {
    let host = if with_host { format!(" on {}", job.host) } else { String::new() };
    printable(&format!("{} (pid {}{host}) and its descendants", job.comm, job.pid)).into_owned()
}

pub fn job_verdict(job: &JobReport) -> String {
    let name = verdict_name(job.verdict);
    if job.growth_bytes_per_s > 0 { format!("{name}, {}", rate(job.growth_bytes_per_s)) } else { name.into() }
}

pub fn job_total(job: &JobReport) -> String {
    let held = |bytes, processes: u32| format!("{} in {}", Bytes(bytes), Count(processes.into(), "process"));
    let mut text = format!(
        "Resident, with shared pages counted once: {} at the start, {} at the end.",
        held(job.start_bytes, job.start_processes),
        held(job.end_bytes, job.end_processes)
    );
    if job.untraced_processes > 0 {
        text += &format!(
            " To keep the cost down, {} came and went untraced.",
            Count(job.untraced_processes, "process")
        );
    }
    text
}

/// How long it has until its limit, or how it has ended.
pub fn time_left(process: &ProcessReport) -> String {
    match process.ended {
        Some(Ended::OomKill) => "killed".into(),
        Some(_) => "ended".into(),
        None => process.seconds_to_limit.map(|seconds| Seconds(seconds).to_string()).unwrap_or_default(),
    }
}

/// What follows a place in a list: the sort of its memory unless that is blocks, and any caller.
pub fn suffix(memory: Memory, caller: Option<&str>) -> String {
    let sort = match Kind::from(memory) {
        Kind::Heap => "",
        Kind::Mapping => " (mappings)",
        Kind::Pages => " (pages)",
    };
    caller.map_or(sort.into(), |caller| format!("{sort} via {}", printable(&stack::shorten(caller))))
}

/// What tells a finding from others at its place: its sort, and if that is not enough, its caller.
pub fn distinction(process: &ProcessReport, finding: &Finding) -> String {
    const COMPARED: usize = 50;
    let first = |finding: &Finding| &process.sites[finding.sites[0]];
    let is_twin = |other: &Finding| {
        other.sites[0] != finding.sites[0]
            && other.frame == finding.frame
            && first(other).memory == first(finding).memory
    };
    let caller =
        process.findings.iter().take(COMPARED).any(is_twin).then(|| caller(&first(finding).stack)).flatten();
    suffix(first(finding).memory, caller.map(|caller| caller.function.as_str()))
}

pub fn no_sites(process: &ProcessReport) -> &'static str {
    match (process.traced, process.filtered_bytes) {
        (false, _) => "Only its totals were read, so it has no sites.",
        (true, 0) => "Nothing that was allocated during the trace is still held.",
        (true, _) => "The filter leaves no site.",
    }
}

/// Nothing unless it is above zero.
pub fn rate(bytes_per_s: i64) -> String {
    if bytes_per_s > 0 { format!("{}/s", Delta(bytes_per_s)) } else { String::new() }
}

pub fn outcome_name(outcome: Outcome) -> &'static str {
    match outcome {
        Outcome::Fixed => "FIXED",
        Outcome::Better => "BETTER",
        Outcome::NotFixed => "NOT FIXED",
        Outcome::Worse => "WORSE",
        Outcome::Same => "SAME",
        Outcome::Inconclusive => "INCONCLUSIVE",
    }
}

pub fn verdict_name(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::Leak => "LEAK",
        Verdict::AllocatorRetention => "ALLOCATOR RETENTION",
        Verdict::GcSlack => "GC SLACK",
        Verdict::Plateau => "PLATEAU",
        Verdict::Inconclusive => "INCONCLUSIVE",
        Verdict::Stable => "STABLE",
    }
}

pub fn verdict(process: &ProcessReport) -> String {
    let name = verdict_name(process.verdict);

    if process.is_climbing { format!("{name}, {}/s", Delta(process.growth_bytes_per_s)) } else { name.into() }
}

/// What follows the verdict.
pub fn explanation(process: &ProcessReport) -> String {
    let is_plain_leak = process.verdict == Verdict::Leak && process.managed_heap.is_none();
    let text = match limits::forecast(process) {
        Some(forecast) if is_plain_leak => forecast,
        Some(forecast) => format!("{} {forecast}", process.reason),
        None => process.reason.clone(),
    };
    printable(&text).into_owned()
}

pub fn ending(process: &ProcessReport) -> Option<String> {
    let how = match (process.ended?, process.exit_code, process.signal) {
        (Ended::OomKill, ..) => match process.cgroup.as_ref().and_then(|cgroup| cgroup.limit_bytes) {
            Some(limit) => format!("was killed for lack of memory, under a limit of {},", Bytes(limit)),
            None => format!(
                "was killed for lack of memory, on a machine with {},",
                Bytes(process.machine.memory_bytes)
            ),
        },
        (_, Some(code), _) => format!("exited with status {code}"),
        (_, _, Some(number)) => match Signal::try_from(i32::from(number)) {
            Ok(signal) => format!("was killed by {signal}"),
            Err(_) => format!("was killed by signal {number}"),
        },
        _ => "ended".into(),
    };
    let figures = if process.has_let_go() {
        "It freed most of its memory first, so the findings are those of its peak"
    } else {
        "The figures are from that moment"
    };
    Some(format!("It {how} after {}. {figures}.", Seconds(process.duration_s)))
}

pub fn quality(report: &Report) -> String {
    let (quality, lost) = (&report.quality, &report.quality.lost);
    let mut text = format!("Traced for {} in {} mode.", Seconds(report.duration_s), printable(&report.mode));
    // The time of a process that lived for a moment says little.
    let lasting = report.processes.iter().filter(|process| process.duration_s >= report.duration_s / 10.0);
    let costs = lasting
        .map(|process| process.overhead.percent)
        .chain(report.jobs.iter().map(|job| job.overhead_percent));
    text += &match costs.fold(0.0, f64::max) {
        ..0.1 => " Cost to the target: under 0.1% of its time.".into(),
        percent @ ..10.0 => format!(" Cost to the target: about {percent:.1}% of its time."),
        percent => format!(" Cost to the target: about {percent:.0}% of its time."),
    };
    let causes = [
        Count(lost.allocations, "allocation"),
        Count(lost.releases, "release"),
        Count(lost.page_faults, "page fault"),
        Count(lost.process_events, "process event"),
        Count(lost.table_full, "table overflow"),
        Count(lost.skipped_probes, "skipped probe"),
        Count(lost.probe_gaps, "unprobed period"),
    ];
    let causes: Vec<String> = causes.iter().filter(|count| count.0 > 0).map(Count::to_string).collect();
    text += &match causes.is_empty() {
        true => " No events lost.".into(),
        false => format!(" LOST: {}. Sites may hold more or less than shown.", causes.join(", ")),
    };
    if report.nodes.iter().any(|node| node.status == NodeStatus::Unfinished) {
        text += " UNFINISHED: a trace stops short of its end.";
    }
    if report.filter != Filter::default() {
        text += &format!(" Sites show only what is {}.", report.filter);
    }
    if quality.truncated_stacks > 0 {
        text += &format!(
            " Cut short: {}, retaining {}.",
            Count(quality.truncated_stacks, "stack"),
            Bytes(quality.truncated_bytes)
        );
    }
    if quality.omitted_processes > 0 {
        text += &format!(" Left out: {} that ended.", Count(quality.omitted_processes, "small process"));
    }
    text
}
