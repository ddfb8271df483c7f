//! Tries each thing that tracing needs, on the tracer and on children of its own. Serialized, these types are the
//! JSON output of `doctor`.

use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use crate::host::{self, Memory, Process, capabilities, group, limits};
use crate::ids::Address;
use crate::probes::{self, Trials};

const DOCKER: &str = "in Docker, start the container with --privileged --pid=host, or with --pid=host \
                      --cap-add SYS_ADMIN --cap-add SYS_PTRACE --cap-add DAC_READ_SEARCH";

#[derive(Serialize)]
pub struct Checkup {
    pub schema: u32,
    pub can_trace: bool,
    pub checks: Vec<Check>,
}

#[derive(Serialize)]
pub struct Check {
    pub name: &'static str,
    pub status: Status,
    pub detail: String,
    pub remedy: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Ok,
    /// Tracing works, and sees less or costs more.
    Limited,
    Failed,
    /// It needs something that has failed.
    NotTried,
}

impl Checkup {
    /// `trial` gives what it has found, or what is wrong. The rest of an error after a semicolon is a remedy, which
    /// `remedy` replaces.
    fn add(
        &mut self,
        name: &'static str,
        if_not: Status,
        remedy: &str,
        trial: impl FnOnce() -> Result<String>,
    ) {
        let check = match trial() {
            Ok(detail) => Check { name, status: Status::Ok, detail, remedy: None },
            Err(error) => {
                let detail = format!("{error:#}").split("; ").next().unwrap_or_default().to_owned();
                Check { name, status: if_not, detail, remedy: Some(remedy.into()) }
            }
        };
        self.can_trace &= check.status != Status::Failed;
        self.checks.push(check);
    }

    /// For a trial that needs all that is before it.
    fn then(
        &mut self,
        name: &'static str,
        if_not: Status,
        remedy: &str,
        trial: impl FnOnce() -> Result<String>,
    ) {
        match self.can_trace {
            true => self.add(name, if_not, remedy, trial),
            false => self.checks.push(Check {
                name,
                status: Status::NotTried,
                detail: String::new(),
                remedy: None,
            }),
        }
    }
}

pub fn examine() -> Checkup {
    let mut checkup = Checkup { schema: crate::analysis::SCHEMA, can_trace: true, checks: Vec::new() };
    checkup.add(
        "procfs",
        Status::Failed,
        "mount this PID namespace's /proc: mount -t proc proc /proc",
        || {
            group::check_procfs()?;
            Ok(format!(
                "Linux {}",
                std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default().trim()
            ))
        },
    );
    checkup.add(
        "kernel types",
        Status::Failed,
        "use a kernel with CONFIG_DEBUG_INFO_BTF, and mount /sys",
        || probes::try_kernel_types().map(|()| "read from BTF".into()),
    );
    let as_root = format!("run it with sudo; {DOCKER}");
    checkup
        .add("rights", Status::Failed, &as_root, || probes::check_rights().map(|()| "may load eBPF".into()));
    examine_probes(&mut checkup, &as_root);
    examine_surroundings(&mut checkup, &as_root);
    let remedy = "if ptrace is refused, start the program yourself and use --pid; LEAKBPF_DEBUG=1 leakbpf -- true tells more";
    checkup.then("a whole trace", Status::Limited, remedy, trace_itself);
    checkup
}

fn examine_probes(checkup: &mut Checkup, as_root: &str) {
    let remedy = format!(
        "use Linux 5.10 or later, outside a user namespace, with no seccomp filter or security module that forbids bpf; {DOCKER}"
    );
    checkup.then("ring buffer", Status::Failed, &remedy, || probes::try_ring().map(|()| "created".into()));
    let lockdown = std::fs::read_to_string("/sys/kernel/security/lockdown").unwrap_or_default();
    let remedy = match lockdown.contains("[confidentiality]") {
        true => "boot with lockdown=integrity, as confidentiality forbids eBPF to read the kernel",
        false => {
            "use Linux 5.10 or later with CONFIG_BPF_EVENTS, CONFIG_FTRACE_SYSCALLS and CONFIG_UPROBE_EVENTS"
        }
    };
    let mut trials = Trials::default();
    checkup.then("tracepoints", Status::Failed, remedy, || {
        trials = probes::try_probes()?;
        Ok(format!("they add {:.0} ns to a system call", trials.syscall_ns))
    });
    let remedy = format!("use a kernel with CONFIG_UPROBE_EVENTS; {as_root}");
    checkup.then("uprobes", Status::Limited, &remedy, || {
        let hit_ns = trials.hit_ns.context("they cannot be attached, so only pages are traced")?;
        Ok(format!("a hit takes {:.1} µs", f64::from(hit_ns) / 1e3))
    });
    checkup.then(
        "uprobe_multi",
        Status::Limited,
        "trace busy programs for 150 s or more, or use Linux 6.12 or later",
        || {
            ensure!(trials.has_multi, "without it probes come off slowly, and windows are few");
            Ok("probes come off in milliseconds".into())
        },
    );
}

