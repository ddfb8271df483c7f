//! CPython. The probes walk its frames and send its code objects; here they get names and their places among the
//! native frames.

mod build;
mod lines;

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use tracer_ebpf::python::{Layout, Word, part};
use tracer_ebpf::unwind::tag;

use super::{Runtime, Starter, Survey, Target};
use crate::ledger::RuntimeInfo;
use crate::stacks::{Frame, Item, Language, Module, Placed};
use build::Build;

/// A program that compiles code without end would otherwise fill the collector.
const MAX_CODE_BYTES: usize = 32 << 20;

pub fn detect(module: &Module) -> Option<Starter> {
    let build = Arc::new(Build::of(module)?);
    Some(Box::new(move |placed: Placed| {
        Box::new(Python {
            build: Arc::clone(&build),
            bias: placed.bias,
            codes: FxHashMap::default(),
            code_bytes: 0,
        })
    }))
}

struct Python {
    build: Arc<Build>,
    bias: u64,
    codes: FxHashMap<u64, Code>,
    code_bytes: usize,
}

#[derive(Default)]
struct Code {
    name: String,
    file: String,
    first_line: u32,
    lines: Vec<u8>,
}

fn decode(width: u16, bytes: &[u8]) -> String {
    let character =
        |unit: &[u8]| char::from_u32(unit.iter().rev().fold(0, |code, byte| code << 8 | u32::from(*byte)));
    bytes
        .chunks(width.clamp(1, 4).into())
        .map(|unit| character(unit).unwrap_or(char::REPLACEMENT_CHARACTER))
        .collect()
}

impl Python {
    fn frame(&self, word: Word) -> Option<Frame> {
        let Some(code) = self.codes.get(&word.id()) else {
            return (word.id() != 0).then(|| Language::Python.frame("[unknown]".into(), None, None));
        };
        let line = lines::line(self.build.minor, &code.lines, code.first_line, word.number());
        // The interpreter puts a frame of its own under an `__init__`, which no traceback shows.
        (line.is_some() || code.file != code.name)
            .then(|| Language::Python.frame(code.name.clone(), Some(code.file.clone()), line))
    }
}

impl Runtime for Python {
    fn info(&self) -> Option<RuntimeInfo> {
        Some(RuntimeInfo::new("Python", self.build.version.clone(), self.build.layout.is_some()))
    }

    fn python_layout(&self) -> Option<Layout> {
        self.build
            .layout
            .map(|layout| Layout { interpreters: layout.interpreters.wrapping_add(self.bias), ..layout })
    }

    fn learn(&mut self, flags: u16, word: u64, bytes: &[u8]) {
        let (code, number) = (self.codes.entry(Word(word).id()).or_default(), Word(word).number());
        self.code_bytes += bytes.len() + size_of::<Code>();
        match flags & 0xff {
            part::NAME => (code.name, code.first_line) = (decode(flags >> 8, bytes), number),
            part::FILE => code.file = decode(flags >> 8, bytes),
            // Two threads can send the same table at once.
            _ if number as usize == code.lines.len() => code.lines.extend(bytes),
            _ => {}
        }
    }

    fn name(&mut self, _: &mut Target, stack: Vec<Item>, is_rooted: &mut bool) -> Vec<Item> {
        let python_word = |item: &Item| match item {
            Item::Word(word) if word & tag::PYTHON != 0 => Some(Word(*word)),
            _ => None,
        };
        let words: Vec<Word> = stack.iter().filter_map(python_word).collect();
        let native: Vec<Item> = stack.into_iter().filter(|item| python_word(item).is_none()).collect();
        *is_rooted &= words.len() < tracer_ebpf::python::MAX_FRAMES;
        let frames = |call: &[Word]| call.iter().filter_map(|word| self.frame(*word)).collect();
        let calls = words.split_inclusive(|word| word.is_entry()).map(frames).collect();
        let is_loop =
            |pc: u64| self.build.evaluator.iter().any(|part| part.contains(&pc.wrapping_sub(self.bias)));
        interleave(native, calls, is_loop, *is_rooted)
    }

