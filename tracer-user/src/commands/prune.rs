//! `leakbpf prune`: removes the old recordings of Slurm jobs.

use std::io::ErrorKind;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Result, anyhow};

use crate::cli::PruneOptions;
use crate::output;
use crate::recording::retention;
use crate::units::Count;

pub fn run(options: &PruneOptions) -> Result<ExitCode> {
    let PruneOptions { folder, max_disk, max_age } = options;
    let name = output::expand(Path::new("%h.leakbpf"), std::process::id());
    let excess = retention::excess(folder, &name, *max_disk, *max_age).map_err(|error| {
        let reason = crate::os_reason(&error);
        anyhow!(
            "cannot list {}: {reason}; name the folder that the prolog records in, as root",
            folder.display()
        )
    })?;
    let (mut removed, mut status) = (0, ExitCode::SUCCESS);
    for old in excess {
        match old.remove() {
            Ok(()) => removed += 1,
            // Two jobs can start at once.
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => {
                let reason = crate::os_reason(&error);
                log::error!("cannot remove {}: {reason}; run this as the folder's owner", old.path.display());
                status = ExitCode::FAILURE;
            }
        }
    }
    log::info!("removed {}", Count(removed, "recording"));
    Ok(status)
}
