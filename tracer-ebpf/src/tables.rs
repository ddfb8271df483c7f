//! The entries of the maps and globals that both sides touch.

use bytemuck::{Pod, Zeroable};

/// The ring is mapped twice, so it adds double this to the collector's resident size.
pub const RING_BYTES: u32 = 16 << 20;
pub const MAX_PROCESSES: u32 = 1 << 15;
pub const MAX_JOBS: u32 = 1 << 13;
pub const MAX_THREADS: u32 = 1 << 16;

/// A traced process, keyed by its pid in the initial PID namespace.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Target {
    /// As the tracer's PID namespace sees it.
    pub pid: u32,
    pub image: u32,
    /// See [`rule_key`](crate::unwind::rule_key).
    pub layout: u64,
    /// Nonzero for a `vfork` child: it runs in its parent's memory, and `pid` and `image` are the parent's.
    pub borrowed: u32,
    /// The image that it had at its last exec, or that the ancestor had which it was forked from.
    pub lineage: u32,
    /// It is handed down to all descendants, which share one budget.
    pub job: u32,
    /// Nonzero if only its forks and its exit are noted, and no record tells of it.
    pub is_dormant: u32,
    pub last: LastState,
}

/// What the collector has learnt about the language runtimes of one lineage.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
pub struct Runtimes {
    /// Mixed into the layout. A new one retires every rule and stack, as when a JIT has reused an address.
    pub salt: u64,
    pub python: crate::python::Layout,
}

/// A process as it began to die. By the time that it has, its memory is gone.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct LastState {
    /// Pages of files, anonymous memory, swap and shared memory, in the kernel's order.
    pub counters: [i64; 4],
    pub peak_pages: u64,
    /// Nonzero once `counters` is set.
    pub is_counted: u32,
    pub is_oom_victim: u32,
}

impl LastState {
    pub const UNSET: Self = Self { counters: [0; 4], peak_pages: 0, is_counted: 0, is_oom_victim: 0 };
}

/// What a process may be made to spend, by its pid as the tracer sees it. Without one, none of its heap calls
/// is recorded.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Gate {
    /// The number of the window in which heap calls are recorded, or zero between windows.
    pub window: u64,
    /// The window ends when [`Meter::heap_ns`] passes this.
    pub limit_ns: u64,
    /// What one hit of a heap probe costs, apart from walking the stack: if emulated, and if single-stepped.
    pub hit_ns: u32,
    pub step_ns: u32,
    /// What a fork costs. Zero while the process has no breakpoints to hand down.
    pub fork_ns: u32,
    /// One in this many faults, plus one, is recorded. It is one less than a power of two.
    pub fault_mask: u32,
}

/// What a process has spent, by the same key. Only the probes write it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Meter {
    pub heap_ns: u64,
    /// The time taken to record faults, and system calls.
    pub fault_ns: u64,
    pub syscall_ns: u64,
    /// These two are estimated from samples.
    pub syscalls: u64,
    pub faults: u64,
    pub recorded_faults: u64,
    pub ended_window: u64,
}

impl Meter {
    pub const ZERO: Self = Self {
        heap_ns: 0,
        fault_ns: 0,
        syscall_ns: 0,
        syscalls: 0,
        faults: 0,
        recorded_faults: 0,
        ended_window: 0,
    };
}

/// How many of a job's new processes are traced from their start. Only the collector writes it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Quota {
    /// The limit of [`JobMeter::births`].
    pub births: u64,
    /// The limit of those births less the deaths.
    pub live: i64,
}

/// Only the probes write it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct JobMeter {
    /// Of traced processes.
    pub births: u64,
    pub deaths: u64,
    /// The rest is of dormant ones, which pay only the toll.
    pub dormant_deaths: u64,
    pub syscalls: u64,
    pub faults: u64,
}

