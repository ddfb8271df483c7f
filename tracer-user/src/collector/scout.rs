//! Watches every process of a group or a job by its totals alone, and tells which of them grow.

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::host::group::{self, Gauge, Group};
use crate::host::{self, Process, labels};
use crate::ids::{JobId, Pid, ProcessId};
use crate::ledger::{
    Account, Breakdown, Census, Context, Cost, Counters, Ending, HeapProbes, ProcessSnapshot, Time,
};
use crate::probes::KEEPER_NAME;

/// A process grows if it has reached a new height at this many looks, and gained this much in all.
const RISES: u32 = 2;
const GAIN: u64 = 512 << 10;
/// A process outside the group is asked again at each of its first looks, and then at one in this many.
const YOUNG_LOOKS: u32 = 3;
const RECHECK: u32 = 16;
/// Processes that are found by then were there before the audit.
const FIRST_LOOK_MS: u64 = 200;
/// An unchanged process gets a point for its trend after a third of its age, within these bounds.
const SHORTEST_SILENCE_MS: u64 = 400;
const LONGEST_SILENCE_MS: u64 = 600_000;

#[derive(PartialEq)]
pub enum Scope {
    Group(Group),
    /// The processes that the user has named, and their descendants.
    Descendants,
}

/// For each process, its job and the process that the user has named for that.
pub type Membership = FxHashMap<Pid, (JobId, Option<Pid>)>;

pub struct Member {
    pub process: Process,
    pub job: Option<JobId>,
    gauge: Gauge,
    pages: u64,
    /// With the latest counters, and the time at which it was last told.
    snapshot: ProcessSnapshot,
    has_news: bool,
    pub looks: u32,
    stack_base: Option<u64>,
    /// Its size at its last deep fall, and the most since.
    lowest: u64,
    highest: u64,
    rises: u32,
    pub rose: Time,
    /// The collector has it, and tells of it.
    pub is_traced: bool,
    /// It was not there at the first look.
    pub is_new: bool,
    /// What it has not shared at the first reading and at most, and how often that has risen.
    private: Option<(u64, u64, u32)>,
    /// It cannot be traced.
    pub is_refused: bool,
}

pub struct Scout {
    pub scope: Scope,
    /// Without root, the user whose processes are watched.
    user: Option<u32>,
    excluded: FxHashSet<Pid>,
    /// Those of them whose descendants are excluded too.
    left_out: Vec<Pid>,
    pub members: BTreeMap<Pid, Member>,
    /// With how often each has been seen.
    outsiders: FxHashMap<Pid, u32>,
    /// Traced processes that have ended since the last look. They can still seem to be alive.
    dying: FxHashSet<Pid>,
    kills_at_start: u64,
    pub oom_kills: u64,
    /// What the next snapshot is to have.
    pub news: Vec<ProcessSnapshot>,
    pub replaced: Vec<ProcessId>,
}

fn size(counters: &Counters) -> u64 {
    counters.anonymous + counters.shared + counters.swap
}

fn breakdown(from: &Counters, to: &Counters) -> Breakdown {
    Breakdown {
        file_bytes: to.file as i64 - from.file as i64,
        shmem_bytes: to.shared as i64 - from.shared as i64,
        unexplained_bytes: to.anonymous as i64 - from.anonymous as i64,
        ..Breakdown::default()
    }
}

impl Member {
    fn new(process: Process, job: Option<(JobId, Option<Pid>)>, time: Time) -> Option<Self> {
        let (gauge, now) = (Gauge::open(process)?, process.counters()?);
        let snapshot = ProcessSnapshot {
            id: ProcessId { pid: process.pid, image: crate::random::word() as u32 },
            name: process.name(),
            started: time,
            time,
            ended: None,
            heap_probes: HeapProbes::Watched,
            cost: Cost::default(),
            account: Account {
                start: now,
                now,
                before: breakdown(&Counters::default(), &now),
                ..Account::default()
            },
            context: Context {
                labels: labels::of(process),
                start_ticks: process.start_ticks(),
                ppid: process.parent(),
                job: job.and_then(|(_, target)| target),
                ..Context::default()
            },
            threads: BTreeMap::new(),
            sites: Vec::new(),
            faults: Vec::new(),
        };
        let (pages, highest) = (gauge.read()?, size(&now));
        Some(Self {
            process,
            job: job.map(|(job, _)| job),
            gauge,
            pages,
            snapshot,
            has_news: true,
            looks: 0,
            stack_base: process.stack_base(),
            lowest: highest,
            highest,
            rises: 0,
            rose: time,
            is_traced: false,
            is_new: true,
            private: None,
            is_refused: false,
        })
    }

