//! Attaches the heap probes, always to one process, and takes them off again.

use std::num::NonZeroU32;
use std::path::Path;

use anyhow::{Context, Result};
use aya::Ebpf;
use aya::programs::UProbe;
use aya::programs::uprobe::UProbeScope;

use super::attachment::{Attachment, Link, Registry};
use super::closer::ClosedApart;
use super::refusal;
use super::uprobe_multi::MultiPrograms;
use crate::allocator::{EntryPoint, Signature};
use crate::host::Process;

const RETURN_PROGRAM: &str = "leave_allocator";
const ENTRY_PROGRAMS: [(Signature, &str); 12] = [
    (Signature::NewReturn, "leave_new"),
    (Signature::Free, "enter_free"),
    (Signature::Realloc, "enter_realloc"),
    (Signature::ReallocArray, "enter_array"),
    (Signature::Malloc, "enter_malloc"),
    (Signature::Calloc, "enter_calloc"),
    (Signature::Memalign, "enter_memalign"),
    (Signature::PosixMemalign, "enter_posix"),
    (Signature::Strdup, "enter_strdup"),
    (Signature::Strndup, "enter_strndup"),
    (Signature::New, "enter_new"),
    (Signature::NewArray, "enter_new_array"),
];

pub struct Uprobes {
    multi: Option<MultiPrograms>,
    pub registry: Registry,
}

fn program_names() -> impl Iterator<Item = &'static str> {
    ENTRY_PROGRAMS.iter().map(|(_, name)| *name).chain([RETURN_PROGRAM])
}

fn perf_program<'a>(ebpf: &'a mut Ebpf, name: &str) -> Result<&'a mut UProbe> {
    Ok(super::program(ebpf, name)?.try_into()?)
}

/// Those that are not loaded yet. Where there are multi links, they are seldom needed.
fn load_perf_programs(ebpf: &mut Ebpf) -> Result<()> {
    for name in program_names() {
        let program = perf_program(ebpf, name)?;
        if program.fd().is_err() {
            program.load().map_err(|error| refusal(&format!("the probe {name}"), &error))?;
        }
    }
    Ok(())
}

impl Uprobes {
    pub fn load(ebpf: &mut Ebpf) -> Result<Self> {
        let multi = MultiPrograms::load(ebpf, program_names());
        let multi = multi.inspect_err(|error| log::debug!("using perf uprobes: {error:#}")).ok();
        if multi.is_none() {
            load_perf_programs(ebpf)?;
        }
        Ok(Self { multi, registry: Registry::new() })
    }

    pub fn has_multi(&self) -> bool {
        self.multi.is_some()
    }

    pub fn attach(
        &self,
        ebpf: &mut Ebpf,
        process: Process,
        file: &Path,
        points: &[EntryPoint],
    ) -> Result<Attachment> {
        let with = |wanted: &dyn Fn(Signature) -> bool| -> Vec<&EntryPoint> {
            points.iter().filter(|point| wanted(point.signature)).collect()
        };
        // A return probe does nothing without its entry probe, so these can come before all others.
        let returns = (RETURN_PROGRAM, with(&Signature::has_return_probe));
        let entries = ENTRY_PROGRAMS.map(|(signature, name)| (name, with(&|found| found == signature)));
        let programs = [returns].into_iter().chain(entries).filter(|(_, points)| !points.is_empty());

        // A multi link goes by the main thread's memory, which is gone if that thread has ended.
        if let Some(multi) = self.multi.as_ref().filter(|_| process.live_thread == process.pid) {
            let link = |(name, points): (&str, Vec<&EntryPoint>)| {
                let offsets: Vec<u64> = points.iter().map(|point| point.probe_at.0).collect();
                Ok(vec![
                    Box::new(multi.link(name, file, &offsets, process.pid, name == RETURN_PROGRAM)?) as Link
                ])
            };
            return Ok(self.registry.adopt(process.pid, programs.map(link).collect::<Result<_>>()?));
        }

        load_perf_programs(ebpf)?;
        let scope = UProbeScope::OneProcess(NonZeroU32::new(process.live_thread.0).context("pid 0")?);
        let mut links = Vec::new();
        for (name, points) in programs {
            let program = perf_program(ebpf, name)?;
            for point in points {
                let link = program.attach(point.probe_at.0, file, scope)?;
                links.push((point.rank, Box::new(ClosedApart::new(program.take_link(link)?)) as Link));
            }
        }
        // Perf uprobes come off one at a time whoever asks, so the costliest go first.
        links.sort_by_key(|(rank, _)| *rank);
        Ok(self.registry.adopt(process.pid, vec![links.into_iter().map(|(_, link)| link).collect()]))
    }
}
