//! The options that come from BCC's memleak.

use crate::support::*;

fn workers(options: &[&str]) -> Report {
    let mut command = leakbpf();
    command
        .args(["--mode", "exact", "--format", "json"])
        .args(options)
        .arg("--")
        .arg(Workload::Workers.path());
    Report::of_success(&command.output().unwrap())
}

#[test]
fn sizes_narrow_the_sites_and_leave_the_verdict() {
    let report = workers(&["-z", "1k", "-Z", "2000"]);
    let process = report.process();
    assert_eq!(process.verdict, "leak");
    assert!(
        process.sites[0].passes_through("write_log") && process.growth["heap_live_bytes"] > 8 * MIB as i64
    );
    assert!(
        process.sites.iter().all(|site| (1024..=2000).contains(&(site.retained_bytes / site.count))),
        "{:#?}",
        process.sites
    );
}

#[test]
fn an_age_leaves_out_the_young() {
    let mut target = Target::start(&mut Workload::Simple.command());
    let tracers = ["500", "1h"].map(|age| Tracer::attach(&[&target], &["--mode", "exact", "--older", age]));
    target.go();
    target.wait_until_done();
    std::thread::sleep(std::time::Duration::from_secs(1));
    assert_eq!(tracers.map(|tracer| tracer.stop().process().total("heap")), [100_000, 0]);
}

#[test]
fn the_allocators_object_is_named_as_bcc_names_it() {
    for (object, is_found) in [("c", true), ("/lib/x86_64-linux-gnu/libc.so.6", true), ("libmissing", false)]
    {
        let report = trace(&mut Workload::Simple.command(), &["--mode", "exact", "-O", object]);
        assert_eq!(
            (report.process().total("heap"), !report.said.contains("warning")),
            (100_000, is_found),
            "{object}"
        );
    }
}

#[test]
fn a_habit_that_means_something_else_here_gets_a_hint() {
    for (arguments, hint) in [
        (&["-o", "500", "--", "true"][..], "--older 500"),
        (&["--format", "json", "-o", "5s", "--", "true"], "--older 5s"),
        (&["-c", "./app"], "leakbpf -- COMMAND"),
        (&["5", "3"], "--interval 5"),
        (&["-p", "2147483647", "5", "3"], "--interval 5"),
        (&["/bin/true"], "leakbpf -- /bin/true"),
        (&["report", "a", "--older", "1s"], "while tracing"),
        (&["-s", "10", "--", "true"], "--max-overhead"),
        (&["-z", "2k", "-Z", "1k", "--", "true"], "swap them"),
    ] {
        let output = leakbpf().args(arguments).output().unwrap();
        assert!(
            output.status.code() == Some(2) && said(&output).contains(hint),
            "{arguments:?}: {}",
            said(&output)
        );
    }
}
