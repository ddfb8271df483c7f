//! The head of a report on many processes: the suspects by job or container, their causes, and nodes with trouble.

use std::collections::BTreeSet;
use std::io::{self, Write};

use super::words::{self, group, verdict_name};
use super::{paint, printable, stack};
use crate::analysis::{Cause, Node, NodeStatus, ProcessReport, Report};
use crate::units::{Bytes, Count, Delta};

const GROUPS: usize = 20;
const NODES: usize = 20;

/// "1 suspect among 214 processes on node7."
pub fn summary(report: &Report) -> String {
    let hosts: BTreeSet<&String> = report.processes.iter().map(|process| &process.host).collect();
    let place = match hosts.first() {
        Some(host) if hosts.len() == 1 => format!(" on {}", printable(host)),
        Some(_) => format!(" on {}", Count(hosts.len() as u64, "host")),
        None => String::new(),
    };
    let suspects = report.processes.iter().filter(|process| process.is_suspect()).count();
    format!(
        "{} among {}{place}.",
        Count(suspects as u64, "suspect"),
        Count(report.processes.len() as u64, "process")
    )
}

pub fn write(report: &Report, top: usize, to: &mut dyn Write) -> io::Result<()> {
    let suspects: Vec<&ProcessReport> =
        report.processes.iter().filter(|process| process.is_suspect()).collect();
    writeln!(to, "{}\n", summary(report))?;
    write_table(&suspects, top, words::has_hosts(report), to)?;
    if suspects.len() > 1 && !report.causes.is_empty() {
        writeln!(to, "Causes")?;
        for (number, cause) in (1..).zip(&report.causes).take(top) {
            writeln!(
                to,
                "{number}. {}    {}",
                stack::place(cause.frame.as_deref()),
                printable(&describe(cause, report))
            )?;
        }
        writeln!(to)?;
    }
    write_nodes(report, to)
}

