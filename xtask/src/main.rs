//! `cargo xtask`: everything that a contributor runs, with the set-up that it needs.

mod bench;
mod browser;
mod debian;
mod demo;
mod dist;
mod ebpf;
mod fuzz;
mod kernels;
mod licences;
mod runtimes;
mod setup;
mod test;
mod vm;

use anyhow::Result;
use clap::Parser;
use xshell::{Shell, cmd};

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Build leakbpf, trace a leaky program, and write its report
    Demo,
    /// Install what the tests need, and run them here and in guests
    Test(test::Options),
    /// Run tests in a QEMU guest on a Debian kernel
    Vm(vm::Options),
    /// Measure leakbpf beside its peers
    Bench(bench::Options),
    /// Make a .deb and a tarball in target/dist
    Dist,
    /// Fuzz the parsers
    Fuzz(fuzz::Options),
    /// Compile the probes, and update the committed object
    BuildEbpf,
    /// Run clippy on all code, the probes too, with warnings denied, and the usual linter of each other language
    Lint,
}

fn main() -> Result<()> {
    let task = Task::parse();
    let sh = Shell::new()?;
    sh.change_dir(setup::workspace());
    match task {
        Task::Demo => demo::run(&sh),
        Task::Test(options) => test::run(&sh, &options),
        Task::Vm(options) => vm::run(&sh, &options),
        Task::Bench(options) => bench::run(&sh, &options),
        Task::Dist => dist::run(&sh),
        Task::Fuzz(options) => fuzz::run(&sh, &options),
        Task::BuildEbpf => ebpf::refresh(&sh),
        Task::Lint => {
            setup::debian_packages(&sh, &["flake8", "shellcheck"])?;
            let scripts = [sh.read_dir("deploy/slurm")?, sh.read_dir("tests/scenes")?].concat();
            cmd!(sh, "shellcheck .ci/run {scripts...}").run()?;
            cmd!(sh, "/usr/bin/flake8 --max-line-length 120 tests").run()?;
            browser::lint(&sh)?;
            cmd!(sh, "cargo clippy --workspace --all-targets -- -D warnings").run()?;
            cmd!(sh, "cargo clippy --package leakbpf --test guest -- -D warnings").run()?;
            Ok(ebpf::cargo(&sh, "clippy")?.args(["--", "-D", "warnings"]).run()?)
        }
    }
}
