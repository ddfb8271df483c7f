//! Commands, children, and every way for a trace to end.

use std::ffi::OsString;
use std::process::{Command, Stdio};

use nix::sys::signal::Signal;

use crate::support::*;

fn simple(status: &str) -> [OsString; 2] {
    [Workload::Simple.path().into(), status.into()]
}

#[test]
fn a_command_is_traced_from_before_main_and_its_status_is_passed_on() {
    for (argument, status, ended) in [("0", 0, "exit"), ("42", 42, "exit"), ("-11", 139, "signal")] {
        let (output, report) = trace_command(simple(argument));
        let process = report.process();
        assert_eq!((output.status.code(), process.ended.as_deref()), (Some(status), Some(ended)));
        assert_eq!(process.retained("heap", "before_main"), (77, 1));
        assert_eq!(process.retained("heap", "kept"), (100_000, 100));
        assert_eq!((process.total("heap"), process.total("mapping")), (100_077, 0));
        assert!(process.rss_start_bytes == 0 && process.rss_end_bytes > 0);
    }
}

#[test]
fn a_command_behind_a_wrapper_has_names_though_it_is_gone_at_once() {
    let (_, report) = trace_command(["env".into(), "A=1".into()].into_iter().chain(simple("0")));
    let process = report.process();
    assert_eq!((process.comm.as_str(), process.total("heap")), ("simple", 100_077));
    assert_eq!(process.heap_site("kept").functions()[..2], ["kept", "main"]);
}

#[test]
fn children_are_followed_through_fork_vfork_and_exec() {
    let report = trace(Workload::Family.command().arg(Workload::Simple.path()), &["--mode", "exact"]);
    let with =
        |function| report.processes.iter().filter(move |process| process.retained("heap", function).1 > 0);
    assert_eq!(report.processes.len(), 5);
    assert_eq!(with("in_parent").map(|process| process.ended.as_deref()).collect::<Vec<_>>(), [None]);
    let children: Vec<_> =
        with("in_child").map(|child| (child.total("heap"), &child.rest["exit_code"])).collect();
    assert_eq!(children, [(202, &7.into())]);
    assert_eq!(with("before_exec").count(), 0);
    assert_eq!(
        with("kept").map(|process| process.retained("heap", "kept")).collect::<Vec<_>>(),
        [(100_000, 100); 3]
    );
}

#[test]
fn it_works_inside_a_pid_namespace_with_that_namespaces_numbers() {
    let mut command = Command::new("unshare");
    command.args([
        "--pid",
        "--fork",
        "--mount-proc",
        env!("CARGO_BIN_EXE_leakbpf"),
        "--mode",
        "exact",
        "--format",
        "json",
        "--",
    ]);
    let report = Report::of_success(&command.args(simple("0")).output().unwrap());
    let process = report.process();
    assert!(process.pid < 100 && process.threads[0]["tid"] == process.pid, "{:?}", process.threads);
    assert_eq!(process.total("heap"), 100_077);
}

#[test]
fn every_way_of_stopping_gives_the_report() {
    for way in ["SIGTERM", "SIGHUP", "duration", "exit", "kill"] {
        let mut target = Target::start(&mut Workload::Simple.command());
        // Under nohup the signal would be ignored, and rightly.
        let mut command = Command::new("env");
        command.arg("--default-signal=HUP").arg(leakbpf().get_program()).stdin(Stdio::null());
        command.args(["--format", "json", "--mode", "exact", "-p", &target.pid().to_string()]);
        let tracer = Tracer::start(command.args(["-d", if way == "duration" { "3" } else { "1h" }]));
        target.go();
        target.wait_until_done();
        let mut ended = None;
        match way {
            "duration" => {}
            "exit" => (target.finish(), ended = Some("exit")).1,
            "kill" => (target.signal(Signal::SIGKILL), ended = Some("signal")).1,
            signal => tracer.signal(signal.parse().unwrap()),
        }
        let report = Report::of_success(&tracer.wait());
        assert_eq!(
            (report.process().retained("heap", "kept"), report.process().ended.as_deref()),
            ((100_000, 100), ended),
            "{way}"
        );
    }
}

#[test]
fn a_target_outlives_a_tracer_that_is_killed() {
    let mut target = Target::start(&mut Workload::Threads.command());
    let tracer = Tracer::attach(&[&target], &["--mode", "exact"]);
    target.go();
    tracer.signal(Signal::SIGKILL);
    target.wait_until_done();
    target.finish();
}

#[test]
fn a_command_that_frees_before_it_exits_shows_its_peak() {
    let (output, report) = trace_command([Workload::Hog.path(), "spike".into()]);
    let peak = &report.process().rest["peak"];
    assert_eq!(
        (report.process().total("heap"), &peak["sites"][0]["frame"]["function"]),
        (0, &"spike".into())
    );
    assert_near("the peak", peak["rss_bytes"].as_u64().unwrap(), 66 * MIB, 2 * MIB);
    assert_near("its holder", peak["sites"][0]["resident_bytes"].as_u64().unwrap(), 64 * MIB, MIB);
    assert!(String::from_utf8_lossy(&output.stdout).contains("The largest holders"));
}

#[test]
fn a_musl_command_is_held_until_its_allocator_is_mapped() {
    let folder = tempfile::tempdir().unwrap();
    let program = folder.path().join("simple");
    let mut link = Command::new("musl-gcc");
    link.args(["-D_GNU_SOURCE", "-O2", "-Wl,--no-as-needed", "-o"])
        .arg(&program)
        .arg(sources().join("simple.c"));
    assert!(link.arg(Workload::MuslBump.path()).status().unwrap().success());
    let (output, report) = trace_command([program.into_os_string(), "0".into()]);
    assert!(output.status.success());
    assert_eq!(report.process().retained("heap", "kept"), (100_000, 100));
}

#[test]
fn a_system_call_that_is_under_way_at_the_attach_invents_no_mapping() {
    let target = Target::start(&mut Workload::Breaks.command());
    for _ in 0..3 {
        let report = Tracer::attach(&[&target], &["--mode", "pages"]).stop();
        assert!(report.processes[0].total("mapping") <= 8 * MIB, "{:?}", report.processes[0].sites);
    }
}