    /// `None` once it has ended.
    fn look(&mut self, time: Time) -> Option<()> {
        self.looks += 1;
        let pages = self.gauge.read()?;
        // A new process is often moved to its cgroup just after it has started.
        if (self.looks == 2 && self.snapshot.started.0 > FIRST_LOOK_MS) || self.looks.is_multiple_of(512) {
            self.snapshot.context.labels.extend(labels::of(self.process));
        }
        if std::mem::replace(&mut self.pages, pages) != pages {
            let has_grown = self.has_grown();
            let account = &mut self.snapshot.account;
            account.now = self.process.counters()?;
            account.growth = breakdown(&account.start, &account.now);
            if size(&account.now) > self.highest {
                (self.highest, self.rises, self.rose) = (size(&account.now), self.rises + 1, time);
            } else if size(&account.now) + GAIN.max(self.highest / 4) < self.highest {
                // A leak can start below an earlier peak. A process that has shown its growth stays a grower.
                self.highest = size(&account.now);
                self.lowest = self.highest.saturating_sub(if has_grown { GAIN } else { 0 });
            }
            self.snapshot.name = self.process.name();
            self.has_news = true;
        }
        Some(())
    }

    fn membership(&self) -> Option<(JobId, Option<Pid>)> {
        Some((self.job?, self.snapshot.context.job))
    }

    pub fn labels(&self) -> &labels::Labels {
        &self.snapshot.context.labels
    }

    pub fn gain(&self) -> u64 {
        self.highest - self.lowest
    }

    /// Pages that it copies on write leave its RSS as it is.
    pub fn note_private(&mut self, bytes: u64, time: Time) {
        let (_, highest, rises) = self.private.get_or_insert((bytes, bytes, 0));
        if bytes > *highest {
            (*highest, *rises, self.rose) = (bytes, *rises + 1, time);
        }
    }

    pub fn has_grown(&self) -> bool {
        let has_copied =
            self.private.is_some_and(|(first, highest, rises)| rises >= RISES && highest - first >= GAIN);
        has_copied || (self.rises >= RISES && self.gain() >= GAIN)
    }

    pub fn age_ms(&self, time: Time) -> u64 {
        time.0.saturating_sub(self.snapshot.started.0)
    }

    fn is_due(&self, time: Time) -> bool {
        let silence = (self.age_ms(time) / 3).clamp(SHORTEST_SILENCE_MS, LONGEST_SILENCE_MS);
        self.has_news || time.0 >= self.snapshot.time.0 + silence
    }
}

impl Scout {
    pub fn new(scope: Scope, left_out: Vec<Pid>) -> Self {
        let uid = nix::unistd::geteuid();
        // The shell or the job step that started the audit of a job is no part of the job's work.
        let own = if scope == Scope::Group(Group::All) {
            vec![Pid(std::process::id())]
        } else {
            group::lineage(Pid(std::process::id())).collect()
        };
        Self {
            scope,
            user: (!uid.is_root() && crate::probes::check_rights().is_err()).then_some(uid.as_raw()),
            excluded: own.into_iter().chain(left_out.iter().copied()).collect(),
            left_out,
            members: BTreeMap::new(),
            outsiders: FxHashMap::default(),
            dying: FxHashSet::default(),
            kills_at_start: group::oom_kills(),
            oom_kills: 0,
            news: Vec::new(),
            replaced: Vec::new(),
        }
    }

    /// `traced` are the pids that the collector has. It gives those that have become another program.
    pub fn look(
        &mut self,
        time: Time,
        traced: &FxHashMap<Pid, JobId>,
        jobs: Membership,
        is_last: bool,
    ) -> Vec<Pid> {
        let gone: Vec<Member> = self
            .members
            .extract_if(.., |_, member| member.look(time).is_none())
            .map(|(_, member)| member)
            .collect();
        self.bury(gone, time);
        // An exec changes its size too.
        let is_another = |member: &Member| {
            member.has_news && member.looks > 0 && member.process.stack_base() != member.stack_base
        };
        let is_dropped = |member: &Member| member.is_traced && !traced.contains_key(&member.process.pid);
        let renewed: Vec<Pid> = self
            .members
            .iter()
            .filter(|(_, member)| is_another(member) || is_dropped(member))
            .map(|(pid, _)| *pid)
            .collect();
        renewed.iter().for_each(|pid| self.restart(*pid, time));
        self.discover(time, jobs);
        traced.keys().for_each(|pid| self.hand_over(*pid));
        self.tell(time, is_last);
        renewed
    }

