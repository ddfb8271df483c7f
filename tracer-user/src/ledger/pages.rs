//! Which pages are resident, and who first touched them.
//!
//! Faults give the news at once but not all of it: one fault can bring 512 pages, and some pages come and go with
//! none. Scans give the truth, late. A page that a scan finds new goes to the last site that touched its
//! neighbourhood. Where faults are sampled, the recorded ones there share such pages by their weights.

use std::collections::BTreeMap;
use std::ops::Range;

use rangemap::RangeSet;

use super::Scan;
use super::origins::OriginId;
use super::page::{COPY_ON_WRITE, FILE, RESIDENT, SWAPPED};
use super::samples::{Sample, Samples};
use crate::ids::{Address, PAGE_SIZE, Span, intersection, length};

/// The last scan found the page new, and no fault of its own is on record.
pub const GUESSED: u8 = 1 << 4;
/// The last scan found the page no longer shared. Either a relative wrote to it, or a fault's record is still to come.
pub const UNSHARED: u8 = 1 << 5;
/// The page came into use during the trace.
pub const NEW: u8 = 1 << 6;
/// The page was shared with a relative, and a write has copied it.
pub const COPIED: u8 = 1 << 7;

/// A chunk is as large as a huge page, and aligned like one.
const CHUNK_PAGES: usize = 512;
const CHUNK_BYTES: u64 = CHUNK_PAGES as u64 * PAGE_SIZE;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Page {
    pub flags: u8,
    pub origin: Option<OriginId>,
}

impl Page {
    pub fn has(self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    pub fn is_private_resident(self) -> bool {
        self.flags & (RESIDENT | FILE) == RESIDENT
    }

    /// Which of the kernel's totals has it: 0 for private memory with its swap, 1 for files and shared memory.
    pub fn counter(self) -> usize {
        usize::from(self.has(FILE))
    }
}

struct Chunk {
    flags: [u8; CHUNK_PAGES],
    origins: Option<Box<[Option<OriginId>; CHUNK_PAGES]>>,
    /// Who gets the pages in this range that turn up without a fault of their own.
    heir: Option<(OriginId, Range<usize>)>,
    /// The last scan found new pages that had no heir. The record of what brought them may be just behind it.
    has_orphans: bool,
    samples: Samples,
    is_stale: bool,
}

impl Chunk {
    fn with_flags(flags: [u8; CHUNK_PAGES]) -> Box<Self> {
        Box::new(Self {
            flags,
            origins: None,
            heir: None,
            has_orphans: false,
            samples: Samples::default(),
            is_stale: false,
        })
    }

    fn get(&self, index: usize) -> Page {
        Page { flags: self.flags[index], origin: self.origins.as_ref().and_then(|origins| origins[index]) }
    }

    fn set(&mut self, index: usize, page: Page) {
        self.flags[index] = page.flags;
        if page.origin.is_some() || self.origins.is_some() {
            self.origins.get_or_insert_with(|| Box::new([None; CHUNK_PAGES]))[index] = page.origin;
        }
    }

    /// Deals `count` pages among the sampled faults in `indexes` whose own pages have `flag`.
    fn deal(&self, indexes: &Range<usize>, flag: u8, count: usize) -> Vec<Option<OriginId>> {
        let dealt = self.samples.deal(count, indexes.clone(), |index| self.get(index).has(flag));
        dealt.into_iter().map(|index| self.get(index).origin).collect()
    }

    /// Whom to name for each page that a scan has `found` copied, where faults were sampled.
    fn copiers(&self, indexes: &Range<usize>, found: &[u8]) -> Vec<Option<OriginId>> {
        if self.samples.is_empty() {
            return Vec::new();
        }
        let is_copied = |&(index, &flags): &(usize, &u8)| {
            self.get(index).has(COPY_ON_WRITE | UNSHARED) && flags == RESIDENT
        };
        self.deal(indexes, COPIED, indexes.clone().zip(found).filter(is_copied).count())
    }

