//! Verdicts on made-up histories, and the means to make them up.

use std::sync::Arc;

use super::*;
use crate::ids::{Pid, ProcessId};
use crate::ledger::*;
use crate::stacks::Frame;

pub const MIB: u64 = 1 << 20;

/// Innermost first, at lines 10, 11 and so on of one file.
pub fn stack(functions: &[&str]) -> NamedStack {
    let frame = |(function, line): (&&str, u32)| Frame {
        function: (*function).into(),
        file: Some("/src/app.c".into()),
        line: Some(line),
        module: Some("app".into()),
        module_directory: Some("/src".into()),
        ..Frame::default()
    };
    NamedStack { frames: functions.iter().zip(10..).map(frame).map(Arc::new).collect(), is_cut: false }
}

/// A process whose heap is its sites' bytes. Site `n` has stack `n + 1`.
pub fn snapshot(ms: u64, site_bytes: &[u64]) -> Snapshot {
    let site = |(index, &bytes): (usize, &u64)| SiteSnapshot {
        id: SiteId { memory: Memory::Blocks, stack: StackId(index as u32 + 1) },
        held: Held {
            retained: bytes,
            resident: bytes,
            count: 1,
            threads: vec![(Tid(7), bytes)],
            ..Held::default()
        },
    };
    let total: u64 = site_bytes.iter().sum();
    let process = ProcessSnapshot {
        id: ProcessId { pid: Pid(7), image: 1 },
        name: "app".into(),
        started: Time(0),
        time: Time(ms),
        ended: None,
        heap_probes: HeapProbes::On { allocator: "libc.so.6".into(), late_us: 0, left_out: None },
        cost: Cost::default(),
        account: Account {
            now: Counters { anonymous: total, ..Counters::default() },
            growth: Breakdown { heap_live_bytes: total as i64, ..Breakdown::default() },
            free_heap: Some(FreeHeap::default()),
            ..Account::default()
        },
        context: Context { machine_bytes: 64 << 30, machine_available_bytes: 32 << 30, ..Context::default() },
        threads: [(Tid(7), "app".into())].into(),
        sites: site_bytes.iter().enumerate().filter(|(_, bytes)| **bytes > 0).map(site).collect(),
        faults: Vec::new(),
    };
    Snapshot { time: Time(ms), processes: vec![process], ..Snapshot::default() }
}

/// Thirty seconds of `at(seconds)`, which `adjust` may change.
pub fn trace(at: impl Fn(f64) -> Vec<f64>, adjust: impl Fn(&mut Snapshot)) -> Trace {
    let mut trace = Trace::default();
    for ms in (0..=30_000).step_by(250) {
        let bytes: Vec<u64> =
            at(ms as f64 / 1e3).iter().map(|mebibytes| (mebibytes * MIB as f64) as u64).collect();
        let mut snapshot = snapshot(ms, &bytes);
        adjust(&mut snapshot);
        trace.history.absorb(trace.history.news(snapshot));
    }
    trace.names = trace
        .history
        .stacks()
        .into_iter()
        .map(|id| (id, stack(&[&format!("site{}", id.0 - 1), "main"])))
        .collect();
    trace
}

pub fn judged(trace: &Trace) -> ProcessReport {
    report(trace, &Suppressions::default()).processes.remove(0)
}

pub fn process(snapshot: &mut Snapshot) -> &mut ProcessSnapshot {
    &mut snapshot.processes[0]
}

#[test]
fn a_small_leak_ranks_above_a_large_single_allocation() {
    let found = judged(&trace(|t| vec![if t > 1.0 { 900.0 } else { 0.0 }, t], |_| ()));
    assert_eq!((found.verdict, found.sites[0].stack[0].function.as_str()), (Verdict::Leak, "site1"));
    assert!(found.growth_bytes_per_s.abs_diff(MIB as i64) < MIB / 20);
}

#[test]
fn a_leak_is_found_under_a_far_larger_sawtooth() {
    let found = judged(&trace(|t| vec![(t / 4.0).fract() * 500.0, t], |_| ()));
    assert_eq!((found.verdict, found.sites[0].stack[0].function.as_str()), (Verdict::Leak, "site1"));
}

