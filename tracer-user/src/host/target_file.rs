//! A regular file of a target's. One that only its owner can read is read from a private copy, which no FUSE daemon
//! can hold up or take away.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};

use anyhow::{Result, anyhow};
use nix::sys::statfs::{FUSE_SUPER_MAGIC, OVERLAYFS_SUPER_MAGIC, fstatfs};
use serde::{Deserialize, Serialize};

use super::owner::{Owner, is_denial};
use super::process::inode_in_maps;
use super::root::{open_regular, reopening_path};
use crate::lock;

const MAX_COPY_BYTES: u64 = 4 << 30;
/// One copy may take a quarter of the free space.
const FREE_SPACE_DIVISOR: u64 = 4;

/// A file's user, its stamp without the device, and its first bytes.
type Likeness = (u32, Stamp, Vec<u8>);

/// Each rank of a job mounts the image anew, and they all share one copy of each file.
static COPIES: Mutex<BTreeMap<Likeness, Weak<File>>> = Mutex::new(BTreeMap::new());

/// Tells a file from all others, and from what it was before a change.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Stamp {
    device: u64,
    pub inode: u64,
    pub bytes: u64,
    modified: (i64, i64),
}

impl Stamp {
    pub(super) fn of(file: &File) -> io::Result<Self> {
        let about = file.metadata()?;
        if !about.is_file() {
            return Err(io::Error::other("not a regular file"));
        }
        let modified = (about.mtime(), about.mtime_nsec());
        Ok(Self { device: about.dev(), inode: about.ino(), bytes: about.len(), modified })
    }
}

pub enum TargetFile {
    Open(File),
    Guarded(Guarded),
}

/// A file that only its owner can read.
pub struct Guarded {
    located: File,
    stamp: Stamp,
    owner: Arc<Owner>,
    /// Keeps the entry in `COPIES` alive.
    _copy: Option<Arc<File>>,
}

impl From<File> for TargetFile {
    fn from(file: File) -> Self {
        Self::Open(file)
    }
}

impl TargetFile {
    pub(super) fn open(located: File, owner: impl FnOnce() -> Option<Arc<Owner>>) -> io::Result<Self> {
        let direct = open_regular(&located);
        let owner = match &direct {
            // Root can open it through an overlay, but its page faults go to the FUSE mount beneath, and fail there
            // unless the mount's user namespace maps root.
            Ok(file) if may_be_on_fuse(file) => owner().filter(|owner| owner.has_own_namespace()),
            Err(error) if is_denial(error) => owner(),
            _ => None,
        };
        let Some(owner) = owner else { return direct.map(Self::Open) };
        Ok(Self::Guarded(Guarded { stamp: owner.stamp(&located)?, located, owner, _copy: None }))
    }

    pub fn stamp(&self) -> io::Result<Stamp> {
        match self {
            Self::Open(file) => Stamp::of(file),
            Self::Guarded(guarded) => Ok(guarded.stamp),
        }
    }

    /// `None` on FUSE itself, where `maps` agrees with the stamp.
    pub fn inode_in_maps(&self) -> Option<u64> {
        match self {
            Self::Open(file) => inode_in_maps(file),
            Self::Guarded(guarded) => inode_in_maps(&open_regular(&guarded.located).ok()?),
        }
    }

    pub fn starts_with(&self, prefix: &[u8]) -> bool {
        let start = match self {
            Self::Open(file) => {
                let mut start = vec![0; prefix.len()];
                file.read_exact_at(&mut start, 0).map(|()| start)
            }
            Self::Guarded(guarded) => guarded.owner.read(&guarded.located, &[]),
        };
        start.is_ok_and(|start| start.starts_with(prefix))
    }

    /// An ELF file that the tracer can map, and the original if that is a copy. `path` is for a warning.
    pub fn readable(self, path: &Path) -> Result<(File, Option<Guarded>)> {
        let guarded = match self {
            Self::Open(file) => return Ok((file, None)),
            Self::Guarded(guarded) => guarded,
        };
        let copy = guarded.shared_copy(path)?;
        Ok((copy.try_clone()?, Some(Guarded { _copy: Some(copy), ..guarded })))
    }
}

impl Guarded {
    fn shared_copy(&self, path: &Path) -> Result<Arc<File>> {
        let start = self.owner.read(&self.located, &[])?;
        anyhow::ensure!(start.starts_with(b"\x7fELF\x02"), "it is no 64-bit ELF file");
        let likeness = (self.owner.uid(), Stamp { device: 0, ..self.stamp }, start);
        if let Some(copy) = lock(&COPIES).get(&likeness).and_then(Weak::upgrade) {
            return Ok(copy);
        }
        // /tmp is often in memory.
        let folder =
            std::env::var_os("TMPDIR").filter(|it| !it.is_empty()).map_or("/var/tmp".into(), PathBuf::from);
        let copy = Arc::new(self.copy_into(&folder).map_err(|error| {
            let error = anyhow!(
                "cannot copy {} into {}, so its frames have no names: {}; if that folder is at fault, set TMPDIR to \
                 another",
                path.display(),
                folder.display(),
                crate::os_reason(&error)
            );
            log::warn!("{error}");
            error
        })?);
        let mut copies = lock(&COPIES);
        copies.retain(|_, copy| copy.strong_count() > 0);
        copies.insert(likeness, Arc::downgrade(&copy));
        Ok(copy)
    }

    /// The copy has no name, so nobody else can open it, and it goes with the tracer.
    fn copy_into(&self, folder: &Path) -> io::Result<File> {
        let copy = tempfile::tempfile_in(folder)?;
        let system = fstatfs(&copy)?;
        let free = system.blocks_available().saturating_mul(system.block_size() as u64);
        self.owner.copy(&self.located, &copy, MAX_COPY_BYTES.min(free / FREE_SPACE_DIVISOR))?;
        Ok(copy)
    }

    /// A mount that has gone leaves the copy as good as it was.
    pub fn is_unchanged(&self) -> bool {
        !self.owner.stamp(&self.located).is_ok_and(|stamp| stamp != self.stamp)
    }

    /// A path by which to put probes at `offsets`. The kernel reads those instructions as the tracer, which the mount
    /// refuses, unless they are in the page cache.
    pub fn handle(&self, offsets: &[u64]) -> PathBuf {
        if let Err(error) = self.owner.read(&self.located, offsets) {
            log::debug!("cannot read the instructions to probe: {error}");
        }
        reopening_path(&self.located)
    }
}

/// An overlay does not tell what lies beneath it, but passes `FIEMAP` down, which local disks know and FUSE does not.
fn may_be_on_fuse(file: &File) -> bool {
    const FS_IOC_FIEMAP: libc::Ioctl = 0xc020_660b_u32 as libc::Ioctl;
    let has_extents = || {
        // A `struct fiemap` that asks how many extents the first byte has.
        let mut request: [u64; 4] = [0, 1, 0, 0];
        // SAFETY: with no room for extents, the kernel touches only these 32 bytes.
        unsafe { libc::ioctl(file.as_raw_fd(), FS_IOC_FIEMAP, request.as_mut_ptr()) == 0 }
    };
    match fstatfs(file).map(|system| system.filesystem_type()) {
        Ok(OVERLAYFS_SUPER_MAGIC) => !has_extents(),
        Ok(sort) => sort == FUSE_SUPER_MAGIC,
        Err(error) => is_denial(&error.into()),
    }
}
