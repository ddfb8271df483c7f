//! Writes a report: one file for each format.

mod destination;
mod folded;
mod html;
pub mod json;
mod limits;
pub mod metrics;
mod pprof;
mod shares;
mod svg;
pub mod text;
pub mod words;

use std::borrow::Cow;
use std::io::{self, Write};

use clap::ValueEnum;

pub use destination::{Destinations, expand, print};
pub use shares::Weight;

use crate::analysis::Report;
use crate::analysis::diff::Diff;
use text::paint;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Format {
    Text,
    Json,
    Folded,
    Svg,
    Html,
    Pprof,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Split {
    /// Join the stacks of all processes
    None,
    /// A tower for each process
    Process,
    /// A tower for each thread of each process
    Thread,
}

#[derive(Clone, Copy)]
pub struct Style {
    pub top: usize,
    /// By default it is retained bytes, and in HTML what says the most.
    pub weight: Option<Weight>,
    /// By default, processes are apart if there are several.
    pub split: Option<Split>,
    pub has_colour: bool,
}

impl Default for Style {
    fn default() -> Self {
        Self { top: 10, weight: None, split: None, has_colour: false }
    }
}

/// What can be written to a destination.
pub trait Document {
    fn write(&self, format: Format, style: Style, to: &mut dyn Write) -> io::Result<()>;
}

impl Document for Report {
    fn write(&self, format: Format, style: Style, to: &mut dyn Write) -> io::Result<()> {
        match format {
            Format::Text => paint::write(style.has_colour, to, |to| text::write(self, style.top, to)),
            Format::Json => json::write(self, to),
            Format::Folded => folded::lines(self, style).iter().try_for_each(|line| writeln!(to, "{line}")),
            Format::Svg => svg::write(self, style, to),
            Format::Html => html::write(self, style, to),
            Format::Pprof => pprof::write(self, to),
        }
    }
}

impl Document for Diff<'_> {
    fn write(&self, format: Format, style: Style, to: &mut dyn Write) -> io::Result<()> {
        match format {
            Format::Text => paint::write(style.has_colour, to, |to| text::diff::write(self, style.top, to)),
            Format::Json => json::write(self, to),
            Format::Folded => folded::changes(self, style, None)
                .iter()
                .try_for_each(|(stack, [before, after])| writeln!(to, "{stack} {before} {after}")),
            Format::Svg => svg::write_diff(self, style, to),
            Format::Html | Format::Pprof => Err(io::ErrorKind::Unsupported.into()),
        }
    }
}

fn is_unprintable(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}')
}

/// Names come from targets, and must not break a line or command a terminal.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(is_unprintable) {
        return text.into();
    }
    text.chars()
        .map(|c| if is_unprintable(c) { c.escape_default().to_string() } else { c.to_string() })
        .collect()
}

#[cfg(test)]
mod tests;
