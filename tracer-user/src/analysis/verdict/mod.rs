//! Decides what kind of growth a process has. Its own totals decide, since sites see only what was allocated
//! during the trace: a full cache that turns over has a site that grows, and a total that does not.

mod collected;

use super::history::{ProcessHistory, Sample};
use super::managed::Managed;
use super::sites::{Assessed, judged_samples, series};
use super::trend::{self, Point, Trend};
use super::{Shape, Verdict};
use crate::ledger::{Ending, HeapProbes, Losses};
use crate::units::{Bytes, Seconds};

const MIB: f64 = 1024.0 * 1024.0;
/// The kernel's counters, stacks and thread caches move by about this much for no reason worth telling.
pub const NOISE: f64 = MIB / 4.0;
/// Less growth than this is a leak only if sites account for it, and never a plateau.
pub const NOTABLE: f64 = MIB;
const DRIFT: f64 = 0.1;
/// Allocators keep a few megabytes by design.
const NOTABLE_FREE: f64 = 8.0 * MIB;

pub struct Judgement {
    pub verdict: Verdict,
    pub reason: String,
    /// Bytes a second.
    pub rate: f64,
    pub is_climbing: bool,
}

fn judgement(verdict: Verdict, rate: f64, reason: impl Into<String>) -> Judgement {
    Judgement { verdict, reason: reason.into(), rate, is_climbing: verdict < Verdict::Plateau && rate >= 1.0 }
}

pub fn judge(
    history: &ProcessHistory,
    sites: &[Assessed],
    managed: Option<&Managed>,
    losses: &Losses,
) -> Judgement {
    let samples = judged_samples(history);
    let suppressed = |index: usize| sites.iter().filter_map(|site| site.burdens.get(index)).sum::<f64>();
    let live = series(
        samples,
        samples.iter().enumerate().map(|(index, sample)| sample.live as f64 - suppressed(index)),
    );
    let mut trend = trend::classify(&live, NOISE);

    let leak = |rate, reason| match doubt(history, samples, losses) {
        Some(doubt) => Judgement { is_climbing: true, ..judgement(Verdict::Inconclusive, rate, doubt) },
        None => judgement(Verdict::Leak, rate, reason),
    };
    let was_killed = history.latest.ended == Some(Ending::OomKill);
    // In a collected heap, the climb may be all garbage.
    if was_killed && managed.is_none() && trend.shape == Shape::Unclear && is_steady_climb(&live) {
        return leak(trend.rate, "Live memory grew until the process was killed.");
    }
    if trend::is_too_short(&live) {
        let remedy =
            if history.latest.ended.is_some() { "give it more work" } else { "trace it for 30 s or more" };
        return judgement(
            Verdict::Inconclusive,
            trend.rate,
            format!("The trace is too short to show a trend; {remedy}."),
        );
    }
    if let Some(judgement) =
        managed.and_then(|managed| collected::judge(history, managed, sites, &live, &trend))
    {
        return judgement;
    }
    if let Some(judgement) = released_at_exit(history, &live) {
        return judgement;
    }
    if let Some(judgement) = retention(history, samples, &live, &trend) {
        return judgement;
    }

    let growing = || sites.iter().filter(|site| site.is_evidence());
    let sites_rise: f64 = growing().map(|site| site.trend.rise).sum();
    let sites_rate: f64 = growing().map(|site| site.trend.rate).sum();
    // Swings in the total can hide a leak that its site shows plainly, but the total must rise beneath them.
    let rises_beneath = match trend.shape {
        Shape::Cyclic => trend.rise >= sites_rise / 2.0,
        // Its rise is over, and so says nothing.
        Shape::Plateau => trend::usual_slope(&live[live.len() * 3 / 4..]) >= sites_rate / 2.0,
        _ => trend.rise >= sites_rise / 2.0 || trend::usual_slope(&live) >= sites_rate / 2.0,
    };
    let is_hidden = matches!(trend.shape, Shape::Cyclic | Shape::Unclear) || trend.fall > sites_rise / 2.0;
    if !trend.is_growing() && is_hidden && sites_rise >= NOTABLE && rises_beneath {
        trend = Trend { shape: Shape::Growing, rise: sites_rise, rate: sites_rate, ..trend };
    }
    // A heap that turns over drifts by a few percent, now and then for a whole trace in one direction.
    let account = &history.latest.account;
    let heap = (account.before.heap_live_bytes + account.growth.heap_live_bytes) as f64;
    if trend::wanders(&live)
        && trend.rise.max(trend.fall) < heap * DRIFT
        && sites_rise < (trend.rise / 2.0).max(NOISE)
    {
        return judgement(Verdict::Stable, 0.0, "Live memory turns over, and stays within a few percent.");
    }
    let longer = Seconds(3.0 * live[live.len() - 1].0.max(10.0));
    match trend.shape {
        Shape::Growing if trend.rise >= NOTABLE || sites_rise >= trend.rise / 2.0 => {
            leak(trend.rate, "Live memory keeps growing.")
        }
        Shape::Growing => judgement(
            Verdict::Inconclusive,
            trend.rate,
            format!("Live memory grew a little; trace it for {longer} or more."),
        ),
        Shape::Unclear if trend.rise.max(trend.fall) >= NOTABLE => judgement(
            Verdict::Inconclusive,
            trend.rate,
            format!(
                "Live memory has changed, and it is too early to tell where it is going; trace it for {longer} or more."
            ),
        ),
        Shape::Plateau if trend.rise >= NOTABLE => judgement(
            Verdict::Plateau,
            0.0,
            format!("Live memory grew by {}, and then stopped.", Bytes(trend.rise as u64)),
        ),
        Shape::Cyclic if trend.fall >= NOTABLE => {
            let swing = Bytes(trend.fall as u64);
            judgement(
                Verdict::Stable,
                0.0,
                format!("Live memory rises and falls by about {swing}, and does not build up."),
            )
        }
        _ if sites.iter().any(|site| site.is_suppressed) => {
            judgement(Verdict::Stable, 0.0, "Apart from suppressed sites, live memory is not growing.")
        }
        _ => judgement(Verdict::Stable, 0.0, "Live memory is not growing."),
    }
}