fn examine_surroundings(checkup: &mut Checkup, as_root: &str) {
    checkup.add("other users", Status::Limited, as_root, || {
        let missing = capabilities::missing_for_others();
        ensure!(missing.is_empty(), "without {} only your own processes can be read", missing.join(" and "));
        Ok("their processes can be read".into())
    });
    checkup.add("page tables", Status::Limited, as_root, || {
        let (process, word) = (Process::own(), 0_u64);
        let memory = Memory::open(process).context("pagemap cannot be opened, so residency is not known")?;
        ensure!(
            memory.is_resident(Address(std::hint::black_box(&raw const word) as u64)),
            "pagemap shows nothing"
        );
        ensure!(
            host::knows_zero_pages(),
            "without CAP_SYS_ADMIN, memory that was only read counts as resident"
        );
        Ok("read from pagemap".into())
    });
    checkup.add("mapped files", Status::Limited, as_root, || {
        let process = Process::own();
        let program =
            process.mappings()?.into_iter().find(|mapping| mapping.is_executable && mapping.inode != 0);
        let opened = program.and_then(|program| process.mapped_file(&program.span, program.inode));
        opened.context("a library that was deleted or replaced has no names")?;
        Ok("deleted ones can be opened".into())
    });
    checkup.add(
        "PID namespace",
        Status::Limited,
        "to see the whole machine from Docker, add --pid=host",
        || {
            ensure!(group::is_initial_namespace(), "only the processes of this one are seen");
            Ok("every process is in view".into())
        },
    );
    let remedy = "mount the memory controller at /sys/fs/cgroup; in Docker, add --cgroupns=host";
    checkup.add("cgroups", Status::Limited, remedy, || {
        let mut census = crate::ledger::Census::default();
        host::read_contexts([(Process::own(), &mut census)].into_iter());
        census.context.cgroup.context("no memory controller can be read, so limits are not shown")?;
        Ok("limits can be read".into())
    });
    checkup.add(
        "open files",
        Status::Limited,
        "raise ulimit -Hn; in Docker, add --ulimit nofile=65536",
        || {
            const ENOUGH: u64 = 4096;
            let most = limits::open_files();
            ensure!(most >= ENOUGH, "{most} are too few for an audit or for a program with many libraries");
            Ok(format!("up to {most}"))
        },
    );
}

/// Traces a copy of this program that only prints its version.
fn trace_itself() -> Result<String> {
    let own = Path::new("/proc/self/exe");
    let output = Command::new(own)
        .args(["--mode", "exact", "--format", "json", "--"])
        .args([own, Path::new("--version")])
        .env_remove("SUDO_UID")
        .stdin(Stdio::null())
        .output()?;
    let said = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "{}",
        said.lines().last().unwrap_or_default().trim_start_matches("leakbpf: ")
    );
    let last_line = output.stdout.trim_ascii().rsplit(|byte| *byte == b'\n').next().unwrap_or_default();
    let report: serde_json::Value = serde_json::from_slice(last_line)?;
    let process = &report["processes"][0];
    ensure!(process["page_faults"].as_u64() > Some(0), "a command was traced, and no event came");
    let has_blocks = process["sites"].as_array().into_iter().flatten().any(|site| site["kind"] == "heap");
    Ok(format!(
        "a command was traced, and its {} seen",
        if has_blocks { "blocks and pages were" } else { "pages were" }
    ))
}
