//! Decides which processes of a group or a job get probes: all of a small one, and otherwise those that grow.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::Collector;
use super::scout::{Member, Scope, Scout};
use crate::host::group::Group;
use crate::host::{Process, load};
use crate::ids::{JobId, Pid, ProcessId};
use crate::ledger::{Snapshot, Time};
use crate::probes::monotonic_ns;

const SMALL_GROUP: usize = 16;
pub const MAX_TRACED: usize = 128;
/// Attaching holds up the records of the processes that are traced already.
const ATTACHING_PER_LOOK: Duration = Duration::from_millis(300);
/// A child that came with its parent's probes loses them if it has not grown by then.
const PROBATION_MS: u64 = 10_000;
/// A process that has not grown for so long has its heap probes rested, and may lose its place to another.
const QUIET_MS: u64 = 120_000;
const SHORTEST_PAUSE: Duration = Duration::from_millis(250);
const USUAL_PAUSE: Duration = Duration::from_secs(2);
const LOOKS_PER_TRACE: u32 = 24;
/// How many times its own length a look is followed by rest.
const REST: u32 = 100;
/// A group can be empty for a moment between two steps of a job.
const LONGEST_EMPTINESS: Duration = Duration::from_secs(5);

pub struct Audit {
    scout: Scout,
    began: Instant,
    /// Missing if a look is due at once.
    next: Option<Instant>,
    /// When it last had a process.
    occupied: Option<Instant>,
    ends_when_empty: bool,
}

impl Audit {
    pub fn is_over(&self) -> bool {
        let is_long_empty = self.occupied.is_some_and(|time| time.elapsed() > LONGEST_EMPTINESS);
        self.scout.members.is_empty()
            && match self.scout.scope {
                Scope::Group(_) => self.ends_when_empty && is_long_empty,
                Scope::Descendants => self.next.is_some(),
            }
    }

    /// When the last traced process has ended, a look tells whether any descendant is left.
    pub fn note_end(&mut self, pid: Pid, was_last: bool) {
        self.scout.dismiss(pid);
        self.next.take_if(|_| was_last && self.scout.scope == Scope::Descendants);
    }

    pub fn add_news(&mut self, snapshot: &mut Snapshot) {
        // The scout can find a process before the record of its fork is handled.
        snapshot.processes.iter().for_each(|process| self.scout.hand_over(process.id.pid));
        snapshot.processes.append(&mut self.scout.news);
        snapshot.replaced.append(&mut self.scout.replaced);
        snapshot.oom_kills = self.scout.oom_kills;
    }
}

impl Collector {
    /// Starts watching a group, and gives the number of its processes.
    pub fn audit(&mut self, group: Group, ends_when_empty: bool) -> usize {
        let ends_when_empty = ends_when_empty && group != Group::All;
        self.watch(Scout::new(Scope::Group(group), Vec::new()), ends_when_empty)
    }

    /// Starts watching the descendants of the targets, and gives the number of all their processes. `left_out` are not
    /// followed, nor are their descendants.
    pub fn cover_descendants(&mut self, left_out: Vec<Pid>) -> usize {
        self.watch(Scout::new(Scope::Descendants, left_out), true)
    }

    fn watch(&mut self, scout: Scout, ends_when_empty: bool) -> usize {
        self.audit =
            Some(Audit { scout, began: Instant::now(), next: None, occupied: None, ends_when_empty });
        self.look(false);
        self.audit.as_ref().map_or(0, |audit| audit.scout.members.len())
    }

