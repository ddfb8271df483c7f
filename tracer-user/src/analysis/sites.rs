//! Gives each site a trend, and ranks the sites of a process.

use std::cell::LazyCell;
use std::cmp::Reverse;
use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::history::{ProcessHistory, Sample};
use super::managed::{self, Role};
use super::trend::{self, Point, Trend};
use super::verdict::Judgement;
use super::{
    FaultSite, Names, Peak, PeakSite, Shape, Site, Suppressions, ThreadShare, TrendLine, Verdict, findings,
    shares, timeline,
};
use crate::ids::{StackId, Tid};
use crate::ledger::{Held, Interval, Memory, ProcessSnapshot};
use crate::stacks::{Language, NamedStack};

/// A site's figures are exact, so little of it is noise.
pub const NOISE: f64 = 64.0 * 1024.0;
/// A site that also frees blocks drifts by up to this share of its size.
const DRIFT: f64 = 0.1;
/// Growth that puts a site first even in a process that does not leak.
const NOTABLE_RISE: f64 = 1024.0 * 1024.0;
/// A site with less than this share of the fastest one's rate is a minor part of a leak.
const MINOR_SHARE: f64 = 0.05;

const LISTED_AT_PEAK: usize = 10;

static UNKNOWN: NamedStack = NamedStack { frames: Vec::new(), is_cut: true };

pub struct Assessed<'a> {
    pub memory: Memory,
    stack: &'a NamedStack,
    pub held: Held,
    /// At each of the judged samples. It is kept only for a suppressed site.
    pub burdens: Vec<f64>,
    pub trend: Trend,
    /// It is an estimated share of the heap's growth, and rises with that.
    pub is_share: bool,
    pub is_suppressed: bool,
    pub role: Role,
    /// It holds dead objects, which wait for a collector.
    pub is_garbage: bool,
    /// Its largest burden.
    pub most: f64,
    line: TrendLine,
}

impl Assessed<'_> {
    pub fn has_language(&self) -> bool {
        self.stack.frames.iter().any(|frame| Language::of(frame).is_some())
    }

    /// Whether it shows growth by itself, and not by taking the place of older blocks or by a guess.
    pub fn is_evidence(&self) -> bool {
        let is_sure = self.held.interval.is_none_or(|interval| interval.below <= self.held.retained / 4 * 3);
        self.trend.is_growing()
            && !self.is_suppressed
            && self.held.replacing <= self.held.retained / 4
            && is_sure
    }
}

fn named(names: &Names, id: StackId) -> &NamedStack {
    names.get(&id).unwrap_or(&UNKNOWN)
}

/// The samples on which trends are judged. The one at a process's end is partly inferred, and is left out.
pub fn judged_samples(history: &ProcessHistory) -> &[Sample] {
    let count = history.samples.len().saturating_sub(usize::from(history.latest.ended.is_some()));
    &history.samples[..count]
}

pub fn series(samples: &[Sample], values: impl IntoIterator<Item = f64>) -> Vec<Point> {
    samples.iter().map(|sample| sample.time.seconds()).zip(values).collect()
}

/// Stacks that differ only in their addresses, as after unrolling, become one site.
pub fn assess<'a>(
    history: &ProcessHistory,
    names: &'a Names,
    suppressions: &Suppressions,
) -> Vec<Assessed<'a>> {
    let samples = judged_samples(history);
    let positions = timeline::line_positions(samples);
    let pool = LazyCell::new(|| shares::pool(history));
    let mut merged: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (id, site) in &history.sites {
        merged.entry((id.memory, named(names, id.stack))).or_default().push(site);
    }
    let mut sites = Vec::with_capacity(merged.len());
    let mut causes: FxHashMap<_, Cause> = FxHashMap::default();
    for ((memory, stack), parts) in merged {
        let mut held = Held::default();
        parts.iter().for_each(|part| held.add(&part.held));
        let burden = |sample: &Sample| parts.iter().map(|part| part.burden_at(sample.time) as f64).sum();
        let mut burdens: Vec<f64> = samples.iter().map(burden).collect();
        let turns_over = held.allocations > held.count || held.replacing > 0;
        let noise = if turns_over { NOISE.max(held.resident as f64 * DRIFT) } else { NOISE };
        let mut trend = trend::classify(&series(samples, burdens.iter().copied()), noise);
        if trend.shape == Shape::Cyclic {
            trend = trend_of_survivors(&held, history).filter(Trend::is_growing).unwrap_or(trend);
        }
        let is_share =
            memory == Memory::Blocks && held.interval.is_some() && shares::is_share(&pool, &burdens);
        let is_suppressed = suppressions.matches(stack);
        let role = managed::role(memory, &stack.frames, &history.latest.context);
        let most = burdens.iter().copied().fold(0.0, f64::max);
        let line = TrendLine::of(&positions, |position| burdens[position]);
        if !is_suppressed {
            let key = findings::cause(&stack.frames, memory);
            causes.entry(key).or_default().add(sites.len(), &std::mem::take(&mut burdens));
        }
        sites.push(Assessed {
            memory,
            stack,
            held,
            burdens,
            trend,
            is_share,
            is_suppressed,
            role,
            is_garbage: false,
            most,
            line,
        });
    }
    causes
        .values()
        .filter(|cause| cause.members.len() > 1)
        .for_each(|cause| cause.share_trend(samples, &mut sites));
    sites
}

