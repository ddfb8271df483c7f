//! Says whose a process is: its user, container, pod, unit, job and rank.
//!
//! Of its environment only the variables named here and its rank are kept, and only if they look like ids.

use std::collections::BTreeMap;
use std::fs;
use std::sync::Mutex;

use super::user::Account;
use super::{Process, rank, slurm};

pub type Labels = BTreeMap<String, String>;

/// For each label, the first of these that is set counts.
const VARIABLES: [(&str, &[&str]); 6] = [
    ("slurm_array_job", &["SLURM_ARRAY_JOB_ID"]),
    ("slurm_array_task", &["SLURM_ARRAY_TASK_ID"]),
    ("slurm_job", &["SLURM_JOB_ID", "SLURM_JOBID"]),
    ("slurm_step", &["SLURM_STEP_ID", "SLURM_STEPID"]),
    ("slurm_uid", &["SLURM_JOB_SLUID"]),
    ("pod_name", &["HOSTNAME"]),
];
const MAX_VALUE_BYTES: usize = 128;
const CONTAINER_PREFIXES: [&str; 5] = ["docker-", "cri-containerd-", "crio-", "libpod-", "nerdctl-"];

/// The paths of its groups, in every hierarchy.
pub fn cgroups(process: Process) -> Vec<String> {
    let text = fs::read(process.path("cgroup")).unwrap_or_default();
    String::from_utf8_lossy(&text)
        .lines()
        .filter_map(|line| Some(line.splitn(3, ':').nth(2)?.into()))
        .collect()
}

pub fn of(process: Process) -> Labels {
    let mut labels = from_cgroups(&cgroups(process));
    let (job, environment) = (slurm::job_of(&labels).unwrap_or_default(), process.environment());
    if let Some(number) = job.number {
        labels.entry("slurm_job".into()).or_insert(number);
    }
    add_variables(&mut labels, &environment);
    for (label, value) in job.labels {
        labels.entry(label).or_insert(value);
    }
    let mut latest = process;
    let ancestors = std::iter::from_fn(|| parent(latest).inspect(|parent| latest = *parent));
    let rank = rank::of(&environment, ancestors.map(|ancestor| (ancestor.name(), ancestor.environment())));
    labels.extend(rank.map(|rank| ("rank".into(), rank.into())));
    labels.extend(process.uid().map(|uid| ("user".into(), user_name(uid))));
    labels
}

/// A look-up can go to a directory server, so each is made once.
fn user_name(uid: u32) -> String {
    static NAMES: Mutex<BTreeMap<u32, String>> = Mutex::new(BTreeMap::new());
    let look_up =
        || Account::of(uid).map_or(uid.to_string(), |account| account.name.to_string_lossy().into());
    NAMES
        .lock()
        .map_or_else(|_| uid.to_string(), |mut names| names.entry(uid).or_insert_with(look_up).clone())
}

pub fn is_number(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// The form of a job's unique id in Slurm.
fn is_sluid(text: &str) -> bool {
    text.len() == 14 && text.starts_with('s') && text.bytes().all(|byte| byte.is_ascii_alphanumeric())
}

pub fn from_cgroups(paths: &[String]) -> Labels {
    let mut labels = Labels::new();
    for path in paths {
        let mut set = |name: &str, value: &str| {
            if (1..=MAX_VALUE_BYTES).contains(&value.len()) {
                labels.insert(name.into(), value.into());
            }
        };
        let (mut in_slurm, mut in_kubernetes, mut parent) = (false, false, "");
        for part in path.split('/') {
            let name = part.trim_end_matches(".scope").trim_end_matches(".slice");
            // Without systemd, containerd joins its names with colons.
            let id = CONTAINER_PREFIXES
                .iter()
                .find_map(|prefix| name.strip_prefix(prefix))
                .or(name.rsplit(':').next());
            if let Some(id) =
                id.filter(|id| id.len() == 64 && id.bytes().all(|byte| byte.is_ascii_hexdigit()))
            {
                set("container", id);
            } else if let Some(name) = part.strip_prefix("lxc.payload.").or((parent == "lxc").then_some(part))
            {
                set("container", name);
            } else if part.ends_with(".service") || part.ends_with(".scope") {
                set("unit", part);
            }
            in_kubernetes |= part.starts_with("kubepods");
            if let Some(uid) = name
                .split([':', '.'])
                .next()
                .and_then(|name| name.rsplit_once("pod"))
                .filter(|(_, uid)| in_kubernetes && uid.len() >= 32)
            {
                set("pod", &uid.1.replace('_', "-"));
            }
            match part.split_once('_') {
                Some(("job", id)) if in_slurm && is_number(id) => set("slurm_job", id),
                Some(("step", id)) if in_slurm => set("slurm_step", id),
                // From 26.05 on, a job's group has its unique id, which is not its number.
                None if parent.ends_with("slurmstepd.scope") && is_sluid(part) => set("slurm_uid", part),
                _ => {}
            }
            in_slurm |= part.starts_with("slurm") || part.ends_with("slurmstepd.scope");
            parent = part;
        }
    }
    labels
}

pub fn variable<'a>(environment: &'a [u8], name: &str) -> Option<&'a str> {
    let mut entries = environment.split(|byte| *byte == 0);
    let value = entries.find_map(|entry| entry.strip_prefix(name.as_bytes())?.strip_prefix(b"="))?;
    str::from_utf8(value).ok().filter(|value| value.len() <= MAX_VALUE_BYTES)
}