#[test]
fn the_ages_of_blocks_show_a_leak_that_the_swings_of_its_own_site_hide() {
    let births = |snapshot: &mut Snapshot| {
        for site in &mut process(snapshot).sites {
            site.held.births = Births { period_ms: 2048, bytes: vec![2 * MIB; 15] };
        }
    };
    let swings = |t: f64| (t / 4.0).fract() * 500.0;
    assert_eq!(judged(&trace(|t| vec![swings(t) + t], births)).verdict, Verdict::Leak);
    assert_eq!(judged(&trace(|t| vec![swings(t)], |_| ())).verdict, Verdict::Stable);
}

#[test]
fn a_site_that_grows_while_the_total_does_not_is_no_leak() {
    let found = judged(&trace(|t| vec![t], |snapshot| process(snapshot).account.now.anonymous = 100 * MIB));
    assert_eq!(found.verdict, Verdict::Stable);
}

#[test]
fn lost_frees_do_not_make_a_leak_but_do_not_hide_one_that_the_kernel_confirms() {
    let lose = |snapshot: &mut Snapshot| snapshot.losses.releases = 5;
    let only_by_probes = |snapshot: &mut Snapshot| {
        lose(snapshot);
        let account = &mut process(snapshot).account;
        account.free_heap =
            Some(FreeHeap { resident: 40 * MIB - account.now.anonymous, ..FreeHeap::default() });
        account.now.anonymous = 40 * MIB;
    };
    assert_eq!(judged(&trace(|t| vec![t], only_by_probes)).verdict, Verdict::Inconclusive);
    assert_eq!(judged(&trace(|t| vec![t], lose)).verdict, Verdict::Leak);
}

#[test]
fn suppressed_growth_is_listed_last_and_is_no_leak() {
    let mut suppressions = Suppressions::default();
    suppressions.add("site0");
    let found = report(&trace(|t| vec![t, 0.5], |_| ()), &suppressions).processes.remove(0);
    assert_eq!((found.verdict, found.sites[1].suppressed, found.findings.len()), (Verdict::Stable, true, 1));
}

#[test]
fn the_time_left_comes_from_the_cgroups_headroom() {
    let limit = |snapshot: &mut Snapshot| {
        let cgroup =
            Cgroup { limit_bytes: Some(1 << 30), headroom_bytes: Some(600 * MIB), ..Cgroup::default() };
        process(snapshot).context.cgroup = Some(cgroup);
    };
    let seconds = judged(&trace(|t| vec![2.0 * t], limit)).seconds_to_limit.unwrap();
    assert!((seconds - 300.0).abs() < 3.0, "{seconds}");
}

#[test]
fn a_collector_under_a_limit_gets_a_heap_size_hint_and_no_leak_verdict() {
    let julia = |snapshot: &mut Snapshot| {
        let process = process(snapshot);
        process.context.runtime = Some("Julia".into());
        process.context.cgroup = Some(Cgroup { limit_bytes: Some(4 << 30), ..Cgroup::default() });
        process.account.growth =
            Breakdown { anon_mapping_bytes: process.account.now.anonymous as i64, ..Breakdown::default() };
    };
    let found = judged(&trace(|t| vec![10.0 * t], julia));
    assert_eq!(found.verdict, Verdict::Inconclusive);
    assert!(found.advice.unwrap().contains("--heap-size-hint=3072M"));
}

#[test]
fn memory_freed_on_the_way_out_shows_at_the_peak() {
    let exit = |snapshot: &mut Snapshot| {
        process(snapshot).ended = (snapshot.time.0 == 30_000).then_some(Ending::Exit(0))
    };
    let found = judged(&trace(|t| vec![if t < 29.6 { t } else { 0.0 }], exit));
    assert_eq!((found.verdict, found.sites.len()), (Verdict::Inconclusive, 0));
    assert!(found.telling().climb_of(&found.telling().findings[0]).abs_diff(MIB as i64) < MIB / 20);
    assert_eq!((found.peak.sites[0].resident_bytes, found.peak.at_s), (59 * MIB / 2, 29.5));
}

