//! A target is traced together with its descendants, on one budget.

use std::time::Duration;

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::support::*;

fn start(arguments: &[&str]) -> Target {
    Target::start(Workload::Job.command().args(arguments))
}

fn number(job: &Value, field: &str) -> u64 {
    job[field].as_u64().unwrap_or_else(|| panic!("{job}"))
}

/// Gives the exit status, the report and its text.
fn judge(target: &mut Target, options: &[&str], seconds_after: u64) -> (Option<i32>, Report, String) {
    let folder = tempfile::tempdir().unwrap();
    let (text, recording) = (folder.path().join("report.txt"), folder.path().join("job.leakbpf"));
    let outputs = ["--fail-on-leak", "-o", text.to_str().unwrap(), "--record", recording.to_str().unwrap()];
    let tracer = Tracer::attach(&[target], &[options, &outputs].concat());
    target.go();
    target.wait_until_done();
    std::thread::sleep(Duration::from_secs(seconds_after));
    tracer.signal(Signal::SIGINT);
    let output = tracer.wait();
    let report = Report::parse(&output.stdout, &output.stderr);
    let replayed = leakbpf().args(["report", "--format", "json"]).arg(&recording).output().unwrap();
    assert_eq!(Report::of_success(&replayed).jobs, report.jobs);
    let compared = leakbpf().args(["diff", "--format", "json"]).args([&recording; 2]).output().unwrap();
    let compared: Value = serde_json::from_slice(&compared.stdout).unwrap();
    assert_eq!(compared["after"]["verdict"] == "leak", output.status.code() == Some(3));
    (output.status.code(), report, std::fs::read_to_string(text).unwrap())
}

#[test]
fn a_grandchild_that_was_already_leaking_leads_the_report_and_shared_pages_count_once() {
    let mut target = start(&["leaking"]);
    let (status, report, text) = judge(&mut target, &[], 6);
    let (worst, job) = (&report.processes[0], &report.jobs[0]);
    assert_eq!((status, report.processes.len(), report.leaking().len()), (Some(3), 4, 1), "{text}");
    assert!(
        text.starts_with(&format!("job (pid {}", worst.pid)) && worst.sites[0].passes_through("leak"),
        "{text}"
    );
    let parent = report.processes.iter().find(|process| worst.rest["ppid"] == process.pid).unwrap();
    assert_eq!(parent.rest["ppid"], target.pid());

    assert!(
        job["pid"] == target.pid() && job["verdict"] == "leak" && number(job, "growth_bytes_per_s") > 0,
        "{job}"
    );
    let leaked = |rss: i64| rss as u64 - 64 * MIB;
    assert_near("the start", number(job, "start_bytes"), 64 * MIB + leaked(worst.rss_start_bytes), 4 * MIB);
    assert_near("the end", number(job, "end_bytes"), 64 * MIB + leaked(worst.rss_end_bytes), 4 * MIB);
}

#[test]
fn a_job_whose_processes_are_flat_is_stable() {
    let (status, report, text) = judge(&mut start(&["flat"]), &[], 4);
    assert!(status == Some(0) && report.jobs[0]["verdict"] == "stable", "{text}");
}

#[test]
fn no_children_leaves_out_those_that_already_run() {
    let (status, report, text) = judge(&mut start(&["leaking"]), &["--no-children"], 3);
    assert_eq!(
        (status, report.process().verdict.as_str(), report.jobs.len()),
        (Some(0), "stable", 0),
        "{text}"
    );
}

#[test]
fn flat_workers_that_pile_up_are_a_leak_of_processes() {
    let (status, report, text) = judge(&mut start(&["piling"]), &[], 0);
    assert!(
        status == Some(3) && report.leaking().is_empty() && report.jobs[0]["verdict"] == "leak",
        "{text}"
    );
    assert!(text.lines().next().unwrap().contains("processes pile up"), "{text}");
}

#[test]
fn workers_that_come_and_go_are_no_leak() {
    let (status, report, text) = judge(&mut start(&["turning"]), &[], 0);
    assert!(status == Some(0) && report.jobs[0]["verdict"] != "leak", "{text}");
}

