//! Writes a report: one file for each format.

mod destination;
pub mod file;
mod folded;
mod json;
pub mod metrics;
mod pprof;
mod svg;
mod text;

use std::borrow::Cow;
use std::io::{self, Write};

use clap::ValueEnum;

pub use destination::Destinations;

use crate::analysis::{Report, Site};

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Format {
    Text,
    Json,
    Folded,
    Svg,
    Pprof,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Weight {
    Retained,
    Resident,
    Count,
}

impl Weight {
    fn of(self, site: &Site) -> u64 {
        match self {
            Self::Retained => site.retained_bytes,
            Self::Resident => site.resident_bytes,
            Self::Count => site.count,
        }
    }
}

#[derive(Clone, Copy)]
pub struct Style {
    pub top: usize,
    pub weight: Weight,
}

impl Format {
    pub fn write(self, report: &Report, style: Style, to: &mut dyn Write) -> io::Result<()> {
        match self {
            Self::Text => text::write(report, style.top, to),
            Self::Json => json::write(report, to),
            Self::Folded => {
                folded::lines(report, style.weight).iter().try_for_each(|line| writeln!(to, "{line}"))
            }
            Self::Svg => svg::write(report, style.weight, to),
            Self::Pprof => pprof::write(report, to),
        }
    }
}

/// Names come from targets, and must not break a line or command a terminal.
pub fn printable(text: &str) -> Cow<'_, str> {
    let is_unsafe = |c: char| {
        c.is_control()
            || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}')
    };
    if !text.contains(is_unsafe) {
        return text.into();
    }
    text.chars().map(|c| if is_unsafe(c) { c.escape_default().to_string() } else { c.to_string() }).collect()
}

#[cfg(test)]
mod tests;
