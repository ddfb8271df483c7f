//! Which module lies at which addresses of one process.

use std::sync::Arc;

use rangemap::RangeMap;

use super::Module;
use crate::ids::{Address, Span};

#[derive(Clone, Default)]
pub struct CodeMap(RangeMap<Address, Placed>);

#[derive(Clone)]
pub struct Placed {
    pub module: Arc<Module>,
    /// What the loader added to the module's own addresses.
    pub bias: u64,
}

impl Placed {
    /// Where the process has a symbol.
    pub fn address(&self, name: &str) -> Option<u64> {
        Some(self.module.symbol(name)?.start.wrapping_add(self.bias))
    }
}

impl PartialEq for Placed {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.module, &other.module) && self.bias == other.bias
    }
}

impl Eq for Placed {}

impl CodeMap {
    /// `span` starts at the module's address `start`.
    pub fn insert(&mut self, span: Span, module: Arc<Module>, start: u64) {
        if !span.is_empty() {
            let bias = span.start.0.wrapping_sub(start);
            self.0.insert(span, Placed { module, bias });
        }
    }

    pub fn remove(&mut self, span: Span) {
        if !span.is_empty() {
            self.0.remove(span);
        }
    }

    pub fn overlaps(&self, span: &Span) -> bool {
        !span.is_empty() && self.0.overlaps(span)
    }

    /// Everywhere that `module` is mapped.
    pub fn places_of(&self, module: &Arc<Module>) -> impl Iterator<Item = &Placed> {
        self.0.iter().map(|(_, placed)| placed).filter(|placed| Arc::ptr_eq(&placed.module, module))
    }

    /// The first module whose file name starts with `name`.
    pub fn named(&self, name: &str) -> Option<&Placed> {
        self.0.iter().map(|(_, placed)| placed).find(|placed| placed.module.name().starts_with(name))
    }

    /// The module at `address`, and its own address for that place.
    pub fn find(&self, address: Address) -> Option<(&Arc<Module>, u64)> {
        self.0.get(&address).map(|placed| (&placed.module, address.0.wrapping_sub(placed.bias)))
    }
}
