//! Tells the shape of a series of byte counts.
//!
//! Growth counts only if it lasts, so the work is done on the series' floor: at each time, the least that it ever
//! is from then on. A leak is a floor that has risen again and again, over a good part of the trace, is still
//! rising, and is not levelling off. Apart from the noise level and the shortest trace, every bound is a
//! proportion, so a trace of ten seconds and one of ten days are judged alike.

use super::Shape;

/// Nothing is said of a series shorter than this.
pub const MIN_SECONDS: f64 = 2.0;
const MIN_POINTS: usize = 5;
/// The floor's rise is cut into this many levels, to find when it rose.
const LEVELS: f64 = 32.0;
/// Growth must go on for this share of the trace.
pub const MIN_SHARE: f64 = 0.25;
/// It has stopped after this share of the trace without any.
const QUIET_SHARE: f64 = 0.2;
/// It is levelling off if each third of it is less than this much of the one before.
const SLOWING: f64 = 0.7;

/// Seconds and bytes.
pub type Point = (f64, f64);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Trend {
    pub shape: Shape,
    /// The growth that has lasted. For a cyclic series, the growth up to its last trough.
    pub rise: f64,
    /// Bytes a second. It is zero unless the series is growing, or may be.
    pub rate: f64,
    /// The largest fall.
    pub fall: f64,
}

impl Trend {
    fn new(shape: Shape, rise: f64, rate: f64) -> Self {
        Self { shape, rise, rate, fall: 0.0 }
    }

    pub fn is_growing(&self) -> bool {
        self.shape == Shape::Growing
    }
}

pub fn duration(points: &[Point]) -> f64 {
    points.last().zip(points.first()).map_or(0.0, |(last, first)| last.0 - first.0)
}

pub fn is_too_short(points: &[Point]) -> bool {
    points.len() < MIN_POINTS || duration(points) < MIN_SECONDS
}

fn unclear(points: &[Point]) -> Trend {
    let rise = points.last().zip(points.first()).map_or(0.0, |(last, first)| (last.1 - first.1).max(0.0));
    Trend::new(Shape::Unclear, rise, if duration(points) > 0.0 { rise / duration(points) } else { 0.0 })
}

/// Changes smaller than `noise` mean nothing.
pub fn classify(points: &[Point], noise: f64) -> Trend {
    if is_too_short(points) {
        return unclear(points);
    }
    classify_part(points, noise, duration(points))
}

/// `whole` is the length of the trace of which `points` is the end.
fn classify_part(points: &[Point], noise: f64, whole: f64) -> Trend {
    let floor = floor(points);
    let rise = floor[floor.len() - 1].1 - floor[0].1;
    let mut highest = f64::MIN;
    let falls = points.iter().map(|(_, bytes)| {
        highest = highest.max(*bytes);
        highest - bytes
    });
    let fall = falls.fold(0.0, f64::max);
    let trend = if fall >= noise.max(rise / 4.0) {
        with_falls(points, &floor, fall, noise, whole)
    } else {
        let plain = without_falls(points, &floor, noise, whole);
        if plain.is_growing() {
            plain
        } else {
            without_falls(points, &self::floor(&without_blips(points)), noise, whole)
        }
    };
    Trend { fall, ..trend }
}

/// One sample that catches a small buffer being replaced must not lower the floor of all that came before.
fn without_blips(points: &[Point]) -> Vec<Point> {
    let mut smooth = points.to_vec();
    for (point, three) in smooth[1..].iter_mut().zip(points.windows(3)) {
        point.1 = median(three.iter().map(|point| point.1));
    }
    smooth
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied().unwrap_or(0.0)
}

/// The rate over most stretches of the series, which a few jumps do not change.
pub fn usual_slope(points: &[Point]) -> f64 {
    let stretches = points.windows((points.len() / 10).max(2)).filter(|stretch| duration(stretch) > 0.0);
    median(stretches.map(|stretch| (stretch[stretch.len() - 1].1 - stretch[0].1) / duration(stretch)))
}

/// Whether it goes down in many of its steps.
pub fn wanders(points: &[Point]) -> bool {
    points.windows(2).filter(|pair| pair[1].1 < pair[0].1).count() * 5 >= points.len()
}

fn floor(points: &[Point]) -> Vec<Point> {
    let mut floor = points.to_vec();
    for index in (1..floor.len()).rev() {
        floor[index - 1].1 = floor[index - 1].1.min(floor[index].1);
    }
    floor
}

/// The end of a series may be the rising side of one more cycle, so only what lies under the troughs is certain.
fn with_falls(points: &[Point], floor: &[Point], fall: f64, noise: f64, whole: f64) -> Trend {
    let troughs = troughs(points, fall / 2.0);
    let last = troughs[troughs.len() - 1];
    let certain = floor[last].1 - floor[0].1;
    if certain > fall {
        let overall = without_falls(&points[..=last], &floor[..=last], noise, whole);
        if overall.is_growing() && duration(&points[last..]) < whole * QUIET_SHARE {
            return overall;
        }
    }

    let tail = &points[last..];
    let longest_cycle =
        troughs.windows(2).map(|pair| points[pair[1]].0 - points[pair[0]].0).fold(0.0, f64::max);
    let highest = |points: &[Point]| points.iter().map(|point| point.1).fold(f64::MIN, f64::max);
    // One trough can fall between two samples.
    let cycles =
        if troughs.len() >= 3 && highest(tail) < highest(&points[..last]) + fall / 4.0 { 2.5 } else { 1.5 };
    let is_cycling = troughs.len() >= 2 && duration(tail) < (cycles * longest_cycle).max(whole * QUIET_SHARE);
    let since = without_falls(tail, &floor[last..], noise, whole);
    // Either it has risen far beyond any fall, or the fall was an early event that has little to do with it.
    let outgrows_falls =
        since.rise + certain > 1.5 * fall || (since.rise < fall / 2.0 && duration(tail) > whole * 2.0 / 3.0);
    let net = points[points.len() - 1].1 - points[0].1;
    match since.shape {
        Shape::Growing if outgrows_falls && !(is_cycling && since.rise < 1.5 * fall) => since,
        _ if is_cycling => Trend::new(Shape::Cyclic, certain, 0.0),
        Shape::Growing | Shape::Unclear => Trend { rise: certain, ..unclear(points) },
        _ if net < noise => Trend::new(Shape::Flat, 0.0, 0.0),
        _ if duration(tail) >= whole * QUIET_SHARE => Trend::new(Shape::Plateau, net, 0.0),
        _ => unclear(points),
    }
}