/// The sites that pass through one line.
#[derive(Default)]
struct Cause {
    burdens: Vec<f64>,
    /// Each one's position, and how much it has grown after the first quarter of the trace.
    members: Vec<(usize, f64)>,
}

impl Cause {
    fn add(&mut self, position: usize, burdens: &[f64]) {
        self.burdens.resize(burdens.len(), 0.0);
        self.burdens.iter_mut().zip(burdens).for_each(|(sum, burden)| *sum += burden);
        let rise = burdens.last().map_or(0.0, |last| last - burdens[burdens.len() / 4]);
        self.members.push((position, rise.max(0.0)));
    }

    /// Growth that is spread over many stacks can be too sparse in each to show, and plain in their sum.
    fn share_trend(&self, samples: &[Sample], sites: &mut [Assessed]) {
        let whole = trend::classify(&series(samples, self.burdens.iter().copied()), NOISE);
        let (growing, rest): (Vec<_>, Vec<_>) =
            self.members.iter().partition(|(position, _)| sites[*position].trend.is_growing());
        let unplaced_rate =
            whole.rate - growing.iter().map(|(position, _)| sites[*position].trend.rate).sum::<f64>();
        if whole.is_growing() && unplaced_rate > whole.rate / 5.0 {
            let rest_rise: f64 = rest.iter().map(|(_, rise)| rise).sum();
            for (position, rise) in rest.into_iter().filter(|(_, rise)| *rise > 0.0) {
                sites[position].trend = Trend { rise, rate: unplaced_rate * rise / rest_rise, ..whole };
            }
        }
    }
}

/// Where one line makes large temporaries and leaks a few of them, the swings hide the leak. The ages of its
/// blocks show it: there are survivors from every period, and not only from the latest.
fn trend_of_survivors(held: &Held, history: &ProcessHistory) -> Option<Trend> {
    let period = held.births.period_ms as f64 / 1e3;
    let traced = history.latest.time.seconds() - history.latest.started.seconds();
    // The youngest blocks have yet to prove that they survive.
    let settled_periods = (period > 0.0).then(|| (traced * 0.75 / period).min(64.0) as usize)?;
    let weight = held.burden() as f64 / held.retained.max(1) as f64;
    let born_before = |count: usize| held.births.bytes.iter().take(count).sum::<u64>() as f64 * weight;
    let points: Vec<Point> =
        (0..=settled_periods).map(|count| (count as f64 * period, born_before(count))).collect();
    let survives_from_the_start = born_before(settled_periods / 2) >= born_before(settled_periods) / 4.0;
    survives_from_the_start.then(|| trend::classify(&points, NOISE))
}

