//! Reads symbols and DWARF in a process of its own. A forged file can exhaust that process's memory, its stack or its
//! time, and all that is lost is the names from that file.
//!
//! Each request and each answer is a line of JSON.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::Result;
use blazesym::symbolize::source::{Elf, Source};
use blazesym::symbolize::{CodeInfo, Input, Symbolizer};
use nix::sys::signal::{SigSet, Signal};
use serde::{Deserialize, Serialize};

use super::symbols::short;
use crate::host::{Process, limits};
use crate::ids::Pid;

/// Of one request.
pub const MAX_ADDRESSES: usize = 256;
const LONGEST_WAIT: Duration = Duration::from_secs(60);
const MAX_MEMORY: u64 = 4 << 30;
const MAX_ANSWER_BYTES: u64 = 64 << 20;
const MAX_INLINED: usize = 256;

#[derive(Serialize, Deserialize)]
struct Request {
    path: PathBuf,
    with_dwarf: bool,
    addresses: Vec<u64>,
}

#[derive(Serialize, Deserialize)]
pub struct Call {
    pub function: String,
    pub file: Option<String>,
    pub line: Option<u32>,
}

/// For each address the calls there, innermost first, or none.
type Answer = Vec<Vec<Call>>;

/// The helper is started when it is first needed, and again after it has failed.
#[derive(Default)]
pub struct Helper {
    running: Option<Running>,
    /// Each one shortens the next wait, so that many forged files cannot hold a report up for long.
    timeouts: u32,
}

struct Running {
    child: Child,
    channel: BufReader<UnixStream>,
}

impl Helper {
    /// `handle` is a path under `/proc/self`.
    pub fn ask(&mut self, handle: &Path, with_dwarf: bool, addresses: &[u64]) -> Result<Answer> {
        let path =
            Path::new("/proc").join(std::process::id().to_string()).join(handle.strip_prefix("/proc/self")?);
        let request = Request { path, with_dwarf, addresses: addresses.to_vec() };
        // One that has served before may have failed for what it had already taken on.
        if let Some(running) = self.running.take() {
            match self.ask_of(running, &request) {
                Err(error) if !is_timeout(&error) => {}
                outcome => return outcome,
            }
        }
        self.ask_of(Running::start(own_program(), self.patience())?, &request)
    }

    fn patience(&self) -> Duration {
        LONGEST_WAIT / (1 + self.timeouts).saturating_pow(2).min(60)
    }

    fn ask_of(&mut self, mut running: Running, request: &Request) -> Result<Answer> {
        let answer =
            running.ask(request).inspect_err(|error| self.timeouts += u32::from(is_timeout(error)))?;
        self.running = Some(running);
        Ok(answer)
    }

    pub fn bytes(&self) -> u64 {
        let process = self.running.as_ref().and_then(|running| Process::find(Pid(running.child.id())));
        process
            .and_then(|process| process.counters())
            .map_or(0, |counters| counters.anonymous + counters.swap)
    }
}

fn is_timeout(error: &anyhow::Error) -> bool {
    error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == std::io::ErrorKind::WouldBlock)
}

fn own_program() -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("leakbpf").arg("symbols");
    command
}

impl Running {
    fn start(mut command: Command, longest_wait: Duration) -> Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(Some(longest_wait))?;
        // In a group of its own, Ctrl-C does not reach it.
        command.process_group(0).stderr(Stdio::null());
        let child =
            command.stdin(OwnedFd::from(theirs.try_clone()?)).stdout(OwnedFd::from(theirs)).spawn()?;
        Ok(Self { child, channel: BufReader::new(ours) })
    }

    fn ask(&mut self, request: &Request) -> Result<Answer> {
        self.channel.get_mut().write_all((serde_json::to_string(request)? + "\n").as_bytes())?;
        let mut line = Vec::new();
        self.channel.by_ref().take(MAX_ANSWER_BYTES).read_until(b'\n', &mut line)?;
        Ok(serde_json::from_slice(&line)?)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

/// The helper's own life. It ends with its input, or with the tracer.
pub fn serve() -> Result<()> {
    // A batch system signals every process of a job, and the tracer still has its report to write then.
    SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP, Signal::SIGUSR1, Signal::SIGUSR2])
        .thread_block()?;
    nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
    nix::sys::prctl::set_name(c"leakbpf")?;
    limits::confine(MAX_MEMORY);
    let symbolizer = Symbolizer::builder().enable_auto_reload(false).set_debug_dirs(Some([""; 0])).build();
    for line in std::io::stdin().lines() {
        let Request { path, with_dwarf, addresses } = serde_json::from_str(&line?)?;
        let source = Source::Elf(Elf { debug_syms: with_dwarf, ..Elf::new(path) });
        let calls =
            addresses.into_iter().map(|address| look_up(&symbolizer, &source, address).unwrap_or_default());
        writeln!(std::io::stdout(), "{}", serde_json::to_string(&calls.collect::<Answer>())?)?;
    }
    Ok(())
}

fn look_up(symbolizer: &Symbolizer, source: &Source, address: u64) -> Option<Vec<Call>> {
    let symbol = symbolizer.symbolize_single(source, Input::VirtOffset(address)).ok()?.into_sym()?;
    // A symbol without a size is merely the nearest one, which in a stripped file is a wrong name.
    let is_inside = symbol.size.is_some_and(|size| symbol.offset < size) || symbol.code_info.is_some();
    (is_inside && !symbol.name.is_empty()).then_some(())?;
    let call = |name: &str, at: Option<&CodeInfo>| Call {
        function: short(tidy(name)),
        file: at.map(|at| short(&at.to_path().to_string_lossy())),
        line: at.and_then(|at| at.line).filter(|line| *line != 0),
    };
    let inlined = symbol
        .inlined
        .iter()
        .rev()
        .take(MAX_INLINED)
        .map(|inner| call(&inner.name, inner.code_info.as_ref()));
    Some(inlined.chain([call(&symbol.name, symbol.code_info.as_deref())]).collect())
}

/// Drops what only the linker cares about: a symbol version, and glibc's prefix for internal aliases.
fn tidy(name: &str) -> &str {
    let name = name.split_once('@').map_or(name, |(name, _)| name);
    name.strip_prefix("__GI_").unwrap_or(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_helper_that_does_not_answer_is_ended_and_the_next_gets_less_time() {
        let mut silent = Command::new("sleep");
        silent.arg("600");
        let running = Running::start(silent, Duration::from_millis(20)).unwrap();
        let pid = Pid(running.child.id());
        let mut helper = Helper { running: Some(running), timeouts: 0 };
        let outcome = helper.ask(Path::new("/proc/self/exe"), true, &[0x1000]);
        assert!(outcome.is_err_and(|error| is_timeout(&error)));
        assert!(Process::find(pid).is_none());
        assert_eq!(helper.patience(), LONGEST_WAIT / 4);
    }
}
