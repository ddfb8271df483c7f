//! A simulated program on a simulated allocator, seen through random windows.

use std::collections::VecDeque;

use super::*;

const TEMPORARY: StackId = StackId(1);
const CACHE: StackId = StackId(2);
const LEAK: StackId = StackId(3);
const SECOND_LEAK: StackId = StackId(4);

struct Random(u64);

impl Random {
    fn below(&mut self, bound: u64) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb).rotate_left(32) % bound
    }
}

/// All blocks have one size, and the last one freed is the next handed out, as in glibc.
#[derive(Default)]
struct Simulation {
    estimator: Estimator,
    is_open: bool,
    free: Vec<Address>,
    top: u64,
    cache: VecDeque<Address>,
    leaked: BTreeMap<StackId, f64>,
}

struct Program {
    cache_entries: usize,
    evicts_at_random: bool,
    /// Sites that keep a block in one of so many rounds.
    leaks: &'static [(StackId, u64)],
}

impl Simulation {
    fn malloc(&mut self, stack: StackId) -> Address {
        self.top += 80;
        let address = self.free.pop().unwrap_or(Address(self.top));
        if self.is_open {
            self.estimator.allocated(Time(0), address, 64, By { tid: Tid(1), stack });
        }
        address
    }

    fn free(&mut self, address: Address) {
        self.free.push(address);
        if self.is_open {
            self.estimator.freed(address, 80);
        }
    }

    /// Windows begin and end in the middle of a round.
    fn round(&mut self, program: &Program, random: &mut Random, is_open: bool) {
        let temporary = self.malloc(TEMPORARY);
        match (std::mem::replace(&mut self.is_open, is_open), is_open) {
            (false, true) => self.estimator.open(Time(0)),
            (true, false) => drop(self.estimator.close(Time(0))),
            _ => {}
        }
        if self.cache.len() >= program.cache_entries {
            let victim = if program.evicts_at_random { random.below(self.cache.len() as u64) } else { 0 };
            let evicted = self.cache.swap_remove_front(victim as usize).unwrap();
            self.free(evicted);
        }
        let entry = self.malloc(CACHE);
        self.cache.push_back(entry);
        self.free(temporary);
        for (stack, period) in program.leaks {
            if random.below(*period) == 0 {
                self.malloc(*stack);
                *self.leaked.entry(*stack).or_default() += 1.0;
            }
        }
    }

    fn run(program: &Program, seed: u64) -> Self {
        let (mut simulation, mut random) = (Self::default(), Random(seed));
        (0..program.cache_entries).for_each(|_| simulation.round(program, &mut random, false));
        for _ in 0..25 {
            for (is_open, rounds) in [(true, 1000 + random.below(1000)), (false, 5000 + random.below(10_000))]
            {
                (0..rounds).for_each(|_| simulation.round(program, &mut random, is_open));
            }
        }
        simulation
    }
}

#[test]
fn one_leaked_block_in_a_thousand_is_told_from_a_cache_and_a_temporary_of_its_size() {
    for (cache_entries, evicts_at_random) in [(100, false), (30_000, false), (100, true), (30_000, true)] {
        for seed in 0..10 {
            let shares =
                Simulation::run(&Program { cache_entries, evicts_at_random, leaks: &[(LEAK, 500)] }, seed)
                    .estimator
                    .shares();
            let leak = shares.iter().find(|share| share.stack == LEAK);
            assert!(
                leak.is_some_and(|leak| leak.value > 0.9 && leak.low > 0.5),
                "{cache_entries}, seed {seed}: {shares:?}"
            );
        }
    }
}

#[test]
fn a_site_that_keeps_one_in_a_thousand_of_its_own_blocks_is_found() {
    let program = Program { cache_entries: 30_000, evicts_at_random: false, leaks: &[(TEMPORARY, 500)] };
    let shares = Simulation::run(&program, 1).estimator.shares();
    assert!(matches!(shares[..], [Share { stack: TEMPORARY, .. }]), "{shares:?}");
}

#[test]
fn without_a_leak_no_site_is_sure_of_any_share() {
    for seed in 0..10 {
        let program = Program { cache_entries: 30_000, evicts_at_random: seed % 2 == 0, leaks: &[] };
        let shares = Simulation::run(&program, seed).estimator.shares();
        assert!(shares.iter().all(|share| share.low == 0.0), "seed {seed}: {shares:?}");
    }
}

#[test]
fn the_interval_covers_the_truth_about_95_times_in_100() {
    let program =
        Program { cache_entries: 5000, evicts_at_random: true, leaks: &[(LEAK, 100), (SECOND_LEAK, 300)] };
    let covers = |seed: &u64| {
        let simulation = Simulation::run(&program, *seed);
        let truth = simulation.leaked[&LEAK] / simulation.leaked.values().sum::<f64>();
        simulation
            .estimator
            .shares()
            .iter()
            .any(|share| share.stack == LEAK && (share.low..=share.high).contains(&truth))
    };
    let covered = (0..400).filter(covers).count();
    assert!((372..=396).contains(&covered), "{covered} of 400");
}

#[test]
fn a_cache_whose_every_chunk_the_leak_takes_before_the_next_window_is_told_by_its_balance() {
    for seed in 0..10 {
        let program = Program { cache_entries: 2100, evicts_at_random: false, leaks: &[(LEAK, 2)] };
        let shares = Simulation::run(&program, seed).estimator.shares();
        assert!(
            shares.iter().any(|share| share.stack == LEAK && share.value > 0.9),
            "seed {seed}: {shares:?}"
        );
    }
}

#[test]
fn a_filling_cache_that_loses_a_few_blocks_is_not_passed_over_for_a_tiny_site() {
    let (mut estimator, by) = (Estimator::default(), |stack| By { tid: Tid(1), stack: StackId(stack) });
    for window in 1..=4 {
        estimator.open(Time(window));
        for block in 0..[5, 1, 1, 5][window as usize - 1] {
            estimator.allocated(Time(window), Address(window << 24 | block << 20), 65_536, by(1));
        }
        estimator.allocated(Time(window), Address(window << 8), 100, by(2));
        (0..if window == 4 { 3 } else { 0 })
            .for_each(|block| estimator.freed(Address(1 << 24 | block << 20), 65_552));
        estimator.close(Time(window));
    }
    let shares = estimator.shares();
    assert!(shares[0].stack == StackId(1) && shares[0].value > 0.99 && shares[1].low == 0.0, "{shares:?}");
}

#[test]
fn nested_temporaries_that_a_window_cuts_off_are_no_survivors() {
    let (mut estimator, by) = (Estimator::default(), |stack| By { tid: Tid(1), stack });
    for window in 1..=4 {
        let address = |round: u64, block: u64| Address(window << 24 | round << 12 | block << 8);
        estimator.open(Time(window));
        for round in 0..10 {
            estimator.allocated(Time(window), address(round, 0), 64, by(LEAK));
            (1..=3).for_each(|block| {
                estimator.allocated(Time(window), address(round, block), 64, by(TEMPORARY))
            });
            let freed = if round < 9 { 3 } else { 1 };
            (1..=3).rev().take(freed).for_each(|block| estimator.freed(address(round, block), 80));
        }
        estimator.close(Time(window));
    }
    let shares = estimator.shares();
    assert!(matches!(shares[..], [Share { stack: LEAK, .. }]), "{shares:?}");
}
