//! Opens each mapped file once, however many processes map it.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use crate::allocator::{self, Allocator, Custom, EntryPoint};
use crate::host::{self, Root};
use crate::runtimes::{self, Starter};
use crate::stacks::Module;

/// A module, with what it means for tracing.
pub struct Binary {
    pub module: Arc<Module>,
    /// As `maps` shows it, if it has an allocator.
    pub inode: Option<u64>,
    pub allocator: Option<Allocator>,
    pub runtime: Option<Starter>,
    pub is_go: bool,
}

impl Binary {
    pub fn entry_points(&self) -> &[EntryPoint] {
        self.allocator.as_ref().map_or(&[], |allocator| &allocator.entry_points)
    }
}

pub struct Modules {
    customs: Vec<Custom>,
    /// By device, inode and time of change.
    files: FxHashMap<(u64, u64, i64, i64), Option<Arc<Binary>>>,
    vdso: Option<File>,
    swept: Instant,
}

impl Modules {
    pub fn new(customs: Vec<Custom>) -> Self {
        Self { customs, files: FxHashMap::default(), vdso: None, swept: Instant::now() }
    }

    /// The allocators that the user has named, and that no module has had so far.
    pub fn unmatched(&self) -> impl Iterator<Item = &Custom> {
        self.customs.iter().filter(|custom| {
            !self.files.values().flatten().any(|binary| {
                let has_prefix =
                    binary.allocator.as_ref().is_some_and(|found| found.prefixes.contains(&custom.prefix));
                has_prefix && binary.module.name().contains(&custom.library)
            })
        })
    }

    pub fn open(&mut self, file: File, path: &Path, root: &Arc<Root>) -> Option<Arc<Binary>> {
        let about = file.metadata().ok()?;
        let entry = self.files.entry((about.dev(), about.ino(), about.mtime(), about.mtime_nsec()));
        let binary = entry.or_insert_with(|| {
            let copy = file.try_clone().ok()?;
            let module = Module::open(file, path, Arc::clone(root));
            let module =
                module.inspect_err(|error| log::debug!("cannot read {}: {error}", path.display())).ok()?;
            let allocator = Allocator::of(&module, &self.customs);
            Some(Arc::new(Binary {
                inode: allocator.as_ref().map(|_| host::inode_in_maps(&copy).unwrap_or(about.ino())),
                allocator,
                runtime: runtimes::detect(&module),
                is_go: allocator::is_go(&module),
                module: Arc::new(module),
            }))
        });
        binary.clone()
    }

    /// Closes the files that no process has mapped and no stack runs through. An open file keeps its space after it is
    /// deleted, and keeps its file system from being unmounted.
    pub fn close_unused(&mut self) {
        /// The next command of a script is likely to map them again.
        const PAUSE: Duration = Duration::from_secs(10);
        if self.swept.elapsed() > PAUSE {
            let is_used =
                |binary: &Arc<Binary>| Arc::strong_count(binary) + Arc::strong_count(&binary.module) > 2;
            self.files.retain(|_, binary| binary.as_ref().is_some_and(is_used));
            self.swept = Instant::now();
        }
    }

    pub fn vdso(&mut self, root: &Arc<Root>) -> Option<Arc<Binary>> {
        self.vdso = self.vdso.take().or_else(host::own_vdso);
        self.open(self.vdso.as_ref()?.try_clone().ok()?, Path::new("[vdso]"), root)
    }
}
