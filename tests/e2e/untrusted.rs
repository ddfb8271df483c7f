//! Files that other users control, and the rights that leakbpf needs.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, chown, lchown, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::stat::Mode;
use nix::unistd::mkfifo;
use object::{Object, ObjectSection};

use crate::errors::{assert_fails, unprivileged};
use crate::recordings::version_1;
use crate::support::*;

const NOBODY: u32 = 65534;

fn objcopy(options: &[&str], from: &Path, to: PathBuf) -> PathBuf {
    assert!(Command::new("objcopy").args(options).arg(from).arg(&to).status().unwrap().success());
    to
}

/// Changes a section of a program. A file that this process has had open for writing could not be run at once.
fn forge(program: &Path, section: &str, change: impl FnOnce(&mut [u8])) -> PathBuf {
    let mut bytes = fs::read(program).unwrap();
    let (start, length) =
        object::File::parse(&*bytes).unwrap().section_by_name(section).unwrap().file_range().unwrap();
    change(&mut bytes[start as usize..][..length as usize]);
    let (draft, forged) = (program.with_extension("draft"), program.with_extension("forged"));
    fs::write(&draft, bytes).unwrap();
    assert!(Command::new("install").args([&draft, &forged]).status().unwrap().success());
    forged
}

#[test]
fn debug_information_that_claims_a_terabyte_or_is_noise_costs_only_its_lines() {
    let folder = tempfile::tempdir().unwrap();
    let packed =
        objcopy(&["--compress-debug-sections=zlib"], &Workload::Simple.path(), folder.path().join("packed"));
    let plain = objcopy(&[], &Workload::Simple.path(), folder.path().join("plain"));
    for program in [
        forge(&packed, ".debug_info", |bytes| bytes[8..16].copy_from_slice(&(1_u64 << 40).to_le_bytes())),
        forge(&plain, ".debug_info", |bytes| {
            (0..).zip(&mut bytes[12..]).for_each(|(at, byte): (u32, _)| *byte = (at % 7 + 1) as u8)
        }),
    ] {
        let report = trace(&mut Command::new(program), &["--mode", "exact"]);
        assert_eq!(report.process().retained("heap", "kept"), (100_000, 100), "{}", report.said);
    }
}

#[test]
fn call_frames_that_are_noise_give_a_stack_that_is_whole_or_marked() {
    let folder = tempfile::tempdir().unwrap();
    let plain = objcopy(&[], &Workload::Simple.path(), folder.path().join("plain"));
    let program =
        forge(&plain, ".eh_frame", |bytes| bytes.iter_mut().step_by(3).for_each(|byte| *byte ^= 0x5a));
    let report = trace(&mut Command::new(program), &["--mode", "exact"]);
    let site = report.process().heap_site("kept");
    assert!(site.retained_bytes == 100_000 && (site.truncated || site.reaches_start()), "{site:#?}");
}

#[test]
fn a_library_that_is_cut_short_during_the_trace_does_not_end_the_tracer() {
    let folder = tempfile::tempdir().unwrap();
    let library = objcopy(&[], &Workload::Library.path(), folder.path().join("library"));
    let mut target = Target::start(Workload::Stacks.command().arg(&library));
    let tracer = Tracer::attach(&[&target], &["--mode", "exact"]);
    target.go();
    target.wait_until_done();
    File::create(&library).unwrap().write_all_at(b"other", 0).unwrap();
    let report = tracer.stop();
    let site = report.process().heap_site("calls_library");
    assert!(
        site.functions()[0].starts_with("library+0x") && report.said.contains("has been overwritten"),
        "{site:#?}"
    );
}

#[test]
fn a_fifo_in_place_of_a_debug_file_a_recording_or_suppressions_is_not_waited_for() {
    let folder = tempfile::tempdir().unwrap();
    let debug = objcopy(&["--only-keep-debug"], &Workload::Simple.path(), folder.path().join("simple.debug"));
    let link = format!("--add-gnu-debuglink={}", debug.display());
    let program = objcopy(&["--strip-debug", &link], &Workload::Simple.path(), folder.path().join("simple"));
    fs::remove_file(&debug).unwrap();
    mkfifo(&debug, Mode::S_IRWXU).unwrap();
    assert_eq!(trace(&mut Command::new(program), &[]).process().heap_site("kept").stack[0].line, None);
    assert_fails(leakbpf().arg("report").arg(&debug), &["not a recording"]);
    assert_fails(leakbpf().args(["report", "/dev/zero"]), &["not a recording"]);
    assert!(
        leakbpf()
            .arg("report")
            .arg(version_1())
            .arg("--suppressions")
            .arg(&debug)
            .output()
            .unwrap()
            .status
            .success()
    );
    assert_fails(
        leakbpf().arg("report").arg(version_1()).args(["--suppressions", "/dev/zero"]),
        &["larger than 1 MiB"],
    );
}

