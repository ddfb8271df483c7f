//! `RLIMIT_AS`, which bounds the size of all of a process's mappings, touched or not.

use super::{Fields, Process};
use crate::ledger::{Limit, LimitKind};

pub fn limit(process: Process) -> Option<Limit> {
    let limits = Fields::read(process.path("limits")).ok()?;
    // The soft limit comes first, and is the one that the kernel applies. "unlimited" is no number.
    let bytes = limits.text("Max address space")?.split_whitespace().next()?.parse().ok()?;
    let used_bytes = process.status().ok()?.number("VmSize")?;
    Some(Limit { kind: LimitKind::AddressSpace, scope: None, bytes, used_bytes })
}
