//! Who gets the pages whose faults went unrecorded, and how sure that is.

use proptest::test_runner::{RngAlgorithm, TestRng};

use super::*;

fn sampled(index: u64, weight: u64, toucher: Toucher) -> Change {
    Change::Faulted { address: pages(index, 1).start, is_write: true, was_mapped: false, weight, toucher }
}

fn older(span: Span) -> Change {
    Change::Mapped { span, backing: Backing::Anonymous, mapper: Mapper::Older }
}

fn all_resident(count: usize) -> Change {
    let scans = vec![Scan { start: pages(0, 1).start, pages: vec![page::RESIDENT; count] }];
    Change::Census(Box::new(Census { scans, ..Census::default() }))
}

/// Two lines take turns on the pages of an older pool. Gives what the one with a quarter of them is said to hold.
fn quarter_of_sampled_pool(count: u64, weight: u64, is_scan_ahead: bool, random: &mut impl Rng) -> Held {
    let mut subject = Subject::new();
    subject.apply([older(pages(0, count))]);
    let scan = || all_resident(count as usize);
    subject.apply(is_scan_ahead.then(scan));
    let (mut faults, mut recorded) = (0, 0);
    for index in 0..count {
        // Sampling begins only once the first faults have proved dear.
        let weight = if index < count / 16 { 1 } else { weight };
        if random.next_u64().is_multiple_of(weight) {
            subject.apply([sampled(index, weight, Toucher::Program(by(1, 1 + u32::from(index % 4 > 0))))]);
            (faults, recorded) = (faults + weight, recorded + 1);
        }
    }
    subject.apply([
        scan(),
        Change::Cost(Cost { faults_per_record: faults as f64 / f64::from(recorded), ..Cost::default() }),
    ]);
    subject.snapshot().sites.into_iter().find(|site| site.id.stack == StackId(1)).unwrap().held
}

#[test]
fn the_interval_of_a_site_whose_faults_were_sampled_holds_its_true_size() {
    const COUNT: u64 = 1 << 15;
    let mut random = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
    for (weight, is_scan_ahead) in [(2, false), (16, false), (256, false), (2, true), (16, true), (256, true)]
    {
        let holds = |held: &Held| {
            let Interval { below, above } = held.interval.unwrap();
            assert!(above < held.retained, "{weight}: {held:?}");
            (held.retained - below..held.retained + above).contains(&(COUNT / 4 * PAGE_SIZE))
        };
        let hits = (0..100)
            .map(|_| quarter_of_sampled_pool(COUNT, weight, is_scan_ahead, &mut random))
            .filter(holds)
            .count();
        assert!(hits >= 90, "{hits} of 100 held, at weight {weight}; scan ahead: {is_scan_ahead}");
    }
}

#[test]
fn a_sampled_fault_stands_for_pages_of_its_own_mapping_only() {
    let mut subject = Subject::new();
    subject.apply([older(pages(0, 10)), map(pages(10, 10), by(1, 3))]);
    let faults = [(0, 1), (5, 2), (15, 4)];
    subject.apply(faults.map(|(index, stack)| sampled(index, 4, Toucher::Program(by(1, stack)))));
    subject.apply([all_resident(20)]);
    let mut stacks = subject.stacks();
    stacks.sort_unstable();
    assert_eq!(stacks, [(1, 5 * PAGE_SIZE), (2, 5 * PAGE_SIZE), (3, 10 * PAGE_SIZE)]);
}

#[test]
fn a_sampled_fault_does_not_take_the_pages_that_another_line_populates() {
    let mut subject = Subject::new();
    subject.apply([older(pages(0, 10)), sampled(0, 2, Toucher::Program(by(1, 1)))]);
    subject.apply([Change::Requested { span: pages(0, 10), by: by(1, 2) }, all_resident(10)]);
    assert_eq!(subject.stacks(), [(1, PAGE_SIZE), (2, 9 * PAGE_SIZE)]);
}

#[test]
fn an_interval_does_not_depend_on_threads_or_on_pages_that_have_gone() {
    let margin = |threads: u64, churn: u64| {
        let mut subject = Subject::new();
        subject.apply([older(pages(0, 1024))]);
        for _ in 0..churn {
            let toucher = Toucher::Program(by(1, 1));
            subject.apply([sampled(0, 1, toucher), Change::Discarded { span: pages(0, 1) }]);
        }
        let toucher = |turn: u64| Toucher::Program(by(1 + (turn % threads) as u32, 1));
        subject.apply((0..64).map(|turn| sampled(turn * 16, 16, toucher(turn))));
        subject
            .apply([all_resident(1024), Change::Cost(Cost { faults_per_record: 1.01, ..Cost::default() })]);
        subject.snapshot().sites[0].held.interval.unwrap().below / PAGE_SIZE
    };
    // 1.96 standard errors of 64 records that stand for 16 pages each are 243 pages.
    for (threads, churn) in [(1, 0), (16, 0), (1, 100_000)] {
        let margin = margin(threads, churn);
        assert!((230..260).contains(&margin), "{margin} pages with {threads} threads and {churn} gone");
    }
}
