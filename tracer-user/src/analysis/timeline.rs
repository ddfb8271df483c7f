//! Series for charts and trend lines.

use super::history::{ProcessHistory, Sample};
use super::{Moment, TrendLine};

const LINE_POINTS: usize = 32;

/// A category that has come out below zero is shown as empty, and the others shrink so that all add up to RSS.
pub fn moments(history: &ProcessHistory) -> Vec<Moment> {
    let before = history.latest.account.before.parts();
    let moment = |sample: &Sample| {
        let growth = sample.growth.parts();
        let parts: [f32; 6] = std::array::from_fn(|index| (before[index] + growth[index]) as f32);
        let positive = parts.map(|bytes| bytes.max(0.0));
        let scale = parts.iter().sum::<f32>().max(0.0) / positive.iter().sum::<f32>().max(1.0);
        Moment {
            seconds: sample.time.seconds() as f32,
            resident: positive.map(|bytes| bytes * scale),
            outside_rss: sample.outside_rss as f32,
        }
    };
    history.samples.iter().map(moment).collect()
}

/// For each point of a trend line, the position of the last sample before it.
pub fn line_positions(samples: &[Sample]) -> Vec<usize> {
    let Some((first, last)) = samples.first().zip(samples.last()) else { return Vec::new() };
    let span = last.time.0.saturating_sub(first.time.0) as f64;
    let position = |point: usize| {
        let time = first.time.0 as f64 + span * point as f64 / (LINE_POINTS - 1) as f64;
        samples.partition_point(|sample| sample.time.0 as f64 <= time.ceil()).saturating_sub(1)
    };
    (0..LINE_POINTS).map(position).collect()
}

impl TrendLine {
    pub fn of(positions: &[usize], value: impl Fn(usize) -> f64) -> Self {
        Self(positions.iter().map(|position| value(*position) as f32).collect())
    }

    pub fn sum<'a>(lines: impl Iterator<Item = &'a Self>) -> Self {
        let mut sum = vec![0.0; LINE_POINTS];
        lines.for_each(|line| sum.iter_mut().zip(&line.0).for_each(|(sum, bytes)| *sum += bytes));
        Self(sum.into())
    }

    /// How much of its last value it had reached after a share of its time.
    pub fn share_at(&self, time: f64) -> f64 {
        let (Some(last), true) = (self.0.last().filter(|last| **last > 0.0), time < 1.0) else { return 1.0 };
        let position = time.max(0.0) * (self.0.len() - 1) as f64;
        let (before, after) = (self.0[position.floor() as usize], self.0[position.ceil() as usize]);
        f64::from((before + (after - before) * position.fract() as f32) / last)
    }

    /// `width` heights from 0 to `top`. Changes that are small beside the size stay flat.
    pub fn heights(&self, width: usize, top: u8) -> Vec<u8> {
        const LEAST_RANGE: f32 = 64.0 * 1024.0;
        let Some(last) = self.0.len().checked_sub(1) else { return Vec::new() };
        let low = self.0.iter().copied().fold(f32::MAX, f32::min);
        let high = self.0.iter().copied().fold(f32::MIN, f32::max);
        let range = (high - low).max(high / 20.0).max(LEAST_RANGE);
        let height = |column: usize| {
            ((self.0[column * last / (width.max(2) - 1)] - low) / range * f32::from(top)).round() as u8
        };
        (0..width).map(height).collect()
    }
}
