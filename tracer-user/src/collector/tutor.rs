//! Teaches the probes unwind rules while the collector is held up by a census.
//!
//! A census waits for the target's lock on its address space, which many busy threads can keep from it for half a
//! second. A new stack is sent whole at every call until its rules arrive, and that would fill the ring.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use rustc_hash::FxHashMap;
use tracer_ebpf::records::{Header, STACK_SENT};

use super::code::Code;
use super::languages::Languages;
use super::lessons::Lessons;
use super::lifecycle::process_id;
use super::modules::Modules;
use super::syscalls;
use super::thread_stacks::ThreadStacks;
use crate::ids::{Address, ProcessId};
use crate::probes::{Drain, Probes, Record};
use crate::stacks;

/// Most censuses are over before this.
const PAUSE: Duration = Duration::from_millis(5);

pub struct Tutor<'a> {
    pub pupils: FxHashMap<ProcessId, Pupil<'a>>,
    pub probes: &'a mut Probes,
    pub lessons: &'a mut Lessons,
    pub modules: &'a mut Modules,
}

pub struct Pupil<'a> {
    code: &'a mut Code,
    languages: &'a mut Languages,
    stacks: ThreadStacks,
}

impl<'a> Pupil<'a> {
    pub fn new(code: &'a mut Code, languages: &'a mut Languages) -> Self {
        Self { code, languages, stacks: ThreadStacks::default() }
    }
}

impl Tutor<'_> {
    /// Runs `work`, and meanwhile reads ahead on another thread. The records stay in `drain`.
    pub fn during<T>(mut self, drain: &mut Drain, work: impl FnOnce() -> T) -> T {
        std::thread::scope(|scope| {
            let (_working, ended) = channel::<()>();
            let read_ahead = move || {
                let (mut pause, mut count) = (PAUSE, 0);
                while ended.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
                    let batch = drain.preview(count);
                    count += usize::from(batch.is_some());
                    pause = if batch.is_some() { Duration::ZERO } else { PAUSE };
                    for bytes in batch.into_iter().flatten() {
                        Record::decode(&bytes)
                            .into_iter()
                            .for_each(|(header, record)| self.read(header, record));
                    }
                }
            };
            // Without the thread, the lessons are only late.
            let _ = std::thread::Builder::new().name("tutor".into()).spawn_scoped(scope, read_ahead);
            work()
        })
    }

    fn read(&mut self, header: Header, record: Record) {
        let id = process_id(header.pid, header.image);
        let Some(Pupil { code, languages, stacks }) = self.pupils.get_mut(&id) else { return };
        match record {
            Record::StackPage { start, bytes } => stacks.add_page(&header, Address(start), bytes),
            Record::Frames(head, mut frames) if head.stack == STACK_SENT => {
                stacks::unwind(head.resume, &stacks.take_memory(&header), &mut frames, |pc| {
                    self.lessons.rule(self.probes, head.layout, pc, || languages.rule(code, self.modules, pc))
                });
            }
            // Rules for the stacks after this must wait until the collector knows the new code.
            Record::SyscallEnd(call) if syscalls::changes_code(&call, &code.map) => {
                _ = self.pupils.remove(&id)
            }
            _ => {}
        }
    }
}
