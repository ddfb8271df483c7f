//! The JSON report, as a user's script would read it.

use std::collections::BTreeMap;
use std::process::Output;

use serde::Deserialize;
use serde_json::Value;

#[derive(Debug, Deserialize)]
pub struct Report {
    pub schema: u32,
    pub mode: String,
    pub duration_s: f64,
    pub quality: Value,
    pub processes: Vec<Process>,
    #[serde(default)]
    pub jobs: Vec<Value>,
    pub causes: Vec<Value>,
    pub nodes: Vec<Value>,
    /// What leakbpf said on standard error.
    #[serde(skip)]
    pub said: String,
    /// Resident bytes by function, by the workload's own count.
    #[serde(skip)]
    pub expected: BTreeMap<String, u64>,
    #[serde(skip)]
    pub digest: Digest,
}

/// The gist of a report, which is printed if the test that holds it fails.
#[derive(Debug, Default)]
pub struct Digest(String);

impl Drop for Digest {
    fn drop(&mut self) {
        if std::thread::panicking() {
            println!("{}", self.0);
        }
    }
}

#[derive(Debug, Deserialize)]
pub struct Process {
    pub pid: u32,
    pub comm: String,
    pub host: String,
    pub labels: BTreeMap<String, String>,
    pub verdict: String,
    pub reason: String,
    pub ended: Option<String>,
    pub rss_start_bytes: i64,
    pub rss_end_bytes: i64,
    pub growth: BTreeMap<String, i64>,
    pub threads: Vec<Value>,
    pub sites: Vec<Site>,
    #[serde(flatten)]
    pub rest: Value,
}

#[derive(Debug, Deserialize)]
pub struct Site {
    pub kind: String,
    pub retained_bytes: u64,
    pub resident_bytes: u64,
    pub count: u64,
    pub truncated: bool,
    pub stack: Vec<Frame>,
    #[serde(flatten)]
    pub rest: Value,
}

#[derive(Debug, Deserialize)]
pub struct Frame {
    pub function: String,
    pub file: Option<String>,
    pub line: Option<u64>,
    pub module: Option<String>,
    pub module_directory: Option<String>,
}

impl Report {
    pub fn parse(json: &[u8], said: &[u8]) -> Self {
        let said = String::from_utf8_lossy(said).into_owned();
        let report: Self =
            serde_json::from_slice(json).unwrap_or_else(|error| panic!("{error}; leakbpf said: {said}"));
        assert_eq!(report.schema, 1);
        for process in &report.processes {
            assert_eq!(process.growth.values().sum::<i64>(), process.rss_end_bytes - process.rss_start_bytes);
        }
        Self { said, digest: report.digest(), ..report }
    }

    fn digest(&self) -> Digest {
        let mut lines = vec![format!("the report: {}", self.quality)];
        for Process { comm, verdict, reason, growth, sites, .. } in self.processes.iter().take(2) {
            lines.push(format!("{comm}: {verdict}, {reason} {growth:?}"));
            for site @ Site { kind, retained_bytes, count, truncated, .. } in sites.iter().take(5) {
                let stack = site.functions()[..site.stack.len().min(4)].join(" < ");
                let cut = if *truncated { ", cut" } else { "" };
                lines.push(format!("  {kind}, {retained_bytes} B in {count}{cut}: {stack}"));
            }
        }
        Digest(lines.join("\n"))
    }

    pub fn of_success(output: &Output) -> Self {
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Self::parse(&output.stdout, &output.stderr)
    }

    pub fn leaking(&self) -> Vec<&Process> {
        self.processes.iter().filter(|process| process.verdict == "leak").collect()
    }

    /// The only process, of a trace that lost nothing.
    #[track_caller]
    pub fn process(&self) -> &Process {
        assert_eq!((self.processes.len(), &self.quality["lost_events"]), (1, &0.into()), "{}", self.quality);
        &self.processes[0]
    }
}

impl Process {
    /// The line of its first finding.
    pub fn line(&self) -> Option<u64> {
        self.rest["findings"][0]["frame"]["line"].as_u64()
    }

    pub fn sites_through(&self, function: &str) -> impl Iterator<Item = &Site> {
        self.sites.iter().filter(move |site| site.passes_through(function))
    }

    /// Bytes and count, over the sites of one kind whose stacks have `function`.
    pub fn retained(&self, kind: &str, function: &str) -> (u64, u64) {
        let sites = self.sites_through(function).filter(|site| site.kind == kind);
        sites.fold((0, 0), |(bytes, count), site| (bytes + site.retained_bytes, count + site.count))
    }

    pub fn resident(&self, function: &str) -> u64 {
        self.sites_through(function).map(|site| site.resident_bytes).sum()
    }

    #[track_caller]
    pub fn heap_site(&self, function: &str) -> &Site {
        let sites: Vec<_> = self.sites_through(function).filter(|site| site.kind == "heap").collect();
        assert_eq!(sites.len(), 1, "{function}: {sites:#?}");
        sites[0]
    }

    pub fn total(&self, kind: &str) -> u64 {
        self.sites.iter().filter(|site| site.kind == kind).map(|site| site.retained_bytes).sum()
    }
}

impl Site {
    pub fn functions(&self) -> Vec<&str> {
        self.stack.iter().map(|frame| frame.function.as_str()).collect()
    }

    pub fn passes_through(&self, function: &str) -> bool {
        self.functions().contains(&function)
    }

    /// It is unmarked, and it does end at the program's entry point.
    pub fn reaches_start(&self) -> bool {
        !self.truncated && self.functions().last() == Some(&"_start")
    }
}

#[track_caller]
pub fn assert_near(what: &str, found: u64, expected: u64, slack: u64) {
    assert!(found.abs_diff(expected) <= slack, "{what}: found {found}, expected {expected} within {slack}");
}
