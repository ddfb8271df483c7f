//! The programs and maps in the kernel.

use std::error::Error;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use aya::maps::{Array, HashMap, Map, MapData};
use aya::programs::{Program, RawTracePoint};
use aya::{Btf, Ebpf, EbpfLoader};
use aya_obj::generated::{BPF_EXIST, BPF_NOEXIST};
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use tokio::io::unix::AsyncFd;
use tracer_ebpf::tables::{Gate, JobMeter, Loss, MAX_PROCESSES, Meter, Quota, Runtimes, Session, Target};
use tracer_ebpf::unwind::{Rule, rule_key};

use super::keeper::Keeper;
use super::prices::{self, Prices};
use super::{Attachment, Drain, offsets, sys};
use crate::allocator::ProbePoint;
use crate::host::Process;
use crate::ids::{JobId, Pid, ProcessId};
use crate::ledger::Losses;
use crate::random;

pub static OBJECT: &[u8] = aya::include_bytes_aligned!("probes.bpf.o");

/// Dropping it detaches.
type Link = Box<dyn Send>;

/// A program and its tracepoint.
type Tracepoint = (&'static str, &'static str);

/// Releases come first, so that the start of a trace invents no leak.
fn tracepoints(kernel: &offsets::Kernel) -> [Tracepoint; 10] {
    [
        ("process_exit", "sched_process_exit"),
        ("process_signal", "signal_deliver"),
        ("process_victim", "mark_victim"),
        ("process_exec", "sched_process_exec"),
        ("process_fork", "sched_process_fork"),
        ("thread_rename", "task_rename"),
        match kernel.has_cheap_lock_tracepoint {
            true => ("memory_lock", "mmap_lock_start_locking"),
            false => ("syscall_enter", "sys_enter"),
        },
        ("syscall_exit", "sys_exit"),
        ("user_fault", "page_fault_user"),
        ("kernel_fault", "page_fault_kernel"),
    ]
}

pub struct Loaded {
    ebpf: Ebpf,
    tracepoints: [Tracepoint; 10],
    /// Empty while the tracepoints are off.
    links: Vec<Link>,
    pub(super) own_probe: Option<Attachment>,
    pub(super) keeper: Option<Keeper>,
    pub(super) prices: Prices,
    gates: HashMap<MapData, u32, Bits<Gate>>,
    meters: HashMap<MapData, u32, Bits<Meter>>,
    quotas: HashMap<MapData, u32, Bits<Quota>>,
    job_meters: HashMap<MapData, u32, Bits<JobMeter>>,
    targets: HashMap<MapData, u32, Bits<Target>>,
    rules: HashMap<MapData, u64, Bits<Rule>>,
    runtimes: HashMap<MapData, u32, Bits<Runtimes>>,
    session: Array<MapData, Bits<Session>>,
    losses: Array<MapData, u64>,
}

/// What comes out of the kernel.
pub struct Streams {
    pub drain: Drain,
    pub log: Option<ProbeLog>,
}

/// Lets aya copy a type that bytemuck has checked.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Bits<T>(pub T);

// SAFETY: `bytemuck::Pod` promises all that aya asks for.
unsafe impl<T: bytemuck::Pod> aya::Pod for Bits<T> {}