/// Where the series first reaches the bottom of each fall of at least `depth`.
fn troughs(points: &[Point], depth: f64) -> Vec<usize> {
    let mut troughs = Vec::new();
    let (mut high, mut low) = (points[0].1, None);
    for (index, &(_, bytes)) in points.iter().enumerate() {
        match low {
            None if high - bytes >= depth => low = Some(index),
            None => high = high.max(bytes),
            Some(at) if bytes < points[at].1 - depth / LEVELS => low = Some(index),
            Some(at) if bytes - points[at].1 >= depth => {
                troughs.push(at);
                (high, low) = (bytes, None);
            }
            Some(_) => {}
        }
    }
    troughs.extend(low);
    troughs
}

fn without_falls(points: &[Point], floor: &[Point], noise: f64, whole: f64) -> Trend {
    let (start, end) = (floor[0], floor[floor.len() - 1]);
    let rise = end.1 - start.1;
    if rise < noise {
        return Trend::new(Shape::Flat, rise, 0.0);
    }
    let level = |index: usize| ((floor[index].1 - start.1) / rise * LEVELS).round();
    let steps: Vec<usize> = (1..floor.len()).filter(|&index| level(index) > level(index - 1)).collect();
    let gap = |pair: &[usize]| floor[pair[1]].0 - floor[pair[0]].0;
    let longest_gap = steps.windows(2).map(gap).fold(0.0, f64::max);
    let bursts: Vec<&[usize]> = steps.chunk_by(|&a, &b| gap(&[a, b]) <= longest_gap / 3.0).collect();
    let (first, last) = (steps[0], steps[steps.len() - 1]);
    let (span, quiet) = (floor[last].0 - floor[first].0, end.0 - floor[last].0);

    let end_of_first_burst = bursts[0][bursts[0].len() - 1];
    let is_smooth = longest_gap <= span / 4.0;
    let is_repeated = (is_smooth || bursts.len() >= 3) && span >= whole * MIN_SHARE;
    let goes_on = quiet <= (1.5 * longest_gap).max(whole * QUIET_SHARE / 2.0);
    let thirds = thirds(&floor[first..=last]);
    let is_slowing = thirds[1] < SLOWING * thirds[0] && thirds[2] < SLOWING * thirds[1];
    if is_repeated && goes_on && !is_slowing {
        // The first burst may be the end of a start-up, so the rate is taken between the later ones.
        let second = bursts[1.min(bursts.len() - 1)];
        let from = floor[second[second.len() - 1]];
        let rate = match is_smooth {
            true => usual(thirds) / (span / 3.0),
            false => (floor[last].1 - from.1) / (floor[last].0 - from.0),
        };
        return Trend::new(Shape::Growing, rise, rate);
    }

    // A large early rise can dwarf a leak that goes on after it.
    let starts = [(!is_smooth && !is_slowing).then_some(end_of_first_burst), Some(last)];
    let tails = starts.into_iter().flatten().map(|start| &points[start..]);
    let tail_noise = if duration(points) < whole { noise } else { noise * 4.0 };
    let mut tails = tails.filter(|tail| duration(tail) >= whole * MIN_SHARE && !is_too_short(tail));
    if let Some(trend) =
        tails.find_map(|tail| Some(classify_part(tail, tail_noise, whole)).filter(Trend::is_growing))
    {
        return trend;
    }
    if quiet >= whole * QUIET_SHARE && quiet > longest_gap {
        Trend::new(Shape::Plateau, rise, 0.0)
    } else {
        unclear(points)
    }
}

/// How much a floor rises in each third of its time.
fn thirds(floor: &[Point]) -> [f64; 3] {
    let at = |share: f64| {
        let time = floor[0].0 + duration(floor) * share;
        let after = floor.partition_point(|point| point.0 < time).min(floor.len() - 1);
        let ((t0, v0), (t1, v1)) = (floor[after.saturating_sub(1)], floor[after]);
        if t1 > t0 { v0 + (v1 - v0) * (time - t0) / (t1 - t0) } else { v1 }
    };
    [0.0, 1.0, 2.0].map(|third| at((third + 1.0) / 3.0) - at(third / 3.0))
}

/// The mean, unless one third stands out, as it does with a single large allocation.
fn usual(mut thirds: [f64; 3]) -> f64 {
    thirds.sort_by(f64::total_cmp);
    let do_two_agree = thirds[0] >= 0.9 * thirds[1];
    if thirds[2] <= thirds[1] * if do_two_agree { 1.25 } else { 2.0 } {
        thirds.iter().sum::<f64>() / 3.0
    } else {
        thirds[1]
    }
}

#[cfg(test)]
mod tests;
