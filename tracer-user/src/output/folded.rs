//! Folded stacks: the root first, frames joined by `;`, and then a weight.

use std::collections::BTreeMap;

use super::{Weight, printable};
use crate::analysis::Report;

/// With several processes, each is the root of its own stacks.
pub fn lines(report: &Report, weight: Weight) -> Vec<String> {
    let mut weights: BTreeMap<String, u64> = BTreeMap::new();
    for process in &report.processes {
        let root = (report.processes.len() > 1).then(|| format!("{} (pid {})", process.comm, process.pid));
        for site in process.sites.iter().filter(|site| weight.of(site) > 0) {
            let roots = root.as_deref().into_iter().chain(site.truncated.then_some("[cut]"));
            let frames = roots.chain(site.stack.iter().rev().map(|frame| frame.function.as_str()));
            let frames: Vec<String> = frames.map(frame).collect();
            *weights.entry(frames.join(";")).or_default() += weight.of(site);
        }
    }
    weights.into_iter().map(|(stack, weight)| format!("{stack} {weight}")).collect()
}

/// Readers take `;` for a separator, a leading `#` for a comment, and a number after a space for a weight.
fn frame(name: &str) -> String {
    let name = printable(name).replace(';', ":");
    let ends_in_number = name.rsplit_once(' ').is_some_and(|(_, last)| last.parse::<f64>().is_ok());
    if ends_in_number || name.starts_with('#') { name.replace(' ', "_") } else { name }
}
