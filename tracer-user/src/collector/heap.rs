//! Keeps the heap probes on whatever allocators a process has.

use std::sync::Arc;

use super::code::Code;
use super::modules::Binary;
use super::patches::is_patched;
use crate::host::Process;
use crate::ids::Pid;
use crate::ledger::HeapProbes;
use crate::probes::{Attachment, Effort, Probes, monotonic_ns};

#[derive(Default)]
pub struct Heap {
    probed: Vec<Probed>,
    /// How long the process ran without its probes. It is set when they are first needed.
    late_us: Option<u64>,
    /// Of the attaches that have not been paid for.
    pub effort: Effort,
}

struct Probed {
    binary: Arc<Binary>,
    since_ns: u64,
    /// The thread through which they were attached.
    thread: Pid,
    _attachment: Attachment,
}

impl Heap {
    /// Uprobes go by file and task, so they outlast an exec and catch the new program's first call.
    pub fn after_exec(self) -> Self {
        Self { late_us: None, ..self }
    }

    pub fn is_probed(&self) -> bool {
        !self.probed.is_empty()
    }

    /// Whether the thread that its probes are tied to has ended. Perf uprobes stop at once then, and multi links as
    /// soon as any tracer takes a probe off the same instruction.
    pub fn has_stopped(&self, process: Process) -> bool {
        self.probed.iter().any(|probed| probed.thread != process.live_thread)
    }

    pub fn has_been_patched(&self, process: Process, code: &Code) -> bool {
        self.probed.iter().any(|probed| is_patched(process, code, &probed.binary))
    }

    pub fn detach(&mut self) {
        self.probed.clear();
    }

    /// Attaches to the allocators that a process is likely to map next.
    pub fn anticipate(&mut self, probes: &mut Probes, code: &Code, binaries: &[Arc<Binary>], window: u64) {
        if probes.probes_heaps() && !code.uses_shadow_stack() {
            let _ = self.attach(probes, code, binaries, window);
        }
    }

    fn attach(
        &mut self,
        probes: &mut Probes,
        code: &Code,
        binaries: &[Arc<Binary>],
        window: u64,
    ) -> Result<(), String> {
        for binary in binaries {
            if self.probed.iter().any(|probed| Arc::ptr_eq(&probed.binary, binary)) {
                continue;
            }
            let ended = || "it ended before probes could be attached".to_owned();
            let (process, name) = (code.process().ok_or_else(ended)?, binary.module.name());
            if !binary.module.is_unchanged() {
                return Err(format!("{name} has been overwritten"));
            }
            if is_patched(process, code, binary) {
                return Err(format!(
                    "it has patched the allocator of {name} in memory, where a probe could crash it"
                ));
            }
            let attachment = probes
                .attach(process, window, &binary.module.handle(), binary.probe_points())
                .map_err(|error| {
                code.process().map_or_else(ended, |_| format!("cannot probe {name}: {}", error.root_cause()))
            })?;
            self.effort.cpu_ns += attachment.effort.cpu_ns;
            self.effort.wall_ns += attachment.effort.wall_ns;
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

    /// `window` is missing between windows.
    pub fn update(
        &mut self,
        probes: &mut Probes,
        code: &Code,
        needed_ns: Option<u64>,
        window: Option<u64>,
    ) -> HeapProbes {
        if !probes.probes_heaps() {
            return if probes.are_loaded() { HeapProbes::Off } else { HeapProbes::NoRights };
        }
        let attached = match window {
            // Only a CPU that has the feature could show whether a kernel's probes keep that stack in step.
            _ if code.uses_shadow_stack() => {
                Err("it uses a shadow stack, on which probes are untested".into())
            }
            _ if code.allocators.is_empty() => {
                return HeapProbes::Unavailable { reason: "no allocator was found in it".into() };
            }
            Some(window) => self.attach(probes, code, &code.allocators, window),
            None => Ok(()),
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
        HeapProbes::On { allocator: names.join(", "), late_us, left_out: None }
    }
}
