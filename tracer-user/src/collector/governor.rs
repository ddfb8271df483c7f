//! Decides when one process's heap probes are on, so that their cost stays within a budget. It has no clock and
//! does no I/O.
//!
//! The budget fills a bucket of time, and each probe hit takes from it. The probes stay on until the bucket is
//! empty, and come back when it holds a random amount. A quiet process never empties it and is traced without a
//! break; a busy one gets short windows at times that no periodic workload can follow.

/// The meters miss what a trap does to the target's caches, so only this share of the budget is spent.
pub const MARGIN: f64 = 0.75;
/// The heap probes get this share whatever the rest costs, or a busy process would get no heap sites at all.
const LEAST_HEAP_SHARE: f64 = 0.2;
const FAULT_SHARE: f64 = 0.3;
/// Attaching and detaching take a few milliseconds, which a shorter window would not be worth.
pub const WINDOW_NS: f64 = 16e6;
/// The bucket holds the budget of this much time, for the spikes of a quiet process.
const SAVINGS_NS: f64 = 3e9;
const MAX_FAULT_MASK: u32 = 255;

/// What a process has cost since it was last asked, in nanoseconds of one thread's time.
#[derive(Clone, Copy, Debug, Default)]
pub struct Spending {
    pub elapsed: f64,
    pub heap: f64,
    pub recorded_faults: f64,
    /// What cannot be avoided: the toll on system calls and faults, and a collector that takes the target's CPU.
    pub toll: f64,
}

impl Spending {
    pub fn cost(&self) -> f64 {
        self.heap + self.recorded_faults + self.toll
    }
}

pub struct Governor {
    /// The share of the time that may be spent. Infinite if every event is to be recorded.
    budget: f64,
    /// The part of that which its job gives it.
    pub share: f64,
    bucket: f64,
    /// How far the bucket may be overdrawn. A new process has saved nothing, and may never need to.
    loan: f64,
    fault_bucket: f64,
    pub fault_mask: u32,
    pub is_open: bool,
    /// What the probes cost after a window has ended, until they are gone: last time, and this time so far.
    tail: f64,
    running_tail: f64,
    /// What the last attach cost.
    attach: f64,
    /// The windows to wait for before opening, between a half and one and a half.
    patience: f64,
    pub total: Spending,
    total_income: f64,
    pub open_ns: f64,
}

impl Governor {
    pub fn new(budget: Option<f64>, gets_loan: bool) -> Self {
        Self {
            budget: budget.map_or(f64::INFINITY, |budget| budget * MARGIN),
            share: 1.0,
            attach: 0.0,
            total_income: 0.0,
            bucket: 0.0,
            loan: WINDOW_NS,
            fault_bucket: WINDOW_NS / 2.0,
            fault_mask: 0,
            is_open: gets_loan || budget.is_none(),
            tail: 0.0,
            running_tail: 0.0,
            patience: 1.0,
            total: Spending::default(),
            open_ns: 0.0,
        }
    }

    pub fn account(&mut self, spent: Spending) {
        self.total.elapsed += spent.elapsed;
        self.total.heap += spent.heap;
        self.total.recorded_faults += spent.recorded_faults;
        self.total.toll += spent.toll;
        self.open_ns += if self.is_open { spent.elapsed } else { 0.0 };
        if self.budget.is_infinite() {
            return;
        }
        self.running_tail += if self.is_open { 0.0 } else { spent.heap };
        let income = self.budget * self.share * spent.elapsed;
        self.total_income += income;
        let for_heap = (income - spent.toll - spent.recorded_faults).max(income * LEAST_HEAP_SHARE);
        self.bucket = (self.bucket + for_heap - spent.heap).min((self.budget * SAVINGS_NS).max(self.price()));

        let for_faults = income * FAULT_SHARE;
        self.fault_bucket = (self.fault_bucket + for_faults - spent.recorded_faults).min(WINDOW_NS);
        let cost_of_all = spent.recorded_faults * f64::from(self.fault_mask + 1);
        // Enough to last through the next period of this length, if it is like this one.
        let affordable = (for_faults + self.fault_bucket / 4.0).max(for_faults / 2.0);
        let period = (cost_of_all / affordable.max(1.0)).ceil().clamp(1.0, f64::from(MAX_FAULT_MASK + 1));
        self.fault_mask = (period as u32).next_power_of_two() - 1;
    }

    /// What the bucket must hold for a window to open. Where attaching or detaching is slow, windows are longer and fewer.
    fn price(&self) -> f64 {
        let tail = if self.is_open { self.tail } else { self.running_tail } + self.attach;
        self.patience * WINDOW_NS.max(tail) + tail
    }

    pub fn has_budget(&self) -> bool {
        self.budget.is_finite()
    }

    pub fn should_open(&self) -> bool {
        !self.is_open && (self.budget.is_infinite() || self.bucket >= self.price())
    }

