//! The report. Serialized, these types are the JSON output, whose fields are a promise to users.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::Serialize;

use super::forecast::Pace;
use crate::ids::{Pid, Tid};
use crate::ledger::{Breakdown, Cgroup, Filter, Growth, LimitKind, Losses, Memory};
use crate::stacks::Frame;

pub const SCHEMA: u32 = 1;

#[derive(Debug, Default, Serialize)]
pub struct Report {
    pub schema: u32,
    pub mode: String,
    pub duration_s: f64,
    /// What the sites are narrowed to.
    pub filter: Filter,
    pub quality: Quality,
    /// The likeliest cause first.
    pub processes: Vec<ProcessReport>,
    /// Each target that has had descendants, together with those. The worst first.
    pub jobs: Vec<JobReport>,
    /// The findings of the suspects, joined across processes and hosts.
    pub causes: Vec<Cause>,
    /// One for each trace, and for each host that was expected and has none.
    pub nodes: Vec<Node>,
    /// It covers groups of processes, and not only ones that the user picked.
    #[serde(skip)]
    pub is_audit: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct JobReport {
    pub host: String,
    pub pid: Pid,
    pub comm: String,
    pub verdict: Verdict,
    pub reason: String,
    pub growth_bytes_per_s: i64,
    /// Resident, with shared pages counted once.
    pub start_bytes: u64,
    pub end_bytes: u64,
    pub start_processes: u32,
    pub end_processes: u32,
    /// They came and went while the budget could not pay for tracing them.
    pub untraced_processes: u64,
    pub overhead_percent: f64,
    /// It grows, and not because any one process does.
    #[serde(skip)]
    pub is_own_cause: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct Cause {
    pub frame: Option<Arc<Frame>>,
    pub verdict: Verdict,
    pub retained_bytes: u64,
    pub resident_bytes: u64,
    pub growth_bytes_per_s: i64,
    /// Positions in `processes`.
    pub processes: Vec<usize>,
    pub hosts: BTreeSet<String>,
}

#[derive(Debug, Default, Serialize)]
pub struct Node {
    pub host: Option<String>,
    pub file: Option<String>,
    pub status: NodeStatus,
    pub problem: Option<String>,
    pub growth_bytes_per_s: i64,
    /// It grows far faster than most.
    pub outlier: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum NodeStatus {
    #[default]
    Ok,
    Lossy,
    Unfinished,
    Damaged,
    Missing,
}

#[derive(Debug, Default, Serialize)]
pub struct Quality {
    pub lost_events: u64,
    pub lost: Losses,
    /// Sites whose stacks stop short of the thread's first frame, and what they retain.
    pub truncated_stacks: u64,
    pub truncated_bytes: u64,
    /// Small processes that ended, and were dropped to bound the report.
    pub omitted_processes: u64,
}

/// In order of suspicion.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Leak,
    AllocatorRetention,
    GcSlack,
    Plateau,
    Inconclusive,
    Stable,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Ended {
    Exit,
    Signal,
    OomKill,
    /// No probe saw it end.
    Unknown,
}

#[derive(Clone, Debug, Serialize)]
pub struct ProcessReport {
    pub host: String,
    pub pid: Pid,
    pub ppid: Option<Pid>,
    /// The target that it is, or descends from.
    pub job: Option<Pid>,
    /// What it took during the trace before it had probes.
    #[serde(skip)]
    pub unseen_bytes: u64,
    #[serde(skip)]
    pub start_ticks: u64,
    pub comm: String,
    pub labels: BTreeMap<String, String>,
    pub verdict: Verdict,
    /// The evidence, or for `inconclusive`, what would settle it.
    pub reason: String,
    pub growth_bytes_per_s: i64,
    pub seconds_to_limit: Option<f64>,
    /// The one that it meets first comes first.
    pub limits: Vec<LimitReport>,
    #[serde(skip)]
    pub pace: Pace,
    /// How fast it uses up its room. The holes that a leak leaves can make that more than its growth.
    #[serde(skip)]
    pub filling_bytes_per_s: i64,
    /// It grows steadily, whatever the verdict.
    #[serde(skip)]
    pub is_climbing: bool,
    /// It was seen far more briefly than another process, took little memory, and says nothing.
    #[serde(skip)]
    pub is_passing: bool,
    /// It grows far faster than most of the same program in its job.
    pub outlier: bool,
    /// Probes were on it, and so it can have sites.
    pub traced: bool,
    pub duration_s: f64,
    pub rss_start_bytes: u64,
    pub rss_end_bytes: u64,
    pub growth: Breakdown,
    pub before_trace: Breakdown,
    pub outside_rss: OutsideRss,
    pub free_heap: Option<FreeHeapReport>,
    pub cgroup: Option<Cgroup>,
    pub machine: Machine,
    pub ended: Option<Ended>,
    pub exit_code: Option<u8>,
    pub signal: Option<u8>,
    pub peak: Peak,
    pub overhead: Overhead,
    /// The modules whose allocator calls were traced.
    pub allocator: Option<String>,
    pub runtimes: Vec<Runtime>,
    pub managed_heap: Option<ManagedHeap>,
    pub advice: Option<String>,
    /// What the figures leave out.
    pub notes: Vec<String>,
    pub threads: Vec<Thread>,
    pub findings: Vec<Finding>,
    /// The likeliest cause first.
    pub sites: Vec<Site>,
    /// What the trace's filter leaves out of the sites.
    pub filtered_bytes: u64,
    pub page_faults: u64,
    /// The same process with the sites, the findings and the duration of its peak.
    #[serde(skip)]
    pub at_peak: Option<Box<ProcessReport>>,
    #[serde(skip)]
    pub faults: Vec<FaultSite>,
    #[serde(skip)]
    pub timeline: Vec<Moment>,
    #[serde(skip)]
    pub line: TrendLine,
}

/// The page faults that a stack has taken, in one thread or in the rest of them.
#[derive(Clone, Debug)]
pub struct FaultSite {
    pub count: u64,
    pub thread: Option<(Tid, String)>,
    pub truncated: bool,
    pub stack: Vec<Arc<Frame>>,
}

#[derive(Clone, Copy, Debug)]
pub struct Moment {
    pub seconds: f32,
    /// In the order of `Breakdown::parts`.
    pub resident: [f32; 6],
    pub outside_rss: f32,
}

/// Bytes at evenly spaced times.
#[derive(Clone, Debug, Default)]
pub struct TrendLine(pub Box<[f32]>);

#[derive(Clone, Debug, Serialize)]
pub struct Runtime {
    pub name: String,
    pub version: String,
    /// Its frames are named.
    pub supported: bool,
}

/// What the program can still reach in a collected heap.
#[derive(Clone, Debug, Serialize)]
pub struct ManagedHeap {
    pub runtime: String,
    pub reachable_bytes: u64,
    pub reachable_growth_bytes: i64,
    pub growing_types: Vec<Growth>,
    pub growing_holders: Vec<Growth>,
    pub wrappers: Vec<Wrappers>,
}

/// Objects that own native memory.
#[derive(Clone, Debug, Serialize)]
pub struct Wrappers {
    pub class: String,
    pub reachable_growth: i64,
    pub dead: u64,
}

/// What the trace cost the process, in percent of its wall-clock time.
#[derive(Clone, Debug, Serialize)]
pub struct Overhead {
    pub percent: f64,
    /// The part that no sampling can lessen.
    pub toll_percent: f64,
    pub budget_percent: Option<f64>,
    /// For how much of the time heap calls were recorded.
    pub heap_traced_percent: f64,
}

#[derive(Clone, Debug, Serialize)]
pub struct OutsideRss {
    pub swap_growth_bytes: i64,
    pub copied_on_write_bytes: u64,
    pub memory_files_growth_bytes: i64,
}

#[derive(Clone, Debug, Serialize)]
pub struct FreeHeapReport {
    pub resident_bytes: u64,
    pub pinned_bytes: u64,
    /// The main arena first.
    pub arena_bytes: Vec<u64>,
}

#[derive(Clone, Debug, Serialize)]
pub struct LimitReport {
    pub kind: LimitKind,
    /// The cgroup, job or step whose processes share it.
    pub scope: Option<String>,
    pub limit_bytes: u64,
    pub used_bytes: u64,
    /// How fast the room is used up, if this process takes part in that.
    pub growth_bytes_per_s: i64,
    pub seconds_left: Option<f64>,
    /// Other processes add to that rate.
    #[serde(skip)]
    pub is_shared: bool,
    /// It may be reached sooner.
    #[serde(skip)]
    pub is_upper_bound: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct Machine {
    pub memory_bytes: u64,
    pub available_bytes: u64,
}

#[derive(Clone, Debug, Serialize)]
pub struct Peak {
    pub rss_bytes: u64,
    /// When the sites held the most, and the largest of them then.
    pub at_s: f64,
    pub sites: Vec<PeakSite>,
}

#[derive(Clone, Debug, Serialize)]
pub struct PeakSite {
    pub kind: Kind,
    pub retained_bytes: u64,
    pub resident_bytes: u64,
    pub frame: Option<Arc<Frame>>,
    pub stack: Vec<Arc<Frame>>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Thread {
    pub tid: Tid,
    pub name: String,
    pub retained_bytes: u64,
    /// The part of that in heap blocks.
    pub heap_bytes: u64,
}

#[derive(Clone, Debug, Serialize)]
pub struct ThreadShare {
    pub tid: Tid,
    pub name: String,
    pub retained_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Heap,
    Mapping,
    Pages,
}

impl From<Memory> for Kind {
    fn from(memory: Memory) -> Self {
        match memory {
            Memory::Blocks => Self::Heap,
            Memory::Mappings | Memory::SharedFiles => Self::Mapping,
            Memory::TouchedPages | Memory::HeapPages | Memory::CopiedPages | Memory::PoolPages => Self::Pages,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Shape {
    Growing,
    Plateau,
    /// It rises and falls.
    Cyclic,
    Flat,
    Unclear,
}

#[derive(Clone, Debug, Serialize)]
pub struct Site {
    pub kind: Kind,
    pub memory: Memory,
    pub retained_bytes: u64,
    pub resident_bytes: u64,
    pub swapped_bytes: u64,
    pub count: u64,
    /// Blocks that the site allocated during the trace, freed ones included.
    pub allocations: u64,
    pub growth_bytes_per_s: i64,
    pub trend: Shape,
    pub estimated: bool,
    /// For an estimate, the 95% interval of `retained_bytes`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub interval_bytes: Option<[u64; 2]>,
    /// The part of `retained_bytes` that took the place of older blocks of the same size.
    pub replacing_bytes: u64,
    /// Free resident heap that lies under the site's blocks.
    pub pins_bytes: u64,
    /// It holds dead objects, or native memory that they own.
    pub awaits_collection: bool,
    pub suppressed: bool,
    pub truncated: bool,
    pub threads: Vec<ThreadShare>,
    /// Innermost first.
    pub stack: Vec<Arc<Frame>>,
    /// For a mapping, the stack that first touched the most of it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub touched_by: Option<Vec<Arc<Frame>>>,
    #[serde(skip)]
    pub line: TrendLine,
}

/// Sites with one cause.
#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    /// The innermost frame of the user's own code.
    pub frame: Option<Arc<Frame>>,
    pub retained_bytes: u64,
    pub resident_bytes: u64,
    pub growth_bytes_per_s: i64,
    /// Positions in `sites`.
    pub sites: Vec<usize>,
}

impl ProcessReport {
    /// Its rate if it grows steadily. A finding whose trend is unclear has a rate too, which says little.
    pub fn climb_of(&self, finding: &Finding) -> i64 {
        if self.sites[finding.sites[0]].trend == Shape::Growing { finding.growth_bytes_per_s } else { 0 }
    }

    /// Whether it freed most of its memory on its way out, so that its peak says more than its end.
    pub fn has_let_go(&self) -> bool {
        let at_peak = self.at_peak.as_ref().map_or(0, |peak| peak.held_bytes());
        self.ended.is_some() && self.held_bytes() < at_peak / 2 && at_peak >= 1 << 20
    }

    /// Itself, or its peak if it has let go.
    pub fn telling(&self) -> &Self {
        self.at_peak.as_deref().filter(|_| self.has_let_go()).unwrap_or(self)
    }

    /// The resident bytes of its sites.
    pub fn held_bytes(&self) -> u64 {
        self.sites.iter().map(|site| site.resident_bytes).sum()
    }

    pub fn sites_of<'a>(&'a self, finding: &'a Finding) -> impl Iterator<Item = &'a Site> + Clone {
        finding.sites.iter().map(|index| &self.sites[*index])
    }
}
