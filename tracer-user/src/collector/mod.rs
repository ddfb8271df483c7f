//! Joins the stages on one thread: records from the probes and readings of the host go into the ledger, and
//! snapshots come out.

mod audit;
mod budget;
mod code;
mod governor;
mod heap;
mod job_budget;
mod jobs;
mod languages;
mod lessons;
mod lifecycle;
mod modules;
mod patches;
mod records;
mod rounds;
mod scout;
mod syscalls;
mod thread_stacks;
mod tutor;

use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender};

use anyhow::{Context, Result};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::allocator::Custom;
use crate::host::{CensusTaker, Process, Root, group, limits, load};
use crate::ids::{JobId, Pid, ProcessId, StackId};
use crate::ledger::{Change, Filter, HeapProbes, Ledger, Losses, Snapshot, Start, Time};
use crate::probes::{Drain, Probes, Record, monotonic_ns};
use crate::runtimes::Watcher;
use crate::stacks::{RawStack, StackTable};
use audit::Audit;
use budget::{Budget, Treasury};
use code::{Code, NamedFile};
use heap::Heap;
use jobs::{Jobs, Kin};
use languages::Languages;
use lessons::Lessons;
use modules::Modules;
use rounds::{Round, Schedule};
use thread_stacks::ThreadStacks;

/// What the collector needs whatever it traces: the ring, the program, and room for stacks and pages.
const BASE_MEMORY: u64 = 64 << 20;
/// An entry of a hash table that has just doubled.
const BYTES_PER_BLOCK: u64 = 60;

/// A snapshot, with the stacks that it is the first to mention.
pub struct Update {
    pub snapshot: Snapshot,
    pub stacks: Vec<(StackId, Arc<RawStack>)>,
    /// How many records have been handled.
    pub records: u64,
}

pub enum Order {
    Stop,
    /// The collector answers once it can be left unattended, and waits until the channel is closed.
    Pause(SyncSender<()>),
}

/// What the collector keeps for a live process, beside the ledger's entry.
struct Tracked {
    code: Code,
    heap: Heap,
    languages: Languages,
    stacks: ThreadStacks,
    census: CensusTaker,
    budget: Budget,
    job: JobId,
}

impl Tracked {
    fn new(code: Code, lineage: u32, job: JobId, budget: Budget) -> Self {
        Self {
            languages: Languages::new(code.pid, lineage),
            code,
            heap: Heap::default(),
            stacks: ThreadStacks::default(),
            census: CensusTaker::default(),
            budget,
            job,
        }
    }
}

pub struct Collector {
    processes: FxHashMap<ProcessId, Tracked>,
    probes: Probes,
    ledger: Ledger,
    treasury: Treasury,
    jobs: Jobs,
    /// Watches the group, or the descendants of the targets.
    audit: Option<Audit>,
    max_blocks: usize,
    modules: Modules,
    /// The files of programs whose exec record is yet to come.
    programs: FxHashMap<ProcessId, NamedFile>,
    lessons: Lessons,
    watcher: Watcher,
    stacks: StackTable,
    sent_stacks: FxHashSet<StackId>,
    /// Processes that records have named and that cannot be found.
    strangers: FxHashSet<ProcessId>,
    began_ns: u64,
    records: u64,
    probe_gaps: u64,
}

impl Collector {
    /// `budget` is the share of its time that tracing may cost a process, if there is a bound.
    pub fn new(
        probes: Probes,
        budget: Option<f64>,
        max_memory: u64,
        allocators: Vec<Custom>,
        filter: Filter,
    ) -> Self {
        Self {
            processes: FxHashMap::default(),
            probes,
            ledger: Ledger::new(filter),
            treasury: Treasury::new(budget),
            max_blocks: (max_memory.saturating_sub(BASE_MEMORY).max(max_memory / 8) / BYTES_PER_BLOCK)
                as usize,
            jobs: Jobs::default(),
            audit: None,
            modules: Modules::new(allocators),
            programs: FxHashMap::default(),
            lessons: Lessons::default(),
            watcher: Watcher::default(),
            stacks: StackTable::new(),
            sent_stacks: FxHashSet::default(),
            strangers: FxHashSet::default(),
            began_ns: monotonic_ns(),
            records: 0,
            probe_gaps: 0,
        }
    }

    fn time(&self, ns: u64) -> Time {
        Time(ns.saturating_sub(self.began_ns) / 1_000_000)
    }

