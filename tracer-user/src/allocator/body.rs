//! Finds all the code that a call of an entry point can end in, and the instructions by which it returns.

use std::ops::Range;

use tracer_ebpf::site::Signature;

use crate::arch::flow;
use crate::arch::prologue::Onward;
use crate::stacks::{Callee, Module};

const MAX_PARTS: usize = 512;
const MAX_RUN_BYTES: u64 = 16 << 10;
/// They return their first argument. The whole program calls them, so a probe goes on the jump to them.
const COPIERS: [&str; 3] = ["memset", "memcpy", "memmove"];
/// Before glibc 2.34 these pointers start out at functions that set it up, and that the first calls jump to.
const HOOKS: [&str; 3] = ["__malloc_hook", "__realloc_hook", "__memalign_hook"];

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
    hooks: Vec<Range<u64>>,
}

impl<'a> Explorer<'a> {
    /// `entries` are the addresses of all entry points. Each has probes of its own, so a body ends there.
    pub fn new(module: &'a Module, entries: Vec<u64>) -> Self {
        let named = module.addresses_of(&COPIERS);
        // The name can be that of a resolver, which picks a variant for the CPU. glibc 2.17 jumps straight to one.
        let code = named.iter().filter_map(|address| module.extent(*address));
        let variants = code
            .flat_map(|part| flow::addresses_taken(module.contents(&part).unwrap_or_default(), part.start));
        let copiers = variants.chain(named.iter().copied()).collect();
        let hook = |at: u64| {
            module.extent(bytemuck::pod_read_unaligned(module.contents(&(at..at.checked_add(8)?))?))
        };
        let hooks = module.addresses_of(&HOOKS).into_iter().filter_map(hook).collect();
        Self { module, entries, copiers, hooks }
    }

    pub fn explore(&self, function: &Range<u64>) -> Body {
        let first = if function.is_empty() { self.part_at(function.start) } else { Some(function.clone()) };
        let mut body = Body { parts: Vec::from_iter(first), ..Body::default() };
        for index in 0..MAX_PARTS {
            let Some(part) = body.parts.get(index) else { break };
            let exits = flow::exits(self.module.contents(part).unwrap_or_default(), part.start);
            body.exits.extend(exits.returns.into_iter().map(|at| (at, Signature::Return)));
            for hook in self.hooks.iter().filter(|_| exits.has_computed_jump) {
                if !body.parts.contains(hook) {
                    body.exits.push((hook.start, Signature::Hook));
                    body.parts.push(hook.clone());
                }
            }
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

    /// What a jump to `address` leads to.
    pub fn onward(&self, address: u64) -> Option<Onward<'a>> {
        match self
            .module
            .callee(flow::Destination::Address(address))
            .filter(|callee| !self.is_copier(callee))?
        {
            Callee::Own(target) if self.entries.contains(&target) => Some(Onward::EntryPoint),
            Callee::Own(target) => {
                let part = self
                    .part_at(target)
                    .filter(|part| part.start == target && self.module.is_function_start(target))?;
                Some(Onward::Internal(target, self.module.contents(&part)?))
            }
            _ => None,
        }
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
