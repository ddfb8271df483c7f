//! Reconciles the ledger with the kernel's counters. The counters are the truth; what the ledger cannot place
//! is shown as unexplained.

use rustc_hash::FxHashMap;

use super::page::SWAPPED;
use super::pages::{Page, Pages};
use super::regions::{Region, Regions};
use super::{Account, Breakdown, By, Counters, FreeHeap, Memory, SiteSnapshot};
use crate::ids::{PAGE_SIZE, StackId};

/// What a survey finds, in bytes.
#[derive(Default)]
pub struct Totals {
    /// Private resident memory inside and outside the allocator's heaps.
    pub heap: u64,
    pub other: u64,
    /// The part of the heap that traced blocks take, with their headers.
    pub traced: u64,
    /// Blocks from before the trace that have been freed.
    pub older_freed: u64,
    /// Newly touched pages of blocks from before the trace, which have sites of their own.
    pub in_older_blocks: u64,
    /// Heap pages that hold no traced block, by the call that extended the heap over them.
    pub extensions: FxHashMap<By, u64>,
    pub copied: u64,
    /// In-memory files as far as they are not mapped, and the part of that in files from before the trace.
    pub in_files: u64,
    pub in_older_files: u64,
    /// Present if the allocator's records have just been read.
    pub free: Option<FreeReading>,
}

#[derive(Default)]
pub struct FreeReading {
    pub heap: FreeHeap,
    pub pins: FxHashMap<StackId, u64>,
}

/// What is remembered from one snapshot to the next.
#[derive(Default)]
pub struct Books {
    start: Option<Counters>,
    now: Counters,
    /// Private resident memory from before the trace, as far as it has been scanned.
    older_heap: u64,
    older_other: u64,
    free_at_start: Option<u64>,
    in_files_at_start: Option<u64>,
    free: FreeReading,
    /// The heap that is neither free nor in traced blocks, plus the older blocks freed so far. Traced calls
    /// leave it unchanged, so it carries the free figure from one reading of the allocator to the next.
    untraced: Option<i64>,
}

impl Books {
    pub fn of_empty_process() -> Self {
        Self {
            start: Some(Counters::default()),
            free_at_start: Some(0),
            in_files_at_start: Some(0),
            untraced: Some(0),
            ..Self::default()
        }
    }

    /// For a forked child. Its page tables start with its parent's private pages only.
    pub fn inherited(&self, regions: &Regions, pages: &Pages) -> Self {
        let (mut child, mut swap) = (Self::default(), 0);
        for (span, region) in regions.cover_all() {
            for (_, page) in pages.within(span) {
                child.add_older(&region, page);
                swap += if page.has(SWAPPED) { PAGE_SIZE } else { 0 };
            }
        }
        child.set_counters(Counters {
            anonymous: child.older_heap + child.older_other,
            swap,
            ..Counters::default()
        });
        child.in_files_at_start = Some(0);
        if self.free_at_start.is_some() {
            let free = self.free.heap.resident.min(child.older_heap);
            child.free_at_start = Some(free);
            child.free.heap.resident = free;
            child.untraced = Some((child.older_heap - free) as i64);
        }
        child
    }

    pub fn add_older(&mut self, region: &Region, page: Page) {
        if !page.is_private_resident() {
            return;
        }
        if region.is_heap() {
            self.older_heap += PAGE_SIZE;
            self.untraced = self.untraced.map(|bytes| bytes + PAGE_SIZE as i64);
        } else {
            self.older_other += PAGE_SIZE;
        }
    }

    pub fn move_to_heap(&mut self, older_pages: u64) {
        let bytes = (older_pages * PAGE_SIZE).min(self.older_other);
        self.older_other -= bytes;
        self.older_heap += bytes;
    }

    pub fn has_read_allocator(&self) -> bool {
        !self.free.heap.arenas.is_empty()
    }

    pub fn set_counters(&mut self, counters: Counters) {
        self.start.get_or_insert(counters);
        self.now = counters;
    }

