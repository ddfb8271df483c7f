//! The language runtimes that `cargo xtask test` installs.

use std::io::Write;
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

/// A file of an installed runtime, such as `julia-1.8/bin/julia`. Without it the test is skipped by name, and in CI
/// it fails.
pub fn runtime(path: &str) -> Option<PathBuf> {
    let found = std::env::var_os("LEAKBPF_RUNTIMES").map(|folder| PathBuf::from(folder).join(path));
    let found = found.filter(|path| path.exists());
    if found.is_none() {
        let problem = format!("{path} is not installed; run `cargo xtask test` with micromamba on PATH");
        assert!(std::env::var_os("CI").is_none_or(|value| value.is_empty()), "{problem}");
        // The harness would hide what `eprintln` prints in a test that passes.
        let thread = std::thread::current();
        let _ = writeln!(std::io::stderr(), "SKIPPED {}: {problem}", thread.name().unwrap_or("a test"));
    }
    found
}

/// Compiles a Java workload, and gives the command that runs it while the folder lasts.
pub fn java(version: u32, source: &str, options: &[&str]) -> Option<(Command, TempDir)> {
    let (programs, classes) = (runtime(&format!("java-{version}/bin"))?, tempfile::tempdir().unwrap());
    let source = super::sources().join(source);
    let compiled =
        Command::new(programs.join("javac")).arg("-d").arg(classes.path()).arg(&source).output().unwrap();
    assert!(compiled.status.success(), "{}", String::from_utf8_lossy(&compiled.stderr));
    let mut command = Command::new(programs.join("java"));
    command.args(options).arg("-cp").arg(classes.path()).arg(source.file_stem().unwrap());
    Some((command, classes))
}
