//! Reads recordings and merges them.

use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::mpsc;

use anyhow::{Context, Result, anyhow, ensure};

use crate::analysis::{Merger, NodeStatus, Part, Report, Suppressions};
use crate::host;
use crate::recording::{self, Recording};
use crate::units::Seconds;

const MAX_READERS: usize = 8;

/// `None` if none can be read. Each that cannot has been told of, and is a damaged node in the report.
pub fn merge(
    given: &[PathBuf],
    expected: &[String],
    suppressions: &Suppressions,
    keeps_detail: bool,
) -> Option<Report> {
    let (mut merger, mut paths, mut has_read) = (Merger::default(), Vec::new(), false);
    merger.expect(expected.iter().cloned());
    let fail = |merger: &mut Merger, path: &Path, error: anyhow::Error| {
        log::error!("cannot read {}: {error:#}", path.display());
        merger.add_damaged(path.display().to_string(), format!("{error:#}"));
    };
    for given in given {
        paths.extend(expand(given).map_err(|error| fail(&mut merger, given, error)).unwrap_or_default());
    }
    read_all(&paths, &|path| read(path, suppressions, keeps_detail), |path, part| match part {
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
    has_read.then(|| merger.finish())
}

/// Reads on several threads, and gives the results in the order of `paths`.
fn read_all(
    paths: &[PathBuf],
    read: &(dyn Fn(&Path) -> Result<Part> + Sync),
    mut take: impl FnMut(&Path, Result<Part>),
) {
    let count = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_READERS);
    std::thread::scope(|scope| {
        let start = |first| {
            let (sender, parts) = mpsc::sync_channel(2);
            scope.spawn(move || {
                paths.iter().skip(first).step_by(count).all(|path| sender.send(read(path)).is_ok())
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

fn read(path: &Path, suppressions: &Suppressions, keeps_detail: bool) -> Result<Part> {
    let file = host::open_input(path)
        .map_err(|error| anyhow!("{}; check its path and its owner", crate::os_reason(&error)))?;
    let judge = || {
        let Recording { trace, is_finished } = recording::read(file)?;
        suppressions.try_on(trace.names.values());
        Ok((Part::of(&trace, suppressions, keeps_detail), trace.history.time, is_finished))
    };
    // One forged recording must not stop the report on the others.
    let judged = catch_unwind(AssertUnwindSafe(judge))
        .unwrap_or_else(|_| Err(anyhow!("its figures are damaged; copy it again")));
    let (mut part, time, is_finished) = judged?;

    if !is_finished {
        let length = Seconds(time.seconds());
        part.node.status = NodeStatus::Unfinished;
        part.node.problem = Some(format!(
            "it stops after {length}: the trace is still running, or was killed, or the file is damaged"
        ));
    }
    Ok(part)
}
