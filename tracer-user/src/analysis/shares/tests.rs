use crate::analysis::tests::{MIB, judged, process, trace};
use crate::analysis::{Shape, Verdict};
use crate::ledger::{Interval, Snapshot};

/// Marks all sites but the last as estimates.
fn sampled(snapshot: &mut Snapshot) {
    for site in process(snapshot).sites.iter_mut().rev().skip(1) {
        site.held.interval = Some(Interval::default());
    }
}

#[test]
fn revised_shares_of_a_growing_heap_still_grow_and_rank_above_a_tiny_leak() {
    // The first site's share in each fifth of the trace.
    for shares in [[1.0, 1.0, 0.4, 0.9, 0.6], [0.2, 0.9, 0.9, 0.9, 0.6], [0.5, 0.9, 0.3, 0.9, 0.6]] {
        let sizes = |t: f64| {
            let share = shares[((t / 6.5) as usize).min(4)];
            vec![10.0 * t * share, 10.0 * t * (1.0 - share), 0.1 * t]
        };
        let found = judged(&trace(sizes, sampled));
        let sites: Vec<_> = found.sites.iter().map(|site| (&*site.stack[0].function, site.trend)).collect();
        assert_eq!(found.verdict, Verdict::Leak);
        assert!(sites.iter().all(|site| site.1 == Shape::Growing), "{shares:?}: {sites:?}");
        assert_eq!(sites[2].0, "site2", "{shares:?}: {sites:?}");
    }
}

#[test]
fn a_site_whose_share_was_revised_has_its_latest_share_of_the_rate() {
    for (earlier, revised_at) in [(1.0, 26.0), (0.4, 15.0)] {
        let sizes = |t: f64| {
            let share = if t < revised_at { earlier } else { 0.6 };
            vec![10.0 * t * share, 10.0 * t * (1.0 - share), 0.1 * t]
        };
        let found = judged(&trace(sizes, sampled));
        let rate = |index: usize| found.sites[index].growth_bytes_per_s as f64 / MIB as f64;
        assert!((rate(0) - 6.0).abs() < 0.2 && (rate(1) - 4.0).abs() < 0.2, "{} and {}", rate(0), rate(1));
    }
}

#[test]
fn a_late_single_allocation_that_is_estimated_does_not_take_the_pools_trend() {
    let found = judged(&trace(|t| vec![if t > 27.0 { 20.0 } else { 0.0 }, 10.0 * t], sampled));
    assert_eq!((found.verdict, &*found.sites[0].stack[0].function), (Verdict::Leak, "site1"));
    assert_eq!(found.sites[1].trend, Shape::Unclear);
}

fn ranking(sizes: impl Fn(f64) -> Vec<f64>) -> Vec<(String, Shape)> {
    let found = judged(&trace(sizes, sampled));
    assert_eq!(found.verdict, Verdict::Leak);
    found.sites.iter().map(|site| (site.stack[0].function.clone(), site.trend)).collect()
}

#[test]
fn a_share_that_the_last_window_gave_ranks_between_the_main_leak_and_a_tiny_one() {
    let found = ranking(|t| {
        let share = if t < 30.0 { 1.0 } else { 0.7 };
        vec![10.0 * t * share, 10.0 * t * (1.0 - share), 0.1 * t]
    });
    let names: Vec<_> = found.iter().map(|site| &*site.0).collect();
    assert_eq!(names, ["site0", "site1", "site2"]);
}

#[test]
fn a_line_that_loaded_data_does_not_grow_with_a_later_leak() {
    let found = ranking(|t| {
        let (heap, share) = (t.min(5.0) * 60.0 + 2.0 * t, 1.0 - 0.4 * (t.floor() - 5.0).max(0.0) / 25.0);
        vec![heap * share, heap * (1.0 - share), 0.01]
    });
    assert_eq!(found[..2], [("site1".into(), Shape::Growing), ("site0".into(), Shape::Unclear)]);
}

#[test]
fn estimates_that_move_at_their_own_pace_keep_their_own_trends() {
    let found = ranking(|t| vec![((t + 1.75) / 4.0).fract() * 40.0, 8.0 * t, 0.5 * t]);
    assert_eq!(found[2], ("site0".into(), Shape::Cyclic));

    let found = ranking(|t| vec![t.min(0.5) * 80.0 + 0.2 * t, t, 0.01]);
    assert_eq!(found[0], ("site1".into(), Shape::Growing));
}
