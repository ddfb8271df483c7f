//! A round is a census of every process and then a snapshot. Rounds are spaced by what they cost.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::tutor::{Pupil, Tutor};
use super::{Collector, Tracked, Update};
use crate::host::{self, Process, load};
use crate::ids::ProcessId;
use crate::ledger::{Census, Change, Ending};
use crate::probes::{Drain, monotonic_ns};

/// A short trace needs many points for its trend, and a long one few.
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
const USUAL_PAUSE: Duration = Duration::from_secs(1);
const ROUNDS_PER_TRACE: u32 = 48;
const FEWEST_ROUNDS: u32 = 16;
const SHORT_TRACE: Duration = Duration::from_secs(20);
/// A recording must be written at least every five seconds.
const LONGEST_PAUSE: Duration = Duration::from_secs(4);
/// How many times its own length a round is followed by rest; less while a process is growing fast, since it may
/// be killed before the next.
const REST: u32 = 33;
const REST_IN_SURGE: u32 = 8;
/// Where that time would be taken from a target with a budget, rests are longer by this factor.
const THRIFT: u32 = 5;

type Counted = (ProcessId, Process, Census);

pub struct Round {
    pub began_ns: u64,
    pub is_last: bool,
    cost: Duration,
    censuses: Vec<Counted>,
    /// They ended, and no record has said so yet.
    gone: Vec<ProcessId>,
}

pub struct Schedule {
    began: Instant,
    next: Instant,
    next_in_surge: Instant,
}

impl Schedule {
    pub fn new() -> Self {
        let now = Instant::now();
        Self { began: now, next: now + SHORTEST_PAUSE, next_in_surge: now }
    }

    pub fn is_due(&self, is_surging: impl FnOnce() -> bool) -> bool {
        let now = Instant::now();
        now >= self.next || (now >= self.next_in_surge && is_surging())
    }

    fn rest(&mut self, cost: Duration, thrift: u32) {
        let now = Instant::now();
        let elapsed = now - self.began;
        // Thrift must still leave enough points for a trend.
        let rest = (cost * REST * thrift).min(elapsed / FEWEST_ROUNDS).max(cost * REST);
        // Nor must a large process go without them in a short trace.
        let rest = if elapsed < SHORT_TRACE {
            rest.min((elapsed / FEWEST_ROUNDS).max(cost * REST_IN_SURGE))
        } else {
            rest
        };
        let pause = (elapsed / ROUNDS_PER_TRACE).clamp(SHORTEST_PAUSE, USUAL_PAUSE).max(rest);
        // At a fixed interval, a workload with nearly the same period would look like slow growth.
        let jitter = 0.75 + crate::random::share() / 2.0;
        self.next = now + pause.mul_f64(jitter).min(LONGEST_PAUSE).max(cost);
        self.next_in_surge = now + (cost * REST_IN_SURGE * thrift).max(SHORTEST_PAUSE / 8);
    }
}

impl Collector {
    /// Gives the censuses, and the processes that are gone.
    fn take_censuses(&mut self, drain: &mut Drain, is_last: bool) -> (Vec<Counted>, Vec<ProcessId>) {
        let (mut takers, mut pupils) = (Vec::new(), FxHashMap::default());
        let mut gone = Vec::new();
        for (&id, Tracked { code, languages, census, .. }) in &mut self.processes {
            match code.process() {
                Some(process) => {
                    takers.push((id, process, census, Arc::clone(&code.root)));
                    pupils.insert(id, Pupil::new(code, languages));
                }
                None if Process::has_ended(id.pid) || Process::find(id.pid).is_some() => gone.push(id),
                None => {}
            }
        }
        let tutor = Tutor {
            pupils,
            probes: &mut self.probes,
            lessons: &mut self.lessons,
            modules: &mut self.modules,
        };
        let censuses = takers.into_iter().filter_map(|(id, process, taker, root)| {
            Some((id, process, taker.take(process, &root, &self.ledger.stale_spans(id), is_last)?))
        });
        (tutor.during(drain, || censuses.collect()), gone)
    }

    pub(super) fn begin_round(&mut self, drain: &mut Drain, is_last: bool) -> Round {
        let (began, began_ns) = (load::thread_time(), monotonic_ns());
        let (mut censuses, gone) = self.take_censuses(drain, is_last);
        let lasted_ms = (monotonic_ns() - began_ns).div_ceil(1_000_000);
        for (id, _, census) in &mut censuses {
            census.lasted_ms = lasted_ms;
            let Some(Tracked { code, languages, .. }) = self.processes.get_mut(id) else { continue };
            census.context.runtime = census.context.runtime.take().or(code.has_go.then(|| "Go".into()));
            languages.catch_up(code, &mut self.probes);
            languages.survey(code, census, &mut self.watcher, &mut self.probes);
        }
        for (id, process, _) in &censuses {
            let Some(Tracked { heap, code, .. }) = self.processes.get_mut(id) else { continue };
            if heap.has_been_patched(*process, code) {
                self.break_window(*id, monotonic_ns());
            } else if heap.has_stopped(*process) {
                heap.detach();
                self.probe_gaps += 1;
                self.update_heap(*id, None);
            }
        }
        host::read_contexts(censuses.iter_mut().map(|(_, process, census)| (*process, census)));
        // The record of an exit comes before the process is seen to be gone, which may be after the round began.
        let began_ns = if gone.is_empty() { began_ns } else { monotonic_ns() };
        Round { began_ns, is_last, cost: load::thread_time() - began, censuses, gone }
    }

    pub(super) fn close(&mut self, round: Round, schedule: &mut Schedule) -> Update {
        let began = load::thread_time();
        for (id, _, census) in round.censuses {
            self.ledger.apply(id, self.time(round.began_ns), Change::Census(Box::new(census)));
        }
        for id in round.gone {
            // If it died while it was being attached to, the probes still have its pid, which another may be given.
            self.probes.unfollow(id);
            self.end(id, round.began_ns, Ending::Unknown, None);
        }
        self.lessons.forget();
        self.modules.close_unused();
        let update = self.update(round.began_ns, round.is_last);
        let is_thrifty = self.treasury.budget.is_some() && self.treasury.crowding.share() > 0.0;
        schedule.rest(round.cost + (load::thread_time() - began), if is_thrifty { THRIFT } else { 1 });
        update
    }
}
