//! Each site and each thread gets exactly the bytes that it holds.

use std::fs;
use std::process::Command;

use crate::support::*;

const EXACT: &[&str] = &["--mode", "exact"];

pub fn check_entry_points(command: &mut Command, has_pvalloc: bool) {
    let report = trace(command, EXACT);
    let process = report.process();
    let sizes = [
        ("by_malloc", 1001),
        ("by_calloc", 1002),
        ("by_realloc_of_null", 1003),
        ("by_memalign", 1005),
        ("by_small_memalign", 1006),
        ("by_posix_memalign", 1007),
        ("by_aligned_alloc", 1024),
        ("by_valloc", 1008),
        ("by_strdup", 13),
        ("by_empty_malloc", 0),
        ("by_realloc", 2001),
        ("by_reallocarray", 2002),
        ("by_large_realloc", 900 * KIB),
        ("survives_failure", 4004),
        ("above_mmap_threshold", MIB),
    ];
    let mut total = 3003;
    assert_eq!(process.retained("heap", "realloc_of_older_block"), (3003, 1));
    for (function, size) in sizes.into_iter().chain(has_pvalloc.then_some(("by_pvalloc", 1009))) {
        assert_eq!(process.retained("heap", function), (10 * size, 10), "{function}");
        total += 10 * size;
    }
    assert_eq!(process.total("heap"), total, "nothing else is retained");
    assert_eq!(process.total("mapping"), 0, "a block with its own mapping counts once");
    // The rest of a huge page at either end of the blocks goes to the code that touched it.
    let setting = std::fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled").unwrap_or_default();
    let beyond = if setting.contains("[always]") { 4 * MIB } else { 0 };
    assert!(process.retained("pages", "above_mmap_threshold").0 <= beyond, "and so do its pages");
}

#[test]
fn every_entry_point_of_glibc() {
    check_entry_points(&mut Workload::EntryPoints.command(), true);
}

#[test]
fn every_entry_point_in_a_static_program() {
    check_entry_points(&mut Workload::StaticEntryPoints.command(), true);
}

#[test]
fn every_entry_point_of_musl() {
    check_entry_points(&mut Workload::MuslEntryPoints.command(), false);
}

#[test]
fn mappings_through_partial_unmaps_remaps_and_failures() {
    for mode in ["exact", "pages"] {
        let report = trace(&mut Workload::Mappings.command(), &["--mode", mode]);
        let pages = [
            ("whole", 769),
            ("with_hole", 7),
            ("survives_failure", 5),
            ("grown", 2048),
            ("shrunk", 6),
            ("overlaid", 11),
            ("raw", 13),
            ("by_sbrk", 15),
            ("by_shmat", 19),
        ];
        for (function, pages) in pages {
            assert_eq!(
                report.process().retained("mapping", function),
                (pages * PAGE, 1),
                "{function} in {mode} mode"
            );
        }
        let overlay = 9;
        assert_eq!(
            report.process().total("mapping"),
            (pages.iter().map(|row| row.1).sum::<u64>() + overlay) * PAGE
        );
    }
}

#[test]
fn many_threads_at_once_with_frees_on_other_threads() {
    let report = trace(&mut Workload::Threads.command(), EXACT);
    let process = report.process();
    let kept = |index: u64| 500 * (2000 + index);
    assert_eq!(process.retained("heap", "kept"), ((0..16).map(kept).sum(), 16 * 500));
    assert_eq!(process.retained("heap", "freed_elsewhere"), (16 * 72, 16));
    assert_eq!(process.retained("heap", "temporary"), (0, 0));
    assert_eq!(process.retained("mapping", "kept_mapping"), (16 * 50 * PAGE, 16 * 50));
    assert_eq!(process.retained("mapping", "temporary_mapping"), (0, 0));
    assert!(process.sites_through("work").all(|site| !site.truncated));

    for index in 0..16 {
        let thread =
            process.threads.iter().find(|thread| thread["name"] == format!("worker-{index}")).unwrap();
        assert_eq!(thread["heap_bytes"], kept(index) + 72, "{thread}");
        assert!(thread["retained_bytes"].as_u64() >= Some(kept(index) + 72 + 50 * PAGE), "{thread}");
    }
    let by_threads: u64 = process.threads.iter().filter_map(|thread| thread["retained_bytes"].as_u64()).sum();
    assert_eq!(by_threads, process.sites.iter().map(|site| site.retained_bytes).sum::<u64>());
}

#[test]
fn a_preloaded_wrapper_and_what_it_wraps_count_once() {
    let report = trace(Workload::Simple.command().env("LD_PRELOAD", Workload::Wrapper.path()), EXACT);
    assert_eq!(report.process().retained("heap", "kept"), (100_000, 100));
    assert_eq!(report.process().total("heap"), 100_000);
}

const LIBC: &str = "/lib/x86_64-linux-gnu/libc.so.6";

#[test]
fn a_libc_and_a_program_that_have_been_replaced() {
    let folder = tempfile::tempdir().unwrap();
    let files = [folder.path().join("libc.so.6"), folder.path().join("simple")];
    fs::copy(LIBC, &files[0]).unwrap();
    assert!(Command::new("cp").arg(Workload::Simple.path()).arg(&files[1]).status().unwrap().success());
    let mut target = Target::start(Command::new(&files[1]).env("LD_LIBRARY_PATH", folder.path()));
    for file in &files {
        fs::remove_file(file).and_then(|()| fs::write(file, "something else")).unwrap();
    }
    let tracer = Tracer::attach(&[&target], EXACT);
    target.go();
    target.wait_until_done();
    let report = tracer.stop();
    assert_eq!(report.process().retained("heap", "kept"), (100_000, 100));
    assert!(report.process().heap_site("kept").reaches_start());
}

#[test]
fn a_libc_that_only_the_targets_mount_namespace_has() {
    let folder = tempfile::tempdir().unwrap();
    let script = format!(
        r#"mount -t tmpfs none "$0" && cp {LIBC} "$1" "$0" && LD_LIBRARY_PATH="$0" exec "$0/simple""#
    );
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-c", &script]).arg(folder.path()).arg(Workload::Simple.path());
    let report = trace(&mut command, EXACT);
    assert_eq!(report.process().retained("heap", "kept"), (100_000, 100));
}

#[test]
fn a_process_whose_main_thread_has_ended() {
    assert_eq!(
        trace(&mut Workload::Leaderless.command(), EXACT).process().retained("heap", "kept"),
        (301, 1)
    );
}

#[test]
fn other_processes_with_the_same_libc_are_not_seen() {
    let (mut target, mut bystander) =
        (Target::start(&mut Workload::Simple.command()), Target::start(&mut Workload::Threads.command()));
    let tracer = Tracer::attach(&[&target], EXACT);
    for process in [&mut bystander, &mut target] {
        process.go();
        process.wait_until_done();
    }
    assert_eq!(tracer.stop().process().total("heap"), 100_000);
}
