//! The way out to the collector, and the count of what did not get through.

use aya_ebpf::bindings::{BPF_RB_AVAIL_DATA, BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP};
use aya_ebpf::helpers::generated::bpf_ringbuf_output;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, RingBuf};
use tracer_ebpf::tables::{Loss, RING_BYTES};

use crate::kernel;

#[map]
static EVENTS: RingBuf = RingBuf::with_byte_size(RING_BYTES, 0);

#[map]
static LOSSES: Array<u64> = Array::with_max_entries(Loss::ALL.len() as u32, 0);

/// Waking the collector costs the target an interrupt, so most records wait for its next poll.
#[derive(Clone, Copy)]
pub enum Wake {
    Later = BPF_RB_NO_WAKEUP as isize,
    Now = BPF_RB_FORCE_WAKEUP as isize,
}

#[inline(always)]
pub fn count(loss: Loss) {
    if let Some(counter) = LOSSES.get_ptr_mut(loss as u32) {
        kernel::atomic_add(counter, 1);
    }
}

#[inline(always)]
pub fn send<T>(record: &T, wake: Wake, loss: Loss) {
    if !send_prefix(record, size_of::<T>() as u64, wake) {
        count(loss);
    }
}

/// Sends the first `length` bytes of `record`.
#[inline(always)]
pub fn send_prefix<T>(record: &T, length: u64, wake: Wake) -> bool {
    let ring = core::ptr::from_ref(&EVENTS).cast_mut().cast();
    // SAFETY: the helper only reads, and the verifier proves that `length` stays within the record's memory.
    unsafe {
        bpf_ringbuf_output(ring, core::ptr::from_ref(record).cast_mut().cast(), length, wake as u64) == 0
    }
}

/// Whether less than `eighths` of the ring is in use. Stacks are bulky and give way first: a cut stack is a
/// smaller loss than a missing `free`.
#[inline(always)]
pub fn is_below(eighths: u64) -> bool {
    EVENTS.query(u64::from(BPF_RB_AVAIL_DATA)) < u64::from(RING_BYTES) / 8 * eighths
}
