//! The state of the ledger at one moment. These types are also what a recording stores: a field may be added, with
//! a default, but never renamed or given another meaning.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::ids::{Pid, ProcessId, StackId, Tid};

/// Sites are most of a recording, and most of their fields are empty.
fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Milliseconds since the trace began.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Time(pub u64);

impl Time {
    pub fn seconds(self) -> f64 {
        self.0 as f64 / 1e3
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    pub time: Time,
    pub losses: Losses,
    pub processes: Vec<ProcessSnapshot>,
    /// Processes that have called exec. Nothing of their memory is left.
    pub replaced: Vec<ProcessId>,
    /// In an audit, how many OOM kills the machine has had since it began.
    #[serde(default)]
    pub oom_kills: u64,
    /// The readings of whole jobs since the last snapshot.
    #[serde(default, skip_serializing_if = "is_default")]
    pub jobs: Vec<JobSnapshot>,
}

/// A process that the user has named, together with its descendants. A page that they share counts once.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobSnapshot {
    pub pid: Pid,
    pub name: String,
    pub time: Time,
    pub processes: u32,
    pub resident: u64,
    /// What the kernel cannot drop, in RAM or swap.
    pub committed: u64,
    pub has_descendants: bool,
    /// What the trace has cost it so far, with what its ended processes paid.
    pub time_share: f64,
    /// How many of its processes have come and gone untraced.
    pub untraced: u64,
}

/// Events that went unrecorded, by cause.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Losses {
    pub allocations: u64,
    pub releases: u64,
    pub page_faults: u64,
    pub process_events: u64,
    pub table_full: u64,
    /// The kernel skipped a probe because it was already running on that CPU.
    pub skipped_probes: u64,
    /// Heap probes were missing for a while: their thread had ended, or the tracer was stopped.
    pub probe_gaps: u64,
}

impl Losses {
    pub fn add(&mut self, other: &Self) {
        self.allocations += other.allocations;
        self.releases += other.releases;
        self.page_faults += other.page_faults;
        self.process_events += other.process_events;
        self.table_full += other.table_full;
        self.skipped_probes += other.skipped_probes;
        self.probe_gaps += other.probe_gaps;
    }

    pub fn total(&self) -> u64 {
        self.allocations + self.page_faults + self.process_events + self.maybe_releases()
    }

    /// The losses that can make freed memory look retained.
    pub fn maybe_releases(&self) -> u64 {
        self.releases + self.table_full + self.skipped_probes + self.probe_gaps
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProcessSnapshot {
    pub id: ProcessId,
    pub name: String,
    pub started: Time,
    pub time: Time,
    pub ended: Option<Ending>,
    pub heap_probes: HeapProbes,
    #[serde(default)]
    pub cost: Cost,
    pub account: Account,
    pub context: Context,
    /// The names of the threads that hold memory.
    pub threads: BTreeMap<Tid, String>,
    pub sites: Vec<SiteSnapshot>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub faults: Vec<FaultCount>,
}

/// How many page faults a stack has taken in one thread, or in the rest of them.
pub type FaultCount = ((StackId, Option<Tid>), u64);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    Exit(u8),
    Signal(u8),
    OomKill,
    /// The record of its end was lost.
    Unknown,
}

/// Whether the allocator's calls are seen.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HeapProbes {
    /// By the user's choice, or not yet.
    #[default]
    Off,
    /// `late_us` is how long the process ran without them.
    On {
        allocator: String,
        late_us: u64,
        /// Why another allocator of its has none.
        #[serde(default, skip_serializing_if = "is_default")]
        left_out: Option<String>,
    },
    Unavailable {
        reason: String,
    },
    /// No probe of any kind is on it: an audit reads only its totals.
    Watched,
    /// No probe can be loaded, so all that is known is from the census.
    NoRights,
}

/// What the trace has cost a process. Shares are of its wall-clock time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Cost {
    /// The share that went to the probes, and to a collector that took its CPU.
    pub time_share: f64,
    /// The part of that which no sampling can lessen.
    pub toll_share: f64,
    /// Missing if every event was to be recorded.
    pub budget: Option<f64>,
    /// The share in which heap calls were recorded.
    pub window_share: f64,
    /// How many faults there were for each one recorded.
    pub faults_per_record: f64,
    pub has_fallen_behind: bool,
    /// The collector reached its memory cap, and keeps only a sample of the blocks.
    pub is_at_memory_cap: bool,
}

/// The kernel's figures for a process, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Counters {
    pub anonymous: u64,
    pub file: u64,
    pub shared: u64,
    pub swap: u64,
    /// The highest RSS of the process's life.
    pub peak: u64,
    /// The part of `anonymous` that was given up with `MADV_FREE`.
    pub lazily_freed: u64,
    /// The part of `anonymous` that is from the pool of hugetlbfs. The kernel's RSS leaves it out.
    pub hugetlb: u64,
}