    /// Shares the pages in `indexes` that have no fault on record among the sampled faults there, if there are any.
    fn share_guesses(&mut self, indexes: Range<usize>) {
        let guessed: Vec<usize> = indexes.clone().filter(|&index| self.get(index).has(GUESSED)).collect();
        for (origin, index) in self.deal(&indexes, NEW, guessed.len()).into_iter().zip(guessed) {
            self.set(index, Page { origin, ..self.get(index) });
        }
    }
}

fn chunk_start(address: Address) -> Address {
    Address(address.0 & !(CHUNK_BYTES - 1))
}

fn index(address: Address) -> usize {
    (address.0 / PAGE_SIZE) as usize % CHUNK_PAGES
}

/// The pages of the chunk at `start` that `span` reaches into.
fn indexes(start: Address, span: &Span) -> Range<usize> {
    let inside = intersection(span, &start.span(CHUNK_BYTES));
    ((inside.start - start) / PAGE_SIZE) as usize..(inside.end - start).div_ceil(PAGE_SIZE) as usize
}

/// Bytes in RAM and in swap.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub resident: u64,
    pub swapped: u64,
}

#[derive(Default)]
pub struct Pages {
    chunks: BTreeMap<Address, Box<Chunk>>,
    /// Where an unmarked page is known to be absent. Elsewhere it may be from before the trace.
    known: RangeSet<Address>,
}

impl Pages {
    fn chunk(&mut self, address: Address) -> &mut Chunk {
        self.chunks.entry(chunk_start(address)).or_insert_with(|| Chunk::with_flags([0; CHUNK_PAGES]))
    }

    pub fn get(&self, address: Address) -> Page {
        self.chunks.get(&chunk_start(address)).map_or(Page::default(), |chunk| chunk.get(index(address)))
    }

    pub fn set(&mut self, address: Address, page: Page) {
        let chunk = self.chunk(address);
        chunk.set(index(address), page);
        chunk.is_stale = true;
    }

    /// Takes note that the fault at `address` stands for `weight` faults, itself among them. Its record `is_late`
    /// if a scan has found the page already.
    pub fn mark_sampled(&mut self, address: Address, neighbourhood: &Span, weight: u64, is_late: bool) {
        if weight > 1 {
            let (chunk, neighbours) = (self.chunk(address), indexes(chunk_start(address), neighbourhood));
            let sample = Sample {
                stands_for: weight as usize - 1,
                neighbours: neighbours.clone(),
                is_scanned: is_late,
            };
            chunk.samples.insert(index(address), sample);
            if is_late {
                chunk.share_guesses(neighbours);
            }
        }
    }

    /// Gives `origin` the pages of `span`, which it has asked the kernel to bring in without faults.
    pub fn populate(&mut self, span: &Span, origin: OriginId) {
        self.bequeath(span, Some(origin));
        for (&start, chunk) in self.chunks.range_mut(chunk_start(span.start)..span.end) {
            chunk.samples.forget(&indexes(start, span));
        }
    }

    /// Gives `origin` the unused pages just under `address`, as far down as `floor`, for when they are touched.
    pub fn reserve_below(&mut self, address: Address, floor: Address, origin: OriginId) {
        // glibc maps any larger block on its own.
        const LARGEST_IN_HEAP: u64 = 32 << 20;
        let floor = floor.max(Address(address.0.saturating_sub(LARGEST_IN_HEAP)));
        let mut below =
            (floor.page_start().0..address.page_start().0).rev().step_by(PAGE_SIZE as usize).map(Address);
        while let Some(page) = below.next().filter(|page| self.get(*page) == Page::default()) {
            self.set(page, Page { flags: 0, origin: Some(origin) });
        }
    }

    /// Forgets who touched the whole pages of `span`.
    pub fn disown(&mut self, span: &Span) {
        let whole = span.start.page_end()..span.end.page_start();
        if !whole.is_empty() {
            for (start, chunk) in self.chunks.range_mut(chunk_start(whole.start)..whole.end) {
                chunk.origins.iter_mut().for_each(|origins| origins[indexes(*start, &whole)].fill(None));
            }
        }
    }

