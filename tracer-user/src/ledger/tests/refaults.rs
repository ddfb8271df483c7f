//! Faults on pages that are resident already, as NUMA balancing causes, and on pages that have really left.

use super::*;

const FILE_PAGE: u8 = page::RESIDENT | page::FILE;
const SHARED: Backing = Backing::Shared { inode: 1 };

/// An older mapping of `PAGES` pages, and the kernel's view of it.
struct Mapping {
    subject: Subject,
    kernel: Vec<u8>,
    /// What a page of it is when it is resident.
    flags: u8,
    time: u64,
}

impl Mapping {
    /// The first `resident` pages are from before the trace.
    fn attach(backing: Backing, resident: usize, is_scanned: bool) -> Self {
        let mut subject = Subject(Ledger::default());
        subject.0.start(ID, Time(0), "app".into(), Start::Attached);
        let flags = if backing == Backing::Anonymous { page::RESIDENT } else { FILE_PAGE };
        let mut mapping = Self { subject, kernel: vec![0; PAGES as usize], flags, time: 0 };
        mapping.kernel[..resident].fill(flags);
        let mappings = vec![(pages(0, PAGES), backing, Mapper::Older)];
        mapping.census_with(is_scanned, Census { mappings, ..Census::default() });
        mapping
    }

    fn apply(&mut self, change: Change) {
        self.time += 1;
        self.subject.0.apply(ID, Time(self.time), change);
    }

    fn counters(&self) -> Counters {
        let bytes = |flags| self.kernel.iter().filter(|found| **found == flags).count() as u64 * PAGE_SIZE;
        Counters { anonymous: bytes(page::RESIDENT), file: bytes(FILE_PAGE), ..Counters::default() }
    }

    fn census_with(&mut self, scans: bool, census: Census) {
        let scans =
            Vec::from_iter(scans.then(|| Scan { start: pages(0, 1).start, pages: self.kernel.clone() }));
        self.apply(Change::Census(Box::new(Census { counters: self.counters(), scans, ..census })));
    }

    fn census(&mut self) {
        self.census_with(true, Census::default());
    }

    fn fault(&mut self, indexes: std::ops::Range<u64>, stack: u32, is_write: bool, was_mapped: bool) {
        for index in indexes {
            self.kernel[index as usize] = self.flags;
            let (address, toucher) = (pages(index, 1).start, Toucher::Program(by(1, stack)));
            self.apply(Change::Faulted { address, is_write, was_mapped, toucher, weight: 1 });
        }
    }

    fn write(&mut self, indexes: std::ops::Range<u64>, stack: u32) {
        self.fault(indexes, stack, true, false);
    }

    /// Pages by stack.
    fn holders(&mut self) -> Vec<(u32, u64)> {
        self.subject.stacks().into_iter().map(|(stack, bytes)| (stack, bytes / PAGE_SIZE)).collect()
    }
}

#[test]
fn a_fault_on_a_resident_page_leaves_it_whose_it_was() {
    for backing in [Backing::Anonymous, SHARED, Backing::SharedFile] {
        let mut mapping = Mapping::attach(backing, 10, true);
        mapping.write(10..15, 1);
        // A shared page that is clean faults once more, to be made writable.
        for (is_write, was_mapped) in [(false, false), (true, false), (true, true)] {
            mapping.fault(0..15, 2, is_write, was_mapped);
        }
        assert_eq!(mapping.holders(), [(1, 5)], "{backing:?}");
        mapping.census();
        assert_eq!(mapping.holders(), [(1, 5)], "{backing:?}");
    }
}

#[test]
fn a_private_mapping_of_a_file_grows_by_writes_and_not_by_reads_of_what_it_has() {
    let mut mapping = Mapping::attach(Backing::File, 10, true);
    mapping.fault(0..10, 1, false, false);
    mapping.flags = page::RESIDENT;
    mapping.write(0..3, 2);
    mapping.fault(0..3, 3, false, false);
    mapping.write(0..3, 3);
    mapping.census();
    assert_eq!(mapping.holders(), [(2, 3)]);
}

#[test]
fn a_page_that_a_scan_found_goes_only_to_a_fault_from_during_that_census() {
    let mut mapping = Mapping::attach(Backing::Anonymous, 0, true);
    mapping.write(0..1, 1);
    mapping.kernel[..10].fill(page::RESIDENT);
    mapping.census_with(true, Census { lasted_ms: 2, ..Census::default() });
    // Each takes a millisecond.
    mapping.write(1..10, 2);
    assert_eq!(mapping.holders(), [(1, 8), (2, 2)]);
}

#[test]
fn of_the_unscanned_pages_that_fault_only_those_that_the_kernel_counts_as_growth_are_new() {
    for backing in [Backing::Anonymous, SHARED, Backing::SharedFile] {
        let mut mapping = Mapping::attach(backing, 30, false);
        // These have the lower addresses, and only the unused pages beside them give them away.
        mapping.kernel.rotate_right(10);
        mapping.write(2..6, 1);
        mapping.write(15..35, 2);
        mapping.census();
        assert_eq!(mapping.holders(), [(1, 4)], "{backing:?}");
        let account = mapping.subject.snapshot().account;
        assert_eq!([account.before.unexplained_bytes, account.growth.unexplained_bytes], [0, 0]);
    }
}

