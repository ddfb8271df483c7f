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

const ENTRY_POINTS: [(&str, Signature); 12] = [
    ("free", Signature::Free),
    ("free_sized", Signature::Free),
    ("free_aligned_sized", Signature::Free),
    ("realloc", Signature::Realloc),
    ("reallocarray", Signature::ReallocArray),
    ("malloc", Signature::Malloc),
    ("valloc", Signature::Malloc),
    ("pvalloc", Signature::Malloc),
    ("calloc", Signature::Calloc),
    ("memalign", Signature::Memalign),
    ("aligned_alloc", Signature::Memalign),
    ("posix_memalign", Signature::PosixMemalign),
];

#[derive(Clone, Debug)]
pub struct EntryPoint {
    pub signature: Signature,
    pub probe_at: FileOffset,
    /// The whole function, in the module's addresses.
    pub addresses: Range<u64>,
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
    let signature = |name: &str| ENTRY_POINTS.iter().find(|(known, _)| *known == name).map(|row| row.1);
    let functions = module.functions(|name| signature(name).is_some());
    if !["malloc", "free"].iter().all(|name| functions.iter().any(|function| function.name == *name)) {
        return Vec::new();
    }
    let entry_point = |function: Function| {
        let signature = signature(function.name)?;
        let probe_at =
            FileOffset(function.offset.0 + prologue::probe_offset(function.code, signature.needs()));
        Some(EntryPoint { signature, probe_at, addresses: function.addresses })
    };
    let mut points: Vec<EntryPoint> = functions.into_iter().filter_map(entry_point).collect();
    points.sort_by_key(|point| (point.addresses.start, point.signature));
    points.dedup_by_key(|point| point.addresses.start);
    points.sort_by_key(|point| point.signature);
    points
}

/// Go moves goroutine stacks, and crashes on the return address that a return probe leaves there.
pub fn is_go(module: &Module) -> bool {
    module.has_section(".go.buildinfo") || module.has_section(".note.go.buildid")
}
