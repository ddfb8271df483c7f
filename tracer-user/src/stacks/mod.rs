//! From registers and stack memory to named frames.
//!
//! While tracing, a frame is a module and an address in it. Names are looked up later, off the collector's thread,
//! and only for stacks that hold memory.

mod call_frames;
mod code_map;
mod debug_file;
mod module;
mod symbols;
mod table;
mod unwinder;

pub use code_map::CodeMap;
pub use module::{Function, Module};
pub use symbols::{Frame, NamedStack, Symbols};
pub use table::{RawStack, StackTable};
pub use unwinder::{StackMemory, unwind};