impl Loaded {
    /// Attaches the kernel-wide probes, which do nothing until a process is followed.
    pub fn load(with_heap_probes: bool) -> Result<(Self, Streams)> {
        sys::check_rights()?;
        let kernel = offsets::read()?;
        let tracepoints = tracepoints(&kernel);
        // The parsed types were the largest thing that the tracer will hold for a long while.
        crate::host::limits::trim_heap();
        let mut ebpf = EbpfLoader::new()
            .btf(None)
            .override_global("OFFSETS", &Bits(kernel.offsets), true)
            .override_global("OPTIONAL", &Bits(kernel.optional), true)
            .load(OBJECT)
            .map_err(|error| refusal("eBPF ring buffers", &error))?;
        let keeper = with_heap_probes.then(|| Keeper::start(copy_maps(&ebpf)?)).transpose()?;
        for (name, point) in tracepoints.iter().chain(&[("translate_pid", ""), ("find_registers", "")]) {
            let loaded = match program(&mut ebpf, name)? {
                Program::BtfTracePoint(program) => program.load(point, &Btf::from_sys_fs()?),
                program => <&mut RawTracePoint>::try_from(program)?.load(),
            };
            loaded.map_err(|error| refusal(&format!("the probe {name}"), &error))?;
        }

        let log = ProbeLog(aya_log::EbpfLogger::init(&mut ebpf)?);
        let mut take = |name| ebpf.take_map(name).with_context(|| format!("the probes have no map {name}"));
        let streams = Streams { drain: Drain::start(take("EVENTS")?.try_into()?)?, log: Some(log) };
        let mut probes = Self {
            targets: take("TARGETS")?.try_into()?,
            rules: take("RULES")?.try_into()?,
            runtimes: take("RUNTIMES")?.try_into()?,
            session: take("SESSION")?.try_into()?,
            losses: take("LOSSES")?.try_into()?,
            gates: take("GATES")?.try_into()?,
            meters: take("METERS")?.try_into()?,
            quotas: take("QUOTAS")?.try_into()?,
            job_meters: take("JOB_METERS")?.try_into()?,
            links: Vec::new(),
            own_probe: None,
            prices: Prices::default(),
            keeper,
            tracepoints,
            ebpf,
        };
        probes.keeper.as_mut().map(Keeper::has_multi).transpose()?;
        let bare_syscall_ns = prices::time_syscall();
        probes.introduce_tracer()?;
        probes.wake()?;
        probes.prices.measure_toll(bare_syscall_ns);
        probes.own_probe =
            probes.measure_traps().inspect_err(|error| log::debug!("cannot time a probe: {error:#}")).ok();
        log::debug!("{:?}", probes.prices);
        Ok((probes, streams))
    }

    fn introduce_tracer(&mut self) -> Result<()> {
        let namespace = std::fs::metadata("/proc/self/ns/pid").context("/proc is not mounted; mount it")?;
        let device = namespace.dev();
        let session = Session {
            // The kernel's own encoding of a device number.
            namespace_device: u64::from(libc::major(device) << 20 | libc::minor(device)),
            namespace_inode: namespace.ino(),
            ..bytemuck::Zeroable::zeroed()
        };
        self.session.set(0, Bits(session), 0)?;
        self.observe("find_registers", "sys_enter", || _ = nix::unistd::getppid()).map(drop)
    }

    /// Runs `action` with a program attached, and gives what the program has left in the session.
    fn observe(&mut self, name: &str, point: &str, action: impl FnOnce()) -> Result<Session> {
        let program: &mut RawTracePoint = program(&mut self.ebpf, name)?.try_into()?;
        let link =
            program.attach(point).map_err(|error| refusal(&format!("the tracepoint {point}"), &error))?;
        action();
        program.detach(link)?;
        Ok(self.session.get(&0, 0)?.0)
    }

    fn wake(&mut self) -> Result<()> {
        if !self.links.is_empty() {
            return Ok(());
        }
        let attach = |(name, point): &Tracepoint| {
            let link = match program(&mut self.ebpf, name)? {
                Program::BtfTracePoint(program) => program
                    .attach()
                    .and_then(|link| program.take_link(link))
                    .map(|link| Box::new(link) as Link),
                program => {
                    let program = <&mut RawTracePoint>::try_from(program)?;
                    program
                        .attach(point)
                        .and_then(|link| program.take_link(link))
                        .map(|link| Box::new(link) as Link)
                }
            };
            link.map_err(|error| refusal(&format!("the tracepoint {point}"), &error))
        };
        self.links = self.tracepoints.iter().map(attach).collect::<Result<_>>()?;
        Ok(())
    }

    pub fn rest(&mut self) {
        if self.targets.iter().flatten().all(|(_, target)| target.0.is_dormant != 0) {
            self.links.clear();
            // Their exits would go unseen.
            self.targets
                .keys()
                .flatten()
                .collect::<Vec<_>>()
                .iter()
                .for_each(|key| _ = self.targets.remove(key));
        }
    }

