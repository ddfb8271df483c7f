//! `leakbpf report`: a report from recordings.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, ensure};

use super::reporter::Reporter;
use crate::analysis::Trace;
use crate::cli::ReportOptions;
use crate::recording::{self, Recording};
use crate::units::Seconds;

pub fn run(options: &ReportOptions) -> Result<ExitCode> {
    let reporter = Reporter::new(&options.output)?;
    let (mut traces, mut has_failed) = (Vec::new(), false);
    let mut fail = |path: &Path, error| {
        log::error!("cannot read {}: {error:#}", path.display());
        has_failed = true;
    };
    for given in &options.files {
        for path in expand(given).map_err(|error| fail(given, error)).unwrap_or_default() {
            traces.extend(read(&path).map_err(|error| fail(&path, error)));
        }
    }
    if traces.is_empty() {
        return Ok(ExitCode::FAILURE);
    }
    let status = reporter.finish(&traces.iter().collect::<Vec<_>>());
    Ok(if has_failed { ExitCode::FAILURE } else { status })
}

fn expand(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let entries =
        fs::read_dir(path).context("the folder cannot be listed")?.flatten().map(|entry| entry.path());
    let mut paths: Vec<PathBuf> = entries.filter(|path| recording::is_recording(path)).collect();
    ensure!(
        !paths.is_empty(),
        "the folder has no recordings that you can read; make one with leakbpf --record FILE"
    );
    paths.sort();
    Ok(paths)
}

fn read(path: &Path) -> Result<Trace> {
    let file = File::open(path)
        .map_err(|error| anyhow!("{}; check its path and its owner", crate::os_reason(&error)))?;
    let Recording { trace, is_finished } = recording::read(file)?;
    if !is_finished {
        let length = Seconds(trace.history.time.seconds());
        log::warn!(
            "{} stops after {length}: the trace is still running, or was killed, or the file is damaged",
            path.display()
        );
    }
    Ok(trace)
}
