//! Reads the probes' meters for the governors, and carries out what they decide.

use tracer_ebpf::tables::{Gate, Meter};

use super::governor::{Governor, Spending, WINDOW_NS};
use super::{Collector, Tracked};
use crate::host::load::{self, Crowding};
use crate::ids::{JobId, ProcessId};
use crate::ledger::{Change, Cost};
use crate::probes::{Effort, Probes, monotonic_ns};

const TICK_NS: u64 = 40_000_000;
/// With many processes, ticks are this far apart for each.
const TICK_NS_EACH: u64 = 2_000_000;
/// The collector is behind when a record has waited this long.
const LAG_NS: u64 = 1_000_000_000;

/// For all processes together.
#[derive(Default)]
pub struct Treasury {
    /// Missing if every event is to be recorded.
    pub budget: Option<f64>,
    pub crowding: Crowding,
    ticked_ns: u64,
    /// Of the latest attach to any process. It grows with the number of processes on the machine.
    effort: Effort,
}

/// For one process. It outlasts an exec.
pub struct Budget {
    pub governor: Governor,
    window: u64,
    meter: Meter,
    read_ns: u64,
    cpu_ns: u64,
    /// The cores that it has kept busy lately.
    pub load: f64,
    /// Among how many threads the cost is spread.
    spread: f64,
    /// The threads that have allocated since the last reading, with how often.
    pub callers: rustc_hash::FxHashMap<u32, u32>,
    has_backed_off: bool,
    /// It has long stopped growing, and gets no windows.
    pub is_resting: bool,
}

impl Treasury {
    pub fn new(budget: Option<f64>) -> Self {
        Self { budget, ticked_ns: monotonic_ns(), ..Self::default() }
    }
}

impl Budget {
    pub fn open_window(&self) -> Option<u64> {
        self.governor.is_open.then_some(self.window)
    }
}

impl Collector {
    /// `since_ns` is when its meter began to run, and `cpu_ns` its CPU time then.
    pub(super) fn new_budget(&self, job: JobId, since_ns: u64, cpu_ns: u64) -> Budget {
        let Treasury { budget, effort, .. } = self.treasury;
        let gets_loan = (effort.cpu_ns as f64) < WINDOW_NS
            && self.jobs.all.get(&job).is_some_and(|job| job.budget.can_lend());
        Budget {
            governor: Governor::new(budget, gets_loan),
            window: 1,
            meter: Meter::ZERO,
            read_ns: since_ns,
            cpu_ns,
            load: 0.0,
            spread: 1.0,
            callers: rustc_hash::FxHashMap::default(),
            has_backed_off: false,
            is_resting: false,
        }
    }

    /// Runs `attach`, with the probes told that a fork hands breakpoints down, and pays for it.
    pub(super) fn attaching<T>(
        &mut self,
        id: ProcessId,
        attach: impl FnOnce(&mut Tracked, &mut Probes) -> T,
    ) -> Option<T> {
        let may_attach = self.processes.get(&id)?.budget.governor.is_open && self.probes.probes_heaps();
        self.write_gate(id, may_attach);
        let tracked = self.processes.get_mut(&id)?;
        let outcome = attach(tracked, &mut self.probes);
        let effort = std::mem::take(&mut tracked.heap.effort);
        if effort.wall_ns > 0 {
            self.treasury.effort = effort;
            tracked.budget.governor.pay_for_attach(effort.cpu_ns as f64);
            self.jobs.all.entry(tracked.job).and_modify(|job| job.budget.cost_ns += effort.cpu_ns as f64);
        }
        self.set_gate(id);
        Some(outcome)
    }

    /// Tells the probes and the ledger where a new process, or a new program in an old one, stands.
    pub(super) fn start_budget(&mut self, id: ProcessId, at_ns: u64) {
        let Some(tracked) = self.processes.get(&id) else { return };
        let is_open = tracked.budget.governor.is_open;
        self.set_gate(id);
        if self.treasury.budget.is_some() {
            self.ledger.apply(
                id,
                self.time(at_ns),
                if is_open { Change::WindowOpened } else { Change::WindowClosed },
            );
        }
    }

    /// `handled_ns` is the time of the latest record.
    pub(super) fn govern(&mut self, handled_ns: u64) {
        let now = monotonic_ns();
        let elapsed = now - self.treasury.ticked_ns;
        if elapsed < TICK_NS.max(TICK_NS_EACH * self.processes.len() as u64) {
            return;
        }
        self.treasury.ticked_ns = now;
        self.treasury.crowding.update();
        for id in self.processes.keys().copied().collect::<Vec<_>>() {
            self.read_meter(id);
            let Some(tracked) = self.processes.get_mut(&id) else { continue };
            let budget = &mut tracked.budget;
            if now.saturating_sub(handled_ns) > LAG_NS && self.treasury.budget.is_some() {
                budget.governor.back_off();
                budget.has_backed_off = true;
            }
            let is_resting = budget.is_resting && self.treasury.budget.is_some();
            if budget.governor.should_open() && !is_resting {
                budget.governor.open();
                budget.window += 1;
                self.ledger.apply(id, self.time(monotonic_ns()), Change::WindowOpened);
                self.update_heap(id, None);
            } else if is_resting
                || (budget.meter.ended_window == budget.window && self.probes.losses().process_events > 0)
            {
                let window = budget.window;
                self.end_window(id, window, now);
            }
            self.set_gate(id);
        }
        self.divide_budgets(elapsed as f64);
    }

