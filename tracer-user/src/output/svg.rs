//! A flame graph that zooms and searches in a browser.

use std::io::{self, Write};

use inferno::flamegraph::color::{BasicPalette, Palette};
use inferno::flamegraph::{self, Options};

use super::{Weight, folded};
use crate::analysis::Report;
use crate::units::Seconds;

const EMPTY: &str = r#"<svg xmlns="http://www.w3.org/2000/svg" width="600" height="60">
<text x="20" y="35" font-family="sans-serif">Nothing that was allocated during the trace is retained.</text>
</svg>"#;

pub fn write(report: &Report, weight: Weight, to: &mut dyn Write) -> io::Result<()> {
    let lines = folded::lines(report, weight);
    if lines.is_empty() {
        return writeln!(to, "{EMPTY}");
    }
    let (title, unit) = match weight {
        Weight::Retained => ("Retained memory", "bytes"),
        Weight::Resident => ("Resident memory", "bytes"),
        Weight::Count => ("Retained blocks, mappings and pages", "items"),
    };
    let mut options = Options::default();
    options.title = format!("{title} after {}", Seconds(report.duration_s));
    options.count_name = unit.into();
    options.colors = Palette::Basic(BasicPalette::Mem);
    options.deterministic = true;
    flamegraph::from_lines(&mut options, lines.iter().map(String::as_str), to)
}
