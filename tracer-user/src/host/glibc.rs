//! Reads the free lists of glibc's malloc from outside, with no symbols.
//!
//! The heap changes under the reader, so every link is checked against its back link and every walk is bounded.
//! Only pages that malloc has itself written are read. Chunks in a thread's cache look used; there are at most a
//! few hundred kilobytes of them for each thread.

mod heaps;

use std::time::Instant;

use rangemap::RangeSet;

pub use heaps::{Pieces, Scattered, is_plain, mapped_blocks, starts_piece};

use super::memory::{Memory, PageBytes};
use crate::ids::{Address, PAGE_SIZE, Span};
use crate::ledger::{Arena, FreeChunk, page};
use heaps::SMALLEST_HEAP;

/// Each bin is a pair of links, which an empty bin points at the chunk header that would come before them.
const BINS: u64 = 127;
const HEADER: u64 = 16;
/// From the bins: the top chunk lies before them, and the next arena after them and their bitmap.
const TOP_BEFORE_BINS: u64 = 16;
const NEXT_AFTER_BINS: u64 = BINS * 16 + 16;
const FAST_BINS: u64 = 10;
const FAST_BINS_BEFORE_BINS: u64 = TOP_BEFORE_BINS + FAST_BINS * 8;
/// Where the bins lie in an arena: from 2.27 on, before that, and in releases without fast bins.
const BINS_OFFSETS: [u64; 3] = [112, 104, 24];
/// In an arena's first word, after its lock.
const IS_SCATTERED: u64 = 2 << 32;
/// From the link to the next arena: the count of its bytes is the second of these, or before 2.23 both.
const BYTES_AFTER_NEXT: [u64; 2] = [16, 24];
const PREVIOUS_IN_USE: u64 = 1;
const IS_MAPPED: u64 = 2;
const SIZE_FLAGS: u64 = 7;

const MAX_ARENAS: usize = 4096;
const MAX_CHUNKS: usize = 1 << 20;
const MAX_SEARCHED_PAGES: usize = 2048;
const ATTEMPTS: usize = 3;

/// Gives the word at an address, unless it cannot be read without disturbing the target.
pub trait Words {
    fn word(&mut self, address: u64) -> Option<u64>;

    /// For an address that malloc need not have written.
    fn resident_word(&mut self, address: u64) -> Option<u64> {
        self.word(address)
    }

    fn resident_pages(&mut self, span: &Span) -> Vec<Address> {
        (span.start.0..span.end.0).step_by(PAGE_SIZE as usize).map(Address).collect()
    }

    /// Forgets what it has read.
    fn refresh(&mut self) {}
}

pub struct PageReader<'a> {
    memory: &'a Memory,
    /// Whether to ask if a page is resident first. Pages that malloc has written are, unless there is swap.
    is_careful: bool,
    start: Option<Address>,
    bytes: Box<PageBytes>,
}

impl<'a> PageReader<'a> {
    pub fn new(memory: &'a Memory, is_careful: bool) -> Self {
        Self { memory, is_careful, start: None, bytes: Box::new([0; _]) }
    }
}

