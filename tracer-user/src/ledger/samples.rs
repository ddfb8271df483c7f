//! The sampled faults in one chunk of pages, which share by their weights the pages whose faults went unrecorded.

use std::collections::BTreeMap;
use std::ops::Range;

pub struct Sample {
    /// How many unrecorded faults it stands for.
    pub stands_for: usize,
    /// The pages of the chunk that are in the same mapping.
    pub neighbours: Range<usize>,
    /// Whether the last scan has seen its page. If not, the next one will.
    pub is_scanned: bool,
}

/// By the index of each fault's page.
#[derive(Default)]
pub struct Samples(BTreeMap<usize, Sample>);

impl Samples {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn insert(&mut self, index: usize, sample: Sample) {
        self.0.insert(index, sample);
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

    /// Where the faults in `indexes` have their neighbours. If a mapping has grown, its whole comes last.
    pub fn neighbourhoods(&self, indexes: Range<usize>) -> Vec<Range<usize>> {
        let mut all: Vec<_> = self.0.range(indexes).map(|(_, sample)| sample.neighbours.clone()).collect();
        all.sort_unstable_by_key(|range| (range.len(), range.start));
        all.dedup();
        all
    }

    /// Deals `count` pages, in the order of their addresses, among the scanned faults in `indexes` that are `wanted`.
    /// Gives the fault's index for each page.
    pub fn deal(
        &self,
        count: usize,
        indexes: Range<usize>,
        wanted: impl Fn(usize) -> bool + Copy,
    ) -> Vec<usize> {
        let takers =
            self.0.range(indexes).filter(move |(index, sample)| sample.is_scanned && wanted(**index));
        let total: usize = takers.clone().map(|(_, sample)| sample.stands_for).sum();
        let (mut dealt, mut so_far) = (Vec::new(), 0);
        for (&index, sample) in takers {
            so_far += sample.stands_for;
            dealt.resize((count * so_far + total / 2) / total, index);
        }
        dealt
    }
}
