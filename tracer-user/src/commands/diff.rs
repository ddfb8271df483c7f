//! `leakbpf diff`: what changed between two recordings.

use std::process::ExitCode;

use anyhow::Result;

use super::recordings;
use super::reporter::Reporter;
use crate::analysis::diff;
use crate::cli::{self, DiffOptions};
use crate::output::Format;

pub fn run(options: &DiffOptions) -> Result<ExitCode> {
    let reporter = Reporter::new(&options.output, std::process::id())?;
    if reporter.destinations.has(Format::Html) || reporter.destinations.has(Format::Pprof) {
        cli::refuse(
            "a comparison is written as text, json, folded or svg; for its flame graph, use -o diff.svg",
        );
    }
    let read = |path| recordings::merge(std::slice::from_ref(path), &[], &reporter.suppressions, true);
    let (Some(before), Some(after)) = (read(&options.old), read(&options.new)) else {
        return Ok(ExitCode::FAILURE);
    };
    Ok(reporter.finish(&diff::compare(&before, &after), &[&before, &after]))
}
