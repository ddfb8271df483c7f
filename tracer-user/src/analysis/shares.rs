//! The trend of a site whose size is an estimated share of the heap's growth.
//!
//! Each window revises the shares, and a revision applies to all the growth so far. The site's series then jumps or
//! falls, though the program did no such thing, and its shape says little. Between revisions it rises with the heap,
//! whose trend is measured.

use super::Shape;
use super::history::Sample;
use super::managed::Role;
use super::sites::{Assessed, NOISE, series};
use super::trend::{self, Trend};
use crate::ledger::Memory;

/// A single allocation can be spread over two samples.
const FEWEST_RISES: usize = 3;
const NEARLY_ALL: f64 = 0.9;

/// Under an allocator whose records cannot be read, some of the heap's growth is unexplained.
fn heap(sample: &Sample) -> f64 {
    (sample.growth.heap_live_bytes + sample.growth.unexplained_bytes) as f64
}

/// Whether a site, once it had appeared, rose in most of the steps in which the heap did.
pub fn follows_heap(samples: &[Sample], burdens: &[f64]) -> bool {
    let steps = samples.windows(2).zip(burdens.windows(2));
    let (rises, others): (Vec<_>, Vec<_>) = steps
        .filter(|(samples, burdens)| heap(&samples[1]) > heap(&samples[0]) && burdens[0] > 0.0)
        .partition(|(_, burdens)| burdens[1] > burdens[0]);
    rises.len() >= FEWEST_RISES && rises.len() > others.len()
}

/// If the heap grows, so do the sites that follow it. Each gets a part of the heap's rate, by its size.
pub fn give_heaps_trend(samples: &[Sample], sites: &mut [Assessed]) {
    let heap = trend::classify(&series(samples, samples.iter().map(heap)), NOISE);
    if !heap.is_growing() {
        return;
    }
    let is_follower = |site: &Assessed| {
        // The growth of a collected heap has been divided already, by what is reachable.
        site.follows_heap
            && site.role != Role::Collected
            && !matches!(site.trend.shape, Shape::Plateau | Shape::Flat)
            && site.held.burden() as f64 >= NOISE
    };
    let size = |wanted: &dyn Fn(&Assessed) -> bool| {
        sites.iter().filter(|site| wanted(site)).map(|site| site.held.burden() as f64).sum::<f64>()
    };
    let total = size(&|site| is_follower(site) || (site.memory == Memory::Blocks && site.trend.is_growing()));
    // Beside sites that grow at times of their own, a part by size is rough, and a site's own rate is better.
    let are_alone = size(&is_follower) >= NEARLY_ALL * total;
    for site in sites.iter_mut().filter(|site| is_follower(site) && (are_alone || !site.trend.is_growing())) {
        let rise = site.held.burden() as f64;
        site.trend = Trend { rise, rate: heap.rate * rise / total, ..heap };
    }
}