#[test]
fn few_of_a_stream_of_children_are_traced_and_the_job_pays_for_those() {
    let (_, report, text) = judge(&mut start(&["stream", "2000"]), &[], 1);
    let (job, traced) = (&report.jobs[0], report.processes.len() as u64 - 1);
    assert_eq!(traced + number(job, "untraced_processes"), 2000, "{text}");
    // A burst, and then a few a second.
    assert!(
        (1..=16 + (5.0 * report.duration_s) as u64).contains(&traced),
        "{traced} in {} s",
        report.duration_s
    );
    let paid = |process: &Process| {
        process.rest["overhead"]["percent"].as_f64().unwrap() * process.rest["duration_s"].as_f64().unwrap()
    };
    let by_all: f64 = report.processes.iter().map(paid).sum();
    assert!(job["overhead_percent"].as_f64().unwrap() * report.duration_s > by_all / 2.0, "{job}, {by_all}");
}

#[test]
fn a_daemon_that_starts_when_the_budget_is_spent_is_found_without_its_parent() {
    let (status, report, text) = judge(&mut start(&["daemon", "200"]), &[], 8);
    assert!(status == Some(3) && report.processes[0].sites[0].passes_through("leak"), "{text}");
}

#[test]
fn hundreds_of_workers_are_all_watched_by_few_threads_and_few_get_probes() {
    let mut target = start(&["many", "500"]);
    let tracer = Tracer::attach(&[&target], &[]);
    target.go();
    target.wait_until_done();
    let threads = |pid| std::fs::read_dir(format!("/proc/{pid}/task")).map_or(0, Iterator::count);
    let (pids, mut most) = ([tracer.pid()].into_iter().chain(tracer.keeper()).collect::<Vec<_>>(), 0);
    for turn in 0..300 {
        if turn == 200 {
            tracer.signal(Signal::SIGINT);
        }
        most = most.max(pids.iter().copied().map(threads).sum());
        std::thread::sleep(Duration::from_millis(10));
    }
    let report = Report::of_success(&tracer.wait());
    let traced = report.processes.iter().filter(|process| process.rest["traced"] == true).count();
    assert!(most < 50 && traced <= 32, "{most} threads, {traced} traced");
    assert_eq!((report.processes.len(), number(&report.jobs[0], "end_processes")), (501, 501));
}

#[test]
fn workers_of_a_large_job_that_grow_only_by_copying_get_probes() {
    let (status, report, text) = judge(&mut start(&["copying", "20"]), &[], 12);
    assert!(status == Some(3) && report.processes[0].sites[0].passes_through("copy_slowly"), "{text}");
}

#[test]
fn a_job_that_starts_its_workers_one_by_one_and_finishes_is_no_leak() {
    let mut command = leakbpf();
    command.args(["--format", "json", "--fail-on-leak", "--"]).arg(Workload::Job.path()).arg("finishing");
    assert_eq!(Report::of_success(&command.output().unwrap()).jobs[0]["verdict"], "inconclusive");
}

#[test]
fn a_suppressed_leak_in_a_child_is_none_of_its_job() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "leak\n").unwrap();
    let mut target = start(&["leaking"]);
    let tracer = Tracer::attach(&[&target], &["--suppressions", file.path().to_str().unwrap()]);
    target.go();
    std::thread::sleep(Duration::from_secs(5));
    let job = &tracer.stop().jobs[0];
    assert!(job["verdict"] == "stable" && job["reason"].to_string().contains("suppressed"), "{job}");
}

#[test]
fn a_scripts_real_program_is_traced_from_its_start_after_many_small_commands() {
    let mut command = leakbpf();
    let script = "for turn in $(seq 200); do /bin/true; done; $0 spike; true";
    command.args(["--format", "json", "--", "sh", "-c", script]).arg(Workload::Hog.path());
    let report = Report::of_success(&command.output().unwrap());
    let hog = report.processes.iter().find(|process| process.comm == "hog").unwrap();
    assert!(hog.rss_start_bytes == 0 && number(&report.jobs[0], "untraced_processes") > 100);
}

#[test]
fn the_siblings_of_a_tracer_that_runs_inside_its_job_are_covered() {
    let inner = r#"sleep 60 & "$0" --format json -d 0.5 -p $PPID; kill $!"#;
    let mut command = std::process::Command::new("sh");
    command.args(["-c", r#"sh -c "$1" "$0"; true"#]).arg(leakbpf().get_program()).arg(inner);
    let report = Report::of_success(&command.output().unwrap());
    let mut names: Vec<&str> = report.processes.iter().map(|process| process.comm.as_str()).collect();
    names.sort_unstable();
    assert_eq!(names, ["sh", "sleep"]);
}
