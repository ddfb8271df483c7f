//! When the tracer is in trouble it says so, keeps what it knew, and calls nothing a leak for it.

use std::fs;
use std::os::fd::AsRawFd;
use std::process::Command;
use std::time::Duration;

use nix::sys::ptrace;
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;

use crate::keeper::{kernel_objects, open_object};
use crate::support::*;

#[test]
fn a_stalled_collector_and_the_full_ring_that_follows_invent_no_leak() {
    let folder = tempfile::tempdir().unwrap();
    let text = folder.path().join("report.txt");
    let mut target = Target::start(Workload::Needle.command().args(["3600", "control"]));
    let tracer = Tracer::attach(&[&target], &["--mode", "exact", "-o", text.to_str().unwrap()]);
    // The probes count what they lose in an array of five words.
    let is_losses =
        |map: &&std::os::fd::OwnedFd| describe(*map).contains("value_size:\t8\nmax_entries:\t5\n");
    let maps = maps(&tracer);
    let losses = maps.iter().find(is_losses).unwrap();
    target.go();
    std::thread::sleep(Duration::from_secs(2));
    // If the whole tracer stopped, its probes would come off.
    let threads = fs::read_dir(format!("/proc/{}/task", tracer.pid())).unwrap().flatten();
    let mut drains =
        threads.filter(|thread| fs::read(thread.path().join("comm")).is_ok_and(|name| name == b"drain\n"));
    let drain = Pid::from_raw(drains.next().unwrap().file_name().to_str().unwrap().parse().unwrap());
    ptrace::seize(drain, ptrace::Options::empty()).and_then(|()| ptrace::interrupt(drain)).unwrap();
    waitpid(drain, Some(WaitPidFlag::__WALL)).unwrap();
    eventually(|| {
        if element(losses, 1, 1, &mut [0])[0] > 10_000 { Ok(()) } else { Err("the ring is not full".into()) }
    });
    ptrace::detach(drain, None).unwrap();
    std::thread::sleep(Duration::from_secs(3));
    let report = tracer.stop();
    let process = &report.processes[0];
    assert!(
        report.quality["lost"]["releases"].as_u64() > Some(10_000) && process.verdict != "leak",
        "{}",
        process.reason
    );
    assert!(process.retained("heap", "cached").1 > 0 && fs::read_to_string(text).unwrap().contains("LOST: "));
}

fn maps(tracer: &Tracer) -> Vec<std::os::fd::OwnedFd> {
    kernel_objects(tracer.pid())
        .into_iter()
        .filter(|(command, _)| *command == 14)
        .filter_map(open_object)
        .collect()
}

fn describe(map: &impl AsRawFd) -> String {
    fs::read_to_string(format!("/proc/self/fdinfo/{}", map.as_raw_fd())).unwrap()
}

/// Looks up an element with command 1, or sets it with 2.
fn element<'a>(map: &impl AsRawFd, command: i64, key: u32, value: &'a mut [u64]) -> &'a [u64] {
    let attributes = [map.as_raw_fd() as u64, &raw const key as u64, value.as_mut_ptr() as u64, 0];
    // SAFETY: the key and the value outlive the call, and are as large as the map's.
    unsafe { libc::syscall(libc::SYS_bpf, command, attributes.as_ptr(), size_of_val(&attributes)) };
    value
}

#[test]
fn a_full_table_of_threads_is_told_and_invents_no_leak() {
    let folder = tempfile::tempdir().unwrap();
    let text = folder.path().join("report.txt");
    let mut target = Target::start(&mut Workload::Threads.command());
    let tracer = Tracer::attach(&[&target], &["--mode", "exact", "-o", text.to_str().unwrap()]);
    let maps = maps(&tracer);
    let is_threads = |text: String| text.contains("key_size:\t4\n") && text.contains("max_entries:\t65536\n");
    let threads = maps.iter().find(|map| is_threads(describe(*map))).unwrap();
    // No thread has such an id. There is room left for half of the workers.
    (0..65536 - 8).for_each(|number| _ = element(threads, 2, u32::MAX - number, &mut [0; 16]));
    target.go();
    target.wait_until_done();
    let report = tracer.stop();
    let process = &report.processes[0];
    assert!(report.quality["lost"]["table_full"].as_u64() > Some(0) && process.verdict != "leak");
    assert!(process.retained("heap", "kept").1 >= 500 && process.retained("heap", "temporary") == (0, 0));
    assert!(fs::read_to_string(text).unwrap().contains("table overflow"));
    target.finish();
}

