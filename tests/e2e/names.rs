//! Names from a target stay text in every format.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::process::Command;

use crate::support::*;

#[test]
fn hostile_names_of_processes_threads_symbols_and_paths() {
    let folder = tempfile::tempdir().unwrap();
    // Without DWARF, the name comes from the symbol table.
    let copy = folder.path().join(OsStr::from_bytes(b"a;<i>\x1b[2J\xff"));
    let mut objcopy = Command::new("objcopy");
    objcopy
        .args(["--strip-debug", "--redefine-sym"])
        .arg(OsStr::from_bytes(b"renamed=</script><i>;\"'\n\x1b[2J 7"));
    objcopy.arg("--redefine-sym").arg(OsStr::from_bytes(b"main=\xff"));
    assert!(objcopy.arg(Workload::Names.path()).arg(&copy).status().unwrap().success());
    let mut targets = [Target::start(&mut Workload::Names.command()), Target::start(&mut Command::new(copy))];
    let recording = folder.path().join("names.leakbpf");
    let tracer = Tracer::attach(
        &[&targets[0], &targets[1]],
        &["--mode", "exact", "--record", recording.to_str().unwrap()],
    );
    targets.iter_mut().for_each(Target::go);
    targets.iter_mut().for_each(|target| _ = target.wait_until_done());
    let report = tracer.stop();
    assert!(
        report.processes.iter().all(|process| process.comm == "<b>\"';\n\x1b[2J\u{9b}\u{fffd}"),
        "{report:?}"
    );
    let total: u64 =
        report.processes.iter().flat_map(|process| &process.sites).map(|site| site.retained_bytes).sum();

    let render = |verb: &str, format: &str| {
        let mut command = leakbpf();
        command.arg(verb).args((verb == "diff").then_some(&recording)).arg(&recording);
        let text = String::from_utf8(
            command.args(["--split", "thread", "--format", format]).output().unwrap().stdout,
        )
        .unwrap();
        assert!(
            text.len() > 200 && !text.contains(|c: char| c.is_control() && c != '\n' && c != '\t'),
            "{format}: {text}"
        );
        text
    };
    let [text, _, folded, svg] =
        ["text", "json", "folded", "svg"].map(|format| (render("diff", format), render("report", format)).1);
    assert!(
        text.contains(r#"</script><i>;"'\n\u{1b}[2J"#) && text.contains(r#"<b>"';\n\u{1b}[2J"#),
        "{text}"
    );
    let weights = folded.lines().map(|line| line.rsplit_once(' ').unwrap().1.parse::<u64>().unwrap());
    assert_eq!(weights.sum::<u64>(), total);
    assert!(folded.lines().all(|line| line.split(';').next().unwrap().contains(" (pid ")), "{folded}");
    assert!(
        !svg.contains("<i>") && !svg.contains("<b>") && svg.contains(&format!(r#"total_samples="{total}""#))
    );
    fs::write(folder.path().join("a.svg"), svg).unwrap();
    let parse = "import sys, xml.dom.minidom as dom; dom.parse(sys.argv[1])";
    assert!(
        Command::new("/usr/bin/python3")
            .args(["-c", parse])
            .arg(folder.path().join("a.svg"))
            .status()
            .unwrap()
            .success()
    );
    assert!(!report.said.contains(['\x1b', '\u{9b}']));

    if let Some(traces) = crate::outputs::pprof(&recording, &["-traces"]) {
        assert!(traces.contains(r"\u{1b}[2J") && !traces.contains('\x1b'), "{traces}");
    }
    let terminal = crate::top::Terminal::start(&format!("top {}", recording.display()));
    terminal.wait_for(r#"<b>"';\n\u{1b}[2J"#);
    crate::browser::check("names", &recording, &[]);
}
