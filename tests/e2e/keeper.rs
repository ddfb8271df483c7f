//! A tracer that is stopped or killed leaves no probe on.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::process::Stdio;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::support::*;
use crate::target_safety::awkward;

fn wait_for_probes(target: &Target, are_on: bool) {
    eventually(|| {
        if has_breakpoints(target.pid(), "libc.so") == are_on { Ok(()) } else { Err("not yet".into()) }
    });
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

/// A block whose release fell into the gap must not be shown as certain.
#[test]
fn an_exact_trace_goes_on_after_a_stop_or_the_death_of_its_keeper_and_tells_of_the_gap() {
    let mut target = awkward("bad_alloc");
    let tracer = Tracer::attach(&[&target], &["--mode", "exact"]);
    tracer.signal(Signal::SIGSTOP);
    wait_for_probes(&target, false);
    tracer.signal(Signal::SIGCONT);
    wait_for_probes(&target, true);

    let keeper = tracer.keeper().unwrap();
    kill(Pid::from_raw(keeper as i32), Signal::SIGKILL).unwrap();
    eventually(|| tracer.keeper().filter(|new| *new != keeper).ok_or("it has no new keeper".into()));
    wait_for_probes(&target, true);
    target.go();
    target.read_until("done");
    let report = tracer.stop();
    assert_eq!(report.quality["lost"]["probe_gaps"], 2);
    assert!(report.processes[0].sites_through("afterwards").any(|site| site.kind == "heap"));
    target.finish();
}

/// The programs, maps and links that a tracer and its keeper have open, each as the command that finds it and its id.
pub fn kernel_objects(tracer: u32) -> Vec<(i64, u32)> {
    let descriptors = [tracer].into_iter().chain(keeper_of(tracer));
    let descriptors =
        descriptors.flat_map(|pid| fs::read_dir(format!("/proc/{pid}/fdinfo"))).flatten().flatten();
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

/// Each tracer gets SIGKILL or SIGSTOP: while it starts, or while its windows come and go. `longest` is how long a
/// breakpoint may stay after that.
fn disturb_tracers(rounds: u32, longest: Duration) {
    let mut target = awkward("until_told");
    target.go();
    target.read_until("working");
    let began = Instant::now();
    let first = Tracer::attach(&[&target], &[]);
    let starting = began.elapsed();
    first.stop();
    let (mut objects, mut slowest, mut were_on) = (Vec::new(), Duration::ZERO, 0);
    for round in 0..rounds {
        let signal = [Signal::SIGKILL, Signal::SIGSTOP][round as usize % 2];
        let options = [["--mode", "exact"], ["--max-overhead", "40%"]][round as usize / 2 % 2];
        let moment = (f64::from(round) * 0.618_034).fract();
        let mut command = leakbpf();
        command
            .args(options)
            .args(["-p", &target.pid().to_string()])
            .stdout(Stdio::null())
            .stderr(Stdio::piped());
        let mut tracer = command.spawn().unwrap();
        if round % 5 == 4 {
            std::thread::sleep(starting.mul_f64(moment));
        } else {
            tracer.stderr.as_mut().unwrap().read_exact(&mut [0]).unwrap();
            std::thread::sleep(Duration::from_millis(120).mul_f64(moment));
        }
        objects.extend(kernel_objects(tracer.id()));
        let keeper = keeper_of(tracer.id());
        were_on += u32::from(has_breakpoints(target.pid(), "libc.so"));
        kill(Pid::from_raw(tracer.id() as i32), signal).unwrap();
        let signalled = Instant::now();
        while has_breakpoints(target.pid(), "libc.so") {
            assert!(signalled.elapsed() < longest, "round {round}: a breakpoint is left after {signal}");
            std::thread::sleep(Duration::from_millis(10));
        }
        slowest = slowest.max(signalled.elapsed());
        tracer.kill().and_then(|()| tracer.wait()).unwrap();
        // A keeper that was in the middle of an attach finishes that first.
        while keeper.is_some_and(|keeper| !kernel_objects(keeper).is_empty()) {
            assert!(signalled.elapsed() < 60 * longest, "round {round}: the keeper stays");
            std::thread::sleep(Duration::from_millis(10));
        }
    }
    println!("probes were on in {were_on} of {rounds} rounds, and gone after at most {slowest:?}");
    assert!(were_on >= rounds / 4 && objects.len() as u32 > 10 * rounds);
    // The kernel frees them after a grace period.
    let left = || objects.iter().find(|object| open_object(**object).is_some());
    eventually(|| left().map_or(Ok(()), |left| Err(format!("{left:?} is left"))));
    target.go();
    assert_eq!(target.read_until("done"), ["sum 20"]);
    target.finish();
}

/// For guests, which are slow, and whose perf uprobes come off one by one.
#[test]
fn a_few_killed_tracers_leave_nothing_behind() {
    disturb_tracers(4, Duration::from_secs(60));
}

#[test]
fn two_hundred_rounds_of_sigkill_and_sigstop_leave_nothing_behind() {
    disturb_tracers(200, Duration::from_secs(1));
}

#[test]
#[ignore]
fn two_thousand_rounds_of_sigkill_and_sigstop_leave_nothing_behind() {
    disturb_tracers(2000, Duration::from_secs(1));
}
