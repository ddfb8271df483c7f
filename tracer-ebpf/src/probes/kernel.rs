//! Safe wrappers for the kernel's helpers, and reads of its structures. A read that fails gives zero.

use core::mem::MaybeUninit;

use aya_ebpf::helpers::generated as helpers;
use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use tracer_ebpf::arch::Registers;
use tracer_ebpf::tables::{KernelOffsets, OptionalOffsets, Session};

#[unsafe(no_mangle)]
pub static OFFSETS: KernelOffsets = KernelOffsets::UNSET;

#[unsafe(no_mangle)]
pub static OPTIONAL: OptionalOffsets = OptionalOffsets { mm_counters: [0; 4], mm_peak: 0, victim_is_task: 0 };

#[map]
static SESSION: Array<Session> = Array::with_max_entries(1, 0);

/// One field of `OFFSETS`, as the collector set it.
macro_rules! offset {
    ($field:ident) => {
        u64::from($crate::kernel::load(&$crate::kernel::OFFSETS.$field))
    };
}

/// Follows a chain of members: `field!(task, task_mm, mm_brk)` is `task->mm->brk`.
macro_rules! field {
    ($base:expr, $field:ident) => {
        $crate::kernel::read($base + $crate::kernel::offset!($field))
    };
    ($base:expr, $field:ident, $($rest:ident),+) => {
        field!($crate::kernel::read::<u64>($base + $crate::kernel::offset!($field)), $($rest),+)
    };
}

pub(crate) use {field, offset};

/// Reads memory anew, so that the compiler assumes nothing about the value.
#[inline(always)]
pub fn load<T: Copy>(place: &T) -> T {
    // SAFETY: a reference is valid for reading.
    unsafe { core::ptr::read_volatile(place) }
}

#[inline(always)]
pub fn atomic_add(counter: *mut u64, amount: i64) {
    // SAFETY: the verifier proves that the pointer is inside a map value. This is the one atomic
    // operation that 5.10 has; `core` offers none for this target.
    unsafe { core::arch::asm!("lock *(u64 *)({0} + 0) += {1}", in(reg) counter, in(reg) amount) }
}

/// Types for which any bytes are a value.
pub trait Plain: Copy {}
impl Plain for u32 {}
impl Plain for u64 {}
impl Plain for i64 {}
impl Plain for Registers {}

#[inline(always)]
pub fn read<T: Plain>(address: u64) -> T {
    let mut value = MaybeUninit::<T>::uninit();
    // SAFETY: the helper checks the address and fills the whole buffer, with zeros on failure.
    unsafe {
        helpers::bpf_probe_read_kernel(value.as_mut_ptr().cast(), size_of::<T>() as u32, address as _);
        value.assume_init()
    }
}

/// Copies a string with its terminator, and gives the number of bytes copied, or zero.
#[inline(always)]
pub fn read_string(address: u64, into: &mut [u8]) -> u64 {
    // SAFETY: the helper checks the address and writes within the buffer.
    let copied = unsafe {
        helpers::bpf_probe_read_kernel_str(into.as_mut_ptr().cast(), into.len() as u32, address as _)
    };
    copied.max(0) as u64
}

/// Copies the current task's memory. It fails, leaving zeros, on a page that is not resident.
#[inline(always)]
pub fn read_user(address: u64, into: &mut [u8]) -> bool {
    // SAFETY: the helper checks the address and writes within the buffer.
    unsafe { helpers::bpf_probe_read_user(into.as_mut_ptr().cast(), into.len() as u32, address as _) == 0 }
}

/// Like `read_string`, in the current task's memory.
#[inline(always)]
pub fn read_user_string(address: u64, into: &mut [u8]) -> u64 {
    // SAFETY: the helper checks the address and writes within the buffer.
    let copied = unsafe {
        helpers::bpf_probe_read_user_str(into.as_mut_ptr().cast(), into.len() as u32, address as _)
    };
    copied.max(0) as u64
}

#[inline(always)]
pub fn read_user_word(address: u64) -> u64 {
    let mut word = [0; 8];
    read_user(address, &mut word);
    u64::from_ne_bytes(word)
}

#[inline(always)]
pub fn now_ns() -> u64 {
    // SAFETY: the helper has no preconditions.
    unsafe { helpers::bpf_ktime_get_ns() }
}

#[inline(always)]
pub fn random_32() -> u32 {
    // SAFETY: the helper has no preconditions.
    unsafe { helpers::bpf_get_prandom_u32() }
}

#[inline(always)]
pub fn random() -> u64 {
    u64::from(random_32()) << 32 | u64::from(random_32())
}

#[inline(always)]
pub fn current_task() -> u64 {
    // SAFETY: the helper has no preconditions.
    unsafe { helpers::bpf_get_current_task() }
}

#[inline(always)]
pub fn current_name() -> [u8; 16] {
    aya_ebpf::helpers::bpf_get_current_comm().unwrap_or([0; 16])
}

/// The current process and thread, as the initial PID namespace numbers them.
#[inline(always)]
pub fn current_ids() -> (u32, u32) {
    let ids = aya_ebpf::helpers::bpf_get_current_pid_tgid();
    ((ids >> 32) as u32, ids as u32)
}

#[inline(always)]
pub fn session() -> Option<&'static mut Session> {
    // SAFETY: the map outlives the program, and each field is an aligned word that is written whole. Only
    // `victim_thread` can have writers that differ, and the loser's kill then shows as a plain SIGKILL.
    SESSION.get_ptr_mut(0).map(|session| unsafe { &mut *session })
}

/// Whether the current task is the tracer's thread that wants a pid translated.
#[inline(always)]
pub fn is_asking(session: &Session) -> bool {
    let mut ids = aya_ebpf::bindings::bpf_pidns_info { pid: 0, tgid: 0 };
    // SAFETY: the helper writes within `ids`, and zeros it for a task in another namespace.
    unsafe {
        helpers::bpf_get_ns_current_pid_tgid(session.namespace_device, session.namespace_inode, &mut ids, 8);
    }
    ids.pid == session.asking_thread
}

/// The number that a `struct pid` has in the namespace at `level`.
#[inline(always)]
pub fn pid_number(pid: u64, level: u32) -> u32 {
    const UPID_SIZE: u64 = 16;
    read(pid + offset!(pid_numbers) + u64::from(level) * UPID_SIZE)
}

/// A task's thread id as the tracer sees it.
#[inline(always)]
pub fn visible_id(task: u64) -> u32 {
    pid_number(field!(task, task_thread_pid), session().map_or(0, |session| session.namespace_level))
}

/// Every system call shows where the user registers lie; `bpf_task_pt_regs` only came with 5.15.
#[inline(always)]
pub fn learn_registers_offset(registers: u64) {
    if let Some(session) = session() {
        let stack: u64 = field!(current_task(), task_stack);
        session.registers_offset = (registers - stack) as u32;
    }
}

/// The registers with which the current task entered the kernel.
#[inline(always)]
pub fn user_registers() -> Registers {
    let stack: u64 = field!(current_task(), task_stack);
    read(stack + session().map_or(0, |session| u64::from(session.registers_offset)))
}
