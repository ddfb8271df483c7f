//! Probes on the allocator's entry points, and on the instructions by which they return.
//!
//! There is no return probe. That replaces a return address, which crashes a thread that changes its stack or throws
//! before it returns. The stack is taken at the exit, so calls that fail or are nested cost no walk.

use aya_ebpf::helpers::generated::bpf_get_attach_cookie;
use aya_ebpf::macros::uprobe;
use aya_ebpf::programs::ProbeContext;
use tracer_ebpf::arch::Registers;
use tracer_ebpf::records::{Block, Header, NO_STACK, Release, kind};
use tracer_ebpf::site::Signature::*;
use tracer_ebpf::site::Site;
use tracer_ebpf::tables::Loss;

use crate::ring::{self, Wake};
use crate::targets::{self, Call, Traced};
use crate::{budget, kernel, scratch, stack};

/// The probes stay on for a moment after a window. A block that may get a mapping of its own is reported even
/// then, because its system call is not.
const LARGE_BLOCK: u64 = 64 << 10;

/// For a `uprobe_multi` link, which has all the probes of an allocator.
#[uprobe]
fn heap_probe(context: ProbeContext) {
    let (registers, site) = place(&context);
    if site.is_exit() { leave(registers, site) } else { enter(registers, site) }
}

/// For perf uprobes, where a program is loaded for each [`Site`]. An entry's is small, as it walks no stack.
#[uprobe]
fn heap_entry(context: ProbeContext) {
    let (registers, site) = place(&context);
    enter(registers, site);
}

#[uprobe]
fn heap_exit(context: ProbeContext) {
    let (registers, site) = place(&context);
    leave(registers, site);
}

#[inline(always)]
fn place<'a>(context: &ProbeContext) -> (&'a Registers, Site) {
    // SAFETY: a uprobe's context is the task's `pt_regs`, and the helper takes that.
    unsafe { (&*context.regs.cast(), Site(bpf_get_attach_cookie(context.regs.cast()) as u32)) }
}

/// The verifier allows only fixed offsets into a context.
#[inline(always)]
fn register(registers: &Registers, position: u8) -> u64 {
    kernel::read(core::ptr::from_ref(registers) as u64 + 8 * u64::from(position))
}

/// With the terminator. A string of more than 64 KiB counts as that long.
#[inline(always)]
fn string_size(text: u64) -> u64 {
    let size = scratch::with_slot(|slot| {
        let (buffer, mut length) = (&mut scratch::slot(slot)?.buffer.bytes, 0);
        for _ in 0..16 {
            let copied = kernel::read_user_string(text.wrapping_add(length), buffer);
            length += copied.saturating_sub(1);
            if copied < buffer.len() as u64 {
                break;
            }
        }
        Some(length + 1)
    });
    size.unwrap_or(1)
}

#[inline(always)]
fn release(header: Header, address: u64) {
    let record = Release { header, address, size_word: kernel::read_user_word(address.wrapping_sub(8)) };
    ring::send(&record, Wake::Later, Loss::Release);
}

/// A call whose product overflows fails, so all that matters then is that it isn't taken for a size of zero.
#[inline(always)]
fn product(count: u64, size: u64) -> u64 {
    if count == 0 || size == 0 { 0 } else { count.wrapping_mul(size).max(1) }
}

#[inline(always)]
fn enter(registers: &Registers, site: Site) {
    let Some(target) = targets::current_target() else { return };
    let window = budget::heap_hit(target, site) as u32;
    let [first, second, third] = registers.arguments();
    let argument =
        |index, unmoved| site.moved_argument(index).map_or(unmoved, |position| register(registers, position));
    let (first, second, third) = (argument(0, first), argument(1, second), argument(2, third));
    if site.is(Free) {
        // It is reported before it happens, as afterwards another thread may get the address.
        if first != 0 && window != 0 {
            release(targets::header(target, 0, kind::FREE), first);
        }
        return;
    }
    let Some(traced) = Traced::within(target) else { return };
    let sp = registers.stack_pointer() + site.frame_bytes();
    let earlier = &traced.thread.call;
    // A call from an earlier window has returned unseen.
    let is_current = window == 0 || window == earlier.window;
    // At the same depth, one entry point has jumped to another, unless this is the same one again.
    if is_current
        && traced.is_in_allocator(sp)
        && (sp, registers.instruction_pointer()) != (earlier.sp, earlier.entered_at)
    {
        return;
    }
    if earlier.sp != 0 && window != 0 && is_current && earlier.may_throw == 0 {
        ring::count(Loss::Allocation);
    }

    let size = match () {
        _ if site.is(Malloc) || site.is(New) => first,
        _ if site.is(Calloc) || site.is(NewArray) => product(first, second),
        _ if site.is(Realloc) || site.is(Memalign) => second,
        _ if site.is(ReallocArray) => product(second, third),
        _ if site.is(PosixMemalign) => third,
        _ => string_size(first).min(if site.is(Strndup) { second.saturating_add(1) } else { u64::MAX }),
    };
    let is_resize = (site.is(Realloc) || site.is(ReallocArray)) && first != 0 && window != 0;
    traced.thread.call = Call {
        sp: if window != 0 || size >= LARGE_BLOCK { sp } else { 0 },
        size,
        result_at: if site.is(PosixMemalign) { first } else { 0 },
        kind: if is_resize { kind::RESIZE_END } else { kind::ALLOC },
        return_address: kernel::read_user_word(sp),
        entered_at: registers.instruction_pointer(),
        window,
        may_throw: (site.is(New) || site.is(NewArray)).into(),
    };
    if is_resize {
        release(traced.header(kind::RESIZE_BEGIN), first);
    }
}

#[inline(always)]
fn leave(registers: &Registers, site: Site) {
    let Some(mut traced) = Traced::current() else { return };
    budget::heap_hit(traced.target, site);
    let Call { sp, size, result_at, kind, return_address, .. } = traced.thread.call;
    // A nested call returns deeper in the stack.
    if registers.stack_pointer() + site.frame_bytes() != sp
        || (site.is(LastBranch) && registers.meets(site.epilogue().condition))
        || kernel::read_user_word(sp) != return_address
    {
        return;
    }
    if site.is(Hook) {
        traced.thread.call.entered_at = 0;
        return;
    }
    traced.thread.call.sp = 0;
    let (returned, argument) = (registers.return_value(), registers.arguments()[0]);
    let result = match () {
        _ if site.is(LastBranch) => register(registers, site.epilogue().result),
        _ if site.is(Return) => returned,
        _ => argument,
    };
    let address = match result_at {
        0 => result,
        _ if result as u32 == 0 => kernel::read_user_word(result_at),
        _ => 0,
    };
    if address == 0 && kind == kind::ALLOC {
        return;
    }
    let mut record = Block { header: traced.header(kind), address, size, stack: NO_STACK };
    if address != 0 {
        let caller =
            registers.caller(sp, return_address, |position, value| match site.epilogue().saved[position] {
                0 => value,
                words => kernel::read_user_word(sp - 8 * u64::from(words)),
            });
        record.stack = stack::capture(&record.header, &mut traced, caller);
    }
    ring::send(&record, Wake::Later, Loss::Allocation);
    budget::charge(traced.target, record.header.time_ns, |meter, ns| {
        kernel::atomic_add(&raw mut meter.heap_ns, ns)
    });
}
