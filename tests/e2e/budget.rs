//! Auto mode on a busy allocator, and the collector at its memory cap. What they cost is for the benchmarks.

use crate::support::*;

fn needle(arguments: &[&str]) -> Report {
    trace(Workload::Needle.command().args(arguments), &[])
}

fn heap_traced_percent(process: &Process) -> f64 {
    process.rest["overhead"]["heap_traced_percent"].as_f64().unwrap()
}

#[test]
fn one_leaked_block_in_a_thousand_is_found_among_its_lookalikes() {
    let report = needle(&["25"]);
    let (process, leaked) = (report.process(), report.expected["leaked"]);
    let site = &process.sites[0];
    assert!(
        process.verdict == "leak" && heap_traced_percent(process) < 10.0,
        "{} {}",
        process.reason,
        process.rest["overhead"]
    );
    assert!(
        site.passes_through("leaked") && site.reaches_start() && site.rest["estimated"] == true,
        "{site:#?}"
    );
    assert_near("the leak", site.retained_bytes, leaked, leaked / 4);
    let [low, high] = [0, 1].map(|end| site.rest["interval_bytes"][end].as_u64().unwrap());
    assert!(low <= site.retained_bytes && site.retained_bytes <= high);
}

#[test]
fn without_the_leak_it_is_stable() {
    assert_eq!(needle(&["10", "control"]).process().verdict, "stable");
}

#[test]
fn a_rare_large_leak_does_not_slip_between_windows() {
    let report = needle(&["8", "rare"]);
    let (process, leaked) = (report.process(), report.expected["leaked"]);
    let (bytes, count) = process.retained("heap", "leaked");
    // A block that is mapped just as the probes go on or come off is counted without its stack.
    let nameless = process.sites.iter().filter(|site| site.kind == "heap" && site.stack.is_empty());
    let nameless: u64 = nameless.map(|site| site.retained_bytes / MIB).sum();
    assert_eq!((process.verdict.as_str(), count + nameless), ("leak", leaked / MIB));
    assert!(nameless <= 2 && process.sites[0].passes_through("leaked"), "{nameless}");
    assert_near("the leak", bytes, count * MIB, leaked / 100);
}

#[test]
fn when_the_target_calms_down_every_call_is_seen_again() {
    let report = needle(&["2", "calms"]);
    assert_eq!(report.process().retained("heap", "leaked"), (100_000, 100));
    assert!(heap_traced_percent(report.process()) < 90.0);
}

#[test]
fn a_quiet_target_is_traced_exactly() {
    let report = trace(&mut Workload::Simple.command(), &[]);
    let site = report.process().heap_site("kept");
    assert_eq!(
        (site.retained_bytes, &site.rest["estimated"], heap_traced_percent(report.process())),
        (100_000, &false.into(), 100.0)
    );
}

#[test]
fn at_its_memory_cap_the_collector_keeps_a_sample_and_says_so() {
    let report = trace(Workload::Hog.command().arg("many"), &["--mode", "exact", "--max-memory", "8MiB"]);
    let site = report.process().heap_site("one_of_many");
    assert!(
        site.rest["estimated"] == true && report.process().rest["notes"].to_string().contains("--max-memory")
    );
    assert_near("the blocks", site.retained_bytes, 200_000 * 40, 200_000 * 40 / 20);
}

#[test]
fn sampled_faults_still_add_up() {
    let report = trace(Workload::Hog.command().arg("faults"), &["--max-overhead", "0.5%"]);
    let [rest, quarter] = ["touches_the_rest", "touches_a_quarter"]
        .map(|function| report.process().retained("pages", function).0);
    assert_near("both lines", rest + quarter, 1024 * MIB, 1024 * MIB / 100);
    // At worst one fault in 256 is recorded, and a standard error is then 6% of the quarter. This allows five.
    assert_near("touches_a_quarter", quarter, 256 * MIB, 256 * MIB * 3 / 10);
    assert!(report.process().sites[0].rest["estimated"] == true);
}
