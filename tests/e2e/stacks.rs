//! Stacks are whole and rightly named, without frame pointers.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::support::*;

const EXACT: &[&str] = &["--mode", "exact"];

#[test]
fn awkward_stacks_reach_the_entry_point_both_from_the_probe_and_from_the_collector() {
    let report = trace(Workload::Stacks.command().arg(Workload::Library.path()), EXACT);
    let process = report.process();
    let cases = [
        ("compare", "sorts", 101),
        ("recurses", "main", 102),
        ("with_untouched_frame", "main", 103),
        ("with_realigned_frame", "main", 104),
        ("in_handler", "interrupted", 105),
        ("inlined_inner", "inlines", 106),
        ("library_allocate", "calls_library", 107),
    ];
    for (innermost, outer, size) in cases {
        // One site with both blocks shows that the two unwinders agree.
        let site = process.heap_site(innermost);
        assert_eq!((site.retained_bytes, site.count, site.functions()[0]), (2 * size, 2, innermost));
        assert!(site.passes_through(outer) && site.reaches_start(), "{site:#?}");
    }

    let deep = process.heap_site("recurses").functions();
    assert_eq!(deep.iter().filter(|function| **function == "recurses").count(), 400);
    assert_eq!(process.heap_site("compare").stack[1].module.as_deref(), Some("libc.so.6"));
    assert_eq!(process.heap_site("library_allocate").stack[0].module.as_deref(), Some("library"));

    let inlined = [("inlined_inner", "inner"), ("inlined_outer", "outer"), ("inlines", "caller")];
    for (frame, (function, mark)) in process.heap_site("inlines").stack.iter().zip(inlined) {
        assert_eq!((frame.function.as_str(), frame.line), (function, Some(line_of("stacks.c", mark))));
        assert!(frame.file.as_ref().unwrap().ends_with("/stacks.c"));
    }
}

fn heap_sites_with<'a>(process: &'a Process, part: &'a str) -> impl Iterator<Item = &'a Site> {
    process
        .sites
        .iter()
        .filter(move |site| site.kind == "heap" && site.functions().iter().any(|name| name.contains(part)))
}

#[test]
fn cpp_new_shows_with_its_demangled_caller() {
    let report = trace(&mut Workload::Classes.command(), EXACT);
    let bytes = |part| heap_sites_with(report.process(), part).map(|site| site.retained_bytes).sum::<u64>();
    assert_eq!(
        ["shop::Basket<int>::fill(int)", "shop::by_vector", "shop::deleted"].map(bytes),
        [1000, 824, 0]
    );
    let site = heap_sites_with(report.process(), "Basket").next().unwrap();
    assert!(site.functions()[0].starts_with("operator new") && site.reaches_start(), "{site:#?}");
}

#[test]
fn rusts_allocator_shows_with_its_demangled_caller() {
    let report = trace(&mut Workload::Vectors.command(), EXACT);
    let site = report.process().heap_site("vectors::store::remember");
    assert!(site.retained_bytes == 4000 && site.reaches_start(), "{site:#?}");
    assert_eq!(report.process().rest["findings"][0]["frame"]["function"], "vectors::store::remember");
}

#[test]
fn a_stripped_program_has_offsets_until_its_debug_file_is_found_by_build_id() {
    let folder = tempfile::tempdir().unwrap();
    let run = |program: &str, arguments: &[&Path]| {
        let output = Command::new(program).args(arguments).output().unwrap();
        assert!(output.status.success());
        String::from_utf8(output.stdout).unwrap()
    };
    let (whole, stripped) = (Workload::Simple.path(), folder.path().join("stripped"));
    run("strip", &[&whole, Path::new("-o"), &stripped]);

    let report = trace(&mut Command::new(&stripped), EXACT);
    let site = report.process().sites.iter().find(|site| site.retained_bytes == 100_000).unwrap();
    assert!(site.functions()[0].starts_with("stripped+0x") && !site.truncated, "{site:#?}");

    let notes = run("readelf", &[Path::new("--notes"), &whole]);
    let id = notes.split("Build ID: ").nth(1).unwrap().split_whitespace().next().unwrap();
    let debug_file = folder.path().join(format!(".build-id/{}/{}.debug", &id[..2], &id[2..]));
    fs::create_dir_all(debug_file.parent().unwrap()).unwrap();
    run(
        "objcopy",
        &[Path::new("--only-keep-debug"), Path::new("--compress-debug-sections"), &whole, &debug_file],
    );
    let report = trace(
        &mut Command::new(&stripped),
        &["--mode", "exact", "--debug-dir", folder.path().to_str().unwrap()],
    );
    let frame = &report.process().heap_site("kept").stack[0];
    assert!(frame.file.as_ref().unwrap().ends_with("simple.c") && frame.line.is_some(), "{frame:?}");
}

#[test]
fn page_faults_have_stacks_in_pages_mode() {
    let report = trace(Workload::Residency.command().arg(Workload::Vectors.path()), &["--mode", "pages"]);
    let process = report.process();
    assert_eq!((report.mode.as_str(), process.total("heap")), ("pages", 0));
    // One is a fault in the program, and the other in the kernel on its behalf.
    for function in ["older_writes", "older_kernel_writes"] {
        assert_near(function, process.retained("pages", function).0, 4 * MIB, 4 * PAGE);
        assert!(
            process.sites_through(function).all(|site| site.passes_through("main") && site.reaches_start())
        );
    }
    assert_near("a block", process.retained("pages", "new_half_used_block").0, 4 * MIB, 2 * MIB);
}

#[test]
fn without_an_allocator_it_says_so_and_traces_pages() {
    let report = trace(&mut Workload::StrippedStatic.command(), &[]);
    assert!(
        report.said.contains("only pages are traced") && report.said.contains("no allocator"),
        "{}",
        report.said
    );
    assert_eq!(report.process().total("heap"), 0);
    assert!(report.process().sites.iter().map(|site| site.resident_bytes).sum::<u64>() >= 90_000);
}
