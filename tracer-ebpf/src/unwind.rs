//! One step up a stack. The collector derives a [`Rule`] from `.eh_frame` for each code address that it meets and
//! teaches it to the probes. Both sides then take the step with this code, so they cannot disagree.

use bytemuck::{Pod, Zeroable};

use crate::arch::signal_frame;

/// The deepest stack that is kept, in frames.
pub const MAX_FRAMES: usize = 1024;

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

    pub const SLOT_UNCHANGED: u8 = 0;
    pub const SLOT_UNKNOWN: u8 = u8::MAX;

    pub const fn of_kind(kind: u8) -> Self {
        Self { offset: 0, kind, bp_slot: Self::SLOT_UNCHANGED, bx_slot: Self::SLOT_UNCHANGED, unused: 0 }
    }

    /// Moves `cursor` to the caller. `read` gives the stack word at an address, or zero where it cannot.
    #[inline(always)]
    pub fn step(self, cursor: &mut Cursor, read: impl Fn(u64) -> u64) -> Step {
        let base = match self.kind {
            Self::ROOT => return Step::Root,
            Self::SIGNAL => return leave_signal_frame(cursor, read),
            Self::FROM_SP => cursor.sp,
            Self::FROM_BP | Self::REALIGNED => cursor.bp,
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
