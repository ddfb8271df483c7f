//! HotSpot, through the tables that it exports for its own debugger. It needs no flag and no agent.

mod classes;
mod code_cache;
mod heap;
mod methods;
mod vm;

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tracer_ebpf::unwind::{Rule, tag};

use super::{Runtime, Starter, Survey, Target};
use crate::ids::Address;
use crate::ledger::RuntimeInfo;
use crate::stacks::{Frame, Item, Language, Module, Placed};
use code_cache::Blob;
use vm::{Tables, Vm};

const VERSIONS: [u64; 2] = [17, 21];
/// How many of the compiled methods that stacks have been through are looked at again in one round.
const CHECKED_METHODS: usize = 256;

/// For how many rounds names are remembered. The VM can unload a class, and put another where it was.
const REMEMBERED_ROUNDS: u32 = 16;

pub fn detect(module: &Module) -> Option<Starter> {
    module.name().starts_with("libjvm").then_some(())?;
    let tables = Tables::of(module);
    Some(Box::new(move |placed: Placed| {
        let (compiled, unchecked) = (FxHashMap::default(), Vec::new());
        Box::new(Java {
            tables,
            bias: placed.bias,
            vm: None,
            compiled,
            unchecked,
            named: FxHashMap::default(),
            surveys: 0,
            is_stale: false,
            has_given_heap: false,
        })
    }))
}

struct Java {
    /// Missing in a JVM that is not HotSpot.
    tables: Option<Tables>,
    bias: u64,
    vm: Option<Arc<Vm>>,
    /// By the address of each compiled method that has been met, the number of its compilation.
    compiled: FxHashMap<u64, u64>,
    unchecked: Vec<u64>,
    /// The frames at a code address, or at a method and a bytecode. Reading them takes dozens of system calls.
    named: FxHashMap<(u64, u64), Vec<Frame>>,
    surveys: u32,
    is_stale: bool,
    has_given_heap: bool,
}

impl Java {
    /// The VM, once it has started, if its version is known.
    fn vm(&mut self, target: &mut Target) -> Option<Arc<Vm>> {
        if self.vm.is_none() {
            self.vm = Vm::read(&mut target.memory, self.tables.as_ref()?, self.bias).map(Arc::new);
        }
        self.vm.clone().filter(|vm| VERSIONS.contains(&vm.version))
    }

    fn blob(&mut self, vm: &Vm, target: &mut Target, pc: u64) -> Option<Blob> {
        let blob = Blob::at(vm, &mut target.memory, pc)?;
        if let Some(id) = blob.compilation(vm, &mut target.memory) {
            self.is_stale |= self.compiled.insert(blob.address, id).is_some_and(|earlier| earlier != id);
        }
        Some(blob)
    }

    fn frames(
        &mut self,
        vm: &Vm,
        target: &mut Target,
        key: (u64, u64),
        is_interpreted: bool,
    ) -> Option<&Vec<Frame>> {
        let (address, method) = key;
        if !self.named.contains_key(&key) {
            let frames = match is_interpreted {
                true => {
                    methods::interpreted(vm, &mut target.memory, method, address).map(|frame| vec![frame])
                }
                false => self.blob(vm, target, address)?.frames(vm, &mut target.memory, address),
            };
            self.named.insert(key, frames.unwrap_or_else(|| vec![unknown()]));
        }
        self.named.get(&key)
    }

    /// The VM frees compiled methods, and puts others where they were.
    fn check_compiled(&mut self, vm: &Vm, target: &mut Target) {
        if self.unchecked.is_empty() {
            self.unchecked.extend(self.compiled.keys());
        }
        for address in self.unchecked.drain(self.unchecked.len().saturating_sub(CHECKED_METHODS)..) {
            let blob = Blob::at(vm, &mut target.memory, address);
            let id = blob.and_then(|blob| blob.compilation(vm, &mut target.memory));
            self.is_stale |= id != self.compiled.get(&address).copied();
        }
        if self.is_stale {
            self.compiled.clear();
            self.unchecked.clear();
            self.named.clear();
        }
    }
}

fn unknown() -> Frame {
    Language::Java.frame("[unknown]".into(), None, None)
}

impl Runtime for Java {
    fn info(&self) -> Option<RuntimeInfo> {
        Some(match (&self.vm, &self.tables) {
            (Some(vm), _) => RuntimeInfo::new("Java", vm.version.to_string(), VERSIONS.contains(&vm.version)),
            (None, None) => RuntimeInfo::new("Java", "without HotSpot".into(), false),
            (None, Some(_)) => return None,
        })
    }

    fn rule(&mut self, target: &mut Target, pc: u64, is_interrupted: bool) -> Option<Rule> {
        let vm = self.vm(target)?;
        let rule = self.blob(&vm, target, pc)?.rule(&vm, &mut target.memory, pc, is_interrupted);
        Some(rule.unwrap_or(Rule::of_kind(Rule::CUT)))
    }

    fn name(&mut self, target: &mut Target, stack: Vec<Item>, _: &mut bool) -> Vec<Item> {
        let Some(vm) = self.vm(target) else { return stack };
        let (mut named, mut method) = (Vec::with_capacity(stack.len()), 0);
        for item in stack {
            let Item::Word(word) = item else {
                named.push(item);
                continue;
            };
            let key = match word & !tag::ADDRESS {
                tag::JAVA_METHOD => {
                    method = word & tag::ADDRESS;
                    continue;
                }
                tag::JAVA_POSITION => Some((word & tag::ADDRESS, method)),
                0 if target.code.find(Address(word)).is_none() => Some((word, 0)),
                _ => None,
            };
            match key.and_then(|key| self.frames(&vm, target, key, word > tag::ADDRESS)) {
                Some(frames) => named.extend(frames.iter().cloned().map(Item::Frame)),
                None => named.push(item),
            }
        }
        named
    }

    fn survey(&mut self, target: &mut Target) -> Survey {
        let Some(vm) = self.vm(target) else { return Survey::default() };
        self.check_compiled(&vm, target);
        self.surveys += 1;
        if self.surveys.is_multiple_of(REMEMBERED_ROUNDS) {
            self.named = FxHashMap::default();
        }
        let span = vm.heap(&mut target.memory);
        let heap = span
            .clone()
            .filter(|_| !self.has_given_heap)
            .and_then(|span| heap::open(&vm, &mut target.memory, span));
        self.has_given_heap |= heap.is_some();
        Survey {
            pools: span.into_iter().collect(),
            is_stale: std::mem::take(&mut self.is_stale),
            after_collection: vm.old_generation_bytes(&mut target.memory),
            heap,
        }
    }
}

/// Names some frames in a forged memory, and gives a heap there.
#[cfg(any(test, feature = "fuzzing"))]
pub fn forged(memory: &mut crate::host::Peek) -> Option<Box<dyn super::Heap>> {
    Vm::read(memory, &Tables::forged(), 0);
    let vm = Arc::new(Vm::forged(memory));
    for pc in (0x1000..0x10000).step_by(0x1008) {
        methods::interpreted(&vm, memory, pc, pc + 100);
        Blob::at(&vm, memory, pc)
            .map(|blob| (blob.rule(&vm, memory, pc, true), blob.frames(&vm, memory, pc)));
    }
    let _ = (vm.heap(memory), vm.old_generation_bytes(memory));
    heap::open(&vm, memory, Address(0)..Address(1 << 20))
}
