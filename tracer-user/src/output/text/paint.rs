//! Colours. The text is written with them, and they are taken out for anything but a terminal that wants them.

use std::io::{self, Write};

use anstyle::{AnsiColor, Style};

use crate::analysis::Verdict;

pub const STRONG: Style = Style::new().bold();
pub const BAD: Style = AnsiColor::Red.on_default().bold();
pub const DOUBTFUL: Style = AnsiColor::Yellow.on_default().bold();
pub const GOOD: Style = AnsiColor::Green.on_default().bold();

pub fn of(verdict: Verdict) -> Style {
    match verdict {
        Verdict::Leak => BAD,
        Verdict::AllocatorRetention | Verdict::GcSlack => DOUBTFUL,
        Verdict::Inconclusive => STRONG,
        Verdict::Plateau | Verdict::Stable => GOOD,
    }
}

/// Whether standard output is a terminal, and `NO_COLOR` and its relatives allow them.
pub fn is_wanted() -> bool {
    anstream::AutoStream::choice(&io::stdout()) != anstream::ColorChoice::Never
}

pub fn write(
    has_colour: bool,
    to: &mut dyn Write,
    text: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    let mut painted = Vec::new();
    text(&mut painted)?;
    match has_colour {
        true => to.write_all(&painted),
        false => write!(to, "{}", anstream::adapter::strip_str(&String::from_utf8_lossy(&painted))),
    }
}
