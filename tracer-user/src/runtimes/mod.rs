//! Language runtimes, read from outside. Each is a module behind [`Runtime`].
//!
//! What a target's memory holds is untrusted and always changing: every walk is bounded, and what does not add up
//! gives no name.

mod java;
mod julia;
mod marking;
mod perf;
mod python;
mod watcher;

use std::sync::Arc;

use tracer_ebpf::python::Layout;
use tracer_ebpf::unwind::Rule;

pub use julia::tidy;
pub use watcher::{Watch, Watcher};

use crate::host::{Peek, Process, Root};
use crate::ids::Span;
use crate::ledger::RuntimeInfo;
use crate::stacks::{CodeMap, Item, Module, Placed};
use marking::Heap;

/// What a runtime may look at.
pub struct Target<'a> {
    pub process: Process,
    pub root: &'a Arc<Root>,
    pub memory: Peek<'a>,
    pub code: &'a mut CodeMap,
}

/// One runtime in one process. It may not have started yet, or may have ended.
pub trait Runtime: Send {
    fn info(&self) -> Option<RuntimeInfo>;

    /// What the probes need to walk its frames themselves.
    fn python_layout(&self) -> Option<Layout> {
        None
    }

    /// Takes in a record of a Python code object.
    fn learn(&mut self, _flags: u16, _word: u64, _bytes: &[u8]) {}

    /// How to unwind through code that it has generated.
    fn rule(&mut self, _target: &mut Target, _pc: u64, _is_interrupted: bool) -> Option<Rule> {
        None
    }

    /// Puts frames in place of the words that it understands. It may find that the stack is not whole.
    fn name(&mut self, target: &mut Target, stack: Vec<Item>, is_rooted: &mut bool) -> Vec<Item>;

    /// Whether an anonymous mapping that its own module makes is a pool for objects.
    fn is_pool(&self, _length: u64, _flags: i32) -> bool {
        false
    }

    /// It is called once a round.
    fn survey(&mut self, _target: &mut Target) -> Survey {
        Survey::default()
    }
}

#[derive(Default)]
pub struct Survey {
    /// Pools that `is_pool` has not told of.
    pub pools: Vec<Span>,
    /// Code that it has named is gone, and so what the probes have learnt must go.
    pub is_stale: bool,
    /// By its own counter, what its latest collection left, with the dead objects that that did not look at.
    pub after_collection: Option<u64>,
    /// It is given once.
    pub heap: Option<Box<dyn Heap>>,
}

/// A runtime that a file has, ready to be started for each process that maps it.
pub type Starter = Box<dyn Fn(Placed) -> Box<dyn Runtime> + Send + Sync>;

pub fn detect(module: &Module) -> Option<Starter> {
    [python::detect, java::detect, julia::detect].iter().find_map(|detect| detect(module))
}

/// For generated code that no runtime above knows.
pub fn fallback() -> Box<dyn Runtime> {
    Box::new(perf::Perf::default())
}

#[cfg(any(test, feature = "fuzzing"))]
pub fn fuzz(bytes: &[u8]) {
    perf::fuzz(bytes);
    python::fuzz(bytes);
}

/// Walks the structures of a JVM and of Julia.
#[cfg(any(test, feature = "fuzzing"))]
pub fn fuzz_memory(memory: &mut Peek) {
    julia::fuzz_jit(memory);
    for mut heap in [java::forged(memory), julia::forged(memory)].into_iter().flatten() {
        heap.mark(memory, &mut marking::Marks::within(std::time::Duration::from_millis(2)));
    }
}
