//! What is kept of a run of snapshots: the latest state, and time series that are thinned as they grow, so that
//! the size follows the number of sites and not the length of the trace. Recordings store these types.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::jobs::JobHistory;
use crate::ids::{Pid, ProcessId, StackId, Tid};
use crate::ledger::{
    Breakdown, Held, LimitKind, Losses, ProcessSnapshot, SiteId, SiteSnapshot, Snapshot, Time,
};

pub const MAX_SAMPLES: usize = 256;
const MAX_ENDED_PROCESSES: usize = 1024;
const PEAK_SITES: usize = 256;
/// A site that holds nothing now is remembered if it once held this much.
const MEMORABLE_BYTES: u64 = 64 << 10;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct History {
    pub time: Time,
    pub losses: Losses,
    /// How many ended processes were dropped.
    pub forgotten: u64,
    #[serde(default)]
    pub oom_kills: u64,
    #[serde(with = "pairs")]
    processes: BTreeMap<ProcessId, ProcessHistory>,
    #[serde(default, with = "pairs")]
    pub jobs: BTreeMap<Pid, JobHistory>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProcessHistory {
    /// Without its sites and faults.
    pub latest: ProcessSnapshot,
    pub samples: Vec<Sample>,
    /// The least time between samples, except before the last.
    spacing_ms: u64,
    #[serde(with = "pairs")]
    pub sites: BTreeMap<SiteId, SiteHistory>,
    pub peak: Peak,
    #[serde(default, with = "pairs")]
    pub faults: BTreeMap<(StackId, Option<Tid>), u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    pub time: Time,
    pub growth: Breakdown,
    /// Memory that the kernel cannot drop, in RAM or swap, by its own counters.
    pub committed: i64,
    /// The part of that from the pool of hugetlbfs.
    #[serde(default)]
    pub hugetlb: u64,
    /// Memory that the process is using, wherever it is. Only its changes mean anything.
    pub live: i64,
    /// Memory that the process has freed and still has.
    pub free: i64,
    /// What it has in swap, and has copied on write or left in files during the trace.
    #[serde(default)]
    pub outside_rss: u64,
    pub cgroup_shmem: u64,
    pub cgroup_kernel: u64,
    /// In a collected heap: the number of the reading, the reachable bytes, and their part in heap blocks.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reachable: Option<(u32, u64, u64)>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub after_collection: Option<u64>,
    /// The size of all its mappings, if that has a limit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub address_space: Option<u64>,
}

impl Sample {
    /// A heap can be trimmed after its free chunks were read and before the kernel's counters were. For that one sample
    /// the memory is both free and missing, and `live` is too low by as much.
    fn mend_if_torn(&mut self, before: &Self, after: &Self) {
        let unexplained = |sample: &Self| sample.growth.unexplained_bytes;
        let missing = unexplained(before).min(unexplained(after)).saturating_sub(unexplained(self));
        let trimmed = missing.min(self.free.saturating_sub(after.free)).max(0);
        self.live += trimmed;
        self.free -= trimmed;
        self.growth.heap_free_bytes -= trimmed;
        self.growth.unexplained_bytes += trimmed;
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SiteHistory {
    pub held: Held,
    /// The site's burden, from each time at which it changed.
    burdens: Vec<(Time, u64)>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Peak {
    pub rss: u64,
    /// When the sites held the most, how much, and the largest of them.
    pub time: Time,
    held: u64,
    pub sites: Vec<SiteSnapshot>,
}

impl History {
    pub fn processes(&self) -> impl Iterator<Item = &ProcessHistory> {
        self.processes.values()
    }

    /// Reduces a snapshot to the sites that differ from the history's. One that has gone is listed as empty.
    pub fn news(&self, mut snapshot: Snapshot) -> Snapshot {
        for process in &mut snapshot.processes {
            let Some(known) = self.processes.get(&process.id) else { continue };
            let present: BTreeSet<SiteId> = process.sites.iter().map(|site| site.id).collect();
            process
                .sites
                .retain(|site| known.sites.get(&site.id).is_none_or(|known| known.held != site.held));
            let gone = known.sites.iter().filter(|(id, site)| site.is_held() && !present.contains(id));
            process.sites.extend(gone.map(|(id, _)| SiteSnapshot { id: *id, held: Held::default() }));
            let mut faults: BTreeMap<_, u64> = known.faults.keys().map(|key| (*key, 0)).collect();
            faults.extend(process.faults.drain(..));
            process
                .faults
                .extend(faults.into_iter().filter(|(key, count)| known.faults.get(key) != Some(count)));
        }
        snapshot
    }

    /// Takes in what `news` gave.
    pub fn absorb(&mut self, news: Snapshot) {
        (self.time, self.losses, self.oom_kills) = (news.time, news.losses, news.oom_kills);
        for mut process in news.processes {
            let (sites, faults) = (std::mem::take(&mut process.sites), std::mem::take(&mut process.faults));
            let history =
                self.processes.entry(process.id).or_insert_with(|| ProcessHistory::new(process.clone()));
            history.absorb(process, sites);
            if !faults.is_empty() {
                history.faults.extend(faults);
                history.faults.retain(|_, count| *count > 0);
            }
        }
        for job in news.jobs {
            self.jobs.entry(job.pid).or_insert_with(|| JobHistory::new(job.clone())).absorb(job);
        }
        for id in news.replaced {
            self.processes.remove(&id);
        }
        self.forget_least_ended();
    }

    fn forget_least_ended(&mut self) {
        let ended = self.processes().filter(|process| process.latest.ended.is_some());
        let mut ended: Vec<_> = ended.map(|process| (process.peak.rss, process.latest.id)).collect();
        if let Some(excess) = ended.len().checked_sub(MAX_ENDED_PROCESSES) {
            ended.sort_unstable();
            ended[..excess].iter().for_each(|(_, id)| _ = self.processes.remove(id));
            self.forgotten += excess as u64;
        }
    }

    /// Whether its series are such as `absorb` makes, which the analysis relies on.
    pub fn is_sound(&self) -> bool {
        self.jobs.values().all(JobHistory::is_sound)
            && self.processes().all(|process| {
                (1..=MAX_SAMPLES).contains(&process.samples.len())
                    && process.samples.is_sorted_by_key(|sample| sample.time)
            })
    }

    /// The stacks that a report needs names for.
    pub fn stacks(&self) -> BTreeSet<StackId> {
        let mut stacks = BTreeSet::new();
        for process in self.processes() {
            stacks.extend(process.faults.keys().map(|(stack, _)| *stack));
            stacks.extend(
                process
                    .peak
                    .sites
                    .iter()
                    .flat_map(|site| [Some(site.id.stack), site.held.touched_by])
                    .flatten(),
            );
            stacks.extend(
                process.sites.iter().flat_map(|(id, site)| [Some(id.stack), site.held.touched_by]).flatten(),
            );
        }
        stacks
    }
}

impl ProcessHistory {
    fn new(latest: ProcessSnapshot) -> Self {
        Self {
            latest,
            samples: Vec::new(),
            spacing_ms: 0,
            sites: BTreeMap::new(),
            peak: Peak::default(),
            faults: BTreeMap::new(),
        }
    }

    /// As it stood at its peak, with the largest sites only.
    pub fn at_peak(&self) -> Self {
        let time = self.peak.time.max(self.latest.started);
        let site = |site: &SiteSnapshot| {
            let burdens = self.sites.get(&site.id).map(|known| known.burdens.clone()).unwrap_or_default();
            (site.id, SiteHistory { held: site.held.clone(), burdens })
        };
        Self {
            samples: self.samples.iter().take_while(|sample| sample.time <= time).cloned().collect(),
            sites: self.peak.sites.iter().map(site).collect(),
            ..Self::new(ProcessSnapshot { time, ended: None, ..self.latest.clone() })
        }
    }

    fn absorb(&mut self, mut latest: ProcessSnapshot, changed: Vec<SiteSnapshot>) {
        // The record of a process's end can be older than the round before it was handled.
        latest.time = latest.time.max(self.latest.time);
        if let [.., before, last] = &self.samples[..]
            && last.time.0.saturating_sub(before.time.0) < self.spacing_ms
        {
            self.samples.pop();
        }
        let last_kept = self.samples.last().map(|sample| sample.time);
        for SiteSnapshot { id, held } in changed {
            let site = self.sites.entry(id).or_default();
            site.burdens.pop_if(|(time, _)| Some(*time) > last_kept);
            site.burdens.push((latest.time, held.burden()));
            site.held = held;
            if !site.is_memorable() {
                self.sites.remove(&id);
            }
        }
        // The peak's sites may be all that is left of a thread.
        let names = std::mem::replace(&mut self.latest, latest).threads;
        for (tid, _) in self.peak.sites.iter().flat_map(|site| &site.held.threads) {
            if let Some(name) = names.get(tid) {
                self.latest.threads.entry(*tid).or_insert_with(|| name.clone());
            }
        }
        self.samples.push(self.sample());
        if let [.., before, middle, after] = &mut self.samples[..] {
            middle.mend_if_torn(before, after);
        }
        self.update_peak();
        if self.samples.len() > MAX_SAMPLES {
            self.thin();
        }
    }

    fn sample(&self) -> Sample {
        let ProcessSnapshot { account, context, time, .. } = &self.latest;
        let committed = (account.now.anonymous + account.now.shared + account.now.swap) as i64;
        let free = (account.free_heap.as_ref().map_or(0, |free| free.resident + free.swapped)
            + account.now.lazily_freed) as i64;
        let hoarded: u64 = self.sites.values().map(|site| site.held.hoarded_page_cache()).sum();
        let cgroup = context.cgroup.clone().unwrap_or_default();
        // A group's shared memory is the process's doing only if it is alone there.
        let first = self.samples.first().filter(|_| cgroup.is_exclusive);
        let in_group =
            first.map_or(i64::MIN, |first| cgroup.unmapped_shmem_bytes as i64 - first.cgroup_shmem as i64);
        Sample {
            time: *time,
            growth: account.growth,
            committed,
            hugetlb: account.now.hugetlb,
            live: committed - free
                + (account.copied_on_write + hoarded) as i64
                + account.left_in_files.max(in_group),
            free,
            outside_rss: account.now.swap + account.copied_on_write + account.left_in_files.max(0) as u64,
            cgroup_shmem: cgroup.unmapped_shmem_bytes,
            cgroup_kernel: cgroup.kernel_bytes,
            reachable: context
                .reachable
                .as_ref()
                .map(|found| (found.reading, found.bytes, found.block_bytes)),
            after_collection: context.after_collection,
            address_space: (context.limits.iter().find(|limit| limit.kind == LimitKind::AddressSpace))
                .map(|limit| limit.used_bytes),
        }
    }

    fn update_peak(&mut self) {
        let account = &self.latest.account;
        // The kernel's high-water mark also covers the time before the trace.
        let high_water = if account.now.peak > account.start.peak { account.now.peak } else { 0 };
        self.peak.rss = self.peak.rss.max(account.now.rss()).max(high_water);
        let size = |site: &SiteHistory| site.held.resident + site.held.swapped;
        let held = self.sites.values().map(size).sum();
        if held > self.peak.held {
            let mut largest: Vec<_> = self.sites.iter().filter(|(_, site)| size(site) > 0).collect();
            largest.sort_by_key(|(_, site)| std::cmp::Reverse(size(site)));
            let sites = largest
                .iter()
                .take(PEAK_SITES)
                .map(|(id, site)| SiteSnapshot { id: **id, held: site.held.clone() });
            self.peak = Peak { rss: self.peak.rss, time: self.latest.time, held, sites: sites.collect() };
        }
    }

    /// Widens the spacing so that about half of the samples are left. The first and the last stay.
    fn thin(&mut self) {
        let (first, last) = (self.samples[0].time, self.latest.time);
        self.spacing_ms = (last.0.saturating_sub(first.0) / (MAX_SAMPLES as u64 / 2)).max(1);
        let mut next = first.0;
        let mut left = self.samples.len();
        self.samples.retain(|sample| {
            left -= 1;
            let is_kept = sample.time.0 >= next || left == 0;
            if is_kept {
                next = sample.time.0 + self.spacing_ms;
            }
            is_kept
        });
        for site in self.sites.values_mut() {
            let mut burdens: Vec<_> =
                self.samples.iter().map(|sample| (sample.time, site.burden_at(sample.time))).collect();
            burdens.dedup_by_key(|(_, burden)| *burden);
            site.burdens = burdens;
        }
        self.sites.retain(|_, site| site.is_memorable());
    }
}

impl SiteHistory {
    pub fn is_held(&self) -> bool {
        self.held.count > 0 || self.held.retained > 0
    }

    fn is_memorable(&self) -> bool {
        self.is_held() || self.burdens.iter().any(|(_, burden)| *burden >= MEMORABLE_BYTES)
    }

    pub fn burden_at(&self, time: Time) -> u64 {
        self.burdens[..self.burdens.partition_point(|(since, _)| *since <= time)]
            .last()
            .map_or(0, |(_, burden)| *burden)
    }
}

/// Stores a map as a list of pairs, since JSON's keys are strings.
mod pairs {
    use std::collections::BTreeMap;

    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub fn serialize<K: Serialize, V: Serialize, S: Serializer>(
        map: &BTreeMap<K, V>,
        to: S,
    ) -> Result<S::Ok, S::Error> {
        to.collect_seq(map)
    }

    pub fn deserialize<'de, K, V, D>(from: D) -> Result<BTreeMap<K, V>, D::Error>
    where
        K: Deserialize<'de> + Ord,
        V: Deserialize<'de>,
        D: Deserializer<'de>,
    {
        Ok(Vec::deserialize(from)?.into_iter().collect())
    }
}