impl Words for PageReader<'_> {
    fn word(&mut self, address: u64) -> Option<u64> {
        let start = Address(address).page_start();
        if self.start != Some(start) {
            let may_read = !self.is_careful || self.memory.is_resident(start);
            self.start = (may_read && self.memory.read_resident(start, &mut *self.bytes)).then_some(start);
        }
        let offset = (address - self.start?.0) as usize;
        self.bytes.get(offset..offset + 8).map(bytemuck::pod_read_unaligned)
    }

    fn resident_word(&mut self, address: u64) -> Option<u64> {
        self.memory.is_resident(Address(address)).then(|| self.word(address))?
    }

    fn resident_pages(&mut self, span: &Span) -> Vec<Address> {
        let pages = (0..).zip(self.memory.scan(span).pages).filter(|(_, flags)| flags & page::RESIDENT != 0);
        pages.map(|(index, _)| span.start + index * PAGE_SIZE).collect()
    }

    fn refresh(&mut self) {
        self.start = None;
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MainArena {
    address: u64,
    bins_offset: u64,
}

/// What a walk found. It is not whole if it ran into its limits.
pub struct Walk {
    pub arenas: Vec<Arena>,
    pub is_whole: bool,
}

impl MainArena {
    /// Searches the allocator's data. The last bin is never used, so it points at itself once malloc has run.
    pub fn find(words: &mut impl Words, data: &Span) -> Option<Self> {
        let pages = (data.start.0..data.end.0).step_by(PAGE_SIZE as usize).take(MAX_SEARCHED_PAGES);
        for page in pages {
            if words.word(page).is_none() {
                continue;
            }
            for last_bin in (page..page + PAGE_SIZE).step_by(8) {
                let empty = Some(last_bin - HEADER);
                if words.word(last_bin) != empty || words.word(last_bin + 8) != empty {
                    continue;
                }
                let bins = last_bin.saturating_sub((BINS - 1) * 16);
                let candidates = BINS_OFFSETS
                    .map(|offset| Self { address: bins.saturating_sub(offset), bins_offset: offset });
                if let Some(found) = candidates.into_iter().find(|arena| arena.ring(words).is_some()) {
                    return Some(found);
                }
            }
        }
        None
    }

    /// Every arena, this one first, provided that their links lead back to it.
    fn ring(self, words: &mut impl Words) -> Option<Vec<u64>> {
        let mut arenas = vec![self.address];
        while arenas.len() <= MAX_ARENAS {
            let next = words.word(arenas.last()?.checked_add(self.bins_offset + NEXT_AFTER_BINS)?)?;
            if next == self.address {
                return Some(arenas);
            }
            // An arena lies at the start of its first heap, which names it.
            (words.word(next & !(SMALLEST_HEAP - 1))? == next).then_some(())?;
            arenas.push(next);
        }
        None
    }

    /// `None` while all its memory is under the program break.
    pub fn scattered(self, words: &mut impl Words) -> Option<Scattered> {
        words.word(self.address).filter(|word| word & IS_SCATTERED != 0)?;
        let bins = self.address + self.bins_offset;
        let counts =
            BYTES_AFTER_NEXT.into_iter().filter_map(|offset| words.word(bins + NEXT_AFTER_BINS + offset));
        Some(Scattered { bytes: counts.max()?, top_link: bins - TOP_BEFORE_BINS })
    }

    /// `reserved` is what is mapped without access. The main arena comes first, and without its pieces.
    pub fn walk(
        self,
        words: &mut impl Words,
        reserved: &RangeSet<Address>,
        deadline: Instant,
    ) -> Option<Walk> {
        let ring = self.ring(words)?;
        let mut walker = Walker { words, reserved, deadline, chunks_left: MAX_CHUNKS };
        let arenas = ring.into_iter().map(|address| walker.arena(address, self)).collect::<Option<_>>()?;
        Some(Walk { arenas, is_whole: walker.chunks_left > 0 })
    }
}

struct Walker<'a, W> {
    words: &'a mut W,
    reserved: &'a RangeSet<Address>,
    deadline: Instant,
    chunks_left: usize,
}

