//! Divides one budget among the processes of a job. It has no clock and does no I/O.
//!
//! Processes that run side by side each lose only their own time, so the job earns its budget once for each core
//! that it keeps busy. A new process starts on a loan. What it has not earned back at its end is the job's debt, and
//! while that is high, new processes are not traced from their start. Nor are there more loans until the stream of
//! new processes has paused: one that lasts earns its own windows.

use super::governor::{LEAST_HEAP_SHARE, MARGIN, WINDOW_NS};

/// Of one budget, this much is divided evenly, so that a nearly idle process has an income too.
const EVEN_PART: f64 = 0.25;
/// This much of the income goes to a debt.
const REPAYMENT: f64 = 0.5;
/// So many new processes in a burst are traced from their start.
const BIRTH_BURST: f64 = 16.0;
/// One more may be for each such amount of budget. Loading a program has each of its call sites unwound in full.
const BIRTH_NS: f64 = 5e6;

pub struct JobBudget {
    /// Infinite if every event is to be recorded.
    budget: f64,
    debt_ns: f64,
    /// The debts that it has taken over since the last pause.
    defaulted_ns: f64,
    births: f64,
    /// What all its processes have paid, and the time that this is a share of.
    pub cost_ns: f64,
    time_ns: f64,
}

impl JobBudget {
    pub fn new(budget: Option<f64>) -> Self {
        let budget = budget.map_or(f64::INFINITY, |budget| budget * MARGIN);
        Self { budget, debt_ns: 0.0, defaulted_ns: 0.0, births: BIRTH_BURST, cost_ns: 0.0, time_ns: 0.0 }
    }

    /// `loads` are the cores that each process has kept busy, `births` the processes that were born traced, and `toll`
    /// what the others have paid. It gives the share of a whole budget that each earns from now on.
    pub fn divide(&mut self, elapsed: f64, loads: &[f64], births: u64, toll: f64) -> Vec<f64> {
        let busy: f64 = loads.iter().map(|load| load.min(1.0)).sum();
        let mut width = busy.max(1.0);
        self.time_ns += elapsed * width;
        self.cost_ns += toll;
        if self.budget.is_finite() {
            width = (width - toll / (self.budget * elapsed)).max(width * LEAST_HEAP_SHARE);
            let income = self.budget * elapsed * width;
            self.births = (self.births - births as f64 + income / BIRTH_NS).min(BIRTH_BURST);
            self.debt_ns = (self.debt_ns - income * REPAYMENT).max(0.0);
            if self.births == BIRTH_BURST {
                self.defaulted_ns = self.debt_ns;
            }
            width *= if self.debt_ns > 0.0 { 1.0 - REPAYMENT } else { 1.0 };
        }
        let weight = |load: &f64| load.min(1.0) + EVEN_PART / loads.len() as f64;
        loads.iter().map(|load| (weight(load) * width / (busy + EVEN_PART)).min(1.0)).collect()
    }

    pub fn take_over(&mut self, debt_ns: f64) {
        if self.budget.is_finite() {
            self.debt_ns += debt_ns;
            self.defaulted_ns += debt_ns;
        }
    }

    pub fn can_lend(&self) -> bool {
        self.defaulted_ns < WINDOW_NS
    }

    /// How many more new processes may be traced from their start, if there is a limit.
    pub fn affordable_births(&self) -> Option<u64> {
        self.budget.is_finite().then_some(if self.debt_ns < WINDOW_NS { self.births as u64 } else { 0 })
    }

    pub fn time_share(&self) -> f64 {
        (self.cost_ns / self.time_ns.max(1.0)).min(1.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TICK: f64 = 40e6;

    fn shares(loads: &[f64]) -> Vec<f64> {
        JobBudget::new(Some(0.03)).divide(TICK, loads, 0, 0.0)
    }

    #[test]
    fn a_lone_process_has_the_whole_budget_and_so_has_each_of_many_busy_ones() {
        assert_eq!([shares(&[0.0]), shares(&[0.3]), shares(&[8.0])], [[1.0]; 3]);
        assert!(shares(&[1.0; 64]).iter().all(|share| *share > 0.999));
    }

    #[test]
    fn processes_that_take_turns_share_one_budget_and_the_busy_one_gets_most() {
        let shares = shares(&[0.0, 0.0, 0.9]);
        assert!((shares.iter().sum::<f64>() - 1.0).abs() < 1e-9 && shares[0] > 0.05 && shares[2] > 0.8);
    }

    #[test]
    fn the_toll_on_untraced_processes_comes_out_of_the_budget() {
        let share =
            |toll: f64| JobBudget::new(Some(0.03)).divide(TICK, &[0.0], 0, toll * 0.03 * MARGIN * TICK)[0];
        assert!((share(0.5) - 0.5).abs() < 1e-9 && share(3.0) == LEAST_HEAP_SHARE);
    }

    #[test]
    fn after_a_default_there_is_no_loan_until_the_stream_pauses() {
        let mut job = JobBudget::new(Some(0.03));
        job.divide(TICK, &[0.0], 16, 0.0);
        job.take_over(WINDOW_NS);
        for _ in 0..500 {
            job.divide(TICK, &[0.0], job.affordable_births().unwrap(), 0.0);
            assert!(!job.can_lend());
        }
        (0..100).for_each(|_| drop(job.divide(TICK, &[0.0], 0, 0.0)));
        assert!(job.can_lend());
    }

    #[test]
    fn a_stream_of_children_that_each_spend_their_loan_stays_within_the_budget() {
        let (mut job, mut spent, mut births, mut traced) = (JobBudget::new(Some(0.03)), 0.0, 0, 0);
        for _ in 0..1500 {
            spent += job.divide(TICK, &[0.1], births, 0.0)[0] * 0.03 * MARGIN * TICK;
            births = job.affordable_births().unwrap().min(1);
            job.take_over(births as f64 * WINDOW_NS);
            (spent, traced) = (spent + births as f64 * WINDOW_NS, traced + births);
        }
        assert!(spent / (1500.0 * TICK) < 0.024 && traced > 30, "{spent} {traced}");
    }
}
