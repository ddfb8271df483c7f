//! Decides at a fork whether the child is traced from its start. If not it is dormant: it stays in the table, so
//! that the collector can find it, and no probe reports on it.

use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{HashMap, LruHashMap};
use tracer_ebpf::tables::{JobMeter, MAX_JOBS, Quota, Target};

use crate::kernel::{self, field};

#[map]
static QUOTAS: HashMap<u32, Quota> = HashMap::with_max_entries(MAX_JOBS, 0);

#[map]
static JOB_METERS: HashMap<u32, JobMeter> = HashMap::with_max_entries(MAX_JOBS, 0);

/// The programs that have been run, by job and inode.
#[map]
static PROGRAMS: LruHashMap<[u64; 2], u64> = LruHashMap::with_max_entries(1 << 12, 0);

#[inline(always)]
pub fn count(target: &Target, add: impl FnOnce(&mut JobMeter)) {
    if let Some(meter) = JOB_METERS.get_ptr_mut(target.job) {
        // SAFETY: the map is preallocated, and the counters only change by atomic additions.
        add(unsafe { &mut *meter });
    }
}

/// Counts a new child of `parent`, and tells whether it is traced.
#[inline(always)]
pub fn admit_child(parent: &Target) -> bool {
    // SAFETY: the map is preallocated, and any bytes are a quota.
    let Some(quota) = (unsafe { QUOTAS.get(parent.job) }) else { return false };
    let mut is_traced = false;
    count(parent, |meter| {
        let live = meter.births.wrapping_sub(meter.deaths) as i64;
        is_traced = parent.is_dormant == 0 && meter.births < quota.births && live < quota.live;
        kernel::atomic_add(&raw mut meter.births, is_traced.into());
    });
    is_traced
}

/// Tells whether a process that has called exec is traced from now on. A dormant one is if its job has not run that
/// program yet, as when a script comes to its real work after many small commands.
#[inline(always)]
pub fn admit_program(target: &Target, inode: u64) -> bool {
    let key = [target.job.into(), inode];
    let is_new = PROGRAMS.get_ptr(key).is_none() && PROGRAMS.insert(key, 0, BPF_NOEXIST.into()).is_ok();
    // SAFETY: as in `admit_child`.
    let Some(quota) = (unsafe { QUOTAS.get(target.job) }).filter(|_| is_new && target.is_dormant != 0) else {
        return target.is_dormant == 0;
    };
    let mut is_traced = false;
    count(target, |meter| {
        is_traced = (meter.births.wrapping_sub(meter.deaths) as i64) < quota.live;
        kernel::atomic_add(&raw mut meter.births, is_traced.into());
    });
    is_traced
}

/// `task` is the last thread of `target`.
#[inline(always)]
pub fn count_exit(target: &Target, task: u64) {
    count(target, |meter| {
        if target.is_dormant == 0 {
            kernel::atomic_add(&raw mut meter.deaths, 1);
        } else {
            kernel::atomic_add(&raw mut meter.dormant_deaths, 1);
            kernel::atomic_add(&raw mut meter.faults, field!(task, task_minor_faults));
        }
    });
}