#[test]
fn the_text_leaves_out_a_tiny_finding_only_beside_a_large_one() {
    use crate::output::{Document, Format, Style};
    for (rate, is_shown) in [(1.0, false), (0.001, true)] {
        let mut trace = trace(|t| vec![rate * t, 0.0002], |_| ());
        let mut other = stack(&["tiny"]);
        Arc::make_mut(&mut other.frames[0]).line = Some(99);
        trace.names.insert(StackId(2), other);
        let mut text = Vec::new();
        report(&trace, &Suppressions::default()).write(Format::Text, Style::default(), &mut text).unwrap();
        let text = String::from_utf8(text).unwrap();
        assert_eq!(
            (text.contains("tiny"), text.contains("1 lesser finding")),
            (is_shown, !is_shown),
            "{text}"
        );
    }
}

#[test]
fn stacks_through_one_line_are_one_finding() {
    let mut trace = trace(|t| vec![t, 2.0 * t, 3.0 * t], |_| ());
    trace.names.insert(StackId(1), stack(&["keep", "left"]));
    trace.names.insert(StackId(2), stack(&["keep", "right"]));
    let findings = judged(&trace).findings;
    assert_eq!(findings.iter().map(|finding| finding.sites.len()).collect::<Vec<_>>(), [1, 2]);
    assert_eq!(findings[1].retained_bytes, 90 * MIB);
}

#[test]
fn a_leak_is_found_beside_one_spike_or_one_large_release() {
    for at in [5.0, 12.0, 20.0, 27.0] {
        let spike = trace(|t| vec![if (at..at + 1.5).contains(&t) { 300.0 } else { 0.0 }, t], |_| ());
        let release = trace(|t| vec![if t < at { 250.0 } else { 0.0 }, t], |_| ());
        assert_eq!([judged(&spike).verdict, judged(&release).verdict], [Verdict::Leak; 2], "at {at} s");
    }
}

#[test]
fn a_full_cache_that_drifts_upwards_is_stable() {
    let drift = |snapshot: &mut Snapshot| {
        let (step, process) = (snapshot.time.0 / 250, process(snapshot));
        process.account.before.heap_live_bytes = 34 * MIB as i64;
        process.account.now.anonymous = 34 * MIB + step * 12_000 + step % 3 * 40_000;
        process.sites.iter_mut().for_each(|site| site.held.replacing = site.held.retained / 2);
    };
    assert_eq!(judged(&trace(|t| vec![t / 4.0], drift)).verdict, Verdict::Stable);
}

#[test]
fn growth_that_is_spread_over_stacks_through_one_line_is_one_growing_finding() {
    let mut trace = trace(|t| (0..30).map(|second| f64::from(t > f64::from(second))).collect(), |_| ());
    trace.names.iter_mut().for_each(|(id, named)| *named = stack(&["new_arena", &format!("caller{}", id.0)]));
    let first = judged(&trace).findings.remove(0);
    assert!(
        first.retained_bytes > 20 * MIB && first.growth_bytes_per_s.abs_diff(MIB as i64) < MIB / 10,
        "{first:?}"
    );
}

/// A Julia process whose first site is in its pools, and whose reachable objects take `reachable(seconds)` MiB.
fn with_collector(sites: impl Fn(f64) -> Vec<f64>, reachable: impl Fn(f64) -> Option<f64>) -> ProcessReport {
    let mut trace = trace(sites, |snapshot| {
        let (time, process) = (snapshot.time, process(snapshot));
        process
            .sites
            .iter_mut()
            .filter(|site| site.id.stack == StackId(1))
            .for_each(|site| site.id.memory = Memory::PoolPages);
        process.context.runtime = Some("Julia".into());
        process.context.reachable = reachable(time.seconds()).map(|mebibytes| Reachable {
            reading: time.0 as u32 / 1000,
            bytes: (mebibytes * MIB as f64) as u64,
            ..Reachable::default()
        });
        process.context.cgroup =
            Some(Cgroup { limit_bytes: Some(1 << 30), headroom_bytes: Some(100 * MIB), ..Cgroup::default() });
    });
    let frame = crate::stacks::Language::Julia.frame("step".into(), Some("/src/app.jl".into()), Some(3));
    trace.names.insert(StackId(1), NamedStack { frames: vec![frame.into()], is_cut: false });
    judged(&trace)
}

