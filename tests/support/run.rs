//! Starts targets and tracers, and keeps them in step.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStderr, ChildStdout, Command, Output, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::Report;

pub fn leakbpf() -> Command {
    assert!(
        nix::unistd::geteuid().is_root(),
        "this test loads eBPF and cannot run without root; run `cargo xtask test`"
    );
    let mut command = Command::new(env!("CARGO_BIN_EXE_leakbpf"));
    command.env_remove("SUDO_UID").stdin(Stdio::null());
    command
}

/// Ends its process, if need be, when a test fails.
struct Owned(Child);

impl Drop for Owned {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// A workload that has said "ready".
pub struct Target {
    child: Owned,
    output: BufReader<ChildStdout>,
    /// What it printed before that.
    pub greeting: Vec<String>,
}

impl Target {
    pub fn start(command: &mut Command) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut target = Self {
            output: BufReader::new(child.stdout.take().unwrap()),
            child: Owned(child),
            greeting: Vec::new(),
        };
        target.greeting = target.read_until("ready");
        target
    }

    pub fn pid(&self) -> u32 {
        self.child.0.id()
    }

    pub fn go(&mut self) {
        self.child.0.stdin.as_ref().unwrap().write_all(b"\n").unwrap();
    }

    /// Waits for "done", and gives the bytes that the workload expects for each function.
    pub fn wait_until_done(&mut self) -> BTreeMap<String, u64> {
        let lines = self.read_until("done");
        let expectations = lines.iter().filter_map(|line| line.strip_prefix("expect ")?.split_once(' '));
        expectations.map(|(function, bytes)| (function.to_owned(), bytes.parse().unwrap())).collect()
    }

    pub fn read_until(&mut self, last: &str) -> Vec<String> {
        let mut lines = Vec::new();
        for line in (&mut self.output).lines().map(Result::unwrap) {
            if line == last {
                return lines;
            }
            lines.push(line);
        }
        panic!("the workload ended before it said {last:?}: {:?}", self.child.0.wait());
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid() as i32), signal).unwrap();
    }

    /// Lets it end, and checks that tracing has done it no harm.
    pub fn finish(mut self) {
        assert!(self.child.0.wait().unwrap().success());
    }
}

/// A leakbpf whose probes are live.
pub struct Tracer {
    child: Owned,
    errors: BufReader<ChildStderr>,
    said: String,
}

impl Tracer {
    pub fn attach(targets: &[&Target], options: &[&str]) -> Self {
        let pids: Vec<String> = targets.iter().map(|target| target.pid().to_string()).collect();
        Self::start(leakbpf().args(["--format", "json", "--pid", &pids.join(",")]).args(options))
    }

    pub fn start(command: &mut Command) -> Self {
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut errors = BufReader::new(child.stderr.take().unwrap());
        let mut said = String::new();
        while !said.lines().any(|line| line.starts_with("leakbpf: tracing")) {
            assert!(errors.read_line(&mut said).unwrap() > 0, "leakbpf did not start: {said}");
        }
        Self { child: Owned(child), errors, said }
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid() as i32), signal).unwrap();
    }

    pub fn pid(&self) -> u32 {
        self.child.0.id()
    }

    /// The process that owns its heap probes, once that has started.
    pub fn keeper(&self) -> Option<u32> {
        keeper_of(self.pid())
    }

    pub fn wait(mut self) -> Output {
        let mut stdout = Vec::new();
        self.child.0.stdout.take().unwrap().read_to_end(&mut stdout).unwrap();
        self.errors.read_to_string(&mut self.said).unwrap();
        Output { status: self.child.0.wait().unwrap(), stdout, stderr: self.said.into_bytes() }
    }

    pub fn stop(self) -> Report {
        self.signal(Signal::SIGINT);
        Report::of_success(&self.wait())
    }
}

pub fn keeper_of(tracer: u32) -> Option<u32> {
    let read = |path: PathBuf| std::fs::read_to_string(path).unwrap_or_default();
    let threads = std::fs::read_dir(format!("/proc/{tracer}/task")).ok()?.flatten();
    let children: String = threads.map(|thread| read(thread.path().join("children"))).collect();
    let mut children = children.split_whitespace();
    children.find(|child| read(format!("/proc/{child}/comm").into()) == "probe-keeper\n")?.parse().ok()
}

/// Whether the code of the file whose name has `name` differs in a process from the file's.
pub fn has_breakpoints(pid: u32, name: &str) -> bool {
    let maps = std::fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    let line = maps.lines().find(|line| line.contains("r-xp") && line.contains(name)).unwrap();
    let fields: Vec<&str> = line.split_whitespace().collect();
    let number = |text| u64::from_str_radix(text, 16).unwrap();
    let (start, end) = fields[0].split_once('-').map(|(start, end)| (number(start), number(end))).unwrap();
    let read = |path: &str, at| {
        let mut bytes = vec![0; (end - start) as usize];
        std::fs::File::open(path).unwrap().read_exact_at(&mut bytes, at).unwrap();
        bytes
    };
    read(&format!("/proc/{pid}/mem"), start) != read(fields[5], number(fields[2]))
}

/// Attaches to a workload, lets it do its work, and gives the report from before it ends.
pub fn trace(command: &mut Command, options: &[&str]) -> Report {
    let mut target = Target::start(command);
    let tracer = Tracer::attach(&[&target], options);
    target.go();
    let expected = target.wait_until_done();
    let report = Report { expected, ..tracer.stop() };
    target.finish();
    report
}

/// Runs `leakbpf -- COMMAND` in exact mode.
pub fn trace_command<S: AsRef<OsStr>>(command: impl IntoIterator<Item = S>) -> (Output, Report) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("report.json");
    let output =
        leakbpf().args(["--mode", "exact", "-o"]).arg(&path).arg("--").args(command).output().unwrap();
    let report = Report::parse(&std::fs::read(path).unwrap_or_default(), &output.stderr);
    (output, report)
}

/// Records a command in exact mode, as if on `host`, and gives the file.
pub fn record(folder: &Path, host: &str, command: &Command) -> PathBuf {
    let (path, mut tracer) = (folder.join(format!("{host}.leakbpf")), leakbpf());
    tracer.env("LEAKBPF_HOST", host).args(["--mode", "exact", "--record"]).arg(&path).arg("--");
    let output = tracer.arg(command.get_program()).args(command.get_args()).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    path
}

/// Standard output, and then standard error.
pub fn said(output: &Output) -> String {
    String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into_owned()
}

/// Tries for up to a minute, and fails with the last error.
#[track_caller]
pub fn eventually<T>(mut attempt: impl FnMut() -> Result<T, String>) -> T {
    for _ in 0..1200 {
        if let Ok(value) = attempt() {
            return value;
        }
        std::thread::sleep(std::time::Duration::from_millis(50));
    }
    attempt().unwrap_or_else(|error| panic!("it never came true:\n{error}"))
}
