//! Tells garbage from growth in a process with a collected heap. Its memory says nothing by itself, since dead
//! objects stay until a collection; what the program can still reach does.

use std::sync::Arc;

use super::Shape;
use super::history::{ProcessHistory, Sample};
use super::sites::{Assessed, judged_samples};
use super::trend::{self, Point, Trend};
use crate::ledger::{Context, Memory, WrapperCounts};
use crate::stacks::{Frame, Language};

/// The program runs on while its heap is marked, and stale words in its stacks keep a little alive.
const NOISE: f64 = 512.0 * 1024.0;
const NOISE_SHARE: f64 = 0.005;
/// A counter speaks for a heap once it has seen this many collections.
const COLLECTIONS: usize = 3;
/// Sites can speak for the objects that are kept if they took at most this many times as much.
const MOST_GARBAGE: f64 = 4.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Native,
    /// A collection frees it, once its objects are dead.
    Collected,
    /// The runtime's compiler or collector uses it.
    Housekeeping,
}

pub fn role(memory: Memory, stack: &[Arc<Frame>], context: &Context) -> Role {
    let is_in =
        |frame: &Arc<Frame>, start| frame.module.as_ref().is_some_and(|module| module.starts_with(start));
    let has = |start| stack.iter().any(|frame| is_in(frame, start));
    let has_java = || stack.iter().any(|frame| Language::of(frame) == Some(Language::Java));
    match (context.runtime.as_deref(), memory) {
        (Some("Java" | "Julia"), Memory::PoolPages) => Role::Collected,
        (Some("Java"), _) if dead_wrappers(stack, context).is_some() => Role::Collected,
        // Unless the heap is marked, nothing tells whether a buffer is still in use.
        (Some("Java"), _)
            if context.reachable.is_none()
                && stack.iter().any(|frame| frame.function.starts_with("java.nio.DirectByteBuffer.")) =>
        {
            Role::Collected
        }
        (Some("Java"), Memory::TouchedPages) if context.reachable.is_none() => Role::Collected,
        (Some("Java"), _) if has("libjvm") && !has_java() => Role::Housekeeping,
        (Some("Julia"), _) if has("libjulia-codegen") => Role::Housekeeping,
        (Some("Julia"), Memory::Blocks | Memory::HeapPages)
            if stack.first().is_some_and(|frame| is_in(frame, "libjulia-internal")) =>
        {
            Role::Collected
        }
        _ => Role::Native,
    }
}

/// The class on whose behalf a stack takes native memory, if its objects are dropped far more often than kept.
pub fn dead_wrappers<'a>(stack: &[Arc<Frame>], context: &'a Context) -> Option<&'a WrapperCounts> {
    let wrappers = &context.reachable.as_ref()?.wrappers;
    let of_class = |frame: &Arc<Frame>| {
        let (class, _) = frame.function.rsplit_once('.')?;
        wrappers.iter().find(|counts| counts.class == class)
    };
    stack.iter().find_map(of_class).filter(|counts| counts.most_dead as i64 > 4 * counts.live_growth.max(1))
}

pub struct Managed {
    /// Missing if it is not known whether live objects are growing.
    pub live: Option<Trend>,
    /// What the heap's live objects take now.
    pub live_bytes: u64,
    in_blocks: Option<Trend>,
}

fn classify(points: &[Point]) -> Option<Trend> {
    let noise = NOISE.max(points.last()?.1 * NOISE_SHARE);
    let trend = (!trend::is_too_short(points)).then(|| trend::classify(points, noise))?;
    let is_jitter = trend.shape == Shape::Unclear && trend.rise < 4.0 * noise;
    Some(if is_jitter { Trend { shape: Shape::Flat, rate: 0.0, ..trend } } else { trend })
}

/// A point for each change of `key`.
fn readings<K: PartialEq>(samples: &[Sample], read: impl Fn(&Sample) -> Option<(K, u64)>) -> Vec<Point> {
    let mut readings: Vec<_> =
        samples.iter().filter_map(|sample| Some((sample.time, read(sample)?))).collect();
    readings.dedup_by(|later, earlier| later.1.0 == earlier.1.0);
    readings.into_iter().map(|(time, (_, bytes))| (time.seconds(), bytes as f64)).collect()
}

