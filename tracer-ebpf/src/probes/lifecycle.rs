//! Follows processes through fork and exec, and threads through their names.

use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;
use aya_log_ebpf::warn;
use tracer_ebpf::records::{Exec, Fork, Name, flag, kind};
use tracer_ebpf::tables::{LastState, Loss, Target};

use crate::kernel::{self, field};
use crate::ring::{self, Wake};
use crate::targets::{self, TARGETS, THREADS, header};
use crate::{budget, files, jobs};

/// Tells the tracer the global number of a pid that it knows only from inside its PID namespace. Waiting for any
/// process, a child or not, passes its `struct pid` to this tracepoint.
#[raw_tracepoint(tracepoint = "sched_process_wait")]
fn translate_pid(context: RawTracePointContext) {
    let Some(session) = kernel::session() else { return };
    if kernel::is_asking(session) {
        session.namespace_level = field!(kernel::current_task(), task_thread_pid, pid_level);
        session.global_pid = kernel::pid_number(context.arg(0), 0);
    }
}

/// Attached for the length of one system call.
#[raw_tracepoint(tracepoint = "sys_enter")]
fn find_registers(context: RawTracePointContext) {
    kernel::learn_registers_offset(context.arg(0));
}

#[raw_tracepoint(tracepoint = "sched_process_fork")]
fn process_fork(context: RawTracePointContext) {
    let process = kernel::current_ids().0;
    let Some(parent) = targets::find(process) else { return };
    let task: u64 = context.arg(1);
    let key: u32 = field!(task, task_tgid);
    if key == process {
        return;
    }
    let pid = kernel::visible_id(task);
    let memory: u64 = field!(task, task_mm);
    let is_borrowing = memory == field!(kernel::current_task(), task_mm);
    if !is_borrowing && parent.is_dormant == 0 {
        budget::charge_fork(parent);
    }
    // The child has its parent's code, so it can use the parent's unwind rules.
    let mut child = Target { borrowed: 0, last: LastState::UNSET, ..*parent };
    if !jobs::admit_child(parent) {
        (child.pid, child.is_dormant) = (pid, 1);
    } else if is_borrowing {
        child.borrowed = 1;
    } else {
        (child.pid, child.image) = (pid, kernel::random_32());
    }
    if TARGETS.insert(key, child, 0).is_err() {
        ring::count(Loss::TableFull);
        warn!(&context, "pid {} is not traced: too many processes are traced already", pid);
    } else if child.borrowed == 0 && child.is_dormant == 0 {
        budget::start_meter(&child);
        let record = Fork {
            header: header(&child, pid, kind::FORK),
            parent_pid: parent.pid,
            parent_image: parent.image,
            name: kernel::current_name(),
        };
        ring::send(&record, Wake::Now, Loss::Lifecycle);
    }
}

#[raw_tracepoint(tracepoint = "sched_process_exec")]
fn process_exec(context: RawTracePointContext) {
    let Some(target) = targets::find(kernel::current_ids().0) else { return };
    if !jobs::admit_program(
        target,
        field!(kernel::current_task(), task_mm, mm_exe_file, file_inode, inode_number),
    ) {
        return;
    }
    target.is_dormant = 0;
    // A thread that calls exec takes over the id of the main thread.
    let (old_id, new_id): (u32, u32) = (context.arg(1), kernel::current_ids().1);
    let _ = THREADS.remove(old_id);
    let _ = THREADS.remove(new_id);

    let task = kernel::current_task();
    let (previous_pid, previous_image) = (target.pid, target.image);
    let pid = kernel::visible_id(task);
    let image = kernel::random() as u32;
    let layout = kernel::random();
    *target = Target { pid, image, layout, borrowed: 0, lineage: image, last: LastState::UNSET, ..*target };
    budget::start_meter(target);
    let memory: u64 = field!(task, task_mm);
    let mut record = Exec {
        header: header(target, pid, kind::EXEC),
        previous_pid,
        previous_image,
        job: target.job.into(),
        code_start: field!(memory, mm_start_code),
        entry: kernel::user_registers().instruction_pointer(),
        name: kernel::current_name(),
    };
    if old_id != new_id {
        record.header.flags = flag::NEW_LEADER;
    }
    files::send_path(&record.header, field!(memory, mm_exe_file));
    ring::send(&record, Wake::Now, Loss::Lifecycle);
}

#[raw_tracepoint(tracepoint = "task_rename")]
fn thread_rename(context: RawTracePointContext) {
    let Some(target) = targets::current_target() else { return };
    let task: u64 = context.arg(0);
    let process: u32 = field!(task, task_tgid);
    if process != kernel::current_ids().0 || target.borrowed != 0 {
        return;
    }
    let mut record = Name { header: header(target, kernel::visible_id(task), kind::THREAD), name: [0; 16] };
    kernel::read_string(context.arg(1), &mut record.name);
    ring::send(&record, Wake::Later, Loss::Lifecycle);
}
