//! Mappings of an arena that are at first taken for something else.

use super::*;

fn census(heaps: Vec<Span>) -> Census {
    Census { arenas: Some(vec![Arena { heaps, free: Vec::new() }]), ..Census::default() }
}

fn map_as_block(span: Span, by: By) -> [Change; 2] {
    let mapped =
        Change::Mapped { span: span.clone(), backing: Backing::Anonymous, mapper: Mapper::Allocator };
    [mapped, Change::BlockMapped { span, by }]
}

#[test]
fn a_mapping_that_a_census_finds_in_an_arena_is_no_block() {
    let mut subject = Subject::new();
    subject.apply([Change::WindowOpened, Change::WindowClosed]);
    subject.apply(map_as_block(pages(0, 4), by(1, 1)));
    subject.apply(map_as_block(pages(4, 4), by(1, 2)));
    subject.apply([Change::Census(Box::new(census(vec![pages(0, 4)])))]);
    assert_eq!(subject.stacks(), [(2, 4 * PAGE_SIZE - 16)]);
}

#[test]
fn a_mapping_with_two_blocks_keeps_both() {
    let mut subject = Subject::new();
    subject.apply([Change::WindowOpened]);
    subject.apply(map_as_block(pages(0, 4), by(1, 1)));
    let block =
        |stack| Change::Allocated { address: pages(stack, 1).start + 16, size: 100, by: by(1, stack as u32) };
    subject.apply([1, 2, 3].map(block));
    assert_eq!(subject.stacks(), [(1, 100), (2, 100), (3, 100)]);
}

#[test]
fn an_older_heap_that_is_found_late_is_no_growth() {
    let mut subject = Subject(Ledger::default());
    subject.0.start(ID, Time(0), "app".into(), Start::Attached);
    for heaps in [Vec::new(), vec![pages(0, 4)], vec![pages(0, 4)]] {
        subject.apply([Change::Census(Box::new(Census {
            counters: Counters { anonymous: 10 * PAGE_SIZE, ..Counters::default() },
            mappings: vec![(pages(0, 10), Backing::Anonymous, Mapper::Older)],
            scans: vec![Scan { start: pages(0, 1).start, pages: vec![page::RESIDENT; 10] }],
            ..census(heaps)
        }))]);
        assert_eq!(subject.snapshot().account.growth, Breakdown::default());
    }
    assert_eq!(subject.snapshot().account.before.heap_live_bytes as u64, 4 * PAGE_SIZE);
}
