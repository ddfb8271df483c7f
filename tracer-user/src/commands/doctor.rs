//! `leakbpf doctor`: what works here, and how to mend what does not.

use std::process::ExitCode;

use anyhow::Result;

use crate::cli::DoctorOptions;
use crate::doctor;
use crate::host::limits;
use crate::output::{self, json, text};

pub fn run(options: &DoctorOptions) -> Result<ExitCode> {
    limits::raise();
    let checkup = doctor::examine();
    output::print(|to| match options.format.as_str() {
        "json" => json::write(&checkup, to),
        _ => text::paint::write(text::paint::is_wanted(), to, |to| text::doctor::write(&checkup, to)),
    })?;
    Ok(if checkup.can_trace { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
