//! A flame graph that zooms and searches in a browser.

use std::io::{self, Write};

use inferno::flamegraph::color::{BackgroundColor, BasicPalette, Color, Palette, PaletteMap};
use inferno::flamegraph::{self, Options, TextTruncateDirection};

use super::{Style, Weight, folded, words};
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
        Weight::Peak => ("Resident memory at the peak", "bytes"),
    }
}

pub fn write(report: &Report, style: Style, to: &mut dyn Write) -> io::Result<()> {
    let weight = style.weight.unwrap_or_default();
    let mut options = Options::default();
    options.title = format!("{} after {}", names(weight).0, Seconds(report.duration_s));
    options.colors = Palette::Basic(BasicPalette::Mem);
    draw(&folded::lines(report, style), options, weight, to)
}

/// The usual differential graph has the widths of the later profile, in which a leak that was mended cannot be
/// seen. This one has three towers, and each width is a true amount.
pub fn write_diff(diff: &Diff, style: Style, to: &mut dyn Write) -> io::Result<()> {
    let (mut lines, mut colours) = (Vec::new(), PaletteMap::default());
    let grey = Color::new(222, 226, 232);
    let weight = style.weight.unwrap_or_default();
    let seconds = diff.common_seconds().filter(|_| weight != Weight::Faults);
    for (stack, [before, after]) in folded::changes(diff, style, seconds) {
        // Colours go by name, so each tower's names have a sign.
        for (tower, sign, colour, amount) in [
            ("[grew]", "+ ", Color::new(250, 150, 140), after.saturating_sub(before)),
            ("[shrank]", "\u{2212} ", Color::new(145, 190, 245), before.saturating_sub(after)),
            ("[in both]", "", grey, before.min(after)),
        ] {
            if amount > 0 {
                let frames: Vec<String> = [tower.into()]
                    .into_iter()
                    .chain(stack.split(';').map(|name| format!("{sign}{name}")))
                    .collect();
                frames.iter().for_each(|name| _ = colours.insert(name, colour));
                lines.push(format!("{} {amount}", frames.join(";")));
            }
        }
    }
    colours.insert("", grey);
    let [before, after] = [diff.before.duration_s, diff.after.duration_s].map(Seconds);
    let mut options = Options::default();
    let when = seconds.map_or(format!("after {before} and after {after}"), |seconds| {
        format!("both after {}", Seconds(seconds))
    });
    options.title = format!("{}. {}, {when}", words::outcome_name(diff.outcome), names(weight).0);
    options.subtitle = Some("Red grew and blue shrank, each by its width. Grey is in both.".into());
    options.bgcolors = Some(BackgroundColor::Flat(Color::new(255, 255, 255)));
    options.palette_map = Some(&mut colours);
    draw(&lines, options, weight, to)
}

fn draw(lines: &[String], mut options: Options, weight: Weight, to: &mut dyn Write) -> io::Result<()> {
    if lines.is_empty() {
        return writeln!(to, "{EMPTY}");
    }
    options.count_name = names(weight).1.into();
    options.deterministic = true;
    options.text_truncate_direction = TextTruncateDirection::Right;
    // The library would hide the kind of an error in writing, such as a closed pipe.
    let mut image = Vec::new();
    flamegraph::from_lines(&mut options, lines.iter().map(String::as_str), &mut image)?;
    to.write_all(&image)
}
