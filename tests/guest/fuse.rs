//! Programs on an ordinary user's FUSE mount, as in a rootless Apptainer. It takes a `/dev/fuse` that is open to users.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::process::Command;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::TempDir;

use crate::require_guest;
use crate::support::*;

const AS_NOBODY: [&str; 3] = ["--reuid=nobody", "--regid=nogroup", "--clear-groups"];
const OWN_NAMESPACES: &str = "unshare --map-root-user --mount";
const IN_IMAGE: &str = "pivot_root image image/host && exec /simple";

/// A squashfs image with a C library, and a program whose debug information is in a file beside it.
struct Image(TempDir);

impl Image {
    fn new() -> Self {
        require_guest();
        let folder = tempfile::tempdir().unwrap();
        fs::set_permissions(&folder, Permissions::from_mode(0o777)).unwrap();
        let script = r#"chmod 666 /dev/fuse && mkdir -p files/host image empty root && chown nobody image &&
            cp --parents /lib/x86_64-linux-gnu/libc.so.6 /lib64/ld-linux-x86-64.so.2 files &&
            objcopy --only-keep-debug "$0" files/simple.debug &&
            objcopy --strip-debug --add-gnu-debuglink=files/simple.debug "$0" files/simple &&
            mksquashfs files image.sif -quiet -no-progress -noD -noF -mem 64M"#;
        let mut shell = Command::new("sh");
        let output = shell.args(["-c", script]).arg(Workload::Simple.path()).current_dir(&folder).output();
        assert!(output.as_ref().unwrap().status.success(), "{output:?}");
        Self(folder)
    }

    /// An ordinary user mounts the image under `wrapper`, and then runs `line`.
    fn command(&self, wrapper: &str, options: &str, line: &str) -> Command {
        let script = format!(
            "cd {}; (squashfuse -f {options} image.sif image >/dev/null 2>daemon.log & echo $! >daemon)
            until [ -e image/simple ]; do kill -0 $(cat daemon) || {{ cat daemon.log >&2; exit 1; }}; sleep 0.1; done
            {line}",
            self.0.path().display()
        );
        let mut command = Command::new("setpriv");
        command.args(AS_NOBODY).args(wrapper.split_whitespace()).args(["sh", "-c", &script]);
        command
    }

    fn signal_daemon(&self, signal: Signal) {
        let pid = fs::read_to_string(self.0.path().join("daemon")).unwrap_or_default();
        pid.trim().parse().into_iter().for_each(|pid| _ = kill(Pid::from_raw(pid), signal));
    }

    fn check_traced(&self, mut command: Command) {
        let mut target = Target::start(&mut command);
        fs::write("/proc/sys/vm/drop_caches", "1").unwrap();
        let tracer = Tracer::attach(&[&target], &["--mode", "exact"]);
        target.go();
        target.wait_until_done();
        let report = tracer.stop();
        check_named(report.process());
        target.finish();
    }
}

impl Drop for Image {
    fn drop(&mut self) {
        [Signal::SIGTERM, Signal::SIGCONT].into_iter().for_each(|signal| self.signal_daemon(signal));
    }
}

#[track_caller]
fn check_named(process: &Process) {
    assert_eq!(process.retained("heap", "kept"), (100_000, 100), "{}", process.rest["notes"]);
    let site = process.heap_site("kept");
    assert!(site.reaches_start() && site.stack[0].line.is_some(), "{site:?}");
}

#[test]
fn a_program_on_a_users_mount_is_traced() {
    let image = Image::new();
    let line = "LD_LIBRARY_PATH=image/lib/x86_64-linux-gnu exec image/simple";
    image.check_traced(image.command("", "", line));
}

#[test]
fn a_rootless_container_is_traced() {
    for options in ["", "-o allow_other"] {
        let image = Image::new();
        image.check_traced(image.command(OWN_NAMESPACES, options, IN_IMAGE));
    }
}

#[test]
fn a_rootless_container_with_an_overlay_is_traced() {
    let image = Image::new();
    if fs::read_to_string("/proc/sys/kernel/osrelease").unwrap().starts_with("5.10.") {
        // The harness would hide what `eprintln` prints in a test that passes.
        return writeln!(std::io::stderr(), "SKIPPED: before Linux 5.11 a user cannot mount an overlay")
            .unwrap();
    }
    let line =
        "mount -t overlay -o lowerdir=empty:image none root && pivot_root root root/host && exec /simple";
    image.check_traced(image.command(OWN_NAMESPACES, "", line));
}

#[test]
fn a_container_that_starts_and_ends_during_the_trace_keeps_its_names() {
    let image = Image::new();
    let mut target =
        Target::start(&mut image.command(OWN_NAMESPACES, "", &format!("echo ready; read line; {IN_IMAGE}")));
    let tracer = Tracer::attach(&[&target], &["--mode", "exact"]);
    target.go();
    target.read_until("ready");
    // The tracer needs a moment to copy the C library and to probe it.
    std::thread::sleep(Duration::from_secs(10));
    target.go();
    target.wait_until_done();
    image.signal_daemon(Signal::SIGKILL);
    let report = tracer.stop();
    let process = report.processes.iter().find(|process| process.comm == "simple").unwrap();
    assert_eq!(process.retained("heap", "kept"), (100_000, 100), "{}", process.rest["notes"]);
}

#[test]
fn a_stopped_daemon_does_not_hold_the_tracer_up() {
    let image = Image::new();
    let target = Target::start(&mut image.command(OWN_NAMESPACES, "", IN_IMAGE));
    image.signal_daemon(Signal::SIGSTOP);
    let tracer = Tracer::attach(&[&target], &["--mode", "exact"]);

    // The helper is still waiting. It has the user's ids, and the kernel keeps its entries in /proc from that user.
    let mut search = Command::new("pgrep");
    let helper = said(&search.args(["-U", "nobody", "-P", &tracer.pid().to_string()]).output().unwrap());
    let status = format!("/proc/{}/status", helper.trim().parse::<u32>().unwrap());
    assert!(fs::read_to_string(&status).unwrap().contains("Uid:\t65534\t65534\t65534\t65534"));
    assert_eq!(fs::metadata(status).unwrap().uid(), 0);

    let report = tracer.stop();
    image.signal_daemon(Signal::SIGCONT);
    assert_eq!(report.said.matches("FUSE mount does not answer").count(), 1, "{}", report.said);
    assert_eq!(report.process().comm, "simple");
}
