//! A target does and prints the same, traced or not, and the trace carries on or says that it could not.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use nix::sys::signal::Signal;

use crate::support::*;

fn awkward(case: &str) -> Target {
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
        let is_excused = (notes.contains("seccomp") && !crate::doctor::are_return_probes_safe())
            || (*mode == "auto" && notes.contains("To stay within its budget"));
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
    it_unwinds_from_inside_the_allocator: "unwinding_in_a_handler",
    it_jumps_out_of_the_allocator: "longjmp_out_of_the_allocator",
    it_allocates_in_coroutines: "coroutines",
    it_forks_in_a_storm: "fork_storm",
    it_calls_vfork: "vforks",
    it_unloads_libraries_and_allocators: "dlclose_and_again",
    it_has_thousands_of_threads: "thousands_of_threads",
    it_runs_under_a_seccomp_filter: "seccomp_before",
}

#[test]
fn it_installs_a_seccomp_filter_during_the_trace() {
    check("seccomp", &["auto"]);
}

#[test]
fn an_allocator_that_switches_stacks_gets_no_probes_and_the_report_says_why() {
    let report = trace(&mut Workload::Switching.command(), &["--mode", "exact"]);
    assert!(report.process().rest["notes"].to_string().contains("may switch stacks"));
    assert_eq!(
        report.process().retained("heap", "kept"),
        (199 * 50_000, 199),
        "the C library beneath it is traced"
    );
}

/// Whether the code of a library of one page differs from its file's.
fn has_breakpoints(target: &Target, library: Workload) -> bool {
    let (path, process) = (library.path().canonicalize().unwrap(), format!("/proc/{}", target.pid()));
    let maps = fs::read_to_string(format!("{process}/maps")).unwrap();
    let line =
        maps.lines().find(|line| line.contains("r-xp") && line.ends_with(path.to_str().unwrap())).unwrap();
    let page = |file: &Path, at: &str| {
        let mut bytes = [0; 4096];
        fs::File::open(file)
            .unwrap()
            .read_exact_at(&mut bytes, u64::from_str_radix(at, 16).unwrap())
            .unwrap();
        bytes
    };
    page(format!("{process}/mem").as_ref(), line.split('-').next().unwrap())
        != page(&path, line.split(' ').nth(2).unwrap())
}

