//! Opens each mapped file once, however many processes map it.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use crate::allocator::{self, Allocator, Custom, ProbePoint};
use crate::host::{self, Root, Stamp, TargetFile};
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
    pub fn probe_points(&self) -> &[ProbePoint] {
        self.allocator.as_ref().map_or(&[], |allocator| &allocator.points)
    }
}

pub struct Modules {
    customs: Vec<Custom>,
    files: FxHashMap<Stamp, Option<Arc<Binary>>>,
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

    pub fn open(&mut self, file: TargetFile, path: &Path, root: &Arc<Root>) -> Option<Arc<Binary>> {
        let stamp = file.stamp().ok()?;
        let binary = self.files.entry(stamp).or_insert_with(|| {
            let inode = file.inode_in_maps().unwrap_or(stamp.inode);
            let module = Module::open(file, path, Arc::clone(root));
            let mut module =
                module.inspect_err(|error| log::debug!("cannot read {}: {error}", path.display())).ok()?;
            let allocator = Allocator::of(&module, &self.customs);
            let points = allocator.iter().flat_map(|allocator| &allocator.points);
            module.probed_offsets = points.map(|point| point.at.0).collect();
            Some(Arc::new(Binary {
                inode: allocator.as_ref().map(|_| inode),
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
        self.open(self.vdso.as_ref()?.try_clone().ok()?.into(), Path::new("[vdso]"), root)
    }
}
