//! One process, as procfs shows it.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use nix::time::ClockId;

use super::TargetFile;
use super::maps::{self, Mapping};
use super::owner::Owner;
use super::root::{self, Root};
use crate::ids::{Address, Pid, Span, Tid};
use crate::ledger::Counters;

/// The unit of the times in `stat`.
const TICK: Duration = Duration::from_millis(10);

const MAX_ENVIRONMENT_BYTES: u64 = 1 << 20;

/// A process, reached through a thread that is alive: a main thread that has ended shows no memory.
#[derive(Clone, Copy)]
pub struct Process {
    pub pid: Pid,
    pub live_thread: Pid,
}

/// A file of `Name: value` lines, or of `name value` lines.
pub struct Fields(String);

impl Fields {
    pub fn read(path: impl AsRef<Path>) -> io::Result<Self> {
        Ok(Self(String::from_utf8_lossy(&fs::read(path)?).into_owned()))
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        self.0.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix([':', ' '])).map(str::trim)
    }

    /// A number, in bytes if the file gives it in kB.
    pub fn number(&self, name: &str) -> Option<u64> {
        let text = self.text(name)?;
        text.strip_suffix(" kB")
            .map_or(text.parse().ok(), |kilobytes| Some(kilobytes.parse::<u64>().ok()? * 1024))
    }
}

impl Process {
    pub fn own() -> Self {
        let pid = Pid(std::process::id());
        Self { pid, live_thread: pid }
    }

    /// `None` once it has no memory left.
    pub fn find(pid: Pid) -> Option<Self> {
        let through = |live_thread| Self { pid, live_thread };
        let has_memory = |process: &Self| process.status().is_ok_and(|status| status.text("VmRSS").is_some());
        Some(through(pid))
            .filter(has_memory)
            .or_else(|| through(pid).thread_ids().into_iter().map(|tid| through(Pid(tid.0))).find(has_memory))
    }

    /// Whether it was there at a time on the monotonic clock. If not, it is a later process with the same pid.
    pub fn existed_at(&self, monotonic: Duration) -> bool {
        let now = |clock: ClockId| clock.now().map(Duration::from).unwrap_or_default();
        let suspended = now(ClockId::CLOCK_BOOTTIME).saturating_sub(now(ClockId::CLOCK_MONOTONIC));
        // The start is rounded down, and the probes' clock may lag by a little.
        TICK.mul_f64(self.start_ticks() as f64) <= monotonic + suspended + TICK
    }

    pub fn parent(&self) -> Option<Pid> {
        Some(Pid(self.stat_field(4)? as u32))
    }

    /// Such as the tracer's helper for names.
    pub fn is_own_child(&self) -> bool {
        self.parent() == Some(Pid(std::process::id()))
    }

    /// Whether every thread is past the point at which the probes report an exit.
    pub fn has_ended(pid: Pid) -> bool {
        let Ok(status) = (Self { pid, live_thread: pid }).status() else { return true };
        status.text("State").is_some_and(|state| state.starts_with(['Z', 'X']))
            && status.number("Threads") <= Some(1)
    }

