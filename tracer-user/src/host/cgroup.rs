//! The memory controller's view of a process, in cgroup v1 and v2.

use std::fs;
use std::path::{Path, PathBuf};

use super::{Fields, Process};
use crate::ids::Pid;
use crate::ledger::{Cgroup, Limit, LimitKind};

/// v1 has no word for "no limit", only a number near the largest.
const UNLIMITED: u64 = 1 << 62;

/// The names that differ between the versions.
struct Dialect {
    limit: &'static str,
    usage: &'static str,
    shmem: &'static str,
    /// It includes shared memory.
    cache: &'static str,
}

const V1: Dialect = Dialect {
    limit: "memory.limit_in_bytes",
    usage: "memory.usage_in_bytes",
    shmem: "total_shmem",
    cache: "total_cache",
};
const V2: Dialect = Dialect { limit: "memory.max", usage: "memory.current", shmem: "shmem", cache: "file" };

/// A group, by the name that the kernel gives it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Membership {
    path: String,
    is_v1: bool,
}

impl Membership {
    pub fn of(process: Process) -> Option<Self> {
        Self::parse(&fs::read_to_string(process.path("cgroup")).ok()?)
    }

    fn parse(text: &str) -> Option<Self> {
        let lines = || text.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
        let v1 = lines().find(|(controllers, _)| controllers.split(',').any(|name| name == "memory"));
        let (_, path) = v1.or_else(|| lines().find(|(controllers, _)| controllers.is_empty()))?;
        Some(Self { path: path.to_owned(), is_v1: v1.is_some() })
    }

    /// The name and directory of the group and of each ancestor that is mounted, from `/proc/self/mountinfo`.
    fn lineage(&self, mounts: &str) -> Option<Vec<(String, PathBuf)>> {
        mounts.lines().find_map(|line| {
            let (place, source) = line.split_once(" - ")?;
            let (mut place, source) = (place.split(' ').skip(3), source.split(' ').collect::<Vec<_>>());
            let (root, mount_point) = (place.next()?, Path::new(place.next()?));
            let is_memory = match source[..] {
                ["cgroup", _, options] => self.is_v1 && options.split(',').any(|option| option == "memory"),
                ["cgroup2", ..] => !self.is_v1,
                _ => false,
            };
            let groups = Path::new(&self.path).ancestors();
            let mounted = groups.map_while(|group| {
                Some((group.to_str()?.to_owned(), mount_point.join(group.strip_prefix(root).ok()?)))
            });
            // A group outside the tracer's cgroup namespace has a name that starts with "/..".
            Some(mounted.collect::<Vec<_>>())
                .filter(|found| is_memory && !found.is_empty() && !self.path.starts_with("/.."))
        })
    }

    /// Gives the group, and the limits on it and its ancestors.
    /// `traced` are the traced processes in the group, and `mapped_shmem` is their resident shared memory.
    pub fn read(&self, mounts: &str, traced: &[Pid], mapped_shmem: u64) -> Option<(Cgroup, Vec<Limit>)> {
        let dialect = if self.is_v1 { &V1 } else { &V2 };
        let lineage = self.lineage(mounts)?;
        // In v2, a group whose parent has not enabled the controller is charged to an ancestor.
        let (directory, stat) = lineage.iter().find_map(|(_, directory)| {
            Some((directory, Fields::read(directory.join("memory.stat")).ok()?))
        })?;
        let count = |name| stat.number(name).unwrap_or(0);
        let kernel_parts =
            || ["slab", "kernel_stack", "pagetables", "percpu", "sock"].map(count).iter().sum();
        let kernel = number(directory, "memory.kmem.usage_in_bytes")
            .or(stat.number("kernel").map(|bytes| bytes + count("sock")));

        let mut limits = Vec::new();
        for (name, directory) in &lineage {
            // v1 has no such file as the second.
            for (kind, file) in [(LimitKind::Cgroup, dialect.limit), (LimitKind::CgroupHigh, "memory.high")] {
                if let Some(bytes) = number(directory, file).filter(|bytes| *bytes < UNLIMITED) {
                    let used_bytes = dialect.committed(directory);
                    limits.push(Limit { kind, scope: Some(name.clone()), bytes, used_bytes });
                }
            }
        }
        // v1 also tells of a limit on an ancestor that is not mounted here.
        let is_unseen = |bytes: &u64| *bytes < UNLIMITED && limits.iter().all(|limit| *bytes < limit.bytes);
        if let Some(bytes) = stat.number("hierarchical_memory_limit").filter(is_unseen) {
            let used_bytes = dialect.committed(directory);
            limits.push(Limit { kind: LimitKind::Cgroup, scope: None, bytes, used_bytes });
        }

        let hard = || limits.iter().filter(|limit| limit.kind == LimitKind::Cgroup);
        let lowest = hard().min_by_key(|limit| limit.bytes);
        let cgroup = Cgroup {
            path: self.path.clone(),
            limit_bytes: lowest.map(|limit| limit.bytes),
            limit_path: lowest.and_then(|limit| limit.scope.clone()),
            headroom_bytes: hard().map(|limit| limit.bytes.saturating_sub(limit.used_bytes)).min(),
            usage_bytes: number(directory, dialect.usage).unwrap_or(count("anon") + count(dialect.cache)),
            unmapped_shmem_bytes: count(dialect.shmem).saturating_sub(mapped_shmem),
            page_cache_bytes: dialect.page_cache(&stat),
            kernel_bytes: kernel.unwrap_or_else(kernel_parts),
            is_exclusive: traced.len() == 1 && holds_only(directory, traced),
        };
        Some((cgroup, limits))
    }
}

