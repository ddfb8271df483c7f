use std::collections::HashMap;
use std::time::Duration;

use proptest::prelude::*;

use super::*;

const DATA: u64 = 0x7000_0000;
const ARENA: u64 = DATA + 0xc80;
const HEAP: u64 = 0x5000_0000;
const TOP: u64 = HEAP + 0x9000;

/// Memory that is zero wherever it has not been set.
#[derive(Clone, Debug)]
struct Image(HashMap<u64, u64>);

impl Words for Image {
    fn word(&mut self, address: u64) -> Option<u64> {
        Some(self.0.get(&address).copied().unwrap_or(0))
    }
}

/// An arena with two chunks in its unsorted bin, and if it has fast bins, two in the first of those.
fn image(bins_offset: u64, mixes_links: bool) -> Image {
    let bins = ARENA + bins_offset;
    let mut words =
        HashMap::from([(bins - TOP_BEFORE_BINS, TOP), (TOP + 8, 0x1001), (bins + NEXT_AFTER_BINS, ARENA)]);
    for bin in (0..BINS).map(|index| bins + index * 16) {
        words.extend([(bin, bin - HEADER), (bin + 8, bin - HEADER)]);
    }
    let (head, first, second) = (bins - HEADER, HEAP + 0x1000, HEAP + 0x4000);
    for (chunk, next, previous) in [(head, first, second), (first, second, head), (second, head, first)] {
        words.extend([(chunk + HEADER, next), (chunk + HEADER + 8, previous)]);
    }
    words.extend([(first + 8, 0x2001), (second + 8, 0x3001)]);
    if bins_offset > FAST_BINS_BEFORE_BINS {
        words.insert(bins - FAST_BINS_BEFORE_BINS, HEAP);
        for (chunk, next) in [(HEAP, HEAP + 0x100), (HEAP + 0x100, 0)] {
            let mask = if mixes_links { (chunk + HEADER) >> 12 } else { 0 };
            words.extend([(chunk + 8, 0x21), (chunk + HEADER, next ^ mask)]);
        }
    }
    Image(words)
}

fn walk(image: &mut Image) -> Option<Walk> {
    MainArena::find(image, &Address(DATA).span(2 * PAGE_SIZE))?.walk(
        image,
        &RangeSet::new(),
        Instant::now() + Duration::from_secs(60),
    )
}

fn free_sizes(walk: &Walk) -> Vec<u64> {
    walk.arenas[0].free.iter().map(|chunk| chunk.span.end - chunk.span.start).collect()
}

#[test]
fn the_free_chunks_are_found_in_each_layout() {
    for (bins_offset, mixes_links) in [(112, true), (112, false), (104, false)] {
        assert_eq!(
            free_sizes(&walk(&mut image(bins_offset, mixes_links)).unwrap()),
            [0x20, 0x20, 0x2000, 0x3000, 0x1000]
        );
    }
    assert_eq!(free_sizes(&walk(&mut image(24, true)).unwrap()), [0x2000, 0x3000, 0x1000]);
}

#[test]
fn a_list_is_followed_only_while_its_back_links_agree() {
    let mut image = image(24, true);
    image.0.insert(HEAP + 0x4000 + HEADER + 8, HEAP);
    assert_eq!(free_sizes(&walk(&mut image).unwrap()), [0x2000, 0x1000]);
}

#[test]
fn a_fast_bin_that_loops_ends_the_walk_as_not_whole() {
    let mut image = image(112, false);
    image.0.insert(HEAP + 0x100 + HEADER, HEAP);
    assert!(!walk(&mut image).unwrap().is_whole);
}

#[test]
fn a_pointer_where_the_top_or_a_fast_chunk_was_a_moment_ago_is_no_size() {
    let mut image = image(112, true);
    image.0.extend([(TOP + 8, HEAP + 0x10), (HEAP + 8, HEAP)]);
    assert_eq!(free_sizes(&walk(&mut image).unwrap()), [0x2000, 0x3000]);
}

#[test]
fn other_data_is_not_taken_for_an_arena() {
    let list_head = DATA + 0x900;
    assert!(
        walk(&mut Image([(list_head, list_head - HEADER), (list_head + 8, list_head - HEADER)].into()))
            .is_none()
    );
}

