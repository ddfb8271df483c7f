//! Gives each distinct stack an id. Frames are relative to their modules, so processes share stacks whatever
//! their load addresses.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::{CodeMap, Frame, Module};
use crate::ids::{Address, StackId};

/// A part of a stack on its way to the table.
#[derive(Debug, PartialEq)]
pub enum Item {
    /// As the probes give it.
    Word(u64),
    /// As a runtime has named it.
    Frame(Frame),
}

#[derive(PartialEq, Eq, Hash)]
pub enum Place {
    InModule(SameModule, u64),
    /// The code belongs to no file.
    Anonymous(u64),
    Named(Frame),
}

/// It is compared by identity.
pub struct SameModule(pub Arc<Module>);

impl PartialEq for SameModule {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for SameModule {}

impl Hash for SameModule {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).hash(state);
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
        assert_eq!(table.intern(&CodeMap::default(), Vec::new(), true), StackId::UNKNOWN);
        table
    }

    pub fn intern(&mut self, code: &CodeMap, items: Vec<Item>, is_cut: bool) -> StackId {
        let places = items.into_iter().map(|item| self.place(code, item)).collect();
        *self.ids.entry(Arc::new(RawStack { places, is_cut })).or_insert_with_key(|stack| {
            self.stacks.push(Arc::clone(stack));
            StackId(self.stacks.len() as u32 - 1)
        })
    }

    fn place(&mut self, code: &CodeMap, item: Item) -> Arc<Place> {
        let place = match item {
            Item::Frame(frame) => Place::Named(frame),
            Item::Word(pc) => match code.find(Address(pc)) {
                Some((module, address)) => Place::InModule(SameModule(Arc::clone(module)), address),
                None => Place::Anonymous(pc),
            },
        };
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
