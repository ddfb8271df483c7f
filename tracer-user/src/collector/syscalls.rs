//! What each memory system call does to an address space.

use tracer_ebpf::arch::syscall::*;
use tracer_ebpf::records::{Syscall, flag};

use super::Tracked;
use super::code::{NamedFile, Route};
use super::modules::Modules;
use crate::host::{Process, Whereabouts};
use crate::ids::{Address, FileOffset, PAGE_SIZE, Pid, Span, Tid};
use crate::ledger::{Backing, By, Change, Mapper, Time};
use crate::stacks::CodeMap;

const MADV_DONTNEED_LOCKED: u32 = 24;

/// What an `munmap` or `mremap` is about to give up. A call with a misaligned address fails.
pub fn released_span(call: &Syscall) -> Span {
    let [start, length, ..] = call.arguments;
    if start.is_multiple_of(PAGE_SIZE) { Address(start).pages(length) } else { Span::default() }
}

/// Whether `translate` would add code to the map, or take some out.
pub fn changes_code(call: &Syscall, map: &CodeMap) -> bool {
    let [start, length, protection, _] = call.arguments;
    match call.number {
        MMAP => protection as i32 & libc::PROT_EXEC != 0 || map.overlaps(&Address(call.result).pages(length)),
        MUNMAP => map.overlaps(&Address(start).pages(length)),
        _ => false,
    }
}

pub fn translate(
    call: &Syscall,
    time: Time,
    tracked: &mut Tracked,
    modules: &mut Modules,
    mut apply: impl FnMut(Change),
) {
    let (stack, file) = tracked.stacks.finish(&call.header, call.stack);
    let by = By { tid: Tid(call.header.tid), stack: stack.id };
    let [first, second, third, fourth] = call.arguments;
    let is_anonymous = call.number == MMAP && backing(fourth as i32, None) == Backing::Anonymous;
    let mapper = match stack.route {
        _ if call.header.flags & flag::IN_ALLOCATOR != 0 => Mapper::Allocator,
        Route::Allocator(_) => Mapper::Allocator,
        // An entry point that ends in a jump leaves no frame. But nothing else in a C library moves the break.
        Route::AllocatorLibrary if call.number == BRK => Mapper::Allocator,
        Route::Loader => Mapper::Image,
        Route::Runtime(index) if is_anonymous && tracked.languages.is_pool(index, second, fourth as i32) => {
            Mapper::Pool
        }
        Route::Program if is_anonymous && tracked.code.has_go => Mapper::Pool,
        Route::Program | Route::AllocatorLibrary | Route::Runtime(_) => Mapper::Caller(by),
    };

    let (result, succeeded, tid) = (Address(call.result), call.result as i64 >= 0, by.tid);
    let argument_span = Address(first).pages(second);

    // glibc reserves a thread's heap without access. Its other mappings are for single blocks, or for the main arena.
    let is_for_block = mapper == Mapper::Allocator && tracked.code.glibc_inode().is_some();

    match call.number {
        MMAP => {
            let (span, protection, flags) = (result.pages(second), third as i32, fourth as i32);
            tracked.code.map.remove(span.clone());
            if let Some(file) = file.as_ref().filter(|_| protection & libc::PROT_EXEC != 0) {
                tracked.code.add(modules, span.clone(), FileOffset(call.extra), file);
            }
            apply(Change::Mapped { span: span.clone(), backing: backing(flags, file.as_ref()), mapper });
            if is_for_block
                && protection != libc::PROT_NONE
                && flags & libc::MAP_FIXED == 0
                && !tracked.census.claim_for_arena(|| tracked.code.process(), result)
            {
                apply(Change::BlockMapped { span: span.clone(), by });
            }
            if flags & (libc::MAP_POPULATE | libc::MAP_LOCKED) != 0 && protection != libc::PROT_NONE {
                apply(Change::Requested { span, by });
            }
        }
        MUNMAP | MREMAP if !succeeded => apply(Change::UnmapEnded { succeeded, tid }),
        MUNMAP => {
            tracked.code.map.remove(argument_span);
            apply(Change::UnmapEnded { succeeded, tid });
        }
        MREMAP => {
            let keeps_source = fourth as i32 & libc::MREMAP_DONTUNMAP != 0;
            apply(Change::Remapped { to: result.pages(third), mapper, keeps_source, tid });
            if is_for_block {
                apply(Change::BlockMapped { span: result.pages(third), by });
            }
        }
        // The call was under way when the trace began. The next census finds what it did.
        BRK if call.extra == 0 => {}
        // The kernel maps whole pages, and a call that fails returns the old break.
        BRK => match (Address(call.extra).page_end(), result.page_end()) {
            (old, new) if new > old => {
                apply(Change::Mapped { span: old..new, backing: Backing::Anonymous, mapper })
            }
            (old, new) => apply(Change::Unmapped { span: new..old }),
        },
        MADVISE => match third as u32 {
            MADV_POPULATE_READ | MADV_POPULATE_WRITE | MADV_COLLAPSE => {
                apply(Change::Requested { span: argument_span, by })
            }
            MADV_DONTNEED_LOCKED => apply(Change::Discarded { span: argument_span }),
            advice => match advice as i32 {
                libc::MADV_DONTNEED | libc::MADV_REMOVE => apply(Change::Discarded { span: argument_span }),
                libc::MADV_FREE => {
                    tracked.census.frees_lazily = true;
                    apply(Change::LazilyFreed { span: argument_span });
                }
                _ => {}
            },
        },
        MLOCK2 if third as u32 & libc::MLOCK_ONFAULT != 0 => {}
        MLOCK | MLOCK2 => apply(Change::Requested { span: argument_span, by }),
        SHMGET => tracked.census.files.add(call.result, Whereabouts::Segment, Some((time, by))),
        SHMAT => {
            // The call does not tell the size. If the mapping is gone already, so is the need for it.
            let mappings = Process::find(Pid(call.header.pid)).and_then(|process| process.mappings().ok());
            if let Some(found) =
                mappings.into_iter().flatten().find(|found| found.span.start == result && found.is_shared)
            {
                apply(Change::Mapped {
                    span: found.span,
                    backing: Backing::Shared { inode: found.inode },
                    mapper,
                });
            }
        }
        SHMDT => apply(Change::Detached { address: Address(first) }),
        OPEN | OPENAT | OPENAT2 | CREAT | MEMFD_CREATE => {
            if let Some(NamedFile { path, inode, .. }) = file {
                tracked.census.files.add(
                    inode,
                    Whereabouts::File { path, descriptor: call.result },
                    Some((time, by)),
                );
            }
        }
        _ => {}
    }
}

fn backing(flags: i32, file: Option<&NamedFile>) -> Backing {
    let is_anonymous =
        flags & libc::MAP_ANONYMOUS != 0 || file.is_some_and(|file| file.path.as_os_str() == "/dev/zero");
    match (is_anonymous, flags & libc::MAP_SHARED != 0, file) {
        (true, false, _) => Backing::Anonymous,
        (true, true, _) => Backing::Shared { inode: 0 },
        (false, true, Some(file)) if file.is_in_memory => Backing::Shared { inode: file.inode },
        (false, true, _) => Backing::SharedFile,
        (false, false, _) => Backing::File,
    }
}
