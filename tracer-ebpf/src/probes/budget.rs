//! Meters what the probes cost each target, and ends a window of heap tracing when its allowance is spent.

use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{HashMap, PerCpuArray, RingBuf};
use tracer_ebpf::arch::PAGE_SIZE;
use tracer_ebpf::records::{Alarm, Bytes, kind};
use tracer_ebpf::site::Site;
use tracer_ebpf::tables::{Gate, Loss, MAX_PROCESSES, Meter, Target};

use crate::ring::{self, Wake};
use crate::{jobs, kernel, targets};

/// Only one in so many system calls is looked at for whose it is. A prime keeps out of step with loops.
const SYSCALL_SAMPLE: u32 = 61;

#[map]
static SYSCALLS: PerCpuArray<u32> = PerCpuArray::with_max_entries(1, 0);

#[map]
static GATES: HashMap<u32, Gate> = HashMap::with_max_entries(MAX_PROCESSES, 0);

#[map]
static METERS: HashMap<u32, Meter> = HashMap::with_max_entries(MAX_PROCESSES, 0);

/// Read by the keeper, which does not depend on the tracer's running.
#[map]
static ALARMS: RingBuf = RingBuf::with_byte_size(16 * PAGE_SIZE as u32, 0);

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

/// A new process pays before the collector has heard of it.
#[inline(always)]
pub fn start_meter(target: &Target) {
    let _ = METERS.insert(target.pid, Meter::ZERO, BPF_NOEXIST.into());
}

/// Charges for one hit of a heap probe, and gives the window in which heap calls are being recorded, or zero.
#[inline(always)]
pub fn heap_hit(target: &Target, site: Site) -> u64 {
    let Some(gate) = gate(target) else { return 0 };
    let (hit_ns, step_ns) = (kernel::load(&gate.hit_ns), kernel::load(&gate.step_ns));
    spend(target, gate, if site.is_single_stepped() { step_ns } else { hit_ns })
}

/// `window` has the low bits of its number.
#[inline(always)]
pub fn is_open(target: &Target, window: u32) -> bool {
    window != 0 && gate(target).is_some_and(|gate| gate.window as u32 == window)
}

/// A forked child has copies of its parent's breakpoints. Its hits run no program and so cannot be metered: the
/// parent pays for the time that the keeper needs to take them out.
#[inline(always)]
pub fn charge_fork(parent: &Target) {
    if let Some(gate) = gate(parent).filter(|gate| gate.fork_ns != 0) {
        spend(parent, gate, gate.fork_ns);
        let _ = ALARMS.output::<Alarm>(Alarm { pid: parent.pid.into(), spent_window: 0 }, 0);
    }
}

#[inline(always)]
fn spend(target: &Target, gate: &Gate, ns: u32) -> u64 {
    let Some(meter) = meter(target) else { return 0 };
    kernel::atomic_add(&raw mut meter.heap_ns, ns.into());
    let window = gate.window;
    if window == 0 || window == kernel::load(&meter.ended_window) {
        return 0;
    }
    if kernel::load(&meter.heap_ns) <= gate.limit_ns {
        return window;
    }
    meter.ended_window = window;
    let _ = ALARMS.output::<Alarm>(Alarm { pid: target.pid.into(), spent_window: window }, 0);
    let record = Bytes { header: targets::header(target, 0, kind::WINDOW_END), value: window };
    ring::send(&record, Wake::Now, Loss::Lifecycle);
    0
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
    if *count != 0 {
        return;
    }
    let Some(target) = targets::find(kernel::current_ids().0) else { return };
    if target.is_dormant != 0 {
        jobs::count(target, |meter| kernel::atomic_add(&raw mut meter.syscalls, SYSCALL_SAMPLE.into()));
    } else if let Some(meter) = meter(target) {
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
