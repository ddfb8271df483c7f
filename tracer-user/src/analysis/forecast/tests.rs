use crate::analysis::tests::{MIB, trace};
use crate::analysis::{ProcessReport, Suppressions, Verdict, report};
use crate::ids::Pid;
use crate::ledger::{Breakdown, Counters, Limit, LimitKind, Snapshot};

fn limit(kind: LimitKind, scope: &str, mebibytes: u64, used_mebibytes: f64) -> Limit {
    let used_bytes = (used_mebibytes * MIB as f64) as u64;
    Limit { kind, scope: Some(scope.into()), bytes: mebibytes * MIB, used_bytes }
}

/// A process that leaks `rate` MiB/s for 30 s, under the limits that `at(seconds)` gives.
fn leaking(rate: f64, at: impl Fn(f64) -> Vec<Limit>, adjust: impl Fn(&mut Snapshot)) -> Vec<ProcessReport> {
    let under_limits = |snapshot: &mut Snapshot| {
        snapshot.processes[0].context.limits = at(snapshot.time.seconds());
        adjust(snapshot);
    };
    report(&trace(|t| vec![rate * t], under_limits), &Suppressions::default()).processes
}

#[track_caller]
fn assert_meets(process: &ProcessReport, kind: LimitKind, seconds: f64) {
    let found = process.next_limit().unwrap();
    assert_eq!((found.kind, found.seconds_left), (kind, process.seconds_to_limit));
    assert!((found.seconds_left.unwrap() / seconds - 1.0).abs() < 0.01, "{found:?}");
}

#[test]
fn the_limit_with_the_least_time_counts_and_not_the_lowest() {
    for kind in [LimitKind::Cgroup, LimitKind::CgroupHigh, LimitKind::SlurmJob, LimitKind::SlurmStep] {
        let limits = |_| vec![limit(LimitKind::Cgroup, "/a/b", 500, 60.0), limit(kind, "a", 1000, 800.0)];
        assert_meets(&leaking(2.0, limits, |_| ())[0], kind, 100.0);
    }
}

#[test]
fn processes_share_a_jobs_room_and_not_their_address_space() {
    let twin = |snapshot: &mut Snapshot| {
        let mut twin = snapshot.processes[0].clone();
        twin.id.pid = Pid(8);
        snapshot.processes.push(twin);
    };
    let job = |_| vec![limit(LimitKind::SlurmJob, "81", 1000, 600.0)];
    assert_meets(&leaking(2.0, job, twin)[1], LimitKind::SlurmJob, 100.0);
    let own = |t: f64| vec![limit(LimitKind::AddressSpace, "", 1000, 540.0 + 2.0 * t)];
    assert_meets(&leaking(2.0, own, twin)[1], LimitKind::AddressSpace, 200.0);
}

#[test]
fn address_space_runs_out_at_its_own_rate_whatever_the_verdict() {
    let growing = |t: f64| vec![limit(LimitKind::AddressSpace, "", 1000, 200.0 + 10.0 * t)];
    assert_meets(&leaking(1.0, growing, |_| ())[0], LimitKind::AddressSpace, 50.0);
    let untouched = &leaking(0.0, growing, |_| ())[0];
    assert_meets(untouched, LimitKind::AddressSpace, 50.0);
    assert!(untouched.verdict == Verdict::Stable && untouched.is_suspect());

    let steady = &leaking(0.0, |_| growing(0.0), |_| ())[0];
    assert!(steady.seconds_to_limit.is_none() && !steady.is_suspect());
}

#[test]
fn a_leak_inside_reserved_space_gets_the_latest_time() {
    let found = &leaking(2.0, |_| vec![limit(LimitKind::AddressSpace, "", 1060, 900.0)], |_| ())[0];
    assert_meets(found, LimitKind::AddressSpace, 500.0);
    assert!(found.limits[0].is_upper_bound);
}

#[test]
fn files_in_tmpfs_bring_no_polled_limit_closer() {
    let in_files = |snapshot: &mut Snapshot| {
        let account = &mut snapshot.processes[0].account;
        account.left_in_files = account.now.anonymous as i64;
        (account.now, account.growth) = (Counters::default(), Breakdown::default());
    };
    let found = leaking(2.0, |_| vec![limit(LimitKind::SlurmJob, "81", 100, 50.0)], in_files);
    assert_meets(&found[0], LimitKind::Machine, 16.0 * 1024.0);
}
