//! Opens each mapped file once, however many processes map it.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::host::allocator::{self, EntryPoint};
use crate::host::{self, Root};
use crate::stacks::Module;

/// A module, with what it means for tracing.
pub struct Binary {
    pub module: Arc<Module>,
    pub inode: u64,
    /// Empty unless it has an allocator.
    pub entry_points: Vec<EntryPoint>,
    pub is_glibc: bool,
    pub is_go: bool,
}

#[derive(Default)]
pub struct Modules {
    /// By device, inode and time of change.
    files: FxHashMap<(u64, u64, i64, i64), Option<Arc<Binary>>>,
    vdso: Option<File>,
}

impl Modules {
    pub fn open(&mut self, file: File, path: &Path, root: &Arc<Root>) -> Option<Arc<Binary>> {
        let about = file.metadata().ok()?;
        let entry = self.files.entry((about.dev(), about.ino(), about.mtime(), about.mtime_nsec()));
        let binary = entry.or_insert_with(|| {
            let module = Module::open(file, path, Arc::clone(root));
            let module =
                module.inspect_err(|error| log::debug!("cannot read {}: {error}", path.display())).ok()?;
            let (entry_points, is_go) = (allocator::entry_points(&module), allocator::is_go(&module));
            let is_glibc = !entry_points.is_empty() && allocator::is_glibc(&module);
            Some(Arc::new(Binary {
                module: Arc::new(module),
                inode: about.ino(),
                entry_points,
                is_glibc,
                is_go,
            }))
        });
        binary.clone()
    }

    pub fn vdso(&mut self, root: &Arc<Root>) -> Option<Arc<Binary>> {
        self.vdso = self.vdso.take().or_else(host::own_vdso);
        self.open(self.vdso.as_ref()?.try_clone().ok()?, Path::new("[vdso]"), root)
    }
}
