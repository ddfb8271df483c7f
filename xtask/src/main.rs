//! `cargo xtask`: everything that a contributor runs, with the set-up that it needs.

mod ebpf;
mod setup;

use anyhow::Result;
use clap::Parser;
use xshell::Shell;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Compile the probes and update the committed object
    BuildEbpf,
}

fn main() -> Result<()> {
    let task = Task::parse();
    let sh = Shell::new()?;
    sh.change_dir(setup::workspace());
    match task {
        Task::BuildEbpf => ebpf::build(&sh),
    }
}