    /// Completes the counters that the probes read at an exit, as they cannot count hugetlb pages.
    pub fn with_hugetlb(&self, counters: Counters) -> Counters {
        let hugetlb = self.now.hugetlb;
        Counters { anonymous: counters.anonymous + hugetlb, hugetlb, ..counters }
    }

    pub fn has_begun(&self) -> bool {
        self.start.is_some()
    }

    pub fn rss(&self) -> u64 {
        self.now.rss()
    }

    pub fn close(&mut self, totals: &Totals, heap_is_traced: bool) -> Account {
        let free = self.free_bytes(totals, heap_is_traced);
        let start = self.start.unwrap_or_default();
        let older_free = self.free_at_start.unwrap_or(0) as i64;
        let before = balance(
            Breakdown {
                heap_live_bytes: self.older_heap as i64 - older_free,
                heap_free_bytes: older_free,
                anon_mapping_bytes: self.older_other as i64,
                ..Breakdown::default()
            },
            &Counters::default(),
            &start,
        );
        let heap_growth = self.heap_growth(totals);
        let heap_free_bytes = free.map_or(0, |free| free as i64 - older_free);
        let heap_live_bytes = match free {
            Some(_) => heap_growth - heap_free_bytes,
            // Only the traced blocks are known to be live.
            None => heap_growth.min(totals.traced as i64),
        };
        let anon_mapping_bytes = totals.other as i64 - self.older_other as i64;
        let growth =
            Breakdown { heap_live_bytes, heap_free_bytes, anon_mapping_bytes, ..Breakdown::default() };
        let in_files_at_start = *self.in_files_at_start.get_or_insert(totals.in_older_files);
        Account {
            start,
            now: self.now,
            before,
            growth: balance(growth, &start, &self.now),
            copied_on_write: totals.copied,
            left_in_files: totals.in_files as i64 - in_files_at_start as i64,
            free_heap: free.map(|resident| FreeHeap {
                resident,
                is_derived: !self.has_read_allocator(),
                ..self.free.heap.clone()
            }),
        }
    }

    pub fn heap_growth(&self, totals: &Totals) -> i64 {
        totals.heap as i64 - self.older_heap as i64
    }

    fn free_bytes(&mut self, totals: &Totals, heap_is_traced: bool) -> Option<u64> {
        let free_and_untraced = totals.heap as i64 - totals.traced as i64 + totals.older_freed as i64;
        if let Some(reading) = &totals.free {
            self.free.heap = reading.heap.clone();
            self.free_at_start.get_or_insert(reading.heap.resident);
            self.untraced = heap_is_traced.then_some(free_and_untraced - reading.heap.resident as i64);
        } else if let Some(untraced) = self.untraced.filter(|_| heap_is_traced) {
            self.free.heap.resident = (free_and_untraced - untraced).max(0) as u64;
        } else if !self.has_read_allocator() {
            let left_over = (self.heap_growth(totals) - totals.traced as i64).max(0) as u64;
            return heap_is_traced.then_some(left_over);
        }
        Some(self.free.heap.resident.min(totals.heap))
    }

    /// Tells sites how much free memory they pin, by the latest reading.
    pub fn assign_pins(&mut self, sites: &mut [SiteSnapshot], reading: Option<FreeReading>) {
        if let Some(reading) = reading {
            self.free.pins = reading.pins;
        }
        for site in sites.iter_mut().filter(|site| site.id.memory == Memory::Blocks) {
            site.held.pins = self.free.pins.get(&site.id.stack).copied().unwrap_or(0);
        }
    }
}

/// Completes the private categories with the kernel's own, so that all add up to the change of RSS.
fn balance(private: Breakdown, from: &Counters, to: &Counters) -> Breakdown {
    let explained = private.heap_live_bytes + private.heap_free_bytes + private.anon_mapping_bytes;
    Breakdown {
        file_bytes: to.file as i64 - from.file as i64,
        shmem_bytes: to.shared as i64 - from.shared as i64,
        unexplained_bytes: to.anonymous as i64 - from.anonymous as i64 - explained,
        ..private
    }
}
