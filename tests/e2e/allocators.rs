//! Allocators other than glibc's: preloaded, linked, static, and the program's own.

use std::process::Command;

use crate::exact_bytes::check_entry_points;
use crate::support::*;

const EXACT: &[&str] = &["--mode", "exact"];

fn preloaded(workload: Workload, library: &str) -> Command {
    let mut command = workload.command();
    command.env("LD_PRELOAD", library);
    command
}

fn check_operators(command: &mut Command) {
    let report = trace(command, EXACT);
    let sizes = [
        ("by_new", 101, 1000),
        ("by_array_new", 102, 1000),
        ("by_nothrow_new", 103, 1000),
        ("by_aligned_new", 256, 1000),
        ("by_own_entry_point", 5001, 1000),
        ("by_large_new", 3 * MIB, 10),
    ];
    for (function, size, count) in sizes {
        assert_eq!(report.process().retained("heap", function), (size * count, count), "{function}");
        assert!(report.process().heap_site(function).reaches_start(), "{function}");
    }
    assert_eq!(report.process().retained("heap", "deleted"), (0, 0));
    assert_eq!(report.process().total("mapping"), 0);
}

macro_rules! preloaded_allocators {
    ($($name:ident: $library:literal,)*) => {$(
        mod $name {
            use super::*;

            #[test]
            fn every_entry_point() {
                check_entry_points(&mut preloaded(Workload::EntryPoints, $library), true);
            }

            #[test]
            fn operators_and_its_own_entry_points() {
                check_operators(&mut preloaded(Workload::Operators, $library));
            }

            #[test]
            fn many_threads() {
                let report = trace(&mut preloaded(Workload::Threads, $library), EXACT);
                let kept = (0..16).map(|index| 500 * (2000 + index)).sum();
                assert_eq!(report.process().retained("heap", "kept"), (kept, 16 * 500));
                assert_eq!(report.process().retained("heap", "temporary"), (0, 0));
            }

            #[test]
            fn no_probe_lies_where_a_patcher_would_copy_it() {
                trace(&mut preloaded(Workload::Heads, $library), EXACT);
            }

            #[test]
            fn a_sampled_leak_and_its_control() {
                check_sampled($library);
            }
        }
    )*};
}

preloaded_allocators! {
    jemalloc: "libjemalloc.so.2",
    tcmalloc: "libtcmalloc_minimal.so.4",
    mimalloc: "libmimalloc.so.2",
}

fn check_sampled(library: &str) {
    let report = trace(preloaded(Workload::Needle, library).arg("20"), &["--max-overhead", "10%"]);
    let process = report.process();
    assert_eq!(
        (&*process.verdict, process.sites[0].functions()[0]),
        ("leak", "leaked"),
        "{} {:?} {:?}",
        process.reason,
        process.growth,
        process.sites[0].rest
    );
    assert!(process.rest["notes"].to_string().contains("records cannot be read"));
    let control = trace(preloaded(Workload::Needle, library).args(["6", "control"]), &[]);
    assert_ne!(control.process().verdict, "leak");
}

#[test]
fn linked_and_static_ones() {
    for workload in [
        Workload::OperatorsWithJemalloc,
        Workload::OperatorsWithStaticJemalloc,
        Workload::OperatorsWithStaticTcmalloc,
        Workload::OperatorsWithMimalloc,
    ] {
        println!("{workload:?}");
        check_operators(&mut workload.command());
    }
    check_entry_points(&mut Workload::StaticJemallocEntryPoints.command(), true);
    check_entry_points(&mut Workload::StaticMuslEntryPoints.command(), false);
}

#[test]
fn one_that_the_user_names() {
    let report =
        trace(&mut Workload::OwnAllocator.command(), &["--mode", "exact", "--allocator", "ownalloc:slab_"]);
    assert_eq!(report.process().retained("heap", "kept"), (100_000, 100));
    assert_eq!(report.process().total("heap"), 100_000, "its slab is the same memory");
    assert!(!report.said.contains("warning"), "{}", report.said);

    let report = trace(&mut Workload::OwnAllocator.command(), &["--allocator", "ownalloc:slob_"]);
    assert!(report.said.contains("slob_malloc"), "{}", report.said);
}

#[test]
fn go_is_traced_by_pages_and_its_c_code_by_blocks() {
    let Some(go) = runtime("go/bin/go") else { return };
    let folder = tempfile::tempdir().unwrap();
    let program = folder.path().join("slices");
    let mut build = Command::new(go);
    build.args(["build", "-o"]).arg(&program).arg(sources().join("slices.go"));
    assert!(
        build
            .env("GOCACHE", folder.path().join("cache"))
            .envs([("CGO_ENABLED", "1"), ("CC", "gcc")])
            .status()
            .unwrap()
            .success()
    );
    let report = trace(&mut Command::new(program), EXACT);
    let process = report.process();
    let blocks =
        process.sites.iter().filter(|site| site.kind == "heap" && site.retained_bytes == 100 * site.count);
    assert_eq!(blocks.map(|site| site.count).sum::<u64>(), 64, "{process:#?}");
    assert_near("keepSlice", process.resident("main.keepSlice"), 64 * MIB, 6 * MIB);
}
