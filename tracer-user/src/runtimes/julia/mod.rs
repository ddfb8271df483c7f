//! Julia. Its system image is an ordinary module, and its JIT keeps an ELF object for all the code that it makes.

mod heap;
mod jit;
mod names;
mod types;

use tracer_ebpf::unwind::{Rule, tag};

#[cfg(any(test, feature = "fuzzing"))]
pub use heap::forged;
#[cfg(any(test, feature = "fuzzing"))]
pub use jit::fuzz as fuzz_jit;
pub use names::tidy;

use super::{Runtime, Starter, Survey, Target};
use crate::ids::Address;
use crate::ledger::RuntimeInfo;
use crate::stacks::{Item, Module, Placed};
use jit::Jit;

const LIBRARY: &str = "libjulia-internal.so.";
/// Every object is checked before it is used, so the versions between the tested ones are read too.
const FRAME_VERSIONS: std::ops::RangeInclusive<u32> = 8..=12;

pub fn detect(module: &Module) -> Option<Starter> {
    let version = module.name().strip_prefix(LIBRARY)?.to_owned();
    let minor = version.strip_prefix("1.").and_then(|rest| rest.split('.').next()?.parse().ok()).unwrap_or(0);
    let live_bytes = module.symbol("live_bytes").map(|addresses| addresses.start);
    Some(Box::new(move |library: Placed| {
        let live_bytes = live_bytes.map(|address| address.wrapping_add(library.bias));
        let version = version.clone();
        Box::new(Julia {
            version,
            minor,
            library,
            live_bytes,
            jit: Jit::default(),
            has_given_heap: false,
            has_begun: false,
        })
    }))
}

struct Julia {
    version: String,
    minor: u32,
    library: Placed,
    live_bytes: Option<u64>,
    jit: Jit,
    has_given_heap: bool,
    has_begun: bool,
}

impl Julia {
    /// Makes the JIT's code at `pc` a module of the process.
    fn load(&mut self, target: &mut Target, pc: u64) -> Option<()> {
        (FRAME_VERSIONS.contains(&self.minor)
            && pc <= tag::ADDRESS
            && target.code.find(Address(pc)).is_none())
        .then_some(())?;
        // The JIT may be adding to its tree meanwhile.
        self.jit.load(target, pc).or_else(|| {
            target.memory.forget();
            self.jit.load(target, pc)
        })
    }
}

impl Runtime for Julia {
    fn info(&self) -> Option<RuntimeInfo> {
        let is_known = FRAME_VERSIONS.contains(&self.minor) && !self.jit.is_hidden;
        Some(RuntimeInfo::new("Julia", self.version.clone(), is_known))
    }

    fn rule(&mut self, target: &mut Target, pc: u64, is_interrupted: bool) -> Option<Rule> {
        self.load(target, pc)?;
        let (module, address) = target.code.find(Address(pc))?;
        Some(module.rule(address, is_interrupted))
    }

    fn name(&mut self, target: &mut Target, stack: Vec<Item>, _: &mut bool) -> Vec<Item> {
        for item in &stack {
            if let Item::Word(pc) = item {
                self.load(target, *pc);
            }
        }
        stack
    }

    fn is_pool(&self, _: u64, flags: i32) -> bool {
        flags & libc::MAP_NORESERVE != 0
    }

    fn survey(&mut self, target: &mut Target) -> Survey {
        let is_first = !std::mem::replace(&mut self.has_begun, true);
        let heap =
            (!self.has_given_heap).then(|| heap::open(self.minor, &self.library, target.code)).flatten();
        self.has_given_heap |= heap.is_some();
        let counter = self.live_bytes.and_then(|address| target.memory.word(address, 0));
        Survey {
            pools: if is_first { target.process.unreserved_spans() } else { Vec::new() },
            is_stale: false,
            after_collection: counter.filter(|bytes| *bytes <= tag::ADDRESS),
            heap,
        }
    }
}
