//! Finds the ELF object that Julia's JIT made a piece of code from. Julia keeps them for its own backtraces, in a
//! `std::map` by the code's address, the highest first.

use std::path::Path;
use std::sync::Arc;

use crate::arch;
use crate::host::{self, Peek};
use crate::ids::Address;
use crate::runtimes::Target;
use crate::stacks::Module;

/// The name of every such module.
pub const MODULE: &str = "[julia]";

/// Variables that point at a structure with the map somewhere in it: from 1.10 on, and before.
const OWNERS: [&str; 2] = ["_ZL13DebugRegistry", "jl_ExecutionEngine"];
const SEARCHED_BYTES: u64 = 16 << 10;
const MAX_DEPTH: usize = 64;
const MAX_OBJECT_BYTES: usize = 256 << 20;

// A node of the tree. Its head has the root as its parent, and the root has the head.
const PARENT: u64 = 8;
const HIGHER: u64 = 16;
const LOWER: u64 = 24;
const START: u64 = 32;
const OBJECT: u64 = 40;
const LENGTH: u64 = 48;

#[derive(Default)]
pub struct Jit {
    owner: Option<u64>,
    head: Option<u64>,
    /// The library has been stripped of the variable.
    pub is_hidden: bool,
}

impl Jit {
    pub fn load(&mut self, target: &mut Target, pc: u64) -> Option<()> {
        let head = self.head.or_else(|| self.find_head(target))?;
        let memory = &mut target.memory;
        let node = find_node(memory, head, pc)?;
        let (start, length) = (memory.word(node, START)?, memory.word(node, LENGTH)?);
        (pc.checked_sub(start)? < length).then_some(())?;
        let mut bytes = object(memory, node)?;
        let address = arch::object::link(&mut bytes, length)?;
        let module = Module::open(host::file_of(&bytes)?, Path::new(MODULE), Arc::clone(target.root)).ok()?;
        target.code.insert(Address(start).span(length), Arc::new(module), address);
        Some(())
    }

    fn find_head(&mut self, target: &mut Target) -> Option<u64> {
        if self.owner.is_none() && !self.is_hidden {
            let library = target.code.named("libjulia-codegen")?;
            self.owner = OWNERS.iter().find_map(|name| library.address(name));
            self.is_hidden = self.owner.is_none();
        }
        let memory = &mut target.memory;
        let owner = memory.pointer(self.owner?, 0)?;
        self.head = (owner..owner + SEARCHED_BYTES).step_by(8).find(|head| {
            let root = memory.pointer(*head, PARENT).filter(|root| memory.word(*root, PARENT) == Some(*head));
            root.is_some_and(|root| object(memory, root).is_some())
        });
        self.head
    }
}

/// The node with the highest start that is not above `pc`.
fn find_node(memory: &mut Peek, head: u64, pc: u64) -> Option<u64> {
    let (mut node, mut best) = (memory.pointer(head, PARENT)?, None);
    for _ in 0..MAX_DEPTH {
        let is_below = memory.word(node, START)? <= pc;
        best = if is_below { Some(node) } else { best };
        let Some(next) = memory.pointer(node, if is_below { HIGHER } else { LOWER }) else { return best };
        node = next;
    }
    None
}

/// Up to 1.11 a node leads to LLVM's parsed object. Later it leads to bytes, compressed until Julia first needs them.
fn object(memory: &mut Peek, node: u64) -> Option<Vec<u8>> {
    let holder = memory.pointer(node, OBJECT)?;
    [16, 0].into_iter().find_map(|offset| {
        let [start, length] = memory.get(holder, offset)?;
        let bytes = match memory.get::<[u8; 4]>(start, 0)? {
            [0x7f, b'E', b'L', b'F'] => memory.bytes(start, length)?,
            [0x78, ..] => {
                let packed = memory.bytes(start, length)?;
                miniz_oxide::inflate::decompress_to_vec_zlib_with_limit(&packed, MAX_OBJECT_BYTES).ok()?
            }
            [0x28, 0xb5, 0x2f, 0xfd] => {
                zstd::bulk::decompress(&memory.bytes(start, length)?, MAX_OBJECT_BYTES).ok()?
            }
            _ => return None,
        };
        bytes.starts_with(b"\x7fELF").then_some(bytes)
    })
}

#[cfg(any(test, feature = "fuzzing"))]
pub fn fuzz(memory: &mut Peek) {
    find_node(memory, 0x1000, 0x8000).and_then(|node| object(memory, node));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::{Fetch, Forged};

    #[test]
    fn a_tree_that_loops_gives_no_node() {
        assert_eq!(find_node(&mut Peek::new(&Forged(|_| 0x5000), 4, Fetch::Nothing), 0x5000, 0x9000), None);
    }
}
