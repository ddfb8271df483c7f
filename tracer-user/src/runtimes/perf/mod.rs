//! The two files in which a JIT can describe its code for `perf`: a map of names, and a jitdump with lines.

mod jitdump;

use std::fs::File;
use std::io::{Read, Seek};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rangemap::{RangeMap, RangeSet};
use tracer_ebpf::unwind::Rule;

use super::{Runtime, Survey, Target};
use crate::ids::Address;
use crate::ledger::RuntimeInfo;
use crate::stacks::{Frame, Item, Language};

/// A process that has neither file must not be searched for them at every unknown address.
const SEARCH_PAUSE: Duration = Duration::from_millis(500);
const MAX_FILE_BYTES: u64 = 256 << 20;
/// A file is read in parts of this size, and given up at a longer line or record.
const PART_BYTES: u64 = 8 << 20;
const MAX_FUNCTIONS: usize = 2 << 20;

#[derive(Debug, Default, PartialEq, Eq)]
struct Function {
    start: u64,
    length: u64,
    name: String,
    /// From each address on, the file and the line.
    lines: Vec<(u64, Arc<str>, u32)>,
}

/// A file that is still being written.
struct Log {
    file: File,
    unparsed: Vec<u8>,
    /// Missing for a map.
    jitdump: Option<jitdump::Parser>,
}

#[derive(Default)]
pub struct Perf {
    log: Option<Log>,
    searched: Option<Instant>,
    functions: RangeMap<u64, Arc<Function>>,
    /// The code that has been named.
    used: RangeSet<u64>,
    is_stale: bool,
}

impl Log {
    fn find(target: &Target) -> Option<Self> {
        let pid = target.process.own_pid()?;
        // A JIT maps its dump so that `perf` sees where it is.
        let dump_name = format!("jit-{pid}.dump");
        let mappings = target.process.mappings().unwrap_or_default();
        let dump = mappings.into_iter().map(|mapping| mapping.path).find(|path| path.ends_with(&dump_name));
        let uid = target.process.uid()?;
        let open = |path: &Path| target.root.open_owned(path, uid).ok();
        if let Some(file) = dump.as_deref().and_then(open) {
            return Some(Self { file, unparsed: Vec::new(), jitdump: Some(jitdump::Parser::default()) });
        }
        // An earlier process with the same pid may have left its map.
        let file = open(&PathBuf::from(format!("/tmp/perf-{pid}.map")))?;
        (file.metadata().ok()?.modified().ok()? + Duration::from_millis(50) >= target.process.started()?)
            .then_some(())?;
        Some(Self { file, unparsed: Vec::new(), jitdump: None })
    }

    /// `None` when there is no more for now.
    fn news(&mut self) -> Option<Vec<Function>> {
        (self.unparsed.len() as u64 <= PART_BYTES).then_some(())?;
        let room = self.file.stream_position().map_or(0, |position| MAX_FILE_BYTES.saturating_sub(position));
        (&self.file)
            .take(room.min(PART_BYTES))
            .read_to_end(&mut self.unparsed)
            .ok()
            .filter(|count| *count > 0)?;
        let (functions, parsed) = match &mut self.jitdump {
            Some(parser) => parser.parse(&self.unparsed),
            None => parse_map(&self.unparsed),
        };
        self.unparsed = self.unparsed[parsed..].to_vec();
        Some(functions)
    }
}

/// Lines of an address, a length and a name. It also gives how many bytes were in whole lines.
fn parse_map(bytes: &[u8]) -> (Vec<Function>, usize) {
    let whole = bytes.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1);
    let function = |line: &str| {
        let mut parts = line.splitn(3, ' ');
        let mut number = || u64::from_str_radix(parts.next()?.trim_start_matches("0x"), 16).ok();
        let (start, length) = (number()?, number()?);
        Some(Function { start, length, name: parts.next()?.trim().to_owned(), lines: Vec::new() })
    };
    (String::from_utf8_lossy(&bytes[..whole]).lines().filter_map(function).collect(), whole)
}

/// Parts a name from its place. That of an accessor has two words, as in `get size`.
fn split_name(text: &str) -> Option<(&str, &str)> {
    let (name, place) = text.split_once(' ')?;
    match place
        .split_once(' ')
        .filter(|(word, _)| ["get", "set"].contains(&name) && !word.contains(['/', ':']))
    {
        Some((word, place)) => Some((&text[..name.len() + 1 + word.len()], place)),
        None => Some((name, place)),
    }
}

impl Function {
    /// V8 writes `JS:*name file:line:column`, with a sign for the tier. That line is where the function starts.
    fn frame(&self, pc: u64) -> Frame {
        let script = self
            .name
            .split_once(':')
            .filter(|(sort, _)| ["JS", "LazyCompile", "Function", "Script", "Eval"].contains(sort));
        let (name, file) = match script
            .and_then(|(_, rest)| split_name(rest.trim_start_matches(['*', '~', '^', '+', '\''])))
        {
            Some((name, place)) => {
                (if name.is_empty() { "(anonymous)" } else { name }, place.rsplitn(3, ':').last())
            }
            None => (self.name.as_str(), None),
        };
        let line = self.lines[..self.lines.partition_point(|(start, ..)| *start <= pc)].last();
        let file = line.map(|(_, file, _)| &**file).or(file).map(str::to_owned);
        Language::Jit.frame(name.into(), file, line.map(|(.., line)| *line))
    }
}

