//! Remembers which unwind rules the probes have just been taught. Until a lesson arrives they send the same stack
//! over and over, and each copy must be cheap to unwind.

use rustc_hash::FxHashMap;
use tracer_ebpf::unwind::{Rule, rule_key};

use crate::probes::Probes;

#[derive(Default)]
pub struct Lessons(FxHashMap<u64, Rule>);

impl Lessons {
    pub fn rule(&mut self, probes: &mut Probes, layout: u64, pc: u64, derive: impl FnOnce() -> Rule) -> Rule {
        *self.0.entry(rule_key(layout, pc)).or_insert_with(|| {
            let rule = derive();
            probes.teach(layout, pc, rule);
            rule
        })
    }

    /// The probes' table drops its oldest rules when it is full, so they must be taught again now and then.
    pub fn forget(&mut self) {
        self.0.clear();
    }
}
