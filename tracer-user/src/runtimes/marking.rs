//! Measures what is reachable in a collected heap, as its collector would, while the program runs on. A collection
//! may be hours away, and until then nothing in the process tells live objects from dead ones.

use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::host::{Peek, load};
use crate::ids::{Address, PAGE_SIZE};

/// A heap that takes longer, or has more objects waiting, or is spread wider, is not measured.
const LONGEST: Duration = Duration::from_secs(3);
const MAX_WAITING: usize = 2 << 20;
const MAX_AREAS: usize = 2048;
/// An area has a bit for each eight bytes.
const AREA_BYTES: u64 = 1 << 20;

pub trait Heap: Send {
    /// Reaches every root and all that follows from it, and gives `None` if the result cannot be trusted.
    fn mark(&mut self, memory: &mut Peek, marks: &mut Marks) -> Option<()>;

    /// Whether objects leave the pages that they were made on.
    fn moves_objects(&self) -> bool;
}

/// Objects that own native memory, which is freed once they have been collected.
#[derive(Clone, Copy, Default)]
pub struct Wrappers {
    pub live: u64,
    pub dead: u64,
}

pub struct Marks {
    areas: FxHashMap<u64, Box<[u64; AREA_BYTES as usize / 8 / 64]>>,
    waiting: Vec<u64>,
    deadline: Duration,
    steps: u64,
    /// It ran into a limit.
    pub is_cut: bool,
    pub bytes: u64,
    /// The part of `bytes` that the runtime got from `malloc`.
    pub block_bytes: u64,
    pub types: FxHashMap<String, u64>,
    /// By the variable or class through which the bytes were first reached.
    pub holders: FxHashMap<String, u64>,
    /// By class. Missing if they could not be counted this time.
    pub wrappers: Option<FxHashMap<String, Wrappers>>,
}

fn position(address: u64) -> (u64, usize, u64) {
    let bit = address % AREA_BYTES / 8;
    (address / AREA_BYTES, bit as usize / 64, 1 << (bit % 64))
}

impl Marks {
    pub fn new() -> Self {
        Self::within(LONGEST)
    }

    pub fn within(time: Duration) -> Self {
        Self {
            areas: FxHashMap::default(),
            waiting: Vec::new(),
            deadline: load::thread_time() + time,
            steps: 0,
            is_cut: false,
            bytes: 0,
            block_bytes: 0,
            types: FxHashMap::default(),
            holders: FxHashMap::default(),
            wrappers: None,
        }
    }

    /// Counts a step of work, and gives `None` once a limit is passed.
    pub fn step(&mut self) -> Option<()> {
        self.steps += 1;
        self.is_cut |= self.steps.is_multiple_of(4096)
            && (self.waiting.len() > MAX_WAITING
                || self.areas.len() > MAX_AREAS
                || load::thread_time() > self.deadline);
        (!self.is_cut).then_some(())
    }

    /// Marks an address, and tells whether that is news.
    pub fn mark(&mut self, address: u64) -> bool {
        let (area, index, bit) = position(address);
        let word = &mut self.areas.entry(area).or_insert_with(|| Box::new([0; _]))[index];
        std::mem::replace(word, *word | bit) & bit == 0
    }

    pub fn is_marked(&self, address: u64) -> bool {
        let (area, index, bit) = position(address);
        self.areas.get(&area).is_some_and(|words| words[index] & bit != 0)
    }

    /// The pages on which a marked object starts.
    pub fn pages(&self) -> FxHashSet<Address> {
        let pages = self.areas.iter().flat_map(|(area, words)| {
            (area * AREA_BYTES..).step_by(PAGE_SIZE as usize).zip(words.chunks(PAGE_SIZE as usize / 8 / 64))
        });
        pages
            .filter(|(_, words)| words.iter().any(|word| *word != 0))
            .map(|(start, _)| Address(start))
            .collect()
    }

    /// Has an object visited, unless it is null or has been.
    pub fn reach(&mut self, object: u64) {
        if object != 0 && self.mark(object) {
            self.waiting.push(object);
        }
    }

    /// Visits what has been reached, and all that `visit` reaches in turn, and gives the bytes that that adds.
    pub fn follow(&mut self, mut visit: impl FnMut(&mut Self, u64)) -> Option<u64> {
        let before = self.bytes;
        while let Some(object) = self.waiting.pop() {
            self.step()?;
            visit(self, object);
        }
        self.step().map(|()| self.bytes - before)
    }

    pub fn charge(&mut self, bytes: u64, holder: impl FnOnce() -> String) {
        /// Most holders are small and stay so, and their names need not be read.
        const WORTH_A_NAME: u64 = 16 << 10;
        if bytes >= WORTH_A_NAME {
            *self.holders.entry(holder()).or_default() += bytes;
        }
    }
}

/// The words of the resident pages from `start` up, to the first gap or `most` bytes.
pub fn stack_words(memory: &mut Peek, start: u64, most: u64) -> Vec<u64> {
    let (mut words, mut at) = (Vec::new(), start & !7);
    while at - (start & !7) < most
        && let Some(bytes) = memory.rest_of_page(at)
    {
        words.extend(bytes.chunks_exact(8).map(bytemuck::pod_read_unaligned::<u64>));
        at += bytes.len() as u64;
    }
    words
}