impl Perf {
    fn catch_up(&mut self, target: &Target) {
        if self.log.is_none() && self.searched.is_none_or(|time| time.elapsed() > SEARCH_PAUSE) {
            (self.log, self.searched) = (Log::find(target), Some(Instant::now()));
        }
        for function in std::iter::from_fn(|| self.log.as_mut()?.news()).flatten() {
            let addresses = function.start..function.start.saturating_add(function.length);
            if !addresses.is_empty() && self.functions.len() < MAX_FUNCTIONS {
                self.is_stale |= self.used.overlaps(&addresses);
                self.functions.insert(addresses, Arc::new(function));
            }
        }
    }

    /// Code that a file has is the JIT's only if it lacks call frames, as V8's builtins do.
    fn function(&mut self, target: &Target, pc: u64) -> Option<Arc<Function>> {
        let (addresses, function) = self.functions.get_key_value(&pc)?;
        target
            .code
            .find(Address(pc))
            .is_none_or(|(module, address)| !module.has_call_frames_at(address))
            .then_some(())?;
        self.used.insert(addresses.clone());
        Some(Arc::clone(function))
    }
}

impl Runtime for Perf {
    fn info(&self) -> Option<RuntimeInfo> {
        let name = if self.log.as_ref()?.jitdump.is_some() { "jitdump" } else { "perf map" };
        Some(RuntimeInfo::new(name, String::new(), true))
    }

    fn rule(&mut self, target: &mut Target, pc: u64, _: bool) -> Option<Rule> {
        self.catch_up(target);
        let Some(function) = self.function(target, pc) else {
            // The JIT may not have flushed this function's entry yet.
            (self.log.is_some() && target.code.find(Address(pc)).is_none()).then_some(())?;
            self.used.insert(pc..pc.checked_add(1)?);
            return Some(Rule::with_frame_pointer(Rule::FROM_BP));
        };
        // CPython's trampolines have no frame pointer before 3.13, and are short enough to follow.
        let followed = || {
            let code = target.memory.bytes(function.start, function.length.min(256))?;
            crate::arch::epilogue::rule(&code, (pc - function.start + 1) as usize, false)
        };
        function
            .name
            .starts_with("py::")
            .then(followed)
            .flatten()
            .or(Some(Rule::with_frame_pointer(Rule::FROM_BP)))
    }

    fn name(&mut self, target: &mut Target, stack: Vec<Item>, _: &mut bool) -> Vec<Item> {
        if self.log.is_none() {
            return stack;
        }
        self.catch_up(target);
        let name = |item| match item {
            Item::Word(pc) => match self.function(target, pc) {
                // The probes have already found the Python frame that it stands for.
                Some(function) if function.name.starts_with("py::") => None,
                Some(function) => Some(Item::Frame(function.frame(pc))),
                None => Some(item),
            },
            named => Some(named),
        };
        stack.into_iter().filter_map(name).collect()
    }

    fn survey(&mut self, target: &mut Target) -> Survey {
        if self.log.is_some() {
            self.catch_up(target);
        }
        if self.is_stale {
            self.used.clear();
        }
        Survey { is_stale: std::mem::take(&mut self.is_stale), ..Survey::default() }
    }
}

#[cfg(any(test, feature = "fuzzing"))]
pub fn fuzz(bytes: &[u8]) {
    let functions = parse_map(bytes).0.into_iter().chain(jitdump::Parser::default().parse(bytes).0);
    functions.for_each(|function| _ = function.frame(function.start));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_huge_name_or_path_is_cut() {
        let long = "é".repeat(100_000);
        let frame = parse_map(format!("10 10 JS:{long} {long}:1:1\n").as_bytes()).0[0].frame(16);
        assert_eq!([frame.function, frame.file.unwrap()].map(|text| text.chars().count()), [4096; 2]);
    }

    #[test]
    fn a_huge_file_without_lines_is_given_up() {
        let file = tempfile::tempfile().unwrap();
        file.set_len(1 << 40).unwrap();
        let mut log = Log { file, unparsed: Vec::new(), jitdump: None };
        assert_eq!(
            std::iter::from_fn(|| log.news()).map(|functions| functions.len()).collect::<Vec<_>>(),
            [0, 0]
        );
    }

    #[test]
    fn an_accessor_is_told_from_a_function_called_get() {
        assert_eq!(split_name("get size /app/a.js:3:5"), Some(("get size", "/app/a.js:3:5")));
        assert_eq!(split_name("get /my app/a.js:3:5"), Some(("get", "/my app/a.js:3:5")));
    }

    #[test]
    fn a_map_is_read_in_whole_lines_and_a_bad_one_is_skipped() {
        let text = b"0x1000 20 JS:*load /app/main.js:4:14\nnonsense\n2000 8 void [App] App::Run()\n3000 1";
        let (functions, parsed) = parse_map(text);
        let frames: Vec<_> = functions
            .iter()
            .map(|found| found.frame(found.start))
            .map(|frame| (frame.function, frame.file))
            .collect();
        assert_eq!(
            frames,
            [("load".into(), Some("/app/main.js".into())), ("void [App] App::Run()".into(), None)]
        );
        assert_eq!(&text[parsed..], b"3000 1");
    }
}
