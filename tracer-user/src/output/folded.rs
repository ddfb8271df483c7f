//! Folded stacks: the root first, frames joined by `;`, and then a weight, or for a comparison, two.

use std::collections::BTreeMap;

use super::shares::{self, CUT};
use super::{Split, Style, Weight, printable, words};
use crate::analysis::Report;
use crate::analysis::diff::{Diff, lasting_name};
use crate::stacks::Frame;

pub fn lines(report: &Report, style: Style) -> Vec<String> {
    let split = style.split.unwrap_or(if report.processes.len() > 1 { Split::Process } else { Split::None });
    let weights = weigh(report, style.weight.unwrap_or_default(), split, Purpose::Showing);
    weights.into_iter().map(|(stack, weight)| format!("{stack} {weight}")).collect()
}

/// The weights of each stack before and after, or as they stood after so many `seconds`.
pub fn changes(diff: &Diff, style: Style, seconds: Option<f64>) -> BTreeMap<String, [u64; 2]> {
    let mut changes: BTreeMap<String, [u64; 2]> = BTreeMap::new();
    for (index, side) in [&diff.before, &diff.after].into_iter().enumerate() {
        for (stack, weight) in weigh(
            side.report,
            style.weight.unwrap_or_default(),
            style.split.unwrap_or(Split::None),
            Purpose::Comparing { until: seconds },
        ) {
            changes.entry(stack).or_default()[index] = weight;
        }
    }
    changes
}

#[derive(Clone, Copy)]
enum Purpose {
    Showing,
    /// Ids and addresses differ from run to run, so all goes by name.
    Comparing {
        until: Option<f64>,
    },
}

fn weigh(report: &Report, weight: Weight, split: Split, purpose: Purpose) -> BTreeMap<String, u64> {
    let (has_ids, until) = match purpose {
        Purpose::Showing => (true, None),
        Purpose::Comparing { until } => (false, until),
    };
    let name = |frame: &Frame| if has_ids { frame.function.clone() } else { lasting_name(frame) };
    let mut weights = BTreeMap::new();
    let has_hosts = words::has_hosts(report);
    for process in &report.processes {
        let host = if has_hosts { format!(" on {}", process.host) } else { String::new() };
        let title = if has_ids {
            format!("{} (pid {}{host})", process.comm, process.pid)
        } else {
            process.comm.clone()
        };
        let process = shares::source(
            if has_ids || weight == Weight::Faults { process } else { process.telling() },
            weight,
        );
        for share in shares::of(process) {
            let early = until
                .zip(share.site)
                .map(|(seconds, site)| process.sites[site].line.share_at(seconds / process.duration_s));
            let amount =
                early.map_or(share.amount(weight), |part| (share.amount(weight) as f64 * part) as u64);
            if amount == 0 {
                continue;
            }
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
            *weights.entry(frames.join(";")).or_default() += amount;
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
