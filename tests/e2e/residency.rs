//! Resident bytes follow the kernel, however the pages come and go.

use crate::support::*;

#[test]
fn every_way_of_becoming_resident_is_charged_to_its_site() {
    let report = trace(Workload::Residency.command().arg(Workload::Vectors.path()), &["--mode", "exact"]);
    let process = report.process();
    assert_eq!(report.expected.len(), 26);
    for (function, &bytes) in &report.expected {
        // Where huge pages are always on, a block's header brings one with it.
        let header = if function == "new_half_used_block" { 2 * MIB } else { 0 };
        assert_near(function, process.resident(function), bytes, (bytes / 50).max(4 * PAGE) + header);
    }
    let growth = process.rss_end_bytes - process.rss_start_bytes;
    assert!(process.growth["unexplained_bytes"].abs() <= growth / 100, "{:?}", process.growth);
    assert_near("shared memory", process.growth["shmem_bytes"] as u64, 4 * MIB, 256 * KIB);
}

fn check_refaults(variant: &str, functions: usize) {
    let report = trace(Workload::Refaults.command().arg(variant), &["--mode", "exact"]);
    let process = report.process();
    assert_eq!(report.expected.len(), functions);
    // The kernel's counters lag by some pages on each CPU.
    for (function, &bytes) in &report.expected {
        assert_near(function, process.resident(function), bytes, MIB / 2);
    }
}

#[test]
fn a_fault_on_a_resident_page_is_no_first_touch_and_one_on_a_page_that_left_is() {
    check_refaults("scanned", 5);
}

#[test]
fn a_fault_on_a_resident_page_that_no_scan_has_reached_is_no_first_touch() {
    check_refaults("unscanned", 3);
}

#[test]
fn what_was_held_before_the_trace_is_told_by_category() {
    let target = Target::start(Workload::CorpusHeap.command().arg("full_cache"));
    let report = Tracer::attach(&[&target], &[]).stop();
    let before = |name: &str| report.process().rest["before_trace"][name].as_u64().unwrap();
    assert_near("the cache", before("heap_live_bytes"), 1600 * 30_000, 2 * MIB);
    assert_near("its table", before("anon_mapping_bytes"), 8 * MIB, MIB);
    assert!(before("heap_free_bytes") < 2 * MIB && before("file_bytes") > 0);
}

#[test]
fn a_gpu_driver_is_named_as_a_blind_spot() {
    let folder = tempfile::tempdir().unwrap();
    let driver = folder.path().join("libcuda.so.1");
    std::fs::copy(Workload::Library.path(), &driver).unwrap();
    let notes = |command: &mut _| trace(command, &[]).process().rest["notes"].to_string();
    assert!(
        notes(Workload::Simple.command().env("LD_PRELOAD", driver)).contains("Device memory is not seen")
    );
    assert!(!notes(&mut Workload::Simple.command()).contains("Device"));
}
