//! What to try next, and what the report cannot see.

use super::history::ProcessHistory;
use super::{Ended, ProcessReport, Site, Verdict, managed};
use crate::ledger::{HeapProbes, Memory, ProcessSnapshot};
use crate::stacks::{Language, is_in_runtime};
use crate::units::Bytes;

const NOTABLE: u64 = 4 << 20;

/// How each runtime is told to keep its heap under a size.
const HEAP_HINTS: [(&str, &str); 5] = [
    ("Node", "--max-old-space-size={}"),
    ("Java", "-Xmx{}m"),
    ("Julia", "--heap-size-hint={}M"),
    ("Go", "GOMEMLIMIT={}MiB"),
    (".NET", "System.GC.HeapHardLimit at {} MiB"),
];

pub fn advice(report: &ProcessReport, latest: &ProcessSnapshot) -> Option<String> {
    match report.verdict {
        Verdict::AllocatorRetention => Some(for_retention(report, latest).to_owned()),
        // A smaller heap is no cure for objects that are kept, or for native memory.
        Verdict::Leak if report.managed_heap.is_some() => for_leak(report).map(str::to_owned),
        Verdict::Leak => for_leak(report).map(str::to_owned).or_else(|| for_collector(report, latest)),
        Verdict::GcSlack => for_wrappers(report, latest)
            .or_else(|| for_collector(report, latest))
            .or_else(|| for_slack(latest)),
        _ => for_collector(report, latest),
    }
}

fn for_retention(report: &ProcessReport, latest: &ProcessSnapshot) -> &'static str {
    let free = report.free_heap.as_ref().filter(|free| free.resident_bytes > latest.account.now.lazily_freed);
    let Some(free) = free else {
        return "These pages were given up with MADV_FREE. The kernel takes them when it needs them, so they cannot cause an OOM kill.";
    };
    if free.arena_bytes.is_empty() {
        return "Have its allocator give memory back sooner: MALLOC_CONF=background_thread:true for jemalloc, TCMALLOC_RELEASE_RATE=10 for tcmalloc, MIMALLOC_PURGE_DELAY=0 for mimalloc.";
    }
    let largest = free.arena_bytes.iter().copied().max().unwrap_or(free.resident_bytes);
    if largest < free.resident_bytes / 2 {
        "Each thread's arena keeps its own free memory. Start it with MALLOC_ARENA_MAX=2, or call malloc_trim(0) after large frees."
    } else if free.pinned_bytes > free.resident_bytes / 2 {
        "Blocks in use lie between the free ones. Call malloc_trim(0) after large frees, or allocate the long-lived blocks apart."
    } else {
        "The free memory is at the end of the heap. Start it with MALLOC_TRIM_THRESHOLD_=1048576, or call malloc_trim(0)."
    }
}

fn for_leak(report: &ProcessReport) -> Option<&'static str> {
    let site = report.sites.first()?;
    match site.memory {
        Memory::CopiedPages => Some(
            "It writes to pages that it shares with its parent. Keep shared data read-only: in Python, use arrays in \
             place of lists of objects, and call gc.freeze() before forking.",
        ),
        Memory::SharedFiles => {
            Some("Files in memory last until they are removed. Unlink or close each when it is done with.")
        }
        Memory::PoolPages | Memory::TouchedPages
            if site.stack.iter().any(|frame| Language::of(frame) == Some(Language::Python))
                && site.stack.first().is_some_and(|frame| is_in_runtime(frame)) =>
        {
            Some(
                "Python's small objects show only as pages, and a line that makes temporaries can be the one that needs a new page. To see each object, start it with PYTHONMALLOC=malloc.",
            )
        }
        _ if site.awaits_collection => Some(
            "Garbage hides which line made the objects that are kept. Look for where their holder, named above, is added to.",
        ),
        Memory::HeapPages => Some("Trace it with --mode exact to see which blocks are kept."),
        Memory::Mappings if site.stack.iter().any(|frame| frame.function.contains("pthread_create")) => {
            Some("A thread keeps its stack until it is joined. Join or detach each one.")
        }
        _ => None,
    }
}

