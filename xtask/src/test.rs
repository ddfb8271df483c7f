//! The whole test suite: unit tests, end-to-end tests on this kernel, and the same on older ones.

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::kernels::Version;
use crate::{browser, dist, ebpf, runtimes, setup, vm};

const PACKAGES: [&str; 34] = [
    "gcc",
    "g++",
    "libc6-dev",
    "binutils",
    "musl-tools",
    "valgrind",
    "perl",
    "sqlite3",
    "util-linux",
    "bsdutils",
    "python3",
    "libjemalloc-dev",
    "libgoogle-perftools-dev",
    "libmimalloc-dev",
    "libopenmpi-dev",
    "openmpi-bin",
    "slurmctld",
    "slurmd",
    "slurm-client",
    "munge",
    "libpmix-dev",
    "prometheus",
    "systemd",
    "iproute2",
    "curl",
    "openssl",
    "chromium",
    "fonts-dejavu-core",
    "tmux",
    "git",
    "procps",
    "fuse3",
    "squashfuse",
    "squashfs-tools",
];
const CORPUS_REPEATS: usize = 10;
const REPEATED_BYTES: usize = 6000;

#[derive(clap::Args)]
pub struct Options {
    /// Skip the guests, the verdict corpus, the stories and the cluster
    #[arg(long, conflicts_with = "full")]
    quick: bool,
    /// Also run the long repeats, the corpus with churn, every runtime version, an install from git, and every guest test on every kernel
    #[arg(long)]
    full: bool,
    /// Run only the end-to-end tests whose names contain one of these, on this kernel
    #[arg(conflicts_with = "quick")]
    filters: Vec<String>,
}

/// The test programs that need root.
pub struct Suites {
    pub e2e: PathBuf,
    pub guest: PathBuf,
}

pub fn run(sh: &Shell, options: &Options) -> Result<()> {
    runtimes::install(sh, &runtimes::USUAL)?;
    runtimes::install_newest_glibc(sh)?;
    runtimes::build_pprof(sh)?;
    browser::install(sh)?;
    let versions = if options.full { &["--include-ignored"][..] } else { &[] };
    if options.full {
        runtimes::install(sh, &runtimes::OTHERS)?;
    }
    if !options.filters.is_empty() {
        let filters = options.filters.iter().map(String::as_str);
        dist::run(sh)?;
        return e2e(sh, &build(sh)?, &filters.chain(versions.iter().copied()).collect::<Vec<_>>());
    }
    cmd!(sh, "cargo test --package xtask").run()?;
    ebpf::check_reproduces(sh)?;
    // Before the usual build, whose program it replaces.
    dist::run(sh)?;
    let suites = build(sh)?;
    cmd!(sh, "cargo test --release --package leakbpf --lib").run()?;
    let slow =
        ["corpus::", "stories::", "a_sampled_leak", "cluster::", "from_git"].map(|name| ["--skip", name]);
    let mut outcomes = vec![e2e(sh, &suites, &[slow.as_flattened(), versions].concat())];
    if !options.quick {
        // Each of these keeps a core busy.
        outcomes.push(run_suite(sh, &suites, "2", &[&["stories::", "a_sampled_leak"], versions].concat()));
        outcomes.push(run_suite(sh, &suites, "1", &["cluster::"]));
        outcomes.push(corpus(sh, &suites));
    }
    if options.full {
        outcomes.extend((1..CORPUS_REPEATS).map(|_| corpus(sh, &suites)));
        outcomes.push(corpus_with_churn(sh, &suites));
        outcomes.push(e2e(sh, &suites, &["--ignored", "from_git"]));
        outcomes.push(vm::test(sh, &suites, &[(Version::V6_1, Vec::new()), (Version::V6_12, Vec::new())]));
        outcomes.push(vm::test(sh, &suites, &[(Version::V5_10, Vec::new())]));
    } else if !options.quick {
        outcomes.push(vm::test(sh, &suites, &vm::usual_runs()));
    }
    let failures: Vec<String> =
        outcomes.into_iter().filter_map(|outcome| Some(outcome.err()?.to_string())).collect();
    ensure!(failures.is_empty(), "these parts failed:\n{}", failures.join("\n"));
    Ok(())
}

pub fn corpus(sh: &Shell, suites: &Suites) -> Result<()> {
    e2e(sh, suites, &["corpus::", "--skip", "with_churn"])
}

pub fn corpus_with_churn(sh: &Shell, suites: &Suites) -> Result<()> {
    // Each of these keeps two cores busy.
    run_suite(sh, suites, "1", &["with_churn"])
}

fn e2e(sh: &Shell, suites: &Suites, arguments: &[&str]) -> Result<()> {
    // The tests mostly wait, so more of them run at once than there may be cores.
    run_suite(sh, suites, "3", arguments)
}

fn run_suite(sh: &Shell, suites: &Suites, threads: &str, arguments: &[&str]) -> Result<()> {
    let command =
        setup::as_root(sh, &variables()?, &suites.e2e).args(["--test-threads", threads]).args(arguments);
    let shown = command.to_string();
    eprintln!("$ {shown}");
    let mut child = Command::from(command).stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
    // What the failed tests said is repeated at the end of the whole run, where a long log is read.
    let mut failures = String::new();
    for line in BufReader::new(child.stdout.take().context("the tests have no output")?).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).into_owned();
        println!("{line}");
        if line == "failures:" || (1..REPEATED_BYTES).contains(&failures.len()) {
            failures.extend(line.chars().take(REPEATED_BYTES / 8).chain(['\n']));
        }
    }
    ensure!(child.wait()?.success(), "{shown}\n{failures}");
    Ok(())
}

/// What the test programs need to know, and sudo would drop.
pub fn variables() -> Result<[String; 3]> {
    let folder = runtimes::folder()?;
    Ok([
        format!("LEAKBPF_RUNTIMES={}", folder.display()),
        format!("LEAKBPF_DIST={}", dist::folder().display()),
        format!("CI={}", std::env::var("CI").unwrap_or_default()),
    ])
}

/// Builds the test programs and their workloads, without root.
pub fn build(sh: &Shell) -> Result<Suites> {
    setup::debian_packages(sh, &PACKAGES)?;
    let messages = cmd!(sh, "cargo test --release --package leakbpf --test e2e --test guest --no-run")
        .arg("--message-format=json-render-diagnostics")
        .read()?;
    let program = |name: &str| {
        let mut messages =
            messages.lines().filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok());
        let artifact =
            messages.find(|message| message["target"]["name"] == name && message["executable"].is_string());
        artifact
            .and_then(|artifact| Some(PathBuf::from(artifact["executable"].as_str()?)))
            .context("cargo built no tests")
    };
    let suites = Suites { e2e: program("e2e")?, guest: program("guest")? };
    sh.cmd(&suites.e2e).args(["--quiet", "the_workloads_build"]).run()?;
    Ok(suites)
}
