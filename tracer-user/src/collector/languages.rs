//! Runs the language runtimes of one process: asks them to unwind and name its frames, and what their heaps hold.

use std::cell::OnceCell;

use tracer_ebpf::tables::Runtimes;
use tracer_ebpf::unwind::{INTERRUPTED, Rule, tag};

use super::code::Code;
use super::modules::Modules;
use crate::host::{Fetch, Memory, PageBytes, Pages, Peek, Process};
use crate::ids::{Address, Pid};
use crate::ledger::Census;
use crate::probes::Probes;
use crate::runtimes::{self, Runtime, Target, Watch, Watcher};
use crate::stacks::Item;

const CACHED_PAGES: usize = 128;

/// Most processes have no runtime, and never need it opened.
struct LazyMemory(Process, OnceCell<Option<Memory>>);

impl Pages for LazyMemory {
    fn read_page(&self, start: Address, fetch: Fetch, into: &mut PageBytes) -> bool {
        let memory = self.1.get_or_init(|| Memory::open(Process::find(self.0.pid)?).ok());
        memory.as_ref().is_some_and(|memory| memory.read_page(start, fetch, into))
    }
}

pub struct Languages {
    /// The key under which the probes find what they need. A forked child has its parent's.
    pub lineage: u32,
    /// One for each of the code's runtimes, in the same order.
    started: Vec<Box<dyn Runtime>>,
    fallback: Box<dyn Runtime>,
    memory: LazyMemory,
    watch: Option<Watch>,
}

fn target<'a>(memory: &'a LazyMemory, code: &'a mut Code) -> Target<'a> {
    let Code { root, map, .. } = code;
    Target { process: memory.0, root, memory: Peek::new(memory, CACHED_PAGES, Fetch::Metadata), code: map }
}

impl Languages {
    pub fn new(pid: Pid, lineage: u32) -> Self {
        let memory = LazyMemory(Process { pid, live_thread: pid }, OnceCell::new());
        Self { lineage, started: Vec::new(), fallback: runtimes::fallback(), memory, watch: None }
    }

    /// Starts the runtimes that the process has mapped since the last call, and tells whether there were any.
    pub fn start(&mut self, code: &Code) -> bool {
        let new = &code.runtimes[self.started.len()..];
        self.started
            .extend(new.iter().filter_map(|(binary, placed)| Some(binary.runtime.as_ref()?(placed.clone()))));
        !new.is_empty()
    }

    /// Starts the new runtimes, and tells the probes if there are any.
    pub fn catch_up(&mut self, code: &Code, probes: &mut Probes) {
        if self.start(code) {
            self.tell(probes);
        }
    }

    /// It also makes the probes forget every rule and stack of the lineage.
    pub fn tell(&self, probes: &mut Probes) {
        let python = self.started.iter().find_map(|runtime| runtime.python_layout()).unwrap_or_default();
        probes.set_runtimes(self.lineage, Runtimes { salt: crate::random::word(), python });
    }

    pub fn learn(&mut self, flags: u16, word: u64, bytes: &[u8]) {
        self.started.iter_mut().for_each(|runtime| runtime.learn(flags, word, bytes));
    }

    pub fn is_pool(&self, runtime: usize, length: u64, flags: i32) -> bool {
        self.started.get(runtime).is_some_and(|runtime| runtime.is_pool(length, flags))
    }

    pub fn rule(&mut self, code: &mut Code, modules: &mut Modules, pc: u64) -> Rule {
        let (pc, is_interrupted) = (pc & !INTERRUPTED, pc & INTERRUPTED != 0);
        if code.map.find(Address(pc)).is_none() {
            let mut target = target(&self.memory, code);
            let mut runtimes = self.started.iter_mut();
            if let Some(rule) = runtimes.find_map(|runtime| runtime.rule(&mut target, pc, is_interrupted)) {
                return rule;
            }
            code.look_again(modules);
        }
        if code.map.find(Address(pc)).is_none_or(|(module, address)| !module.has_call_frames_at(address))
            && let Some(rule) = self.fallback.rule(&mut target(&self.memory, code), pc, is_interrupted)
        {
            return rule;
        }
        let place = code.map.find(Address(pc));
        place.map_or(Rule::of_kind(Rule::CUT), |(module, address)| module.rule(address, is_interrupted))
    }

    pub fn name(&mut self, code: &mut Code, words: &[u64], is_rooted: &mut bool) -> Vec<Item> {
        let mut target = target(&self.memory, code);
        let mut stack = words.iter().copied().map(Item::Word).collect();
        for runtime in self.started.iter_mut().chain([&mut self.fallback]) {
            stack = runtime.name(&mut target, stack, is_rooted);
        }
        stack.retain(|item| !matches!(item, Item::Word(word) if *word > tag::ADDRESS));
        stack
    }

    /// Adds to a census what the runtimes know.
    pub fn survey(
        &mut self,
        code: &mut Code,
        census: &mut Census,
        watcher: &mut Watcher,
        probes: &mut Probes,
    ) {
        self.memory.1.get().into_iter().flatten().for_each(Memory::refresh);
        let (mut target, mut is_stale) = (target(&self.memory, code), false);
        for runtime in self.started.iter_mut().chain([&mut self.fallback]) {
            let survey = runtime.survey(&mut target);
            is_stale |= survey.is_stale;
            census.pools.extend(survey.pools);
            census.context.runtimes.extend(runtime.info());
            census.context.after_collection = census.context.after_collection.or(survey.after_collection);
            if let Some(heap) = survey.heap.filter(|_| self.watch.is_none()) {
                self.watch = Memory::open(target.process).ok().map(|memory| watcher.watch(heap, memory));
            }
        }
        if let Some((reachable, pages)) = self.watch.as_ref().and_then(Watch::latest) {
            (census.context.reachable, census.reachable_pages) = (Some(reachable), pages);
        }
        if is_stale {
            self.tell(probes);
        }
    }
}
