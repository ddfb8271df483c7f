//! How reliably auto mode finds one leaked block in a thousand, and what the collector needs over a long run.

use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};

use super::Programs;
use super::process::{Leakbpf, Running};

const RUNS: usize = 20;
const SECONDS: &str = "20";

/// The workload under leakbpf.
pub struct Trial {
    leakbpf: Leakbpf,
    target: Running,
}

pub struct Outcome {
    pub is_leak: bool,
    /// It is also ranked first, and sized within 25%.
    pub is_found: bool,
    pub error: f64,
    pub cost_percent: f64,
}

impl Trial {
    pub fn start(programs: &Programs, arguments: &[&str], options: &[&str]) -> Result<Self> {
        let mut target = Running::start(Command::new(&programs.needle).args(arguments))?;
        target.line_with("ready")?;
        Ok(Self { leakbpf: programs.attach(target.pid(), options)?, target })
    }

    pub fn go(&mut self) -> Result<()> {
        self.target.tell("")
    }

    pub fn finish(mut self) -> Result<Outcome> {
        let leaked: f64 = self.target.line_with("expect")?.rsplit(' ').next().context("no size")?.parse()?;
        let report = self.leakbpf.report()?;
        let process = &report["processes"][0];
        let (is_leak, site) = (process["verdict"] == "leak", &process["sites"][0]);
        let error = (site["retained_bytes"].as_f64().unwrap_or(0.0) / leaked - 1.0).abs();
        let is_found = is_leak && site["stack"][0]["function"] == "leaked" && error <= 0.25;
        Ok(Outcome {
            is_leak,
            is_found,
            error,
            cost_percent: process["overhead"]["percent"].as_f64().unwrap_or(0.0),
        })
    }
}

pub fn run(programs: &Programs) -> Result<()> {
    let (mut found, mut false_alarms, mut worst_error) = (0, 0, 0.0_f64);
    for _ in 0..RUNS {
        let mut leak = Trial::start(programs, &[SECONDS], &[])?;
        let mut control = Trial::start(programs, &[SECONDS, "control"], &[])?;
        leak.go().and_then(|()| control.go())?;
        let leak = leak.finish()?;
        found += usize::from(leak.is_found);
        worst_error = worst_error.max(leak.error);
        false_alarms += usize::from(control.finish()?.is_leak);
    }
    println!("\nOne leaked block in a thousand, traced for {SECONDS} s\n");
    println!(
        "| Called a leak, ranked first, sized within 25% | Largest error of size | Controls called a leak |"
    );
    println!("|---|---|---|");
    println!("| {found} of {RUNS} | {:.1}% | {false_alarms} of {RUNS} |", worst_error * 100.0);
    Ok(())
}

pub fn soak(programs: &Programs, minutes: u64) -> Result<()> {
    const READINGS: u64 = 6;
    println!("\nThe collector in auto mode on a program that churns and forks\n");
    println!("| After | RSS | Peak RSS | Share of one core |");
    println!("|---|---|---|---|");
    let mut target = Running::start(&mut Command::new(programs.needle.with_file_name("churn")))?;
    target.line_with("ready")?;
    let leakbpf = programs.attach(target.pid(), &[])?;
    target.tell("")?;
    let period = Duration::from_secs(minutes * 60 / READINGS);
    for reading in 1..=READINGS {
        let cpu_before = leakbpf.process.cpu_seconds()?;
        std::thread::sleep(period);
        let share = (leakbpf.process.cpu_seconds()? - cpu_before) / period.as_secs_f64() * 100.0;
        let (rss, peak) = (leakbpf.process.megabytes("VmRSS")?, leakbpf.process.megabytes("VmHWM")?);
        println!("| {} s | {rss:.0} MB | {peak:.0} MB | {share:.1}% |", period.as_secs() * reading);
    }
    println!("\nVerdict: {}", leakbpf.report()?["processes"][0]["verdict"]);
    Ok(())
}
