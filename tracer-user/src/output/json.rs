//! JSON: one report on one line, so that a run of interim reports is JSON Lines.

use std::io::{self, Write};

use crate::analysis::Report;

pub fn write(report: &Report, to: &mut dyn Write) -> io::Result<()> {
    serde_json::to_writer(&mut *to, report)?;
    writeln!(to)
}
