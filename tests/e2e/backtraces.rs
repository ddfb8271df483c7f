//! Frames are checked against each runtime's own backtrace at the same point. `--full` adds the ignored versions.

use std::process::Command;

use crate::support::*;

type Backtrace = Vec<(String, i64)>;

/// Gives the report, and the backtraces that the workload printed, by the size that it took at each.
fn run(command: &mut Command) -> (Report, Vec<(u64, Backtrace)>) {
    let mut target = Target::start(command);
    let tracer = Tracer::attach(&[&target], &["--mode", "exact"]);
    target.go();
    let lines = target.read_until("done");
    let report = tracer.stop();
    target.finish();
    let parse = |line: &String| {
        let parts: Vec<&str> = line.strip_prefix("backtrace ")?.split('|').collect();
        let frames = parts[1..].chunks(2).map(|pair| (pair[0].to_owned(), pair[1].parse().unwrap()));
        Some((parts[0].parse().unwrap(), frames.collect()))
    };
    (report, lines.iter().filter_map(parse).collect())
}

fn is_in(frame: &Frame, language: &str) -> bool {
    frame.module.as_deref() == Some(language) && frame.module_directory.is_none()
}

/// Frames inside the function that took the backtrace are the runtime's, on the way to the allocator.
fn check(command: &mut Command, language: &str, count: usize) -> Report {
    let (report, backtraces) = run(command);
    assert_eq!(backtraces.len(), count);
    for (size, expected) in backtraces {
        let is_taken_here = |site: &&Site| match site.kind.as_str() {
            "heap" => site.retained_bytes == size * site.count,
            _ => {
                site.retained_bytes >= size / 2
                    && site.stack.iter().find(|frame| is_in(frame, language)).is_some_and(|frame| {
                        expected[0] == (frame.function.clone(), frame.line.unwrap_or(0) as i64)
                    })
                    && size % PAGE == 0
            }
        };
        let sites: Vec<&Site> = report.process().sites.iter().filter(is_taken_here).collect();
        let found = |site: &&Site| -> Backtrace {
            // Java's backtraces leave out the classes that it generates, which have no file, and one helper.
            let frames = site.stack.iter().filter(|frame| {
                is_in(frame, language) && frame.file.is_some() && frame.function != "java.lang.Thread.runWith"
            });
            let frames =
                frames.map(|frame| (frame.function.clone(), frame.line.map_or(-1, |line| line as i64)));
            frames.skip_while(|(function, _)| *function != expected[0].0).collect()
        };
        assert!(
            !sites.is_empty() && sites.iter().all(|site| found(site) == expected),
            "{size}: {expected:?}\n{:?}\n{sites:#?}",
            sites.first().map(found)
        );
    }
    report
}

fn check_python(command: &mut Command) {
    let report = check(command.arg(sources().join("backtraces/frames.py")), "python", 14);
    let site = report.process().sites_through("<lambda>").find(|site| site.retained_bytes == 70011).unwrap();
    let position = |name| site.functions().iter().position(|function| *function == name).unwrap();
    let native_between = &site.stack[position("<lambda>") + 1..position("main")];
    assert!(
        native_between.len() >= 2,
        "the native frames of `sorted` lie between them: {:?}",
        site.functions()
    );
    assert!(!site.truncated, "{:?}", site.functions());
}

fn python(version: &str) {
    let Some(program) = runtime(&format!("python-{version}/bin/python")) else { return };
    check_python(&mut Command::new(program));
}

#[test]
fn a_subinterpreter_has_its_own_frames() {
    let Some(program) = runtime("python-3.14/bin/python") else { return };
    let report = trace(
        Command::new(program).arg(sources().join("backtraces/subinterpreter.py")),
        &["--mode", "exact"],
    );
    let site =
        report.process().sites.iter().find(|site| (70_020..70_100).contains(&site.retained_bytes)).unwrap();
    let frame = site.stack.iter().find(|frame| is_in(frame, "python")).unwrap();
    assert_eq!(
        (&*frame.function, frame.line),
        ("inside", Some(line_of("backtraces/subinterpreter.py", "inside")))
    );
}