    /// Gives `origin` the pages of `span` that turn up later without a fault.
    pub fn bequeath(&mut self, span: &Span, origin: Option<OriginId>) {
        for start in (chunk_start(span.start).0..span.end.0).step_by(CHUNK_BYTES as usize).map(Address) {
            let chunk = self.chunk(start);
            chunk.heir = origin.map(|origin| (origin, indexes(start, span)));
            chunk.is_stale = true;
            for index in indexes(start, span).take(if chunk.has_orphans { CHUNK_PAGES } else { 0 }) {
                let page = chunk.get(index);
                if page.has(NEW) && page.origin.is_none() {
                    chunk.set(index, Page { origin, ..page });
                }
            }
        }
    }

    /// The part of `region` that shares a huge page with `address`.
    pub fn neighbourhood(address: Address, region: &Span) -> Span {
        intersection(region, &chunk_start(address).span(CHUNK_BYTES))
    }

    pub fn is_empty_around(&self, address: Address) -> bool {
        !self.chunks.contains_key(&chunk_start(address))
    }

    pub fn mark_known(&mut self, span: Span) {
        self.known.insert(span);
    }

    pub fn is_known(&self, address: Address) -> bool {
        self.known.contains(&address)
    }

    /// How many pages are in use, by `Page::counter`.
    pub fn counts(&self) -> [u64; 2] {
        let count = |mask: u8| {
            let in_chunk =
                |chunk: &Chunk| chunk.flags.iter().map(|flags| u16::from(flags & mask != 0)).sum::<u16>();
            self.chunks.values().map(|chunk| u64::from(in_chunk(chunk))).sum::<u64>()
        };
        let of_files = count(FILE);
        [count(RESIDENT | SWAPPED) - of_files, of_files]
    }

    /// Has the next census scan the pages in use within `span`.
    pub fn mark_stale(&mut self, span: &Span) {
        self.chunks.range_mut(chunk_start(span.start)..span.end).for_each(|(_, chunk)| chunk.is_stale = true);
    }

    /// The pages in use within `span`.
    pub fn within(&self, span: Span) -> impl Iterator<Item = (Address, Page)> {
        self.chunks.range(chunk_start(span.start)..span.end).flat_map(move |(&start, chunk)| {
            let used = indexes(start, &span).filter(|&index| chunk.flags[index] != 0);
            used.map(move |index| (start + index as u64 * PAGE_SIZE, chunk.get(index)))
        })
    }

    /// Marks a span as absent, and gives the pages that were in use.
    pub fn take(&mut self, span: &Span) -> Vec<(Address, Page)> {
        let taken = self.within(span.clone()).collect();
        let emptied = self.chunks.extract_if(chunk_start(span.start)..span.end, |&start, chunk| {
            let cleared = indexes(start, span);
            chunk.heir.take_if(|(_, range)| cleared.start <= range.start && range.end <= cleared.end);
            chunk.samples.forget(&cleared);
            cleared.for_each(|index| chunk.set(index, Page::default()));
            chunk.heir.is_none() && chunk.flags == [0; CHUNK_PAGES]
        });
        emptied.for_each(drop);
        self.mark_known(span.clone());
        taken
    }

    /// How much of a span is in use, to the byte.
    pub fn usage(&self, span: &Span) -> Usage {
        let mut usage = Usage::default();
        let mut add = |flags: u8, bytes| {
            usage.resident += if flags & RESIDENT != 0 { bytes } else { 0 };
            usage.swapped += if flags & SWAPPED != 0 { bytes } else { 0 };
        };
        if span.end <= span.start.page_start() + PAGE_SIZE {
            add(self.get(span.start).flags, length(span));
        } else {
            for (start, page) in self.within(span.clone()) {
                add(page.flags, length(&intersection(span, &start.span(PAGE_SIZE))));
            }
        }
        usage
    }