    /// Looks at the group, if that is due.
    pub(super) fn look(&mut self, is_last: bool) {
        let is_due = |audit: &mut Audit| is_last || audit.next.is_none_or(|next| next <= Instant::now());
        let Some(mut audit) = self.audit.take_if(is_due) else { return };
        let (began, time) = (load::thread_time(), self.time(monotonic_ns()));
        let traced: FxHashMap<Pid, JobId> =
            self.processes.iter().map(|(id, tracked)| (id.pid, tracked.job)).collect();
        let jobs = traced.clone().into_iter().chain(self.probes.dormant());
        let jobs = jobs.map(|(pid, job)| (pid, (job, self.jobs.target_of(job)))).collect();
        let renewed = audit.scout.look(time, &traced, jobs, is_last);
        let cost = load::thread_time() - began;
        if audit.occupied.is_none() {
            audit.scout.members.values_mut().for_each(|member| member.is_new = false);
        }
        if !self.probes.are_loaded() {
            renewed.into_iter().for_each(|pid| self.release(&mut audit.scout, pid, time));
        }
        if !is_last {
            self.choose(&mut audit.scout, time, audit.occupied.is_none());
        }
        if audit.scout.scope == Scope::Descendants {
            self.measure_jobs(&mut audit.scout, self.time(monotonic_ns()), is_last);
        } else if self.processes.is_empty() {
            self.probes.rest();
        }
        let (now, usual) = (Instant::now(), audit.began.elapsed() / LOOKS_PER_TRACE);
        // The first looks cost the most, and a trend needs its points.
        let rest = (cost * REST).min(audit.began.elapsed() / 2);
        audit.next = Some(now + usual.clamp(SHORTEST_PAUSE, USUAL_PAUSE).max(rest));
        audit.occupied = if audit.scout.members.is_empty() { audit.occupied } else { Some(now) };
        self.audit = Some(audit);
    }

    fn choose(&mut self, scout: &mut Scout, time: Time, is_first: bool) {
        let (is_machine, is_job) =
            (scout.scope == Scope::Group(Group::All), scout.scope == Scope::Descendants);
        let is_small = !is_machine && scout.members.len() <= SMALL_GROUP;
        // A job's new process that was not traced from its start may be one of a stream.
        let is_lasting = |member: &Member| !is_job || is_first || member.looks > 0;
        let is_quiet = |rose: Time| time.0 > rose.0 + QUIET_MS;
        let mut wanted: Vec<_> = scout
            .members
            .values()
            .filter(|member| {
                !member.is_traced
                    && !member.is_refused
                    && ((is_small && is_lasting(member)) || (member.has_grown() && !is_quiet(member.rose)))
            })
            .map(|member| (Reverse(member.gain()), member.process.pid))
            .collect();
        wanted.sort();

        let mut excess = (self.processes.len() + wanted.len()).saturating_sub(MAX_TRACED);
        for id in self.processes.keys().copied().collect::<Vec<ProcessId>>() {
            let Some(member) = scout.members.get(&id.pid).filter(|_| !self.jobs.named.contains(&id.pid))
            else {
                continue;
            };
            let is_idle = !member.has_grown() && member.age_ms(time) > PROBATION_MS && is_machine;
            if is_idle || (excess > 0 && !is_small && is_quiet(member.rose)) {
                excess = excess.saturating_sub(1);
                self.release(scout, id.pid, time);
            } else if let Some(tracked) = self.processes.get_mut(&id) {
                tracked.budget.is_resting = !is_small && is_quiet(member.rose);
            }
        }

        let began = Instant::now();
        for (_, pid) in wanted {
            if self.processes.len() >= MAX_TRACED
                || (began.elapsed() > ATTACHING_PER_LOOK && !(is_job && is_first))
            {
                break;
            }
            let job = scout.members.get(&pid).and_then(|member| member.job);
            let job = job.filter(|job| self.jobs.all.contains_key(job)).unwrap_or_else(|| self.new_job(None));
            match Process::for_tracing(pid).and_then(|process| self.attach_within(job, process)) {
                Ok(id) => {
                    if let (Some(tracked), Some(member)) =
                        (self.processes.get_mut(&id), scout.members.get(&pid))
                    {
                        tracked.census.labels.extend(member.labels().clone());
                        self.jobs.kin.entry(id).and_modify(|kin| kin.is_late = is_job && member.is_new);
                    }
                    self.probe_heap(id);
                    scout.hand_over(pid);
                }
                Err(error) => {
                    log::debug!("cannot trace pid {pid}: {error:#}");
                    scout.members.entry(pid).and_modify(|member| member.is_refused = true);
                }
            }
        }
    }

    /// Takes the probes off a process, which is only watched from now on.
    fn release(&mut self, scout: &mut Scout, pid: Pid, time: Time) {
        if let Some(&id) = self.processes.keys().find(|id| id.pid == pid) {
            self.probes.unfollow(id);
            self.close_budget(id);
            self.remove(id);
            self.ledger.forget(id);
            self.strangers.insert(id);
            scout.restart(pid, time);
        }
    }
}
