//! Working memory, too large for the BPF stack.
//!
//! A probe can be preempted by another on the same CPU, so each CPU has several slots, and a probe claims one.

use aya_ebpf::macros::map;
use aya_ebpf::maps::PerCpuArray;
use tracer_ebpf::records::{Bytes, Frames};
use tracer_ebpf::unwind::{MAX_FRAMES, Rule};

use crate::kernel;

const SLOTS: u32 = 4;
pub const CACHED_RULES: usize = 1024;

#[map]
static SCRATCH: PerCpuArray<Scratch> = PerCpuArray::with_max_entries(SLOTS, 0);

/// At most 32 KiB, the limit for a per-CPU value.
#[repr(C)]
pub struct Scratch {
    claims: u64,
    /// How much of `frames` or `buffer` is filled.
    pub length: u64,
    /// The position of a walk up a path.
    pub dentry: u64,
    pub mount: u64,
    pub frames: FramesRecord,
    pub buffer: BytesRecord,
    /// Recently used rules by key, in front of the hash map.
    pub rules: [(u64, Rule); CACHED_RULES],
}

#[repr(C)]
pub struct FramesRecord {
    pub head: Frames,
    pub addresses: [u64; MAX_FRAMES],
}

#[repr(C)]
pub struct BytesRecord {
    pub head: Bytes,
    pub bytes: [u8; Bytes::MAX],
}

/// A slot that the caller has claimed. The reference must be fetched anew after a call that uses the slot too, or
/// the compiler takes its contents for unchanged.
#[inline(always)]
pub fn slot(index: u32) -> Option<&'static mut Scratch> {
    // SAFETY: a claimed slot has one user, and a BPF program stays on its CPU.
    SCRATCH.get_ptr_mut(index).map(|scratch| unsafe { &mut *scratch })
}

/// Runs `work` with the index of a free slot, if there is one.
#[inline(always)]
pub fn with_slot<T>(work: impl FnOnce(u32) -> Option<T>) -> Option<T> {
    let index = claim_slot();
    let result = work(index);
    kernel::atomic_add(&raw mut slot(index)?.claims, -1);
    result
}

/// Whoever raises the count to one owns the slot; 5.10 has no compare-and-swap.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn claim_slot() -> u32 {
    for index in 0..SLOTS {
        let Some(scratch) = slot(index) else { break };
        kernel::atomic_add(&raw mut scratch.claims, 1);
        if kernel::load(&scratch.claims) == 1 {
            return index;
        }
        kernel::atomic_add(&raw mut scratch.claims, -1);
    }
    SLOTS
}
