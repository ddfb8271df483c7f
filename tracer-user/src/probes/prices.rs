//! Measures what the probes cost on this machine, by timing the tracer itself with and without them.

use std::hint::black_box;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result};

use super::{Attachment, Loaded};
use crate::allocator::{EntryPoint, Signature};
use crate::arch;
use crate::host::Process;
use crate::ids::{Address, FileOffset};

/// The tracer is no target, so its hits end at the filter. A target's go on through maps and the ring, which takes
/// about this many times as long.
const TARGET_FACTOR: f64 = 1.25;
/// A single-stepped instruction takes a second trap, and a slower one.
const SINGLE_STEP_FACTOR: f64 = 3.0;

#[derive(Clone, Copy, Debug)]
pub struct Prices {
    trap_ns: f64,
    pub syscall_ns: f64,
    pub fault_ns: f64,
}

impl Default for Prices {
    /// For a machine on which they cannot be measured. They are on the high side.
    fn default() -> Self {
        Self { trap_ns: 2500.0, syscall_ns: 200.0, fault_ns: 200.0 }
    }
}

/// The least of several timings, as interruptions only add.
fn nanoseconds(calls: u32, mut action: impl FnMut()) -> f64 {
    let timing = |_| {
        let began = Instant::now();
        (0..calls).for_each(|_| action());
        began.elapsed().as_nanos() as f64 / f64::from(calls)
    };
    (0..8).map(timing).fold(f64::MAX, f64::min)
}

pub fn time_syscall() -> f64 {
    nanoseconds(200, || _ = black_box(nix::unistd::getppid()))
}

impl Prices {
    pub fn hit_ns(&self, is_single_stepped: bool) -> u32 {
        (self.trap_ns * if is_single_stepped { SINGLE_STEP_FACTOR } else { 1.0 }) as u32
    }

    /// `bare_ns` is the time of a system call before the tracepoints were attached. A fault meets as many
    /// tracepoints as a system call does, or one that does more.
    pub fn measure_toll(&mut self, bare_ns: f64) {
        self.syscall_ns = (time_syscall() - bare_ns).max(0.0);
        self.fault_ns = self.syscall_ns;
    }
}

impl Loaded {
    /// Probes a function of the tracer's own. Taking a perf uprobe off would hold up the attaches that follow, so
    /// the caller keeps it.
    pub(super) fn measure_trap(&mut self) -> Result<Attachment> {
        let (process, address) = (Process::own(), Address(arch::empty_function as *const () as u64));
        let mapping = process.mappings()?.into_iter().find(|mapping| mapping.span.contains(&address));
        let offset =
            mapping.map(|mapping| mapping.offset.0 + (address - mapping.span.start)).context("no mapping")?;
        let point = EntryPoint {
            signature: Signature::Malloc,
            probe_at: FileOffset(offset),

            rank: 0,
            is_emulated: true,
        };
        if let Some(danger) = super::return_probes().danger(|| process.has_seccomp_filter(), true) {
            anyhow::bail!(danger);
        }
        let attachment = self.attach(process, Path::new("/proc/self/exe"), &[point])?;
        // One hit at the entry, and one at the return.
        self.prices.trap_ns =
            nanoseconds(25, || black_box(arch::empty_function as extern "C" fn())()) / 2.0 * TARGET_FACTOR;
        Ok(attachment)
    }
}
