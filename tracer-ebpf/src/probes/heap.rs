//! Probes on the allocator: one program for each shape of entry point, and one for every return.
//!
//! The stack is taken at the return. The caller's registers are back in place there, the return probe no longer
//! hides a return address, and calls that fail or are nested cost no walk.

use aya_ebpf::macros::{uprobe, uretprobe};
use aya_ebpf::programs::{ProbeContext, RetProbeContext};
use tracer_ebpf::arch::Registers;
use tracer_ebpf::records::{Block, Header, NO_STACK, Release, kind};
use tracer_ebpf::tables::Loss;
use tracer_ebpf::unwind::Cursor;

use crate::ring::{self, Wake};
use crate::targets::{self, Call, Traced};
use crate::{budget, kernel, scratch, stack};

/// The probes stay on for a moment after a window. A block that may get a mapping of its own is reported even
/// then, because its system call is not.
const LARGE_BLOCK: u64 = 64 << 10;

#[inline(always)]
fn registers<'a, T>(context: *mut T) -> &'a Registers {
    // SAFETY: a uprobe's context is the task's `pt_regs`.
    unsafe { &*context.cast() }
}

/// `malloc(size)`
#[uprobe]
fn enter_malloc(context: ProbeContext) {
    let registers = registers(context.regs);
    let [size, ..] = registers.arguments();
    enter(registers, size, 0, 0);
}

/// `calloc(count, size)`
#[uprobe]
fn enter_calloc(context: ProbeContext) {
    let registers = registers(context.regs);
    let [count, size, _] = registers.arguments();
    enter(registers, product(count, size), 0, 0);
}

/// `realloc(block, size)`
#[uprobe]
fn enter_realloc(context: ProbeContext) {
    let registers = registers(context.regs);
    let [block, size, _] = registers.arguments();
    enter(registers, size, block, 0);
}

/// `reallocarray(block, count, size)`
#[uprobe]
fn enter_array(context: ProbeContext) {
    let registers = registers(context.regs);
    let [block, count, size] = registers.arguments();
    enter(registers, product(count, size), block, 0);
}

/// `memalign(alignment, size)`
#[uprobe]
fn enter_memalign(context: ProbeContext) {
    let registers = registers(context.regs);
    let [_, size, _] = registers.arguments();
    enter(registers, size, 0, 0);
}

/// `posix_memalign(&block, alignment, size)`
#[uprobe]
fn enter_posix(context: ProbeContext) {
    let registers = registers(context.regs);
    let [result_at, _, size] = registers.arguments();
    enter(registers, size, 0, result_at);
}

/// `strdup(text)`, where that does not call `malloc`.
#[uprobe]
fn enter_strdup(context: ProbeContext) {
    let registers = registers(context.regs);
    enter(registers, string_size(registers.arguments()[0]), 0, 0);
}

/// `strndup(text, most)`
#[uprobe]
fn enter_strndup(context: ProbeContext) {
    let registers = registers(context.regs);
    let [text, most, _] = registers.arguments();
    enter(registers, string_size(text).min(most.saturating_add(1)), 0, 0);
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

/// `operator new(size)`. A return probe would turn its exception into an abort, so its `ret` instructions are
/// probed.
#[uprobe]
fn enter_new(context: ProbeContext) {
    let registers = registers(context.regs);
    enter_throwing(registers, registers.arguments()[0]);
}

/// `mi_new_n(count, size)`
#[uprobe]
fn enter_new_array(context: ProbeContext) {
    let registers = registers(context.regs);
    let [count, size, _] = registers.arguments();
    enter_throwing(registers, product(count, size));
}

#[inline(always)]
fn enter_throwing(registers: &Registers, size: u64) {
    let Some(traced) = Traced::current() else { return };
    let sp = registers.stack_pointer();
    let (is_open, call) = (budget::heap_hit(traced.target), &traced.thread.call);
    // A call of this kind from the same depth has thrown, or has jumped here with the same size.
    let is_replaced = sp == call.sp && call.return_address != 0;
    if is_replaced || !traced.is_in_allocator(sp) {
        let return_address = kernel::read_user_word(sp);
        let sp = if is_open { sp } else { 0 };
        traced.thread.call = Call { sp, size, result_at: 0, kind: kind::ALLOC.into(), return_address };
    }
}

#[uprobe]
fn leave_new(context: ProbeContext) {
    /// The kernel single-steps a `ret`.
    const HITS: i64 = 3;
    let registers = registers(context.regs);
    let Some(traced) = Traced::current() else { return };
    budget::heap_hits(traced.target, HITS);
    let Call { sp, return_address, .. } = traced.thread.call;
    if registers.stack_pointer() == sp && return_address != 0 {
        leave(traced, registers, Cursor { pc: return_address - 1, sp: sp + 8, ..registers.returning() });
    }
}

/// `free(block)`. It is reported before it happens, as afterwards another thread may get the address.
#[uprobe]
fn enter_free(context: ProbeContext) {
    let [address, ..] = registers(context.regs).arguments();
    if address != 0
        && let Some(target) = targets::current_target()
        && budget::heap_hit(target)
    {
        release(targets::header(target, 0, kind::FREE), address);
    }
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
fn enter(registers: &Registers, size: u64, resized: u64, result_at: u64) {
    let Some(traced) = Traced::current() else { return };
    let is_open = budget::heap_hit(traced.target);
    let sp = registers.stack_pointer();
    if traced.is_in_allocator(sp) {
        return;
    }
    let kind = match (is_open, resized) {
        (true, 1..) => kind::RESIZE_END,
        _ if is_open || size >= LARGE_BLOCK => kind::ALLOC,
        _ => 0,
    };
    traced.thread.call = Call { sp, size, result_at, kind: kind.into(), return_address: 0 };
    if kind == kind::RESIZE_END {
        release(traced.header(kind::RESIZE_BEGIN), resized);
    }
}

#[uretprobe]
fn leave_allocator(context: RetProbeContext) {
    let registers = registers(context.regs);
    let Some(traced) = Traced::current() else { return };
    budget::heap_hit(traced.target);
    // A nested call returns deeper in the stack. A tail call returns with the outer one, and the same result.
    if registers.stack_pointer() == traced.thread.call.sp + 8 {
        leave(traced, registers, registers.returning());
    }
}

#[inline(always)]
fn leave(mut traced: Traced, registers: &Registers, caller: Cursor) {
    let call = &traced.thread.call;
    let address = match call.result_at {
        0 => registers.return_value(),
        result_at if registers.return_value() as u32 == 0 => kernel::read_user_word(result_at),
        _ => 0,
    };
    let (kind, size) = (call.kind as u16, call.size);
    traced.thread.call.sp = 0;
    if kind == 0 || (address == 0 && kind == kind::ALLOC) {
        return;
    }
    let mut record = Block { header: traced.header(kind), address, size, stack: NO_STACK };
    if address != 0 {
        record.stack = stack::capture(&record.header, &mut traced, caller);
    }
    ring::send(&record, Wake::Later, Loss::Allocation);
    budget::charge(traced.target, record.header.time_ns, |meter, ns| {
        kernel::atomic_add(&raw mut meter.heap_ns, ns)
    });
}
