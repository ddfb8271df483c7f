//! The sentences about a process's limits.

use super::printable;
use crate::analysis::{LimitReport, ProcessReport};
use crate::ledger::LimitKind;
use crate::units::{Bytes, Seconds};

/// When it meets its next limit, and what happens then.
pub fn forecast(process: &ProcessReport) -> Option<String> {
    let limit = process.next_limit()?;
    let size = Bytes(limit.limit_bytes);
    if limit.kind == LimitKind::CgroupHigh && limit.room() == 0 {
        return Some(format!("It has reached its {size} memory.high, where the kernel throttles it."));
    }
    let (pace, left) = (pace(process, limit), Seconds(limit.seconds_left?));
    let when = format!("in about {left}{}", if limit.is_upper_bound { " at the latest" } else { "" });
    Some(match limit.kind {
        LimitKind::Machine => format!("{pace} the machine's memory runs out {when}."),
        LimitKind::Cgroup => format!("{pace} it reaches its {size} limit {when}."),
        LimitKind::CgroupHigh => {
            format!("{pace} it reaches its {size} memory.high {when}, and is then throttled, not killed.")
        }
        LimitKind::AddressSpace => {
            format!("{pace} it reaches its {size} address-space limit {when}, and allocations then fail.")
        }
        LimitKind::SlurmJob => format!("{pace} its job reaches its {size} Slurm limit {when}."),
        LimitKind::SlurmStep => format!("{pace} its step reaches its {size} Slurm limit {when}."),
    })
}

fn pace(process: &ProcessReport, limit: &LimitReport) -> String {
    let (rate, own) = (Bytes(limit.growth_bytes_per_s as u64), process.growth_bytes_per_s);
    if limit.is_shared {
        "With the others that are growing,".into()
    } else if limit.kind == LimitKind::AddressSpace && !limit.is_upper_bound {
        format!("Its address space grows by {rate}/s, and at that rate")
    } else if rate.to_string() == Bytes(own as u64).to_string() {
        "At this rate".into()
    } else if limit.growth_bytes_per_s < process.filling_bytes_per_s {
        format!("Its RSS grows by {rate}/s, and at that rate")
    } else if limit.growth_bytes_per_s > own {
        format!("In all it grows by {rate}/s, and at that rate")
    } else {
        format!("Outside hugetlb pages it grows by {rate}/s, and at that rate")
    }
}

/// How much of each limit is used. The cgroup's own line has its lowest limit, and the machine's size.
pub fn usage(process: &ProcessReport) -> impl Iterator<Item = String> {
    let lowest = process.cgroup.as_ref().and_then(|cgroup| cgroup.limit_path.as_deref());
    process.limits.iter().filter_map(move |limit| {
        let (used, size) = (Bytes(limit.used_bytes), Bytes(limit.limit_bytes));
        let scope = printable(limit.scope.as_deref().unwrap_or_default());
        let is_next = process.next_limit().is_some_and(|next| std::ptr::eq(next, limit));
        Some(match limit.kind {
            LimitKind::Cgroup if is_next && limit.scope.is_some() && limit.scope.as_deref() != lowest => {
                format!("Cgroup {scope} uses {used} without page cache, of a limit of {size}.")
            }
            LimitKind::Cgroup | LimitKind::Machine => return None,
            LimitKind::CgroupHigh => {
                format!("Cgroup {scope} uses {used} without page cache, and is throttled above {size} (memory.high).")
            }
            LimitKind::AddressSpace => {
                format!("Its address space is {used}, of a limit of {size} (RLIMIT_AS, ulimit -v).")
            }
            LimitKind::SlurmJob => format!("Slurm job {scope} uses {used} on this node, of a limit of {size}."),
            LimitKind::SlurmStep => format!("Slurm step {scope} uses {used} on this node, of a limit of {size}."),
        })
    })
}

/// For a line in a chart.
pub fn name(kind: LimitKind) -> &'static str {
    match kind {
        LimitKind::Cgroup => "cgroup limit",
        LimitKind::CgroupHigh => "throttling limit",
        LimitKind::AddressSpace => "address-space limit",
        LimitKind::SlurmJob | LimitKind::SlurmStep => "Slurm limit",
        LimitKind::Machine => "machine\u{2019}s memory",
    }
}
