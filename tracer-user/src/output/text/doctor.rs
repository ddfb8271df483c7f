//! The result of `doctor`: the answer, and then each check with its remedy.

use std::io::{self, Write};

use super::paint::{BAD, DOUBTFUL, GOOD, STRONG};
use super::printable;
use crate::doctor::{Checkup, Status};

pub fn write(checkup: &Checkup, to: &mut dyn Write) -> io::Result<()> {
    let answer = match (checkup.can_trace, checkup.checks.iter().any(|check| check.status == Status::Limited))
    {
        (false, _) => "leakbpf cannot trace here.",
        (true, true) => "leakbpf can trace here, with limits.",
        (true, false) => "leakbpf can trace here.",
    };
    writeln!(to, "{STRONG}{answer}{STRONG:#}\n")?;
    for check in &checkup.checks {
        let (colour, status) = match check.status {
            Status::Ok => (GOOD, "ok"),
            Status::Limited => (DOUBTFUL, "LIMITED"),
            Status::Failed => (BAD, "FAILED"),
            Status::NotTried => (anstyle::Style::new(), "not tried"),
        };
        let line =
            format!("  {colour}{status:<9}{colour:#}  {:<20} {}", check.name, printable(&check.detail));
        writeln!(to, "{}", line.trim_end())?;
        check.remedy.iter().try_for_each(|remedy| writeln!(to, "{:13}Remedy: {remedy}", ""))?;
    }
    Ok(())
}
