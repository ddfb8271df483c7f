//! Puts together the stacks of one process from the records that come ahead of an event.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use tracer_ebpf::records::{Frames, Header, NO_STACK, STACK_SENT};

use super::code::{NamedFile, Route};
use crate::ids::{Address, StackId};
use crate::stacks::StackMemory;

/// Threads can still report under a layout for a moment after another has replaced it.
const LAYOUTS_KEPT: usize = 3;

#[derive(Clone, Copy)]
pub struct Resolved {
    /// For a stack through the allocator, that of the call to it.
    pub id: StackId,
    pub route: Route,
}

const UNKNOWN: Resolved = Resolved { id: StackId::UNKNOWN, route: Route::Program };

#[derive(Default)]
pub struct ThreadStacks {
    /// Stacks by hash for each layout, the newest first.
    layouts: VecDeque<(u64, FxHashMap<u64, Resolved>)>,
    /// By thread. All records of one event have the same time, which tells leftovers of a lost event apart.
    ahead: FxHashMap<u32, (u64, Ahead)>,
}

#[derive(Default)]
struct Ahead {
    memory: StackMemory,
    stack: Option<Resolved>,
    file: Option<NamedFile>,
}

impl ThreadStacks {
    fn ahead(&mut self, header: &Header) -> &mut Ahead {
        let entry = self.ahead.entry(header.tid).or_default();
        if entry.0 != header.time_ns {
            *entry = (header.time_ns, Ahead::default());
        }
        &mut entry.1
    }

    pub fn add_page(&mut self, header: &Header, start: Address, bytes: &[u8]) {
        self.ahead(header).memory.add_page(start, bytes);
    }

    pub fn take_memory(&mut self, header: &Header) -> StackMemory {
        std::mem::take(&mut self.ahead(header).memory)
    }

    pub fn add_file(&mut self, header: &Header, file: NamedFile) {
        self.ahead(header).file = Some(file);
    }

    pub fn add_stack(&mut self, frames: &Frames, stack: Resolved) {
        if frames.stack == STACK_SENT {
            self.ahead(&frames.header).stack = Some(stack);
            return;
        }
        let index =
            self.layouts.iter().position(|(layout, _)| *layout == frames.layout).unwrap_or_else(|| {
                self.layouts.truncate(LAYOUTS_KEPT - 1);
                self.layouts.push_front((frames.layout, FxHashMap::default()));
                0
            });
        self.layouts[index].1.insert(frames.stack, stack);
    }

    /// The stack that an event names, and the file that came ahead of it.
    pub fn finish(&mut self, header: &Header, stack: u64) -> (Resolved, Option<NamedFile>) {
        let ahead = if self.ahead.is_empty() { None } else { self.ahead.remove(&header.tid) };
        let (sent, file) = match ahead {
            Some((time_ns, ahead)) if time_ns == header.time_ns => (ahead.stack, ahead.file),
            _ => (None, None),
        };
        let resolved = match stack {
            NO_STACK => None,
            STACK_SENT => sent,
            hash => self.layouts.iter().find_map(|(_, stacks)| stacks.get(&hash).copied()),
        };
        (resolved.unwrap_or(UNKNOWN), file)
    }
}