/// For a series too short to classify: it rose at several points, and no single rise was most of it.
fn is_steady_climb(live: &[Point]) -> bool {
    let rises = || live.windows(2).map(|pair| pair[1].1 - pair[0].1);
    let total: f64 = rises().sum();
    total >= NOTABLE && rises().all(|rise| (-NOISE..=total / 2.0).contains(&rise))
}

/// Many programs free everything as they exit, after Ctrl-C too, whether or not they would have grown for ever.
fn released_at_exit(history: &ProcessHistory, live: &[Point]) -> Option<Judgement> {
    history.latest.ended.filter(|ending| *ending != Ending::OomKill)?;
    let top = (0..live.len()).max_by(|a, b| live[*a].1.total_cmp(&live[*b].1))?;
    let (climb, first, last) = (&live[..=top], history.samples.first()?, history.samples.last()?);
    let is_at_the_end = live[top].0 - live[0].0 >= 0.8 * (last.time.seconds() - live[0].0);
    let is_released = ((last.live - first.live) as f64) < (live[top].1 - live[0].1) / 2.0;
    let trend = trend::classify(climb, NOISE);
    (is_at_the_end && is_released && trend.rise >= NOTABLE).then_some(())?;
    match trend.shape {
        Shape::Growing => Some(judgement(
            Verdict::Inconclusive,
            trend.rate,
            "Live memory grew until the process exited, and was freed then. If it should not grow with the work, the \
             holders at the peak are the leak; a trace that stops before the exit will say so.",
        )),
        Shape::Plateau => {
            Some(judgement(Verdict::Plateau, 0.0, "Live memory grew, stopped, and was freed at the exit."))
        }
        _ => None,
    }
}

