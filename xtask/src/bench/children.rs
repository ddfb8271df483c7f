//! What tracing costs a program that keeps starting processes, and what thousands of workers cost the tracer.

use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::process::Running;
use super::{Programs, median};
use crate::setup;

const ROUNDS: usize = 15;
const SECONDS: f64 = 3.0;
const SHELL_LOOP: &str =
    "echo ready; while read n; do while [ $n -gt 0 ]; do /bin/true; n=$((n - 1)); done; echo result 0; done";

pub fn forks(programs: &Programs) -> Result<()> {
    println!("\nSlowdown in auto mode, median and quartiles of {ROUNDS} new traces of {SECONDS} s\n");
    println!("| Workload | Untraced, for each child | leakbpf | Quartiles | Its own estimate |");
    println!("|---|---|---|---|---|");
    let forking = setup::target_directory().join("workloads/bench_forks");
    compare(programs, "A fork for each job", &mut Command::new(forking))?;
    compare(programs, "A loop of `/bin/true` in dash", Command::new("dash").args(["-c", SHELL_LOOP]))?;
    compare(programs, "The same in bash", Command::new("bash").args(["-c", SHELL_LOOP]))
}

fn compare(programs: &Programs, name: &str, command: &mut Command) -> Result<()> {
    let mut target = Running::start(command)?;
    target.line_with("ready")?;
    let pid = target.pid();
    let mut time = |children: u32| {
        let began = Instant::now();
        target.ask(&children.to_string()).map(|_| began.elapsed().as_secs_f64() / f64::from(children))
    };
    let children = (SECONDS / time(500)?) as u32;
    let (mut untraced, mut slowdowns, mut estimates) = (vec![time(children)?], Vec::new(), Vec::new());
    for round in 0..ROUNDS {
        let leakbpf = programs.attach(pid, &[])?;
        let traced = time(children)?;
        estimates.extend(leakbpf.report()?["jobs"][0]["overhead_percent"].as_f64());
        untraced.push(time(children)?);
        slowdowns.push((2.0 * traced / (untraced[round] + untraced[round + 1]) - 1.0) * 100.0);
    }
    slowdowns.sort_by(f64::total_cmp);
    let (least, most) = (slowdowns[ROUNDS / 4], slowdowns[ROUNDS - 1 - ROUNDS / 4]);
    let (each, slowdown, estimate) = (median(untraced) * 1e3, median(slowdowns), median(estimates));
    println!("| {name} | {each:.2} ms | {slowdown:.1}% | {least:.1} to {most:.1}% | {estimate:.1}% |");
    Ok(())
}

pub fn workers(programs: &Programs) -> Result<()> {
    const DURATION: Duration = Duration::from_secs(10);
    println!("\nA trace of {} s of a parent with idle workers\n", DURATION.as_secs());
    println!(
        "| Workers | Started | Probes live after | leakbpf ended late by | Most threads | Processes reported |"
    );
    println!("|---|---|---|---|---|---|");
    for (workers, is_early) in [(500, false), (2000, false), (2000, true)] {
        let job = setup::target_directory().join("workloads/job");
        let mut target = Running::start(Command::new(job).args(["many", &workers.to_string()]))?;
        target.line_with("ready")?;
        let mut start_workers = |is_due: bool| match is_due {
            true => target.tell("").and_then(|()| target.line_with("done")).map(|_| target.pid()),
            false => Ok(target.pid()),
        };
        let leakbpf = programs.attach(start_workers(is_early)?, &[])?;
        let (began, tracer, live) = (Instant::now(), leakbpf.process.pid(), leakbpf.seconds_to_start);
        let (report, late, threads) = std::thread::scope(|scope| {
            let counter = scope.spawn(|| {
                let counts = std::iter::from_fn(|| {
                    std::thread::sleep(Duration::from_millis(20));
                    threads(tracer)
                });
                counts.max().unwrap_or(0)
            });
            start_workers(!is_early)?;
            std::thread::sleep(DURATION.saturating_sub(began.elapsed()));
            let report = leakbpf.report()?;
            anyhow::Ok((report, (began.elapsed() - DURATION).as_secs_f64(), counter.join().unwrap_or(0)))
        })?;
        let (when, reported) = (
            if is_early { "Before the trace" } else { "During it" },
            report["processes"].as_array().map_or(0, Vec::len),
        );
        println!("| {workers} | {when} | {live:.1} s | {late:.1} s | {threads} | {reported} |");
    }
    Ok(())
}

/// Of a process and its children, while it is there.
fn threads(pid: u32) -> Option<usize> {
    let own: Vec<_> = std::fs::read_dir(format!("/proc/{pid}/task")).ok()?.flatten().collect();
    let children: String =
        own.iter().flat_map(|thread| std::fs::read_to_string(thread.path().join("children"))).collect();
    Some(
        own.len()
            + children.split_whitespace().filter_map(|child| threads(child.parse().ok()?)).sum::<usize>(),
    )
}
