//! The x86-64 facts that the probes rely on.

use crate::unwind::{Cursor, INTERRUPTED};

pub const PAGE_SIZE: u64 = 4096;

/// Addresses at or above this one belong to the kernel, with five-level paging too.
pub const USER_END: u64 = 1 << 56;

/// The kernel's `struct pt_regs`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Registers {
    r15: u64,
    r14: u64,
    r13: u64,
    r12: u64,
    bp: u64,
    bx: u64,
    r11: u64,
    r10: u64,
    r9: u64,
    r8: u64,
    ax: u64,
    cx: u64,
    dx: u64,
    si: u64,
    di: u64,
    orig_ax: u64,
    ip: u64,
    cs: u64,
    flags: u64,
    sp: u64,
    ss: u64,
}

impl Registers {
    /// The first three arguments of a function, at its entry.
    #[inline(always)]
    pub fn arguments(&self) -> [u64; 3] {
        [self.di, self.si, self.dx]
    }

    #[inline(always)]
    pub fn return_value(&self) -> u64 {
        self.ax
    }

    /// The first four arguments of a system call. They are still in place when it returns.
    #[inline(always)]
    pub fn syscall_arguments(&self) -> [u64; 4] {
        [self.di, self.si, self.dx, self.r10]
    }

    /// The last two arguments of `mmap`: a file descriptor and an offset.
    #[inline(always)]
    pub fn mmap_file(&self) -> (u64, u64) {
        (self.r8, self.r9)
    }

    #[inline(always)]
    pub fn syscall_number(&self) -> u64 {
        self.orig_ax
    }

    /// 32-bit code numbers its system calls differently.
    #[inline(always)]
    pub fn is_64_bit(&self) -> bool {
        self.cs as u16 == 0x33
    }

    #[inline(always)]
    pub fn instruction_pointer(&self) -> u64 {
        self.ip
    }

    #[inline(always)]
    pub fn stack_pointer(&self) -> u64 {
        self.sp
    }

    /// Where to start unwinding a thread that was interrupted before the instruction at `ip`.
    #[inline(always)]
    pub fn interrupted(&self) -> Cursor {
        Cursor { pc: self.ip | INTERRUPTED, sp: self.sp, bp: self.bp, bx: self.bx, r13: self.r13 }
    }

    /// Where to start unwinding a thread that is coming back from a system call.
    #[inline(always)]
    pub fn returning(&self) -> Cursor {
        Cursor { pc: self.ip.wrapping_sub(1), ..self.interrupted() }
    }

    /// Whether a conditional branch is taken. The low bit of its condition negates the rest.
    #[inline(always)]
    pub fn meets(&self, condition: u8) -> bool {
        let flag = |bit: u32| self.flags >> bit & 1;
        let (carry, parity, zero, sign, overflow) = (flag(0), flag(2), flag(6), flag(7), flag(11));
        let less = sign ^ overflow;
        let outcomes = overflow
            | carry << 1
            | zero << 2
            | (carry | zero) << 3
            | sign << 4
            | parity << 5
            | less << 6
            | (less | zero) << 7;
        (outcomes >> (condition >> 1) ^ u64::from(condition)) & 1 != 0
    }

    /// Where to start unwinding a thread that is about to return to `return_address`, which lies at `slot`. `saved`
    /// gives the caller's value of the register with that position in [`Epilogue::saved`](crate::site::Epilogue).
    #[inline(always)]
    pub fn caller(&self, slot: u64, return_address: u64, saved: impl Fn(usize, u64) -> u64) -> Cursor {
        let (bp, bx, r13) = (saved(0, self.bp), saved(1, self.bx), saved(2, self.r13));
        Cursor { pc: return_address.wrapping_sub(1), sp: slot + 8, bp, bx, r13 }
    }
}

/// System call numbers.
pub mod syscall {
    pub const OPEN: u64 = 2;
    pub const MMAP: u64 = 9;
    pub const MUNMAP: u64 = 11;
    pub const BRK: u64 = 12;
    pub const MREMAP: u64 = 25;
    pub const MADVISE: u64 = 28;
    pub const SHMGET: u64 = 29;
    pub const SHMAT: u64 = 30;
    pub const EXECVE: u64 = 59;
    pub const EXIT: u64 = 60;
    pub const SHMDT: u64 = 67;
    pub const CREAT: u64 = 85;
    pub const MLOCK: u64 = 149;
    pub const EXIT_GROUP: u64 = 231;
    pub const OPENAT: u64 = 257;
    pub const MEMFD_CREATE: u64 = 319;
    pub const EXECVEAT: u64 = 322;
    pub const MLOCK2: u64 = 325;
    pub const OPENAT2: u64 = 437;

    // Advice that makes pages resident without faults.
    pub const MADV_POPULATE_READ: u32 = 22;
    pub const MADV_POPULATE_WRITE: u32 = 23;
    pub const MADV_COLLAPSE: u32 = 25;
}

/// Bits of a page fault's error code.
pub mod fault {
    pub const PRESENT: u64 = 1 << 0;
    pub const WRITE: u64 = 1 << 1;
    pub const INSTRUCTION: u64 = 1 << 4;
}

/// Where a signal frame keeps the interrupted registers, from the stack pointer of the signal trampoline.
pub mod signal_frame {
    pub const BP: u64 = 120;
    pub const BX: u64 = 128;
    pub const SP: u64 = 160;
    pub const IP: u64 = 168;
}

/// How far below the frame pointer HotSpot's interpreter keeps things.
pub mod java_frame {
    pub const CALLER_SP: u64 = 8;
    pub const METHOD: u64 = 24;
    pub const POSITION: u64 = 64;
}
