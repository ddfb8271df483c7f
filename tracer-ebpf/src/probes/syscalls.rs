//! Probes on the system calls that map, unmap and populate memory, or create files in it.

use aya_ebpf::macros::{btf_tracepoint, raw_tracepoint};
use aya_ebpf::programs::{BtfTracePointContext, RawTracePointContext};
use tracer_ebpf::arch::Registers;
use tracer_ebpf::arch::syscall::*;
use tracer_ebpf::records::{NO_STACK, Syscall, flag, kind};
use tracer_ebpf::tables::{Loss, Target};

use crate::kernel::{self, field};
use crate::ring::{self, Wake};
use crate::targets::{self, Traced};
use crate::{budget, death, files, stack};

const PROT_EXEC: u64 = 0x4;
const MAP_ANONYMOUS: u64 = 0x20;
const O_CREAT_OR_TMPFILE: u64 = 0o100 | 0o2000_0000;

/// A range is given up before the call returns, and another thread may map it and report that first. So calls
/// that unmap are announced when they take the lock on the address space, which spares all other calls a probe.
#[raw_tracepoint(tracepoint = "mmap_lock_start_locking")]
fn memory_lock(context: RawTracePointContext) {
    let Some(target) = targets::current_target() else { return };
    let registers = kernel::user_registers();
    let is_writing = context.arg::<u64>(1) as u8 != 0;
    // An exit takes the lock for reading. So does a call that goes on to fill a locked range.
    if is_writing || matches!(registers.syscall_number(), EXIT | EXIT_GROUP) {
        announce(target, &registers);
    }
}

/// In place of `memory_lock`, where the kernel lacks that tracepoint or makes it costly.
#[raw_tracepoint(tracepoint = "sys_enter")]
fn syscall_enter(context: RawTracePointContext) {
    if is_announced(context.arg(1))
        && let Some(target) = targets::current_target()
    {
        announce(target, &kernel::read(context.arg(0)));
    }
}

#[inline(always)]
fn is_announced(number: u64) -> bool {
    matches!(number, MUNMAP | MREMAP | BRK | EXIT | EXIT_GROUP)
}

#[inline(always)]
fn announce(target: &'static mut Target, registers: &Registers) {
    let number = registers.syscall_number();
    if !is_announced(number) {
        return;
    }
    if matches!(number, EXIT | EXIT_GROUP) {
        return death::count_memory(&mut target.last, kernel::current_task());
    }
    let Some(traced) = Traced::within(target) else { return };
    if number == BRK {
        traced.thread.previous_break = field!(kernel::current_task(), task_mm, mm_brk);
    } else if registers.is_64_bit() {
        ring::send(&record(&traced, kind::SYSCALL_BEGIN, registers, 0), Wake::Later, Loss::Release);
    }
}

/// This runs for every system call on the machine, and each helper call adds a good part to its cost. So it is a
/// BTF tracepoint, which can read the call's number directly, and most calls end at that number.
#[btf_tracepoint(function = "sys_exit")]
fn syscall_exit(context: BtfTracePointContext) {
    budget::count_syscall();
    // SAFETY: the verifier knows the argument's type, and checks the read against it.
    let number = unsafe { &*context.arg::<*const Registers>(0) }.syscall_number();
    let opens = matches!(number, OPEN | OPENAT | OPENAT2 | CREAT | MEMFD_CREATE);
    if !opens
        && !matches!(number, MMAP | MUNMAP | MREMAP | BRK | MADVISE | MLOCK | MLOCK2 | SHMGET | SHMAT | SHMDT)
    {
        return;
    }
    let Some(target) = targets::current_target() else { return };
    let registers: Registers = kernel::read(context.arg(0));
    let result: i64 = context.arg(1);
    let announced = matches!(number, MUNMAP | MREMAP);
    if !registers.is_64_bit() || (result < 0 && !announced) {
        return;
    }
    if opens && !(may_create(&registers) && files::is_in_memory(files::open_file(result as u64))) {
        return;
    }
    let Some(mut traced) = Traced::within(target) else { return };
    let mut record = record(&traced, kind::SYSCALL_END, &registers, result as u64);
    if number == BRK {
        record.extra = core::mem::take(&mut traced.thread.previous_break);
    }

    let [_, _, third, flags] = record.arguments;
    let takes_memory = match number {
        MUNMAP | SHMDT => false,
        MADVISE => matches!(third as u32, MADV_POPULATE_READ | MADV_POPULATE_WRITE | MADV_COLLAPSE),
        _ => result >= 0,
    };
    if takes_memory && traced.is_in_allocator(registers.stack_pointer()) {
        record.header.flags = flag::IN_ALLOCATOR;
    }
    // The mapping may be a block's, and the window may end before the call's exit can name it.
    if takes_memory && (record.header.flags == 0 || matches!(number, MMAP | MREMAP)) {
        record.stack = stack::capture(&record.header, &mut traced, registers.returning());
    }

    let mut wake = Wake::Later;
    if opens {
        files::send_path(&record.header, files::open_file(result as u64));
    } else if number == MMAP && flags & MAP_ANONYMOUS == 0 {
        let (descriptor, offset) = registers.mmap_file();
        record.extra = offset;
        files::send_path(&record.header, files::open_file(descriptor));
        if third & PROT_EXEC != 0 {
            // The code may lie where other code was. It may also be an allocator that needs probes soon.
            traced.target.layout = kernel::random();
            wake = Wake::Now;
        }
    }
    ring::send(&record, wake, if takes_memory { Loss::Allocation } else { Loss::Release });
    budget::charge(traced.target, record.header.time_ns, |meter, ns| {
        kernel::atomic_add(&raw mut meter.syscall_ns, ns)
    });
}

#[inline(always)]
fn may_create(registers: &Registers) -> bool {
    let [_, second, third, _] = registers.syscall_arguments();
    match registers.syscall_number() {
        OPEN => second & O_CREAT_OR_TMPFILE != 0,
        OPENAT => third & O_CREAT_OR_TMPFILE != 0,
        // Its `struct open_how` starts with the flags.
        OPENAT2 => kernel::read_user_word(third) & O_CREAT_OR_TMPFILE != 0,
        _ => true,
    }
}

#[inline(always)]
fn record(traced: &Traced, kind: u16, registers: &Registers, result: u64) -> Syscall {
    Syscall {
        header: traced.header(kind),
        number: registers.syscall_number(),
        arguments: registers.syscall_arguments(),
        extra: 0,
        result,
        stack: NO_STACK,
    }
}
