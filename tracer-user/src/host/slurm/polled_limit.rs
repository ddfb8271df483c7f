//! The limits that Slurm enforces without a cgroup. With `OverMemoryKill` it adds up the memory of a job's processes
//! on the node, and of each step's, and cancels the job or the step that is over its share.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::sync::Mutex;

use super::config::{self, Measure};
use crate::host::labels::{self, Labels};
use crate::host::{Fields, Process, group};
use crate::ids::Pid;
use crate::ledger::{Limit, LimitKind};

/// What a process's variables say that its job and its step may use on this node, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Allowance {
    job: Option<u64>,
    step: Option<u64>,
}

impl Allowance {
    fn parse(environment: &[u8]) -> Self {
        let text = |name| labels::variable(environment, name);
        // Zero asks for all of the node's memory.
        let number = |name| text(name)?.parse::<u64>().ok().filter(|number| *number > 0);
        let bytes = |name| number(name)?.checked_mul(1 << 20);
        let for_cpus = |cpus: Option<u64>| bytes("SLURM_MEM_PER_CPU")?.checked_mul(cpus?);
        let step_cpus = number("SLURM_CPUS_ON_NODE");
        // Such as "8(x2),4". Nothing says which of the job's nodes this is, and the step's limit is exact anyway.
        let job_cpus = text("SLURM_JOB_CPUS_PER_NODE")
            .and_then(|list| list.split(',').filter_map(|run| run.split('(').next()?.parse().ok()).max());
        match bytes("SLURM_MEM_PER_NODE") {
            Some(bytes) => Self { job: Some(bytes), step: None },
            None => Self { job: for_cpus(job_cpus.max(step_cpus)), step: for_cpus(step_cpus) },
        }
    }
}

/// A process of a job.
#[derive(Clone)]
struct Task {
    job: String,
    step: Option<String>,
    allowance: Allowance,
}

impl Task {
    fn read(process: Process) -> Option<Self> {
        let mut labels = labels::of(process);
        let (job, step) = (labels.remove("slurm_job")?, labels.remove("slurm_step"));
        Some(Self { job, step, allowance: Allowance::parse(&process.environment()) })
    }
}

/// By pid, with the base of its stack, which an exec changes. It spares reading each environment in every round.
type Known = BTreeMap<Pid, (Option<u64>, Option<Task>)>;

#[derive(Default)]
struct Total {
    limit: Option<u64>,
    used: u64,
}

/// The jobs of the users whose processes are being read, at one moment.
pub struct PolledLimits {
    /// By job, and by job and step.
    totals: BTreeMap<(String, Option<String>), Total>,
    tasks: BTreeMap<Pid, Task>,
}

impl PolledLimits {
    /// Finds all the processes of the jobs of `members`, whether or not they are traced.
    pub fn read(members: &[Process]) -> Self {
        let mut limits = Self { totals: BTreeMap::new(), tasks: BTreeMap::new() };
        let Some(measure) = (!members.is_empty()).then(config::polling).flatten() else { return limits };
        let tasks = tasks_of_owners(members);
        let job_of = |member: &Process| Some(tasks.get(&member.pid)?.1.job.as_str());
        let jobs: BTreeSet<&str> = members.iter().filter_map(job_of).collect();
        for (process, task) in tasks.values().filter(|(_, task)| jobs.contains(task.job.as_str())) {
            let used = usage(*process, measure).unwrap_or(0);
            let step = task.step.clone().map(|step| (Some(step), task.allowance.step));
            for (step, limit) in step.into_iter().chain([(None, task.allowance.job)]) {
                let total = limits.totals.entry((task.job.clone(), step)).or_default();
                (total.limit, total.used) = (total.limit.max(limit), total.used + used);
            }
            limits.tasks.insert(process.pid, task.clone());
        }
        limits
    }

    /// Whether a process with these labels and cgroup limits can be under a polled limit. Slurm refuses to poll
    /// where it confines jobs in cgroups.
    pub fn may_apply(labels: &Labels, cgroup_limits: &[Limit]) -> bool {
        let is_slurms = |limit: &Limit| {
            let labels = labels::from_cgroups(limit.scope.as_slice());
            labels.contains_key("slurm_job") || labels.contains_key("slurm_uid")
        };
        labels.contains_key("slurm_job") && !cgroup_limits.iter().any(is_slurms)
    }

