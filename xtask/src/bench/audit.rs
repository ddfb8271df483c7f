//! What it costs to watch many quiet processes, and to merge many recordings.

use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::Programs;
use super::process::Running;
use crate::{runtimes, setup};

const PROCESSES: usize = 1000;
const PERIOD: Duration = Duration::from_secs(30);

/// `--all` is run only in a PID namespace of its own, in which this program starts again.
pub fn isolate() -> Result<()> {
    let mut again = Command::new("unshare");
    again.args(["--pid", "--kill-child", "--mount-proc"]).arg(std::env::current_exe()?);
    ensure!(again.args(["bench", "--in-namespace"]).status()?.success(), "the audit failed");
    Ok(())
}

pub fn watch(programs: &Programs) -> Result<()> {
    ensure!(std::process::id() == 1, "this part needs a PID namespace of its own");
    for _ in 0..PROCESSES {
        // They end with the namespace.
        drop(Command::new("sleep").arg("1h").stdout(Stdio::null()).spawn()?);
    }
    println!(
        "\nWatching {PROCESSES} quiet processes with --all\n\n| Period | Share of one core | Peak RSS |\n|---|---|---|"
    );
    let leakbpf = programs.start_leakbpf(&["--all"])?;
    for period in 0..3 {
        let before = leakbpf.process.cpu_seconds()?;
        std::thread::sleep(PERIOD);
        let share = (leakbpf.process.cpu_seconds()? - before) / PERIOD.as_secs_f64() * 100.0;
        let (from, to) = ((PERIOD * period).as_secs(), (PERIOD * (period + 1)).as_secs());
        println!("| {from} to {to} s | {share:.1}% | {:.0} MB |", leakbpf.process.megabytes("VmHWM")?);
    }
    let report = leakbpf.report()?;
    let processes = report["processes"].as_array().context("no processes")?;
    println!(
        "\nStable: {} of {}",
        processes.iter().filter(|process| process["verdict"] == "stable").count(),
        processes.len()
    );
    Ok(())
}

pub fn merge(programs: &Programs) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (original, copies) = (folder.path().join("original"), folder.path().join("copies"));
    let mut python = Command::new(runtimes::folder()?.join("pytorch/bin/python"));
    let mut target =
        Running::start(python.arg(setup::workspace().join("tests/workloads/stories/training.py")).arg("30"))?;
    target.line_with("ready")?;
    let leakbpf = programs.attach(target.pid(), &["--record", &original.to_string_lossy()])?;
    target.tell("")?;
    target.line_with("done")?;
    let sites = leakbpf.report()?["processes"][0]["sites"].as_array().map_or(0, Vec::len);
    drop(target);

    println!(
        "\nMerging copies of a recording of PyTorch: 30 s, {sites} sites, {} kB\n",
        original.metadata()?.len() / 1000
    );
    println!("| Recordings | Time | Peak RSS |\n|---|---|---|");
    std::fs::create_dir(&copies)?;
    let mut made = 0;
    for count in [1000, 3000, 10_000] {
        (made..count)
            .try_for_each(|number| std::fs::hard_link(&original, copies.join(format!("{number}.leakbpf"))))?;
        made = count;
        let output = Command::new("time")
            .args(["--format", "%e %M"])
            .arg(&programs.leakbpf)
            .arg("report")
            .arg(&copies)
            .output()?;
        let said = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{said}");
        let (seconds, kibibytes) = said.trim().split_once(' ').context("time gave no figures")?;
        println!("| {count} | {seconds} s | {:.0} MB |", kibibytes.parse::<f64>()? * 1024.0 / 1e6);
    }
    Ok(())
}