#[test]
fn garbage_that_climbs_toward_a_limit_is_no_leak_and_the_advice_has_the_limit() {
    let found = with_collector(|t| vec![10.0 * t], |_| Some(50.0));
    assert_eq!((found.verdict, found.sites[0].awaits_collection), (Verdict::GcSlack, true));
    assert!(found.seconds_to_limit.is_some_and(|seconds| (9.0..11.0).contains(&seconds)));
    assert!(found.advice.unwrap().contains("--heap-size-hint=768M"));
}

#[test]
fn a_collected_heap_that_cannot_be_marked_is_never_called_a_leak() {
    assert_eq!(with_collector(|t| vec![10.0 * t], |_| None).verdict, Verdict::Inconclusive);
}

#[test]
fn a_native_leak_ranks_above_far_more_garbage() {
    let found = with_collector(|t| vec![10.0 * t, t], |_| Some(50.0));
    assert_eq!((found.verdict, found.sites[0].stack[0].function.as_str()), (Verdict::Leak, "site1"));
}

#[test]
fn a_site_is_blamed_for_kept_objects_only_if_it_took_about_as_much() {
    for (site_rate, is_blamed) in [(1.5, true), (20.0, false)] {
        let found = with_collector(|t| vec![site_rate * t], |t| Some(50.0 + t));
        assert_eq!((found.verdict, found.sites[0].growth_bytes_per_s > 0), (Verdict::Leak, is_blamed));
        assert!(found.growth_bytes_per_s.abs_diff(MIB as i64) < MIB / 10);
    }
}

#[test]
fn the_holes_that_a_leak_leaves_bring_the_limit_closer() {
    let holes = |snapshot: &mut Snapshot| {
        let account = &mut process(snapshot).account;
        account.free_heap = Some(FreeHeap { resident: account.now.anonymous, ..FreeHeap::default() });
        account.now.anonymous *= 2;
    };
    let [with, without] = [judged(&trace(|t| vec![t], holes)), judged(&trace(|t| vec![t], |_| ()))];
    assert_eq!((with.verdict, with.growth_bytes_per_s), (Verdict::Leak, without.growth_bytes_per_s));
    assert!((without.seconds_to_limit.unwrap() / with.seconds_to_limit.unwrap() - 2.0).abs() < 0.01);
}

#[test]
fn a_leak_of_hugetlb_pages_brings_no_limit_closer() {
    let hugetlb = |snapshot: &mut Snapshot| {
        let now = &mut process(snapshot).account.now;
        now.hugetlb = now.anonymous;
    };
    let found = judged(&trace(|t| vec![t], hugetlb));
    assert_eq!((found.verdict, found.seconds_to_limit), (Verdict::Leak, None));

    let mostly = |snapshot: &mut Snapshot| {
        let now = &mut process(snapshot).account.now;
        now.hugetlb = now.anonymous / 10 * 9;
    };
    let found = judged(&trace(|t| vec![10.0 * t], mostly));
    assert!(found.seconds_to_limit.is_some_and(|seconds| (seconds - 32.0 * 1024.0).abs() < 300.0));
}

#[test]
fn a_site_that_grows_in_place_of_another_does_not_make_a_plateau_a_leak() {
    let sizes = |t: f64| {
        let late = (t - 15.0).max(0.0) * 0.2;
        vec![t.min(15.0) * 20.0 - late, late, 2.0 * (t.round() % 2.0)]
    };
    let process = report(&trace(sizes, |_| ()), &Suppressions::default()).processes.remove(0);
    assert_eq!((process.verdict, process.sites[0].stack[0].function.as_str()), (Verdict::Plateau, "site0"));
}

#[test]
fn a_heap_that_is_trimmed_during_a_census_changes_no_verdict() {
    let torn = |snapshot: &mut Snapshot| {
        if snapshot.time == Time(24_000) {
            let account = &mut process(snapshot).account;
            account.free_heap = Some(FreeHeap { resident: 90 * MIB, ..FreeHeap::default() });
            account.growth.heap_free_bytes = 90 * MIB as i64;
            account.growth.unexplained_bytes = -90 * (MIB as i64);
        }
    };
    assert_eq!(judged(&trace(|t| vec![(t / 6.0).fract() * 100.0], torn)).verdict, Verdict::Stable);
    let found = judged(&trace(|t| vec![t], torn));
    assert_eq!((found.verdict, found.growth_bytes_per_s), (Verdict::Leak, MIB as i64));
}
