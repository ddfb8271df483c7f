//! Names the frames of a stack: function, file and line, with inlined calls expanded.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use blazesym::symbolize::source::{Elf, Source};
use blazesym::symbolize::{CodeInfo, Input, Sym, Symbolizer};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::table::Place;
use super::{Module, RawStack, debug_file, ownership};
use crate::host::reopening_path;
use crate::runtimes;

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
    symbolizer: Symbolizer,
    debug_directories: Vec<PathBuf>,
    /// With whether the module is an installed one.
    debug_files: FxHashMap<*const Module, (Option<File>, bool)>,
    /// The places keep their modules alive, and so the keys of `debug_files` unique.
    named: FxHashMap<Arc<Place>, Vec<Arc<Frame>>>,
}

impl Symbols {
    pub fn new(debug_directories: Vec<PathBuf>) -> Self {
        let symbolizer = Symbolizer::builder().enable_auto_reload(false).build();
        Self { symbolizer, debug_directories, debug_files: FxHashMap::default(), named: FxHashMap::default() }
    }

    pub fn name(&mut self, stack: &RawStack) -> NamedStack {
        let mut frames = Vec::with_capacity(stack.places.len());
        for place in &stack.places {
            if !self.named.contains_key(place) {
                let named = self.frames_at(place).into_iter().map(Arc::new).collect();
                self.named.insert(Arc::clone(place), named);
            }
            frames.extend_from_slice(&self.named[place]);
        }
        NamedStack { frames, is_cut: stack.is_cut }
    }

    fn frames_at(&mut self, place: &Place) -> Vec<Frame> {
        let (module, address) = match place {
            Place::Named(frame) => return vec![frame.clone()],
            Place::Anonymous(address) => {
                return vec![Frame { function: format!("[anonymous]+{address:#x}"), ..Frame::default() }];
            }
            Place::InModule(module, address) => (&*module.0, *address),
        };
        let (_, installed) = *self.debug_files.entry(module).or_insert_with(|| {
            (debug_file::find(module, &self.debug_directories), ownership::is_installed(module))
        });
        let frame = |function: String, at: Option<&CodeInfo>, inlined| Frame {
            function,
            file: at.map(|at| at.to_path().to_string_lossy().into_owned()),
            line: at.and_then(|at| at.line).filter(|line| *line != 0),
            module: Some(module.name()),
            module_directory: module.path.parent().map(|folder| folder.to_string_lossy().into()),
            inlined,
            installed,
        };
        let Some(symbol) = self.look_up(address, module) else {
            return vec![frame(format!("{}+{address:#x}", module.name()), None, false)];
        };
        let inlined =
            symbol.inlined.iter().rev().map(|call| frame(tidy(&call.name), call.code_info.as_ref(), true));
        runtimes::tidy(
            inlined.chain([frame(tidy(&symbol.name), symbol.code_info.as_deref(), false)]).collect(),
        )
    }

    fn look_up(&self, address: u64, module: &Module) -> Option<Sym<'_>> {
        let (debug_file, _) = self.debug_files.get(&std::ptr::from_ref(module))?;
        // Damaged debug information still leaves the symbol table.
        let sources = debug_file.iter().map(|file| (reopening_path(file), true));
        sources.chain([(module.handle(), true), (module.handle(), false)]).find_map(|(path, debug_syms)| {
            let source = Source::Elf(Elf { debug_syms, ..Elf::new(path) });
            let symbol =
                self.symbolizer.symbolize_single(&source, Input::VirtOffset(address)).ok()?.into_sym()?;
            // A symbol without a size is merely the nearest one, which in a stripped file is a wrong name.
            let is_inside =
                symbol.size.is_some_and(|size| symbol.offset < size) || symbol.code_info.is_some();
            (is_inside && !symbol.name.is_empty()).then_some(symbol)
        })
    }
}

/// Drops what only the linker cares about: a symbol version, and glibc's prefix for internal aliases.
fn tidy(name: &str) -> String {
    let name = name.split_once('@').map_or(name, |(name, _)| name);
    name.strip_prefix("__GI_").unwrap_or(name).to_owned()
}