    pub fn of(&self, pid: Pid) -> Vec<Limit> {
        let Some(Task { job, step, .. }) = self.tasks.get(&pid) else { return Vec::new() };
        let limit = |kind, scope, step| {
            let total = self.totals.get(&(job.clone(), step))?;
            Some(Limit { kind, scope: Some(scope), bytes: total.limit?, used_bytes: total.used })
        };
        let of_job = limit(LimitKind::SlurmJob, job.clone(), None);
        let of_step = step
            .as_ref()
            .and_then(|step| limit(LimitKind::SlurmStep, format!("{job}.{step}"), Some(step.clone())))
            .filter(|of_step| of_job.as_ref().is_none_or(|of_job| of_step.bytes < of_job.bytes));
        of_job.into_iter().chain(of_step).collect()
    }
}

/// A job's processes all run as its owner, so no other user's are read.
fn tasks_of_owners(members: &[Process]) -> BTreeMap<Pid, (Process, Task)> {
    static KNOWN: Mutex<Known> = Mutex::new(Known::new());
    let owner = |pid: Pid| std::fs::metadata(format!("/proc/{pid}")).ok().map(|about| about.uid());
    let owners: BTreeSet<u32> = members.iter().filter_map(|member| owner(member.pid)).collect();
    let pids = group::pids();
    let mut known = crate::lock(&KNOWN);
    let mut before = std::mem::take(&mut *known);
    let (mut tasks, mut unlabelled) = (BTreeMap::new(), Vec::new());
    for pid in pids {
        let earlier = before.remove(&pid);
        let is_wanted = owner(pid).is_some_and(|uid| owners.contains(&uid));
        let Some(process) = is_wanted.then(|| Process::find(pid)).flatten() else {
            known.extend(earlier.map(|earlier| (pid, earlier)));
            continue;
        };
        let base = process.stack_base();
        let task = match earlier {
            Some((earlier_base, task)) if earlier_base == base => task,
            _ => Task::read(process),
        };
        match task.clone() {
            Some(task) => _ = tasks.insert(pid, (process, task)),
            None => unlabelled.extend(labels::parent(process).map(|parent| (process, parent.pid))),
        }
        known.insert(pid, (base, task));
    }
    // Slurm goes by descent, and so also counts a child that has cleared its environment.
    while let Some(position) = unlabelled.iter().position(|(_, parent)| tasks.contains_key(parent)) {
        let (process, parent) = unlabelled.swap_remove(position);
        let task = tasks[&parent].1.clone();
        tasks.insert(process.pid, (process, task));
    }
    tasks
}

fn usage(process: Process, measure: Measure) -> Option<u64> {
    match measure {
        Measure::Rss => process.status().ok()?.number("VmRSS"),
        Measure::Anonymous => process.status().ok()?.number("RssAnon"),
        Measure::Pss => Fields::read(process.path("smaps_rollup")).ok()?.number("Pss"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_is_for_the_node_or_for_each_cpu() {
        for (environment, job, step) in [
            ("SLURM_MEM_PER_NODE=500 SLURM_CPUS_ON_NODE=4", Some(500), None),
            ("SLURM_MEM_PER_CPU=100 SLURM_CPUS_ON_NODE=4", Some(400), Some(400)),
            (
                "SLURM_MEM_PER_CPU=100 SLURM_CPUS_ON_NODE=2 SLURM_JOB_CPUS_PER_NODE=8(x2),4",
                Some(800),
                Some(200),
            ),
            ("SLURM_MEM_PER_CPU=100", None, None),
            ("SLURM_MEM_PER_NODE=0", None, None),
            ("SLURM_MEM_PER_NODE=lots", None, None),
            ("SLURM_MEM_PER_NODE=18446744073709551615", None, None),
        ] {
            let [job, step] = [job, step].map(|mebibytes: Option<u64>| mebibytes.map(|count| count << 20));
            let found = Allowance::parse(environment.replace(' ', "\0").as_bytes());
            assert_eq!(found, Allowance { job, step }, "{environment}");
        }
    }

    #[test]
    fn a_job_that_slurm_confines_in_a_cgroup_is_not_polled() {
        let labels = Labels::from([("slurm_job".into(), "81".into())]);
        let under = |path: &str| {
            let limit = Limit { kind: LimitKind::Cgroup, scope: Some(path.into()), bytes: 9, used_bytes: 0 };
            PolledLimits::may_apply(&labels, &[limit])
        };
        assert!(under("/system.slice") && !under("/system.slice/slurmstepd.scope/job_81"));
    }
}
