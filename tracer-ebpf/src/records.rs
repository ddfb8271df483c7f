//! The records in the ring. Each starts with a [`Header`], whose `kind` says which type it is.
//!
//! A record with a `stack` field names its stack in one of three ways:
//!
//! - by a hash that an earlier [`Frames`] record introduced;
//! - as [`STACK_SENT`]: the thread's last `Frames` record holds its inner frames, and the [`Bytes`] records before
//!   that hold the stack memory from which to unwind the rest;
//! - as [`NO_STACK`].

use bytemuck::{Pod, Zeroable};

use crate::arch::PAGE_SIZE;
use crate::tables::LastState;
use crate::unwind::Cursor;

pub const NO_STACK: u64 = 0;
pub const STACK_SENT: u64 = 1;

/// Values of [`Header::kind`].
pub mod kind {
    /// [`Block`](super::Block): the allocator returned a block.
    pub const ALLOC: u16 = 1;
    /// [`Release`](super::Release): a block is about to be freed.
    pub const FREE: u16 = 2;
    /// [`Release`](super::Release): a block is about to be passed to `realloc`.
    pub const RESIZE_BEGIN: u16 = 3;
    /// [`Block`](super::Block): `realloc` returned, perhaps a null pointer.
    pub const RESIZE_END: u16 = 4;
    /// [`Syscall`](super::Syscall): `munmap` or `mremap` is about to run.
    pub const SYSCALL_BEGIN: u16 = 5;
    /// [`Syscall`](super::Syscall)
    pub const SYSCALL_END: u16 = 6;
    /// [`Fault`](super::Fault)
    pub const FAULT: u16 = 7;
    /// [`Frames`](super::Frames)
    pub const FRAMES: u16 = 8;
    /// [`Bytes`](super::Bytes): one page of a stack, with its address.
    pub const STACK_PAGE: u16 = 9;
    /// [`Bytes`](super::Bytes): the file of the thread's next system call or `exec`, with its inode number. The path's
    /// components come innermost first, each ended by a zero byte.
    pub const FILE: u16 = 10;
    /// [`Name`](super::Name): a thread was first seen, or renamed.
    pub const THREAD: u16 = 11;
    /// [`Fork`](super::Fork)
    pub const FORK: u16 = 12;
    /// [`Exec`](super::Exec)
    pub const EXEC: u16 = 13;
    /// [`Exit`](super::Exit)
    pub const EXIT: u16 = 14;
    /// [`Bytes`](super::Bytes), with the number of a window of heap tracing whose allowance is spent.
    pub const WINDOW_END: u16 = 15;
    /// [`Bytes`](super::Bytes): a [`part`](crate::python::part) of a Python code object.
    pub const PYTHON_CODE: u16 = 16;
}

/// Bits of [`Header::flags`].
pub mod flag {
    /// It happened during an allocator call, so the memory is the allocator's.
    pub const IN_ALLOCATOR: u16 = 1 << 0;
    /// The fault was a write.
    pub const WRITE: u16 = 1 << 1;
    /// The faulting page was already mapped.
    pub const PRESENT: u16 = 1 << 2;
    /// The file lives in memory: tmpfs, or a memfd.
    pub const IN_MEMORY: u16 = 1 << 3;
    /// The walk reached the thread's first frame.
    pub const ROOTED: u16 = 1 << 4;
    /// A thread other than the main one called exec, and so the task that uprobes were tied to is gone.
    pub const NEW_LEADER: u16 = 1 << 5;
    /// The bits from here up tell for how many others a sampled fault stands.
    pub const UNRECORDED_SHIFT: u16 = 8;
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Header {
    pub kind: u16,
    pub flags: u16,
    /// Tells one address space of a pid from the next.
    pub image: u32,
    /// As the tracer's PID namespace sees it, like `tid`.
    pub pid: u32,
    pub tid: u32,
    /// `CLOCK_MONOTONIC`.
    pub time_ns: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Block {
    pub header: Header,
    pub address: u64,
    pub size: u64,
    pub stack: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Release {
    pub header: Header,
    pub address: u64,
    /// The word before the block, where glibc keeps the size of its chunk.
    pub size_word: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Syscall {
    pub header: Header,
    pub number: u64,
    pub arguments: [u64; 4],
    /// For `mmap`, the file offset. For `brk`, the break before the call, or zero if its entry was not seen.
    pub extra: u64,
    pub result: u64,
    pub stack: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Fault {
    pub header: Header,
    pub address: u64,
    pub stack: u64,
}

/// Followed by the [words](crate::unwind::tag) of the frames that the probe walked, innermost first.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Frames {
    pub header: Header,
    /// The hash by which later records name this stack, or [`STACK_SENT`] if the walk met code without a rule.
    pub stack: u64,
    /// See [`rule_key`](crate::unwind::rule_key).
    pub layout: u64,
    /// For `STACK_SENT`, the frame at which the walk stopped. It is not among the words.
    pub resume: Cursor,
}

/// Followed by up to [`Bytes::MAX`] bytes.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Bytes {
    pub header: Header,
    pub value: u64,
}

impl Bytes {
    pub const MAX: usize = PAGE_SIZE as usize;
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Name {
    pub header: Header,
    pub name: [u8; 16],
}

/// The header is the child's.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Fork {
    pub header: Header,
    pub parent_pid: u32,
    pub parent_image: u32,
    pub name: [u8; 16],
}

/// The header has the new image.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Exec {
    pub header: Header,
    /// The process that it was until now. After `vfork`, that is the parent.
    pub previous_pid: u32,
    pub previous_image: u32,
    pub job: u64,
    /// The address of the program's first executable segment.
    pub code_start: u64,
    /// The first instruction: the entry point of the dynamic loader, if there is one.
    pub entry: u64,
    pub name: [u8; 16],
}

/// The last thread of a process is ending.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Exit {
    pub header: Header,
    /// As `wait` gives it.
    pub status: u64,
    pub last: LastState,
}

/// In the keeper's own ring, and without a header.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Alarm {
    pub pid: u64,
    /// The window whose allowance is spent, or zero if the process has forked.
    pub spent_window: u64,
}
