//! Folded stacks: the root first, frames joined by `;`, and then a weight, or for a comparison, two.

use std::collections::BTreeMap;

use super::shares::{self, CUT};
use super::{Split, Style, printable, words};
use crate::analysis::Report;
use crate::analysis::diff::{Diff, lasting_name};
use crate::stacks::Frame;

pub fn lines(report: &Report, style: Style) -> Vec<String> {
    let split = style.split.unwrap_or(if report.processes.len() > 1 { Split::Process } else { Split::None });
    let weights = weigh(report, style, split, true, |frame| frame.function.clone());
    weights.into_iter().map(|(stack, weight)| format!("{stack} {weight}")).collect()
}

/// The weights of each stack before and after. Ids differ from run to run, so processes and threads go by name.
pub fn changes(diff: &Diff, style: Style) -> BTreeMap<String, [u64; 2]> {
    let mut changes: BTreeMap<String, [u64; 2]> = BTreeMap::new();
    for (index, side) in [&diff.before, &diff.after].into_iter().enumerate() {
        for (stack, weight) in
            weigh(side.report, style, style.split.unwrap_or(Split::None), false, lasting_name)
        {
            changes.entry(stack).or_default()[index] = weight;
        }
    }
    changes
}

fn weigh(
    report: &Report,
    style: Style,
    split: Split,
    has_ids: bool,
    name: fn(&Frame) -> String,
) -> BTreeMap<String, u64> {
    let mut weights = BTreeMap::new();
    let has_hosts = words::has_hosts(report);
    for process in &report.processes {
        let host = if has_hosts { format!(" on {}", process.host) } else { String::new() };
        let title = if has_ids {
            format!("{} (pid {}{host})", process.comm, process.pid)
        } else {
            process.comm.clone()
        };
        for share in shares::of(process).filter(|share| share.amount(style.weight) > 0) {
            let thread = || match share.thread {
                Some((_, name)) if !has_ids => name.to_owned(),
                _ => share.thread_name(),
            };
            let roots = [
                (split != Split::None).then(|| title.clone()),
                (split == Split::Thread).then(thread),
                (share.is_cut || share.stack.is_empty()).then(|| CUT.into()),
            ];
            let frames = roots.into_iter().flatten().chain(share.stack.iter().rev().map(|found| name(found)));
            let frames: Vec<String> = frames.map(|name| frame(&name)).collect();
            *weights.entry(frames.join(";")).or_default() += share.amount(style.weight);
        }
    }
    weights
}

/// Readers take `;` for a separator, a leading `#` for a comment, and a number after a space for a weight.
fn frame(name: &str) -> String {
    let name = printable(name.trim()).replace(';', ":");
    let ends_in_number = name.rsplit_once(' ').is_some_and(|(_, last)| last.parse::<f64>().is_ok());
    match name.as_str() {
        "" | "#" => format!("[{name}]"),
        _ if ends_in_number || name.starts_with('#') => name.replace(' ', "_"),
        _ => name,
    }
}
