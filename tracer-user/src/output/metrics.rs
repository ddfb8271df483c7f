//! Prometheus's text format. Metric names and labels are a promise to users, and the number of series is bounded.

use std::collections::BTreeSet;
use std::fmt::Write;

use super::printable;
use super::text::stack;
use crate::analysis::{ProcessReport, Report, Verdict};

/// The suspects, and then the largest.
const MAX_PROCESSES: usize = 50;
const MAX_FINDINGS: usize = 3;
const MAX_VALUE_CHARACTERS: usize = 128;
const LABELS: [&str; 8] = ["user", "container", "pod_name", "pod", "unit", "slurm_job", "slurm_step", "rank"];
const VERDICTS: [Verdict; 6] = [
    Verdict::Leak,
    Verdict::AllocatorRetention,
    Verdict::GcSlack,
    Verdict::Plateau,
    Verdict::Inconclusive,
    Verdict::Stable,
];

/// Since the agent started.
#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub oom_kills: u64,
    pub lost_events: u64,
}

/// Whether the reader may see where in their source the processes allocate.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Locations {
    Shown,
    Withheld,
}

fn label(name: &str, value: &str) -> String {
    let value: String = printable(value).chars().take(MAX_VALUE_CHARACTERS).collect();
    format!("{name}=\"{}\"", value.replace('\\', r"\\").replace('"', "\\\""))
}

fn verdict(verdict: Verdict) -> String {
    label("verdict", serde_json::json!(verdict).as_str().unwrap_or_default())
}

fn identity(process: &ProcessReport) -> String {
    // Kubernetes's service discovery sets `pod` and `container` to the agent's own.
    let name = |name: &str| {
        if name.starts_with("pod") || name == "container" { format!("target_{name}") } else { name.into() }
    };
    let known = LABELS.iter().filter_map(|key| Some(label(&name(key), process.labels.get(*key)?)));
    [label("pid", &process.pid.to_string()), label("comm", &process.comm)]
        .into_iter()
        .chain(known)
        .collect::<Vec<_>>()
        .join(",")
}

pub fn render(report: &Report, totals: Totals, locations: Locations) -> String {
    let live = || report.processes.iter().filter(|process| process.ended.is_none());
    let mut listed: Vec<&ProcessReport> = live().collect();
    listed.sort_by_key(|process| if process.is_suspect() { 0 } else { u64::MAX - process.rss_end_bytes });
    let mut pids = BTreeSet::new();
    listed.retain(|process| pids.len() < MAX_PROCESSES && pids.insert(process.pid));
    let each = |value: &dyn Fn(&ProcessReport) -> Option<f64>| -> Vec<(String, f64)> {
        listed.iter().filter_map(|process| Some((identity(process), value(process)?))).collect()
    };
    let mut findings = Vec::new();
    for process in listed.iter().filter(|process| locations == Locations::Shown && process.is_suspect()) {
        let mut places = BTreeSet::new();
        for finding in process.findings.iter().take(MAX_FINDINGS) {
            let place = label("location", &stack::place(finding.frame.as_deref()));
            findings.extend(
                places
                    .insert(place.clone())
                    .then(|| (format!("{},{place}", identity(process)), finding.resident_bytes as f64)),
            );
        }
    }
    let count =
        |wanted: &dyn Fn(&ProcessReport) -> bool| live().filter(|process| wanted(process)).count() as f64;
    let single = |value: f64| vec![(String::new(), value)];
    let families = [
        (
            "processes",
            "Live processes by verdict.",
            VERDICTS.map(|wanted| (verdict(wanted), count(&|process| process.verdict == wanted))).into(),
        ),
        ("traced_processes", "Live processes that have probes.", single(count(&|process| process.traced))),
        (
            "process_verdict",
            "1 for the verdict on a process.",
            listed
                .iter()
                .map(|process| (format!("{},{}", identity(process), verdict(process.verdict)), 1.0))
                .collect(),
        ),
        (
            "process_resident_bytes",
            "Its resident memory.",
            each(&|process| Some(process.rss_end_bytes as f64)),
        ),
        (
            "process_growth_bytes_per_second",
            "Its steady growth.",
            each(&|process| Some(if process.is_climbing { process.growth_bytes_per_s as f64 } else { 0.0 })),
        ),
        (
            "process_time_to_limit_seconds",
            "The time until it meets its nearest limit.",
            each(&|process| process.seconds_to_limit),
        ),
        ("finding_resident_bytes", "What a line of a suspect holds. It needs the bearer token.", findings),
        ("oom_kills_total", "OOM kills on the machine.", single(totals.oom_kills as f64)),
        ("lost_events_total", "Events that the probes could not record.", single(totals.lost_events as f64)),
    ];
    let mut text = String::new();
    for (name, help, series) in families {
        let sort = if name.ends_with("_total") { "counter" } else { "gauge" };
        let _ = writeln!(text, "# HELP leakbpf_{name} {help}\n# TYPE leakbpf_{name} {sort}");
        for (labels, value) in series {
            let labels = if labels.is_empty() { labels } else { format!("{{{labels}}}") };
            let _ = writeln!(text, "leakbpf_{name}{labels} {value}");
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::tests::trace;
    use crate::analysis::{Suppressions, report};

    #[test]
    fn the_series_are_bounded_and_names_stay_inside_their_quotes() {
        let trace = trace(
            |t| vec![t],
            |snapshot| {
                let first = snapshot.processes.remove(0);
                snapshot.processes.extend((0..80).map(|pid| {
                    let mut process = first.clone();
                    (process.id.pid.0, process.name) = (pid, "a\"} 1\n\\".into());
                    process
                }));
            },
        );
        let text = render(&report(&trace, &Suppressions::default()), Totals::default(), Locations::Shown);
        let series: Vec<&str> =
            text.lines().filter(|line| line.starts_with("leakbpf_process_verdict")).collect();
        assert_eq!(series.len(), MAX_PROCESSES);
        assert!(series[0].ends_with(r#"comm="a\"} 1\\n\\",verdict="leak"} 1"#), "{}", series[0]);
        assert!(text.contains("leakbpf_processes{verdict=\"leak\"} 80"));
    }

    #[test]
    fn withholding_locations_takes_away_the_findings_and_nothing_else() {
        let report = report(&trace(|t| vec![t], |_| {}), &Suppressions::default());
        let [shown, withheld] =
            [Locations::Shown, Locations::Withheld].map(|it| render(&report, Totals::default(), it));
        let (findings, rest): (Vec<&str>, Vec<&str>) =
            shown.lines().partition(|line| line.contains("location="));
        assert!(!findings.is_empty(), "{shown}");
        assert_eq!(withheld.lines().collect::<Vec<_>>(), rest);
    }
}
