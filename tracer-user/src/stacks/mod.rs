//! From registers and stack memory to named frames.
//!
//! While tracing, a frame is a module and an address in it. Names are looked up later, off the collector's thread,
//! and only for stacks that hold memory.

mod call_frames;
mod code_map;
mod debug_file;
mod elf;
mod helper;
mod jumps;
mod module;
mod ownership;
mod symbols;
mod table;
mod unwinder;

pub use code_map::{CodeMap, Placed};
pub use helper::serve as serve_symbols;
pub use jumps::Callee;
pub use module::{Function, Module};
pub use ownership::{Language, is_in_library, is_in_runtime};
pub use symbols::{Frame, NamedStack, Symbols};
pub use table::{Item, RawStack, StackTable};
pub use unwinder::{StackMemory, unwind};