    fn bury(&mut self, gone: Vec<Member>, time: Time) {
        let kills = group::oom_kills().saturating_sub(self.kills_at_start);
        let new_kills = kills.saturating_sub(std::mem::replace(&mut self.oom_kills, kills)) as usize;
        // The kernel does not say whom it killed. That is plain only if every process is in view, and no other ended.
        let were_killed = gone.len() + self.dying.len() == new_kills
            && self.scope == Scope::Group(Group::All)
            && self.user.is_none()
            && group::is_initial_namespace();
        for member in gone.into_iter().filter(|member| !member.is_traced) {
            if were_killed || member.gain() >= GAIN {
                let ended = Some(if were_killed { Ending::OomKill } else { Ending::Unknown });
                self.news.push(ProcessSnapshot { time, ended, ..member.snapshot });
            } else {
                self.replaced.push(member.snapshot.id);
            }
        }
    }

    fn discover(&mut self, time: Time, mut jobs: Membership) {
        let (mut outsiders, mut due) = (FxHashMap::default(), Vec::new());
        let dying = std::mem::take(&mut self.dying);
        for pid in
            group::pids().into_iter().filter(|pid| !self.members.contains_key(pid) && !dying.contains(pid))
        {
            let seen = self.outsiders.get(&pid).copied().unwrap_or(0);
            let is_due = seen < YOUNG_LOOKS || seen.wrapping_add(pid.0).is_multiple_of(RECHECK);
            let is_target = jobs.get(&pid).is_some_and(|(_, target)| *target == Some(pid));
            if is_target || ((is_due || jobs.contains_key(&pid)) && !self.excluded.contains(&pid)) {
                due.push((pid, is_target));
            }
            outsiders.insert(pid, seen.saturating_add(1));
        }
        if self.scope == Scope::Descendants {
            jobs.extend(self.members.iter().filter_map(|(pid, member)| Some((*pid, member.membership()?))));
            // What has started the tracer is no member, but its other children are.
            let links =
                group::lineage(Pid(std::process::id())).skip(1).filter(|pid| !self.left_out.contains(pid));
            group::add_descendants(&mut jobs, due.iter().map(|(pid, _)| *pid).chain(links));
            due.retain(|(pid, _)| jobs.contains_key(pid));
        }
        for (pid, is_target) in due {
            let process = Process::find(pid).filter(|process| is_target || self.has(*process));
            if let Some(member) =
                process.and_then(|process| Member::new(process, jobs.get(&pid).copied(), time))
            {
                outsiders.remove(&pid);
                self.members.insert(pid, member);
            }
        }
        self.outsiders = outsiders;
    }

    fn has(&self, process: Process) -> bool {
        // Another audit of the same job has the job's variables.
        let is_audit = || [Process::own().name().as_str(), KEEPER_NAME].contains(&process.name().as_str());
        self.user.is_none_or(|uid| process.uid() == Some(uid))
            && match &self.scope {
                Scope::Group(group) => group.has(process) && (*group == Group::All || !is_audit()),
                Scope::Descendants => true,
            }
            && !process.is_own_child()
    }

    fn tell(&mut self, time: Time, is_last: bool) {
        let mut due: Vec<(&mut Member, Census)> = Vec::new();
        for member in self.members.values_mut() {
            let is_due = !member.is_traced && (is_last || member.is_due(time));
            member.has_news = false;
            if is_due {
                let census = Census {
                    counters: member.snapshot.account.now,
                    context: std::mem::take(&mut member.snapshot.context),
                    ..Census::default()
                };
                due.push((member, census));
            }
        }
        // Only a process that is changing needs to know the room that is left.
        let is_changing = |member: &Member| is_last || member.looks == 0 || member.rose == time;
        host::read_contexts(
            due.iter_mut()
                .filter(|(member, _)| is_changing(member))
                .map(|(member, census)| (member.process, census)),
        );
        for (member, census) in due {
            (member.snapshot.context, member.snapshot.time) = (census.context, time);
            self.news.push(member.snapshot.clone());
        }
    }

    /// From now on the collector tells of it.
    pub fn hand_over(&mut self, pid: Pid) {
        if let Some(member) = self.members.get_mut(&pid).filter(|member| !member.is_traced) {
            member.is_traced = true;
            self.replaced.push(member.snapshot.id);
        }
    }

    pub fn dismiss(&mut self, pid: Pid) {
        self.hand_over(pid);
        self.members.remove(&pid);
        self.dying.insert(pid);
    }

    /// Watches a process as if it were new.
    pub fn restart(&mut self, pid: Pid, time: Time) {
        if let Some(member) = self.members.remove(&pid) {
            self.replaced.push(member.snapshot.id);
            if let Some(mut new) = Member::new(member.process, member.membership(), time) {
                new.snapshot.context.labels =
                    member.snapshot.context.labels.into_iter().chain(new.snapshot.context.labels).collect();
                self.members.insert(pid, new);
            }
        }
    }
}
