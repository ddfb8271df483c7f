//! Meters what the probes cost each target, and ends a window of heap tracing when its allowance is spent.

use aya_ebpf::macros::map;
use aya_ebpf::maps::{HashMap, PerCpuArray};
use tracer_ebpf::records::{Bytes, kind};
use tracer_ebpf::tables::{Gate, Loss, MAX_PROCESSES, Meter, Target};

use crate::ring::{self, Wake};
use crate::{kernel, targets};

/// Only one in so many system calls is looked at for whose it is. A prime keeps out of step with loops.
const SYSCALL_SAMPLE: u32 = 61;

#[map]
static SYSCALLS: PerCpuArray<u32> = PerCpuArray::with_max_entries(1, 0);

#[map]
static GATES: HashMap<u32, Gate> = HashMap::with_max_entries(MAX_PROCESSES, 0);

#[map]
static METERS: HashMap<u32, Meter> = HashMap::with_max_entries(MAX_PROCESSES, 0);

#[inline(always)]
fn gate(target: &Target) -> Option<&'static Gate> {
    // SAFETY: the map is preallocated, so an entry's memory stays valid even if it is replaced meanwhile.
    GATES.get_ptr(target.pid).map(|gate| unsafe { &*gate })
}

#[inline(always)]
fn meter(target: &Target) -> Option<&'static mut Meter> {
    // SAFETY: as for a gate. The counters only change by atomic additions.
    METERS.get_ptr_mut(target.pid).map(|meter| unsafe { &mut *meter })
}

/// Charges for one hit of a heap probe, and tells whether heap calls are being recorded.
#[inline(always)]
pub fn heap_hit(target: &Target) -> bool {
    heap_hits(target, 1)
}

#[inline(always)]
pub fn heap_hits(target: &Target, count: i64) -> bool {
    let (Some(gate), Some(meter)) = (gate(target), meter(target)) else { return true };
    kernel::atomic_add(&raw mut meter.heap_ns, i64::from(gate.hit_ns) * count);
    let window = gate.window;
    if window == 0 || window == kernel::load(&meter.ended_window) {
        return false;
    }
    if kernel::load(&meter.heap_ns) <= gate.limit_ns {
        return true;
    }
    meter.ended_window = window;
    let record = Bytes { header: targets::header(target, 0, kind::WINDOW_END), value: window };
    ring::send(&record, Wake::Now, Loss::Lifecycle);
    false
}

/// Whether to record this fault, and if so, how many it stands for.
#[inline(always)]
pub fn fault_weight(target: &Target) -> Option<i64> {
    let mask = gate(target).map_or(0, |gate| gate.fault_mask);
    (mask == 0 || kernel::random_32() & mask == 0).then_some(i64::from(mask) + 1)
}

#[inline(always)]
pub fn count_syscall() {
    // SAFETY: the counter is this CPU's, and a lost count does no harm.
    let Some(count) = SYSCALLS.get_ptr_mut(0).map(|count| unsafe { &mut *count }) else { return };
    *count = if *count + 1 < SYSCALL_SAMPLE { *count + 1 } else { 0 };
    if *count == 0
        && let Some(meter) = targets::current_target().and_then(|target| meter(target))
    {
        kernel::atomic_add(&raw mut meter.syscalls, SYSCALL_SAMPLE.into());
    }
}

/// Charges for the time since `since_ns`.
#[inline(always)]
pub fn charge(target: &Target, since_ns: u64, add: impl FnOnce(&mut Meter, i64)) {
    if let Some(meter) = meter(target) {
        add(meter, (kernel::now_ns() - since_ns) as i64);
    }
}