fn write_table(
    suspects: &[&ProcessReport],
    top: usize,
    has_hosts: bool,
    to: &mut dyn Write,
) -> io::Result<()> {
    let (mut groups, mut left_out) = (Vec::<(Option<String>, Vec<&ProcessReport>)>::new(), 0);
    for process in suspects {
        let name = group(process);
        match groups.iter().position(|(known, _)| *known == name) {
            Some(position) => groups[position].1.push(process),
            None if groups.len() < GROUPS.max(top) => groups.push((name, vec![process])),
            None => left_out += 1,
        }
    }
    let header = ["  Verdict", "Growth", "Resident", "Full in", "Process", "Where"].map(String::from);
    let rows = |members: &[&ProcessReport]| {
        members.iter().take(top).map(|process| row(process, has_hosts)).collect()
    };
    let rows: Vec<Vec<_>> = groups.iter().map(|(_, members)| rows(members)).collect();
    let all = || rows.iter().flatten().chain([&header]);
    let [a, b, c, d, e] =
        [0, 1, 2, 3, 4].map(|column| all().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let line = |[verdict, rate, size, left, who, place]: &[String; 6], colour: anstyle::Style| {
        format!("{colour}{verdict:a$}{colour:#}  {rate:>b$}  {size:>c$}  {left:>d$}  {who:e$}  {place}")
            .trim_end()
            .to_owned()
    };
    if !groups.is_empty() {
        writeln!(to, "{}", line(&header, anstyle::Style::new()))?;
    }
    for ((name, members), rows) in groups.iter().zip(&rows) {
        if let Some(name) = name {
            let user = members[0].labels.get("user").map(|user| format!(", of {user}")).unwrap_or_default();
            writeln!(to, "{}", printable(&format!("{name}{user}")))?;
        } else if groups.len() > 1 {
            writeln!(to, "In no job or container")?;
        }
        for (row, process) in rows.iter().zip(members) {
            writeln!(to, "{}", line(row, paint::of(process.verdict)))?;
        }
        if members.len() > top {
            writeln!(to, "  and {} more (see --top)", members.len() - top)?;
        }
    }
    if left_out > 0 {
        writeln!(to, "and {left_out} more in other groups")?;
    }
    if groups.is_empty() { Ok(()) } else { writeln!(to) }
}

fn row(process: &ProcessReport, has_hosts: bool) -> [String; 6] {
    let mut who = format!("{} (pid {}", process.comm, process.pid);
    who.extend(process.labels.get("rank").map(|rank| format!(", rank {rank}")));
    who.extend(has_hosts.then(|| format!(" on {}", process.host)));
    [
        format!("  {}", verdict_name(process.verdict)),
        words::rate(process.climb()),
        Bytes(process.rss_end_bytes).to_string(),
        words::time_left(process),
        format!("{}){}", printable(&who), if process.outlier { ", OUTLIER" } else { "" }),
        process.findings.first().map(|finding| stack::place(finding.frame.as_deref())).unwrap_or_default(),
    ]
}

pub fn describe(cause: &Cause, report: &Report) -> String {
    let processes = || cause.processes.iter().map(|index| &report.processes[*index]);
    let mut text = format!("{}, {}", verdict_name(cause.verdict), Bytes(cause.resident_bytes));
    text.extend((cause.growth_bytes_per_s > 0).then(|| format!(", {}/s", Delta(cause.growth_bytes_per_s))));
    text += &format!(" in {}", Count(cause.processes.len() as u64, "process"));
    text.extend((cause.hosts.len() > 1).then(|| format!(" on {}", Count(cause.hosts.len() as u64, "host"))));
    let groups: BTreeSet<_> = processes().map(group).collect();
    if let (Some(Some(name)), 1) = (groups.first(), groups.len()) {
        text += &format!(" of {name}");
        let ranks: BTreeSet<u64> =
            processes().filter_map(|process| process.labels.get("rank")?.parse().ok()).collect();
        text.extend(
            (!ranks.is_empty())
                .then(|| format!(", rank{} {}", if ranks.len() > 1 { "s" } else { "" }, runs(&ranks))),
        );
    }
    text
}

/// "0-3,7"
fn runs(numbers: &BTreeSet<u64>) -> String {
    const SHOWN: usize = 8;
    let numbers: Vec<u64> = numbers.iter().copied().collect();
    let run = |run: &[u64]| {
        if let [first, .., last] = run { format!("{first}-{last}") } else { run[0].to_string() }
    };
    let runs: Vec<String> = numbers.chunk_by(|a, b| *a == b - 1).take(SHOWN + 1).map(run).collect();
    if runs.len() > SHOWN { runs[..SHOWN].join(",") + ",…" } else { runs.join(",") }
}

/// The nodes that stand out or have trouble, each with its name and what to say of it.
pub fn notable_nodes(report: &Report) -> Vec<(String, String)> {
    let is_notable = |node: &&Node| (node.status != NodeStatus::Ok || node.outlier) && report.nodes.len() > 1;
    let mut nodes: Vec<&Node> = report.nodes.iter().filter(is_notable).collect();
    nodes.sort_by_key(|node| !node.outlier);
    let describe = |node: &Node| {
        let growth = node.outlier.then(|| format!("OUTLIER, {}/s", Delta(node.growth_bytes_per_s)));
        let status = format!("{:?}", node.status).to_uppercase();
        let problem = node.problem.as_ref().map(|problem| format!("{status}: {problem}"));
        let remarks: Vec<String> = growth.into_iter().chain(problem).collect();
        let name = node.host.as_ref().or(node.file.as_ref()).map_or("", String::as_str);
        (printable(name).into_owned(), printable(&remarks.join("; ")).into_owned())
    };
    nodes.into_iter().map(describe).collect()
}

fn write_nodes(report: &Report, to: &mut dyn Write) -> io::Result<()> {
    let nodes = notable_nodes(report);
    if nodes.is_empty() {
        return Ok(());
    }
    writeln!(to, "Nodes")?;
    nodes.iter().take(NODES).try_for_each(|(name, remarks)| writeln!(to, "  {name}  {remarks}"))?;
    if nodes.len() > NODES {
        writeln!(to, "  and {} more (JSON has them all)", nodes.len() - NODES)?;
    }
    writeln!(to)
}