#[test]
fn an_allocator_loses_its_probes_at_the_exec_of_a_program_that_could_switch_stacks_in_it() {
    let mut command = Command::new("sh");
    command.args(["-c", "echo ready; read line; exec $0"]).arg(Workload::SwitchingHook.path());
    let mut target = Target::start(command.env("LD_PRELOAD", Workload::Hooked.path()));
    let tracer = Tracer::attach(&[&target], &["--mode", "exact"]);
    assert!(has_breakpoints(&target, Workload::Hooked));
    target.go();
    target.read_until("ready");
    eventually(
        || if has_breakpoints(&target, Workload::Hooked) { Err("it has probes".into()) } else { Ok(()) },
    );
    target.go();
    target.wait_until_done();
    let report = tracer.stop();
    assert!(report.process().rest["notes"].to_string().contains("may switch stacks"));
    assert_eq!(report.process().retained("heap", "kept"), (199 * 50_000, 199));
    target.finish();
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

fn suspend(tracer: &Tracer) {
    tracer.signal(Signal::SIGTSTP);
    eventually(|| {
        let status = fs::read_to_string(format!("/proc/{}/status", tracer.pid())).unwrap();
        if status.contains("(stopped)") { Ok(()) } else { Err(status) }
    });
}

/// If it ended while its command was stopped, the kernel would hang that up.
#[test]
fn ctrl_z_stops_a_tracer_that_is_writing_its_report() {
    let folder = tempfile::tempdir().unwrap();
    let [first, pipe] = ["first.txt", "pipe.txt"].map(|name| folder.path().join(name));
    nix::unistd::mkfifo(&pipe, nix::sys::stat::Mode::S_IRWXU).unwrap();
    // A pipe that is full keeps the tracer waiting.
    let mut end =
        fs::File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(&pipe).unwrap();
    while end.write(&[0; 4096]).is_ok() {}
    let target = Target::start(&mut Workload::Simple.command());
    let mut command = leakbpf();
    command.args(["-p", &target.pid().to_string(), "-o"]).arg(&first).arg("-o").arg(&pipe);
    let tracer = Tracer::start(command.process_group(0));
    tracer.signal(Signal::SIGINT);
    eventually(|| fs::metadata(&first).map(drop).map_err(|error| error.to_string()));
    suspend(&tracer);
    while end.read(&mut [0; 4096]).is_ok() {}
    tracer.signal(Signal::SIGCONT);
    assert!(tracer.wait().status.success());
}

#[test]
fn ctrl_z_takes_the_heap_probes_off_until_the_tracer_is_continued() {
    let (mut busy, mut idle) = (awkward("until_told"), awkward("bad_alloc"));
    busy.go();
    busy.read_until("working");
    let pids = format!("{},{}", busy.pid(), idle.pid());
    let tracer = Tracer::start(
        leakbpf().args(["--format", "json", "--max-overhead", "100%", "-p", &pids]).process_group(0),
    );
    suspend(&tracer);
    // It checks that its allocator has no breakpoints.
    busy.go();
    assert_eq!(busy.read_until("done"), ["sum 20"]);
    busy.finish();

    let without_probes = kernel_objects(tracer.pid()).len();
    tracer.signal(Signal::SIGCONT);
    eventually(|| {
        if kernel_objects(tracer.pid()).len() > without_probes { Ok(()) } else { Err("no probes".into()) }
    });
    idle.go();
    idle.read_until("done");
    let report = tracer.stop();
    let process = report.processes.iter().find(|process| process.pid == idle.pid()).unwrap();
    assert!(process.sites_through("afterwards").any(|site| site.kind == "heap"), "{process:?}");
}

#[test]
fn a_reused_pid_gets_no_probes() {
    let report = Scene::play("reused_pid", &[Workload::ReusedPid], &[]).report("report.json");
    assert_eq!(
        (report.processes.len(), report.processes.iter().filter(|process| process.ended.is_some()).count()),
        (2, 1)
    );
}

/// The programs, maps and links that a tracer has open, each as the command that finds it and its id.
pub fn kernel_objects(tracer: u32) -> Vec<(i64, u32)> {
    let descriptors = fs::read_dir(format!("/proc/{tracer}/fdinfo")).into_iter().flatten().flatten();
    let text: String = descriptors.flat_map(|entry| fs::read_to_string(entry.path())).collect();
    let object = |line: &str| {
        let (name, id) = line.split_once(':')?;
        let (_, command) =
            [("prog_id", 13), ("map_id", 14), ("link_id", 30)].into_iter().find(|row| row.0 == name)?;
        Some((command, id.trim().parse().ok()?))
    };
    text.lines().filter_map(object).collect()
}

pub fn open_object((command, id): (i64, u32)) -> Option<std::os::fd::OwnedFd> {
    // SAFETY: these commands read an id from the start of the attributes, and give a new descriptor.
    unsafe {
        let descriptor = libc::syscall(libc::SYS_bpf, command, [id, 0, 0].as_ptr(), 12);
        (descriptor >= 0).then(|| std::os::fd::FromRawFd::from_raw_fd(descriptor as i32))
    }
}

/// Every other tracer is killed while it attaches, and the rest once their probes are live.
fn kill_tracers(rounds: u64) {
    let mut target = awkward("until_told");
    target.go();
    target.read_until("working");
    let mut objects = Vec::new();
    for round in 0..rounds {
        let (mode, pause) =
            (["exact", "auto"][round as usize / 2 % 2], Duration::from_millis(round * 7919 % 500));
        if round % 2 == 0 {
            let tracer = Tracer::attach(&[&target], &["--mode", mode]);
            std::thread::sleep(pause / 10);
            objects.extend(kernel_objects(tracer.pid()));
            tracer.signal(Signal::SIGKILL);
            tracer.wait();
        } else {
            let mut command = leakbpf();
            let mut tracer = command
                .args(["--mode", mode, "-p", &target.pid().to_string()])
                .stderr(Stdio::null())
                .spawn()
                .unwrap();
            std::thread::sleep(pause);
            objects.extend(kernel_objects(tracer.id()));
            tracer.kill().and_then(|()| tracer.wait()).unwrap();
        }
    }
    assert!(objects.len() as u64 > 10 * rounds);
    // The kernel frees them after a grace period.
    eventually(|| {
        objects
            .iter()
            .find(|object| open_object(**object).is_some())
            .map_or(Ok(()), |left| Err(format!("{left:?} is left")))
    });
    target.go();
    assert_eq!(target.read_until("done"), ["sum 20"]);
    target.finish();
}

/// For guests, whose kernels have perf uprobes.
#[test]
fn a_few_killed_tracers_leave_nothing_behind() {
    kill_tracers(4);
}

#[test]
fn twenty_rounds_of_attach_and_sigkill_leave_nothing_behind() {
    kill_tracers(20);
}

#[test]
#[ignore]
fn two_hundred_rounds_of_attach_and_sigkill_leave_nothing_behind() {
    kill_tracers(200);
}
