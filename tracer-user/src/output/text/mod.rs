//! The report for people: the answer first, then the account, then the findings.

mod account;
mod audit;
mod finding;
pub mod stack;

use std::io::{self, Write};

use nix::sys::signal::Signal;

use super::printable;
use crate::analysis::{Ended, ProcessReport, Report, Verdict};
use crate::units::{Bytes, Count, Delta, Seconds};

/// Processes beyond these, and small ones with nothing to show, get a line each.
const DETAILED_PROCESSES: usize = 3;
const LISTED_PROCESSES: usize = 20;
const AUDIT_FINDINGS: usize = 3;

pub fn write(report: &Report, top: usize, to: &mut dyn Write) -> io::Result<()> {
    let has_hosts = report.processes.iter().any(|process| process.host != report.processes[0].host);
    let title = |process: &ProcessReport| {
        let host = if has_hosts { format!(" on {}", process.host) } else { String::new() };
        let group =
            audit::group(process).filter(|_| process.group().is_some_and(|(label, _)| label != "unit"));
        let labels: String = group
            .into_iter()
            .chain(process.labels.get("rank").map(|rank| format!("rank {rank}")))
            .map(|label| format!(", {label}"))
            .collect();
        printable(&format!("{} (pid {}{host}{labels})", process.comm, process.pid)).into_owned()
    };
    if report.is_audit || report.nodes.len() > 1 {
        audit::write(report, top, to)?;
        // One process speaks for all that have the same first cause.
        let mut shown = std::collections::HashSet::new();
        let is_new = |process: &&ProcessReport| {
            shown.insert(process.findings.first().map(|finding| stack::place(finding.frame.as_deref())))
        };
        let is_telling = |process: &&ProcessReport| {
            process.is_suspect() || (process.verdict == Verdict::Plateau && process.traced)
        };
        for process in report.processes.iter().filter(is_telling).filter(is_new).take(DETAILED_PROCESSES) {
            writeln!(to, "{}: {}", title(process), headline(process, report))?;
            write_process(process, top.min(AUDIT_FINDINGS), to)?;
        }
        return writeln!(to, "{}", quality(report));
    }
    let held = |process: &ProcessReport| process.sites.iter().map(|site| site.resident_bytes).sum::<u64>();
    let size = |process: &ProcessReport| {
        held(process).max(process.peak.rss_bytes.saturating_sub(process.rss_start_bytes))
    };
    let largest = report.processes.iter().map(size).max().unwrap_or(0);
    let mut room = 0..DETAILED_PROCESSES;
    let (detailed, others): (Vec<_>, Vec<_>) = report.processes.iter().partition(|process| {
        (process.verdict < Verdict::Inconclusive || size(process) >= largest / 4) && room.next().is_some()
    });
    for process in detailed {
        writeln!(to, "{}: {}", title(process), headline(process, report))?;
        write_process(process, top, to)?;
    }
    if !others.is_empty() {
        writeln!(to, "Other processes (JSON has them all)")?;
        for process in others.iter().take(LISTED_PROCESSES) {
            let held = Bytes(held(process));
            let first = process
                .findings
                .first()
                .map(|finding| format!(", first {}", stack::place(finding.frame.as_deref())));
            writeln!(
                to,
                "  {}: {}, holds {held}{}",
                title(process),
                verdict(process),
                first.unwrap_or_default()
            )?;
        }
        if let Some(rest) = others.len().checked_sub(LISTED_PROCESSES).filter(|rest| *rest > 0) {
            writeln!(to, "  and {rest} more")?;
        }
        writeln!(to)?;
    }
    writeln!(to, "{}", quality(report))
}

fn verdict_name(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::Leak => "LEAK",
        Verdict::AllocatorRetention => "ALLOCATOR RETENTION",
        Verdict::GcSlack => "GC SLACK",
        Verdict::Plateau => "PLATEAU",
        Verdict::Inconclusive => "INCONCLUSIVE",
        Verdict::Stable => "STABLE",
    }
}

fn verdict(process: &ProcessReport) -> String {
    let name = verdict_name(process.verdict);

    if process.is_climbing { format!("{name}, {}/s", Delta(process.growth_bytes_per_s)) } else { name.into() }
}

fn headline(process: &ProcessReport, report: &Report) -> String {
    let growing = report
        .processes
        .iter()
        .filter(|other| other.seconds_to_limit.is_some() && other.host == process.host)
        .count();
    let pace = if growing > 1 { "With the others that are growing," } else { "At this rate" };
    let limit = process.cgroup.as_ref().and_then(|cgroup| cgroup.limit_bytes).map(Bytes);
    let sentence =
        match (process.seconds_to_limit.map(Seconds), limit.filter(|_| process.room_in_cgroup().is_some())) {
            (Some(left), Some(limit)) => {
                format!("{pace} it reaches its {limit} limit in about {left}.")
            }
            (Some(left), None) => format!("{pace} the machine's memory runs out in about {left}."),
            (None, _) => process.reason.clone(),
        };
    let is_explained = process.seconds_to_limit.is_none()
        || (process.verdict == Verdict::Leak && process.managed_heap.is_none());
    let reason = if is_explained { String::new() } else { format!(" {}", process.reason) };
    format!("{}.{reason} {sentence}", verdict(process))
}

fn ending(process: &ProcessReport) -> Option<String> {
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
    Some(format!("It {how} after {}. The figures are from that moment.", Seconds(process.duration_s)))
}

fn write_process(process: &ProcessReport, top: usize, to: &mut dyn Write) -> io::Result<()> {
    if let Some(ending) = ending(process) {
        writeln!(to, "{ending}")?;
    }
    writeln!(to)?;
    account::write(process, to)?;
    if finding::has_let_go(process) {
        finding::write_peak(process, top, to)?;
        writeln!(to, "Still held at its end:\n")?;
        finding::write_all(process, top.min(2), to)?;
    } else if process.traced {
        finding::write_all(process, top, to)?;
        finding::write_peak(process, top, to)?;
    }
    let advice = process.advice.iter().map(|advice| ("Advice", advice));
    let remarks: Vec<_> = advice.chain(process.notes.iter().map(|note| ("Note", note))).collect();
    remarks.iter().try_for_each(|(label, text)| writeln!(to, "{label}: {}", printable(text)))?;
    if remarks.is_empty() { Ok(()) } else { writeln!(to) }
}

fn quality(report: &Report) -> String {
    let (quality, lost) = (&report.quality, &report.quality.lost);
    let mut text = format!("Traced for {} in {} mode.", Seconds(report.duration_s), printable(&report.mode));
    // The time of a process that lived for a moment says little.
    let lasting = report.processes.iter().filter(|process| process.duration_s >= report.duration_s / 10.0);
    text += &match lasting.map(|process| process.overhead.percent).fold(0.0, f64::max) {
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
    ];
    let causes: Vec<String> = causes.iter().filter(|count| count.0 > 0).map(Count::to_string).collect();
    text += &match causes.is_empty() {
        true => " No events lost.".into(),
        false => format!(" LOST: {}. Sites may hold more or less than shown.", causes.join(", ")),
    };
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
