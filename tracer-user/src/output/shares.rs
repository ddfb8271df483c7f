//! A process's stacks with what each thread has at them. Every graph is drawn from these, so all have the same
//! totals.

use std::sync::Arc;

use clap::ValueEnum;

use crate::analysis::{FaultSite, ProcessReport, Site};
use crate::ids::Tid;
use crate::stacks::Frame;

/// The root of a stack whose outer frames are not known.
pub const CUT: &str = "[cut]";

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum)]
pub enum Weight {
    /// Bytes that were asked for and are still held
    #[default]
    Retained,
    /// The part of them that is in RAM
    Resident,
    /// Blocks, mappings and pages that are still held
    Count,
    /// Page faults, whatever became of the pages
    Faults,
    /// Resident bytes of the 256 largest sites, when sites held the most
    Peak,
}

pub struct Share<'a> {
    /// Innermost first.
    pub stack: &'a [Arc<Frame>],
    pub is_cut: bool,
    pub thread: Option<(Tid, &'a str)>,
    /// Its position among the sites. Faults have none.
    pub site: Option<usize>,
    /// In the order of the first four weights.
    pub amounts: [u64; 4],
}

impl Share<'_> {
    pub fn amount(&self, weight: Weight) -> u64 {
        self.amounts[if weight == Weight::Peak { Weight::Resident } else { weight } as usize]
    }

    pub fn thread_name(&self) -> String {
        self.thread.map_or("other threads".into(), |(tid, name)| format!("{name} (thread {})", tid.0))
    }
}

pub fn of(process: &ProcessReport) -> impl Iterator<Item = Share<'_>> {
    let held = process.sites.iter().enumerate().flat_map(|(position, site)| of_site(position, site));
    held.chain(process.faults.iter().map(of_faults))
}

/// The state of a process that a weight is taken from.
pub fn source(process: &ProcessReport, weight: Weight) -> &ProcessReport {
    process.at_peak.as_deref().filter(|_| weight == Weight::Peak).unwrap_or(process)
}

fn of_faults(site: &FaultSite) -> Share<'_> {
    Share {
        stack: &site.stack,
        is_cut: site.truncated,
        thread: site.thread.as_ref().map(|(tid, name)| (*tid, name.as_str())),
        site: None,
        amounts: [0, 0, 0, site.count],
    }
}

/// Only retained bytes are known for each thread. The other figures are divided in the same proportion.
fn of_site(position: usize, site: &Site) -> impl Iterator<Item = Share<'_>> {
    let mut rest = [site.retained_bytes, site.resident_bytes, site.count, 0];
    let mut unplaced: u128 = site.threads.iter().map(|thread| u128::from(thread.retained_bytes)).sum();
    let threads = site.threads.iter().map(Some).chain(site.threads.is_empty().then_some(None));
    threads.map(move |thread| {
        let bytes = thread.map_or(0, |thread| u128::from(thread.retained_bytes));
        let amounts =
            rest.map(|all| (u128::from(all) * bytes).checked_div(unplaced).map_or(all, |part| part as u64));
        rest = std::array::from_fn(|index| rest[index] - amounts[index]);
        unplaced -= bytes;
        Share {
            stack: &site.stack,
            is_cut: site.truncated,
            thread: thread.map(|thread| (thread.tid, thread.name.as_str())),
            site: Some(position),
            amounts,
        }
    })
}
