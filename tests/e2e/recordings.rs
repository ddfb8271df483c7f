//! A recording gives the report of its trace, later and without root.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use nix::sys::signal::Signal;

use crate::errors::{assert_fails, unprivileged};
use crate::support::*;

/// A steady leak from the function `leaked`, recorded in format version 1. It must open in every later release.
pub fn version_1() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/recordings/version-1.leakbpf")
}

#[test]
fn a_recording_gives_the_same_report_without_root_and_without_the_program() {
    let folder = tempfile::tempdir().unwrap();
    let (program, path) = (folder.path().join("app"), folder.path().join("job"));
    assert!(
        std::process::Command::new("cp")
            .arg(Workload::CorpusHeap.path())
            .arg(&program)
            .status()
            .unwrap()
            .success()
    );
    let mut target =
        Target::start(std::process::Command::new(&program).arg("steady").env("SECONDS_TO_RUN", "4"));
    let tracer = Tracer::attach(&[&target], &["--record", path.to_str().unwrap()]);
    target.go();
    target.wait_until_done();
    target.finish();
    let live = tracer.wait();
    fs::remove_file(program).unwrap();

    fs::set_permissions(&path, fs::Permissions::from_mode(0o644)).unwrap();
    let replayed = unprivileged(&folder).args(["report", "--format", "json"]).arg(&path).output().unwrap();
    assert_eq!(
        (String::from_utf8_lossy(&replayed.stdout), &replayed.stderr[..]),
        (String::from_utf8_lossy(&live.stdout), &b""[..])
    );
    assert!(Report::of_success(&replayed).process().sites[0].passes_through("leaked"));
}

#[test]
fn a_recording_outlives_a_tracer_that_is_killed() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("job");
    let mut target = Target::start(Workload::CorpusHeap.command().arg("steady").env("SECONDS_TO_RUN", "6"));
    let tracer = Tracer::attach(&[&target], &["--record", path.to_str().unwrap()]);
    target.go();
    target.wait_until_done();
    tracer.signal(Signal::SIGKILL);
    tracer.wait();
    let report = Report::of_success(
        &leakbpf().args(["report", "--format", "json"]).arg(folder.path()).output().unwrap(),
    );
    assert!(report.said.contains("was killed"), "{}", report.said);
    assert!(report.process().sites[0].passes_through("leaked"));
}

#[test]
fn a_recording_in_format_version_1_opens() {
    let report = Report::of_success(
        &leakbpf().args(["report", "--format", "json"]).arg(version_1()).output().unwrap(),
    );
    let (process, site) = (report.process(), report.process().heap_site("leaked"));
    assert_eq!((process.verdict.as_str(), site.count, site.retained_bytes), ("leak", 400, 8_001_197));
    assert!(report.said.is_empty() && site.reaches_start() && site.stack[0].line.is_some());
}

#[test]
fn a_leak_fails_the_run_on_request_unless_it_is_suppressed() {
    let folder = tempfile::tempdir().unwrap();
    let known = folder.path().join("known.txt");
    fs::write(&known, "# the log is meant to grow\r\nleak:leaked\r\nmisspelt\r\n").unwrap();
    let run = |options: &[&str]| leakbpf().arg("report").arg(version_1()).args(options).output().unwrap();
    assert_eq!((run(&[]).status.code(), run(&["--fail-on-leak"]).status.code()), (Some(0), Some(3)));
    let suppressed = run(&["--fail-on-leak", "--suppressions", known.to_str().unwrap()]);
    assert!(
        suppressed.status.success()
            && String::from_utf8_lossy(&suppressed.stderr).contains("\"misspelt\" matches no stack")
    );
}

#[test]
fn what_is_not_a_recording_is_refused() {
    assert_fails(leakbpf().arg("report").arg(Workload::Simple.path()), &["not a recording", "--record"]);
    assert_fails(leakbpf().args(["report", "/no/such/file"]), &["no such file"]);
}
