//! The kinds of growth that people ask for help with, on the real runtimes and in the default mode. Each has a
//! control in which the cause is mended.

use std::process::Command;

use serde_json::Value;

use crate::support::*;

const SECONDS: &str = "12";

fn place(finding: &Value) -> (&str, u64) {
    let file = finding["frame"]["file"].as_str().unwrap_or_default();
    (file.rsplit('/').next().unwrap(), finding["frame"]["line"].as_u64().unwrap_or(0))
}

/// The first finding is at one of the lines with `marks`. The rest follow, with room for one wrong guess among them, as
/// a busy machine can afford only a few windows.
#[track_caller]
fn check(process: &Process, verdict: &str, source: &str, marks: &[&str]) {
    let findings = process.rest["findings"].as_array().unwrap();
    let found: Vec<_> = findings.iter().take(marks.len() + 1).map(place).collect();
    let expected: Vec<_> =
        marks.iter().map(|mark| (source, line_of(&format!("stories/{source}"), mark))).collect();
    let is_found = expected.iter().all(|line| found.contains(line)) && expected.contains(&found[0]);
    let first: Vec<_> = findings
        .iter()
        .take(5)
        .map(|found| {
            (
                &found["frame"]["function"],
                place(found),
                &found["retained_bytes"],
                &found["growth_bytes_per_s"],
            )
        })
        .collect();
    assert_eq!(
        (&*process.verdict, is_found),
        (verdict, true),
        "{}\n{expected:?} among {first:?}\n{}",
        process.reason,
        process.rest["managed_heap"]
    );
}

#[track_caller]
fn check_control(command: &mut Command) {
    let report = trace(command.arg("fixed"), &[]);
    assert_ne!(report.process().verdict, "leak", "{:#?}", report.process().sites.first());
}

fn training() -> Option<Command> {
    let mut command = Command::new(runtime("pytorch/bin/python")?);
    command.arg(sources().join("stories/training.py")).arg(SECONDS);
    Some(command)
}

#[test]
fn pytorch_leaks_while_its_window_fills() {
    let Some(mut command) = training() else { return };
    check(trace(&mut command, &[]).process(), "leak", "training.py", &["activations", "input"]);
    check_control(&mut command);
}

#[test]
fn pytorch_is_a_plateau_once_its_window_is_full() {
    let Some(mut command) = training() else { return };
    check(trace(command.arg("bounded"), &[]).process(), "plateau", "training.py", &["activations", "input"]);
}

fn julia(version: &str, story: &str, verdict: &str, mark: &str) -> Option<Report> {
    let mut command = Command::new(runtime(&format!("julia-{version}/bin/julia"))?);
    command.arg("--startup-file=no").arg(sources().join("stories/growth.jl")).args([story, SECONDS]);
    // Open MPI must start no daemon and use no network.
    command.envs([
        ("OMPI_MCA_ess_singleton_isolated", "1"),
        ("OMPI_MCA_btl", "self"),
        ("OMPI_MCA_pml", "ob1"),
    ]);
    let report = trace(&mut command, &[]);
    check(report.process(), verdict, "growth.jl", &[mark]);
    check_control(&mut command);
    Some(report)
}

