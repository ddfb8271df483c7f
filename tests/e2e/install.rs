//! The ways to install it, away from the checkout, and the README's commands.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::support::*;

fn checkout() -> PathBuf {
    sources().join("../..")
}

fn dist() -> PathBuf {
    std::env::var_os("LEAKBPF_DIST").expect("run `cargo xtask test`, which makes the packages").into()
}

#[track_caller]
fn run(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", said(&output));
    said(&output)
}

fn check_traces(program: &Path) {
    let mut command = Command::new(program);
    command.current_dir("/").env_clear().args(["--mode", "exact", "--format", "json", "--pid"]);
    let mut target = Target::start(&mut Workload::Simple.command());
    let tracer = Tracer::start(command.arg(target.pid().to_string()));
    target.go();
    target.wait_until_done();
    let report = tracer.stop();
    assert_eq!(report.process().retained("heap", "kept"), (100_000, 100));
    assert!(
        report.process().heap_site("kept").stack[0].line.is_some()
            && report.process().labels["user"] == "root"
    );
}

#[test]
fn the_commands_of_the_readme_install_the_deb_and_find_a_leak() {
    let readme = checkout().join("README.md");
    let scene = Scene::play("readme", &[Workload::Workers], &[("PAGE", &readme), ("LEAKBPF_DIST", &dist())]);
    let logs = (1..).map_while(|number| fs::read_to_string(scene.path(&format!("{number}.log"))).ok());
    let traces: Vec<String> = logs
        .filter(|log| log.starts_with("sudo leakbpf") && !log.starts_with("sudo leakbpf doctor"))
        .collect();
    assert!(traces.len() >= 3 && traces.iter().all(|log| log.contains("in take_order")), "{traces:#?}");
    assert!(scene.text("report.html").contains("take_order"));
    check_traces(&scene.path("root/usr/bin/leakbpf"));
}

#[test]
fn the_tarball_has_a_static_program_with_its_manual_completions_and_licences() {
    let folder = tempfile::tempdir().unwrap();
    let archive = dist().join(format!("leakbpf-{}-x86_64-linux.tar.gz", env!("CARGO_PKG_VERSION")));
    run(Command::new("tar")
        .args(["--extract", "--strip-components=1", "--file"])
        .arg(archive)
        .current_dir(&folder));
    let shell = |line: &str| run(Command::new("bash").args(["-ec", line]).current_dir(&folder));
    assert!(shell("chroot . /bin/leakbpf --version").starts_with("leakbpf "), "it needs no other file");
    check_traces(&folder.path().join("bin/leakbpf"));
    assert!(
        shell("zcat share/man/man1/leakbpf.1.gz share/man/man1/leakbpf-diff.1.gz").contains(r"max\-overhead")
    );
    let complete =
        "COMP_WORDS=(leakbpf --max-o) COMP_CWORD=1; _leakbpf leakbpf --max-o leakbpf; echo $COMPREPLY";
    assert_eq!(
        shell(&format!(". share/bash-completion/completions/leakbpf; {complete}")),
        "--max-overhead\n"
    );
    let licences = shell("cat share/doc/leakbpf/THIRD-PARTY-LICENSES");
    for part in [
        "inferno v",
        "aya-ebpf v",
        "ratatui v",
        "COMMON DEVELOPMENT AND DISTRIBUTION LICENSE",
        "GNU LESSER GENERAL",
    ] {
        assert!(licences.contains(part), "{part}");
    }
}

/// It builds everything once more, so only `--full` runs it.
#[test]
#[ignore]
fn from_git_with_stable_rust_alone() {
    let folder = tempfile::tempdir().unwrap();
    let (source, root) = (folder.path().join("source"), folder.path().join("root"));
    run(Command::new("git")
        .args(["-c", "safe.directory=*", "clone", "--quiet"])
        .args([&checkout(), &source]));
    let mut cargo = Command::new(env!("CARGO"));
    cargo
        .args(["install", "--locked", "--git", &format!("file://{}", source.display()), "leakbpf", "--root"])
        .arg(&root);
    run(cargo
        .env("RUSTC", Path::new(env!("CARGO")).with_file_name("rustc"))
        .env_remove("RUSTC_BOOTSTRAP")
        .current_dir("/"));
    fs::remove_dir_all(source).unwrap();
    check_traces(&root.join("bin/leakbpf"));
}
