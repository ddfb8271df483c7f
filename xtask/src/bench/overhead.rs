//! How much auto mode slows a target, beside the peers, and what it costs other processes.

use std::process::Command;

use anyhow::{Context, Result};

use super::peers::Peer;
use super::process::Running;
use super::{Programs, median};

const ROUNDS: usize = 15;
const SECONDS: u32 = 3;

/// A target, and how to measure the time that its work takes.
pub struct Case<'a> {
    pub name: &'a str,
    pub command: &'a dyn Fn() -> Command,
    /// What it prints once it can work.
    pub ready: &'a str,
    pub measure: &'a dyn Fn(&mut Running) -> Result<f64>,
}

pub fn run(programs: &Programs) -> Result<()> {
    println!(
        "\nSlowdown in auto mode, median and quartiles of {ROUNDS} new traces of {SECONDS} s, each against the runs around it\n"
    );
    println!("| Workload | leakbpf | Quartiles | Its own estimate | Live after | BCC memleak | heaptrack |");
    println!("|---|---|---|---|---|---|---|");
    let bench = || Command::new(&programs.workload);
    let order =
        |threads| move |target: &mut Running| target.ask(&format!("run allocations {SECONDS} {threads}"));
    let python = crate::runtimes::folder()?.join("pytorch/bin/python");
    let training = || {
        let mut command = Command::new(&python);
        command.arg(crate::setup::workspace().join("tests/workloads/bench_training.py"));
        command
    };
    let julia = crate::runtimes::folder()?.join("julia-1.12/bin/julia");
    let logging = || {
        let mut command = Command::new(&julia);
        command.arg(crate::setup::workspace().join("tests/workloads/bench_logging.jl"));
        command
    };
    let port = std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?.port().to_string();
    let redis = || {
        let mut command = Command::new("redis-server");
        command.args(["--bind", "127.0.0.1", "--port", &port, "--save", ""]);
        command
    };
    let cases = [
        Case { name: "Allocation loop", command: &bench, ready: "ready", measure: &order(1) },
        Case { name: "The same on two threads", command: &bench, ready: "ready", measure: &order(2) },
        Case { name: "PyTorch training", command: &training, ready: "ready", measure: &order(1) },
        Case { name: "Julia logging", command: &logging, ready: "ready", measure: &order(1) },
        Case {
            name: "Redis under load",
            command: &redis,
            ready: "Ready to accept",
            measure: &|_| time_per_request(&port),
        },
    ];
    for case in &cases {
        compare(programs, case)?;
    }
    Ok(())
}

fn compare(programs: &Programs, case: &Case) -> Result<()> {
    let mut target = Running::start(&mut (case.command)())?;
    target.line_with(case.ready)?;
    (case.measure)(&mut target)?;
    let (mut slowdowns, mut estimates, mut start) = (Vec::new(), Vec::new(), 0.0_f64);
    let mut untraced = vec![(case.measure)(&mut target)?];
    for round in 0..ROUNDS {
        let leakbpf = programs.attach(target.pid(), &[])?;
        start = start.max(leakbpf.seconds_to_start);
        let traced = (case.measure)(&mut target)?;
        estimates.extend(leakbpf.report()?["processes"][0]["overhead"]["percent"].as_f64());
        untraced.push((case.measure)(&mut target)?);
        slowdowns.push((2.0 * traced / (untraced[round] + untraced[round + 1]) - 1.0) * 100.0);
    }
    drop(target);
    let untraced = median(untraced);
    let [memleak, heaptrack] = [Peer::Memleak, Peer::Heaptrack].map(|peer| match peer.measure(case) {
        Ok(time) => format!("{:.2} times", time / untraced),
        Err(error) => format!("failed: {error}"),
    });
    slowdowns.sort_by(f64::total_cmp);
    let (least, most) = (slowdowns[ROUNDS / 4], slowdowns[ROUNDS - 1 - ROUNDS / 4]);
    let (slowdown, estimate) = (median(slowdowns), median(estimates));
    println!(
        "| {} | {slowdown:.1}% | {least:.1} to {most:.1}% | {estimate:.1}% | {start:.1} s | {memleak} | {heaptrack} |",
        case.name
    );
    Ok(())
}

/// A bounded load from one client on loopback.
fn time_per_request(port: &str) -> Result<f64> {
    let load =
        ["-h", "127.0.0.1", "-p", port, "-t", "set", "-r", "10000", "-P", "16", "-n", "1500000", "--csv"];
    let output = Command::new("redis-benchmark").args(load).output()?;
    let text = String::from_utf8_lossy(&output.stdout);
    let rate =
        text.lines().last().and_then(|line| line.split(',').nth(1)?.trim_matches('"').parse::<f64>().ok());
    Ok(1.0 / rate.context("redis-benchmark gave no rate")?)
}

pub fn tolls(programs: &Programs) -> Result<()> {
    println!("\nThe toll in auto mode, from pure loops, median of {ROUNDS} rounds\n");
    println!("| Work | Untraced | Added for the target | Added for a bystander |");
    println!("|---|---|---|---|");
    let orders = ["time syscalls", "time faults", "run ordinary 1 1"];
    let (mut target, mut bystander) = (programs.start_workload()?, programs.start_workload()?);
    let measure =
        |process: &mut Running| orders.iter().map(|order| process.ask(order)).collect::<Result<Vec<_>>>();
    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        let untraced = [measure(&mut target)?, measure(&mut bystander)?];
        let leakbpf = programs.attach(target.pid(), &[])?;
        rounds.push((untraced, [measure(&mut target)?, measure(&mut bystander)?]));
        leakbpf.report()?;
    }
    for (row, name) in ["A system call", "A page fault", "Ordinary work"].into_iter().enumerate() {
        let untraced = median(rounds.iter().map(|(untraced, _)| untraced[0][row]).collect());
        let [target, bystander] = [0, 1].map(|who| {
            median(rounds.iter().map(|(before, after)| after[who][row] - before[who][row]).collect())
        });
        if orders[row].starts_with("time") {
            println!("| {name} | {untraced:.0} ns | {target:.0} ns | {bystander:.0} ns |");
        } else {
            println!(
                "| {name} | | {:.1}% | {:.1}% |",
                target / untraced * 100.0,
                bystander / untraced * 100.0
            );
        }
    }
    Ok(())
}
