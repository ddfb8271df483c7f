//! Probes on the allocator: one program for each shape of entry point, and one for every return.
//!
//! The stack is taken at the return. The caller's registers are back in place there, the return probe no longer
//! hides a return address, and calls that fail or are nested cost no walk.

use aya_ebpf::macros::{uprobe, uretprobe};
use aya_ebpf::programs::{ProbeContext, RetProbeContext};
use tracer_ebpf::arch::Registers;
use tracer_ebpf::records::{Block, Header, NO_STACK, Release, kind};
use tracer_ebpf::tables::Loss;

use crate::ring::{self, Wake};
use crate::targets::{self, Call, Traced};
use crate::{budget, kernel, stack};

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
    traced.thread.call = Call { sp, size, result_at, kind: kind.into() };
    if kind == kind::RESIZE_END {
        release(traced.header(kind::RESIZE_BEGIN), resized);
    }
}

#[uretprobe]
fn leave_allocator(context: RetProbeContext) {
    let registers = registers(context.regs);
    let Some(traced) = Traced::current() else { return };
    budget::heap_hit(traced.target);
    let call = &traced.thread.call;
    // A nested call returns deeper in the stack. A tail call returns with the outer one, and the same result.
    if registers.stack_pointer() != call.sp + 8 {
        return;
    }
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
        record.stack = stack::capture(&record.header, traced.target.layout, registers.returning());
    }
    ring::send(&record, Wake::Later, Loss::Allocation);
    budget::charge(traced.target, record.header.time_ns, |meter, ns| {
        kernel::atomic_add(&raw mut meter.heap_ns, ns)
    });
}