    /// Like `find`, with the reason why a process cannot be traced.
    pub fn for_tracing(pid: Pid) -> Result<Self> {
        const KERNEL_THREAD: u64 = 0x0020_0000;
        let named = Self { pid, live_thread: pid };
        let Ok(status) = named.status() else {
            bail!("there is no such process; find its pid with ps or pgrep")
        };
        if let Some(leader) = status.number("Tgid").filter(|leader| *leader != u64::from(pid.0)) {
            bail!("it is a thread of process {leader}; use --pid {leader}");
        }
        ensure!(pid.0 != std::process::id(), "it is leakbpf itself; choose another process");
        ensure!(
            named.stat_field(9).unwrap_or(0) & KERNEL_THREAD == 0,
            "it is a kernel thread, which has no user memory; choose a user process"
        );
        let process = Self::find(pid).context("it has already ended; choose a running process")?;
        match process.program() {
            Ok(program) => check_is_64_bit(&program)?,
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                bail!("inspecting it needs root; run leakbpf with sudo");
            }
            Err(_) => {}
        }
        Ok(process)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.live_thread).into()
    }

    pub fn status(&self) -> io::Result<Fields> {
        Fields::read(self.path("status"))
    }

    /// A numeric field of `stat`, counted from one as proc(5) does.
    fn stat_field(&self, number: usize) -> Option<u64> {
        let stat = fs::read(self.path("stat")).ok()?;
        let after_name = stat.rsplit(|byte| *byte == b')').next()?;
        str::from_utf8(after_name).ok()?.split_whitespace().nth(number - 3)?.parse().ok()
    }

    pub fn name(&self) -> String {
        let name = fs::read(format!("/proc/{}/comm", self.pid)).unwrap_or_default();
        String::from_utf8_lossy(name.strip_suffix(b"\n").unwrap_or(&name)).into_owned()
    }

    fn thread_ids(&self) -> Vec<Tid> {
        let entries = fs::read_dir(self.path("task")).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).map(Tid).collect()
    }

    pub fn mappings(&self) -> io::Result<Vec<Mapping>> {
        Ok(maps::parse(&fs::read(self.path("maps"))?))
    }

    /// The writable mappings for which no swap was reserved. Reading this walks all of its page tables.
    pub fn unreserved_spans(&self) -> Vec<Span> {
        let (text, mut latest, mut spans) =
            (fs::read(self.path("smaps")).unwrap_or_default(), None, Vec::new());
        for line in text.split(|byte| *byte == b'\n') {
            if let Some(flags) = line.strip_prefix(b"VmFlags:") {
                let is_unreserved = flags.split(|byte| *byte == b' ').any(|flag| flag == b"nr");
                let is_wanted = |found: &Mapping| is_unreserved && found.is_writable && found.inode == 0;
                spans.extend(latest.take().filter(is_wanted).map(|found| found.span));
            } else if line.first().is_some_and(|first| !first.is_ascii_uppercase()) {
                latest = maps::parse(line).pop();
            }
        }
        spans
    }

    pub fn uid(&self) -> Option<u32> {
        self.status().ok()?.text("Uid")?.split_whitespace().next()?.parse().ok()
    }

    pub fn counters(&self) -> Option<Counters> {
        let status = self.status().ok()?;
        let hugetlb = status.number("HugetlbPages").unwrap_or(0);
        Some(Counters {
            anonymous: status.number("RssAnon")? + hugetlb,
            file: status.number("RssFile")?,
            shared: status.number("RssShmem")?,
            swap: status.number("VmSwap").unwrap_or(0),
            peak: status.number("VmHWM").unwrap_or(0),
            lazily_freed: 0,
            hugetlb,
        })
    }

    /// Its pid in its own namespace.
    pub fn own_pid(&self) -> Option<u32> {
        self.status().ok()?.text("NStgid")?.split_whitespace().last()?.parse().ok()
    }

    /// With its pid, it tells a process from all others since the machine started.
    pub fn start_ticks(&self) -> u64 {
        Self { live_thread: self.pid, ..*self }.stat_field(22).unwrap_or(0)
    }

    /// It changes at an exec.
    pub fn stack_base(&self) -> Option<u64> {
        self.stat_field(28)
    }

    pub fn started(&self) -> Option<SystemTime> {
        let since_boot = Duration::from(ClockId::CLOCK_BOOTTIME.now().ok()?);
        let at = TICK.mul_f64(self.stat_field(22)? as f64);
        SystemTime::now().checked_sub(since_boot.saturating_sub(at))
    }

    pub fn root(&self) -> io::Result<Root> {
        Root::of(self.live_thread)
    }

    pub fn program(&self) -> io::Result<TargetFile> {
        self.open_link(&self.path("exe"))
    }

    fn open_link(&self, link: &Path) -> io::Result<TargetFile> {
        TargetFile::open(root::locate(link)?, || Owner::of(*self))
    }

    /// Where the kernel mapped the dynamic loader, if the program has one.
    pub fn loader_address(&self) -> Option<u64> {
        self.auxiliary(libc::AT_BASE)
    }

    pub fn entry_point(&self) -> Option<u64> {
        self.auxiliary(libc::AT_ENTRY)
    }

    fn auxiliary(&self, wanted: u64) -> Option<u64> {
        let vector = fs::read(self.path("auxv")).ok()?;
        let mut entries = vector.chunks_exact(16).map(bytemuck::pod_read_unaligned::<[u64; 2]>);
        entries.find(|[key, _]| *key == wanted).map(|[_, address]| address).filter(|address| *address != 0)
    }

    /// As it was given at the exec. It is the user's data, and never reaches a file or a log.
    pub fn environment(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        let _ = File::open(self.path("environ"))
            .map(|file| file.take(MAX_ENVIRONMENT_BYTES).read_to_end(&mut bytes));
        bytes
    }

    /// Whether it has the CPU's shadow stack on, or its loader is about to turn that on.
    pub fn uses_shadow_stack(&self) -> bool {
        let status = self.status();
        let features = status.as_ref().ok().and_then(|status| status.text("x86_Thread_features"));
        features
            .is_some_and(|features| features.contains("shstk") || asks_for_shadow_stack(&self.environment()))
    }

    /// The very file that is mapped at exactly `span`, even if it has been deleted or is in another mount namespace.
    pub fn mapped_file(&self, span: &Span, inode: u64) -> Option<TargetFile> {
        with_inode(self.open_link(&self.mapping_link(span)), inode)
    }

    pub fn mapping_link(&self, span: &Span) -> PathBuf {
        self.path(&format!("map_files/{:x}-{:x}", span.start.0, span.end.0))
    }
}

