//! Numbers that must not be mixed up.

use std::fmt;
use std::ops::{Add, Range, Sub};

use serde::{Deserialize, Serialize};
pub use tracer_ebpf::arch::PAGE_SIZE;

/// A process id in the tracer's PID namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Pid(pub u32);

/// A thread id in the tracer's PID namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Tid(pub u32);

/// One address space. A pid that is used again, or that calls exec, has a new `image`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ProcessId {
    pub pid: Pid,
    pub image: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct StackId(pub u32);

impl StackId {
    /// A stack of which nothing is known.
    pub const UNKNOWN: Self = Self(0);
}

/// A process that was attached to, with all its descendants.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct JobId(pub u32);

/// A position in a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FileOffset(pub u64);

/// An address in a target. Arithmetic saturates, because targets supply the operands.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Address(pub u64);

pub type Span = Range<Address>;

impl Address {
    pub fn page_start(self) -> Self {
        Self(self.0 & !(PAGE_SIZE - 1))
    }

    /// The next page boundary, unless it is on one.
    pub fn page_end(self) -> Self {
        (self + (PAGE_SIZE - 1)).page_start()
    }

    pub fn span(self, length: u64) -> Span {
        self..self + length
    }

    /// The whole pages that hold `length` bytes from here.
    pub fn pages(self, length: u64) -> Span {
        self.page_start()..(self + length).page_end()
    }
}

pub fn length(span: &Span) -> u64 {
    span.end - span.start
}

pub fn intersection(a: &Span, b: &Span) -> Span {
    let start = a.start.max(b.start);
    start..a.end.min(b.end).max(start)
}

impl Add<u64> for Address {
    type Output = Self;

    fn add(self, bytes: u64) -> Self {
        Self(self.0.saturating_add(bytes))
    }
}

impl Sub for Address {
    type Output = u64;

    fn sub(self, start: Self) -> u64 {
        self.0.saturating_sub(start.0)
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

impl fmt::Display for Pid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl From<Pid> for nix::unistd::Pid {
    fn from(pid: Pid) -> Self {
        Self::from_raw(pid.0 as i32)
    }
}
