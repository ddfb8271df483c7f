//! Goes over a process's blocks, and sums them by origin.

use rustc_hash::FxHashMap;

use super::blocks::{chunk_size, size_class};
use super::estimator::Z;
use super::origins::OriginId;
use super::process::Process;
use super::survey::Periods;
use super::{By, Held, Interval, Time};

/// A pass takes some tens of nanoseconds for each block. So that a large table costs no more for each block than a
/// small one, a result is used again for a millisecond for every so many blocks.
const BLOCKS_PER_MS: u64 = 1000;

#[derive(Default)]
pub struct BlockSurvey {
    pub time: Time,
    pub tallies: Vec<(By, Held)>,
    /// The resident heap that the blocks take, with their headers.
    pub heap_bytes: u64,
}

impl BlockSurvey {
    pub fn is_due(&self, process: &Process, time: Time) -> bool {
        time.0 >= self.time.0 + process.blocks.len() as u64 / BLOCKS_PER_MS
            || Periods::at(process, time) != Periods::at(process, self.time)
    }

    pub fn of(process: &Process, time: Time) -> Self {
        let Process { blocks, pages, origins, sampling, filter, .. } = process;
        let periods = Periods::at(process, time);
        let mut tallies = vec![Held::default(); origins.all.len()];
        let mut variances: FxHashMap<OriginId, f64> = FxHashMap::default();
        let mut contenders: FxHashMap<u64, FxHashMap<OriginId, u64>> = FxHashMap::default();
        let mut heap_bytes = 0;
        for (address, block) in blocks.iter() {
            let usage = pages.usage(&address.span(block.size));
            let (weight, chunk) = (blocks.weight(block), chunk_size(block.size));
            let weighted =
                |amount: u64| if weight > 1.0 { (amount as f64 * weight).round() as u64 } else { amount };
            let tally = &mut tallies[block.origin.index()];
            tally.count_with(filter.takes(block.size, block.born(), time), |tally| {
                tally.add_born(weighted(block.size), periods.index(block.born()));
                tally.resident += weighted(usage.resident);
                tally.swapped += weighted(usage.swapped);
                tally.count += weighted(1);
            });
            heap_bytes += weighted(usage.resident + (chunk - block.size));
            if weight > 1.0 {
                *variances.entry(block.origin).or_default() +=
                    weight * (weight - 1.0) * (block.size as f64).powi(2);
            }
            if sampling.as_ref().is_some_and(|sampling| !sampling.is_certain(address, block)) {
                tally.widen(Interval { below: weighted(block.size), above: 0 });
            }
            if !blocks.older_freed.is_empty() && blocks.older_freed.contains_key(&size_class(chunk)) {
                *contenders.entry(size_class(chunk)).or_default().entry(block.origin).or_default() +=
                    block.size;
            }
        }
        for (origin, variance) in variances {
            let margin = (Z * variance.sqrt()) as u64;
            tallies[origin.index()].widen(Interval { below: margin, above: margin });
        }
        // A cache that was full when the trace began swaps older blocks for traced ones, and grows by nothing.
        for (class, sites) in contenders {
            let share = blocks.older_freed[&class] as f64 / sites.values().sum::<u64>().max(1) as f64;
            for (origin, bytes) in sites {
                tallies[origin.index()].replacing += (bytes as f64 * share.min(1.0)) as u64;
            }
        }
        let held = origins.all.iter().zip(tallies).filter(|(_, tally)| tally.count > 0);
        Self { time, tallies: held.map(|(origin, tally)| (origin.by, tally)).collect(), heap_bytes }
    }
}
