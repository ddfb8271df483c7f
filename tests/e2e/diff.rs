//! `diff` across a rebuild.

use serde_json::Value;

use crate::support::*;

#[test]
fn a_mended_leak_is_gone_and_the_one_that_moved_is_the_same() {
    let folder = tempfile::tempdir().unwrap();
    let [old, new] = std::thread::scope(|scope| {
        let folder = folder.path();
        let start = |(name, workload): (&'static str, Workload)| {
            scope.spawn(move || record(folder, name, workload.command().arg("8")))
        };
        [("old", Workload::Workers), ("new", Workload::FixedWorkers)]
            .map(start)
            .map(|thread| thread.join().unwrap())
    });
    let diff =
        |from, to, options: &[&str]| leakbpf().arg("diff").args([from, to]).args(options).output().unwrap();

    let json: Value = serde_json::from_slice(&diff(&old, &new, &["--format", "json"]).stdout).unwrap();
    let (mended, moved) = (&json["changes"][0], &json["changes"][1]);
    assert_eq!(json["outcome"], "better", "{}", json["reason"]);
    assert!(["gone", "stopped"].contains(&mended["status"].as_str().unwrap()), "{mended}");
    assert_eq!(mended["before"]["frame"]["line"], line_of("workers.c", "order"));
    assert_eq!(
        [&moved["before"]["frame"]["function"], &moved["after"]["frame"]["function"]],
        ["write_log"; 2]
    );
    assert_ne!(moved["before"]["frame"]["line"], moved["after"]["frame"]["line"]);

    let text = said(&diff(&old, &new, &[]));
    assert!(
        text.starts_with("BETTER. ")
            && text.contains(&format!("in write_log (was line {})", line_of("workers.c", "log"))),
        "{text}"
    );
    assert!(
        said(&diff(&new, &old, &[])).starts_with("WORSE. ")
            && said(&diff(&old, &old, &[])).starts_with("NOT FIXED. ")
    );
    assert_eq!(diff(&new, &old, &["--fail-on-leak"]).status.code(), Some(3));

    let folded = said(&diff(&old, &new, &["--format", "folded"]));
    let column = |from_end| {
        folded
            .lines()
            .map(|line| line.rsplit(' ').nth(from_end).unwrap().parse::<u64>().unwrap())
            .sum::<u64>()
    };
    assert_eq!([&json["before"]["retained_bytes"], &json["after"]["retained_bytes"]], [column(1), column(0)]);
    let svg = said(&diff(&old, &new, &["--format", "svg"]));
    assert!(svg.contains("<title>[shrank] (") && svg.contains("<title>\u{2212} take_order ("));

    let known = folder.path().join("known.txt");
    std::fs::write(&known, "write_log").unwrap();
    let fixed = diff(&old, &new, &["--fail-on-leak", "--suppressions", known.to_str().unwrap()]);
    assert!(fixed.status.success() && said(&fixed).starts_with("FIXED. "), "{}", said(&fixed));
}

#[test]
fn a_missing_recording_or_a_format_without_a_comparison_is_refused() {
    let recording = crate::recordings::version_1();
    crate::errors::assert_fails(
        leakbpf().arg("diff").arg(&recording).arg("/no/such"),
        &["/no/such", "no such file"],
    );
    let output =
        leakbpf().arg("diff").args([&recording, &recording]).args(["--format", "html"]).output().unwrap();
    assert!(output.status.code() == Some(2) && said(&output).contains("diff.svg"));
}
