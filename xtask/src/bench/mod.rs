//! Benchmarks. Times drift from run to run, so each compares leakbpf with its peers within one run.

mod audit;
mod children;
mod exact;
mod guest;
mod needle;
mod overhead;
mod peers;
mod process;
mod scale;

use std::path::PathBuf;

use anyhow::Result;
use clap::ValueEnum;
use xshell::Shell;

use crate::{setup, test};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// What a malloc and free cost in exact mode, beside BCC memleak
    Exact,
    /// The time to start, and the collector's memory and CPU time by the number of live blocks
    Scale,
    /// The slowdown in auto mode, beside BCC memleak and heaptrack
    Overhead,
    /// The slowdown of programs that start a process for each piece of work
    Forks,
    /// The delay and the threads that thousands of workers cost
    Workers,
    /// What a system call and a fault cost the target and a bystander
    Tolls,
    /// How reliably auto mode finds one leaked block in a thousand
    Needle,
    /// The collector's memory and CPU time over a long run against a program that churns and forks
    Soak,
    /// The verdict corpus in auto mode, without and with allocation churn
    Corpus,
    /// The leak of the needle part in a Linux 6.1 guest
    Guest,
    /// The cost of watching 1,000 quiet processes
    Audit,
    /// The time and memory for merging up to 10,000 recordings
    Merge,
}

#[derive(clap::Args)]
pub struct Options {
    /// Run only these parts
    #[arg(value_enum)]
    parts: Vec<Part>,
    /// The length of the soak
    #[arg(long, default_value = "60")]
    minutes: u64,
    /// All is built, and this is the run as root
    #[arg(long, hide = true)]
    prepared: bool,
    /// This is the run inside the guest
    #[arg(long, hide = true)]
    in_guest: bool,
    /// This is the run inside a PID namespace
    #[arg(long, hide = true)]
    in_namespace: bool,
}

pub struct Programs {
    leakbpf: PathBuf,
    workload: PathBuf,
    needle: PathBuf,
}

pub fn run(sh: &Shell, options: &Options) -> Result<()> {
    let parts = if options.parts.is_empty() { Part::value_variants() } else { &options.parts };
    if !options.prepared && !options.in_guest && !options.in_namespace {
        setup::leakbpf(sh)?;
        // BCC needs frame pointers to see the stack. leakbpf does not use them.
        setup::workload(sh, "bench", &["-fno-omit-frame-pointer"])?;
        setup::workload(sh, "needle", &[])?;
        setup::workload(sh, "churn", &[])?;
        setup::workload(sh, "bench_forks", &[])?;
        setup::workload(sh, "job", &[])?;
        if parts.contains(&Part::Exact) || parts.contains(&Part::Overhead) {
            peers::install(sh)?;
        }
        let variables =
            [format!("CARGO_TARGET_DIR={}", setup::target_directory().display()), setup::cache_variable()?];
        let again = setup::as_root(sh, &variables, std::env::current_exe()?);
        again.args(std::env::args_os().skip(1)).arg("--prepared").quiet().run()?;
        if parts.contains(&Part::Corpus) {
            let suites = test::build(sh)?;
            test::corpus(sh, &suites)?;
            test::corpus_with_churn(sh, &suites)?;
        }
        return if parts.contains(&Part::Guest) { guest::boot(sh) } else { Ok(()) };
    }
    let target = setup::target_directory();
    let programs = Programs {
        leakbpf: target.join("release/leakbpf"),
        workload: target.join("workloads/bench"),
        needle: target.join("workloads/needle"),
    };
    if options.in_guest {
        return guest::inside(&programs);
    }
    if options.in_namespace {
        return audit::watch(&programs);
    }
    for part in parts {
        match part {
            Part::Audit => audit::isolate()?,
            Part::Merge => audit::merge(&programs)?,
            Part::Exact => exact::run(&programs)?,
            Part::Scale => scale::run(&programs)?,
            Part::Overhead => overhead::run(&programs)?,
            Part::Forks => children::forks(&programs)?,
            Part::Workers => children::workers(&programs)?,
            Part::Tolls => overhead::tolls(&programs)?,
            Part::Needle => needle::run(&programs)?,
            Part::Soak => needle::soak(&programs, options.minutes)?,
            // They build and fetch things, which root must not do.
            Part::Corpus | Part::Guest => {}
        }
    }
    Ok(())
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