proptest! {
    #![proptest_config(crate::seeded(256))]

    #[test]
    fn a_damaged_heap_never_gives_a_byte_twice(damage in prop::collection::vec((any::<prop::sample::Index>(), prop_oneof![any::<u64>(), Just(u64::MAX - 15), HEAP..TOP]), 1..30)) {
        let mut image = image(112, true);
        let mut addresses: Vec<u64> = image.0.keys().copied().collect();
        addresses.sort_unstable();
        image.0.extend(damage.iter().map(|(index, word)| (*index.get(&addresses), *word)));
        for arena in walk(&mut image).iter().flat_map(|walk| &walk.arenas) {
            prop_assert!(arena.free.windows(2).all(|pair| pair[0].span.end <= pair[1].span.start));
        }
    }
}

#[test]
fn blocks_with_mappings_of_their_own_are_found_with_either_size_word() {
    let mut image = Image([(HEAP + 8, 0x3002), (HEAP + 0x3008, 0x1ff2), (HEAP + 0x5008, 0x1001)].into());
    assert_eq!(mapped_blocks(&mut image, &Address(HEAP).span(0x9000)), Address(HEAP).span(0x5000));
    image.0.insert(HEAP, 1);
    assert_eq!(mapped_blocks(&mut image, &Address(HEAP).span(0x9000)), Address(HEAP).span(0x5000));
}

#[test]
fn a_threads_heaps_are_found_in_each_size() {
    const FIRST: u64 = 1 << 40;
    for size in heaps::HEAP_SIZES {
        let (arena, second, used) = (FIRST + 48, FIRST + size, size / 4 * 3);
        let mut image = Image(HashMap::new());
        let mut reserved = RangeSet::new();
        for (heap, previous) in [(FIRST, 0), (second, FIRST)] {
            image.0.extend([(heap, arena), (heap + 8, previous), (heap + 16, used), (heap + 24, used)]);
            reserved.insert(Address(heap + used)..Address(heap + size));
        }
        let mut find = |reserved| heaps::of_thread_arena(&mut image, arena, second + used - 64, reserved);
        assert_eq!(find(&reserved), [second, FIRST].map(|heap| Address(heap).span(size)));
        assert_eq!(find(&RangeSet::new()), [second, FIRST].map(|heap| Address(heap).span(used)));
    }
}

#[test]
fn the_main_arenas_pieces_are_told_from_what_lies_between_them() {
    let page = |index| HEAP + index * PAGE_SIZE;
    let mut image = image(24, true);
    image.0.retain(|address, _| *address >= DATA);
    let main = MainArena::find(&mut image, &Address(DATA).span(2 * PAGE_SIZE)).unwrap();
    assert!(main.scattered(&mut image).is_none());

    // The newest piece, data that starts like one, two older pieces, a block's mapping, and a longer piece.
    image.0.extend([(ARENA + 8, page(0) + 0x100), (page(0) + 8, 0x101), (page(0) + 0x108, 0x1f01)]);
    image.0.extend([(page(2) + 8, 0x41), (page(10) + 8, 0x2002)]);
    for (start, end) in [(page(4), page(7)), (page(7), page(10)), (page(12), page(17))] {
        image.0.extend([(start + 8, 0x1001), (start + 0x1008, end - start - 0x1020 + 1)]);
        image.0.extend([(end - 24, 0x10), (end - 8, 0x11)]);
    }
    image.0.extend([(ARENA, IS_SCATTERED), (ARENA + 24 + NEXT_AFTER_BINS + 24, 13 * PAGE_SIZE)]);
    let mappings = crate::host::maps::parse(format!("{:x}-{:x} rw-p 0 0:0 0", page(0), page(20)).as_bytes());
    let (mut pieces, arena) = (Pieces::default(), main.scattered(&mut image).unwrap());
    pieces.search(&mut image, arena, &[&mappings[0]], Instant::now() - Duration::from_millis(1));
    assert!(pieces.found.is_empty());
    pieces.search(&mut image, arena, &[&mappings[0]], Instant::now() + Duration::from_secs(60));
    let expected = [(0, 2), (4, 10), (12, 17)].map(|(start, end)| Address(page(start))..Address(page(end)));
    assert_eq!(Vec::from_iter(pieces.found), expected);
}
