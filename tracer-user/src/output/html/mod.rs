//! One page that needs no network. Its scripts draw it from the data, and put names in as text only.

mod data;

use std::io::{self, Write};

use super::{Document, Format, Style, json};
use crate::analysis::Report;

const PAGE: &str = include_str!("page.html");
const STYLES: &str = include_str!("page.css");
/// Modules, each after those that it imports. They are joined into one script.
const SCRIPTS: [&str; 8] = [
    include_str!("dom.js"),
    include_str!("model.js"),
    include_str!("summary.js"),
    include_str!("cluster.js"),
    include_str!("chart.js"),
    include_str!("flame.js"),
    include_str!("findings.js"),
    include_str!("main.js"),
];

pub fn write(report: &Report, style: Style, to: &mut dyn Write) -> io::Result<()> {
    for line in PAGE.lines() {
        match line.trim() {
            "<!-- styles -->" => writeln!(to, "<style>\n{STYLES}</style>")?,
            "<!-- text -->" => {
                let mut text = Vec::new();
                report.write(Format::Text, Style { has_colour: false, ..style }, &mut text)?;
                let text = String::from_utf8_lossy(&text).replace('&', "&amp;").replace('<', "&lt;");
                writeln!(to, "<noscript><pre>{text}</pre></noscript>")?;
            }
            "<!-- scripts -->" => {
                write!(to, r#"<script id="data" type="application/json">"#)?;
                json::write_in_html(&data::page(report, style), to)?;
                writeln!(to, "</script>\n<script type=\"module\">")?;
                let lines = SCRIPTS.iter().flat_map(|script| script.lines());
                for line in lines.filter(|line| !line.starts_with("import ")) {
                    writeln!(to, "{}", line.strip_prefix("export ").unwrap_or(line))?;
                }
                writeln!(to, "</script>")?;
            }
            _ => writeln!(to, "{line}")?,
        }
    }
    Ok(())
}