    pub(super) fn end_window(&mut self, id: ProcessId, window: u64, at_ns: u64) {
        self.read_meter(id);
        let Some(tracked) = self.processes.get_mut(&id) else { return };
        if tracked.budget.governor.is_open && tracked.budget.window == window {
            tracked.budget.governor.close(crate::random::share());
            tracked.heap.detach();
            self.ledger.apply(id, self.time(at_ns), Change::WindowClosed);
        }
    }

    /// Ends a process's window early. Without a budget, the next begins at once, and the gap counts as a loss.
    pub(super) fn break_window(&mut self, id: ProcessId, at_ns: u64) {
        let Some(tracked) = self.processes.get(&id).filter(|tracked| tracked.heap.is_probed()) else {
            return;
        };
        self.probe_gaps += u64::from(!tracked.budget.governor.has_budget());
        self.end_window(id, tracked.budget.window, at_ns);
        self.set_gate(id);
    }

    pub(super) fn break_windows(&mut self, at_ns: u64) {
        self.processes
            .keys()
            .copied()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|id| self.break_window(id, at_ns));
    }

    fn set_gate(&mut self, id: ProcessId) {
        self.write_gate(id, false);
    }

    fn write_gate(&mut self, id: ProcessId, is_attaching: bool) {
        let Some(tracked) = self.processes.get(&id) else { return };
        let (Budget { governor, meter, spread, .. }, prices) = (&tracked.budget, self.probes.prices());
        // A child may do nothing but trap until the keeper has put its probes on and taken them off again.
        let fork_ns = u32::try_from(2 * self.treasury.effort.wall_ns).unwrap_or(u32::MAX).max(1);
        let gate = Gate {
            window: tracked.budget.open_window().unwrap_or(0),
            limit_ns: meter.heap_ns.saturating_add((governor.allowance() * spread) as u64),
            hit_ns: prices.hit_ns as u32,
            step_ns: prices.step_ns as u32,
            fork_ns: if is_attaching || tracked.heap.is_probed() { fork_ns } else { 0 },
            fault_mask: governor.fault_mask,
        };
        self.probes.set_gate(id.pid, gate);
    }

    fn read_meter(&mut self, id: ProcessId) {
        let (Some(tracked), Some(meter)) = (self.processes.get_mut(&id), self.probes.meter(id.pid)) else {
            return;
        };
        let (budget, now) = (&mut tracked.budget, monotonic_ns());
        let before = std::mem::replace(&mut budget.meter, meter);
        let elapsed = now.saturating_sub(std::mem::replace(&mut budget.read_ns, now)).max(1) as f64;
        let cpu_ns = load::cpu_ns(id.pid).unwrap_or(budget.cpu_ns);
        let load = cpu_ns.saturating_sub(std::mem::replace(&mut budget.cpu_ns, cpu_ns)) as f64 / elapsed;
        let busy_threads = load.max(1.0);
        budget.load = load;
        // Threads that run side by side each bear only their own hits. The busiest is what counts.
        if let Some(most) = budget.callers.values().max() {
            budget.spread =
                (f64::from(budget.callers.values().sum::<u32>()) / f64::from(*most)).min(busy_threads);
            budget.callers.clear();
        }

        let prices = self.probes.prices();
        let since = |counter: fn(&Meter) -> u64| counter(&meter).saturating_sub(counter(&before)) as f64;
        let toll =
            since(|meter| meter.syscalls) * prices.syscall_ns + since(|meter| meter.faults) * prices.fault_ns;
        let spent = Spending {
            elapsed,
            heap: since(|meter| meter.heap_ns) / budget.spread,
            recorded_faults: since(|meter| meter.fault_ns),
            toll: (toll + since(|meter| meter.syscall_ns)) / busy_threads
                + self.treasury.crowding.share() * elapsed * load.min(1.0),
        };
        budget.governor.account(spent);
        self.jobs.all.entry(tracked.job).and_modify(|job| job.budget.cost_ns += spent.cost());
    }

    /// Tells the ledger what the trace has cost a process so far.
    pub(super) fn report_cost(&mut self, id: ProcessId) {
        self.read_meter(id);
        let Some(tracked) = self.processes.get(&id) else { return };
        let Budget { governor, has_backed_off, meter, .. } = &tracked.budget;
        let Spending { elapsed, toll, .. } = governor.total;
        let share = |ns: f64| ((ns / elapsed.max(1.0)).min(1.0) * 1e4).round() / 1e4;
        let cost = Cost {
            time_share: share(governor.total.cost()),
            toll_share: share(toll),
            budget: self.treasury.budget,
            window_share: share(governor.open_ns),
            faults_per_record: (meter.faults as f64 / meter.recorded_faults.max(1) as f64).max(1.0),
            has_fallen_behind: *has_backed_off,
            is_at_memory_cap: false,
        };
        self.ledger.apply(id, self.time(monotonic_ns()), Change::Cost(cost));
    }

    pub(super) fn close_budget(&mut self, id: ProcessId) {
        self.report_cost(id);
        if let Some(Tracked { budget, job, .. }) = self.processes.get(&id) {
            self.jobs.all.entry(*job).and_modify(|job| job.budget.take_over(budget.governor.debt()));
            self.probes.remove_gate(id.pid);
        }
    }
}