    pub fn open(&mut self) {
        (self.is_open, self.tail, self.running_tail, self.loan) = (true, self.running_tail, 0.0, 0.0);
    }

    pub fn pay_for_attach(&mut self, ns: f64) {
        self.attach = ns;
        self.bucket -= ns;
        self.total.heap += ns;
    }

    /// `random` is between zero and one.
    pub fn close(&mut self, random: f64) {
        (self.is_open, self.patience) = (false, 0.5 + random);
    }

    /// How much more the open window may cost.
    pub fn allowance(&self) -> f64 {
        if self.budget.is_infinite() { f64::INFINITY } else { (self.bucket + self.loan - self.tail).max(0.0) }
    }

    /// Gives up what has been saved, because the collector has fallen behind.
    pub fn back_off(&mut self) {
        if self.budget.is_finite() {
            (self.bucket, self.loan, self.fault_bucket) =
                (self.bucket.min(0.0), 0.0, self.fault_bucket.min(0.0));
        }
    }

    /// What it has spent and not earned. Faults and system calls are recorded in full for only about a window, and a
    /// toll beyond that is nothing that its job could save.
    pub fn debt(&self) -> f64 {
        (self.total.cost() - self.total_income).clamp(0.0, WINDOW_NS).max(-self.bucket)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: f64 = 1e6;

    /// Runs for `seconds` a process that loses the share `load(second)` of its time while it has probes, which
    /// stay for `tail_steps` after each window. Gives whether the window was open at each step.
    fn run(governor: &mut Governor, seconds: f64, tail_steps: u32, load: impl Fn(f64) -> f64) -> Vec<bool> {
        let mut tail_left = 0;
        let step = |index: u32| {
            if governor.should_open() {
                governor.open();
                governor.pay_for_attach(0.4e6);
            }
            let heap =
                if governor.is_open || tail_left > 0 { load(f64::from(index) / 1e3) * STEP } else { 0.0 };
            let is_spent = governor.is_open && heap > governor.allowance();
            tail_left = if is_spent { tail_steps } else { tail_left.saturating_sub(1) };
            governor.account(Spending { elapsed: STEP, heap, ..Spending::default() });
            if is_spent {
                governor.close(f64::from(index * 7919 % 1000) / 1e3);
            }
            governor.is_open
        };
        (0..(seconds * 1e3) as u32).map(step).collect()
    }

    fn overhead(governor: &Governor) -> f64 {
        (governor.total.heap + governor.total.recorded_faults) / governor.total.elapsed
    }

    #[test]
    fn a_quiet_process_is_traced_without_a_break() {
        assert!(!run(&mut Governor::new(Some(0.03), true), 60.0, 2, |_| 0.02).contains(&false));
    }

    #[test]
    fn the_budget_holds_at_any_load_from_the_first_second() {
        for (seconds, load) in [(1.0, 1.0), (3.0, 1.0), (60.0, 1.0), (60.0, 0.3), (60.0, 0.04)] {
            let mut governor = Governor::new(Some(0.03), true);
            run(&mut governor, seconds, 2, |_| load);
            assert!(
                (0.015..=0.03).contains(&overhead(&governor)),
                "{seconds} s at {load}: {}",
                overhead(&governor)
            );
        }
    }

    #[test]
    fn a_slow_detach_is_paid_for_with_fewer_windows() {
        let mut governor = Governor::new(Some(0.03), true);
        let open = run(&mut governor, 600.0, 250, |_| 1.0);
        assert!(overhead(&governor) <= 0.03 && open.iter().filter(|is_open| **is_open).count() > 5000);
    }

    #[test]
    fn it_follows_a_change_of_phase_both_ways() {
        let is_busy = |second| (10.0..20.0).contains(&second);
        let open =
            run(
                &mut Governor::new(Some(0.03), true),
                30.0,
                2,
                |second| if is_busy(second) { 1.0 } else { 0.001 },
            );
        let open_steps = |seconds: std::ops::Range<usize>| {
            open[seconds.start * 1000..seconds.end * 1000].iter().filter(|is| **is).count()
        };
        assert_eq!((open_steps(0..10), open_steps(22..30)), (10_000, 8000));
        assert!(open_steps(10..20) < 300);
    }

    #[test]
    fn a_storm_of_faults_is_sampled_until_it_is_over() {
        let mut governor = Governor::new(Some(0.03), true);
        let mut tick = |load: f64| {
            let recorded_faults = load * 40.0 * STEP / f64::from(governor.fault_mask + 1);
            governor.account(Spending { elapsed: 40.0 * STEP, recorded_faults, ..Spending::default() });
            (governor.fault_mask, overhead(&governor))
        };
        let (mask, cost) = (0..250).map(|_| tick(0.3)).last().unwrap();
        assert!(mask > 0 && cost < 0.01, "{mask} {cost}");
        assert_eq!(tick(0.0).0, 0);
    }
}