pub fn parent(process: Process) -> Option<Process> {
    Process::find(process.parent()?)
}

/// A process can forge its environment and not its cgroup, so what the cgroup says stands.
pub fn add_variables(labels: &mut Labels, environment: &[u8]) {
    let is_in_pod = labels.contains_key("pod");
    for (label, names) in VARIABLES {
        let is_valid = |value: &&str| match label {
            "pod_name" => {
                is_in_pod
                    && !value.is_empty()
                    && value.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-.".contains(&byte))
            }
            "slurm_uid" => is_sluid(value),
            _ => is_number(value),
        };
        if let Some(value) = names.iter().filter_map(|name| variable(environment, name)).find(is_valid) {
            labels.entry(label.into()).or_insert(value.into());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(path: &str, environment: &str) -> String {
        let mut labels = from_cgroups(&[path.replace("ID", &"ab".repeat(32))]);
        add_variables(&mut labels, environment.replace(' ', "\0").as_bytes());
        let environment = environment.replace(' ', "\0");
        labels.extend(
            rank::of(environment.as_bytes(), std::iter::empty()).map(|rank| ("rank".into(), rank.into())),
        );
        let pairs: Vec<String> = labels.iter().map(|(name, value)| format!("{name}={value}")).collect();
        pairs.join(" ").replace(&"ab".repeat(32), "ID")
    }

    #[test]
    fn the_engines_are_known_by_their_cgroups() {
        let pod = "pod=0a1b2c3d-1111-2222-3333-444455556666";
        for (path, expected) in [
            ("/docker/ID", "container=ID".into()),
            ("/system.slice/docker-ID.scope", "container=ID".into()),
            ("/machine.slice/libpod-ID.scope/container", "container=ID".into()),
            ("/lxc.payload.web/init", "container=web".into()),
            ("/system.slice/nginx.service", "unit=nginx.service".into()),
            ("/kubepods/burstable/pod0a1b2c3d-1111-2222-3333-444455556666/ID", format!("container=ID {pod}")),
            (
                "/kubepods.slice/kubepods-pod0a1b2c3d_1111_2222_3333_444455556666.slice/crio-ID.scope",
                format!("container=ID {pod}"),
            ),
            ("/slurm/uid_1000/job_81/step_batch/task_0", "slurm_job=81 slurm_step=batch".into()),
            (
                "/system.slice/slurmstepd.scope/job_81/step_2/user",
                "slurm_job=81 slurm_step=2 unit=slurmstepd.scope".into(),
            ),
            ("/backups/job_81", String::new()),
        ] {
            assert_eq!(labels(path, ""), expected, "{path}");
        }
    }

    #[test]
    fn a_job_whose_cgroup_has_no_number_gets_it_from_its_environment() {
        assert_eq!(
            labels("/n1_slurmstepd.scope/s5K1KKYAYG5D00/step_0", "SLURM_JOB_ID=81"),
            "slurm_job=81 slurm_step=0 slurm_uid=s5K1KKYAYG5D00 unit=n1_slurmstepd.scope"
        );
    }

    #[test]
    fn only_ids_are_taken_from_the_environment_and_the_cgroup_wins() {
        let environment = "TOKEN=7 HOSTNAME=db RANK=secret SLURM_PROCID=0 PMIX_RANK=3 SLURM_JOB_ID=5";
        assert_eq!(labels("/slurm/job_81", environment), "rank=3 slurm_job=81");
    }
}
