//! Gives each distinct stack an id. Frames are relative to their modules, so processes share stacks whatever
//! their load addresses.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::{CodeMap, Module};
use crate::ids::{Address, StackId};

/// A place in a module, or a bare address where the code belongs to no file.
pub struct Place {
    pub module: Option<Arc<Module>>,
    pub address: u64,
}

impl Place {
    fn key(&self) -> (Option<*const Module>, u64) {
        (self.module.as_ref().map(Arc::as_ptr), self.address)
    }
}

impl PartialEq for Place {
    fn eq(&self, other: &Self) -> bool {
        self.key() == other.key()
    }
}

impl Eq for Place {}

impl Hash for Place {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.key().hash(state);
    }
}

/// A stack that has no names yet, innermost frame first.
#[derive(PartialEq, Eq, Hash)]
pub struct RawStack {
    pub places: Box<[Arc<Place>]>,
    pub is_cut: bool,
}

pub struct StackTable {
    places: FxHashSet<Arc<Place>>,
    stacks: Vec<Arc<RawStack>>,
    ids: FxHashMap<Arc<RawStack>, StackId>,
}

impl StackTable {
    pub fn new() -> Self {
        let mut table = Self { places: FxHashSet::default(), stacks: Vec::new(), ids: FxHashMap::default() };
        assert_eq!(table.intern(&CodeMap::default(), &[], true), StackId::UNKNOWN);
        table
    }

    pub fn intern(&mut self, code: &CodeMap, frames: &[u64], is_cut: bool) -> StackId {
        let places = frames.iter().map(|&pc| self.place(code, pc)).collect();
        *self.ids.entry(Arc::new(RawStack { places, is_cut })).or_insert_with_key(|stack| {
            self.stacks.push(Arc::clone(stack));
            StackId(self.stacks.len() as u32 - 1)
        })
    }

    fn place(&mut self, code: &CodeMap, pc: u64) -> Arc<Place> {
        let found = code.find(Address(pc));
        let place =
            Place { module: found.map(|found| found.0.clone()), address: found.map_or(pc, |found| found.1) };
        if let Some(known) = self.places.get(&place) {
            return Arc::clone(known);
        }
        let place = Arc::new(place);
        self.places.insert(Arc::clone(&place));
        place
    }

    pub fn get(&self, id: StackId) -> &Arc<RawStack> {
        &self.stacks[id.0 as usize]
    }
}