    /// Takes a scan as the truth, and tells `unforeseen` of each page that it finds where no scan has been. Such a page
    /// is from before the trace, unless some site has touched its neighbourhood.
    pub fn absorb(&mut self, scan: &Scan, mut unforeseen: impl FnMut(Address, Page)) {
        let span = scan.start.span(scan.pages.len() as u64 * PAGE_SIZE);
        let unknown: Vec<Span> = self.known.gaps(&span).collect();
        for start in (chunk_start(span.start).0..span.end.0).step_by(CHUNK_BYTES as usize).map(Address) {
            let indexes = indexes(start, &span);
            let first = ((start.max(span.start) - span.start) / PAGE_SIZE) as usize;
            let found = &scan.pages[first..first + indexes.len()];
            if !self.chunks.contains_key(&start) && found.iter().all(|flags| *flags == 0) {
                continue;
            }
            let chunk = self.chunk(start);
            (chunk.is_stale, chunk.has_orphans) = (false, false);
            chunk.samples.begin_scan(&indexes);
            let mut copiers = chunk.copiers(&indexes, found).into_iter();
            for (index, &flags) in indexes.clone().zip(found) {
                let (address, before) = (start + index as u64 * PAGE_SIZE, chunk.get(index));
                let is_unforeseen =
                    before.flags == 0 && flags != 0 && unknown.iter().any(|span| span.contains(&address));
                let heir = chunk.heir.as_ref().filter(|(_, range)| range.contains(&index)).map(|heir| heir.0);
                let page = match (before.flags, flags) {
                    (_, 0) => Page::default(),
                    _ if is_unforeseen && before.origin.or(heir).is_none() => Page { flags, origin: None },
                    (0, _) => {
                        chunk.has_orphans |= heir.is_none();
                        let guessed = if before.origin.is_none() { GUESSED } else { 0 };
                        Page { flags: flags | NEW | guessed, origin: before.origin.or(heir) }
                    }
                    // Where faults are sampled, the pages beside one that was copied have been copied too.
                    (_, RESIDENT) if before.has(COPY_ON_WRITE | UNSHARED) && copiers.len() > 0 => {
                        Page { flags: flags | COPIED, origin: copiers.next().flatten() }
                    }
                    (_, RESIDENT) if before.has(COPY_ON_WRITE) => {
                        Page { flags: flags | UNSHARED | before.flags & (NEW | COPIED), ..before }
                    }
                    _ => Page { flags: flags | before.flags & (NEW | COPIED), ..before },
                };
                chunk.set(index, page);
                if is_unforeseen {
                    unforeseen(address, page);
                }
            }
            chunk.samples.neighbourhoods(indexes).into_iter().for_each(|pages| chunk.share_guesses(pages));
        }
        if !span.is_empty() {
            self.mark_known(span);
        }
    }

    /// A page just outside is included if it has never been scanned, as it tells what kind of memory the faults were in.
    pub fn stale_spans(&self) -> Vec<Span> {
        let widen = |Span { start, end }| {
            let below = Address(start - Address(PAGE_SIZE));
            (if self.is_known(below) { start } else { below })..(if self.is_known(end) {
                end
            } else {
                end + PAGE_SIZE
            })
        };
        let stale = self.chunks.iter().filter(|(_, chunk)| chunk.is_stale);
        stale.map(|(start, _)| widen(start.span(CHUNK_BYTES))).collect::<RangeSet<_>>().into_iter().collect()
    }

    /// What a forked child starts with: its parent's private pages, shared until written.
    pub fn inherited(&self) -> Self {
        let inherit = |flags: u8| match flags & (RESIDENT | SWAPPED | FILE) {
            RESIDENT => RESIDENT | COPY_ON_WRITE,
            SWAPPED => SWAPPED,
            _ => 0,
        };
        let chunks =
            self.chunks.iter().map(|(start, chunk)| (*start, Chunk::with_flags(chunk.flags.map(inherit))));
        Self { chunks: chunks.collect(), known: self.known.clone() }
    }
}
