//! Each mistake gets one line, with the cause and the remedy.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::support::*;

#[track_caller]
pub fn assert_fails(command: &mut Command, parts: &[&str]) {
    let output = command.output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert_eq!((output.status.code(), said.lines().count(), output.stdout.len()), (Some(1), 1, 0), "{said}");
    assert!(parts.iter().all(|part| said.contains(part)), "{said}");
}

/// A copy of leakbpf that runs as nobody.
pub fn unprivileged(folder: &tempfile::TempDir) -> Command {
    let copy = folder.path().join("leakbpf");
    assert!(Command::new("cp").arg(leakbpf().get_program()).arg(&copy).status().unwrap().success());
    fs::set_permissions(folder, fs::Permissions::from_mode(0o755)).unwrap();
    let mut command = Command::new(copy);
    command.uid(65534).gid(65534).current_dir("/");
    command
}

fn pid_of(target: &Target) -> [String; 2] {
    ["--pid".into(), target.pid().to_string()]
}

#[test]
fn no_such_pid() {
    assert_fails(leakbpf().args(["--pid", "2147483647"]), &["pid 2147483647", "no such process", "pgrep"]);
}

#[test]
fn no_rights() {
    let (folder, target) = (tempfile::tempdir().unwrap(), Target::start(&mut Workload::Simple.command()));
    assert_fails(unprivileged(&folder).args(pid_of(&target)), &["needs root", "sudo"]);
    assert_fails(unprivileged(&folder).args(["--", "true"]), &["loading eBPF needs root", "sudo"]);
}

#[test]
fn a_32_bit_target() {
    let target = Target::start(&mut Workload::Waits32.command());
    assert_fails(leakbpf().args(pid_of(&target)), &["32-bit", "64-bit build"]);
    assert_fails(leakbpf().arg("--").arg(Workload::Waits32.path()), &["32-bit", "64-bit build"]);
}

#[test]
fn a_thread_in_place_of_its_process() {
    let target = Target::start(&mut Workload::Threads.command());
    let mut threads =
        fs::read_dir(format!("/proc/{}/task", target.pid())).unwrap().map(|entry| entry.unwrap().file_name());
    let thread = threads.find(|name| *name != *target.pid().to_string()).unwrap();
    assert_fails(leakbpf().arg("-p").arg(thread), &[&format!("use --pid {}", target.pid())]);
}

#[test]
fn a_kernel_without_btf() {
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-c", r#"mount -t tmpfs none /sys/kernel/btf && exec "$0" -- true"#]);
    assert_fails(command.arg(leakbpf().get_program()), &["CONFIG_DEBUG_INFO_BTF"]);
}

#[test]
fn a_command_that_is_not_there() {
    assert_fails(
        leakbpf().args(["--", "no-such-program"]),
        &["no-such-program", "no such file", "full path"],
    );
}

#[test]
fn an_output_that_cannot_be_written_is_found_before_the_command_runs() {
    for option in ["-o", "--record"] {
        assert_fails(
            leakbpf().args([option, "/no/such/report.json", "--", "echo", "ran"]),
            &["/no/such/report.json", "create its folder"],
        );
    }
    assert_fails(
        leakbpf().args(["--format", "json", "-o", "/usr", "--", "echo", "ran"]),
        &["is a directory"],
    );
}

#[test]
fn wrong_usage_has_status_2() {
    let cases: [&[&str]; 6] = [
        &[],
        &["-p", "x"],
        &["-p", "1", "--", "true"],
        &["-d", "soon", "--", "true"],
        &["-o", "report.xyz", "--", "true"],
        &["report"],
    ];
    for arguments in cases {
        assert_eq!(leakbpf().args(arguments).output().unwrap().status.code(), Some(2), "{arguments:?}");
    }
}