fn for_wrappers(report: &ProcessReport, latest: &ProcessSnapshot) -> Option<String> {
    let class = &managed::dead_wrappers(&report.sites.first()?.stack, &latest.context)?.class;
    let remedy = if class == "java.nio.DirectByteBuffer" {
        "Reuse the buffers, or set -XX:MaxDirectMemorySize"
    } else {
        "Close each one when it is done with"
    };
    Some(format!(
        "Each {class} frees its native memory only when it is collected, and that memory brings no collection nearer. {remedy}."
    ))
}

fn for_slack(latest: &ProcessSnapshot) -> Option<String> {
    let (_, hint) =
        HEAP_HINTS.iter().find(|(runtime, _)| latest.context.runtime.as_deref() == Some(runtime))?;
    Some(format!(
        "Reuse the objects, or set a lower bound with {}. Without one, the heap is sized by the machine's {}.",
        hint.replace("{}", "<size>"),
        Bytes(latest.context.machine_bytes)
    ))
}

/// A collector that sizes its heap by the machine lets garbage pile up beyond the job's limit.
fn for_collector(report: &ProcessReport, latest: &ProcessSnapshot) -> Option<String> {
    let (runtime, hint) =
        HEAP_HINTS.iter().find(|(runtime, _)| latest.context.runtime.as_deref() == Some(runtime))?;
    let limit = report.lowest_limit()?.limit_bytes;
    let is_at_risk = report.ended == Some(Ended::OomKill)
        || report.verdict != Verdict::Stable
        || report.peak.rss_bytes > limit / 2;
    is_at_risk.then(|| {
        format!(
            "{runtime} may be sizing its heap by the machine's {} and not the job's {}. Start it with {}.",
            Bytes(report.machine.memory_bytes),
            Bytes(limit),
            hint.replace("{}", &((limit / 4 * 3) >> 20).to_string())
        )
    })
}

