//! What can happen to a process's memory.

use super::snapshot::{Context, Cost, Counters, HeapProbes};
use crate::ids::{Address, ProcessId, Span, StackId, Tid};

/// Who did something.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct By {
    pub tid: Tid,
    pub stack: StackId,
}

pub enum Start {
    /// It was already running.
    Attached,
    /// It has a copy of its parent's memory.
    Forked { parent: ProcessId },
    /// It has no memory yet.
    Executed { replacing: Option<ProcessId> },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backing {
    Anonymous,
    /// Page cache, until it is written.
    File,
    /// Page cache, which a write does not copy.
    SharedFile,
    /// tmpfs, System V or shared anonymous memory. The inode is zero where it is not known.
    Shared {
        inode: u64,
    },
}

/// On whose behalf a range is mapped.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mapper {
    Caller(By),
    Allocator,
    /// A runtime, for its objects.
    Pool,
    /// The program and the libraries that it starts with.
    Image,
    /// Found in place: a block with a mapping of its own, from before the trace.
    OlderBlock,
    /// Found in place: anything else.
    Older,
}

/// Whose code took a page fault.
#[derive(Clone, Copy, Debug)]
pub enum Toucher {
    Program(By),
    /// The allocator, in a call that the heap probes did not see.
    Allocator(By),
    /// The allocator, in a call that they report.
    TracedCall(Tid),
}

/// Calls that release memory are told in two parts, because another thread can be given the same addresses
/// before the call returns. From the first part to the second, the memory is set aside.
#[derive(Debug)]
pub enum Change {
    Allocated {
        address: Address,
        size: u64,
        by: By,
    },
    /// `chunk_size` is the space that the block took in the heap, or zero if that is not known.
    Freed {
        address: Address,
        chunk_size: u64,
    },
    ResizeBegan {
        address: Address,
        chunk_size: u64,
        tid: Tid,
    },
    /// A null address is a failure, unless the size is zero, which frees the block.
    ResizeEnded {
        address: Address,
        size: u64,
        by: By,
    },

    Mapped {
        span: Span,
        backing: Backing,
        mapper: Mapper,
    },
    Unmapped {
        span: Span,
    },
    /// `shmdt`, which names a mapping by its start alone.
    Detached {
        address: Address,
    },
    UnmapBegan {
        span: Span,
        tid: Tid,
    },
    UnmapEnded {
        succeeded: bool,
        tid: Tid,
    },
    /// Ends an `UnmapBegan`: what was set aside is now at `to`.
    Remapped {
        to: Span,
        mapper: Mapper,
        keeps_source: bool,
        tid: Tid,
    },

    Faulted {
        address: Address,
        is_write: bool,
        was_mapped: bool,
        toucher: Toucher,
        /// How many faults it stands for, where they are sampled.
        weight: u64,
    },
    /// Pages were asked for without faults. The next scan tells which of them came.
    Requested {
        span: Span,
        by: By,
    },
    /// Pages were given back, and the range stays mapped.
    Discarded {
        span: Span,
    },
    /// `MADV_FREE`: the kernel may drop the pages until they are written again.
    LazilyFreed {
        span: Span,
    },

    ThreadNamed {
        tid: Tid,
        name: String,
    },
    HeapProbes(HeapProbes),
    /// Under a budget, heap calls are reported only from the one to the other. Without one, neither is told.
    WindowOpened,
    WindowClosed,
    /// The allocator's last mapping is for one block, which the heap probes may report too.
    BlockMapped {
        span: Span,
        by: By,
    },
    Cost(Cost),
    Census(Box<Census>),
}

pub type PageSet = std::sync::Arc<rustc_hash::FxHashSet<Address>>;

/// A reading of a process from outside.
#[derive(Debug, Default)]
pub struct Census {
    /// From the time that it is told with, to the end of its scans. They can have seen what happened meanwhile.
    pub lasted_ms: u64,
    pub counters: Counters,
    /// The kernel is known to have dropped none of the pages that the process has freed lazily.
    pub keeps_lazily_freed: bool,
    /// What is mapped. It fills the gaps in what the ledger knows.
    pub mappings: Vec<(Span, Backing, Mapper)>,
    /// Where a runtime keeps its objects, whoever mapped it.
    pub pools: Vec<Span>,
    /// The pages there that have reachable objects, if objects stay where they were made.
    pub reachable_pages: Option<PageSet>,
    pub scans: Vec<Scan>,
    /// Missing if the allocator's own records were not read this time.
    pub arenas: Option<Vec<Arena>>,
    pub files: Vec<MemoryFile>,
    pub context: Context,
}

/// The state of each page from `start` on, in `page` flags.
#[derive(Debug)]
pub struct Scan {
    pub start: Address,
    pub pages: Vec<u8>,
}

pub mod page {
    pub const RESIDENT: u8 = 1 << 0;
    pub const SWAPPED: u8 = 1 << 1;
    /// Page cache or shared memory, as opposed to private memory.
    pub const FILE: u8 = 1 << 2;
    /// Private memory that a relative also maps, until one of them writes it.
    pub const COPY_ON_WRITE: u8 = 1 << 3;
}

#[derive(Debug, Default)]
pub struct Arena {
    /// The mappings that it alone uses.
    pub heaps: Vec<Span>,
    pub free: Vec<FreeChunk>,
}

#[derive(Debug)]
pub struct FreeChunk {
    pub span: Span,
    /// The block in use just above, which keeps the chunk from the end of the heap and so from the kernel.
    pub below: Option<Address>,
}

/// A file that lives in memory, and that the process created or has open.
#[derive(Debug)]
pub struct MemoryFile {
    pub inode: u64,
    pub bytes: u64,
    /// Missing if it is from before the trace.
    pub created: Option<(super::Time, By)>,
}
