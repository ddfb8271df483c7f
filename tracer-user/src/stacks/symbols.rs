//! Names the frames of a stack: function, file and line, with inlined calls expanded.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::helper::{self, Call, Helper};
use super::table::Place;
use super::{Module, RawStack, debug_file, ownership};
use crate::host::reopening_path;
use crate::runtimes;

/// Cuts a name or a path from a target to the most that is kept.
pub(super) fn short(text: &str) -> String {
    const MAX_CHARACTERS: usize = 4096;
    text[..text.char_indices().nth(MAX_CHARACTERS).map_or(text.len(), |(end, _)| end)].into()
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Frame {
    /// `module+0xoffset` where there is no name.
    pub function: String,
    pub file: Option<String>,
    pub line: Option<u32>,
    /// The module's file name, or a language.
    pub module: Option<String>,
    /// The module's directory.
    pub module_directory: Option<String>,
    /// The compiler merged this call into the next frame.
    pub inlined: bool,
    /// The module came with a package environment or a language's distribution.
    #[serde(default)]
    pub installed: bool,
}

/// Innermost frame first.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NamedStack {
    pub frames: Vec<Arc<Frame>>,
    /// The outer frames are missing.
    pub is_cut: bool,
}

pub struct Symbols {
    helper: Helper,
    debug_directories: Vec<PathBuf>,
    known: FxHashMap<*const Module, Known>,
    /// The places keep their modules alive, and so the keys of `known` unique.
    named: FxHashMap<Arc<Place>, Vec<Arc<Frame>>>,
}

struct Known {
    _debug_file: Option<File>,
    is_installed: bool,
    /// Files to look in, the best first, each with whether to read its DWARF. One that fails is dropped.
    sources: Vec<(PathBuf, bool)>,
}

impl Known {
    fn of(module: &Module, debug_directories: &[PathBuf]) -> Self {
        let debug_file = debug_file::find(module, debug_directories);
        let with_dwarf =
            debug_file.iter().chain([&module.file]).filter(|file| !debug_file::leads_astray(file));
        let sources = with_dwarf.map(|file| (reopening_path(file), true));
        // Damaged debug information still leaves the symbol table.
        let sources = sources.chain([(reopening_path(&module.file), false)]).collect();
        Self { _debug_file: debug_file, is_installed: ownership::is_installed(module), sources }
    }

    fn calls(
        &mut self,
        helper: &mut Helper,
        module: &Module,
        addresses: &[u64],
    ) -> FxHashMap<u64, Vec<Call>> {
        if !self.sources.is_empty() && !module.is_unchanged() {
            log::warn!("{} has been overwritten, so its frames have no names", module.path.display());
            self.sources.clear();
        }
        let mut found = FxHashMap::default();
        self.sources.retain(|(path, with_dwarf)| {
            let unnamed: Vec<u64> =
                addresses.iter().copied().filter(|address| !found.contains_key(address)).collect();
            let asked = unnamed.chunks(helper::MAX_ADDRESSES).try_for_each(|addresses| {
                let answer = helper.ask(path, *with_dwarf, addresses)?;
                found.extend(addresses.iter().copied().zip(answer).filter(|(_, calls)| !calls.is_empty()));
                anyhow::Ok(())
            });
            let tell = |error: &anyhow::Error| {
                let what = if *with_dwarf { "lines" } else { "names" };
                log::warn!(
                    "the {what} in {} are damaged or too large to read; rebuild it",
                    module.path.display()
                );
                log::debug!("{error}");
            };
            asked.inspect_err(tell).is_ok()
        });
        found
    }
}

impl Symbols {
    pub fn new(debug_directories: Vec<PathBuf>) -> Self {
        Self {
            helper: Helper::default(),
            debug_directories,
            known: FxHashMap::default(),
            named: FxHashMap::default(),
        }
    }

    /// Gives the names in the order of `stacks`. Many stacks at once take far fewer requests to the helper.
    pub fn name(&mut self, stacks: &[Arc<RawStack>]) -> Vec<NamedStack> {
        let mut wanted: FxHashMap<*const Module, (&Module, Vec<_>)> = FxHashMap::default();
        for place in stacks.iter().flat_map(|stack| &stack.places) {
            if self.named.contains_key(place) {
                continue;
            }
            let frame = match &**place {
                Place::Named(frame) => Some(frame.clone()),
                Place::Anonymous(address) => {
                    Some(Frame { function: format!("[anonymous]+{address:#x}"), ..Frame::default() })
                }
                Place::InModule(module, address) => {
                    wanted
                        .entry(Arc::as_ptr(&module.0))
                        .or_insert((&module.0, Vec::new()))
                        .1
                        .push((place, *address));
                    None
                }
            };
            self.named.insert(Arc::clone(place), Vec::from_iter(frame.map(Arc::new)));
        }
        wanted.into_values().for_each(|(module, places)| self.look_up(module, &places));
        let named = |stack: &Arc<RawStack>| NamedStack {
            frames: stack.places.iter().flat_map(|place| &self.named[place]).cloned().collect(),
            is_cut: stack.is_cut,
        };
        stacks.iter().map(named).collect()
    }

    fn look_up(&mut self, module: &Module, places: &[(&Arc<Place>, u64)]) {
        let known = self.known.entry(module).or_insert_with(|| Known::of(module, &self.debug_directories));
        let addresses: Vec<u64> = places.iter().map(|(_, address)| *address).collect();
        let mut found = known.calls(&mut self.helper, module, &addresses);
        for (place, address) in places {
            let unnamed =
                || vec![Call { function: format!("{}+{address:#x}", module.name()), file: None, line: None }];
            let calls = found.remove(address).unwrap_or_else(unnamed);
            let outermost = calls.len() - 1;
            let frames = calls.into_iter().enumerate().map(|(depth, Call { function, file, line })| Frame {
                function,
                file,
                line,
                module: Some(module.name()),
                module_directory: module.path.parent().map(|folder| folder.to_string_lossy().into()),
                inlined: depth < outermost,
                installed: known.is_installed,
            });
            self.named.insert(
                Arc::clone(place),
                runtimes::tidy(frames.collect()).into_iter().map(Arc::new).collect(),
            );
        }
    }

    pub fn helper_bytes(&self) -> u64 {
        self.helper.bytes()
    }
}