    /// Starts tracing a running process that the user has named.
    pub fn attach(&mut self, process: Process) -> Result<ProcessId> {
        let job_of =
            |pid| self.processes.iter().find(|(id, _)| id.pid == pid).map(|(_, tracked)| tracked.job);
        let job = group::lineage(process.pid).find_map(job_of).unwrap_or_else(|| self.new_job(Some(process)));
        self.jobs.named.insert(process.pid);
        self.attach_within(job, process)
    }

    fn attach_within(&mut self, job: JobId, process: Process) -> Result<ProcessId> {
        let mut tracked = self.inspect(process, job)?;
        tracked.census.files.add_open_files(process);
        // Before any event, so that nothing counts both as growth and as held from the start.
        let census = tracked.census.take(process, &tracked.code.root, &[], false);
        let mut census = census.context("it has already ended; choose a running process")?;
        crate::host::read_contexts([(process, &mut census)].into_iter());
        tracked.languages.survey(&mut tracked.code, &mut census, &mut self.watcher, &mut self.probes);
        let id = self.follow(process, &mut tracked)?;
        self.admit(id, monotonic_ns(), process.name(), Start::Attached, process.parent(), tracked);
        self.ledger.apply(id, self.time(monotonic_ns()), Change::Census(Box::new(census)));
        Ok(id)
    }

    /// Starts tracing a process that is held before its first instruction.
    pub fn attach_new(&mut self, process: Process) -> Result<ProcessId> {
        let job = self.new_job(Some(process));
        self.jobs.named.insert(process.pid);
        let mut tracked = self.inspect(process, job)?;
        let id = self.follow(process, &mut tracked)?;
        self.admit(
            id,
            monotonic_ns(),
            process.name(),
            Start::Executed { replacing: None },
            process.parent(),
            tracked,
        );
        Ok(id)
    }

    fn follow(&mut self, process: Process, tracked: &mut Tracked) -> Result<ProcessId> {
        let (id, lineage) = self.probes.follow(process.pid, tracked.job, |probes, lineage| {
            tracked.languages.lineage = lineage;
            tracked.languages.tell(probes);
        })?;
        if lineage != tracked.languages.lineage {
            self.probes.remove_runtimes(std::mem::replace(&mut tracked.languages.lineage, lineage));
        }
        Ok(id)
    }

    fn inspect(&mut self, process: Process, job: JobId) -> Result<Tracked> {
        let root = process.root().map_err(|error| match Process::find(process.pid) {
            Some(_) => anyhow::anyhow!(
                "cannot open its root: {}; leakbpf doctor tells which rights are missing",
                crate::os_reason(&error)
            ),
            None => anyhow::anyhow!("it has already ended; choose a running process"),
        })?;
        let budget = self.new_budget(job, monotonic_ns(), load::cpu_ns(process.pid).unwrap_or(0));
        let mut tracked =
            Tracked::new(Code::new(process.pid, monotonic_ns(), Arc::new(root)), 0, job, budget);
        tracked.code.reread(&mut self.modules);
        tracked.census.allocator_inode = tracked.code.glibc_inode();
        tracked.languages.start(&tracked.code);
        Ok(tracked)
    }

    fn admit(
        &mut self,
        id: ProcessId,
        at_ns: u64,
        name: String,
        start: Start,
        parent: Option<Pid>,
        tracked: Tracked,
    ) {
        self.jobs.kin.insert(id, Kin { job: tracked.job, parent, is_late: false });
        self.ledger.start(id, self.time(at_ns), name, start);
        self.processes.insert(id, tracked);
        self.start_budget(id, at_ns);
    }

    /// Puts probes on the allocators that a process has mapped by now, and tells how that went.
    pub fn probe_heap(&mut self, id: ProcessId) -> HeapProbes {
        let Some(tracked) = self.processes.get_mut(&id) else { return HeapProbes::Off };
        tracked.code.reread(&mut self.modules);
        self.start_languages(id);
        self.update_heap(id, None)
    }

    fn start_languages(&mut self, id: ProcessId) {
        if let Some(Tracked { code, languages, .. }) = self.processes.get_mut(&id) {
            languages.catch_up(code, &mut self.probes);
        }
    }

    /// Takes a process out, and with the last of a lineage, what the probes know of that.
    fn remove(&mut self, id: ProcessId) -> Option<Tracked> {
        let tracked = self.processes.remove(&id)?;
        if self.processes.values().all(|other| other.languages.lineage != tracked.languages.lineage) {
            self.probes.remove_runtimes(tracked.languages.lineage);
        }
        Some(tracked)
    }

    pub fn unmatched_allocators(&self) -> impl Iterator<Item = &Custom> {
        self.modules.unmatched()
    }

