//! Workloads with known verdicts, each traced beside its control.

use crate::support::*;

/// The workload and its control, with the resident bytes that the workload expects for its culprit.
fn run(
    workload: Workload,
    case: &str,
    mode: &str,
    has_churn: bool,
) -> (Vec<Process>, Vec<Process>, String, u64) {
    let shm = tempfile::tempdir_in("/dev/shm").unwrap();
    let start = |control: &[&str]| {
        Target::start(
            workload
                .command()
                .arg(case)
                .args(control)
                .envs(has_churn.then_some(("CHURN", "1")))
                .env("LIBRARY", Workload::Library.path())
                .env("SHM_DIR", shm.path()),
        )
    };
    let mut targets = [start(&[]), start(&["control"])];
    let tracers = targets.each_ref().map(|target| Tracer::attach(&[target], &["--mode", mode]));
    targets.iter_mut().for_each(Target::go);
    let [expected, _] = targets.each_mut().map(Target::wait_until_done);
    tracers.iter().for_each(|tracer| tracer.signal(nix::sys::signal::Signal::SIGINT));
    let [case, control] = tracers.map(|tracer| Report::of_success(&tracer.wait()).processes);
    let (culprit, bytes) = expected.into_iter().next().unwrap();
    (case, control, culprit, bytes)
}

fn check(workload: Workload, case: &str, verdict: &str, control_verdict: &str) -> Process {
    let (mut processes, controls, culprit, bytes) = run(workload, case, "auto", false);
    let process = processes.remove(0);
    let growth = process.rss_end_bytes - process.rss_start_bytes;
    let (resident, unexplained) = (process.resident(&culprit), process.growth["unexplained_bytes"]);
    eprintln!("{case}: {resident} resident of {bytes} expected; {unexplained} unexplained of {growth} grown");

    assert_eq!(process.verdict, verdict, "{} {:?}", process.reason, process.growth);
    assert!(controls.iter().all(|control| control.verdict == control_verdict), "{}", controls[0].reason);
    // On a crowded machine the busier cases exceed the budget.
    let is_estimate =
        process.sites_through(&culprit).any(|site| site.kind == "heap" && site.rest["estimated"] == true);
    assert_near(
        "resident bytes",
        resident,
        bytes,
        (bytes / if is_estimate { 4 } else { 20 }).max(if bytes == 0 { 2 * PAGE } else { 0 }),
    );
    // The kernel's own counters lag by a few pages, which is all the growth that some cases have.
    assert!(unexplained.abs() <= (growth.abs() / 20).max(256 * KIB as i64), "{:?}", process.growth);
    if verdict != "stable" {
        assert!(process.sites[0].passes_through(&culprit), "{:#?}", process.sites[0]);
    }
    process
}

/// With millions of allocator calls a second added, heap sites are estimates.
fn check_with_churn(workload: Workload, case: &str, verdict: &str, control_verdict: &str) {
    let (processes, controls, culprit, _) = run(workload, case, "auto", true);
    let process = &processes[0];
    assert!(
        process.rest["overhead"]["heap_traced_percent"].as_f64() < Some(50.0),
        "{}",
        process.rest["overhead"]
    );
    assert_eq!(process.verdict, verdict, "{} {:?}", process.reason, process.growth);
    assert!(controls.iter().all(|control| control.verdict == control_verdict), "{}", controls[0].reason);
    assert!(verdict != "leak" || process.sites[0].passes_through(&culprit), "{:#?}", process.sites[0]);
}

macro_rules! cases {
    ($($case:ident in $workload:ident: $verdict:literal, control $control:literal $(, $more:ident)?;)*) => {$(
        #[test]
        fn $case() {
            let process = check(Workload::$workload, stringify!($case), $verdict, $control);
            $($more(&process);)?
            drop(process);
        }
    )*

        mod with_churn {
            use super::*;
            $(
                #[test]
                fn $case() {
                    check_with_churn(Workload::$workload, stringify!($case), $verdict, $control);
                }
            )*
        }
    };
}

