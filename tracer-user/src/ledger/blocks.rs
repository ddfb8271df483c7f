//! The live heap blocks that were allocated during the trace.

use rangemap::RangeSet;
use rustc_hash::FxHashMap;

use super::Time;
use super::origins::OriginId;
use crate::ids::{Address, Span, Tid};

/// One large table would need three times its size while it doubles, and would stall the collector meanwhile.
const SHARDS: usize = 256;
/// Neighbouring blocks share a shard, so that work on them stays in the cache.
const SHARD_SHIFT: u32 = 18;
/// Counting in these, 32 bits last for more than four years.
const BIRTH_UNIT_MS: u64 = 32;

#[derive(Clone, Copy)]
pub struct Block {
    pub size: u64,
    pub origin: OriginId,
    birth: u32,
}

impl Block {
    pub fn new(size: u64, origin: OriginId, born: Time) -> Self {
        Self { size, origin, birth: (born.0 / BIRTH_UNIT_MS) as u32 }
    }

    pub fn born(&self) -> Time {
        Time(u64::from(self.birth) * BIRTH_UNIT_MS)
    }
}

/// The space that glibc gives a request: a size word before it, a multiple of 16, and at least 32.
pub fn chunk_size(request: u64) -> u64 {
    (request.saturating_add(8 + 15) & !15).max(32)
}

/// Groups chunk sizes that differ by less than about 3%, as the same request can get a slightly larger chunk.
pub fn size_class(chunk_size: u64) -> u64 {
    // A large block that gets a mapping of its own takes whole pages.
    let chunk_size = if chunk_size < 128 << 10 { chunk_size } else { Address(chunk_size).page_end().0 };
    let dropped_bits = chunk_size.max(1).ilog2().saturating_sub(5);
    chunk_size.saturating_add((1 << dropped_bits) / 2) >> dropped_bits << dropped_bits
}

pub struct Blocks {
    shards: Vec<FxHashMap<Address, Block>>,
    /// What each thread has passed to a `realloc` that has not returned.
    resizing: FxHashMap<Tid, Resizing>,
    /// Bytes of blocks from before the trace that have been freed, by size class.
    pub older_freed: FxHashMap<u64, u64>,
    /// Every block allocated since the trace began has been seen, so an unknown one is older.
    pub is_complete: bool,
    /// A block smaller than this is kept by chance, in proportion to its size. Zero until the table is too large.
    sampled_below: u64,
    /// Every page that has held a traced block since it was mapped.
    pub pages: RangeSet<Address>,
    /// A part of `pages` that the next block is likely to be in.
    recent_pages: Span,
}

struct Resizing {
    address: Address,
    chunk_size: u64,
    block: Option<Block>,
}

fn shard(address: Address) -> usize {
    // Thread arenas are 64 MiB apart, so the higher bits must count too.
    let area = address.0 >> SHARD_SHIFT;
    (area ^ area >> 8) as usize % SHARDS
}

/// The address decides, so a block that is kept at one bound was kept at every lower one.
fn is_kept(address: Address, block: &Block, sampled_below: u64) -> bool {
    let mixed = (address.0 ^ address.0 >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let chance = (mixed ^ mixed >> 32).wrapping_mul(0x94d0_49bb_1331_11eb);
    (u128::from(chance) * u128::from(sampled_below)) >> 64 < u128::from(chunk_size(block.size))
}

impl Blocks {
    pub fn new() -> Self {
        Self {
            shards: vec![FxHashMap::default(); SHARDS],
            resizing: FxHashMap::default(),
            older_freed: FxHashMap::default(),
            is_complete: true,
            sampled_below: 0,
            pages: RangeSet::new(),
            recent_pages: Span::default(),
        }
    }

    /// An address that is handed out again proves that its last block was freed.
    pub fn insert(&mut self, address: Address, block: Block) {
        if is_kept(address, &block, self.sampled_below) {
            self.shards[shard(address)].insert(address, block);
        } else {
            self.remove(address);
        }
        let pages = address.pages(block.size.max(1));
        if pages.start < self.recent_pages.start || pages.end > self.recent_pages.end {
            self.recent_pages = match self.pages.get(&pages.start) {
                Some(known) if known.end >= pages.end => known.clone(),
                _ if pages.is_empty() => pages,
                _ => {
                    self.pages.insert(pages.clone());
                    pages
                }
            };
        }
    }

    pub fn free(&mut self, address: Address, chunk_size: u64) {
        // `realloc` may itself call `free` on the block that was set aside.
        let is_resizing = || self.resizing.values().any(|old| old.address == address);
        if self.shards[shard(address)].remove(&address).is_none() && !is_resizing() {
            self.free_older(chunk_size);
        }
    }

    fn free_older(&mut self, chunk_size: u64) {
        if chunk_size != 0 && self.is_complete {
            *self.older_freed.entry(size_class(chunk_size)).or_default() += chunk_size;
        }
    }

    pub fn begin_resize(&mut self, tid: Tid, address: Address, chunk_size: u64) {
        // While probes are being moved, a call can be reported twice.
        if self.resizing.get(&tid).is_none_or(|pending| pending.address != address) {
            let block = self.shards[shard(address)].remove(&address);
            self.resizing.insert(tid, Resizing { address, chunk_size, block });
        }
    }

    /// Gives up the thread's old block, or puts it back if the call failed.
    pub fn end_resize(&mut self, tid: Tid, failed: bool) {
        match self.resizing.remove(&tid) {
            Some(Resizing { address, block: Some(block), .. }) if failed => self.insert(address, block),
            Some(Resizing { chunk_size, block: None, .. }) if !failed => self.free_older(chunk_size),
            _ => {}
        }
    }

    pub fn remove(&mut self, address: Address) {
        self.shards[shard(address)].remove(&address);
    }

    /// `keep` is also told whether the block's memory is still mapped.
    pub fn retain(&mut self, keep: impl Fn(Address, &Block, bool) -> bool) {
        for shard in &mut self.shards {
            shard.retain(|address, block| keep(*address, block, self.pages.contains(address)));
        }
    }

    /// From now on, some calls go unseen.
    pub fn lose_track(&mut self) {
        self.is_complete = false;
        self.resizing.clear();
    }

    pub fn len(&self) -> usize {
        self.shards.iter().map(FxHashMap::len).sum()
    }

    /// Drops about half of the small blocks, and has those that stay stand for them.
    pub fn thin(&mut self) {
        self.is_complete = false;
        self.sampled_below = (self.sampled_below * 2).max(chunk_size(0) * 2);
        for shard in &mut self.shards {
            shard.retain(|address, block| is_kept(*address, block, self.sampled_below));
        }
    }

    pub fn is_thinned(&self) -> bool {
        self.sampled_below > 0
    }

    /// How many blocks like it a kept block stands for.
    pub fn weight(&self, block: &Block) -> f64 {
        (self.sampled_below as f64 / chunk_size(block.size) as f64).max(1.0)
    }

    pub fn forget_pages(&mut self, span: Span) {
        self.pages.remove(span);
        self.recent_pages = Span::default();
    }

    pub fn get(&self, address: Address) -> Option<&Block> {
        self.shards[shard(address)].get(&address)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Address, &Block)> {
        let resizing = self.resizing.values().filter_map(|old| Some((old.address, old.block.as_ref()?)));
        self.shards.iter().flatten().map(|(address, block)| (*address, block)).chain(resizing)
    }
}
