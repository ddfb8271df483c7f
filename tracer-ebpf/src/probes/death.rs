//! Reports how a process ends, and how much memory it had.

use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;
use tracer_ebpf::records::{Exit, kind};
use tracer_ebpf::tables::{LastState, Loss};

use crate::jobs;
use crate::kernel::{self, OPTIONAL, field};
use crate::ring::{self, Wake};
use crate::targets::{self, TARGETS, THREADS, header};

/// Notes the memory counters of `task`, which may be about to die.
#[inline(always)]
pub fn count_memory(last: &mut LastState, task: u64) {
    let memory: u64 = field!(task, task_mm);
    // The OOM reaper takes a victim's memory away before the victim runs again, so there the first count stands.
    if memory == 0 || kernel::load(&OPTIONAL.mm_counters[0]) == 0 || last.is_counted & last.is_oom_victim != 0
    {
        return;
    }
    for (counter, offset) in last.counters.iter_mut().zip(&OPTIONAL.mm_counters) {
        *counter = kernel::read(memory + u64::from(kernel::load(offset)));
    }
    let peak_offset = kernel::load(&OPTIONAL.mm_peak);
    last.peak_pages = if peak_offset == 0 { 0 } else { kernel::read(memory + u64::from(peak_offset)) };
    last.is_counted = 1;
}

#[raw_tracepoint(tracepoint = "signal_deliver")]
fn process_signal(context: RawTracePointContext) {
    let Some(target) = targets::current_target() else { return };
    // The action starts with its handler, which is zero for the default.
    if kernel::read::<u64>(context.arg(2)) == 0 {
        count_memory(&mut target.last, kernel::current_task());
    }
}

/// It runs in the task that is short of memory, which need not be the victim.
#[raw_tracepoint(tracepoint = "mark_victim")]
fn process_victim(context: RawTracePointContext) {
    let victim: u64 = context.arg(0);
    let is_task = kernel::load(&OPTIONAL.victim_is_task) != 0;
    let Some(target) = targets::find(if is_task { field!(victim, task_tgid) } else { victim as u32 }) else {
        // If a process's main thread has ended, another of its threads is chosen.
        if !is_task && let Some(session) = kernel::session() {
            session.victim_thread = (victim as u32).into();
        }
        return;
    };
    if is_task {
        count_memory(&mut target.last, victim);
    }
    target.last.is_oom_victim = 1;
}

#[raw_tracepoint(tracepoint = "sched_process_exit")]
fn process_exit(_: RawTracePointContext) {
    let (process, thread) = kernel::current_ids();
    // Before the filter: of two threads that end together, the first may already have removed the process.
    let _ = THREADS.remove(thread);
    let Some(session) = kernel::session() else { return };
    let is_victim = session.victim_thread == u64::from(thread);
    if is_victim {
        session.victim_thread = 0;
    }
    let Some(target) = targets::find(process) else { return };
    let task = kernel::current_task();
    // From Linux 6.16 the task still has its memory here, and nothing else need have counted it.
    count_memory(&mut target.last, task);
    target.last.is_oom_victim |= u32::from(is_victim);
    let target = *target;
    let live_threads: u32 = field!(task, task_signal, signal_live);
    if live_threads != 0 || TARGETS.remove(process).is_err() {
        return;
    }
    jobs::count_exit(&target, task);
    if target.borrowed != 0 || target.is_dormant != 0 {
        return;
    }
    let group_status: u32 = field!(task, task_signal, signal_exit_code);
    let status: u32 = if group_status != 0 { group_status } else { field!(task, task_exit_code) };
    let record =
        Exit { header: header(&target, target.pid, kind::EXIT), status: status.into(), last: target.last };
    ring::send(&record, Wake::Now, Loss::Lifecycle);
}
