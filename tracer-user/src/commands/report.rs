//! `leakbpf report`: a report from recordings.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::mpsc;

use anyhow::{Context, Result, anyhow, ensure};

use super::reporter::Reporter;
use crate::analysis::{Merger, NodeStatus, Part, Suppressions};
use crate::cli::ReportOptions;
use crate::recording::{self, Recording};
use crate::units::Seconds;

const MAX_READERS: usize = 8;

pub fn run(options: &ReportOptions) -> Result<ExitCode> {
    let reporter = Reporter::new(&options.output, std::process::id())?;
    let (mut merger, mut paths, mut has_read, mut has_failed) = (Merger::default(), Vec::new(), false, false);
    merger.expect(options.expect.iter().flat_map(|hosts| hosts.0.clone()));
    let mut fail = |merger: &mut Merger, path: &Path, error: anyhow::Error| {
        log::error!("cannot read {}: {error:#}", path.display());
        merger.add_damaged(path.display().to_string(), format!("{error:#}"));
        has_failed = true;
    };
    for given in &options.files {
        paths.extend(expand(given).map_err(|error| fail(&mut merger, given, error)).unwrap_or_default());
    }
    read_all(&paths, &reporter.suppressions, |path, part| match part {
        Ok(mut part) => {
            // The report on one recording is the same as the live one.
            part.node.file = (paths.len() > 1).then(|| path.display().to_string());
            if let (NodeStatus::Unfinished, Some(problem)) = (part.node.status, &part.node.problem) {
                log::warn!("{} {}", path.display(), problem.trim_start_matches("it "));
            }
            merger.add(part);
            has_read = true;
        }
        Err(error) => fail(&mut merger, path, error),
    });
    if !has_read {
        return Ok(ExitCode::FAILURE);
    }
    let status = reporter.finish(&merger.finish());
    Ok(if has_failed { ExitCode::FAILURE } else { status })
}

/// Reads on several threads, and gives the results in the order of `paths`.
fn read_all(paths: &[PathBuf], suppressions: &Suppressions, mut take: impl FnMut(&Path, Result<Part>)) {
    let count = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_READERS);
    std::thread::scope(|scope| {
        let start = |first| {
            let (sender, parts) = mpsc::sync_channel(2);
            scope.spawn(move || {
                paths
                    .iter()
                    .skip(first)
                    .step_by(count)
                    .all(|path| sender.send(read(path, suppressions)).is_ok())
            });
            parts
        };
        let readers: Vec<_> = (0..count).map(start).collect();
        for (path, reader) in paths.iter().zip(readers.iter().cycle()) {
            take(path, reader.recv().unwrap_or_else(|error| Err(error.into())));
        }
    });
}

fn expand(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let entries =
        fs::read_dir(path).context("the folder cannot be listed")?.flatten().map(|entry| entry.path());
    // The prolog makes a folder for each job.
    let inside = |path: &Path| fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path());
    let entries = entries.flat_map(|path| inside(&path).chain([path]).collect::<Vec<_>>());
    // One that has lost its start is still known by its name, and must be listed as damaged.
    let is_named =
        |path: &Path| path.is_file() && path.extension().is_some_and(|extension| extension == "leakbpf");
    let is_draft =
        |path: &Path| path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b".leakbpf-"));
    let mut paths: Vec<PathBuf> =
        entries.filter(|path| !is_draft(path) && (is_named(path) || recording::is_recording(path))).collect();
    ensure!(
        !paths.is_empty(),
        "the folder has no recordings that you can read; make one with leakbpf --record FILE"
    );
    paths.sort();
    Ok(paths)
}

fn read(path: &Path, suppressions: &Suppressions) -> Result<Part> {
    let file = File::open(path)
        .map_err(|error| anyhow!("{}; check its path and its owner", crate::os_reason(&error)))?;
    let Recording { trace, is_finished } = recording::read(file)?;
    suppressions.try_on(trace.names.values());
    let mut part = Part::of(&trace, suppressions);

    if !is_finished {
        let length = Seconds(trace.history.time.seconds());
        part.node.status = NodeStatus::Unfinished;
        part.node.problem = Some(format!(
            "it stops after {length}: the trace is still running, or was killed, or the file is damaged"
        ));
    }
    Ok(part)
}
