//! Reads the probes' meters for the governors, and carries out what they decide.

use tracer_ebpf::tables::{Gate, Meter};

use super::Collector;
use super::governor::{Governor, Spending};
use crate::host::load::{self, Crowding};
use crate::ids::ProcessId;
use crate::ledger::{Change, Cost};
use crate::probes::monotonic_ns;

const TICK_NS: u64 = 40_000_000;
/// With many processes, ticks are this far apart for each.
const TICK_NS_EACH: u64 = 2_000_000;
/// The collector is behind when a record has waited this long.
const LAG_NS: u64 = 1_000_000_000;
/// A new process gets no loan while those that have ended still owe this much.
const MAX_DEBT_NS: f64 = 16e6;

/// For all processes together.
#[derive(Default)]
pub struct Treasury {
    /// Missing if every event is to be recorded.
    pub budget: Option<f64>,
    pub crowding: Crowding,
    ticked_ns: u64,
    /// Each of a stream of short-lived processes would otherwise spend a loan that it never pays back.
    debt_ns: f64,
}

/// For one process. It outlasts an exec.
pub struct Budget {
    pub governor: Governor,
    window: u64,
    meter: Meter,
    read_ns: u64,
    cpu_ns: u64,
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

    pub fn new_budget(&self) -> Budget {
        Budget {
            governor: Governor::new(self.budget, self.debt_ns < MAX_DEBT_NS),
            window: 1,
            meter: bytemuck::Zeroable::zeroed(),
            read_ns: monotonic_ns(),
            cpu_ns: 0,
            spread: 1.0,
            callers: rustc_hash::FxHashMap::default(),
            has_backed_off: false,
            is_resting: false,
        }
    }
}

impl Collector {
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
        self.treasury.debt_ns =
            (self.treasury.debt_ns - self.treasury.budget.unwrap_or(1.0) * elapsed as f64).max(0.0);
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
                self.update_heap(id, None);
                self.ledger.apply(id, self.time(now), Change::WindowOpened);
            } else if is_resting
                || (budget.meter.ended_window == budget.window && self.probes.losses().process_events > 0)
            {
                let window = budget.window;
                self.end_window(id, window, now);
            }
            self.set_gate(id);
        }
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

    /// Takes off the heap probes that have a budget, as nobody could when they had spent it.
    pub(super) fn stand_down(&mut self) {
        let budgeted = self.processes.iter().filter(|(_, tracked)| tracked.budget.governor.has_budget());
        for (id, window) in budgeted.map(|(id, tracked)| (*id, tracked.budget.window)).collect::<Vec<_>>() {
            self.end_window(id, window, monotonic_ns());
            self.set_gate(id);
        }
        self.probes.settle();
    }

    fn set_gate(&mut self, id: ProcessId) {
        let Some(tracked) = self.processes.get(&id) else { return };
        let Budget { governor, window, meter, spread, .. } = &tracked.budget;
        let gate = Gate {
            window: if governor.is_open { *window } else { 0 },
            limit_ns: meter.heap_ns.saturating_add((governor.allowance() * spread) as u64),
            hit_ns: self.probes.prices().hit_ns(tracked.code.is_single_stepped()),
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
        let elapsed = (now - std::mem::replace(&mut budget.read_ns, now)) as f64;
        let cpu_ns = load::cpu_ns(id.pid).unwrap_or(budget.cpu_ns);
        let load = cpu_ns.saturating_sub(std::mem::replace(&mut budget.cpu_ns, cpu_ns)) as f64 / elapsed;
        let busy_threads = load.max(1.0);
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
        budget.governor.account(Spending {
            elapsed,
            heap: since(|meter| meter.heap_ns) / budget.spread,
            recorded_faults: since(|meter| meter.fault_ns),
            toll: (toll + since(|meter| meter.syscall_ns)) / busy_threads
                + self.treasury.crowding.share() * elapsed * load.min(1.0),
        });
    }

    /// Tells the ledger what the trace has cost a process so far.
    pub(super) fn report_cost(&mut self, id: ProcessId) {
        self.read_meter(id);
        let Some(tracked) = self.processes.get(&id) else { return };
        let Budget { governor, has_backed_off, meter, .. } = &tracked.budget;
        let Spending { elapsed, heap, recorded_faults, toll } = governor.total;
        let share = |ns: f64| ((ns / elapsed.max(1.0)).min(1.0) * 1e4).round() / 1e4;
        let cost = Cost {
            time_share: share(heap + recorded_faults + toll),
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
        if let Some(tracked) = self.processes.get(&id) {
            self.treasury.debt_ns += tracked.budget.governor.debt();
            self.probes.remove_gate(id.pid);
        }
    }
}