macro_rules! julia_stories {
    ($($(#[$ignore:meta])? $name:ident: $version:literal,)*) => {$(
        mod $name {
            use super::*;

            #[test]
            $(#[$ignore])?
            fn dead_arrays_are_no_leak() {
                julia($version, "churn", "gc_slack", "churn");
            }

            #[test]
            $(#[$ignore])?
            fn nor_are_they_while_memory_still_climbs() {
                let Some(report) = julia($version, "climbing", "gc_slack", "churn") else { return };
                assert!(report.process().rest["growth_bytes_per_s"].as_u64() > Some(MIB));
                assert!(report.process().rest["advice"].to_string().contains("--heap-size-hint"));
            }

            #[test]
            $(#[$ignore])?
            fn kept_log_records_are_a_leak_and_the_array_beside_them_is_not() {
                let Some(report) = julia($version, "logs", "leak", "logs") else { return };
                assert_eq!(report.process().rest["managed_heap"]["growing_holders"][0]["name"], "Main.RECORDS");
            }

            #[test]
            $(#[$ignore])?
            fn datatypes_made_through_ccall_are_a_leak() {
                julia($version, "mpi", "leak", "mpi");
            }
        }
    )*};
}

julia_stories! {
    #[ignore] julia_1_8: "1.8",
    #[ignore] julia_1_10: "1.10",
    julia_1_12: "1.12",
}

fn hotspot(version: u32, story: &str, verdict: &str, marks: &[&str]) -> Option<Report> {
    let (mut command, _classes) = java(version, "stories/Growth.java", &["-Xms1g", "-Xmx1g", "-Xmn768m"])?;
    let report = trace(command.args([story, SECONDS]), &[]);
    check(report.process(), verdict, "Growth.java", marks);
    check_control(&mut command);
    Some(report)
}

macro_rules! java_stories {
    ($($(#[$ignore:meta])? $name:ident: $version:literal,)*) => {$(
        mod $name {
            use super::*;

            #[test]
            $(#[$ignore])?
            fn kept_inflaters_are_a_leak() {
                hotspot($version, "inflater", "leak", &["state", "window"]);
            }

            #[test]
            $(#[$ignore])?
            fn kept_direct_buffers_are_a_leak() {
                hotspot($version, "direct", "leak", &["buffer"]);
            }

            #[test]
            $(#[$ignore])?
            fn dropped_direct_buffers_wait_for_the_collector() {
                let Some(report) = hotspot($version, "dropped", "gc_slack", &["buffer"]) else { return };
                assert!(report.process().rest["advice"].to_string().contains("MaxDirectMemorySize"));
            }

            #[test]
            $(#[$ignore])?
            fn growth_of_the_java_heap_is_told_from_native_growth() {
                let Some(report) = hotspot($version, "heap", "leak", &["array"]) else { return };
                let heap = &report.process().rest["managed_heap"];
                assert_eq!(heap["growing_types"][0]["name"], "long[]");
                assert_eq!(heap["growing_holders"][0]["name"], "a static field of Growth");
            }
        }
    )*};
}

java_stories! {
    java_17: 17,
    #[ignore] java_21: 21,
}

fn ranks(arguments: &[&str]) -> Report {
    let mut command = Command::new("mpirun");
    command.args(["--allow-run-as-root", "--oversubscribe", "-np", "2", "--mca", "btl", "self,vader"]);
    command.args(["--mca", "pml", "ob1", "--mca", "oob_tcp_if_include", "lo"]);
    let mut job = Target::start(command.arg(Workload::Datatypes.path()).args(arguments));
    let pids = job.greeting.iter().find_map(|line| line.strip_prefix("pids ")).unwrap();
    let tracer = Tracer::start(leakbpf().args(["--format", "json", "--pid", pids]));
    job.go();
    job.wait_until_done();
    let report = tracer.stop();
    job.go();
    job.finish();
    assert_eq!(report.processes.len(), 2);
    report
}

#[test]
fn every_mpi_rank_leaks_datatypes() {
    for rank in &ranks(&[SECONDS]).processes {
        check(rank, "leak", "datatypes.c", &["vector"]);
    }
    assert!(ranks(&[SECONDS, "fixed"]).processes.iter().all(|rank| rank.verdict != "leak"));
}

#[test]
fn freed_rows_are_pinned_by_their_index() {
    let mut command = Workload::Rows.command();
    let report = trace(command.arg(SECONDS), &[]);
    check(report.process(), "allocator_retention", "rows.c", &["entry"]);
    assert!(report.process().growth["heap_free_bytes"] > 200_000_000);
    check_control(&mut command);
}
