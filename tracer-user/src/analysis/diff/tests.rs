use super::*;
use crate::analysis::tests::{MIB, trace};
use crate::analysis::{Suppressions, Verdict, report};
use crate::ids::StackId;
use crate::ledger::Ending;
use crate::stacks::{Language, NamedStack};

/// Lines of one function, each with its number, the size of its blocks, and its growth in MiB a second.
fn build(lines: &[(u32, u64, f64)]) -> Report {
    let mut trace = trace(
        |t| lines.iter().map(|(.., rate)| 1.0 + rate * t).collect(),
        |snapshot| {
            for (site, (_, size, _)) in snapshot.processes[0].sites.iter_mut().zip(lines) {
                site.held.count = site.held.retained / size;
            }
        },
    );
    for (id, (line, ..)) in (1..).zip(lines) {
        let frame = Frame {
            function: format!("serve.constprop.{}", lines[0].0),
            file: Some(format!("/build{}/app.c", lines[0].0)),
            line: Some(*line),
            module: Some("app".into()),
            ..Frame::default()
        };
        trace.names.insert(StackId(id), NamedStack { frames: vec![frame.into()], is_cut: false });
    }
    report(&trace, &Suppressions::default())
}

fn changes(diff: &Diff) -> Vec<(Status, Option<u32>, Option<u32>)> {
    let line = |figures: &Option<Figures>| figures.as_ref()?.frame.as_ref()?.line;
    diff.changes.iter().map(|change| (change.status, line(&change.before), line(&change.after))).collect()
}

#[test]
fn lines_that_have_moved_are_matched_by_their_order() {
    let (before, after) = (build(&[(10, 64, 2.0), (11, 64, 0.0)]), build(&[(11, 64, 0.0), (12, 64, 0.0)]));
    let diff = compare(&before, &after);
    assert_eq!(diff.outcome, Outcome::Fixed);
    assert_eq!(changes(&diff), [(Status::Stopped, Some(10), Some(11)), (Status::Same, Some(11), Some(12))]);
    assert_eq!(diff.changes[0].retained_change_bytes, -60 * MIB as i64);
}

#[test]
fn where_one_has_gone_the_others_are_matched_by_their_blocks() {
    let (before, after) = (build(&[(10, 64, 2.0), (20, 4096, 1.0)]), build(&[(10, 4096, 1.0)]));
    let diff = compare(&before, &after);
    assert_eq!(diff.outcome, Outcome::Better);
    assert_eq!(changes(&diff), [(Status::Gone, Some(10), None), (Status::Same, Some(20), Some(10))]);
}

#[test]
fn the_outcome_follows_the_rates() {
    for (old, new, outcome) in [
        (1.0, 1.1, Outcome::NotFixed),
        (1.0, 2.0, Outcome::Worse),
        (0.0, 1.0, Outcome::Worse),
        (0.0, 0.0, Outcome::Same),
    ] {
        assert_eq!(
            compare(&build(&[(1, 64, old)]), &build(&[(1, 64, new)])).outcome,
            outcome,
            "{old} to {new}"
        );
    }
}

#[test]
fn a_trace_that_could_not_have_shown_the_leak_does_not_clear_it() {
    let (before, mut after) = (build(&[(1, 64, 0.1)]), build(&[(1, 64, 0.0)]));
    after.duration_s = 3.0;
    assert_eq!(compare(&before, &after).outcome, Outcome::Inconclusive);
    (after.duration_s, after.processes[0].verdict) = (30.0, Verdict::Inconclusive);
    assert_eq!(compare(&before, &after).outcome, Outcome::Inconclusive);
}

/// One site of `size(seconds)` MiB, in a process that ends like that.
fn run(size: impl Fn(f64) -> f64, ending: Option<Ending>) -> Report {
    let trace = trace(
        |t| vec![size(t)],
        |snapshot| snapshot.processes[0].ended = ending.filter(|_| snapshot.time.0 == 30_000),
    );
    report(&trace, &Suppressions::default())
}

#[test]
fn a_trace_that_ends_before_the_old_leak_began_or_in_a_crash_does_not_clear_it() {
    let (late, mut flat) = (run(|t| (t - 15.0).max(0.0) * 5.0, None), run(|_| 1.0, None));
    assert_eq!(compare(&late, &flat).outcome, Outcome::Fixed);
    assert_eq!(compare(&late, &run(|_| 1.0, Some(Ending::Signal(11)))).outcome, Outcome::Inconclusive);
    assert_eq!(compare(&late, &run(|_| 1.0, Some(Ending::OomKill))).outcome, Outcome::NotFixed);
    flat.duration_s = 12.0;
    assert_eq!(compare(&late, &flat).outcome, Outcome::Inconclusive);
}

#[test]
fn without_a_leak_the_peaks_decide() {
    let [small, large] = [20.0, 300.0].map(|size| run(|t| t.min(1.0) * size, None));
    assert_eq!(
        [compare(&small, &large).outcome, compare(&large, &small).outcome],
        [Outcome::Worse, Outcome::Better]
    );
    assert_eq!(compare(&run(|t| t, None), &large).outcome, Outcome::Worse);
}

#[test]
fn a_script_that_frees_all_as_it_exits_is_compared_at_its_peak() {
    let [before, after] =
        [2.0, 0.1].map(|rate| run(|t| if t < 29.6 { rate * t } else { 0.0 }, Some(Ending::Exit(0))));
    let diff = compare(&before, &after);
    assert_eq!((diff.outcome, diff.changes[0].status), (Outcome::Better, Status::Slower));
}

#[test]
fn names_lose_what_a_rebuild_changes() {
    let native = |function: &str| lasting_name(&Frame { function: function.into(), ..Frame::default() });
    assert_eq!(
        ["f(int) [clone .isra.0]", "f.part.3", "libz.so.1.3+0x1f0"].map(native),
        ["f(int)", "f", "libz"]
    );
    let managed = |(language, name): (Language, &str)| lasting_name(&language.frame(name.into(), None, None));
    let names =
        [(Language::Julia, "#step#12"), (Language::Java, "App.lambda$run$3"), (Language::Python, "f2")];
    assert_eq!(names.map(managed), ["#step", "App.lambda$run$", "f2"]);
}
