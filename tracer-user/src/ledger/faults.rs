//! Counts a process's page faults by the stack and the thread that took them, whatever became of the pages.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::threads::LATER;
use super::{By, FaultCount, Toucher};
use crate::ids::{StackId, Tid};

/// A count is listed by itself if it is at least one part in so many of all.
const PARTS: u64 = 2000;
const MAX_COUNTS: usize = 1 << 16;

#[derive(Default)]
pub struct Faults {
    counts: FxHashMap<By, u64>,
    /// Those inside each thread's allocator call, whose stack is known only at its return.
    in_call: FxHashMap<Tid, u64>,
}

impl Faults {
    pub fn count(&mut self, toucher: Toucher, faults: u64) {
        match toucher {
            Toucher::Program(by) | Toucher::Allocator(by) => *self.counts.entry(by).or_default() += faults,
            Toucher::TracedCall(tid) => *self.in_call.entry(tid).or_default() += faults,
        }
    }

    pub fn end_call(&mut self, by: By) {
        if !self.in_call.is_empty()
            && let Some(faults) = self.in_call.remove(&by.tid)
        {
            self.count(Toucher::Allocator(by), faults);
        }
    }

    /// Small counts are joined by their stacks, and if they are still small, as those of an unknown stack.
    pub fn list(&mut self) -> Vec<FaultCount> {
        let least = self.counts.values().sum::<u64>() / PARTS;
        let mut listed: BTreeMap<(StackId, Option<Tid>), u64> = BTreeMap::new();
        let mut by_stack: FxHashMap<StackId, u64> = FxHashMap::default();
        for (by, &count) in &self.counts {
            if count >= least && by.tid != LATER {
                listed.insert((by.stack, Some(by.tid)), count);
            } else {
                *by_stack.entry(by.stack).or_default() += count;
            }
        }
        for (stack, count) in by_stack {
            *listed.entry((if count >= least { stack } else { StackId::UNKNOWN }, None)).or_default() +=
                count;
        }
        if self.counts.len() > MAX_COUNTS {
            let by = |(stack, tid): (StackId, Option<Tid>)| By { stack, tid: tid.unwrap_or(LATER) };
            self.counts = listed.iter().map(|(key, count)| (by(*key), *count)).collect();
        }
        listed.into_iter().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn by(tid: u32, stack: u32) -> By {
        By { tid: Tid(tid), stack: StackId(stack) }
    }

    #[test]
    fn a_fault_inside_the_allocator_goes_to_its_caller() {
        let mut faults = Faults::default();
        faults.count(Toucher::TracedCall(Tid(1)), 3);
        faults.end_call(by(2, 8));
        faults.end_call(by(1, 7));
        assert_eq!(faults.list(), [((StackId(7), Some(Tid(1))), 3)]);
    }

    #[test]
    fn many_small_counts_are_joined_and_none_is_lost() {
        let mut faults = Faults::default();
        for number in 1..=100_000 {
            faults.count(Toucher::Program(by(number, 1)), 1);
            faults.count(Toucher::Program(by(1, number + 1)), 1);
        }
        let expected = [((StackId::UNKNOWN, None), 100_000), ((StackId(1), None), 100_000)];
        assert_eq!([faults.list(), faults.list()], [expected; 2]);
        assert_eq!(faults.counts.len(), 2);
    }
}