/// Sustained growth comes first, and then what the site adds to the process. An untouched reservation adds nothing.
pub fn rank(
    mut sites: Vec<Assessed>,
    judgement: &Judgement,
    latest: &ProcessSnapshot,
    names: &Names,
) -> Vec<Site> {
    let verdict = judgement.verdict;
    sites.iter_mut().for_each(|site| site.held.apply_filter());
    // The last sample may come just after a collection.
    let garbage =
        |site: &Assessed| if verdict == Verdict::GcSlack && site.is_garbage { site.most as u64 } else { 0 };
    sites
        .retain(|site| site.held.count > 0 || site.held.retained > 0 || garbage(site) as f64 >= NOTABLE_RISE);
    // On a plateau, what has grown matters more than a little that may be growing.
    let largest = sites.iter().map(|site| site.held.burden()).max().filter(|_| verdict == Verdict::Plateau);
    let notable_rise = NOTABLE_RISE.max(largest.unwrap_or(0) as f64 * DRIFT);
    // An estimate that came too late to show a trend still goes before sites that have next to none of a leak.
    let rates = || sites.iter().filter(|site| site.trend.is_growing()).map(|site| site.trend.rate);
    let minor_rate = rates().fold(judgement.rate - rates().sum::<f64>(), f64::max) * MINOR_SHARE;
    sites.sort_by_cached_key(|site| {
        let pins = if verdict == Verdict::AllocatorRetention { site.held.pins } else { 0 };
        let is_suspect =
            site.trend.is_growing() && (verdict == Verdict::Leak || site.trend.rise >= notable_rise);
        let may_leak = verdict == Verdict::Leak
            && site.held.interval.is_some()
            && site.trend.shape == Shape::Unclear
            && site.trend.rate >= minor_rate
            && site.held.burden() as f64 >= NOTABLE_RISE;
        let rate = match (is_suspect, may_leak) {
            (true, _) => site.trend.rate as u64,
            (false, true) => minor_rate as u64,
            (false, false) => 0,
        };
        let pins = if pins as f64 >= NOTABLE_RISE { pins } else { 0 };
        (
            site.is_suppressed,
            Reverse((
                pins,
                garbage(site),
                rate,
                site.is_garbage && site.most >= NOTABLE_RISE && verdict == Verdict::Leak,
                site.held.burden(),
                site.held.resident,
                site.held.retained,
            )),
        )
    });
    sites.into_iter().map(|site| describe(site, latest, names)).collect()
}

fn describe(site: Assessed, latest: &ProcessSnapshot, names: &Names) -> Site {
    let mut bytes_by_thread: BTreeMap<Tid, u64> = BTreeMap::new();
    site.held.threads.iter().for_each(|(tid, bytes)| *bytes_by_thread.entry(*tid).or_default() += bytes);
    let share = |(tid, retained_bytes)| ThreadShare {
        tid,
        name: latest.threads.get(&tid).unwrap_or(&latest.name).clone(),
        retained_bytes,
    };
    let mut threads: Vec<ThreadShare> = bytes_by_thread.into_iter().map(share).collect();
    threads.sort_by_key(|thread| Reverse(thread.retained_bytes));
    Site {
        kind: site.memory.into(),
        memory: site.memory,
        retained_bytes: site.held.retained,
        resident_bytes: site.held.resident,
        swapped_bytes: site.held.swapped,
        count: site.held.count,
        allocations: site.held.allocations,
        growth_bytes_per_s: site.trend.rate as i64,
        trend: site.trend.shape,
        estimated: site.held.interval.is_some(),
        interval_bytes: site.held.interval.map(|Interval { below, above }| {
            [site.held.retained.saturating_sub(below), site.held.retained + above]
        }),
        replacing_bytes: site.held.replacing,
        pins_bytes: site.held.pins,
        awaits_collection: site.is_garbage,
        suppressed: site.is_suppressed,
        truncated: site.stack.is_cut,
        threads,
        stack: site.stack.frames.clone(),
        touched_by: site.held.touched_by.map(|id| named(names, id).frames.clone()),
        line: site.line,
    }
}

pub fn faults(history: &ProcessHistory, names: &Names) -> Vec<FaultSite> {
    let latest = &history.latest;
    let site = |(&(stack, tid), &count): (&(StackId, Option<Tid>), &u64)| FaultSite {
        count,
        thread: tid.map(|tid| (tid, latest.threads.get(&tid).unwrap_or(&latest.name).clone())),
        truncated: named(names, stack).is_cut,
        stack: named(names, stack).frames.clone(),
    };
    history.faults.iter().map(site).collect()
}

pub fn peak(history: &ProcessHistory, names: &Names) -> Peak {
    let sites = history.peak.sites.iter().take(LISTED_AT_PEAK).cloned().map(|mut site| {
        site.held.apply_filter();
        let stack = named(names, site.id.stack).frames.clone();
        PeakSite {
            kind: site.id.memory.into(),
            retained_bytes: site.held.retained,
            resident_bytes: site.held.resident,
            frame: findings::headline(&stack).cloned(),
            stack,
        }
    });
    Peak {
        rss_bytes: history.peak.rss,
        at_s: history.peak.time.seconds(),
        sites: sites.filter(|site| site.retained_bytes > 0).collect(),
    }
}
