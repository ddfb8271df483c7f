//! What the ledger adds when heap calls are seen in windows only.
//!
//! The heap's live growth is known from the census. It goes first to the blocks that are known: those with a
//! mapping of their own, which the kernel probes always see, and those from a long window. Then to sites that
//! allocate too rarely for the windows, by how far each extended the heap. The rest is divided by the estimator.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::blocks::{Block, Blocks};
use super::estimator::{Estimator, Share};
use super::{Arena, By, Filter, Held, Interval, Memory, SiteId, SiteSnapshot, Time};
use crate::ids::{Address, Span, StackId, Tid};

/// How far the census's figure for the live heap may be off: it counts whole pages, and cached chunks as used.
const CENSUS_ERROR: f64 = 0.02;
/// A heap that only turns over can still reach a new height by less than this.
const NOTABLE_GROWTH: f64 = 2.0 * 1024.0 * 1024.0;
/// A block's size word and its predecessor's.
const BLOCK_HEADER: u64 = 16;

/// A mapping that the allocator has made for one block.
struct Mapped {
    end: Address,
    block: Address,
    /// The heap probes have reported the block. Until then its address and size are those of the mapping.
    is_reported: bool,
}

#[derive(Default)]
pub struct Sampling {
    pub estimator: Estimator,
    pub is_open: bool,
    /// The end of the last time without heap probes. A block from before it may have been freed unseen.
    pub unseen_until: Option<Time>,
    /// By their start.
    mapped: BTreeMap<Address, Mapped>,
    /// The lowest that the growth has been. Memory from before the trace that is freed does not offset a leak.
    lowest_growth: i64,
    /// The shares as they were when the growth last changed, and that growth. Later windows have seen only blocks that
    /// replace others, which says nothing of who took the memory.
    settled: (f64, Vec<Share>),
}

impl Sampling {
    pub fn open(&mut self, time: Time) {
        self.is_open = true;
        self.estimator.open(time);
        self.unseen_until = self.unseen_until.map(|_| time);
    }

    pub fn close(&mut self, time: Time, blocks: &mut Blocks) {
        self.is_open = false;
        self.unseen_until = Some(Time(u64::MAX));
        blocks.lose_track();
        self.estimator.close(time).into_iter().for_each(|address| blocks.remove(address));
    }

    pub fn map_block(&mut self, span: Span, block: impl FnOnce(u64) -> Block, blocks: &mut Blocks) {
        let address = span.start + BLOCK_HEADER;
        self.mapped.insert(span.start, Mapped { end: span.end, block: address, is_reported: false });
        blocks.insert(address, block(span.end - address));
    }

    pub fn unmap_blocks(&mut self, span: &Span, blocks: &mut Blocks) {
        let unmapped = self.mapped.extract_if(span.clone(), |_, _| true);
        unmapped.for_each(|(_, mapped)| blocks.remove(mapped.block));
    }

    /// The mappings in `heap` have turned out to be an arena's. Only a block that was reported there is real.
    pub fn forget_mappings(&mut self, heap: &Span, blocks: &mut Blocks) {
        let guesses =
            self.mapped.extract_if(heap.clone(), |_, _| true).filter(|(_, mapped)| !mapped.is_reported);
        guesses.for_each(|(_, mapped)| blocks.remove(mapped.block));
    }

    /// Whether a new block has a mapping of its own, which then stands or falls with it.
    pub fn claim_mapping(&mut self, address: Address, blocks: &mut Blocks) -> bool {
        let Some((&start, mapped)) =
            self.mapped.range_mut(..address).next_back().filter(|(_, mapped)| address < mapped.end)
        else {
            return false;
        };
        if std::mem::replace(&mut mapped.is_reported, true) && mapped.block != address {
            // With a second block, it is an arena's.
            self.mapped.remove(&start);
            return false;
        }
        blocks.remove(std::mem::replace(&mut mapped.block, address));
        true
    }

    fn is_mapped(&self, address: Address) -> bool {
        self.mapped.range(..address).next_back().is_some_and(|(_, mapped)| mapped.block == address)
    }

    /// Whether a block is sure to be live.
    pub fn is_certain(&self, address: Address, block: &Block) -> bool {
        self.unseen_until.is_none_or(|time| block.born() > time) || self.is_mapped(address)
    }