    /// `needed_ns` is when the process could first call its newest allocator, if that was during the trace.
    fn update_heap(&mut self, id: ProcessId, needed_ns: Option<u64>) -> HeapProbes {
        let state = self.attaching(id, |Tracked { census, heap, code, budget, .. }, probes| {
            census.allocator_inode = code.glibc_inode();
            heap.update(probes, code, needed_ns, budget.open_window())
        });
        let Some(state) = state else { return HeapProbes::Off };
        self.ledger.apply(id, self.time(monotonic_ns()), Change::HeapProbes(state.clone()));
        state
    }

    /// Handles the records that are waiting. Until their stacks have been seen, the probes send much more.
    pub fn catch_up(&mut self, drain: &mut Drain) {
        for bytes in drain.waiting().into_iter().flatten() {
            Record::decode(&bytes).into_iter().for_each(|(header, record)| self.handle(header, record));
        }
    }

    /// Runs until it is told to stop or the last process has ended. The last update is the final state.
    pub fn run(mut self, drain: &mut Drain, orders: &Receiver<Order>, mut send: impl FnMut(Update)) {
        limits::prefer_this_thread();
        send(self.update(monotonic_ns(), false));
        let mut schedule = Schedule::new();
        let mut round: Option<Round> = None;
        let (mut handled_ns, mut is_stopping) = (monotonic_ns(), false);
        while let Some(mut batch) = drain.next() {
            self.probes.check_keeper();
            // A round's readings wait until every record from before them is in the ledger.
            let mut close_round = |collector: &mut Self, round: &mut Option<Round>, reached_ns: u64| {
                if let Some(at_ns) = collector.probes.take_interruption(reached_ns) {
                    collector.break_windows(at_ns);
                }
                let Some(due) = round.take_if(|round| round.began_ns <= reached_ns) else { return false };
                let is_last = due.is_last;
                send(collector.close(due, &mut schedule));
                is_last
            };
            for bytes in &mut batch {
                let Some((header, record)) = Record::decode(&bytes) else { continue };
                if close_round(&mut self, &mut round, header.time_ns) {
                    return;
                }
                handled_ns = header.time_ns;
                self.handle(header, record);
            }
            if close_round(&mut self, &mut round, batch.complete_until_ns.unwrap_or(0)) {
                return;
            }
            for order in orders.try_iter() {
                match order {
                    Order::Stop => is_stopping = true,
                    Order::Pause(asker) => {
                        self.break_windows(monotonic_ns());
                        self.probes.settle();
                        while asker.send(()).is_ok() {}
                    }
                }
            }
            self.govern(batch.complete_until_ns.unwrap_or(handled_ns));
            self.ledger.limit_blocks(self.max_blocks);
            if round.is_none() {
                self.look(is_stopping);
            }
            let is_over = self.processes.is_empty() && self.audit.as_ref().is_none_or(Audit::is_over);
            let is_last = is_stopping || is_over;
            if round.is_none() && (is_last || schedule.is_due(|| self.ledger.is_surging())) {
                round = Some(self.begin_round(drain, is_last));
            }
        }
    }

    fn update(&mut self, at_ns: u64, is_last: bool) -> Update {
        self.processes.keys().copied().collect::<Vec<_>>().into_iter().for_each(|id| self.report_cost(id));
        self.ledger.set_losses(Losses { probe_gaps: self.probe_gaps, ..self.probes.losses() });
        let mut snapshot = self.ledger.snapshot(self.time(at_ns), is_last);
        self.jobs.add_news(&mut snapshot);
        self.jobs.kin.retain(|id, _| self.processes.contains_key(id));
        self.audit.iter_mut().for_each(|audit| audit.add_news(&mut snapshot));
        let sites = snapshot.processes.iter().flat_map(|process| &process.sites);
        let mentioned = sites.flat_map(|site| [Some(site.id.stack), site.held.touched_by]).flatten();
        let faults = snapshot.processes.iter().flat_map(|process| &process.faults);
        let mentioned = mentioned.chain(faults.map(|((stack, _), _)| *stack));
        let stacks =
            mentioned.filter(|id| self.sent_stacks.insert(*id)).map(|id| (id, self.stacks.get(id).clone()));
        Update { stacks: stacks.collect(), snapshot, records: self.records }
    }
}

/// A process's root directory, or else `inherited`.
fn root_of(pid: Pid, inherited: Option<Arc<Root>>) -> Option<Arc<Root>> {
    Root::of(pid).ok().map(Arc::new).or(inherited)
}