/// What the probes need to know about the tracer, and what they tell it in return.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Session {
    /// The device and inode of the tracer's PID namespace, and the id there of its thread that attaches.
    pub namespace_device: u64,
    pub namespace_inode: u64,
    pub asking_thread: u32,
    /// How deeply that namespace is nested.
    pub namespace_level: u32,
    /// The initial namespace's number for the pid which that thread last waited for.
    pub global_pid: u32,
    /// Where a task's user registers lie in its kernel stack. It depends on the kernel's configuration.
    pub registers_offset: u32,
    /// The thread that the OOM killer last chose, if the kernel gave only its id, and that named no target.
    pub victim_thread: u64,
}

/// Why something went unrecorded: an index into the array of loss counters.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    /// The ring had no room for a record that takes memory, or an allocator call was not seen to return.
    Allocation,
    /// The ring had no room for a record that releases memory.
    Release,
    /// The ring had no room for a page fault.
    Fault,
    /// The ring had no room for a fork, exec, exit or thread name.
    Lifecycle,
    /// The table of processes or of threads was full.
    TableFull,
}

impl Loss {
    pub const ALL: [Self; 5] =
        [Self::Allocation, Self::Release, Self::Fault, Self::Lifecycle, Self::TableFull];
}

/// Parts of the kernel that have changed shape. Where an offset is zero, the probes do without.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct OptionalOffsets {
    pub mm_counters: [u32; 4],
    pub mm_peak: u32,
    /// Nonzero if the tracepoint `mark_victim` is given a task and not a pid.
    pub victim_is_task: u32,
}

macro_rules! kernel_offsets {
    ($($name:ident = $owner:literal . $path:literal,)*) => {
        /// Offsets into the running kernel's structures. Rust has no CO-RE, so the collector reads them from BTF.
        #[repr(C)]
        #[derive(Clone, Copy, Debug, Pod, Zeroable)]
        pub struct KernelOffsets {
            $(pub $name: u32,)*
        }

        impl KernelOffsets {
            pub const UNSET: Self = Self { $($name: 0,)* };

            /// Fills in every field from `find(structure, member path)`.
            pub fn resolve<E>(find: impl Fn(&str, &str) -> Result<u32, E>) -> Result<Self, E> {
                Ok(Self { $($name: find($owner, $path)?,)* })
            }
        }
    };
}

kernel_offsets! {
    task_tgid = "task_struct"."tgid",
    task_thread_pid = "task_struct"."thread_pid",
    task_mm = "task_struct"."mm",
    task_stack = "task_struct"."stack",
    task_files = "task_struct"."files",
    task_signal = "task_struct"."signal",
    task_exit_code = "task_struct"."exit_code",
    task_pagefault_disabled = "task_struct"."pagefault_disabled",
    task_thread_pointer = "task_struct"."thread.fsbase",
    task_minor_faults = "task_struct"."min_flt",
    signal_live = "signal_struct"."live",
    signal_exit_code = "signal_struct"."group_exit_code",
    pid_level = "pid"."level",
    pid_numbers = "pid"."numbers",
    mm_brk = "mm_struct"."brk",
    mm_start_code = "mm_struct"."start_code",
    mm_start_stack = "mm_struct"."start_stack",
    mm_exe_file = "mm_struct"."exe_file",
    files_table = "files_struct"."fdt",
    table_files = "fdtable"."fd",
    file_mount = "file"."f_path.mnt",
    file_dentry = "file"."f_path.dentry",
    file_inode = "file"."f_inode",
    inode_number = "inode"."i_ino",
    inode_mode = "inode"."i_mode",
    inode_superblock =  "inode"."i_sb",
    superblock_magic = "super_block"."s_magic",
    dentry_parent = "dentry"."d_parent",
    dentry_name = "dentry"."d_name.name",
    mount_vfsmount = "mount"."mnt",
    mount_root = "mount"."mnt.mnt_root",
    mount_parent = "mount"."mnt_parent",
    mount_point = "mount"."mnt_mountpoint",
}