cases! {
    steady in CorpusHeap: "leak", control "stable", has_rate;
    full_cache in CorpusHeap: "stable", control "stable", only_replaces;
    fragmentation in CorpusHeap: "allocator_retention", control "stable", names_the_pins;
    arenas in CorpusHeap: "allocator_retention", control "stable", names_the_arenas;
    copy_on_write in CorpusMappings: "leak", control "stable", grows_outside_rss;
    bursty in CorpusHeap: "leak", control "stable";
    after_a_load in CorpusHeap: "leak", control "plateau";
    growing_buffer in CorpusHeap: "leak", control "stable";
    among_lookalikes in CorpusHeap: "leak", control "stable";
    thread_per_request in CorpusHeap: "leak", control "stable", replaces_nothing;
    filling_cache in CorpusHeap: "plateau", control "stable";
    sawtooth in CorpusHeap: "stable", control "stable";
    from_a_library in CorpusMappings: "leak", control "stable";
    populated in CorpusMappings: "leak", control "stable";
    sparse_huge_pages in CorpusMappings: "leak", control "stable";
    unjoined_threads in CorpusMappings: "leak", control "stable";
    older_pool in CorpusMappings: "leak", control "stable";
    shm_files in CorpusMappings: "leak", control "stable";
    open_memfds in CorpusMappings: "leak", control "stable";
    lazily_freed in CorpusMappings: "allocator_retention", control "stable";
    reservation in CorpusMappings: "stable", control "stable";
}

fn number(value: &serde_json::Value) -> u64 {
    value.as_u64().unwrap()
}

fn has_rate(process: &Process) {
    assert_near("the rate", number(&process.sites[0].rest["growth_bytes_per_s"]), 2_000_000, 200_000);
    assert!(process.rest["seconds_to_limit"].as_f64() > Some(0.0));
}

fn only_replaces(process: &Process) {
    let site = &process.sites[0];
    assert_eq!(
        (number(&site.rest["growth_bytes_per_s"]), number(&site.rest["replacing_bytes"])),
        (0, site.retained_bytes)
    );
}

fn replaces_nothing(process: &Process) {
    let site = &process.sites[0];
    assert_near("replaced bytes", number(&site.rest["replacing_bytes"]), 0, site.retained_bytes / 20);
}

fn names_the_pins(process: &Process) {
    let rows = 3200 * 16 * KIB;
    assert_near("free memory", process.growth["heap_free_bytes"] as u64, rows, rows / 50);
    assert_near("pinned memory", number(&process.sites[0].rest["pins_bytes"]), rows, rows / 50);
    assert!(process.rest["advice"].as_str().unwrap().contains("malloc_trim"));
}

fn names_the_arenas(process: &Process) {
    let arenas = process.rest["free_heap"]["arena_bytes"].as_array().unwrap();
    assert_eq!(arenas.iter().filter(|bytes| number(bytes) > 6 * MIB).count(), 8, "{arenas:?}");
    assert!(process.rest["advice"].as_str().unwrap().contains("MALLOC_ARENA_MAX"));
}

fn grows_outside_rss(worker: &Process) {
    assert_near("copies", number(&worker.rest["outside_rss"]["copied_on_write_bytes"]), 50 * MIB, 2 * MIB);
    assert!(worker.rss_end_bytes - worker.rss_start_bytes < 4 * MIB as i64);
}

#[test]
fn pages_mode_tells_a_leak_from_retention_by_reading_the_heap() {
    for (case, verdict) in [("steady", "leak"), ("fragmentation", "allocator_retention")] {
        let (processes, controls, ..) = run(Workload::CorpusHeap, case, "pages", false);
        assert_eq!((processes[0].verdict.as_str(), controls[0].verdict.as_str()), (verdict, "stable"));
    }
}
