//! The kernel side: loads the probes, attaches them, and carries records out and unwind rules in. Nothing else
//! imports aya.

mod drain;
mod keeper;
mod loaded;
mod offsets;
mod prices;
mod record;
mod sys;
mod trials;

use std::path::Path;

use anyhow::{Context, Result};
use tracer_ebpf::tables::{Gate, JobMeter, Meter, Quota, Runtimes};
use tracer_ebpf::unwind::Rule;

pub use drain::{Drain, monotonic_ns};
pub use keeper::{Attachment, Effort, NAME as KEEPER_NAME, serve as serve_keeper};
pub use loaded::Streams;
pub use record::Record;
pub use sys::check_rights;
pub use trials::{Trials, try_kernel_types, try_probes, try_ring};

use crate::allocator::ProbePoint;
use crate::host::Process;
use crate::ids::{JobId, Pid, ProcessId};
use crate::ledger::Losses;
use keeper::Keeper;
use loaded::{Loaded, OBJECT, refusal};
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
    pub fn follow(
        &mut self,
        pid: Pid,
        job: JobId,
        prepare: impl FnOnce(&mut Self, u32),
    ) -> Result<(ProcessId, u32)> {
        let image = crate::random::word() as u32;
        prepare(self, image);
        self.0.as_mut().map_or(Ok((ProcessId { pid, image }, image)), |loaded| loaded.follow(pid, image, job))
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

    pub fn set_quota(&mut self, job: JobId, quota: Quota) {
        self.0.iter_mut().for_each(|loaded| loaded.set_quota(job, quota));
    }

    pub fn remove_quota(&mut self, job: JobId) {
        self.0.iter_mut().for_each(|loaded| loaded.remove_quota(job));
    }

    pub fn job_meter(&self, job: JobId) -> Option<JobMeter> {
        self.0.as_ref()?.job_meter(job)
    }

    /// The descendants of followed processes that were born when their job could not afford to trace them.
    pub fn dormant(&self) -> impl Iterator<Item = (Pid, JobId)> {
        self.0.iter().flat_map(Loaded::dormant)
    }

    pub fn attach(
        &mut self,
        process: Process,
        window: u64,
        file: &Path,
        points: &[ProbePoint],
    ) -> Result<Attachment> {
        self.0.as_mut().context("heap probes are off")?.attach(process, window, file, points)
    }

    fn keeper(&mut self) -> Option<&mut Keeper> {
        self.0.as_mut()?.keeper.as_mut()
    }

    /// Waits until the heap probes that are coming off are gone.
    pub fn settle(&mut self) {
        self.keeper().into_iter().for_each(Keeper::settle);
    }

    /// Learns whether the heap probes came off while the tracer was stopped.
    pub fn check_keeper(&mut self) {
        self.keeper().into_iter().for_each(Keeper::read_notices);
    }

    /// When that was, if it was by `until_ns`. It tells once.
    pub fn take_interruption(&mut self, until_ns: u64) -> Option<u64> {
        self.keeper()?.take_interruption(until_ns)
    }

    pub fn losses(&self) -> Losses {
        self.0.as_ref().map(Loaded::losses).unwrap_or_default()
    }
}