pub fn notes(report: &ProcessReport, history: &ProcessHistory) -> Vec<String> {
    let latest = &history.latest;
    let mut notes = Vec::new();
    match &latest.heap_probes {
        HeapProbes::Unavailable { reason } => notes.push(format!("Only pages were traced: {reason}.")),
        HeapProbes::NoRights => notes.push("Without root only its census was taken. Root would add the lines and threads that hold the memory.".into()),
HeapProbes::On { late_us, .. } if *late_us > 0 => notes.push(format!(
            "The heap probes came {:.1} ms after it started. Blocks from before that belong to no site.",
            *late_us as f64 / 1e3
        )),
        _ => {}
    }
    if report.unseen_bytes > 0 {
        notes.push(format!(
            "Its job had started too many processes to trace this one from its start. The {} that it had by then have no stacks; --mode exact traces every start.",
            Bytes(report.unseen_bytes)
        ));
    }
    if let HeapProbes::On { left_out: Some(reason), .. } = &latest.heap_probes {
        notes.push(format!("One allocator got no probes: {reason}."));
    }
    for runtime in report.runtimes.iter().filter(|runtime| !runtime.supported) {
        notes.push(format!(
            "leakbpf cannot read this build of {} {}, so its stacks have native frames only.",
            runtime.name, runtime.version
        ));
    }
    if let (Some(runtime @ ("Java" | "Julia")), None, 5.0..) =
        (latest.context.runtime.as_deref(), &report.managed_heap, report.duration_s)
    {
        notes.push(format!(
            "Its {runtime} heap could not be marked, so objects that pile up there show only once it grows."
        ));
    }
    let overhead = &report.overhead;
    let is_foreign =
        report.allocator.is_some() && latest.account.free_heap.as_ref().is_none_or(|free| free.is_derived);
    if is_foreign && report.duration_s >= 1.0 {
        notes.push(match latest.account.free_heap {
Some(_) => "Its allocator's records cannot be read. The freed memory is what the traced blocks leave over of the heap's growth, and includes rounding.",
None => "Its allocator's records cannot be read, so freed memory that it keeps is not known. --mode exact derives it.",
}.into());
    }
    if report.allocator.is_some() && overhead.heap_traced_percent < 100.0 {
        notes.push(format!(
            "To stay within its budget, leakbpf saw heap calls for {:.1}% of the time. Sizes with ~ are estimates; --mode exact sees every call.",
            overhead.heap_traced_percent.min(99.9)
        ));
    }
    let is_sure = |site: &Site| site.resident_bytes > 0 && site.interval_bytes.is_none_or(|[low, _]| low > 0);
    if report.verdict == Verdict::Leak
        && report.allocator.is_some()
        && overhead.heap_traced_percent < 100.0
        && !report.sites.first().is_some_and(is_sure)
    {
        notes.push(
            "Too few calls were seen to be sure of the line. Trace it for longer, or raise --max-overhead."
                .into(),
        );
    }
    if overhead.budget_percent.is_some_and(|budget| overhead.toll_percent > budget) {
        notes.push(format!(
            "The fixed toll on its system calls and faults, with any CPU time that leakbpf took from it, is {:.1}%, which alone exceeds the budget.",
            overhead.toll_percent
        ));
    }
    if latest.cost.has_fallen_behind {
        notes.push("The collector fell behind, and sampled more coarsely.".into());
    }
    if latest.cost.is_at_memory_cap {
        notes.push("The collector reached --max-memory, and keeps a sample of the small blocks. Sizes with ~ are estimates.".into());
    }
    if latest.account.now.hugetlb > 0 {
        notes.push(format!(
            "{} of its memory is hugetlb pages. They count as resident here, though not in the kernel's RSS, and it is their pool that limits them.",
            Bytes(latest.account.now.hugetlb)
        ));
    }
    if let Some(driver) = &latest.context.gpu {
        notes.push(format!("It has a GPU driver loaded ({driver}). Device memory is not seen."));
    }
    if report.ended.is_none()
        && report.growth.file_bytes
            >= (NOTABLE as i64).max(report.rss_end_bytes as i64 - report.rss_start_bytes as i64) / 2
    {
        notes.push(
            "Much of the growth is page cache of mapped files, which the kernel drops when it needs room."
                .into(),
        );
    }
    if let (Some(first), Some(last)) =
        (history.samples.iter().find(|sample| sample.cgroup_kernel > 0), history.samples.last())
    {
        let shmem = (last.cgroup_shmem.saturating_sub(first.cgroup_shmem))
            .saturating_sub(latest.account.left_in_files.max(0) as u64);
        let kernel = last.cgroup_kernel.saturating_sub(first.cgroup_kernel);
        for (bytes, what) in [(shmem, "tmpfs and shared memory"), (kernel, "kernel memory")] {
            let is_limited = report
                .cgroup
                .as_ref()
                .is_some_and(|cgroup| cgroup.limit_bytes.is_some() || cgroup.is_exclusive);
            if bytes >= 4 * NOTABLE && is_limited {
                notes.push(format!(
                    "Its cgroup was charged {} more {what}, which is in no traced process's RSS.",
                    Bytes(bytes)
                ));
            }
        }
    }
    if report.filtered_bytes > 0 {
        notes.push(format!("The filter leaves {} out of the sites.", Bytes(report.filtered_bytes)));
    }
    let suppressed = || report.sites.iter().filter(|site| site.suppressed);
    if suppressed().next().is_some() {
        let bytes = Bytes(suppressed().map(|site| site.retained_bytes).sum());
        notes.push(format!("Suppressed sites retain {bytes}."));
    }
    notes
}