impl Managed {
    pub fn of(history: &ProcessHistory, sites: &[Assessed]) -> Option<Self> {
        let (samples, context) = (judged_samples(history), &history.latest.context);
        context.runtime.as_ref()?;
        let all = readings(samples, |sample| sample.reachable.map(|(reading, bytes, _)| (reading, bytes)));
        let blocks = readings(samples, |sample| sample.reachable.map(|(reading, _, bytes)| (reading, bytes)));
        // Marking stops when a heap has become too large for it.
        let (start, end) = (samples.first()?.time.seconds(), samples.last()?.time.seconds());
        let is_current = all.last().is_some_and(|(time, _)| end - time <= (end - start) / 2.0);
        if let Some(live) = classify(&all).filter(|_| is_current) {
            return Some(Self {
                live: Some(live),
                live_bytes: all.last()?.1 as u64,
                in_blocks: classify(&blocks),
            });
        }
        // What collections leave includes old garbage, so it can clear a heap and cannot convict one.
        let left = readings(samples, |sample| sample.after_collection.map(|bytes| (bytes, bytes)));
        let is_buffer = |site: &Assessed| site.role == Role::Collected && site.memory == Memory::Blocks;
        let is_counted = context.runtime.as_deref() != Some("Java") || !sites.iter().any(is_buffer);
        let is_bounded = |trend: &Trend| {
            left.len() > COLLECTIONS && is_counted && matches!(trend.shape, Shape::Flat | Shape::Cyclic)
        };
        let live_bytes = left.iter().map(|(_, bytes)| *bytes as u64).min().unwrap_or(0);
        Some(Self { live: classify(&left).filter(is_bounded), live_bytes, in_blocks: None })
    }

    /// Leaves to the collected sites only as much growth as the reachable objects have.
    pub fn discount(&self, sites: &mut [Assessed]) {
        let Some(live) = self.live.filter(|live| live.shape != Shape::Unclear) else { return };
        let rate = |trend: Option<Trend>| trend.filter(Trend::is_growing).map_or(0.0, |trend| trend.rate);
        let in_blocks = rate(self.in_blocks).min(rate(Some(live)));
        for (is_pool, rate) in [(false, in_blocks), (true, rate(Some(live)) - in_blocks)] {
            let is_member = |site: &&mut Assessed| {
                site.role == Role::Collected && (site.memory == Memory::PoolPages) == is_pool
            };
            share(
                sites.iter_mut().filter(is_member).collect(),
                Trend { rate, rise: live.rise * rate / live.rate.max(1.0), ..live },
            );
        }
    }
}

/// Divides the growth of reachable objects among the sites that made them: those that grow, or else all.
fn share(sites: Vec<&mut Assessed>, growth: Trend) {
    let are_some_growing = sites.iter().any(|site| site.trend.is_growing());
    let are_pages_marked = sites.iter().any(|site| site.held.reachable.is_some());
    let weight = |site: &Assessed| match site.trend.is_growing() {
        // A collector's own threads first touch the pages that they copy objects to.
        _ if !site.has_language() => 0.0,
        _ if are_pages_marked => site.held.reachable.unwrap_or(0) as f64,
        true => site.trend.rise,
        false if are_some_growing => 0.0,
        false => site.held.resident as f64,
    };
    let total: f64 = sites.iter().map(|site| weight(site)).sum();
    // Where most of what the sites took is garbage, the largest of them need not have made what is kept.
    let is_telling = growth.rate > 0.0 && total <= MOST_GARBAGE * growth.rise;
    for site in sites {
        let part = if is_telling { weight(site) / total.max(growth.rise / 2.0).max(1.0) } else { 0.0 };
        site.is_garbage = part == 0.0 && site.has_language();
        site.trend = match site.trend.shape {
            _ if part > 0.0 => Trend { rate: part * growth.rate, rise: part * growth.rise, ..growth },
            Shape::Growing => Trend { shape: Shape::Unclear, rate: 0.0, ..site.trend },
            _ => Trend { rate: 0.0, ..site.trend },
        };
    }
}
