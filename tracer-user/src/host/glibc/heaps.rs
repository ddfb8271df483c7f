//! Finds the memory that glibc's arenas are made of.
//!
//! A thread's arena has heaps, which are aligned and linked. The main arena has the area under the program break.
//! If it may not move that, as under `glibc.malloc.hugetlb=2`, it maps pieces instead. Nothing lists those, and the
//! kernel merges them with their neighbours, so they are searched for.

use std::time::Instant;

use rangemap::RangeSet;

use super::{HEADER, IS_MAPPED, PREVIOUS_IN_USE, SIZE_FLAGS, Words};
use crate::host::Mapping;
use crate::ids::{Address, PAGE_SIZE, Span, length};

/// The size and alignment of a heap: the usual one, and four huge pages of each size, as some releases have it.
pub const HEAP_SIZES: [u64; 3] = [64 << 20, SMALLEST_HEAP, 4 << 30];
pub const SMALLEST_HEAP: u64 = 8 << 20;
/// A heap starts with its arena's address, and then these.
const PREVIOUS_HEAP: u64 = 8;
const USED_BYTES: u64 = 16;
const ACCESSIBLE_BYTES: u64 = 24;
const MAX_HEAPS: usize = 1 << 16;
/// From 2.43 on, the first word of a block's own mapping has this if the pages are huge.
const ON_HUGE_PAGES: u64 = 1;
/// How much of a mapping is asked for its resident pages at once.
const BATCH_BYTES: u64 = 8 << 20;

/// `reserved` is what is mapped without access.
pub fn of_thread_arena(
    words: &mut impl Words,
    arena: u64,
    top: u64,
    reserved: &RangeSet<Address>,
) -> Vec<Span> {
    let has_top = |heap: &u64| {
        words.resident_word(*heap) == Some(arena)
            && words.word(heap + USED_BYTES).is_some_and(|used| top - heap < used)
    };
    let mut heap = HEAP_SIZES.into_iter().map(|size| top & !(size - 1)).find(has_top).unwrap_or(0);
    let mut heaps = Vec::new();
    while heap != 0
        && heap.is_multiple_of(SMALLEST_HEAP)
        && heaps.len() < MAX_HEAPS
        && words.word(heap) == Some(arena)
    {
        let (start, accessible) = (Address(heap), words.word(heap + ACCESSIBLE_BYTES).unwrap_or(0));
        let sizes =
            || HEAP_SIZES.into_iter().filter(|size| heap.is_multiple_of(*size) && accessible <= *size);
        let is_reserved = |size: &u64| reserved.gaps(&(start + accessible..start + *size)).next().is_none();
        // A heap can be newer than the list of mappings.
        let size = sizes().find(is_reserved).or(sizes().next().map(|_| accessible));
        heaps.extend(size.map(|size| start.pages(size)).filter(|span| !span.is_empty()));
        heap = words.word(heap + PREVIOUS_HEAP).unwrap_or(0);
    }
    heaps
}

/// Whether malloc can have made the mapping, or a part of it.
pub fn is_plain(mapping: &Mapping) -> bool {
    let is_unnamed = mapping.is_labelled("") || mapping.is_labelled("[anon: glibc: malloc]");
    mapping.is_writable && !mapping.is_shared && (is_unnamed || mapping.is_anonymous_hugetlb())
}

/// The size of the mapping at `start`, if it is one block's. From 2.43 on the size word leaves out the header.
fn mapped_block(words: &mut impl Words, start: Address) -> Option<u64> {
    words.word(start.0).filter(|word| word & !ON_HUGE_PAGES == 0)?;
    let size = words.word(start.0 + 8)?.checked_sub(IS_MAPPED)?;
    [size, size.checked_add(HEADER)?].into_iter().find(|size| *size > 0 && size.is_multiple_of(PAGE_SIZE))
}

/// The part at the start of anonymous memory that consists of large blocks with mappings of their own. The
/// kernel merges such neighbours into one.
pub fn mapped_blocks(words: &mut impl Words, span: &Span) -> Span {
    let mut end = span.start;
    while end < span.end
        && let Some(size) = mapped_block(words, end)
        && size <= span.end - end
    {
        end = end + size;
    }
    span.start..end
}

/// Whether `start` has what a piece's first chunk has: nothing before it, and no mapping of its own.
pub fn starts_piece(words: &mut impl Words, start: Address) -> bool {
    let is_size = |word: u64| word % HEADER == PREVIOUS_IN_USE && word > 2 * HEADER;
    words.word(start.0) == Some(0) && words.word(start.0 + 8).is_some_and(is_size)
}

