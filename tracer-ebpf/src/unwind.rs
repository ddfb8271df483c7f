//! One step up a stack. The collector derives a [`Rule`] from `.eh_frame` for each code address that it meets and
//! teaches it to the probes. Both sides then take the step with this code, so they cannot disagree.

use bytemuck::{Pod, Zeroable};

use crate::arch::{java_frame, signal_frame};

/// The deepest native stack that is kept, in words.
pub const MAX_FRAMES: usize = 1024;

/// A stack is a list of words. Most are code addresses; these bits mark the others.
pub mod tag {
    /// A [`Word`](crate::python::Word). These follow all others.
    pub const PYTHON: u64 = 1 << 63;
    /// These two follow an address in HotSpot's interpreter: the method, and the address of its bytecode.
    pub const JAVA_METHOD: u64 = 1 << 62;
    pub const JAVA_POSITION: u64 = 1 << 61;
    /// The bits that an address can have.
    pub const ADDRESS: u64 = crate::arch::USER_END - 1;
}

/// Set in a `pc` that is the very instruction to run next, because a fault or a signal came before it.
pub const INTERRUPTED: u64 = 1 << 63;

/// The registers of one frame, as far as unwinding needs them. Zero stands for a value that is not known.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Cursor {
    /// An address inside the instruction that the frame is executing: for a caller, its return address less one.
    pub pc: u64,
    pub sp: u64,
    pub bp: u64,
    pub bx: u64,
    /// Known in the first frame only. HotSpot's interpreter keeps its place there.
    pub r13: u64,
}

/// How to find a frame's caller. The frame address is the caller's stack pointer; the return address lies just
/// below it.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Rule {
    pub offset: i32,
    pub kind: u8,
    /// How many words below the frame address the caller's `bp` is saved, or one of the `SLOT_` values.
    pub bp_slot: u8,
    pub bx_slot: u8,
    pub unused: u8,
}

/// How a step ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// The cursor is now at the caller.
    Caller,
    /// The frame is the thread's first.
    Root,
    /// The caller cannot be found.
    Cut,
}

impl Rule {
    /// Nothing reliable is known about this code.
    pub const CUT: u8 = 0;
    pub const ROOT: u8 = 1;
    /// The frame address is `sp + offset`.
    pub const FROM_SP: u8 = 2;
    pub const FROM_BP: u8 = 3;
    pub const FROM_BX: u8 = 4;
    /// The function realigned its stack: the frame address is stored at `bp + offset`, the caller's `bp` at `bp`.
    pub const REALIGNED: u8 = 5;
    /// The signal trampoline: the kernel has saved every register on the stack.
    pub const SIGNAL: u8 = 6;
    /// HotSpot's interpreter. It may have moved the stack pointer of a compiled caller, and keeps the first one.
    pub const JAVA: u8 = 7;

    pub const SLOT_UNCHANGED: u8 = 0;
    pub const SLOT_UNKNOWN: u8 = u8::MAX;

    pub const fn of_kind(kind: u8) -> Self {
        Self { offset: 0, kind, bp_slot: Self::SLOT_UNCHANGED, bx_slot: Self::SLOT_UNCHANGED, unused: 0 }
    }

    /// For code that keeps a frame pointer.
    pub const fn with_frame_pointer(kind: u8) -> Self {
        Self { offset: 16, kind, bp_slot: 2, bx_slot: Self::SLOT_UNKNOWN, unused: 0 }
    }

    /// The words that say what a frame of kind `JAVA` is running.
    #[inline(always)]
    pub fn java_words(cursor: &Cursor, read: impl Fn(u64) -> u64) -> [u64; 2] {
        let is_interrupted = cursor.pc & INTERRUPTED != 0;
        let position =
            if is_interrupted { cursor.r13 } else { read(cursor.bp.wrapping_sub(java_frame::POSITION)) };
        let method = read(cursor.bp.wrapping_sub(java_frame::METHOD));
        [tag::JAVA_METHOD | method & tag::ADDRESS, tag::JAVA_POSITION | position & tag::ADDRESS]
    }

    /// Moves `cursor` to the caller. `read` gives the stack word at an address, or zero where it cannot.
    #[inline(always)]
    pub fn step(self, cursor: &mut Cursor, read: impl Fn(u64) -> u64) -> Step {
        cursor.r13 = 0;
        let base = match self.kind {
            Self::ROOT => return Step::Root,
            Self::SIGNAL => return leave_signal_frame(cursor, read),
            Self::FROM_SP => cursor.sp,
            Self::FROM_BP | Self::REALIGNED | Self::JAVA => cursor.bp,
            Self::FROM_BX => cursor.bx,
            _ => return Step::Cut,
        };
        let mut frame = base.wrapping_add(i64::from(self.offset) as u64);
        if self.kind == Self::REALIGNED {
            frame = read(frame);
            cursor.bp = read(base);
        }
        if base == 0 || frame <= cursor.sp {
            return Step::Cut;
        }
        cursor.bx = restore(self.bx_slot, cursor.bx, frame, &read);
        cursor.bp = restore(self.bp_slot, cursor.bp, frame, &read);
        let return_address = read(frame.wrapping_sub(8));
        if return_address == 0 {
            return Step::Cut;
        }
        cursor.pc = return_address - 1;
        cursor.sp = frame;
        if self.kind == Self::JAVA {
            cursor.sp = read(base.wrapping_sub(java_frame::CALLER_SP)).max(frame);
        }
        Step::Caller
    }
}

#[inline(always)]
fn restore(slot: u8, current: u64, frame: u64, read: &impl Fn(u64) -> u64) -> u64 {
    match slot {
        Rule::SLOT_UNCHANGED => current,
        Rule::SLOT_UNKNOWN => 0,
        words => read(frame.wrapping_sub(u64::from(words) * 8)),
    }
}

#[inline(always)]
fn leave_signal_frame(cursor: &mut Cursor, read: impl Fn(u64) -> u64) -> Step {
    let saved = cursor.sp;
    cursor.bp = read(saved.wrapping_add(signal_frame::BP));
    cursor.bx = read(saved.wrapping_add(signal_frame::BX));
    cursor.sp = read(saved.wrapping_add(signal_frame::SP));
    cursor.pc = read(saved.wrapping_add(signal_frame::IP)) | INTERRUPTED;
    if cursor.pc == INTERRUPTED { Step::Cut } else { Step::Caller }
}

/// The key under which the rule for `pc` is stored. `layout` is a random number that stands for one arrangement
/// of code in one address space, so mapping new code retires every rule at once.
#[inline(always)]
pub fn rule_key(layout: u64, pc: u64) -> u64 {
    layout ^ pc
}
