//! Shell completions and manual pages, made from the command line's own description.

use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use clap::CommandFactory;

use crate::cli::Cli;
use crate::host::file;
use crate::output;

pub fn completions(shell: clap_complete::Shell) -> Result<ExitCode> {
    // The generator panics if it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "leakbpf", &mut script);
    output::print(|to| to.write_all(&script))?;
    Ok(ExitCode::SUCCESS)
}

pub fn pages(folder: &Path) -> Result<ExitCode> {
    clap_mangen::generate_to(Cli::command(), folder).map_err(|error| file::cannot_write(folder, &error))?;
    Ok(ExitCode::SUCCESS)
}
