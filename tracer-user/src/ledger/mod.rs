//! Who holds which memory. Changes go in and snapshots come out; there is no I/O and no clock.
//!
//! For each process the ledger keeps three views of one address space:
//!
//! ```text
//! regions  |   older    |        the allocator's        |   mmap at site C   |
//! blocks                  [site A]   [site B]  [site A]
//! pages    |# # . . D D |# # # # # # # # # # . . . # # .|# # . . . . . . . . |
//!
//!          # resident    . not resident    D resident, first touched at site D
//! ```
//!
//! A byte belongs to the block that covers it, or else to the site that mapped it, or else to the site that first
//! touched its page. The allocator's own mappings belong to no site: they are the same memory as their blocks.

mod account;
mod block_survey;
mod blocks;
mod change;
mod estimator;
mod faults;
mod filter;
mod lazily_freed;
mod origins;
mod pages;
mod process;
mod recently_freed;
mod regions;
mod samples;
mod sampling;
mod snapshot;
mod survey;
#[cfg(test)]
mod tests;
mod threads;
mod unscanned;

use std::collections::BTreeMap;

pub use change::*;
pub use filter::Filter;
pub use snapshot::*;

use crate::ids::{ProcessId, Span};
use process::Process;

#[derive(Default)]
pub struct Ledger {
    processes: BTreeMap<ProcessId, Process>,
    /// Waiting for the next snapshot.
    ended: Vec<ProcessSnapshot>,
    replaced: Vec<ProcessId>,
    losses: Losses,
    filter: Filter,
}

impl Ledger {
    pub fn new(filter: Filter) -> Self {
        Self { filter, ..Self::default() }
    }

    pub fn start(&mut self, id: ProcessId, time: Time, name: String, start: Start) {
        let mut process = match start {
            Start::Attached => Process::new(id, time, name, false),
            Start::Forked { parent } => match self.processes.get(&parent) {
                Some(parent) => parent.fork(id, time, name),
                None => Process::new(id, time, name, false),
            },
            Start::Executed { replacing } => {
                if let Some(previous) = replacing.filter(|previous| self.processes.remove(previous).is_some())
                {
                    self.replaced.push(previous);
                }
                Process::new(id, time, name, true)
            }
        };
        process.filter = self.filter;
        self.processes.insert(id, process);
    }

    pub fn apply(&mut self, id: ProcessId, time: Time, change: Change) {
        if let Some(process) = self.processes.get_mut(&id) {
            process.apply(time, change);
        }
    }

    /// `counters` are the kernel's as the process began to die, if they are known.
    pub fn end(&mut self, id: ProcessId, time: Time, ending: Ending, counters: Option<Counters>) {
        if let Some(process) = self.processes.remove(&id) {
            self.ended.push(process.end(time, ending, counters));
        }
    }

    /// Drops a process that is no longer traced, with all that is known of it.
    pub fn forget(&mut self, id: ProcessId) {
        self.replaced.extend(self.processes.remove(&id).map(|_| id));
    }

    /// Keeps only a sample of the blocks once there are more than `most`.
    pub fn limit_blocks(&mut self, most: usize) {
        while self.processes.values().map(|process| process.blocks.len()).sum::<usize>() > most.max(1)
            && let Some(largest) = self.processes.values_mut().max_by_key(|process| process.blocks.len())
        {
            largest.blocks.thin();
        }
    }

    pub fn set_losses(&mut self, losses: Losses) {
        self.losses = losses;
    }

    /// Where residency has probably changed since it was last scanned.
    pub fn stale_spans(&self, id: ProcessId) -> Vec<Span> {
        self.processes.get(&id).map(|process| process.pages.stale_spans()).unwrap_or_default()
    }

    /// Whether some process has grown by a good part of its size since the last snapshot.
    pub fn is_surging(&self) -> bool {
        self.processes.values().any(Process::is_surging)
    }

    /// Every live process, and those that have ended since the last snapshot. Unless it `is_last`, the sums over a
    /// very large table of blocks may be some seconds old.
    pub fn snapshot(&mut self, time: Time, is_last: bool) -> Snapshot {
        let mut processes = std::mem::take(&mut self.ended);
        processes.extend(self.processes.values_mut().map(|process| process.snapshot(time, is_last)));
        Snapshot {
            time,
            losses: self.losses,
            processes,
            replaced: std::mem::take(&mut self.replaced),
            ..Snapshot::default()
        }
    }
}
