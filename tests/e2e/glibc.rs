//! Old and new releases of glibc, and its heaps on huge pages.

use std::process::Command;

use crate::exact_bytes::check_entry_points;
use crate::support::*;

/// Without a pool of huge pages, glibc lays its heaps out in the same way and uses small ones.
const HUGETLB: &str = "glibc.malloc.hugetlb=2";

fn check_between_windows(command: &mut Command) {
    let report = trace(command, &["--max-overhead", "1%"]);
    let process = report.process();
    assert!(process.rest["overhead"]["heap_traced_percent"].as_f64().unwrap() < 50.0);
    assert_eq!(process.total("mapping"), 0, "the program maps nothing itself");
    assert_eq!(report.expected.len(), 12);
    for (function, &bytes) in &report.expected {
        let (found, count) = process.retained("heap", function);
        assert!(
            process.sites_through(function).all(|site| site.functions()[0] == function
                || site.kind != "heap"
                || site.functions()[0] == "aligned"),
            "{function} has frames of the allocator"
        );
        if function.starts_with("large") {
            // A block that is mapped just as the probes go on or come off is counted without its stack.
            assert_near(function, count, 40, 2);
            assert_near(function, found, bytes / 40 * count, count * 2 * PAGE);
        } else {
            assert_near(function, found, bytes, bytes / 4);
        }
    }
}

macro_rules! releases {
    ($($name:ident: $glibc:expr, $tunables:expr;)*) => {$(
        mod $name {
            use super::*;

            fn run(source: &str, check: fn(&mut Command)) {
                let Some((mut command, _folder)) = $glibc.compile(source) else { return };
                check(command.env("GLIBC_TUNABLES", $tunables));
            }

            #[test]
            fn every_entry_point() {
                run("entry_points.c", |command| check_entry_points(command, true));
            }

            #[test]
            fn every_arena_is_read() {
                run("arenas.c", |command| drop(check_arenas(command, 0)));
            }

            #[test]
            fn between_windows_blocks_go_to_their_callers() {
                run("between_windows.c", check_between_windows);
            }
        }
    )*};
}

releases! {
    v2_17: Glibc::Old("2.17"), "";
    v2_28: Glibc::Old("2.28"), "";
    installed: Glibc::Installed, "";
    installed_with_hugetlb: Glibc::Installed, HUGETLB;
    newest: Glibc::Newest, "";
    newest_with_hugetlb: Glibc::Newest, HUGETLB;
}