#[test]
fn a_full_table_of_processes_is_told_and_keeps_the_ones_that_it_has() {
    use tracer_ebpf::tables::{MAX_PROCESSES, Target as Entry};
    let mut target = Target::start(Workload::Family.command().arg(Workload::Simple.path()));
    let tracer = Tracer::attach(&[&target], &["--mode", "exact"]);
    let (maps, sizes) =
        (maps(&tracer), format!("value_size:\t{}\nmax_entries:\t{MAX_PROCESSES}\n", size_of::<Entry>()));
    let targets = maps.iter().find(|map| describe(*map).contains(&sizes)).unwrap();
    // No process has such an id.
    (0..MAX_PROCESSES).for_each(|number| _ = element(targets, 2, u32::MAX - number, &mut [0; 32]));
    target.go();
    target.wait_until_done();
    let report = tracer.stop();
    assert!(
        report.said.contains("too many processes") && report.quality["lost"]["table_full"] == 4,
        "{}",
        report.quality
    );
    assert_eq!((report.processes.len(), report.processes[0].retained("heap", "in_parent")), (1, (201, 1)));
    target.finish();
}

/// Runs a line of shell that loses an output, and checks that the trace is kept.
fn check_rescue(line: &str, problem: &str) -> String {
    let folder = tempfile::tempdir().unwrap();
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-c", line]).arg(leakbpf().get_program()).arg(Workload::Simple.path());
    let output =
        command.current_dir(&folder).env("TMPDIR", folder.path()).env_remove("SUDO_UID").output().unwrap();
    let text = said(&output);
    assert!(output.status.code() == Some(1) && text.contains(problem), "{text}");
    let rescued = text.split("leakbpf report ").nth(1).expect(&text).trim();
    let report =
        Report::of_success(&leakbpf().args(["report", "--format", "json", rescued]).output().unwrap());
    assert!(report.processes.iter().any(|process| process.retained("heap", "kept") == (100_000, 100)));
    text
}

#[test]
fn a_disk_that_fills_during_the_trace_loses_nothing() {
    let line = r#"mkdir disk && mount -t tmpfs -o size=256k none disk && exec "$0" --mode exact --record disk/job -o disk/a.html \
        -- sh -c 'cat /dev/zero >disk/rest 2>/dev/null; exec "$0" 0' "$1""#;
    let text = check_rescue(line, "cannot write disk/a.html: no space left on device; free some space");
    assert!(text.contains("in kept"), "{text}");
}

#[test]
fn a_standard_output_that_takes_nothing_loses_nothing() {
    check_rescue(r#"exec "$0" --mode exact -- "$1" 0 >/dev/full"#, "cannot write the standard output");
}

#[test]
fn a_target_that_dies_during_the_attach_gives_a_report_or_one_clear_line() {
    let began = std::time::Instant::now();
    let target = Target::start(&mut Workload::Simple.command());
    let tracer = Tracer::attach(&[&target], &[]);
    let attaching = began.elapsed();
    tracer.stop();
    for tenths in 0..=12 {
        let mut target =
            Command::new("sleep").arg((attaching * tenths / 10).as_secs_f64().to_string()).spawn().unwrap();
        let output = std::thread::scope(|scope| {
            let mut command = leakbpf();
            command.args(["--format", "json", "-p", &target.id().to_string()]);
            // Every other one is left a zombie.
            (tenths % 2 == 0).then(|| scope.spawn(|| target.wait()));
            command.output().unwrap()
        });
        let text = said(&output);
        match output.status.code() {
            Some(0) => assert!(
                Report::of_success(&output)
                    .processes
                    .iter()
                    .all(|found| found.ended.is_some() && found.verdict != "leak")
            ),
            status => assert!(
                status == Some(1) && (text.contains("already ended") || text.contains("no such process")),
                "{text}"
            ),
        }
        target.wait().unwrap();
    }
}
