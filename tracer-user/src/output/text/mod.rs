//! The report for people: the answer first, then the account, then the findings.

pub mod account;
pub mod audit;
pub mod diff;
pub mod doctor;
pub mod finding;
pub mod paint;
pub mod stack;

use std::io::{self, Write};

use super::printable;
use super::words::{self, ending, quality, verdict};
use crate::analysis::{ProcessReport, Report, Verdict};
use crate::units::Bytes;

/// Processes beyond these, and small ones with nothing to show, get a line each.
const DETAILED_PROCESSES: usize = 3;
const LISTED_PROCESSES: usize = 20;
const LISTED_PASSING: usize = 5;
const AUDIT_FINDINGS: usize = 3;

pub fn write(report: &Report, top: usize, to: &mut dyn Write) -> io::Result<()> {
    let has_hosts = words::has_hosts(report);
    let title = |process: &ProcessReport| words::title(process, has_hosts);
    let headline = |process: &ProcessReport| {
        let colour = paint::of(process.verdict);
        format!("{}: {colour}{}{colour:#}. {}", title(process), verdict(process), words::explanation(process))
    };
    let write_jobs = |is_own_cause: bool, to: &mut dyn Write| {
        for job in report.jobs.iter().filter(|job| job.is_own_cause == is_own_cause).take(DETAILED_PROCESSES)
        {
            let (colour, title) = (paint::of(job.verdict), words::job_title(job, has_hosts));
            writeln!(
                to,
                "{title}: {colour}{}{colour:#}. {}",
                words::job_verdict(job),
                printable(&job.reason)
            )?;
            writeln!(to, "{}\n", words::job_total(job))?;
        }
        io::Result::Ok(())
    };
    write_jobs(true, to)?;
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
            writeln!(to, "{}", headline(process))?;
            write_process(process, top.min(AUDIT_FINDINGS), to)?;
        }
        write_jobs(false, to)?;
        return writeln!(to, "{}", quality(report));
    }
    let held = ProcessReport::held_bytes;
    let size = |process: &ProcessReport| {
        held(process).max(process.peak.rss_bytes.saturating_sub(process.rss_start_bytes))
            + process.unseen_bytes
    };
    let largest = report.processes.iter().filter(|process| !process.is_passing).map(size).max().unwrap_or(0);
    let mut room = 0..DETAILED_PROCESSES;
    let (detailed, others): (Vec<_>, Vec<_>) = report.processes.iter().partition(|process| {
        let is_large = !process.is_passing && size(process) >= largest / 4;
        let is_at_risk = process.verdict < Verdict::Inconclusive || process.seconds_to_limit.is_some();
        (is_at_risk || is_large) && room.next().is_some()
    });
    for process in detailed {
        writeln!(to, "{}", headline(process))?;
        write_process(process, top, to)?;
    }
    write_jobs(false, to)?;
    if !others.is_empty() {
        writeln!(to, "Other processes (JSON has them all)")?;
        let lasting = others.iter().filter(|process| !process.is_passing).count();
        let listed = LISTED_PROCESSES.min(lasting + LISTED_PASSING);
        for process in others.iter().take(listed) {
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
        if let Some(rest) = others.len().checked_sub(listed).filter(|rest| *rest > 0) {
            writeln!(to, "  and {rest} more")?;
        }
        writeln!(to)?;
    }
    writeln!(to, "{}", quality(report))
}

fn write_process(process: &ProcessReport, top: usize, to: &mut dyn Write) -> io::Result<()> {
    if let Some(ending) = ending(process) {
        writeln!(to, "{ending}")?;
    }
    writeln!(to)?;
    account::write(process, to)?;
    if process.has_let_go() {
        finding::write_peak(process, top, to)?;
        if process.held_bytes() >= 1 << 20 {
            writeln!(to, "Still held at its end:\n")?;
            finding::write_all(process, top.min(2), to)?;
        }
    } else if process.traced {
        finding::write_all(process, top, to)?;
        finding::write_peak(process, top.min(AUDIT_FINDINGS), to)?;
    }
    let advice = process.advice.iter().map(|advice| ("Advice", advice));
    let remarks: Vec<_> = advice.chain(process.notes.iter().map(|note| ("Note", note))).collect();
    remarks.iter().try_for_each(|(label, text)| writeln!(to, "{label}: {}", printable(text)))?;
    if remarks.is_empty() { Ok(()) } else { writeln!(to) }
}
