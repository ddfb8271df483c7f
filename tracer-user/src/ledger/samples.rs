//! The sampled faults in one neighbourhood, which share by their weights the pages whose faults went unrecorded.

use std::collections::BTreeMap;
use std::ops::Range;

use super::origins::OriginId;

#[derive(Clone, Copy)]
struct Sample {
    /// How many unrecorded faults it stands for.
    stands_for: u16,
    /// Whether the last scan has seen its page. If not, the next one will.
    is_scanned: bool,
}

/// By the index of each fault's page.
#[derive(Default)]
pub struct Samples(BTreeMap<usize, Sample>);

impl Samples {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn insert(&mut self, index: usize, stands_for: u16, is_scanned: bool) {
        self.0.insert(index, Sample { stands_for, is_scanned });
    }

    pub fn forget(&mut self, indexes: &Range<usize>) {
        self.0.retain(|index, _| !indexes.contains(index));
    }

    /// Keeps, of those in `indexes`, the faults since the scan before this one.
    pub fn begin_scan(&mut self, indexes: &Range<usize>) {
        self.0.retain(|index, sample| {
            !indexes.contains(index) || !std::mem::replace(&mut sample.is_scanned, true)
        });
    }

    /// Deals `count` pages, in the order of their addresses, among the scanned faults that `origin_at` knows.
    pub fn deal(&self, count: usize, origin_at: impl Fn(usize) -> Option<OriginId>) -> Vec<OriginId> {
        let scanned = self.0.iter().filter(|(_, sample)| sample.is_scanned);
        let shares: Vec<(OriginId, usize)> = scanned
            .filter_map(|(&index, sample)| Some((origin_at(index)?, usize::from(sample.stands_for))))
            .collect();
        let total: usize = shares.iter().map(|(_, share)| share).sum();
        let (mut dealt, mut so_far) = (Vec::new(), 0);
        for (origin, share) in shares {
            so_far += share;
            dealt.resize((count * so_far + total / 2) / total, origin);
        }
        dealt
    }
}
