//! A target does and prints the same, traced or not, and the trace carries on or says that it could not.

use std::process::Command;

use crate::support::*;

pub fn awkward(case: &str) -> Target {
    let mut command = Workload::Awkward.command();
    Target::start(
        command.arg(case).env("LIBRARY", Workload::Library.path()).env("WRAPPER", Workload::Wrapper.path()),
    )
}

/// Runs the case untraced, and then once in each mode.
fn check(case: &str, modes: &[&str]) {
    let mut plain = awkward(case);
    plain.go();
    let expected = plain.read_until("done");
    plain.finish();
    for mode in modes {
        let mut target = awkward(case);
        let tracer = Tracer::attach(&[&target], &["--mode", mode]);
        target.go();
        assert_eq!(target.read_until("done"), expected, "in {mode} mode");
        let (report, pid) = (tracer.stop(), target.pid());
        target.finish();
        let process = report.processes.iter().find(|process| process.pid == pid).unwrap();
        let notes = process.rest["notes"].to_string();
        let is_excused = *mode == "auto" && notes.contains("To stay within its budget");
        assert!(
            process.retained("heap", "afterwards") == (30_000, 10) || is_excused,
            "in {mode} mode: {process:?}"
        );
    }
}

macro_rules! cases {
    ($($name:ident: $case:literal,)*) => {$(
        #[test]
        fn $name() {
            check($case, if std::env::var_os("SLOW_MACHINE").is_some() { &["exact"] } else { &["exact", "auto"] });
        }
    )*};
}

cases! {
    its_main_thread_ends: "main_thread_ends",
    another_thread_calls_exec: "exec_from_a_thread",
    it_catches_bad_alloc: "bad_alloc",
    its_signal_handlers_allocate_on_both_stacks: "handlers_that_allocate",
    a_handler_allocates_in_the_middle_of_a_call: "handler_inside_the_allocator",
    it_does_so_on_a_stack_above_the_interrupted_one: "handler_on_a_higher_stack",
    it_unwinds_from_inside_the_allocator: "unwinding_in_a_handler",
    it_jumps_out_of_the_allocator: "longjmp_out_of_the_allocator",
    it_allocates_in_coroutines: "coroutines",
    it_forks_in_a_storm: "fork_storm",
    it_calls_vfork: "vforks",
    it_unloads_libraries_and_allocators: "dlclose_and_again",
    it_has_thousands_of_threads: "thousands_of_threads",
    it_runs_under_a_seccomp_filter: "seccomp_before",
    it_installs_a_seccomp_filter_during_the_trace: "seccomp",
}

fn assert_switching_is_traced(report: &Report) {
    let process = &report.processes[0];
    assert_eq!(process.retained("heap", "kept"), (199 * 50_000, 199));
    assert!(process.rest["allocator"].to_string().contains(", "), "both allocators have probes");
}

#[test]
fn an_allocator_that_switches_stacks_is_traced() {
    assert_switching_is_traced(&trace(&mut Workload::Switching.command(), &["--mode", "exact"]));
}

#[test]
fn a_program_that_inherits_probes_at_an_exec_may_switch_stacks_inside_them() {
    let mut command = Command::new("sh");
    command.args(["-c", "echo ready; read line; exec $0"]).arg(Workload::SwitchingHook.path());
    let mut target = Target::start(command.env("LD_PRELOAD", Workload::Hooked.path()));
    let tracer = Tracer::attach(&[&target], &["--mode", "exact"]);
    target.go();
    target.read_until("ready");
    assert!(has_breakpoints(target.pid(), "/hooked"));
    target.go();
    target.wait_until_done();
    assert_switching_is_traced(&tracer.stop());
    target.finish();
}

#[test]
fn an_allocator_that_is_patched_in_memory_gets_no_probes_and_the_report_says_why() {
    for (how, mode) in [("before", "auto"), ("after", "exact"), ("copying", "exact")] {
        let options = ["--mode", mode, "--allocator", "patcher:own_"];
        let report = trace(Workload::Patcher.command().arg(how), &options);
        let notes = report.processes[0].rest["notes"].to_string();
        assert!(notes.contains("it has patched the allocator"), "{how}: {notes}");
    }
}

#[test]
fn two_tracers_at_once_each_see_every_byte_and_one_outlasts_the_other() {
    let mut target = Target::start(&mut Workload::Threads.command());
    let [first, second, third] = [(); 3].map(|()| Tracer::attach(&[&target], &["--mode", "exact"]));
    first.stop();
    target.go();
    target.wait_until_done();
    let kept = (0..16).map(|index| 500 * (2000 + index)).sum();
    for tracer in [second, third] {
        assert_eq!(tracer.stop().process().retained("heap", "kept"), (kept, 16 * 500));
    }
    target.finish();
}

#[test]
fn forked_children_do_not_keep_the_breakpoints() {
    let mut target = Target::start(&mut Workload::OwnCode.command());
    let tracer = Tracer::attach(&[&target], &[]);
    target.go();
    target.read_until("reaped");
    tracer.stop();
    target.go();
    target.finish();
}

#[test]
fn a_reused_pid_gets_no_probes() {
    let report = Scene::play("reused_pid", &[Workload::ReusedPid], &[]).report("report.json");
    assert_eq!(
        (report.processes.len(), report.processes.iter().filter(|process| process.ended.is_some()).count()),
        (2, 1)
    );
}
