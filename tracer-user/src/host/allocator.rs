//! Finds an allocator's entry points in a module.

use std::ops::Range;

use crate::arch::prologue::{self, Needs};
use crate::ids::FileOffset;
use crate::stacks::{Function, Module};

/// The shapes of entry point that the probes understand, in the order in which they are attached: whatever can
/// release a block comes before whatever only creates one, or the start of a trace would invent leaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Signature {
    Free,
    Realloc,
    ReallocArray,
    Malloc,
    Calloc,
    Memalign,
    PosixMemalign,
}

/// The most used first.
const ENTRY_POINTS: [(&str, Signature); 12] = [
    ("malloc", Signature::Malloc),
    ("free", Signature::Free),
    ("realloc", Signature::Realloc),
    ("calloc", Signature::Calloc),
    ("posix_memalign", Signature::PosixMemalign),
    ("aligned_alloc", Signature::Memalign),
    ("memalign", Signature::Memalign),
    ("reallocarray", Signature::ReallocArray),
    ("free_sized", Signature::Free),
    ("free_aligned_sized", Signature::Free),
    ("valloc", Signature::Malloc),
    ("pvalloc", Signature::Malloc),
];

#[derive(Clone, Debug)]
pub struct EntryPoint {
    pub signature: Signature,
    pub probe_at: FileOffset,
    /// The whole function, in the module's addresses.
    pub addresses: Range<u64>,
    /// Its position among entry points, the most used first.
    pub rank: usize,
    /// The kernel need not single-step the probed instruction.
    pub is_emulated: bool,
}

impl Signature {
    fn needs(self) -> Needs {
        let arguments = match self {
            Self::Free | Self::Malloc => 1,
            Self::Realloc | Self::Calloc | Self::Memalign => 2,
            Self::ReallocArray | Self::PosixMemalign => 3,
        };
        Needs { arguments, ignores_null: self == Self::Free }
    }
}

/// Empty unless the module defines both `malloc` and `free`. In attach order, with aliases listed once.
pub fn entry_points(module: &Module) -> Vec<EntryPoint> {
    let rank = |name: &str| ENTRY_POINTS.iter().position(|(known, _)| *known == name);
    let functions = module.functions(|name| rank(name).is_some());
    if !["malloc", "free"].iter().all(|name| functions.iter().any(|function| function.name == *name)) {
        return Vec::new();
    }
    let entry_point = |function: Function| {
        let rank = rank(function.name)?;
        let signature = ENTRY_POINTS[rank].1;
        let offset = prologue::probe_offset(function.code, signature.needs());
        let (probe_at, is_emulated) = (
            FileOffset(function.offset.0 + offset),
            prologue::starts_emulated(&function.code[offset as usize..]),
        );
        Some(EntryPoint { signature, probe_at, addresses: function.addresses, rank, is_emulated })
    };
    let mut points: Vec<EntryPoint> = functions.into_iter().filter_map(entry_point).collect();
    points.sort_by_key(|point| (point.addresses.start, point.rank));
    points.dedup_by_key(|point| point.addresses.start);
    points.sort_by_key(|point| point.signature);
    points
}

/// Whether the allocator is glibc's, whose chunks and arenas can be read.
pub fn is_glibc(module: &Module) -> bool {
    !module.functions(|name| name == "__libc_mallinfo").is_empty()
}

/// Go moves goroutine stacks, and crashes on the return address that a return probe leaves there.
pub fn is_go(module: &Module) -> bool {
    module.has_section(".go.buildinfo") || module.has_section(".note.go.buildid")
}
