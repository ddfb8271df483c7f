//! Opens files by the paths that a target uses for them.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nix::fcntl::{FcntlArg, OFlag, OpenHow, ResolveFlag, fcntl, openat2};

use super::owner::{Owner, is_denial};
use super::{Process, TargetFile};
use crate::ids::Pid;

/// A process's root directory. It stays usable after the process has ended.
pub struct Root {
    folder: File,
    /// For paths on which the tracer is turned away.
    owner: Option<Arc<Owner>>,
}

impl Root {
    pub fn of(pid: Pid) -> io::Result<Self> {
        let process = Process { pid, live_thread: pid };
        Ok(Self { folder: locate(&process.path("root"))?, owner: Owner::of(process) })
    }

    pub fn own() -> io::Result<Self> {
        Ok(Self { folder: locate(Path::new("/"))?, owner: None })
    }

    /// Finds a file without opening it. Symbolic links and `..` cannot lead out of the root.
    pub fn locate(&self, path: &Path) -> io::Result<File> {
        self.locate_with(path, true)
    }

    fn locate_with(&self, path: &Path, follows_link: bool) -> io::Result<File> {
        match (locate_under(&self.folder, path, follows_link), &self.owner) {
            (Err(error), Some(owner)) if is_denial(&error) => owner.locate(&self.folder, path, follows_link),
            (outcome, _) => outcome,
        }
    }

    pub fn open(&self, path: &Path) -> io::Result<TargetFile> {
        TargetFile::open(self.locate(path)?, || self.owner.clone())
    }

    /// For a file in a folder that anyone can write to: it must be no link, and be root's or `uid`'s.
    pub fn open_owned(&self, path: &Path, uid: u32) -> io::Result<File> {
        let located = self.locate_with(path, false)?;
        match [0, uid].contains(&located.metadata()?.uid()) {
            true => open_regular(&located),
            false => Err(io::Error::other("it is another user's")),
        }
    }
}

pub(super) fn locate_under(root: &File, path: &Path, follows_link: bool) -> io::Result<File> {
    let flags = if follows_link { OFlag::empty() } else { OFlag::O_NOFOLLOW };
    let how = OpenHow::new()
        .flags(OFlag::O_PATH | OFlag::O_CLOEXEC | flags)
        .resolve(ResolveFlag::RESOLVE_IN_ROOT | ResolveFlag::RESOLVE_NO_MAGICLINKS);
    Ok(openat2(root, path, how)?.into())
}

/// Finds a file in the tracer's own file system without opening it.
pub fn locate(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_PATH).open(path)
}

/// Opening a device or a FIFO can block or have effects, so the type is checked first.
pub fn open_regular(located: &File) -> io::Result<File> {
    if !located.metadata()?.is_file() {
        return Err(io::Error::other("not a regular file"));
    }
    File::open(reopening_path(located))
}

/// Opens a file that the user has named. A pipe will do, but one without a writer is not waited for.
pub fn open_input(path: &Path) -> io::Result<File> {
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?;
    fcntl(&file, FcntlArg::F_SETFL(OFlag::empty()))?;
    Ok(file)
}

/// A path to an open file, for interfaces that take no descriptor.
pub fn reopening_path(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{chown, symlink};

    use super::*;

    #[test]
    fn a_link_a_fifo_and_a_strangers_file_are_refused_and_no_path_leaves_the_root() {
        let folder = tempfile::tempdir().unwrap();
        let root = Root { folder: locate(folder.path()).unwrap(), owner: None };
        let path = |name| folder.path().join(name);
        std::fs::write(path("map"), "").unwrap();
        // Root's files are always taken. Any other user who runs this owns it already.
        let _ = chown(path("map"), Some(65534), None);
        let owner = path("map").metadata().unwrap().uid();
        symlink("map", path("link")).and_then(|()| symlink("/../../etc/passwd", path("out"))).unwrap();
        nix::unistd::mkfifo(&path("fifo"), nix::sys::stat::Mode::S_IRWXU).unwrap();
        let opens = |(name, uid)| root.open_owned(Path::new(name), uid).is_ok();
        let cases = [("/map", owner), ("/map", owner + 1), ("/link", owner), ("/fifo", owner)];
        assert_eq!(cases.map(opens), [true, false, false, false]);
        assert_eq!(["/link", "/out"].map(|name| root.open(Path::new(name)).is_ok()), [true, false]);
    }
}
