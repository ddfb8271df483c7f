//! Finds all the code that a call of an entry point can end in, and the instructions by which it returns.

use std::ops::Range;

use tracer_ebpf::site::Signature;

use crate::arch::flow;
use crate::stacks::{Callee, Module};

const MAX_PARTS: usize = 512;
const MAX_RUN_BYTES: u64 = 16 << 10;
/// They return their first argument. The whole program calls them, so a probe goes on the jump to them.
const COPIERS: [&str; 3] = ["memset", "memcpy", "memmove"];

#[derive(Default)]
pub struct Body {
    pub parts: Vec<Range<u64>>,
    pub exits: Vec<(u64, Signature)>,
    /// Where its parts jump to each other.
    pub joins: Vec<u64>,
}

pub struct Explorer<'a> {
    module: &'a Module,
    entries: Vec<u64>,
    copiers: Vec<u64>,
    /// A jump through a register is to a hook. In another allocator it could be a `switch`.
    is_glibc: bool,
}

impl<'a> Explorer<'a> {
    /// `entries` are the addresses of all entry points. Each has probes of its own, so a body ends there.
    pub fn new(module: &'a Module, entries: Vec<u64>, is_glibc: bool) -> Self {
        let named = module.addresses_of(&COPIERS);
        // The name can be that of a resolver, which picks a variant for the CPU. glibc 2.17 jumps straight to one.
        let code = named.iter().filter_map(|address| module.extent(*address));
        let variants = code
            .flat_map(|part| flow::addresses_taken(module.contents(&part).unwrap_or_default(), part.start));
        let copiers = variants.chain(named.iter().copied()).collect();
        Self { module, entries, copiers, is_glibc }
    }

    pub fn explore(&self, function: &Range<u64>) -> Body {
        let first = if function.is_empty() { self.part_at(function.start) } else { Some(function.clone()) };
        let mut body = Body { parts: Vec::from_iter(first), ..Body::default() };
        for index in 0..MAX_PARTS {
            let Some(part) = body.parts.get(index) else { break };
            let exits = flow::exits(self.module.contents(part).unwrap_or_default(), part.start);
            body.exits.extend(exits.returns.into_iter().map(|at| (at, Signature::Return)));
            let hooks = exits.computed_jumps.into_iter().filter(|_| self.is_glibc);
            body.exits.extend(hooks.map(|at| (at, Signature::Handover)));
            for jump in exits.jumps {
                match self.module.callee(jump.to) {
                    Some(callee) if self.is_copier(&callee) => {
                        body.exits
                            .extend((!jump.is_conditional).then_some((jump.at, Signature::ReturnOfArgument)));
                    }
                    Some(Callee::Own(target)) if !self.entries.contains(&target) => {
                        body.joins.push(target);
                        if !body.parts.iter().any(|part| part.contains(&target)) {
                            body.parts.extend(self.part_at(target));
                        }
                    }
                    _ => {}
                }
            }
        }
        body
    }

    fn is_copier(&self, callee: &Callee) -> bool {
        match callee {
            Callee::Own(address) | Callee::Indirect(address) => self.copiers.contains(address),
            Callee::Imported(name) => COPIERS.iter().any(|copier| copier.as_bytes() == *name),
        }
    }

    /// musl has no `.eh_frame`, so there the instructions are followed.
    fn part_at(&self, address: u64) -> Option<Range<u64>> {
        self.module.extent(address).or_else(|| {
            let end = self.module.code()?.end.min(address.saturating_add(MAX_RUN_BYTES));
            Some(address..address + flow::run_length(self.module.contents(&(address..end))?)?)
        })
    }
}
