//! Turns each record into what it means for the ledger.

use tracer_ebpf::records::{Frames, Header, STACK_SENT, flag};

use super::code::{NamedFile, Route};
use super::lifecycle::process_id;
use super::thread_stacks::Resolved;
use super::{Collector, Tracked, syscalls};
use crate::ids::{Address, ProcessId, Tid};
use crate::ledger::{By, Change, Toucher};
use crate::probes::Record;
use crate::stacks;

impl Collector {
    pub(super) fn handle(&mut self, header: Header, record: Record) {
        self.records += 1;
        let (id, tid, time) =
            (process_id(header.pid, header.image), Tid(header.tid), self.time(header.time_ns));
        let has = |flag| header.flags & flag != 0;
        let Some(tracked) = self.processes.get_mut(&id) else {
            return self.handle_newcomer(id, header, record);
        };
        let mut resolve = |stack| tracked.stacks.finish(&header, stack).0;
        let mut by = |stack| By { tid, stack: resolve(stack).id };
        // glibc keeps flags in the low bits. Other allocators keep something else there.
        let is_glibc = tracked.code.glibc_inode().is_some();
        let chunk_size = |word: u64| if is_glibc && word >> 40 == 0 { word & !15 } else { 0 };

        let change = match record {
            Record::Alloc(block) => {
                *tracked.budget.callers.entry(header.tid).or_default() += 1;
                Change::Allocated { address: Address(block.address), size: block.size, by: by(block.stack) }
            }
            Record::Free(block) => {
                Change::Freed { address: Address(block.address), chunk_size: chunk_size(block.size_word) }
            }
            Record::ResizeBegin(block) => Change::ResizeBegan {
                address: Address(block.address),
                chunk_size: chunk_size(block.size_word),
                tid,
            },
            Record::ResizeEnd(block) => {
                Change::ResizeEnded { address: Address(block.address), size: block.size, by: by(block.stack) }
            }
            Record::Fault(fault) => {
                let Resolved { id: stack, route } = resolve(fault.stack);
                let toucher = match route {
                    _ if has(flag::IN_ALLOCATOR) => Toucher::TracedCall(tid),
                    Route::Allocator(_) => Toucher::Allocator(By { tid, stack }),
                    _ => Toucher::Program(By { tid, stack }),
                };
                Change::Faulted {
                    address: Address(fault.address),
                    is_write: has(flag::WRITE),
                    was_mapped: has(flag::PRESENT),
                    toucher,
                    weight: 1 + u64::from(header.flags >> flag::UNRECORDED_SHIFT),
                }
            }
            Record::WindowEnd { window } => return self.end_window(id, window, header.time_ns),
            Record::Thread { name } => Change::ThreadNamed { tid, name },
            Record::SyscallBegin(call) => Change::UnmapBegan { span: syscalls::released_span(&call), tid },
            Record::SyscallEnd(call) => {
                let allocators = tracked.code.allocators.len();
                let apply = |change| self.ledger.apply(id, time, change);
                syscalls::translate(&call, time, tracked, &mut self.modules, apply);
                if tracked.code.allocators.len() != allocators {
                    self.update_heap(id, Some(header.time_ns));
                }
                return self.start_languages(id);
            }
            Record::StackPage { start, bytes } => {
                return tracked.stacks.add_page(&header, Address(start), bytes);
            }
            Record::PythonCode { word, bytes } => return tracked.languages.learn(header.flags, word, bytes),
            Record::Frames(head, frames) => return self.handle_frames(id, &head, frames),
            Record::File { inode, path } => {
                return tracked
                    .stacks
                    .add_file(&header, NamedFile { path, inode, is_in_memory: has(flag::IN_MEMORY) });
            }
            Record::Exit(exit) => return self.handle_exit(id, &exit),
            // The process was attached to by its pid as well.
            Record::Fork(..) | Record::Exec(..) => return,
        };
        self.ledger.apply(id, time, change);
    }

    fn handle_frames(&mut self, id: ProcessId, head: &Frames, mut frames: Vec<u64>) {
        let Some(Tracked { code, stacks, languages, .. }) = self.processes.get_mut(&id) else { return };
        let mut is_rooted = head.header.flags & flag::ROOTED != 0;
        if head.stack == STACK_SENT {
            is_rooted = stacks::unwind(head.resume, &stacks.take_memory(&head.header), &mut frames, |pc| {
                self.lessons
                    .rule(&mut self.probes, head.layout, pc, || languages.rule(code, &mut self.modules, pc))
            });
        }
        let route = code.route(&frames);
        let outside = if let Route::Allocator(inside) = route { &frames[inside..] } else { &frames };
        let items = languages.name(code, outside, &mut is_rooted);
        stacks.add_stack(head, Resolved { id: self.stacks.intern(&code.map, items, !is_rooted), route });
    }
}
