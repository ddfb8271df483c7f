//! Working memory, too large for the BPF stack.
//!
//! A probe can be preempted by another on the same CPU, so each CPU has several slots, and a probe claims one.

use aya_ebpf::macros::map;
use aya_ebpf::maps::PerCpuArray;
use tracer_ebpf::records::{Bytes, Frames};
use tracer_ebpf::tables::Runtimes;
use tracer_ebpf::unwind::{MAX_FRAMES, Rule};

use crate::{kernel, python};

const SLOTS: u32 = 4;
const CACHED_RULES: usize = 1024;
/// Room for the native frames and for Python's.
pub const MAX_WORDS: usize = 2 * MAX_FRAMES;

#[map]
static SCRATCH: PerCpuArray<Scratch> = PerCpuArray::with_max_entries(SLOTS, 0);

/// For each slot, recently used rules by key, in front of the hash map.
#[map]
static RULE_CACHE: PerCpuArray<[(u64, Rule); CACHED_RULES]> = PerCpuArray::with_max_entries(SLOTS, 0);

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
    pub runtimes: Runtimes,
    pub python: python::Walk,
}

impl Scratch {
    /// Adds a word to the stack, and to its hash.
    #[inline(always)]
    pub fn push(&mut self, word: u64) {
        self.frames.words[self.length as usize % MAX_WORDS] = word;
        self.length += 1;
        self.frames.head.stack = mix(self.frames.head.stack, word);
    }
}

#[inline(always)]
pub fn mix(hash: u64, value: u64) -> u64 {
    let product = (hash ^ value).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ product >> 32
}

/// The entry of a claimed slot's cache in which the rule for `key` would be.
#[inline(always)]
pub fn cached_rule(index: u32, key: u64) -> Option<&'static mut (u64, Rule)> {
    // SAFETY: as for the slot itself.
    RULE_CACHE
        .get_ptr_mut(index)
        .map(|rules| unsafe { &mut (*rules)[(key ^ key >> 10) as usize % CACHED_RULES] })
}

#[repr(C)]
pub struct FramesRecord {
    pub head: Frames,
    pub words: [u64; MAX_WORDS],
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
