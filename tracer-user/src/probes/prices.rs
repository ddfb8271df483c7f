//! Measures what the probes cost on this machine, by timing the tracer itself with and without them.

use std::hint::black_box;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result};
use tracer_ebpf::site::{Signature, Site};

use super::{Attachment, Loaded};
use crate::allocator::ProbePoint;
use crate::arch;
use crate::host::Process;
use crate::ids::{Address, FileOffset};

/// The tracer is no target, so its hits end at the filter. A target's go on through maps and the ring, which takes
/// about this many times as long.
const TARGET_FACTOR: f64 = 1.25;

#[derive(Clone, Copy, Debug)]
pub struct Prices {
    /// Of a probe on an instruction that the kernel emulates, and on one that it single-steps.
    pub hit_ns: f64,
    pub step_ns: f64,
    pub syscall_ns: f64,
    pub fault_ns: f64,
}

impl Default for Prices {
    /// For a machine on which they cannot be measured. They are on the high side.
    fn default() -> Self {
        Self { hit_ns: 2500.0, step_ns: 7500.0, syscall_ns: 200.0, fault_ns: 200.0 }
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
    /// `bare_ns` is the time of a system call before the tracepoints were attached. A fault meets as many
    /// tracepoints as a system call does, or one that does more.
    pub fn measure_toll(&mut self, bare_ns: f64) {
        self.syscall_ns = (time_syscall() - bare_ns).max(0.0);
        self.fault_ns = self.syscall_ns;
    }
}

impl Loaded {
    /// Probes two functions of the tracer's own. Taking a perf uprobe off would hold up the attaches that follow, so
    /// the caller keeps them.
    pub(super) fn measure_traps(&mut self) -> Result<Attachment> {
        let (process, mappings) = (Process::own(), Process::own().mappings()?);
        let point = |function: extern "C" fn()| {
            let address = Address(function as *const () as u64);
            let mapping =
                mappings.iter().find(|mapping| mapping.span.contains(&address)).context("no mapping")?;
            let (at, signature) =
                (FileOffset(mapping.offset.0 + (address - mapping.span.start)), Signature::Free);
            anyhow::Ok(ProbePoint { signature, site: Site::new(signature, 0, false), at, rank: 0 })
        };
        let points = [point(arch::emulated_function)?, point(arch::stepped_function)?];
        let attachment = self.attach(process, 0, Path::new("/proc/self/exe"), &points)?;
        let time = |function: extern "C" fn()| nanoseconds(25, || black_box(function)());
        let (hit_ns, step_ns) = (time(arch::emulated_function), time(arch::stepped_function));
        self.prices.hit_ns = hit_ns * TARGET_FACTOR;
        self.prices.step_ns = self.prices.hit_ns + (step_ns - hit_ns).max(0.0);
        Ok(attachment)
    }
}