    pub fn dormant(&self) -> impl Iterator<Item = (Pid, JobId)> {
        let targets = self.targets.iter().flatten().map(|(_, target)| target.0);
        targets.filter(|target| target.is_dormant != 0).map(|target| (Pid(target.pid), JobId(target.job)))
    }

    pub fn unfollow(&mut self, id: ProcessId) {
        let entries = self
            .targets
            .iter()
            .flatten()
            .filter(|(_, target)| (target.0.pid, target.0.image) == (id.pid.0, id.image));
        entries.collect::<Vec<_>>().iter().for_each(|(key, _)| _ = self.targets.remove(key));
    }

    pub fn follow(&mut self, pid: Pid, image: u32, job: JobId) -> Result<(ProcessId, u32)> {
        self.wake()?;
        let session = self.session.get(&0, 0)?.0;
        let asking_thread = nix::unistd::gettid().as_raw() as u32;
        self.session.set(0, Bits(Session { asking_thread, global_pid: 0, ..session }), 0)?;
        let flags = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
        let key =
            self.observe("translate_pid", "sched_process_wait", || _ = waitid(Id::Pid(pid.into()), flags))?;
        ensure!(key.global_pid != 0, "it has already ended; choose a running process");

        let target = Target {
            pid: pid.0,
            image,
            lineage: image,
            layout: random::word(),
            job: job.0,
            ..bytemuck::Zeroable::zeroed()
        };

        // It may be there already, as the new child of another target.
        let is_dormant = self.targets.get(&key.global_pid, 0).is_ok_and(|known| known.0.is_dormant != 0);
        let flags = if is_dormant { BPF_EXIST } else { BPF_NOEXIST };
        let problem = match self.targets.insert(key.global_pid, Bits(target), flags.into()) {
            Err(_) if self.targets.keys().count() >= MAX_PROCESSES as usize => {
                "too many are traced already; choose fewer"
            }
            _ => "it has already ended; choose a running process",
        };
        let target = self.targets.get(&key.global_pid, 0).ok().context(problem)?;
        Ok((ProcessId { pid, image: target.0.image }, target.0.lineage))
    }

    /// Lets the probes walk through `pc` by themselves. If that fails, they go on sending stack memory.
    pub fn teach(&mut self, layout: u64, pc: u64, rule: Rule) {
        let _ = self.rules.insert(rule_key(layout, pc), Bits(rule), 0);
    }

    /// If the table is full, the stacks of that lineage have native frames only.
    pub fn set_runtimes(&mut self, lineage: u32, runtimes: Runtimes) {
        let _ = self.runtimes.insert(lineage, Bits(runtimes), 0);
    }

    pub fn remove_runtimes(&mut self, lineage: u32) {
        let _ = self.runtimes.remove(&lineage);
    }

    /// The first gate of a pid also starts its meter. If the tables are full, none of its heap calls is recorded.
    pub fn set_gate(&mut self, pid: Pid, gate: Gate) {
        let _ = self.meters.insert(pid.0, Bits(Meter::ZERO), BPF_NOEXIST.into());
        let _ = self.gates.insert(pid.0, Bits(gate), 0);
    }

    pub fn remove_gate(&mut self, pid: Pid) {
        let _ = (self.gates.remove(&pid.0), self.meters.remove(&pid.0));
    }

    pub fn meter(&self, pid: Pid) -> Option<Meter> {
        self.meters.get(&pid.0, 0).ok().map(|meter| meter.0)
    }

    /// The first quota of a job also starts its meter. If the tables are full, all its new processes are dormant.
    pub fn set_quota(&mut self, job: JobId, quota: Quota) {
        let _ = self.job_meters.insert(job.0, Bits(JobMeter::default()), BPF_NOEXIST.into());
        let _ = self.quotas.insert(job.0, Bits(quota), 0);
    }

