//! Probes on page faults: those of the target's own code, and those that the kernel takes on its behalf, as when
//! `read` fills a fresh buffer.

use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;
use tracer_ebpf::arch::syscall::{EXECVE, EXECVEAT};
use tracer_ebpf::arch::{Registers, USER_END, fault};
use tracer_ebpf::records::{Fault, NO_STACK, flag, kind};
use tracer_ebpf::tables::{Loss, Target};
use tracer_ebpf::unwind::Cursor;

use crate::kernel::{self, field};
use crate::ring::{self, Wake};
use crate::targets::{self, Traced};
use crate::{budget, stack};

#[raw_tracepoint(tracepoint = "page_fault_user")]
fn user_fault(context: RawTracePointContext) {
    let Some(target) = targets::current_target() else { return };
    let Some(weight) = budget::fault_weight(target) else { return };
    let registers: Registers = kernel::read(context.arg(1));
    report(&context, target, registers.interrupted(), weight);
}

#[raw_tracepoint(tracepoint = "page_fault_kernel")]
fn kernel_fault(context: RawTracePointContext) {
    let Some(target) = targets::current_target() else { return };
    // With faults disabled the access just fails. That covers the probes' own reads of a stack. The read of
    // this count raises it by one.
    let disabled: u32 = field!(kernel::current_task(), task_pagefault_disabled);
    if disabled > 1 {
        return;
    }
    let Some(weight) = budget::fault_weight(target) else { return };
    let registers = kernel::user_registers();
    // During exec the address is in the new image, but the registers and the target's entry are the old one's.
    if !matches!(registers.syscall_number(), EXECVE | EXECVEAT) {
        report(&context, target, registers.returning(), weight);
    }
}

#[inline(always)]
fn report(context: &RawTracePointContext, target: &'static mut Target, start: Cursor, weight: i64) {
    let address: u64 = context.arg(0);
    let error: u64 = context.arg(2);
    if address >= USER_END || error & fault::INSTRUCTION != 0 {
        return;
    }
    let Some(mut traced) = Traced::within(target) else { return };
    let mut record = Fault { header: traced.header(kind::FAULT), address, stack: NO_STACK };
    record.header.flags = (weight as u16 - 1) << flag::UNRECORDED_SHIFT;
    if error & fault::WRITE != 0 {
        record.header.flags |= flag::WRITE;
    }
    if error & fault::PRESENT != 0 {
        record.header.flags |= flag::PRESENT;
    }
    // Once the call's window has ended, its exit may have passed unseen.
    if traced.is_in_allocator(start.sp) && budget::is_open(traced.target, traced.thread.call.window) {
        record.header.flags |= flag::IN_ALLOCATOR;
    } else {
        record.stack = stack::capture(&record.header, &mut traced, start);
    }
    ring::send(&record, Wake::Later, Loss::Fault);
    budget::charge(traced.target, record.header.time_ns, |meter, ns| {
        kernel::atomic_add(&raw mut meter.fault_ns, ns);
        kernel::atomic_add(&raw mut meter.faults, weight);
        kernel::atomic_add(&raw mut meter.recorded_faults, 1);
    });
}
