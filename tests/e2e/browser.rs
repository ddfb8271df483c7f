//! The HTML report in headless Chromium. The steps are in tests/browser.

use std::path::Path;
use std::process::Command;

use crate::support::*;

/// Runs a case of `report.mjs` on the page and the JSON that `recordings` give.
pub fn check(case: &str, recordings: &Path, options: &[&str]) {
    let (Some(node), Some(tools)) = (runtime("node/bin/node"), runtime("browser/node_modules")) else {
        return;
    };
    let folder = tempfile::tempdir().unwrap();
    let mut report = leakbpf();
    report.current_dir(&folder).arg("report").arg(recordings).args(options);
    let written = report.args(["-o", "report.html", "-o", "report.json"]).output().unwrap();
    assert!(written.status.success(), "{}", said(&written));
    let mut browse = Command::new(node);
    let output = browse
        .arg(sources().join("../browser/report.mjs"))
        .arg(case)
        .arg(tools)
        .current_dir(&folder)
        .output()
        .unwrap();
    println!("{}", said(&output));
    assert!(output.status.success());
}

#[test]
fn one_process_is_zoomed_searched_sorted_and_filtered_by_mouse_and_by_keyboard() {
    let folder = tempfile::tempdir().unwrap();
    check("process", &record(folder.path(), "node1", &Workload::Workers.command()), &[]);
}

#[test]
fn merged_recordings_have_a_cluster_view() {
    let folder = tempfile::tempdir().unwrap();
    std::thread::scope(|scope| {
        for (host, workload) in [("node1", Workload::Workers), ("node2", Workload::FixedWorkers)] {
            let folder = folder.path();
            scope.spawn(move || record(folder, host, &workload.command()));
        }
    });
    check("cluster", folder.path(), &["--expect", "node[1-3]"]);
}

#[test]
fn a_program_that_frees_all_as_it_exits_is_shown_at_its_peak() {
    let folder = tempfile::tempdir().unwrap();
    let recording = record(folder.path(), "node1", Workload::Hog.command().arg("spike"));
    check("peak", &recording, &[]);
    let folded = leakbpf()
        .arg("report")
        .arg(&recording)
        .args(["--weight", "peak", "--format", "folded"])
        .output()
        .unwrap();
    assert_near("the peak", crate::outputs::weight_through(&said(&folded), ";spike"), 64 * MIB, MIB);
}

#[test]
fn fifty_thousand_sites() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("branches.leakbpf");
    let report =
        trace(&mut Workload::Branches.command(), &["--mode", "exact", "--record", path.to_str().unwrap()]);
    assert!(report.process().sites.len() > 50_000);
    check("large", &path, &[]);
}