impl Dialect {
    fn page_cache(&self, stat: &Fields) -> u64 {
        stat.number(self.cache).unwrap_or(0).saturating_sub(stat.number(self.shmem).unwrap_or(0))
    }

    /// What a group uses that the kernel cannot drop.
    fn committed(&self, directory: &Path) -> u64 {
        let cache = Fields::read(directory.join("memory.stat"))
            .map_or(0, |stat| self.page_cache(&stat) + stat.number("slab_reclaimable").unwrap_or(0));
        number(directory, self.usage).unwrap_or(0).saturating_sub(cache)
    }
}

fn number(directory: &Path, name: &str) -> Option<u64> {
    fs::read_to_string(directory.join(name)).ok()?.trim().parse().ok()
}

fn holds_only(directory: &Path, traced: &[Pid]) -> bool {
    let is_own = |pid: Pid| pid.0 == std::process::id() || Process { pid, live_thread: pid }.is_own_child();
    let is_expected = |pid: &str| pid.parse().is_ok_and(|pid| traced.contains(&Pid(pid)) || is_own(Pid(pid)));
    let has_no_children =
        || fs::read_dir(directory).is_ok_and(|entries| entries.flatten().all(|entry| !entry.path().is_dir()));
    fs::read_to_string(directory.join("cgroup.procs")).is_ok_and(|pids| pids.lines().all(is_expected))
        && has_no_children()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tree(files: &[(&str, &str)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        root
    }

    #[test]
    fn in_v2_an_ancestors_limit_applies() {
        let root = tree(&[
            ("job/memory.max", "1000\n"),
            ("job/memory.current", "700\n"),
            ("job/memory.stat", "file 300\nshmem 100\n"),
            ("job/memory.high", "max\n"),
            ("job/step/memory.max", "max\n"),
            ("job/step/memory.high", "800\n"),
            ("job/step/memory.current", "600\n"),
            (
                "job/step/memory.stat",
                "anon 250\nfile 300\nfile_mapped 5\nkernel_stack 9\nkernel 50\nshmem 100\n",
            ),
            ("job/step/cgroup.procs", "7\n"),
        ]);
        let mounts = format!("30 1 0:26 / {} rw - cgroup2 none rw\n", root.path().display());
        let (found, limits) =
            Membership::parse("0::/job/step\n").unwrap().read(&mounts, &[Pid(7)], 30).unwrap();
        let expected = Cgroup {
            path: "/job/step".into(),
            limit_bytes: Some(1000),
            limit_path: Some("/job".into()),
            headroom_bytes: Some(500),
            usage_bytes: 600,
            unmapped_shmem_bytes: 70,
            page_cache_bytes: 200,
            kernel_bytes: 50,
            is_exclusive: true,
        };
        assert_eq!(found, expected);
        let limit =
            |kind, path: &str, bytes, used_bytes| Limit { kind, scope: Some(path.into()), bytes, used_bytes };
        assert_eq!(
            limits,
            [
                limit(LimitKind::CgroupHigh, "/job/step", 800, 400),
                limit(LimitKind::Cgroup, "/job", 1000, 500)
            ]
        );
    }

    #[test]
    fn in_v1_a_container_sees_the_limit_of_an_ancestor_that_is_not_mounted() {
        let root = tree(&[
            ("memory.limit_in_bytes", "9223372036854771712\n"),
            ("memory.usage_in_bytes", "600\n"),
            ("memory.stat", "total_cache 100\ntotal_shmem 0\nhierarchical_memory_limit 2000\n"),
            ("cgroup.procs", "7\n8\n"),
        ]);
        let mounts = format!(
            "29 1 0:25 / /elsewhere rw - cgroup cgroup rw,cpu\n30 1 0:26 /docker/a {} rw - cgroup cgroup rw,memory\n",
            root.path().display()
        );
        let member = Membership::parse("5:cpu:/other\n4:memory:/docker/a\n0::/unified\n").unwrap();
        let (found, _) = member.read(&mounts, &[Pid(7)], 0).unwrap();
        assert_eq!(
            (found.limit_bytes, found.headroom_bytes, found.is_exclusive),
            (Some(2000), Some(1500), false)
        );
    }
}
