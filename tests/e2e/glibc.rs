//! Old and new releases of glibc, and its heaps on huge pages.

use std::process::Command;

use crate::exact_bytes::check_entry_points;
use crate::support::*;

/// Without a pool of huge pages, glibc lays its heaps out in the same way and uses small ones.
const HUGETLB: &str = "glibc.malloc.hugetlb=2";

fn check_between_windows(command: &mut Command) {
    let report = trace(command, &["--max-overhead", "2%"]);
    let process = report.process();
    assert!(process.rest["overhead"]["heap_traced_percent"].as_f64().unwrap() < 50.0);
    assert_eq!(process.total("mapping"), 0, "the program maps nothing itself");
    assert_eq!(report.expected.len(), 12);
    let (mut found_small, mut small) = (0, 0);
    for (function, &bytes) in &report.expected {
        let caller = if function.ends_with("posix_memalign") { "aligned" } else { function };
        let mut sites = process.sites_through(function).filter(|site| site.kind == "heap");
        assert!(sites.all(|site| site.functions()[0] == caller), "{function} has other frames inside it");
        let (found, count) = process.retained("heap", function);
        if function.starts_with("large") {
            assert_eq!(count, 40, "{function}");
            assert_near(function, found, bytes, count * 2 * PAGE);
        } else {
            assert!(found > 0, "{function}");
            (found_small, small) = (found_small + found, small + bytes);
        }
    }
    // How these are shared out is an estimate, whose error depends on the load.
    assert_near("the blocks in the heap", found_small, small, small / 8);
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
            fn no_probe_lies_where_a_patcher_would_copy_it() {
                run("heads.c", |command| drop(trace(command, &["--mode", "exact"])));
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