#[test]
fn an_output_does_not_follow_what_another_user_has_planted() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    fs::create_dir(path("private")).and_then(|()| fs::write(path("private/precious"), "as it was")).unwrap();
    for (name, target) in [
        ("report.json", "private/precious"),
        ("job", "private/precious"),
        ("planted", "private"),
        ("own", "private"),
    ] {
        symlink(target, path(name)).unwrap();
        lchown(path(name), (name != "own").then_some(NOBODY), None).unwrap();
    }
    mkfifo(&path("pipe.json"), Mode::S_IRWXU).unwrap();
    chown(path("pipe.json"), Some(NOBODY), None).unwrap();
    let run = |options: &[&str]| {
        let mut command = leakbpf();
        command.current_dir(&folder).args(options).args(["--", "true"]);
        command
    };
    assert!(
        run(&["-o", "report.json", "--record", "job", "-o", "own/a.html"]).output().unwrap().status.success()
    );
    for name in ["report.json", "job", "private/a.html"] {
        assert_eq!(path(name).symlink_metadata().unwrap().mode(), 0o100_600, "{name}");
    }
    assert_fails(&mut run(&["--record", "planted/precious"]), &["another user's symbolic link"]);
    assert_fails(&mut run(&["-o", "pipe.json"]), &["another user's pipe"]);
    assert_eq!(fs::read_to_string(path("private/precious")).unwrap(), "as it was");
}

#[test]
fn a_recording_to_standard_output_leaves_its_link_in_dev_alone() {
    let line = r#"mount -t tmpfs none /dev && mknod /dev/null c 1 3 && ln -s /proc/self/fd/1 /dev/stdout &&
        "$0" --record /dev/stdout -- true && test -L /dev/stdout"#;
    let output = Command::new("unshare")
        .args(["--mount", "sh", "-c", line])
        .arg(leakbpf().get_program())
        .output()
        .unwrap();
    assert!(output.status.success() && output.stdout.starts_with(b"LEAKBPF\n"), "{}", said(&output));
}

/// The ids are set as the setuid bit would set them, so that no such file need exist.
#[test]
fn it_refuses_to_run_setuid() {
    for real_id in ["--ruid=65534", "--rgid=65534"] {
        let mut command = Command::new("setpriv");
        assert_fails(
            command.args([real_id, "--keep-groups"]).arg(leakbpf().get_program()).args(["--", "true"]),
            &["setuid", "sudo"],
        );
    }
}

/// An ordinary user with these capabilities alone traces another user's process.
fn trace_with(capabilities: &str, mode: &str) -> Report {
    let counts_maps_as_locked =
        fs::read_to_string("/proc/sys/kernel/osrelease").unwrap().starts_with("5.10.");
    let capabilities =
        &format!("{capabilities}{}", if counts_maps_as_locked { ",+sys_resource" } else { "" });
    let folder = tempfile::tempdir().unwrap();
    let tracer = unprivileged(&folder).get_program().to_owned();
    let program = objcopy(&[], &Workload::Simple.path(), folder.path().join("simple"));
    fs::set_permissions(&program, fs::Permissions::from_mode(0o755)).unwrap();
    let mut target = Target::start(Command::new(program).uid(NOBODY - 1).gid(NOBODY - 1).current_dir("/"));
    let mut command = Command::new("setpriv");
    command.args([
        "--reuid=65534",
        "--regid=65534",
        "--clear-groups",
        "--inh-caps",
        capabilities,
        "--ambient-caps",
        capabilities,
    ]);
    command.arg(tracer).current_dir("/").args([
        "--format",
        "json",
        "--mode",
        mode,
        "-p",
        &target.pid().to_string(),
    ]);
    let tracer = Tracer::start(&mut command);
    target.go();
    target.wait_until_done();
    tracer.stop()
}

#[test]
fn three_capabilities_are_enough() {
    let report = trace_with("+sys_admin,+sys_ptrace,+dac_read_search", "exact");
    assert_eq!(report.process().retained("heap", "kept"), (100_000, 100), "{}", report.said);
    assert!(report.process().heap_site("kept").stack[0].line.is_some());
}

#[test]
fn pages_are_traced_without_sys_admin() {
    let report = trace_with("+bpf,+perfmon,+sys_ptrace,+dac_read_search", "pages");
    assert!(report.process().resident("kept") > 80_000, "{:#?}", report.process());
}
