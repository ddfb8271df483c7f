//! The formats agree with each other, and reach the user in the right way.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::{Command, Stdio};

use crate::support::*;

#[test]
fn the_flame_graph_and_the_folded_stacks_have_the_totals_of_the_json() {
    let folder = tempfile::tempdir().unwrap();
    let [folded, svg, text] =
        ["a.folded", "a.svg", "a.txt"].map(|name| folder.path().join(name).to_str().unwrap().to_owned());
    let report = trace(
        &mut Workload::EntryPoints.command(),
        &["--mode", "exact", "-o", &folded, "-o", &svg, "-o", &text],
    );
    let total: u64 = report.process().sites.iter().map(|site| site.retained_bytes).sum();

    let folded = fs::read_to_string(folded).unwrap();
    assert_eq!(weight_through(&folded, ""), total);
    assert!(
        folded.lines().any(|line| line.starts_with("_start;") && line.ends_with(";main;by_malloc 10010")),
        "{folded}"
    );

    let svg = fs::read_to_string(svg).unwrap().replace(',', "");
    assert!(
        svg.contains(&format!("<title>all ({total} bytes")) && svg.contains("<title>by_calloc (10020 bytes")
    );
    let text = fs::read_to_string(text).unwrap();
    assert!(
        text.contains("1. entry_points.c:")
            && text.contains(" in above_mmap_threshold    10 MiB in 10 blocks"),
        "{text}"
    );
}

/// What `go tool pprof` says of a recording.
pub fn pprof(recording: &Path, options: &[&str]) -> Option<String> {
    let (pprof, profile) = (runtime("go/bin/pprof")?, recording.with_extension("pb.gz"));
    assert!(
        leakbpf().arg("report").arg(recording).arg("-o").arg(&profile).output().unwrap().status.success()
    );
    Some(said(&Command::new(pprof).arg("-symbolize=none").args(options).arg(profile).output().unwrap()))
}