fn retention(
    history: &ProcessHistory,
    samples: &[Sample],
    live: &[Point],
    trend: &Trend,
) -> Option<Judgement> {
    let is_cyclic = trend.shape == Shape::Cyclic;
    // What one cycle frees and the next takes again is in use.
    let recent_share = if is_cyclic { 1.0 / 3.0 } else { 0.05 };
    let (start, end) = (live[0].0, live[live.len() - 1].0);
    let recent = &samples[live.partition_point(|point| point.0 < end - recent_share * (end - start))..];
    let free = recent.iter().map(|sample| sample.free).min()? as f64;
    let least = if is_cyclic { NOTABLE_FREE.max(trend.fall) } else { NOTABLE_FREE };
    let free_growth = free - samples[0].free as f64;
    let live_growth = if is_cyclic { trend.rise } else { live[live.len() - 1].1 - live[0].1 };

    // Leaked blocks leave holes between them, which can be the larger part of what the leak costs.
    let holes = if trend.is_growing() { 3.0 } else { 1.0 };
    let explains_growth = free_growth >= least && free_growth > holes * live_growth;
    // It may all have happened before the trace.
    let explains_size = free >= 2.0 * least
        && free >= history.latest.account.now.anonymous as f64 / 2.0
        && !trend.is_growing()
        && live_growth < least;
    (explains_growth || explains_size).then(|| {
        let committed = committed_trend(samples);
        let rate = if committed.is_growing() { committed.rate } else { 0.0 };
        let reason =
            format!("{} has been freed, and the allocator has not given it back.", Bytes(free as u64));
        let lesser_leak = trend
            .is_growing()
            .then(|| format!(" Live memory is also growing, by {}/s.", Bytes(trend.rate as u64)));
        judgement(Verdict::AllocatorRetention, rate, reason + &lesser_leak.unwrap_or_default())
    })
}

fn committed_trend(samples: &[Sample]) -> Trend {
    trend::classify(&series(samples, samples.iter().map(|sample| sample.committed as f64)), NOISE)
}

/// `rate`, unless the kernel's own counters rise clearly faster, or most of the growth is in hugetlb pages, which
/// were set aside beforehand.
pub fn filling_rate(history: &ProcessHistory, rate: f64) -> f64 {
    let samples = judged_samples(history);
    let rise = |part: fn(&Sample) -> f64| samples.last().map_or(0.0, |last| part(last) - part(&samples[0]));
    if rise(|sample| sample.hugetlb as f64) > rise(|sample| sample.live as f64).max(0.0) / 2.0 {
        let others =
            samples.iter().map(|sample| sample.live as f64 + sample.free as f64 - sample.hugetlb as f64);
        let others = trend::classify(&series(samples, others), NOISE);
        return if others.is_growing() { others.rate } else { 0.0 };
    }
    let committed = committed_trend(samples);
    if committed.is_growing() && committed.rate > 1.2 * rate { committed.rate } else { rate }
}

/// Why steady growth may still be no leak.
fn doubt(history: &ProcessHistory, samples: &[Sample], losses: &Losses) -> Option<String> {
    let (first, last) = (samples.first()?, samples.last()?);
    let is_most = |bytes: i64| 2 * bytes > last.live - first.live && bytes as f64 >= NOISE;
    // ZGC keeps its heap in a file in memory.
    let mapped = |sample: &Sample| sample.growth.anon_mapping_bytes + sample.growth.shmem_bytes;
    let is_from_probes =
        !committed_trend(samples).is_growing() && !is_most(history.latest.account.left_in_files);
    if history.latest.heap_probes == HeapProbes::Watched {
        Some("Memory keeps growing, and only its total was watched; trace it with --pid.".into())
    } else if losses.maybe_releases() > 0 && is_from_probes {
        Some("Events were lost, and a lost free looks like a leak; trace it again with --mode pages.".into())
    } else if is_most(last.growth.unexplained_bytes - first.growth.unexplained_bytes) {
        Some(
            "Memory keeps growing, but leakbpf cannot tell whether it is in use or has been freed to an allocator \
             whose records it cannot read; check that allocator's own statistics."
                .into(),
        )
    } else if let Some(runtime) = &history.latest.context.runtime
        && history.latest.context.reachable.is_none()
        && is_most(mapped(last) - mapped(first))
    {
        Some(collected::cannot_tell(runtime))
    } else {
        None
    }
}