impl Counters {
    pub fn rss(&self) -> u64 {
        self.anonymous + self.file + self.shared
    }
}

/// Resident bytes by category, or their change.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Breakdown {
    pub heap_live_bytes: i64,
    pub heap_free_bytes: i64,
    pub anon_mapping_bytes: i64,
    pub file_bytes: i64,
    pub shmem_bytes: i64,
    pub unexplained_bytes: i64,
}

impl Breakdown {
    pub fn parts(&self) -> [i64; 6] {
        [
            self.heap_live_bytes,
            self.heap_free_bytes,
            self.anon_mapping_bytes,
            self.file_bytes,
            self.shmem_bytes,
            self.unexplained_bytes,
        ]
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Account {
    pub start: Counters,
    pub now: Counters,
    /// It adds up to the RSS at the start.
    pub before: Breakdown,
    /// It adds up to the change of RSS.
    pub growth: Breakdown,
    /// Pages that the process has copied from a relative. They cost memory and leave RSS as it is.
    pub copied_on_write: u64,
    /// The growth of in-memory files that the process does not have mapped.
    pub left_in_files: i64,
    /// Missing if the allocator's free memory is not known.
    pub free_heap: Option<FreeHeap>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct FreeHeap {
    pub resident: u64,
    pub swapped: u64,
    /// Free resident bytes in each arena, the main one first, as last read.
    pub arenas: Vec<u64>,
    /// The part that lies under a block in use.
    pub pinned: u64,
    /// The allocator's records were not read: this is what the traced blocks leave over of the heap's growth.
    pub is_derived: bool,
}

/// The surroundings of a process.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Context {
    pub cgroup: Option<Cgroup>,
    /// All but the machine's.
    #[serde(skip_serializing_if = "is_default")]
    pub limits: Vec<Limit>,
    pub machine_bytes: u64,
    pub machine_available_bytes: u64,
    /// The GPU driver library or device that is mapped.
    pub gpu: Option<String>,
    /// A runtime with a garbage collector that sizes its own heap.
    pub runtime: Option<String>,
    /// The runtimes whose frames are read, or would be if their versions were known.
    pub runtimes: Vec<RuntimeInfo>,
    pub reachable: Option<Reachable>,
    pub labels: BTreeMap<String, String>,
    /// When the process started, in the ticks of its machine.
    pub start_ticks: u64,
    /// Its parent when it was first seen.
    pub ppid: Option<Pid>,
    /// The process that the user has named, if it is that or descends from it.
    pub job: Option<Pid>,
    /// It started during the trace, and got its probes only once it had lasted or grown.
    #[serde(skip_serializing_if = "is_default")]
    pub is_traced_late: bool,
    /// By a collector's own counter, what its latest collection left.
    pub after_collection: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RuntimeInfo {
    pub name: String,
    pub version: String,
    pub is_known: bool,
}

impl RuntimeInfo {
    pub fn new(name: &str, version: String, is_known: bool) -> Self {
        Self { name: name.into(), version, is_known }
    }
}

/// The objects of a collected heap that the program can still reach.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Reachable {
    /// How many times they have been measured.
    pub reading: u32,
    pub bytes: u64,
    /// The part of `bytes` that the runtime got from `malloc`.
    pub block_bytes: u64,
    /// Those that have grown the most since the first reading.
    pub growing_types: Vec<Growth>,
    pub growing_holders: Vec<Growth>,
    pub wrappers: Vec<WrapperCounts>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Growth {
    pub name: String,
    pub growth_bytes: u64,
}

/// The objects of one class that own native memory.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct WrapperCounts {
    pub class: String,
    /// How many more are reachable than at the first reading.
    pub live_growth: i64,
    /// How many wait to be collected, and the most that ever did.
    pub dead: u64,
    pub most_dead: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Cgroup {
    pub path: String,
    /// The lowest limit, and the group that sets it, which may be an ancestor.
    pub limit_bytes: Option<u64>,
    pub limit_path: Option<String>,
    /// How much more fits under every limit, once page cache has been dropped.
    pub headroom_bytes: Option<u64>,
    pub usage_bytes: u64,
    /// tmpfs and shared memory that no traced process has resident.
    pub unmapped_shmem_bytes: u64,
    pub page_cache_bytes: u64,
    pub kernel_bytes: u64,
    /// No other process is in the group, so its figures speak for this one.
    pub is_exclusive: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Limit {
    pub kind: LimitKind,
    /// The cgroup, job or step whose processes share it.
    pub scope: Option<String>,
    pub bytes: u64,
    /// What counts against it, without what the kernel would drop to stay under it.
    pub used_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LimitKind {
    /// `memory.max`: the kernel kills a process.
    Cgroup,
    /// `memory.high`: the kernel throttles the group.
    CgroupHigh,
    /// `RLIMIT_AS`: new mappings fail.
    AddressSpace,
    /// Slurm polls the processes, and cancels them.
    SlurmJob,
    SlurmStep,
    Machine,
}

/// What sort of memory a site holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Memory {
    Blocks,
    Mappings,
    /// Files in tmpfs, memfds and System V segments, as far as they are not mapped.
    SharedFiles,
    /// First touches in a mapping from before the trace.
    TouchedPages,
    /// First touches in a heap whose blocks are not traced. They show who extended it, not who holds it.
    HeapPages,
    CopiedPages,
    /// First touches in a runtime's pool of objects.
    PoolPages,
}

impl Memory {
    pub fn is_pages(self) -> bool {
        !matches!(self, Self::Blocks | Self::Mappings | Self::SharedFiles)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct SiteId {
    pub memory: Memory,
    pub stack: StackId,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SiteSnapshot {
    pub id: SiteId,
    pub held: Held,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Held {
    pub retained: u64,
    pub resident: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub swapped: u64,
    /// The part of `resident` that is page cache, which the kernel can drop.
    #[serde(skip_serializing_if = "is_default")]
    pub page_cache: u64,
    /// The part of `retained` that only took the place of older blocks of the same size.
    #[serde(skip_serializing_if = "is_default")]
    pub replacing: u64,
    /// Blocks, mappings, files or pages.
    pub count: u64,
    /// How many blocks the site has allocated, freed ones included.
    #[serde(skip_serializing_if = "is_default")]
    pub allocations: u64,
    /// Free resident heap that lies under this site's blocks.
    #[serde(skip_serializing_if = "is_default")]
    pub pins: u64,
    /// Present if `retained` is an estimate.
    #[serde(skip_serializing_if = "is_default")]
    pub interval: Option<Interval>,
    /// For pages of a pool that has been marked, the bytes of those that have reachable objects.
    #[serde(skip_serializing_if = "is_default")]
    pub reachable: Option<u64>,
    #[serde(skip_serializing_if = "is_default")]
    pub births: Births,
    /// Retained bytes by the thread that asked for them.
    pub threads: Vec<(Tid, u64)>,
    /// For mappings, the stack that first touched the most pages.
    #[serde(skip_serializing_if = "is_default")]
    pub touched_by: Option<StackId>,
    /// The part of all this that the trace's filter does not take.
    #[serde(skip_serializing_if = "is_default")]
    pub left_out: Option<Box<Held>>,
}

/// How far below and above an estimate the truth may lie, with 95% confidence.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Interval {
    pub below: u64,
    pub above: u64,
}

impl Held {
    pub fn widen(&mut self, more: Interval) {
        let interval = self.interval.get_or_insert_default();
        interval.below += more.below;
        interval.above += more.above;
    }

    /// Reading one's way through a mapped file is no growth, but piling up such mappings is.
    pub fn hoarded_page_cache(&self) -> u64 {
        let holds_mappings = self.count > 1 && !self.births.bytes.is_empty();
        if holds_mappings { self.page_cache } else { 0 }
    }

    pub fn add(&mut self, other: &Self) {
        self.retained += other.retained;
        self.resident += other.resident;
        self.swapped += other.swapped;
        self.page_cache += other.page_cache;
        self.replacing += other.replacing;
        self.count += other.count;
        self.allocations += other.allocations;
        self.pins += other.pins;
        other.reachable.into_iter().for_each(|bytes| *self.reachable.get_or_insert(0) += bytes);
        other.interval.into_iter().for_each(|interval| self.widen(interval));
        self.threads.extend(&other.threads);
        other.left_out.iter().for_each(|part| self.left_out.get_or_insert_default().add(part));
        self.touched_by = self.touched_by.or(other.touched_by);
        self.births.period_ms = self.births.period_ms.max(other.births.period_ms);
        self.births.bytes.resize(self.births.bytes.len().max(other.births.bytes.len()), 0);
        self.births.bytes.iter_mut().zip(&other.births.bytes).for_each(|(sum, bytes)| *sum += bytes);
    }

    /// The bytes by which the site has made the process larger for good.
    pub fn burden(&self) -> u64 {
        let bytes =
            (self.resident + self.swapped + self.hoarded_page_cache()).saturating_sub(self.page_cache);
        let replaced_share = self.replacing as f64 / self.retained.max(1) as f64;
        (bytes as f64 * (1.0 - replaced_share)) as u64
    }
}

/// Retained bytes by when they were asked for, in equal periods from the start of the process's trace.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Births {
    pub period_ms: u64,
    pub bytes: Vec<u64>,
}
