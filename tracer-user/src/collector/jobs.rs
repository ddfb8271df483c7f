//! Keeps each job's budget and its quota of new processes, and measures the jobs that the user has named.

use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};
use tracer_ebpf::tables::{JobMeter, Quota};

use super::Collector;
use super::audit::MAX_TRACED;
use super::job_budget::JobBudget;
use super::scout::Scout;
use crate::host::{Process, job_total, load};
use crate::ids::{JobId, Pid, ProcessId};
use crate::ledger::{JobSnapshot, Snapshot, Time};

/// Under a budget, the rest of the room is kept for processes that are seen to grow.
const MAX_TRACED_FROM_BIRTH: usize = 32;
/// A reading of the totals is followed by a rest: this many times its longest hold on a process's memory lock, and
/// a number of times its whole length that rises to this as the trace goes on.
const REST_AFTER_LOCK: u32 = 100;
const REST: std::ops::RangeInclusive<u32> = 4..=33;
const FEWEST_READINGS: u32 = 8;

pub struct Job {
    /// The process that the user has named, if it is one.
    pub target: Option<(Pid, String)>,
    pub budget: JobBudget,
    meter: JobMeter,
}

/// Where a process stands among the others.
#[derive(Clone, Copy)]
pub struct Kin {
    pub job: JobId,
    pub parent: Option<Pid>,
    /// It started during the trace, and was only watched at first.
    pub is_late: bool,
}

#[derive(Default)]
pub struct Jobs {
    pub all: FxHashMap<JobId, Job>,
    /// The targets. They stay traced whether or not they grow.
    pub named: FxHashSet<Pid>,
    last_id: u32,
    /// Of the traced processes, and of those that have ended since the last snapshot.
    pub kin: FxHashMap<ProcessId, Kin>,
    next_reading: Option<Instant>,
    news: Vec<JobSnapshot>,
}

impl Jobs {
    pub fn target_of(&self, job: JobId) -> Option<Pid> {
        Some(self.all.get(&job)?.target.as_ref()?.0)
    }

    /// Adds the totals, and says of each traced process whose it is.
    pub fn add_news(&mut self, snapshot: &mut Snapshot) {
        snapshot.jobs = std::mem::take(&mut self.news);
        for process in &mut snapshot.processes {
            if let Some(kin) = self.kin.get(&process.id) {
                (process.context.ppid, process.context.job) = (kin.parent, self.target_of(kin.job));
                process.context.is_traced_late = kin.is_late;
            }
        }
    }
}

impl Collector {
    pub(super) fn new_job(&mut self, target: Option<Process>) -> JobId {
        self.jobs.last_id += 1;
        let (id, budget) = (JobId(self.jobs.last_id), JobBudget::new(self.treasury.budget));
        let target = target.map(|process| (process.pid, process.name()));
        self.jobs.all.insert(id, Job { target, budget, meter: JobMeter::default() });
        self.set_quota(id);
        id
    }

    fn set_quota(&mut self, id: JobId) {
        let Some(Job { budget, meter, .. }) = self.jobs.all.get(&id) else { return };
        let (births, mut room) =
            (budget.affordable_births(), MAX_TRACED.saturating_sub(self.processes.len()));
        if births.is_some() {
            let members = self.processes.values().filter(|tracked| tracked.job == id).count();
            room = room.min(MAX_TRACED_FROM_BIRTH.saturating_sub(members));
        }
        let quota = Quota {
            births: meter.births.saturating_add(births.unwrap_or(u64::MAX)),
            live: meter.births.wrapping_sub(meter.deaths) as i64 + room as i64,
        };
        self.probes.set_quota(id, quota);
    }

    /// Gives each process its share of its job's budget for the next tick.
    pub(super) fn divide_budgets(&mut self, elapsed: f64) {
        let prices = self.probes.prices();
        for id in self.jobs.all.keys().copied().collect::<Vec<_>>() {
            let Some(job) = self.jobs.all.get_mut(&id) else { continue };
            let members = self.processes.values_mut().filter(|tracked| tracked.job == id);
            let members: Vec<_> = members.map(|tracked| &mut tracked.budget).collect();
            if members.is_empty() && job.target.is_none() {
                self.jobs.all.remove(&id);
                self.probes.remove_quota(id);
                continue;
            }
            let meter = self.probes.job_meter(id).unwrap_or(job.meter);
            let before = std::mem::replace(&mut job.meter, meter);
            let toll = (meter.syscalls - before.syscalls) as f64 * prices.syscall_ns
                + (meter.faults - before.faults) as f64 * prices.fault_ns;
            let loads: Vec<f64> = members.iter().map(|budget| budget.load).collect();
            let shares = job.budget.divide(elapsed, &loads, meter.births - before.births, toll);
            members.into_iter().zip(shares).for_each(|(budget, share)| budget.governor.share = share);
            self.set_quota(id);
        }
    }

    /// Reads the totals of the named jobs, if that is due.
    pub(super) fn measure_jobs(&mut self, scout: &mut Scout, time: Time, is_last: bool) {
        if !is_last && self.jobs.next_reading.is_some_and(|next| Instant::now() < next) {
            return;
        }
        let (began, mut longest_lock) = (load::thread_time(), Duration::ZERO);
        for (id, job) in &mut self.jobs.all {
            let Some((pid, name)) = &mut job.target else { continue };
            let members = scout.members.values().filter(|member| member.job == Some(*id));
            let processes: Vec<Process> = members.map(|member| member.process).collect();
            processes.iter().filter(|process| process.pid == *pid).for_each(|process| *name = process.name());
            let total = job_total::read(&processes);
            for (pid, bytes) in total.private {
                scout.members.entry(pid).and_modify(|member| member.note_private(bytes, time));
            }
            longest_lock = longest_lock.max(total.longest_lock);
            self.jobs.news.push(JobSnapshot {
                pid: *pid,
                name: name.clone(),
                time,
                processes: total.processes,
                resident: total.resident,
                committed: total.committed,
                has_descendants: job.meter.births + job.meter.dormant_deaths > 0
                    || processes.iter().any(|process| process.pid != *pid),
                time_share: job.budget.time_share(),
                untraced: job.meter.dormant_deaths,
            });
        }
        let cost = load::thread_time() - began;
        let rest =
            (Duration::from_millis(time.0) / FEWEST_READINGS).clamp(cost * *REST.start(), cost * *REST.end());
        self.jobs.next_reading = Some(Instant::now() + rest.max(longest_lock * REST_AFTER_LOCK));
    }
}
