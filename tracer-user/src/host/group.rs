//! The processes that an audit covers, and the cheapest reading of each.

use std::fmt;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Result, ensure};
use rustc_hash::FxHashMap;

use super::{Fields, Process, labels};
use crate::ids::Pid;

const CGROUP_MOUNTS: [&str; 4] =
    ["/sys/fs/cgroup/memory", "/sys/fs/cgroup/unified", "/sys/fs/cgroup/systemd", "/sys/fs/cgroup"];

#[derive(Clone, Debug, PartialEq)]
pub enum Group {
    All,
    Cgroup(String),
    /// The start of its id.
    Container(String),
    SlurmJob(String),
}

impl Group {
    /// Takes a group's name, or its folder.
    pub fn cgroup(text: &str) -> Result<Self> {
        let name = CGROUP_MOUNTS
            .iter()
            .find_map(|mount| Path::new(text).strip_prefix(mount).ok())
            .unwrap_or(Path::new(text));
        let name = name.strip_prefix("/").unwrap_or(name).components().as_path();
        ensure!(
            !text.is_empty()
                && name.iter().all(|part| part != "..")
                && CGROUP_MOUNTS.iter().any(|mount| Path::new(mount).join(name).is_dir()),
            "there is no cgroup {text}; give one as /proc/PID/cgroup shows it"
        );
        Ok(Self::Cgroup(format!("/{}", name.display())))
    }

    pub fn has(&self, process: Process) -> bool {
        match self {
            Self::All => true,
            Self::Cgroup(name) => {
                labels::cgroups(process).iter().any(|path| Path::new(path).starts_with(name))
            }
            Self::Container(id) => labels::from_cgroups(&labels::cgroups(process))
                .get("container")
                .is_some_and(|found| found == id || (found.len() == 64 && found.starts_with(id))),
            Self::SlurmJob(id) => {
                let labels = labels::of(process);
                let is = |name: &str, id: &str| labels.get(name).is_some_and(|found| found == id);
                match id.split_once('_') {
                    Some((job, task)) => is("slurm_array_job", job) && is("slurm_array_task", task),
                    None => is("slurm_job", id) || is("slurm_uid", id),
                }
            }
        }
    }
}

impl fmt::Display for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::All => write!(f, "this machine"),
            Self::Cgroup(name) => write!(f, "cgroup {name}"),
            Self::Container(id) => write!(f, "container {id}"),
            Self::SlurmJob(id) => write!(f, "Slurm job {id}"),
        }
    }
}

/// Another namespace's procfs would show processes under numbers that mean others here.
pub fn check_procfs() -> Result<()> {
    let status = Fields::read("/proc/self/status").ok();
    ensure!(
        status.is_some_and(|status| status
            .text("NStgid")
            .is_none_or(|ids| ids == std::process::id().to_string())),
        "/proc is not that of this PID namespace; mount one, as unshare --mount-proc does"
    );
    Ok(())
}

pub fn pids() -> Vec<Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).map(Pid).collect()
}

/// Gives each of `candidates` that descends from a process of `known` the same value as that has.
pub fn add_descendants<T: Copy>(known: &mut FxHashMap<Pid, T>, candidates: impl Iterator<Item = Pid>) {
    let mut children: FxHashMap<Pid, Vec<Pid>> = FxHashMap::default();
    for pid in candidates.filter(|pid| !known.contains_key(pid)) {
        let parent = Process { pid, live_thread: pid }.parent();
        parent.into_iter().for_each(|parent| children.entry(parent).or_default().push(pid));
    }
    let mut parents: Vec<(Pid, T)> = known.iter().map(|(pid, value)| (*pid, *value)).collect();
    while let Some((parent, value)) = parents.pop() {
        for child in children.remove(&parent).unwrap_or_default() {
            known.insert(child, value);
            parents.push((child, value));
        }
    }
}

/// Those of `ancestors`, without themselves.
pub fn descendants(ancestors: &[Process]) -> Vec<Pid> {
    let mut family: FxHashMap<Pid, ()> = ancestors.iter().map(|process| (process.pid, ())).collect();
    add_descendants(&mut family, pids().into_iter());
    family.into_keys().filter(|pid| ancestors.iter().all(|process| process.pid != *pid)).collect()
}

/// A process, its parent, and so on.
pub fn lineage(pid: Pid) -> impl Iterator<Item = Pid> {
    std::iter::successors(Some(pid), |pid| Process { pid: *pid, live_thread: *pid }.parent())
}

/// How many processes the kernel has killed for lack of memory since it started.
pub fn oom_kills() -> u64 {
    Fields::read("/proc/vmstat").ok().and_then(|fields| fields.number("oom_kill")).unwrap_or(0)
}

/// It stays with one process, whatever becomes of the pid.
pub struct Gauge(File);

impl Gauge {
    pub fn open(process: Process) -> Option<Self> {
        File::open(process.path("statm")).ok().map(Self)
    }

    /// Resident pages, or `None` once its thread has ended.
    pub fn read(&self) -> Option<u64> {
        let mut bytes = [0; 128];
        let length = self.0.read_at(&mut bytes, 0).ok()?;
        let mut numbers = str::from_utf8(&bytes[..length]).ok()?.split(' ').map(str::parse::<u64>);
        numbers.next()?.ok().filter(|size| *size > 0).and(numbers.next()?.ok())
    }
}

/// Whether the tracer can see every process of the machine.
pub fn is_initial_namespace() -> bool {
    fs::read_link("/proc/self/ns/pid").is_ok_and(|name| name.as_os_str() == "pid:[4026531836]")
}
