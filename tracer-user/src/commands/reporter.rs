//! The end that both verbs share: from traces to outputs and an exit status.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, anyhow};
use clap::CommandFactory;
use clap::error::ErrorKind;

use crate::analysis::{self, Report, Suppressions, Trace, Verdict};
use crate::cli::{Cli, OutputOptions};
use crate::output::{Destinations, Style, file};

const LEAK_FOUND: u8 = 3;

pub struct Reporter {
    destinations: Destinations,
    pub suppressions: Suppressions,
    fail_on_leak: bool,
}

impl Reporter {
    /// Finds every mistake in the options that can be found before the work starts.
    /// `pid` is what `%p` stands for.
    pub fn new(options: &OutputOptions, pid: u32) -> Result<Self> {
        let style = Style { top: options.top, weight: options.weight };
        let paths: Vec<PathBuf> = options.outputs.iter().map(|path| file::expand(path, pid)).collect();
        let destinations = Destinations::plan(&paths, options.format, style)
            .unwrap_or_else(|problem| Cli::command().error(ErrorKind::InvalidValue, problem).exit());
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

    pub fn finish(&self, report: &Report) -> ExitCode {
        for pattern in self.suppressions.unused() {
            log::warn!("the suppression \"{pattern}\" matches no stack");
        }
        let errors = self.destinations.write(report, true);
        errors.iter().for_each(|error| log::error!("{error}"));
        if !errors.is_empty() {
            ExitCode::FAILURE
        } else if self.fail_on_leak && report.processes.iter().any(|process| process.verdict == Verdict::Leak)
        {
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
        let bytes =
            std::fs::read(path).map_err(|error| problem(&crate::os_reason(&error), "check the path"))?;
        if bytes.contains(&0) {
            return Err(problem("it is not UTF-8 text", "save it as UTF-8"));
        }
        suppressions.add(&String::from_utf8_lossy(&bytes));
    }
    Ok(suppressions)
}
