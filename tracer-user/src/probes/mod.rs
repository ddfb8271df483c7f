//! The kernel side: loads the probes, attaches them, and carries records out and unwind rules in. Nothing else
//! imports aya.

mod attachment;
mod closer;
mod drain;
mod loaded;
mod offsets;
mod prices;
mod record;
mod return_probe_safety;
mod sys;
mod trials;
mod uprobe_multi;
mod uprobes;

use std::path::Path;

use anyhow::{Context, Result};
use tracer_ebpf::tables::{Gate, Meter, Runtimes};
use tracer_ebpf::unwind::Rule;

pub use attachment::Attachment;
pub use drain::{Drain, monotonic_ns};
pub use loaded::Streams;
pub use record::Record;
pub use return_probe_safety::{ReturnProbes, return_probes};
pub use sys::check_rights;
pub use trials::{Trials, try_kernel_types, try_probes, try_ring};

use crate::allocator::EntryPoint;
use crate::host::Process;
use crate::ids::{Pid, ProcessId};
use crate::ledger::Losses;
use loaded::{Loaded, OBJECT, program, refusal};
use prices::Prices;

/// An audit without the rights for eBPF has none, and then every call does nothing.
pub struct Probes(Option<Loaded>);

impl Probes {
    pub fn load(with_heap_probes: bool) -> Result<(Self, Streams)> {
        Loaded::load(with_heap_probes).map(|(loaded, streams)| (Self(Some(loaded)), streams))
    }

    pub fn none() -> Result<(Self, Streams)> {
        Ok((Self(None), Streams { drain: Drain::idle()?, log: None }))
    }

    pub fn are_loaded(&self) -> bool {
        self.0.is_some()
    }

    pub fn probes_heaps(&self) -> bool {
        self.0.as_ref().is_some_and(Loaded::probes_heaps)
    }

    /// Starts the kernel probes for a process and all its future children, and also gives their lineage. `prepare`
    /// is told the one that they are about to get, before their first event.
    pub fn follow(&mut self, pid: Pid, prepare: impl FnOnce(&mut Self, u32)) -> Result<(ProcessId, u32)> {
        let image = crate::random::word() as u32;
        prepare(self, image);
        self.0.as_mut().map_or(Ok((ProcessId { pid, image }, image)), |loaded| loaded.follow(pid, image))
    }

    pub fn unfollow(&mut self, id: ProcessId) {
        self.0.iter_mut().for_each(|loaded| loaded.unfollow(id));
    }

    /// If no process is followed, spares the machine the toll until one is.
    pub fn rest(&mut self) {
        self.0.iter_mut().for_each(Loaded::rest);
    }

    pub fn teach(&mut self, layout: u64, pc: u64, rule: Rule) {
        self.0.iter_mut().for_each(|loaded| loaded.teach(layout, pc, rule));
    }

    pub fn set_runtimes(&mut self, lineage: u32, runtimes: Runtimes) {
        self.0.iter_mut().for_each(|loaded| loaded.set_runtimes(lineage, runtimes));
    }

    pub fn remove_runtimes(&mut self, lineage: u32) {
        self.0.iter_mut().for_each(|loaded| loaded.remove_runtimes(lineage));
    }

    pub fn prices(&self) -> Prices {
        self.0.as_ref().map(|loaded| loaded.prices).unwrap_or_default()
    }

    pub fn set_gate(&mut self, pid: Pid, gate: Gate) {
        self.0.iter_mut().for_each(|loaded| loaded.set_gate(pid, gate));
    }

    pub fn remove_gate(&mut self, pid: Pid) {
        self.0.iter_mut().for_each(|loaded| loaded.remove_gate(pid));
    }

    pub fn meter(&self, pid: Pid) -> Option<Meter> {
        self.0.as_ref()?.meter(pid)
    }

    pub fn attach(&mut self, process: Process, file: &Path, points: &[EntryPoint]) -> Result<Attachment> {
        self.0.as_mut().context("heap probes are off")?.attach(process, file, points)
    }

    /// Waits until the heap probes that are coming off are gone.
    pub fn settle(&self) {
        self.0.iter().flat_map(|loaded| &loaded.uprobes).for_each(|uprobes| uprobes.registry.settle());
    }

    pub fn losses(&self) -> Losses {
        self.0.as_ref().map(Loaded::losses).unwrap_or_default()
    }
}
