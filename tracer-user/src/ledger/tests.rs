//! The ledger against a naive model, and cases of events out of order.

mod arena_mappings;
mod refaults;
mod sampled_faults;

use std::collections::BTreeMap;

use proptest::prelude::*;

use super::*;
use crate::ids::{Address, PAGE_SIZE, Pid, StackId, Tid};

const ID: ProcessId = ProcessId { pid: Pid(1), image: 1 };
/// The model's pages straddle a boundary between the ledger's chunks.
const FIRST_PAGE: u64 = 512 * 1000 - 20;
const PAGES: u64 = 40;
const HEAP: u64 = 1 << 40;

fn by(tid: u32, stack: u32) -> By {
    By { tid: Tid(tid), stack: StackId(stack) }
}

fn pages(first: u64, count: u64) -> Span {
    Address((FIRST_PAGE + first) * PAGE_SIZE).span(count * PAGE_SIZE)
}

fn slot(index: u64) -> Address {
    Address(HEAP + index * 100_000)
}

struct Subject(Ledger);

/// Retained bytes by sort of memory, stack and thread.
type Holdings = BTreeMap<(Memory, StackId, Tid), u64>;

impl Subject {
    fn new() -> Self {
        let mut ledger = Ledger::default();
        ledger.start(ID, Time(0), "app".into(), Start::Executed { replacing: None });
        let mut subject = Self(ledger);
        subject.apply([Change::HeapProbes(HeapProbes::On {
            allocator: "libc".into(),
            late_us: 0,
            left_out: None,
        })]);
        subject
    }

    fn apply(&mut self, changes: impl IntoIterator<Item = Change>) {
        changes.into_iter().for_each(|change| self.0.apply(ID, Time(1), change));
    }

    fn snapshot(&mut self) -> ProcessSnapshot {
        self.0.snapshot(Time(2), true).processes.remove(0)
    }

    fn holdings(&mut self) -> Holdings {
        let sites = self.snapshot().sites;
        let shares = sites.iter().flat_map(|site| {
            site.held.threads.iter().map(|(tid, bytes)| ((site.id.memory, site.id.stack, *tid), *bytes))
        });
        shares.filter(|(_, bytes)| *bytes > 0).collect()
    }

    /// Retained bytes by stack.
    fn stacks(&mut self) -> Vec<(u32, u64)> {
        self.holdings().into_iter().map(|((_, stack, _), bytes)| (stack.0, bytes)).collect()
    }
}

fn map(span: Span, by: By) -> Change {
    Change::Mapped { span, backing: Backing::Anonymous, mapper: Mapper::Caller(by) }
}

fn write(address: Address, by: By) -> Change {
    Change::Faulted { address, is_write: true, was_mapped: false, weight: 1, toucher: Toucher::Program(by) }
}

#[derive(Clone, Debug)]
enum Action {
    Malloc { slot: u64, size: u64 },
    Free { slot: u64 },
    Realloc { from: u64, to: Option<u64>, size: u64 },
    Map { first: u64, count: u64, for_allocator: bool },
    Unmap { first: u64, count: u64, succeeds: bool },
    Remap { first: u64, count: u64, to: u64, new_count: u64 },
    Touch { page: u64, is_write: bool },
    Discard { first: u64, count: u64 },
}