impl<W: Words> Walker<'_, W> {
    fn arena(&mut self, address: u64, main: MainArena) -> Option<Arena> {
        let bins = address + main.bins_offset;
        let top = self.words.word(bins - TOP_BEFORE_BINS)?;
        let mut free = Vec::from_iter((0..ATTEMPTS).find_map(|_| self.top(bins - TOP_BEFORE_BINS)));
        // The unsorted bin and then the largest, in case the walk is cut short.
        for bin in [0].into_iter().chain((1..BINS).rev()) {
            free.extend(self.bin(bins + bin * 16 - HEADER));
        }
        if main.bins_offset > FAST_BINS_BEFORE_BINS {
            for bin in 0..FAST_BINS {
                self.fast_bin(bins - FAST_BINS_BEFORE_BINS + bin * 8, (bin + 2) * HEADER, &mut free);
            }
        }
        // A chunk that moved between bins during the walk was seen twice.
        free.sort_by_key(|chunk| chunk.span.start);
        free.dedup_by(|later, earlier| later.span.start < earlier.span.end);
        let heaps = if address == main.address {
            Vec::new()
        } else {
            heaps::of_thread_arena(self.words, address, top, self.reserved)
        };
        Some(Arena { heaps, free })
    }

    /// It has no links to check. By the time that its size is read it may have moved, and left the program's own data
    /// there, which would pass for a chunk as large as the heap. The real one ends with a page.
    fn top(&mut self, link_at: u64) -> Option<FreeChunk> {
        let address = self.words.word(link_at)?;
        let chunk = self.chunk(address).filter(|chunk| chunk.span.end.0.is_multiple_of(PAGE_SIZE));
        self.words.refresh();
        let has_stayed = self.words.word(link_at)? == address;
        chunk.filter(|_| has_stayed).map(|chunk| FreeChunk { below: None, ..chunk })
    }

    /// The chunk at `address`, if it looks like one.
    fn chunk(&mut self, address: u64) -> Option<FreeChunk> {
        if self.chunks_left.is_multiple_of(1024) && Instant::now() > self.deadline {
            self.chunks_left = 0;
        }
        self.chunks_left = self.chunks_left.checked_sub(1)?;
        let size = self.words.word(address.checked_add(8)?)? & !SIZE_FLAGS;
        let span = Address(address).span(size);
        let is_sane = (address | size).is_multiple_of(16)
            && size >= 2 * HEADER
            && span.end.0 < tracer_ebpf::arch::USER_END;
        is_sane.then(|| FreeChunk { below: Some(span.end + HEADER), span })
    }

    /// A list that changes during the walk is tried again, and the longest sound part is kept.
    fn bin(&mut self, head: u64) -> Vec<FreeChunk> {
        let mut best = Vec::new();
        for _ in 0..ATTEMPTS {
            let mut found = Vec::new();
            if self.follow(head, &mut found).is_some() {
                return found;
            }
            best = std::cmp::max_by_key(best, found, Vec::len);
            self.words.refresh();
        }
        best
    }

    fn follow(&mut self, head: u64, found: &mut Vec<FreeChunk>) -> Option<()> {
        let mut previous = head;
        loop {
            let address = self.words.word(previous + HEADER)?;
            if address == head {
                return Some(());
            }
            let chunk = self.chunk(address)?;
            (self.words.word(address + HEADER + 8)? == previous).then_some(())?;
            found.push(chunk);
            previous = address;
        }
    }

    /// A singly linked list of chunks of one size. From 2.32 on, each link is mixed with its own address.
    fn fast_bin(&mut self, head: u64, size: u64, found: &mut Vec<FreeChunk>) -> Option<()> {
        let first = self.words.word(head).filter(|address| *address != 0)?;
        let of_same_size = |next: &FreeChunk| next.span.end - next.span.start == size;
        let mut chunk = self.chunk(first).filter(of_same_size)?;
        loop {
            let link_at = chunk.span.start.0 + HEADER;
            found.push(chunk);
            let link = self.words.word(link_at)?;
            let readings = [link ^ link_at >> 12, link];
            (!readings.contains(&0)).then_some(())?;
            chunk = readings.into_iter().find_map(|next| self.chunk(next).filter(of_same_size))?;
        }
    }
}

#[cfg(any(test, feature = "fuzzing"))]
pub fn fuzz(memory: &mut super::Peek) {
    struct Forged<'a, 'b>(&'a mut super::Peek<'b>);
    impl Words for Forged<'_, '_> {
        fn word(&mut self, address: u64) -> Option<u64> {
            self.0.word(address, 0)
        }
    }
    let (mut words, data) = (Forged(memory), Address(PAGE_SIZE).span(PAGE_SIZE));
    mapped_blocks(&mut words, &(data.start..Address(SMALLEST_HEAP)));
    let main =
        MainArena::find(&mut words, &data).unwrap_or(MainArena { address: PAGE_SIZE, bins_offset: 112 });
    for address in main.ring(&mut words).unwrap_or(vec![2 * PAGE_SIZE]).into_iter().take(4) {
        let reserved = &RangeSet::new();
        Walker { words: &mut words, reserved, deadline: Instant::now(), chunks_left: 1000 }
            .arena(address, main);
    }
    let arena = main.scattered(&mut words).unwrap_or(Scattered { bytes: u64::MAX, top_link: PAGE_SIZE });
    let mappings = super::maps::parse(b"1000-11000 rw-p 0 0:0 0");
    Pieces::default().search(
        &mut words,
        arena,
        &[&mappings[0]],
        Instant::now() + std::time::Duration::from_secs(1),
    );
}

#[cfg(test)]
mod tests;
