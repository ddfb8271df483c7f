//! The processes of a benchmark: workloads that take orders, and leakbpf.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, bail};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

use super::Programs;

/// A child that is ended when this is dropped.
pub struct Running {
    child: Child,
    output: BufReader<ChildStdout>,
}

impl Running {
    pub fn start(command: &mut Command) -> Result<Self> {
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut child = child.with_context(|| format!("cannot run {command:?}"))?;
        Ok(Self { output: BufReader::new(child.stdout.take().context("no output")?), child })
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// The next line that has `part`.
    pub fn line_with(&mut self, part: &str) -> Result<String> {
        for line in (&mut self.output).lines() {
            let line = line?;
            if line.contains(part) {
                return Ok(line);
            }
        }
        bail!("pid {} ended before it said {part:?}", self.pid())
    }

    pub fn tell(&mut self, line: &str) -> Result<()> {
        Ok(writeln!(self.child.stdin.as_ref().context("no input")?, "{line}")?)
    }

    /// Gives a workload an order, and reads the number that it answers with.
    pub fn ask(&mut self, order: &str) -> Result<f64> {
        self.tell(order)?;
        Ok(self.line_with("result ")?.trim_start_matches("result ").parse()?)
    }

    pub fn interrupt(&self) -> Result<()> {
        Ok(kill(Pid::from_raw(self.pid() as i32), Signal::SIGINT)?)
    }

    /// A field of its status file, such as `VmHWM`.
    pub fn megabytes(&self, field: &str) -> Result<f64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.pid()))?;
        let kilobytes = status
            .lines()
            .find_map(|line| line.strip_prefix(field)?.split_whitespace().nth(1)?.parse::<f64>().ok());
        Ok(kilobytes.context("no such field")? * 1024.0 / 1e6)
    }

    pub fn cpu_seconds(&self) -> Result<f64> {
        let clock = nix::time::clock_getcpuclockid(Pid::from_raw(self.pid() as i32))?;
        Ok(std::time::Duration::from(clock.now()?).as_secs_f64())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

impl Programs {
    pub fn start_workload(&self) -> Result<Running> {
        self.start(&mut Command::new(&self.workload))
    }

    /// Debian's BCC puts its probes on with a setting that no other tracer's probe on the same instruction may
    /// differ from. So that both can run at once, BCC's target gets a copy of the C library.
    pub fn start_workload_for_memleak(&self) -> Result<Running> {
        self.start(Command::new(&self.workload).env("LD_LIBRARY_PATH", super::peers::libraries()?))
    }

    fn start(&self, command: &mut Command) -> Result<Running> {
        let mut workload = Running::start(command)?;
        workload.line_with("ready")?;
        Ok(workload)
    }

    /// Returns once the probes are live.
    pub fn attach(&self, pid: u32, options: &[&str]) -> Result<Leakbpf> {
        self.start_leakbpf(&[&["--pid", &pid.to_string()], options].concat())
    }

    pub fn start_leakbpf(&self, options: &[&str]) -> Result<Leakbpf> {
        let began = Instant::now();
        let mut command = Command::new("sh");
        command.args(["-c", r#"exec "$@" 2>&1"#, "sh"]).arg(&self.leakbpf);
        let mut process = Running::start(command.args(["--format", "json"]).args(options))?;
        process.line_with("leakbpf: tracing")?;
        Ok(Leakbpf { process, seconds_to_start: began.elapsed().as_secs_f64() })
    }
}

pub struct Leakbpf {
    pub process: Running,
    pub seconds_to_start: f64,
}

impl Leakbpf {
    pub fn report(mut self) -> Result<Value> {
        self.process.interrupt()?;
        let report = serde_json::from_str(&self.process.line_with(r#"{"schema""#)?)?;
        self.process.child.wait()?;
        Ok(report)
    }
}

/// The heap sites of a report's first process.
pub fn heap_sites(report: &Value) -> impl Iterator<Item = &Value> {
    report["processes"][0]["sites"].as_array().into_iter().flatten().filter(|site| site["kind"] == "heap")
}