fn action() -> impl Strategy<Value = Action> {
    let (slot, size, span) = (|| 0..12_u64, || 0..5000_u64, || (0..PAGES - 8, 1..=8_u64));
    prop_oneof![
        (slot(), size()).prop_map(|(slot, size)| Action::Malloc { slot, size }),
        slot().prop_map(|slot| Action::Free { slot }),
        (slot(), prop::option::of(slot()), prop_oneof![Just(0), size()])
            .prop_map(|(from, to, size)| Action::Realloc { from, to, size }),
        (span(), any::<bool>()).prop_map(|((first, count), for_allocator)| Action::Map {
            first,
            count,
            for_allocator
        }),
        (span(), any::<bool>()).prop_map(|((first, count), succeeds)| Action::Unmap {
            first,
            count,
            succeeds
        }),
        (span(), span()).prop_map(|((first, count), (to, new_count))| Action::Remap {
            first,
            count,
            to,
            new_count
        }),
        (0..PAGES, any::<bool>()).prop_map(|(page, is_write)| Action::Touch { page, is_write }),
        (0..PAGES).prop_map(|page| Action::Touch { page, is_write: true }),
        span().prop_map(|(first, count)| Action::Discard { first, count }),
    ]
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Holder {
    #[default]
    Nobody,
    Allocator,
    Caller(By),
}

/// One entry for each page, and one for each block.
struct Model {
    pages: [(Holder, Option<By>); PAGES as usize],
    blocks: BTreeMap<u64, (u64, By)>,
}

impl Model {
    fn range(&mut self, first: u64, count: u64) -> &mut [(Holder, Option<By>)] {
        &mut self.pages[first as usize..][..count as usize]
    }

    /// Acts, and gives the changes that the probes would report.
    fn act(&mut self, action: Action, by: By) -> Vec<Change> {
        let tid = by.tid;
        match action {
            Action::Malloc { slot: index, size } => {
                self.blocks.insert(index, (size, by));
                vec![Change::Allocated { address: slot(index), size, by }]
            }
            Action::Free { slot: index } => {
                self.blocks.remove(&index);
                vec![Change::Freed { address: slot(index), chunk_size: 0 }]
            }
            Action::Realloc { from, to, size } => {
                if to.is_some() || size == 0 {
                    self.blocks.remove(&from);
                }
                self.blocks.extend(to.map(|to| (to, (size, by))));
                let end = Change::ResizeEnded { address: to.map_or(Address(0), slot), size, by };
                vec![Change::ResizeBegan { address: slot(from), chunk_size: 0, tid }, end]
            }
            Action::Map { first, count, for_allocator } => {
                let (holder, mapper) = if for_allocator {
                    (Holder::Allocator, Mapper::Allocator)
                } else {
                    (Holder::Caller(by), Mapper::Caller(by))
                };
                self.range(first, count).fill((holder, None));
                vec![Change::Mapped { span: pages(first, count), backing: Backing::Anonymous, mapper }]
            }
            Action::Unmap { first, count, succeeds } => {
                if succeeds {
                    self.range(first, count).fill((Holder::Nobody, None));
                }
                vec![
                    Change::UnmapBegan { span: pages(first, count), tid },
                    Change::UnmapEnded { succeeded: succeeds, tid },
                ]
            }
            Action::Remap { first, count, to, new_count } => {
                let old = self.range(first, count).to_vec();
                if !old.iter().all(|(holder, _)| matches!(holder, Holder::Caller(_))) {
                    return Vec::new();
                }
                self.range(first, count).fill((Holder::Nobody, None));
                for (index, page) in self.range(to, new_count).iter_mut().enumerate() {
                    *page = (Holder::Caller(by), old.get(index).and_then(|(_, toucher)| *toucher));
                }
                let end = Change::Remapped {
                    to: pages(to, new_count),
                    mapper: Mapper::Caller(by),
                    keeps_source: false,
                    tid,
                };
                vec![Change::UnmapBegan { span: pages(first, count), tid }, end]
            }
            Action::Touch { page, is_write } => {
                let toucher = &mut self.pages[page as usize].1;
                let was_mapped = toucher.is_some();
                *toucher = toucher.or(is_write.then_some(by));
                vec![Change::Faulted {
                    address: pages(page, 1).start + 123,
                    is_write,
                    was_mapped,
                    weight: 1,
                    toucher: Toucher::Program(by),
                }]
            }
            Action::Discard { first, count } => {
                self.range(first, count).iter_mut().for_each(|page| page.1 = None);
                vec![Change::Discarded { span: pages(first, count) }]
            }
        }
    }

    fn holdings(&self) -> Holdings {
        let blocks = self.blocks.values().map(|(size, by)| (Memory::Blocks, *by, *size));
        let pages = self.pages.iter().filter_map(|page| match *page {
            (Holder::Caller(by), _) => Some((Memory::Mappings, by, PAGE_SIZE)),
            (Holder::Nobody, Some(by)) => Some((Memory::TouchedPages, by, PAGE_SIZE)),
            _ => None,
        });
        let mut holdings = Holdings::new();
        for (memory, by, bytes) in blocks.chain(pages).filter(|(.., bytes)| *bytes > 0) {
            *holdings.entry((memory, by.stack, by.tid)).or_default() += bytes;
        }
        holdings
    }

    fn resident(&self, is_counted: impl Fn(Holder) -> bool) -> u64 {
        self.pages.iter().filter(|(holder, toucher)| is_counted(*holder) && toucher.is_some()).count() as u64
            * PAGE_SIZE
    }

    fn census(&self) -> Change {
        let flags = self.pages.iter().map(|(_, toucher)| if toucher.is_some() { page::RESIDENT } else { 0 });
        let scans = vec![Scan { start: pages(0, 1).start, pages: flags.collect() }];
        let counters = Counters { anonymous: self.resident(|_| true), ..Counters::default() };
        Change::Census(Box::new(Census { counters, scans, ..Census::default() }))
    }
}

proptest! {
    #![proptest_config(crate::seeded(1024))]

    #[test]
    fn the_ledger_agrees_with_a_naive_model(steps in prop::collection::vec((action(), 1..4_u32, 1..6_u32, any::<bool>()), 1..80)) {
        let mut model = Model { pages: [(Holder::Nobody, None); _], blocks: BTreeMap::new() };
        let mut subject = Subject::new();
        for (action, tid, stack, then_scan) in steps {
            subject.apply(model.act(action, by(tid, stack)));
            subject.apply(then_scan.then(|| model.census()));
            prop_assert_eq!(subject.holdings(), model.holdings());
        }
        subject.apply([model.census()]);
        let snapshot = subject.snapshot();
        let in_sites: u64 = snapshot.sites.iter().map(|site| site.held.resident).sum();
        prop_assert_eq!(in_sites, model.resident(|holder| holder != Holder::Allocator));
        let growth = snapshot.account.growth;
        prop_assert_eq!((growth.anon_mapping_bytes as u64, growth.unexplained_bytes), (in_sites, 0));
    }
}

#[test]
fn an_address_that_another_thread_gets_during_a_realloc_stays_that_threads() {
    let mut subject = Subject::new();
    subject.apply([
        Change::Allocated { address: slot(0), size: 10, by: by(1, 1) },
        Change::ResizeBegan { address: slot(0), chunk_size: 0, tid: Tid(1) },
        Change::Allocated { address: slot(0), size: 20, by: by(2, 2) },
        Change::ResizeEnded { address: slot(1), size: 30, by: by(1, 3) },
    ]);
    assert_eq!(subject.stacks(), [(2, 20), (3, 30)]);
}

#[test]
fn a_range_that_another_thread_maps_during_an_munmap_stays_that_threads() {
    let mut subject = Subject::new();
    subject.apply([
        map(pages(0, 4), by(1, 1)),
        Change::UnmapBegan { span: pages(0, 4), tid: Tid(1) },
        map(pages(0, 2), by(2, 2)),
        Change::UnmapEnded { succeeded: true, tid: Tid(1) },
    ]);
    assert_eq!(subject.stacks(), [(2, 2 * PAGE_SIZE)]);
}

#[test]
fn a_page_that_holds_a_block_belongs_to_no_other_site() {
    let mut subject = Subject::new();
    let (in_mapping, in_older) = (pages(0, 1).start, pages(10, 1).start);
    subject.apply([map(pages(0, 4), by(1, 1)), write(in_mapping, by(1, 2)), write(in_older, by(1, 2))]);
    subject.apply([in_mapping, in_older].map(|address| Change::Allocated {
        address,
        size: PAGE_SIZE,
        by: by(1, 3),
    }));
    assert_eq!(subject.stacks(), [(3, 2 * PAGE_SIZE), (1, 3 * PAGE_SIZE)]);
}

#[test]
fn pages_that_come_with_a_fault_go_to_its_site_but_not_beyond_its_mapping() {
    let mut subject = Subject::new();
    let census = |scans| {
        let mappings = vec![(pages(0, 10), Backing::Anonymous, Mapper::Older)];
        Change::Census(Box::new(Census { mappings, scans, ..Census::default() }))
    };
    let all_resident = Scan { start: pages(0, 1).start, pages: vec![page::RESIDENT; 15] };
    subject.apply([census(Vec::new()), write(pages(3, 1).start, by(1, 1)), census(vec![all_resident])]);
    assert_eq!(subject.stacks(), [(1, 10 * PAGE_SIZE)]);
}

#[test]
fn a_forked_child_holds_nothing_until_it_writes_a_shared_page() {
    let mut subject = Subject::new();
    subject.apply([
        map(pages(0, 2), by(1, 1)),
        write(pages(0, 1).start, by(1, 1)),
        write(pages(1, 1).start, by(1, 1)),
    ]);
    let child = ProcessId { pid: Pid(2), image: 2 };
    subject.0.start(child, Time(1), "child".into(), Start::Forked { parent: ID });
    assert!(subject.0.snapshot(Time(1), true).processes[1].sites.is_empty());

    let copy = Change::Faulted {
        address: pages(0, 1).start,
        is_write: true,
        was_mapped: true,
        weight: 1,
        toucher: Toucher::Program(by(2, 5)),
    };
    subject.0.apply(child, Time(1), copy);
    let child = subject.0.snapshot(Time(2), true).processes.remove(1);
    assert_eq!((child.account.copied_on_write, child.account.start.anonymous), (PAGE_SIZE, 2 * PAGE_SIZE));
    assert_eq!(child.sites[0].id, SiteId { memory: Memory::CopiedPages, stack: StackId(5) });
}

#[test]
fn a_child_is_not_charged_for_pages_that_its_parent_has_copied() {
    let (program, allocator) = (Toucher::Program(by(2, 5)), Toucher::TracedCall(Tid(2)));
    for (weight, toucher, copies) in [(1, program, 2), (4, program, 9), (4, allocator, 9)] {
        let mut subject = Subject::new();
        subject.apply([map(pages(0, 10), by(1, 1))]);
        subject.apply((0..10).map(|index| write(pages(index, 1).start, by(1, 1))));
        let child = ProcessId { pid: Pid(2), image: 2 };
        subject.0.start(child, Time(1), "child".into(), Start::Forked { parent: ID });
        let copy = |index| Change::Faulted {
            address: pages(index, 1).start,
            is_write: true,
            was_mapped: true,
            weight,
            toucher,
        };
        // Only the last page is still shared. The second fault came while the scan was under way.
        let found = [vec![page::RESIDENT; 9], vec![page::RESIDENT | page::COPY_ON_WRITE]].concat();
        let census =
            Census { scans: vec![Scan { start: pages(0, 1).start, pages: found }], ..Census::default() };
        for change in [copy(0), Change::Census(Box::new(census)), copy(1)] {
            subject.0.apply(child, Time(1), change);
        }
        let child = subject.0.snapshot(Time(2), true).processes.remove(1);
        assert_eq!(child.account.copied_on_write, copies * PAGE_SIZE);
    }
}

#[test]
fn threads_without_end_are_booked_together_and_no_byte_is_lost() {
    let mut subject = Subject::new();
    for tid in 1..=10_000 {
        subject.apply([
            Change::ThreadNamed { tid: Tid(tid), name: "worker".into() },
            Change::Allocated { address: slot(tid.into()), size: 10, by: by(tid, 1) },
        ]);
    }
    let (holdings, names) = (subject.holdings(), subject.snapshot().threads);
    assert_eq!((holdings.len(), holdings.values().sum::<u64>()), (8193, 100_000));
    assert_eq!(names[&Tid(0)], "later threads");
}

#[test]
fn a_filter_narrows_a_site_to_the_blocks_and_threads_that_it_takes() {
    let mut ledger = Ledger::new(Filter { older_ms: Some(1000), min_bytes: Some(100), max_bytes: Some(200) });
    ledger.start(ID, Time(0), "app".into(), Start::Executed { replacing: None });
    for (index, (born, size, tid)) in
        (0..).zip([(0, 99, 1), (0, 100, 1), (0, 200, 2), (0, 201, 3), (4500, 150, 2)])
    {
        ledger.apply(ID, Time(born), Change::Allocated { address: slot(index), size, by: by(tid, 1) });
    }
    let mut held = ledger.snapshot(Time(5000), true).processes.remove(0).sites.remove(0).held;
    assert_eq!((held.retained, held.count), (750, 5));
    held.apply_filter();
    assert_eq!((held.retained, held.count, held.threads), (300, 2, vec![(Tid(1), 100), (Tid(2), 200)]));
}