/// glibc turns it on only by this tunable.
fn asks_for_shadow_stack(environment: &[u8]) -> bool {
    let mut tunables =
        environment.split(|byte| *byte == 0).filter_map(|entry| entry.strip_prefix(b"GLIBC_TUNABLES="));
    tunables.any(|text| text.split(|byte| b"=,:".contains(byte)).any(|word| word == b"SHSTK"))
}

/// `inode` is from a probe or from `maps`. Devices are not compared: overlayfs and btrfs show different ones in
/// different places.
pub fn with_inode(file: io::Result<TargetFile>, inode: u64) -> Option<TargetFile> {
    let has_it = |file: &TargetFile| file.stamp().is_ok_and(|stamp| stamp.inode == inode);
    file.ok().filter(|file| has_it(file) || file.inode_in_maps() == Some(inode))
}

/// Before Linux 6.8, `maps` shows a file of overlayfs with the inode of the file beneath it, and `stat` may not.
pub(super) fn inode_in_maps(file: &File) -> Option<u64> {
    let bytes = super::map(file).ok()?;
    let start = Address(bytes.as_ptr() as u64);
    Some(Process::own().mappings().ok()?.into_iter().find(|found| found.span.contains(&start))?.inode)
}

fn check_is_64_bit(program: &TargetFile) -> Result<()> {
    ensure!(
        !program.starts_with(b"\x7fELF\x01"),
        "it is a 32-bit program, and leakbpf traces only 64-bit ones; use a 64-bit build of it"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_tunable_that_turns_the_shadow_stack_on_asks_for_it() {
        assert!(asks_for_shadow_stack(
            b"A=1\0GLIBC_TUNABLES=glibc.cpu.hwcaps=-AVX,SHSTK:glibc.malloc.arena_max=2\0"
        ));
        assert!(!asks_for_shadow_stack(b"GLIBC_TUNABLES=glibc.cpu.hwcaps=-SHSTK\0OTHER=SHSTK\0"));
    }
}
