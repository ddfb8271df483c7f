//! Keeps track of the pages given up with `MADV_FREE`, which the kernel can drop at any time and without a record.
//!
//! A write fault on one is booked as a first touch. That is taken back if the kernel turns out to have dropped none.

use std::collections::BTreeMap;

use rangemap::RangeSet;

use super::page::RESIDENT;
use super::pages::Page;
use crate::ids::{Address, Span};

#[derive(Default)]
pub struct LazilyFreed {
    spans: RangeSet<Address>,
    /// The pages that have faulted since the last census, as they were before.
    reused: BTreeMap<Address, Page>,
}

impl LazilyFreed {
    pub fn add(&mut self, span: Span) {
        self.spans.insert(span);
    }

    pub fn forget(&mut self, span: &Span) {
        self.spans.remove(span.clone());
        self.reused.extract_if(span.clone(), |_, _| true).for_each(drop);
    }

    /// Takes note of a write, which ends the offer. Tells whether a page that was resident may have been dropped.
    pub fn reuse(&mut self, address: Address, before: Page) -> bool {
        if !self.spans.contains(&address) {
            return false;
        }
        self.spans.remove(address.pages(1));
        if before.has(RESIDENT) {
            self.reused.insert(address.page_start(), before);
        }
        before.has(RESIDENT)
    }

    pub fn take_reused(&mut self) -> BTreeMap<Address, Page> {
        std::mem::take(&mut self.reused)
    }
}