    pub fn remove_quota(&mut self, job: JobId) {
        let _ = (self.quotas.remove(&job.0), self.job_meters.remove(&job.0));
    }

    pub fn job_meter(&self, job: JobId) -> Option<JobMeter> {
        self.job_meters.get(&job.0, 0).ok().map(|meter| meter.0)
    }

    pub fn probes_heaps(&self) -> bool {
        self.keeper.is_some()
    }

    /// Puts probes on an allocator, for one process and at most one window.
    pub fn attach(
        &mut self,
        process: Process,
        window: u64,
        file: &Path,
        points: &[ProbePoint],
    ) -> Result<Attachment> {
        self.keeper.as_mut().context("heap probes are off")?.attach(process, window, file, points)
    }

    pub fn losses(&self) -> Losses {
        let count = |loss: Loss| self.losses.get(&(loss as u32), 0).unwrap_or(0);
        // The probe on kernel faults skips itself whenever its own read of the target faults, which is no loss.
        let programs = self
            .tracepoints
            .iter()
            .filter(|(name, _)| *name != "kernel_fault")
            .filter_map(|(name, _)| self.ebpf.program(name)?.fd().ok());
        Losses {
            allocations: count(Loss::Allocation),
            releases: count(Loss::Release),
            page_faults: count(Loss::Fault),
            process_events: count(Loss::Lifecycle),
            table_full: count(Loss::TableFull),
            skipped_probes: programs.map(sys::skipped_runs).sum(),
            probe_gaps: 0,
        }
    }
}

fn copy_maps(ebpf: &Ebpf) -> Result<Vec<(String, OwnedFd)>> {
    let copy = |(name, map): (&str, &Map)| {
        let (Map::Array(data)
        | Map::PerCpuArray(data)
        | Map::HashMap(data)
        | Map::LruHashMap(data)
        | Map::RingBuf(data)) = map
        else {
            return None;
        };
        Some(data.fd().as_fd().try_clone_to_owned().map(|descriptor| (name.to_owned(), descriptor)))
    };
    Ok(ebpf.maps().filter_map(copy).collect::<std::io::Result<_>>()?)
}

fn program<'a>(ebpf: &'a mut Ebpf, name: &str) -> Result<&'a mut Program> {
    ebpf.program_mut(name).with_context(|| format!("the probes have no program {name}"))
}

/// One line for an error from the kernel. The whole of it, with any verifier log, goes to the debug log.
pub fn refusal(what: &str, error: &(dyn Error + 'static)) -> anyhow::Error {
    log::debug!("{error}");
    let causes = std::iter::successors(Some(error), |error| (*error).source());
    let cause = causes.filter_map(|cause| cause.downcast_ref::<std::io::Error>()).next();
    let may_be_limit = cause.is_some_and(|cause| cause.raw_os_error() == Some(libc::EPERM))
        && crate::host::limits::is_locked_memory_limited();
    let limit =
        if may_be_limit { "on Linux 5.10, give it CAP_SYS_RESOURCE or ulimit -l unlimited; " } else { "" };
    let reason = cause.map(crate::os_reason);
    let reason = reason.unwrap_or_else(|| error.to_string().lines().next().unwrap_or_default().to_owned());
    anyhow!(
        "the kernel refuses {what} ({reason}); {limit}leakbpf needs Linux 5.10 or later with CONFIG_BPF_EVENTS, \
         CONFIG_FTRACE_SYSCALLS and CONFIG_UPROBE_EVENTS, and in a container --privileged; leakbpf doctor tells more"
    )
}

/// Messages that the probes log.
pub struct ProbeLog(aya_log::EbpfLogger<&'static dyn log::Log>);

impl ProbeLog {
    pub async fn forward(self) -> std::io::Result<()> {
        // SAFETY: the logger owns its descriptor, and keeps it for as long as it lives.
        let mut logger = unsafe { AsyncFd::register_with_interest(self.0, tokio::io::Interest::READABLE) }?;
        loop {
            let mut ready = logger.readable_mut().await?;
            ready.get_inner_mut().flush();
            ready.clear_ready();
        }
    }
}
