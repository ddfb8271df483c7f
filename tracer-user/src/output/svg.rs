//! A flame graph that zooms and searches in a browser.

use std::io::{self, Write};

use inferno::flamegraph::color::{BasicPalette, Palette};
use inferno::flamegraph::{self, Options};

use super::{Style, Weight, folded};
use crate::analysis::Report;
use crate::analysis::diff::Diff;
use crate::units::Seconds;

const EMPTY: &str = r#"<svg xmlns="http://www.w3.org/2000/svg" width="600" height="60">
<text x="20" y="35" font-family="sans-serif">Nothing that was traced has this weight.</text>
</svg>"#;

/// A title, and the unit.
fn names(weight: Weight) -> (&'static str, &'static str) {
    match weight {
        Weight::Retained => ("Retained memory", "bytes"),
        Weight::Resident => ("Resident memory", "bytes"),
        Weight::Count => ("Retained blocks, mappings and pages", "items"),
        Weight::Faults => ("Page faults", "faults"),
    }
}

pub fn write(report: &Report, style: Style, to: &mut dyn Write) -> io::Result<()> {
    let title = format!("{} after {}", names(style.weight).0, Seconds(report.duration_s));
    draw(&folded::lines(report, style), title, None, style.weight, to)
}

/// The usual differential graph has the widths of the later profile, in which a leak that was mended cannot be
/// seen. This one has three towers, and each width is a true amount.
pub fn write_diff(diff: &Diff, style: Style, to: &mut dyn Write) -> io::Result<()> {
    let mut lines = Vec::new();
    for (stack, [before, after]) in folded::changes(diff, style) {
        // The second number gives the width, and its difference from the first the colour.
        let (change, kept) = (before.abs_diff(after), before.min(after));
        lines.extend((after > before).then(|| format!("[grew];{stack} 0 {change}")));
        lines.extend((after < before).then(|| format!("[shrank];{stack} {} {change}", 2 * change)));
        lines.extend((kept > 0).then(|| format!("[in both];{stack} {kept} {kept}")));
    }
    let [before, after] = [diff.before.duration_s, diff.after.duration_s].map(Seconds);
    let title = format!("{}: from a trace of {before} to one of {after}", names(style.weight).0);
    draw(&lines, title, Some("Red grew and blue shrank, each by its width."), style.weight, to)
}

fn draw(
    lines: &[String],
    title: String,
    subtitle: Option<&str>,
    weight: Weight,
    to: &mut dyn Write,
) -> io::Result<()> {
    if lines.is_empty() {
        return writeln!(to, "{EMPTY}");
    }
    let mut options = Options::default();
    (options.title, options.subtitle) = (title, subtitle.map(Into::into));
    options.count_name = names(weight).1.into();
    options.colors = Palette::Basic(BasicPalette::Mem);
    options.deterministic = true;
    // The library would hide the kind of an error in writing, such as a closed pipe.
    let mut image = Vec::new();
    flamegraph::from_lines(&mut options, lines.iter().map(String::as_str), &mut image)?;
    to.write_all(&image)
}