    /// Drops the blocks that were freed unseen and are still free, or have gone back to the kernel.
    pub fn drop_freed(&mut self, arenas: &[Arena], blocks: &mut Blocks) {
        let mut free: Vec<&Span> =
            arenas.iter().flat_map(|arena| &arena.free).map(|chunk| &chunk.span).collect();
        free.sort_by_key(|span| span.start);
        let is_free = |address| {
            free[..free.partition_point(|span| span.start <= address)]
                .last()
                .is_some_and(|span| span.contains(&address))
        };
        self.estimator.drop_freed(|address| is_free(address) || !blocks.pages.contains(&address));
        blocks.retain(|address, block, is_in_heap| {
            self.is_certain(address, block) || (is_in_heap && !is_free(address))
        });
    }

    /// Adds to `sites` their estimated parts of `growth`, the live heap that is in no known block. It gives
    /// the part that went to sites which are seen to keep their blocks.
    pub fn divide(
        &mut self,
        growth: i64,
        extensions: &FxHashMap<By, u64>,
        filter: &Filter,
        sites: &mut Vec<SiteSnapshot>,
    ) -> u64 {
        self.lowest_growth = self.lowest_growth.min(growth);
        let pool = (growth - self.lowest_growth) as f64;
        let (earlier, shares) = &mut self.settled;
        if !(*earlier * 0.75..*earlier + (*earlier / 32.0).min(NOTABLE_GROWTH)).contains(&pool)
            || shares.is_empty()
        {
            (*earlier, *shares) = (pool, self.estimator.shares());
        }
        let shares = shares.clone();
        let are_sure = shares.iter().any(|share| share.low > 0.0);
        // With no better evidence, any site that extended the heap is a suspect.
        let is_suspect = |by: &By| {
            !self.estimator.keeps_nothing(by.stack)
                && (!self.estimator.is_regular(by.stack) || shares.is_empty())
        };
        let mut rare: Vec<(By, f64)> = extensions
            .iter()
            .filter(|(by, _)| is_suspect(by))
            .map(|(by, bytes)| (*by, *bytes as f64))
            .collect();
        rare.sort_by_key(|(by, _)| (by.stack, by.tid));
        let extended: f64 = rare.iter().map(|(_, bytes)| bytes).sum();
        let (scale, rest) = ((pool / extended.max(1.0)).min(1.0), (pool - extended).max(0.0));

        let mut parts: BTreeMap<StackId, Held> = BTreeMap::new();
        let mut add = |stack, mut held: Held| {
            if held.retained.checked_div(held.count).is_some_and(|mean| !filter.takes_size(mean)) {
                held.leave_out_all();
            }
            if held.retained > 0 {
                parts.entry(stack).or_default().add(&held);
            }
        };
        for (by, bytes) in rare {
            let bytes = bytes * scale;
            add(
                by.stack,
                estimated(
                    [bytes, 0.0, if are_sure { bytes + rest / 2.0 } else { pool }],
                    self.estimator.mean_size(by.stack),
                    &[(by.tid, 1.0)],
                ),
            );
        }
        let shares = if shares.is_empty() { self.estimator.guesses() } else { shares };
        for share in &shares {
            let bytes = [
                share.value * rest,
                share.low * rest * (1.0 - CENSUS_ERROR),
                share.high * pool * (1.0 + CENSUS_ERROR),
            ];
            add(share.stack, estimated(bytes, Some(share.mean_size), &share.threads));
        }
        for site in sites.iter_mut().filter(|site| site.id.memory == Memory::Blocks) {
            parts.remove(&site.id.stack).inspect(|part| site.held.add(part));
        }
        sites.extend(
            parts
                .into_iter()
                .map(|(stack, held)| SiteSnapshot { id: SiteId { memory: Memory::Blocks, stack }, held }),
        );
        if are_sure { rest as u64 } else { 0 }
    }
}

/// From resident bytes in the heap, with their least and most. `chunk` is the space that one block takes there.
fn estimated([bytes, low, high]: [f64; 3], chunk: Option<f64>, threads: &[(Tid, f64)]) -> Held {
    // A request is between 8 and 23 bytes smaller than its chunk.
    let requested =
        |bytes: f64, overhead: f64| (bytes * chunk.map_or(1.0, |chunk| 1.0 - overhead / chunk)) as u64;
    let threads: Vec<(Tid, u64)> =
        threads.iter().map(|(tid, part)| (*tid, requested(bytes * part, BLOCK_HEADER as f64))).collect();
    let retained = threads.iter().map(|(_, bytes)| bytes).sum();
    Held {
        retained,
        resident: retained,
        count: chunk.map_or(0, |chunk| (bytes / chunk).ceil() as u64),
        interval: Some(Interval {
            below: retained - requested(low, 23.0).min(retained),
            above: requested(high, 8.0).saturating_sub(retained),
        }),
        threads,
        ..Held::default()
    }
}
