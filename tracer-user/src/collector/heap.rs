//! Keeps the heap probes on whatever allocators a process has.

use std::sync::Arc;

use super::code::Code;
use super::governor::Governor;
use super::modules::Binary;

use crate::host::Process;
use crate::ids::Pid;
use crate::ledger::HeapProbes;
use crate::probes::{Attachment, Probes, monotonic_ns, return_probes};

#[derive(Default)]
pub struct Heap {
    probed: Vec<Probed>,
    /// How long the process ran without its probes. It is set when they are first needed.
    late_us: Option<u64>,
}

struct Probed {
    binary: Arc<Binary>,
    since_ns: u64,
    /// The thread through which they were attached.
    thread: Pid,
    _attachment: Attachment,
}

/// Why a process must not get heap probes.
fn danger(code: &Code, governor: &Governor) -> Option<String> {
    let has_filter = || code.process().is_some_and(|process| process.has_seccomp_filter());
    let go = code.has_go.then_some("it is a Go program, which return probes can crash");
    // Only a CPU that has the feature could show whether a kernel's probes keep that stack in step.
    let shadow = || code.uses_shadow_stack().then_some("it uses a shadow stack, which probes can crash");
    go.or_else(shadow).or_else(|| return_probes().danger(has_filter, !governor.has_budget())).map(Into::into)
}

fn is_known(binary: &Binary) -> bool {
    binary.allocator.as_ref().is_some_and(|found| found.is_known)
}

impl Heap {
    /// Uprobes go by file and task, so they outlast an exec and catch the new program's first call. Whether those on
    /// an unknown allocator are safe depends on the program.
    pub fn after_exec(mut self) -> Self {
        self.probed.retain(|probed| is_known(&probed.binary));
        Self { late_us: None, ..self }
    }

    /// Whether the thread that its probes are tied to has ended. Perf uprobes stop at once then, and multi links as
    /// soon as any tracer takes a probe off the same instruction.
    pub fn has_stopped(&self, process: Process) -> bool {
        self.probed.iter().any(|probed| probed.thread != process.live_thread)
    }

    pub fn detach(&mut self) {
        self.probed.clear();
    }

    /// Attaches to the allocators that a process is likely to map next, as far as those are known to be safe.
    pub fn anticipate(
        &mut self,
        probes: &mut Probes,
        code: &Code,
        binaries: &[Arc<Binary>],
        governor: &Governor,
    ) {
        if probes.probes_heaps() && danger(code, governor).is_none() {
            let _ = self.attach(probes, code, binaries.iter().filter(|binary| is_known(binary)));
        }
    }

    fn attach<'a>(
        &mut self,
        probes: &mut Probes,
        code: &Code,
        binaries: impl Iterator<Item = &'a Arc<Binary>>,
    ) -> Result<(), String> {
        for binary in binaries {
            if self.probed.iter().any(|probed| Arc::ptr_eq(&probed.binary, binary)) {
                continue;
            }
            let ended = || "it ended before probes could be attached".to_owned();
            let process = code.process().ok_or_else(ended)?;
            if !binary.module.is_unchanged() {
                return Err(format!("{} has been overwritten", binary.module.name()));
            }
            let attachment =
                probes.attach(process, &binary.module.handle(), binary.entry_points()).map_err(|error| {
                    let failure = || format!("cannot probe {}: {}", binary.module.name(), error.root_cause());
                    code.process().map_or_else(ended, |_| failure())
                })?;
            // The kernel takes only a pid, which may have gone to another process since it was checked.
            code.process().ok_or_else(ended)?;
            self.probed.push(Probed {
                binary: Arc::clone(binary),
                since_ns: monotonic_ns(),
                thread: process.live_thread,
                _attachment: attachment,
            });
        }
        Ok(())
    }

    pub fn update(
        &mut self,
        probes: &mut Probes,
        code: &Code,
        needed_ns: Option<u64>,
        governor: &Governor,
    ) -> HeapProbes {
        if !probes.probes_heaps() {
            return if probes.are_loaded() { HeapProbes::Off } else { HeapProbes::NoRights };
        }
        let danger = danger(code, governor);
        if code.allocators.is_empty() && danger.is_none() {
            return HeapProbes::Unavailable {
                reason: code.unsafe_allocator.clone().unwrap_or("no allocator was found in it".into()),
            };
        }
        let attached = match danger {
            Some(danger) => Err(danger),
            None if !governor.is_open => Ok(()),
            None => self.attach(probes, code, code.allocators.iter()),
        };
        if let Err(reason) = attached {
            // With one allocator probed and another not, a block could be seen coming and never going.
            self.probed.clear();
            return HeapProbes::Unavailable { reason };
        }
        let is_in_use =
            |probed: &&Probed| code.allocators.iter().any(|binary| Arc::ptr_eq(binary, &probed.binary));
        let since_ns = self.probed.iter().filter(is_in_use).map(|probed| probed.since_ns).max().unwrap_or(0);
        let late_us =
            *self.late_us.get_or_insert(needed_ns.map_or(0, |needed| since_ns.saturating_sub(needed) / 1000));
        let names: Vec<String> = code.allocators.iter().map(|binary| binary.module.name()).collect();
        HeapProbes::On { allocator: names.join(", "), late_us, left_out: code.unsafe_allocator.clone() }
    }
}