fn hotspot(version: u32, options: &[&str]) {
    let Some((mut command, _classes)) = java(version, "backtraces/Frames.java", options) else { return };
    let report = check(&mut command, "java", 6);
    let process = report.process();
    let through_tiers =
        process.sites_through("Frames.inlined").filter(|site| site.retained_bytes == 7000 * site.count);
    assert_eq!(through_tiers.map(|site| site.count).collect::<Vec<_>>(), [10]);
    assert!(process.sites_through("Frames.plain").all(|site| !site.truncated));
}

fn julia(version: &str) {
    let Some(program) = runtime(&format!("julia-{version}/bin/julia")) else { return };
    check(
        Command::new(program).arg("--startup-file=no").arg(sources().join("backtraces/frames.jl")),
        "julia",
        7,
    );
}

macro_rules! versions {
    ($($(#[$ignore:meta])? $name:ident: $check:expr,)*) => {$(
        #[test]
        $(#[$ignore])?
        fn $name() {
            $check;
        }
    )*};
}

versions! {
    python_3_9: python("3.9"),
    #[ignore] python_3_10: python("3.10"),
    #[ignore] python_3_11: python("3.11"),
    #[ignore] python_3_12: python("3.12"),
    #[ignore] python_3_13: python("3.13"),
    python_3_14: python("3.14"),
    #[ignore] python_3_14_without_the_gil: python("3.14t"),
    the_systems_stripped_python: check_python(&mut Command::new("/usr/bin/python3")),
    java_17: hotspot(17, &[]),
    java_21: hotspot(21, &[]),
    #[ignore] java_17_interpreted: hotspot(17, &["-Xint"]),
    #[ignore] java_21_compiled_at_once: hotspot(21, &["-XX:-TieredCompilation", "-Xbatch", "-XX:+UseG1GC"]),
    julia_1_8: julia("1.8"),
    #[ignore] julia_1_10: julia("1.10"),
    julia_1_12: julia("1.12"),
}

#[test]
fn python_as_a_shared_library() {
    let Some(home) = runtime("python-3.14") else { return };
    check_python(
        Workload::EmbeddedPython.command().env("PYTHONHOME", &home).arg(home.join("lib/libpython3.14.so")),
    );
}

fn check_unknown(command: &mut Command, language: &str) {
    let (report, _) = run(command);
    let process = report.process();
    assert!(process.sites.iter().any(|site| site.retained_bytes >= 70000 && !site.stack.is_empty()));
    assert!(process.sites.iter().flat_map(|site| &site.stack).all(|frame| !is_in(frame, language)));
    assert!(process.rest["notes"].to_string().contains("native frames only"), "{}", process.rest["notes"]);
}

#[test]
fn an_unknown_python_gives_native_frames_and_says_so() {
    let Some(program) = runtime("python-3.8/bin/python") else { return };
    check_unknown(Command::new(program).arg(sources().join("backtraces/frames.py")), "python");
}

#[test]
#[ignore]
fn an_unknown_java_gives_native_frames_and_says_so() {
    let Some((mut command, _classes)) = java(25, "backtraces/Frames.java", &[]) else { return };
    check_unknown(&mut command, "java");
}

#[test]
fn node_through_a_perf_map_and_through_a_jitdump() {
    let Some(node) = runtime("node/bin/node") else { return };
    for option in ["--perf-basic-prof", "--perf-prof"] {
        let folder = tempfile::tempdir().unwrap();
        let mut command = Command::new(&node);
        command.current_dir(&folder).args([
            option,
            "--interpreted-frames-native-stack",
            "--max-lazy",
            "--no-sparkplug",
            "--no-opt",
        ]);
        let report = trace(command.arg(sources().join("buffers.js")), &["--mode", "exact"]);
        let process = report.process();
        let _ = std::fs::remove_file(format!("/tmp/perf-{}.map", process.pid));
        let frame = &process.rest["findings"][0]["frame"];
        assert_eq!(frame["function"], "keepBuffer", "{option}: {:?}", process.sites[0].functions());
        assert!(frame["file"].as_str().unwrap().ends_with("buffers.js"));
        // In a burst at a new call site some stacks can be cut, and then they must say so.
        let sites = process
            .sites
            .iter()
            .filter(|site| site.kind == "heap" && (site.truncated || site.passes_through("keepBuffer")));
        assert!(sites.map(|site| site.retained_bytes).sum::<u64>() >= 200 * 100_000);
    }
}
