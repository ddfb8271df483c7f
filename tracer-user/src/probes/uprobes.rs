//! Attaches the heap probes, always to one process, and takes them off again.

use std::num::NonZeroU32;
use std::path::Path;
use std::sync::{Arc, Mutex, mpsc};
use std::thread::JoinHandle;

use anyhow::{Context, Result};
use aya::Ebpf;
use aya::programs::UProbe;
use aya::programs::uprobe::UProbeScope;

use super::refusal;
use super::uprobe_multi::MultiPrograms;
use crate::host::Process;
use crate::host::allocator::{EntryPoint, Signature};

const RETURN_PROGRAM: &str = "leave_allocator";
const ENTRY_PROGRAMS: [(Signature, &str); 7] = [
    (Signature::Free, "enter_free"),
    (Signature::Realloc, "enter_realloc"),
    (Signature::ReallocArray, "enter_array"),
    (Signature::Malloc, "enter_malloc"),
    (Signature::Calloc, "enter_calloc"),
    (Signature::Memalign, "enter_memalign"),
    (Signature::PosixMemalign, "enter_posix"),
];

/// Dropping it detaches.
type Link = Box<dyn Send>;

pub struct Uprobes {
    multi: Option<MultiPrograms>,
    closers: Closers,
}

/// The probes on one allocator in one process.
pub struct Attachment {
    links: Vec<Link>,
    closers: mpsc::Sender<Link>,
}

impl Drop for Attachment {
    fn drop(&mut self) {
        for link in self.links.drain(..) {
            let _ = self.closers.send(link);
        }
    }
}

fn program_names() -> impl Iterator<Item = &'static str> {
    ENTRY_PROGRAMS.iter().map(|(_, name)| *name).chain([RETURN_PROGRAM])
}

fn perf_program<'a>(ebpf: &'a mut Ebpf, name: &str) -> Result<&'a mut UProbe> {
    Ok(ebpf.program_mut(name).with_context(|| format!("the probes have no program {name}"))?.try_into()?)
}

impl Uprobes {
    pub fn load(ebpf: &mut Ebpf) -> Result<Self> {
        let multi = MultiPrograms::load(ebpf, program_names());
        let multi = multi.inspect_err(|error| log::debug!("using perf uprobes: {error:#}")).ok();
        for name in program_names() {
            perf_program(ebpf, name)?
                .load()
                .map_err(|error| refusal(&format!("the probe {name}"), &error))?;
        }
        Ok(Self { multi, closers: Closers::start()? })
    }

    pub fn attach(
        &self,
        ebpf: &mut Ebpf,
        process: Process,
        file: &Path,
        points: &[EntryPoint],
    ) -> Result<Attachment> {
        let offsets = |wanted: &dyn Fn(Signature) -> bool| -> Vec<u64> {
            points.iter().filter(|point| wanted(point.signature)).map(|point| point.probe_at.0).collect()
        };
        // A return probe does nothing without its entry probe, so these can come before all others.
        let returns = (RETURN_PROGRAM, offsets(&|signature| signature != Signature::Free));
        let entries = ENTRY_PROGRAMS.map(|(signature, name)| (name, offsets(&|found| found == signature)));
        // A multi link goes by the main thread's memory, which is gone if that thread has ended.
        let multi = self.multi.as_ref().filter(|_| process.live_thread == process.pid);
        let scope = UProbeScope::OneProcess(NonZeroU32::new(process.live_thread.0).context("pid 0")?);

        let mut attachment = Attachment { links: Vec::new(), closers: self.closers.queue() };
        for (name, offsets) in [returns].into_iter().chain(entries).filter(|(_, offsets)| !offsets.is_empty())
        {
            if let Some(multi) = multi {
                attachment.links.push(Box::new(multi.link(
                    name,
                    file,
                    &offsets,
                    process.pid,
                    name == RETURN_PROGRAM,
                )?));
                continue;
            }
            let program = perf_program(ebpf, name)?;
            for offset in offsets {
                let link = program.attach(offset, file, scope)?;
                attachment.links.push(Box::new(program.take_link(link)?));
            }
        }
        Ok(attachment)
    }
}

/// Closing a link blocks for about a tenth of a second, so threads of their own do it, side by side.
struct Closers {
    queue: Option<mpsc::Sender<Link>>,
    threads: Vec<JoinHandle<()>>,
}

impl Closers {
    fn start() -> Result<Self> {
        let (queue, links) = mpsc::channel::<Link>();
        let links = Arc::new(Mutex::new(links));
        let spawn = |_| {
            let links = Arc::clone(&links);
            let next = move || links.lock().ok()?.recv().ok();
            std::thread::Builder::new()
                .name("detach".into())
                .spawn(move || std::iter::from_fn(next).for_each(drop))
        };
        Ok(Self { queue: Some(queue), threads: program_names().map(spawn).collect::<Result<_, _>>()? })
    }

    fn queue(&self) -> mpsc::Sender<Link> {
        self.queue.clone().expect("the queue is there until the drop")
    }
}

impl Drop for Closers {
    /// Waits until every attachment has been dropped and its probes are gone.
    fn drop(&mut self) {
        self.queue = None;
        self.threads.drain(..).for_each(|thread| _ = thread.join());
    }
}