#[test]
fn every_format_weight_and_split_has_the_totals_of_the_json() {
    let folder = tempfile::tempdir().unwrap();
    let recording = record(folder.path(), "node1", &Workload::Workers.command());
    let run = |options: &[&str]| leakbpf().arg("report").arg(&recording).args(options).output().unwrap();
    let report = Report::of_success(&run(&["--format", "json"]));
    let sum = |field: fn(&Site) -> u64| report.process().sites.iter().map(field).sum::<u64>();
    for (weight, sample_type, total, unit) in [
        ("retained", "inuse_space", sum(|site| site.retained_bytes), "B"),
        ("resident", "resident_space", sum(|site| site.resident_bytes), "B"),
        ("count", "inuse_objects", sum(|site| site.count), ""),
        ("faults", "page_faults", report.process().rest["page_faults"].as_u64().unwrap(), ""),
    ] {
        for (split, part) in
            [("none", ";work;"), ("process", "workers (pid "), ("thread", ");orders (thread ")]
        {
            let [folded, svg] = ["folded", "svg"]
                .map(|format| said(&run(&["--weight", weight, "--split", split, "--format", format])));
            assert_eq!(weight_through(&folded, ""), total, "{weight} by {split}");
            assert!(
                folded.contains(part) && svg.contains(&format!(r#"total_samples="{total}""#)),
                "{folded}"
            );
        }
        let options =
            ["-top", "-sample_index", sample_type, if unit == "B" { "-unit=B" } else { "-unit=minimum" }];
        let Some(top) = pprof(&recording, &options) else { continue };
        assert!(top.contains(&format!("of {total}{unit} total")) && top.contains(" take_order"), "{top}");
    }
    // The pages of these faults were all given back.
    let faults = said(&run(&["--weight", "faults", "--format", "folded"]));
    assert_near("faults", weight_through(&faults, ";scratch;"), 40 * 100, 10);
}

pub fn weight_through(folded: &str, part: &str) -> u64 {
    let lines = folded.lines().filter(|line| line.contains(part));
    lines.map(|line| line.rsplit_once(' ').unwrap().1.parse::<u64>().unwrap()).sum()
}

#[test]
fn colour_is_for_a_terminal_that_has_not_declined_it() {
    let line =
        format!("{} report {}", leakbpf().get_program().display(), crate::recordings::version_1().display());
    let on_terminal = |no_color: &str| {
        let mut script = Command::new("script");
        script
            .args(["-qec", &line, "/dev/null"])
            .envs([("TERM", "xterm"), ("NO_COLOR", no_color)])
            .stdin(Stdio::null());
        said(&script.output().unwrap())
    };
    assert!(on_terminal("").contains("\x1b[31mLEAK"));
    assert!(on_terminal("1").contains(": LEAK") && !on_terminal("1").contains('\x1b'));
}

#[test]
fn no_format_and_no_verb_minds_a_closed_pipe() {
    let recording = crate::recordings::version_1().display().to_string();
    let formats = ["text", "json", "folded", "svg", "html", "pprof"]
        .map(|format| vec!["report", &recording, "--format", format]);
    for arguments in formats.into_iter().chain([
        vec!["diff", &recording, &recording],
        vec!["completions", "bash"],
        vec!["--help"],
    ]) {
        let (_, writer) = std::io::pipe().unwrap();
        let output = leakbpf().args(&arguments).stdout(writer).output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{arguments:?}: {output:?}");
    }
}

#[test]
fn under_sudo_the_command_runs_as_the_user_who_also_owns_the_files() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("report.json");
    let mut command = leakbpf();
    command.env("SUDO_UID", "65534").env("SUDO_GID", "65534").current_dir("/");
    let output = command.arg("-o").arg(&path).args(["--", "id", "-u"]).output().unwrap();
    assert!(output.status.success() && output.stdout.starts_with(b"65534\n"), "{output:?}");
    let about = fs::metadata(path).unwrap();
    assert_eq!((about.uid(), about.gid(), about.mode() & 0o777), (65534, 65534, 0o600));
}

#[test]
fn interim_reports_in_json_come_one_on_a_line() {
    let target = Target::start(&mut Workload::Simple.command());
    let output = Tracer::attach(&[&target], &["-i", "200ms", "-d", "2s"]).wait();
    let reports: Vec<Report> = output
        .stdout
        .trim_ascii()
        .split(|byte| *byte == b'\n')
        .map(|line| Report::parse(line, b""))
        .collect();
    assert!(reports.len() >= 2 && reports.iter().all(|report| report.process().pid == target.pid()));
}

#[test]
fn the_status_line_shows_on_a_terminal_only() {
    let target = Target::start(&mut Workload::Simple.command());
    let line = format!("{} -p {} -d 2", leakbpf().get_program().display(), target.pid());
    let run = |program: &str, arguments: &[&str]| {
        let output =
            Command::new(program).args(arguments).env("TERM", "xterm").stdin(Stdio::null()).output().unwrap();
        String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned()
    };
    let (on_terminal, in_pipe) = (run("script", &["-qec", &line, "/dev/null"]), run("sh", &["-c", &line]));
    assert!(
        on_terminal.contains("held by new allocations") && on_terminal.contains("No events lost"),
        "{on_terminal}"
    );
    assert!(!in_pipe.contains(['\x1b', '\r']) && in_pipe.contains("No events lost"), "{in_pipe}");
}

#[test]
fn a_closed_pipe_is_no_failure_and_the_files_are_still_written() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("report.json");
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let status = leakbpf()
        .arg("-o")
        .arg(&path)
        .args(["--", "true"])
        .stdout(writer.try_clone().unwrap())
        .stderr(writer)
        .status();
    assert!(status.unwrap().success());
    assert_eq!(Report::parse(&fs::read(path).unwrap(), b"").process().comm, "true");
}