/// What a main arena that maps its memory says of itself.
#[derive(Clone, Copy)]
pub struct Scattered {
    /// All that it has been given, by the break too.
    pub bytes: u64,
    /// Where it keeps the address of its top chunk.
    pub top_link: u64,
}

/// The main arena's pieces, as far as they have been found. It never unmaps one.
#[derive(Clone, Default)]
pub struct Pieces {
    pub found: RangeSet<Address>,
    /// Where the allocator was seen to map one.
    pub expected: Vec<Address>,
    /// Where a search that ran out of time goes on.
    cursor: Address,
    last_length: u64,
}

impl Pieces {
    /// Searches `mappings` until the pieces add up to the arena's bytes. It reads only pages that are resident.
    pub fn search(
        &mut self,
        words: &mut impl Words,
        arena: Scattered,
        mappings: &[&Mapping],
        deadline: Instant,
    ) {
        let missing = arena.bytes.saturating_sub(self.found.iter().map(length).sum());
        let mut search = Search { pieces: self, words, arena, deadline, missing };
        for start in std::mem::take(&mut search.pieces.expected) {
            let mapping = mappings.get(mappings.partition_point(|mapping| mapping.span.end <= start));
            mapping
                .filter(|mapping| mapping.span.contains(&start))
                .map(|mapping| search.piece(start, mapping));
        }
        // The newest mappings are usually the lowest.
        let has_time = mappings.iter().all(|mapping| search.sweep(mapping));
        if has_time {
            self.cursor = Address(0);
        }
    }
}

struct Search<'a, W> {
    pieces: &'a mut Pieces,
    words: &'a mut W,
    arena: Scattered,
    deadline: Instant,
    missing: u64,
}

impl<W: Words> Search<'_, W> {
    /// Tells whether there is time left.
    fn sweep(&mut self, mapping: &Mapping) -> bool {
        let mut at = self.pieces.cursor.max(mapping.span.start);
        while at < mapping.span.end && self.missing > 0 {
            if Instant::now() > self.deadline {
                self.pieces.cursor = at;
                return false;
            }
            if mapping.is_anonymous_hugetlb() {
                self.piece(mapping.span.start, mapping);
                break;
            }
            let Some(gap) = self.pieces.found.gaps(&(at..mapping.span.end)).next() else { break };
            let batch = gap.start..gap.end.min(gap.start + BATCH_BYTES);
            for page in self.words.resident_pages(&batch) {
                if page >= at {
                    let blocks = mapped_blocks(self.words, &(page..gap.end));
                    at = self.piece(page, mapping).unwrap_or(blocks.end);
                }
            }
            at = at.max(batch.end);
        }
        true
    }

    /// Takes the piece at `start`, if there is a new one, and gives its end.
    fn piece(&mut self, start: Address, mapping: &Mapping) -> Option<Address> {
        (!self.pieces.found.contains(&start) && starts_piece(self.words, start)).then_some(())?;
        // Pieces are mostly of one size, and the kernel merges no mappings of huge pages.
        let guess =
            if mapping.is_anonymous_hugetlb() { mapping.span.end } else { start + self.pieces.last_length };
        let is_right = start < guess && guess <= mapping.span.end && self.is_end(guess);
        let end = if is_right { guess } else { self.follow_chunks(start, mapping.span.end)? };
        let new: u64 = self.pieces.found.gaps(&(start..end)).map(|gap| length(&gap)).sum();
        self.missing = self.missing.saturating_sub(new);
        self.pieces.found.insert(start..end);
        self.pieces.last_length = end - start;
        Some(end)
    }

    fn size_at(&mut self, chunk: Address) -> Option<u64> {
        self.words.word(chunk.0.checked_add(8)?).map(|word| word & !PREVIOUS_IN_USE)
    }

    /// The newest piece ends with the top chunk, and each of the others with two chunks that are only a header.
    fn is_end(&mut self, end: Address) -> bool {
        let is_fence = |back| self.size_at(Address(end.0 - back)) == Some(HEADER);
        [2 * HEADER, HEADER].into_iter().all(is_fence) || {
            self.words.refresh();
            let top = self.words.word(self.arena.top_link).map(Address);
            top.is_some_and(|top| self.size_at(top).is_some_and(|size| top + size == end))
        }
    }

    fn follow_chunks(&mut self, start: Address, limit: Address) -> Option<Address> {
        let mut chunk = start;
        loop {
            let size = self.size_at(chunk).filter(|size| size & (SIZE_FLAGS | 8) == 0 && *size > 0)?;
            let next = Some(chunk + size).filter(|next| *next <= limit)?;
            if next.page_start() != chunk.page_start() && Instant::now() > self.deadline {
                return None;
            }
            if next == next.page_start() && self.is_end(next) {
                return Some(next);
            }
            chunk = next;
        }
    }
}