    fn is_pool(&self, length: u64, flags: i32) -> bool {
        // The arenas of pymalloc before and after 3.10, and those of the mimalloc in builds without the GIL.
        [256 << 10, 1 << 20].contains(&length) || flags & libc::MAP_NORESERVE != 0
    }

    fn survey(&mut self, _: &mut Target) -> Survey {
        let is_stale = self.code_bytes > MAX_CODE_BYTES;
        if is_stale {
            (self.codes, self.code_bytes) = (FxHashMap::default(), 0);
        }
        Survey { is_stale, ..Survey::default() }
    }
}

/// Puts the frames of each call of the interpreter's loop just inside that call's native frame.
fn interleave(
    native: Vec<Item>,
    mut calls: VecDeque<Vec<Frame>>,
    is_loop: impl Fn(u64) -> bool,
    is_rooted: bool,
) -> Vec<Item> {
    let is_loop = |item: &Item| matches!(item, Item::Word(pc) if is_loop(*pc));
    let mut loops_left = native.iter().filter(|item| is_loop(item)).count();
    let mut stack = Vec::with_capacity(native.len() + calls.len());
    for item in native {
        if is_loop(&item) {
            loops_left -= 1;
            // Both lists end at the root. The innermost call may not have its frame yet, or may be gone from its own.
            let count = if is_rooted { calls.len().saturating_sub(loops_left) } else { calls.len().min(1) };
            stack.extend(calls.drain(..count).flatten().map(Item::Frame));
        }
        stack.push(item);
    }
    stack.extend(calls.into_iter().flatten().map(Item::Frame));
    stack
}

#[cfg(any(test, feature = "fuzzing"))]
pub fn fuzz(bytes: &[u8]) {
    for minor in 9..12 {
        let build = Build { version: String::new(), minor, layout: None, evaluator: Vec::new() };
        let mut python = Python { build: build.into(), bias: 0, codes: FxHashMap::default(), code_bytes: 0 };
        for (head, rest) in bytes.split(|byte| *byte == b'\n').filter_map(<[u8]>::split_first_chunk::<10>) {
            let word = bytemuck::pod_read_unaligned(&head[2..]);
            python.learn(bytemuck::pod_read_unaligned(&head[..2]), word, rest);
            python.frame(Word(word));
        }
        lines::line(minor, bytes, 1, 40);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Address 0 is the loop, and each letter a frame.
    fn joined(native: &[u64], calls: &[&str], is_rooted: bool) -> String {
        let frames =
            |call: &&str| call.chars().map(|name| Language::Python.frame(name.into(), None, None)).collect();
        let native = native.iter().copied().map(Item::Word).collect();
        let show = |item| match item {
            Item::Word(pc) => pc.to_string(),
            Item::Frame(frame) => frame.function,
        };
        interleave(native, calls.iter().map(frames).collect(), |pc| pc == 0, is_rooted)
            .into_iter()
            .map(show)
            .collect()
    }

    #[test]
    fn each_call_of_the_loop_gets_its_frames() {
        assert_eq!(joined(&[1, 0, 2, 0, 3], &["ab", "c"], true), "1ab02c03");
    }

    #[test]
    fn a_loop_that_has_no_frame_yet_takes_none_of_its_callers() {
        assert_eq!(joined(&[0, 2, 0, 3], &["c"], true), "02c03");
    }

    #[test]
    fn a_cut_native_stack_loses_no_python_frame() {
        assert_eq!(joined(&[1, 0, 2], &["a", "b", "c"], false), "1a02bc");
    }

    #[test]
    fn strings_of_each_width_are_decoded() {
        assert_eq!(
            [decode(1, b"caf\xe9"), decode(2, &[0xb1, 3]), decode(4, &[0x0d, 0xf4, 1, 0])],
            ["café", "α", "🐍"]
        );
    }
}
