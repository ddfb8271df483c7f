//! `leakbpf report`: a report from recordings.

use std::process::ExitCode;

use anyhow::Result;

use super::recordings;
use super::reporter::Reporter;
use crate::cli::ReportOptions;

pub fn run(options: &ReportOptions) -> Result<ExitCode> {
    let reporter = Reporter::new(&options.output, std::process::id())?;
    let expected = options.expect.as_ref().map_or(&[][..], |hosts| &hosts.0);
    let report = recordings::merge(
        &options.files,
        expected,
        &reporter.suppressions,
        reporter.destinations.needs_detail(),
    );
    Ok(report.map_or(ExitCode::FAILURE, |report| reporter.finish(&report, &[&report])))
}
