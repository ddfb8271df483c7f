use proptest::prelude::*;

use super::*;

const NOISE: f64 = 0.25;

/// Megabytes over `seconds`, sampled at uneven times that depend on `seed`.
fn sampled(seconds: f64, seed: u64, megabytes: impl Fn(f64) -> f64) -> Vec<Point> {
    let mut state = seed | 1;
    let next = |time: &f64| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        Some(time + seconds / 70.0 * (0.75 + (state >> 54) as f64 / 2048.0))
    };
    std::iter::successors(Some(0.0), next)
        .take_while(|time| *time <= seconds)
        .map(|time| (time, megabytes(time)))
        .collect()
}

fn trend(seed: u64, megabytes: impl Fn(f64) -> f64) -> Trend {
    classify(&sampled(30.0, seed, megabytes), NOISE)
}

fn assert_grows_at(trend: Trend, rate: f64, tolerance: f64) {
    assert!(trend.is_growing() && (trend.rate / rate - 1.0).abs() <= tolerance, "{trend:?}, expected {rate}");
}

proptest! {
    #![proptest_config(crate::seeded(2048))]

    #[test]
    fn a_steady_leak_grows_at_its_rate(seed: u64, rate in 0.05..500.0_f64) {
        assert_grows_at(trend(seed, |t| rate * t), rate, 0.01);
    }

    #[test]
    fn a_leak_in_bursts_grows(seed: u64, period in 1.0..9.0_f64, phase in 0.0..1.0_f64) {
        assert_grows_at(trend(seed, |t| (t / period + phase).floor() * 8.0), 8.0 / period, 0.25);
    }

    #[test]
    fn a_leak_that_starts_late_grows(seed: u64, start in 0.0..19.0_f64) {
        assert_grows_at(trend(seed, |t| (t - start).max(0.0) * 2.0), 2.0, 0.05);
    }

    #[test]
    fn a_large_start_does_not_hide_a_leak_or_inflate_its_rate(seed: u64, load in 50.0..5000.0_f64, ramp in 0.1..6.0_f64) {
        assert_grows_at(trend(seed, |t| load * (t / ramp).min(1.0) + t), 1.0, 0.4);
    }

    #[test]
    fn a_leak_shows_under_a_smaller_sawtooth(seed: u64, period in 0.1..4.0_f64, phase in 0.0..1.0_f64) {
        assert_grows_at(trend(seed, |t| (t / period + phase).fract() * 20.0 + 4.0 * t), 4.0, 0.35);
    }

    #[test]
    fn a_cache_that_fills_is_a_plateau(seed: u64, full_at in 0.1..22.0_f64) {
        prop_assert_eq!(trend(seed, |t| (t / full_at).min(1.0) * 100.0).shape, Shape::Plateau);
    }

    #[test]
    fn growth_that_levels_off_is_no_leak(seed: u64, time_constant in 0.5..18.0_f64, size in 1.0..1e4) {
        prop_assert!(!trend(seed, |t| size * (1.0 - (-t / time_constant).exp())).is_growing());
    }

    #[test]
    fn a_sawtooth_is_cyclic(seed: u64, period in 1.0..12.0_f64, phase in 0.0..1.0_f64) {
        prop_assert_eq!(trend(seed, |t| (t / period + phase).fract() * 100.0).shape, Shape::Cyclic);
    }

    #[test]
    fn a_sawtooth_too_fast_or_too_slow_to_follow_is_no_leak(seed: u64, period in prop_oneof![0.01..1.0_f64, 12.0..28.0_f64], phase in 0.0..1.0_f64) {
        prop_assert!(!trend(seed, |t| (t / period + phase).fract() * 100.0).is_growing());
    }

    #[test]
    fn two_single_allocations_are_no_leak(seed: u64, first in 0.0..30.0_f64, second in 0.0..30.0_f64, length in 0.01..2.0_f64) {
        let load = |t: f64, at: f64| ((t - at) / length).clamp(0.0, 1.0) * 50.0;
        prop_assert!(!trend(seed, |t| load(t, first) + load(t, second)).is_growing());
    }

    #[test]
    fn any_series_gets_a_finite_answer(values in prop::collection::vec(0.0..100.0, 0..40), step in 0.0..2.0_f64) {
        let points: Vec<Point> = values.iter().enumerate().map(|(index, value)| (index as f64 * step, *value)).collect();
        let trend = classify(&points, NOISE);
        prop_assert!(trend.rate.is_finite() && trend.rate >= 0.0 && trend.rise.is_finite());
    }
}

#[test]
fn a_short_series_is_unclear() {
    assert_eq!(classify(&sampled(1.5, 1, |t| 100.0 * t), NOISE).shape, Shape::Unclear);
}

#[test]
fn memory_that_came_and_went_is_flat() {
    assert_eq!(trend(1, |t| if t < 15.0 { t * 10.0 } else { 0.0 }).shape, Shape::Flat);
}

#[test]
fn a_leak_after_an_early_release_grows() {
    assert_grows_at(trend(1, |t| if t < 2.0 { 500.0 } else { t }), 1.0, 0.05);
}

#[test]
fn a_start_as_large_as_a_third_of_the_leak_does_not_inflate_its_rate() {
    assert_grows_at(trend(1, |t| 9.0 * (t / 1.5).min(1.0) + t), 1.0, 0.05);
}