#[test]
fn a_sweep_from_older_pages_into_unused_ones_gets_the_unused_ones() {
    for (older, swept, unused) in [(0..10, 0..25, 10..25), (30..40, 15..40, 15..30)] {
        let mut mapping = Mapping::attach(Backing::Anonymous, 10, false);
        mapping.kernel.rotate_right(older.start as usize);
        mapping.write(swept, 1);
        mapping.census();
        assert_eq!(mapping.holders(), [(1, 15)]);
        mapping.apply(Change::Discarded { span: pages(unused.start, unused.end - unused.start) });
        assert_eq!(mapping.holders(), []);
    }
}

#[test]
fn neighbouring_runs_of_two_stacks_are_judged_apart() {
    let mut mapping = Mapping::attach(Backing::Anonymous, 20, false);
    mapping.kernel[10..].rotate_right(10);
    for start in [0, 20] {
        mapping.write(start..start + 10, 1);
        mapping.write(start + 10..start + 13, 2);
    }
    mapping.census();
    assert_eq!(mapping.holders(), [(2, 6)]);
}

#[test]
fn the_unscanned_pages_beside_a_fault_are_new_only_if_it_brought_them() {
    for (resident, expected) in [(0, 20), (19, 1)] {
        let mut mapping = Mapping::attach(Backing::Anonymous, resident, false);
        mapping.kernel[..20].rotate_right(1);
        mapping.write(0..1, 1);
        mapping.kernel[..20].fill(page::RESIDENT);
        mapping.census();
        assert_eq!(mapping.holders(), [(1, expected)]);
    }
}

#[test]
fn an_unscanned_page_that_a_forked_child_writes_is_a_copy() {
    let mut mapping = Mapping::attach(Backing::Anonymous, 10, false);
    let child = ProcessId { pid: Pid(2), image: 2 };
    mapping.subject.0.start(child, Time(2), "child".into(), Start::Forked { parent: ID });
    let (address, toucher) = (pages(0, 1).start, Toucher::Program(by(2, 5)));
    let found = [vec![page::RESIDENT], vec![page::RESIDENT | page::COPY_ON_WRITE; 9]].concat();
    let scans = vec![Scan { start: address, pages: found }];
    let census = Census { counters: mapping.counters(), scans, ..Census::default() };
    let copy = Change::Faulted { address, is_write: true, was_mapped: true, toucher, weight: 1 };
    for change in [copy, Change::Census(Box::new(census))] {
        mapping.subject.0.apply(child, Time(3), change);
    }
    let sites = mapping.subject.0.snapshot(Time(4), true).processes.remove(1).sites;
    let sites = Vec::from_iter(sites.iter().map(|site| (site.id.memory, site.held.resident)));
    assert_eq!(sites, [(Memory::CopiedPages, PAGE_SIZE)]);
}

#[test]
fn what_one_census_leaves_in_doubt_the_next_decides() {
    let mut mapping = Mapping::attach(Backing::Anonymous, 10, false);
    mapping.write(0..10, 1);
    // The counters have three pages whose faults come later.
    mapping.kernel[20..23].fill(page::RESIDENT);
    mapping.census_with(false, Census::default());
    mapping.write(20..23, 2);
    mapping.census();
    assert_eq!(mapping.holders(), [(2, 3)]);
}

#[test]
fn older_pages_that_leave_unscanned_do_not_cancel_later_growth() {
    let mut mapping = Mapping::attach(Backing::Anonymous, 10, false);
    mapping.kernel[..5].fill(0);
    mapping.census_with(false, Census::default());
    mapping.write(20..25, 1);
    mapping.census();
    assert_eq!(mapping.holders(), [(1, 5)]);
}

#[test]
fn the_counters_at_an_exit_decide_too() {
    let mut mapping = Mapping::attach(Backing::Anonymous, 10, false);
    mapping.write(0..10, 1);
    let counters = mapping.counters();
    mapping.subject.0.end(ID, Time(100), Ending::Unknown, Some(counters));
    assert_eq!(mapping.holders(), []);
}

#[test]
fn a_lazily_freed_page_is_new_again_unless_the_kernel_has_dropped_none() {
    for (keeps_lazily_freed, holder) in [(false, 2), (true, 1)] {
        let mut mapping = Mapping::attach(Backing::Anonymous, 0, true);
        mapping.write(0..4, 1);
        mapping.apply(Change::LazilyFreed { span: pages(0, 4) });
        mapping.write(0..2, 2);
        // A read maps the page of zeros, which the write then finds.
        mapping.fault(2..4, 2, false, false);
        mapping.fault(2..4, 2, true, true);
        mapping.census_with(true, Census { keeps_lazily_freed, ..Census::default() });
        mapping.write(0..4, 3);
        assert_eq!(mapping.holders(), [(holder, 4)]);
    }
}

#[test]
fn a_page_that_was_seen_to_leave_is_new_again() {
    for backing in [Backing::Anonymous, SHARED, Backing::SharedFile] {
        let mut mapping = Mapping::attach(backing, 10, true);
        mapping.kernel[..3].fill(0);
        mapping.census();
        mapping.apply(Change::Discarded { span: pages(3, 2) });
        mapping.write(0..10, 1);
        assert_eq!(mapping.holders(), [(1, 5)], "{backing:?}");
    }
}
