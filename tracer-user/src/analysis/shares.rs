//! The trend of a site whose size is an estimated share of the pool: the heap's growth that is in no known block.
//!
//! Each window revises the shares, and a revision applies to all the growth so far. The site's series then jumps or
//! falls, though the program did no such thing, and its shape says little. Between revisions it rises with the pool,
//! whose trend is measured.

use super::Shape;
use super::history::{ProcessHistory, Sample};
use super::managed::Role;
use super::sites::{Assessed, NOISE, judged_samples, series};
use super::trend::{self, MIN_SHARE, Point, Trend};
use crate::ledger::Memory;

/// Early in a trace, too few windows have been seen for shares.
const LATEST_RISES: usize = 7;
/// How far a site's part of one rise may be from its part of the pool, as a ratio.
const TOLERANCE: f64 = 1.5;
const NEARLY_ALL: f64 = 0.9;

pub fn pool(history: &ProcessHistory) -> Vec<Point> {
    let known = || {
        history.sites.iter().filter(|(id, site)| {
            id.memory == Memory::Blocks && site.held.interval.is_none() && site.held.retained > 0
        })
    };
    let bytes = |sample: &Sample| {
        // Under an allocator whose records cannot be read, some of the heap's growth is unexplained.
        let heap = sample.growth.heap_live_bytes + sample.growth.unexplained_bytes;
        heap as f64 - known().map(|(_, site)| site.burden_at(sample.time) as f64).sum::<f64>()
    };
    let samples = judged_samples(history);
    series(samples, samples.iter().map(bytes))
}

/// Whether a site took its share of most of the pool's latest rises. One that is estimated from its own blocks rises at
/// its own pace.
pub fn is_share(pool: &[Point], burdens: &[f64]) -> bool {
    let steps = pool.windows(2).zip(burdens.windows(2));
    let (shared, others): (Vec<_>, Vec<_>) = steps
        .filter(|(pool, site)| pool[1].1 > pool[0].1 && site[0] > 0.0)
        .rev()
        .take(LATEST_RISES)
        .map(|(pool, site)| (site[1] - site[0]) / (pool[1].1 - pool[0].1) * pool[0].1 / site[0])
        .partition(|ratio| (1.0 / TOLERANCE..TOLERANCE).contains(ratio));
    shared.len() > others.len()
}

/// If the pool has grown evenly, its shares grow too, and divide its rate by their sizes.
pub fn give_pools_trend(history: &ProcessHistory, sites: &mut [Assessed]) {
    let is_share = |site: &Assessed| {
        // The growth of a collected heap has been divided already, by what is reachable.
        site.is_share
            && site.role != Role::Collected
            && !matches!(site.trend.shape, Shape::Plateau | Shape::Flat)
            && site.held.burden() as f64 >= NOISE
    };
    if !sites.iter().any(is_share) {
        return;
    }
    let points = pool(history);
    let (pool, seconds) = (trend::classify(&points, NOISE), trend::duration(&points));
    // After a large early rise, sizes tell who loaded data, and not who grows now.
    if !pool.is_growing() || points.last().is_some_and(|(_, bytes)| pool.rate * seconds < bytes / 2.0) {
        return;
    }
    let size = |wanted: &dyn Fn(&Assessed) -> bool| {
        sites.iter().filter(|site| wanted(site)).map(|site| site.held.burden() as f64).sum::<f64>()
    };
    let is_estimate = |site: &Assessed| site.memory == Memory::Blocks && site.held.interval.is_some();
    let total = size(&|site| is_share(site) || (is_estimate(site) && site.trend.is_growing()));
    // Beside sites that grow at times of their own, a part by size is rough, and a site's own rate is better.
    let are_alone = size(&is_share) >= NEARLY_ALL * total;
    for site in sites.iter_mut().filter(|site| is_share(site) && (are_alone || !site.trend.is_growing())) {
        let rise = site.held.burden() as f64;
        // Some of the pool's growth may belong to none of these sites.
        let rate = (pool.rate * rise / total).min(rise / (seconds * MIN_SHARE));
        site.trend = Trend { rise, rate, ..pool };
    }
}

#[cfg(test)]
mod tests;
