//! Tells which job a cgroup of Slurm's belongs to. From 26.05 on it is named by the job's unique id, and no name has
//! ever shown a job's place in an array. A process that has cleared its environment has nothing else to go by.

use std::collections::BTreeMap;
use std::fs;
use std::sync::Mutex;
use std::time::Instant;

use crate::host::labels::{self, Labels};
use crate::host::{Process, group};

const JOB_LABELS: [&str; 3] = ["slurm_job", "slurm_array_job", "slurm_array_task"];
/// While a job stays unknown, a search is followed by a rest this many times as long.
const REST: u32 = 100;

#[derive(Clone, Default)]
pub struct Job {
    /// From the title of its `slurmstepd`, which the job cannot forge.
    pub number: Option<String>,
    /// From the environment of one of its processes.
    pub labels: Labels,
}

struct Jobs {
    /// By the id in the cgroup's name.
    known: BTreeMap<String, Job>,
    next_search: Option<Instant>,
}

/// `from_cgroups` are the labels that a process's cgroups give.
pub fn job_of(from_cgroups: &Labels) -> Option<Job> {
    static JOBS: Mutex<Jobs> = Mutex::new(Jobs { known: BTreeMap::new(), next_search: None });
    let (id, mut jobs) = (id(from_cgroups)?, crate::lock(&JOBS));
    let is_rested = jobs.next_search.is_none_or(|time| time <= Instant::now());
    if jobs.known.get(id).is_none_or(|job| job.labels.is_empty() && is_rested) {
        jobs.search();
    }
    jobs.known.get(id).cloned()
}

fn id(from_cgroups: &Labels) -> Option<&String> {
    from_cgroups.get("slurm_uid").or(from_cgroups.get("slurm_job"))
}

impl Jobs {
    /// One pass finds every job on the node, and forgets those that have ended.
    fn search(&mut self) {
        let (began, mut earlier) = (Instant::now(), std::mem::take(&mut self.known));
        for process in group::pids().into_iter().map(|pid| Process { pid, live_thread: pid }) {
            let from_cgroups = labels::from_cgroups(&labels::cgroups(process));
            let Some(id) = id(&from_cgroups) else { continue };
            let job = self.known.entry(id.clone()).or_insert_with(|| earlier.remove(id).unwrap_or_default());
            job.number = job.number.take().or_else(|| number_of_daemon(process));
            if job.labels.is_empty() {
                labels::add_variables(&mut job.labels, &process.environment());
                job.labels.retain(|name, _| JOB_LABELS.contains(&name.as_str()));
            }
        }
        self.next_search = Some(began + began.elapsed() * REST);
    }
}

fn number_of_daemon(process: Process) -> Option<String> {
    (process.name() == "slurmstepd" && process.uid() == Some(0)).then_some(())?;
    number_in_title(&String::from_utf8_lossy(&fs::read(process.path("cmdline")).ok()?)).map(Into::into)
}

fn number_in_title(title: &str) -> Option<&str> {
    let (number, _) = title.strip_prefix("slurmstepd: [")?.split_once('.')?;
    labels::is_number(number).then_some(number)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_daemons_title_has_its_jobs_number() {
        let titles =
            ["slurmstepd: [81.0]", "slurmstepd: [81.extern stepmgr]", "slurmstepd: [s5K1KKYAYG5D00.0]", "vi"];
        assert_eq!(titles.map(number_in_title), [Some("81"), Some("81"), None, None]);
    }
}
