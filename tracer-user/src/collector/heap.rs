//! Keeps the heap probes on whatever allocators a process has.

use std::sync::Arc;

use super::code::Code;
use super::modules::Binary;
use crate::host::Process;
use crate::ids::Pid;
use crate::ledger::HeapProbes;
use crate::probes::{Attachment, Probes, monotonic_ns};

#[derive(Default)]
pub struct Heap {
    probed: Vec<Probed>,
    /// How long the process ran without its probes. It is set when they are first needed.
    late_us: Option<u64>,
}

struct Probed {
    binary: Arc<Binary>,
    since_ns: u64,
    _attachment: Attachment,
}

impl Heap {
    /// Uprobes go by file and task, so they outlast an exec and catch the new program's first call.
    pub fn after_exec(self) -> Self {
        Self { late_us: None, ..self }
    }

    pub fn detach(&mut self) {
        self.probed.clear();
    }

    /// Attaches to the allocators that a process is likely to map next.
    pub fn anticipate(&mut self, probes: &mut Probes, pid: Pid, binaries: &[Arc<Binary>]) {
        if probes.probes_heaps() {
            let _ = self.attach(probes, pid, binaries);
        }
    }

    fn attach(&mut self, probes: &mut Probes, pid: Pid, binaries: &[Arc<Binary>]) -> Result<(), String> {
        for binary in binaries {
            if self.probed.iter().any(|probed| Arc::ptr_eq(&probed.binary, binary)) {
                continue;
            }
            let ended = || "it ended before probes could be attached".to_owned();
            let process = Process::find(pid).ok_or_else(ended)?;
            let attachment =
                probes.attach(process, &binary.module.handle(), binary.entry_points()).map_err(|error| {
                    let failure = || format!("cannot probe {}: {}", binary.module.name(), error.root_cause());
                    Process::find(pid).map_or_else(ended, |_| failure())
                })?;
            self.probed.push(Probed {
                binary: Arc::clone(binary),
                since_ns: monotonic_ns(),
                _attachment: attachment,
            });
        }
        Ok(())
    }

    pub fn update(
        &mut self,
        probes: &mut Probes,
        pid: Pid,
        code: &Code,
        needed_ns: Option<u64>,
        is_open: bool,
    ) -> HeapProbes {
        if !probes.probes_heaps() {
            return if probes.are_loaded() { HeapProbes::Off } else { HeapProbes::NoRights };
        }
        if code.allocators.is_empty() && !code.has_go {
            return HeapProbes::Unavailable { reason: "no allocator was found in it".into() };
        }
        let attached = match code.has_go {
            true => Err("it is a Go program, which return probes can crash".into()),
            false if !is_open => Ok(()),
            false => self.attach(probes, pid, &code.allocators),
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
        HeapProbes::On { allocator: names.join(", "), late_us }
    }
}
