//! The end that the verbs share: from traces to outputs and an exit status.

use std::io::Read;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, anyhow};

use crate::analysis::{self, NodeStatus, Report, Suppressions, Trace};
use crate::cli::{self, OutputOptions};
use crate::host;
use crate::output::{self, Destinations, Document, Style};

const LEAK_FOUND: u8 = 3;
const MAX_SUPPRESSIONS_BYTES: usize = 1 << 20;

pub struct Reporter {
    pub destinations: Destinations,
    pub suppressions: Suppressions,
    fail_on_leak: bool,
}

impl Reporter {
    /// Finds every mistake in the options that can be found before the work starts.
    /// `pid` is what `%p` stands for.
    pub fn new(options: &OutputOptions, pid: u32) -> Result<Self> {
        let style =
            Style { top: options.top, weight: options.weight, split: options.split, has_colour: false };
        let paths: Vec<PathBuf> = options.outputs.iter().map(|path| output::expand(path, pid)).collect();
        let destinations =
            Destinations::plan(&paths, options.format, style).unwrap_or_else(|problem| cli::refuse(&problem));
        destinations.check()?;
        Ok(Self {
            destinations,
            suppressions: read_suppressions(&options.suppressions)?,
            fail_on_leak: options.fail_on_leak,
        })
    }

    pub fn judge(&self, trace: &Trace) -> Report {
        self.suppressions.try_on(trace.names.values());
        analysis::report(trace, &self.suppressions)
    }

    pub fn interim(&self, trace: &Trace) {
        let errors = self.destinations.write(&self.judge(trace), false);
        errors.iter().for_each(|error| log::warn!("{error}"));
    }

    /// `reports` are those that `document` is made from. The verdicts of the last one count.
    pub fn finish(&self, document: &dyn Document, reports: &[&Report]) -> ExitCode {
        for pattern in self.suppressions.unused() {
            log::warn!("the suppression \"{pattern}\" matches no stack");
        }
        let errors = self.destinations.write(document, true);
        errors.iter().for_each(|error| log::error!("{error}"));
        let mut nodes = reports.iter().flat_map(|report| &report.nodes);
        if !errors.is_empty() || nodes.any(|node| node.status == NodeStatus::Damaged) {
            ExitCode::FAILURE
        } else if self.fail_on_leak && reports.last().is_some_and(|report| report.has_leak()) {
            ExitCode::from(LEAK_FOUND)
        } else {
            ExitCode::SUCCESS
        }
    }
}

pub fn read_suppressions(paths: &[PathBuf]) -> Result<Suppressions> {
    let mut suppressions = Suppressions::default();
    for path in paths {
        let problem = |reason: &str, remedy| {
            anyhow!("cannot read the suppressions in {}: {reason}; {remedy}", path.display())
        };
        let mut bytes = Vec::new();
        host::open_input(path)
            .and_then(|file| file.take(MAX_SUPPRESSIONS_BYTES as u64 + 1).read_to_end(&mut bytes))
            .map_err(|error| problem(&crate::os_reason(&error), "check the path"))?;
        if bytes.len() > MAX_SUPPRESSIONS_BYTES {
            return Err(problem("it is larger than 1 MiB", "use wildcards, or split it"));
        }
        if bytes.contains(&0) {
            return Err(problem("it is not UTF-8 text", "save it as UTF-8"));
        }
        suppressions.add(&String::from_utf8_lossy(&bytes));
    }
    Ok(suppressions)
}
