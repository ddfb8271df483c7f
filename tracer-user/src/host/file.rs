//! Writes a file whole or not at all, for its owner alone, and never through what another user has planted.

use std::fs::{File, Metadata};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt, fchown};
use std::path::{Component, Path};

use anyhow::{Error, Result, anyhow};
use tempfile::NamedTempFile;

use super::{InvokingUser, open_input, reopening_path};

const MAX_LINKS: u32 = 40;

/// One of the tracer's own descriptors.
fn is_descriptor(path: &Path) -> bool {
    ["/dev/fd", "/proc/self/fd", "/dev/stdin", "/dev/stdout", "/dev/stderr"]
        .iter()
        .any(|name| path.starts_with(name))
}

fn is_device_or_pipe(about: &Metadata) -> bool {
    about.file_type().is_char_device() || about.file_type().is_fifo()
}

/// It can only be written in place.
pub fn is_stream(path: &Path) -> bool {
    is_descriptor(path) || path.symlink_metadata().is_ok_and(|about| is_device_or_pipe(&about))
}

/// Whether it is root's, the tracer's, or the invoking user's.
pub fn has_trusted_owner(about: &Metadata) -> bool {
    let owners =
        [Some(0), Some(nix::unistd::geteuid().as_raw()), InvokingUser::find().map(|user| user.uid.as_raw())];
    owners.contains(&Some(about.uid()))
}

fn check_owner(about: &Metadata, what: &str) -> io::Result<()> {
    match has_trusted_owner(about) {
        true => Ok(()),
        false => Err(io::Error::other(format!("it leads through another user's {what}"))),
    }
}

/// Whatever is at `name` in `folder`, not opened and not followed.
fn locate(folder: &File, name: impl AsRef<Path>) -> io::Result<File> {
    File::options()
        .read(true)
        .custom_flags(libc::O_PATH | libc::O_NOFOLLOW)
        .open(reopening_path(folder).join(name))
}

/// Takes a path one step at a time, holding each, so that no link can be swapped in after its check.
fn walk(mut at: File, path: &Path, links: &mut u32) -> io::Result<File> {
    for step in path.components().filter(|step| *step != Component::CurDir) {
        let next = locate(&at, step)?;
        let about = next.metadata()?;
        at = if about.is_symlink() {
            check_owner(&about, "symbolic link")?;
            *links = links.checked_sub(1).ok_or(io::Error::from_raw_os_error(libc::ELOOP))?;
            walk(at, Path::new(&nix::fcntl::readlinkat(&next, "")?), links)?
        } else {
            next
        };
    }
    Ok(at)
}

/// The folder of `path`, and its name there.
fn place(path: &Path) -> io::Result<(File, &Path)> {
    let name =
        path.file_name().filter(|_| !path.is_dir() && !path.as_os_str().as_encoded_bytes().ends_with(b"/"));
    let name = name.ok_or(io::Error::from_raw_os_error(libc::EISDIR))?;
    let start = File::options().read(true).custom_flags(libc::O_PATH).open(if path.is_absolute() {
        "/"
    } else {
        "."
    })?;
    Ok((walk(start, path.parent().unwrap_or(Path::new("")), &mut { MAX_LINKS })?, Path::new(name)))
}

/// A new file that only its owner can read. Under sudo, that is the invoking user.
fn new_file(builder: &tempfile::Builder, folder: &Path) -> io::Result<NamedTempFile> {
    // The library's error has a path that means nothing to the user.
    let file = builder.tempfile_in(folder).map_err(|error| io::Error::from(error.kind()))?;
    if let Some(user) = InvokingUser::find() {
        // Some file systems have no owners.
        let _ = fchown(&file, Some(user.uid.as_raw()), Some(user.gid.as_raw()));
    }
    Ok(file)
}

fn draft(folder: &File) -> io::Result<NamedTempFile> {
    new_file(tempfile::Builder::new().prefix(".leakbpf-"), &reopening_path(folder))
}

/// A file for something that has no better place.
pub fn temporary(ending: &str) -> Result<NamedTempFile> {
    let folder = std::env::temp_dir();
    new_file(tempfile::Builder::new().prefix("leakbpf-").suffix(ending), &folder)
        .map_err(|error| cannot_write(&folder, &error))
}

/// The device or pipe at `name`, if that is what it is.
fn stream(folder: &File, name: &Path) -> io::Result<Option<File>> {
    match locate(folder, name) {
        Ok(found) if is_device_or_pipe(&found.metadata()?) => {
            check_owner(&found.metadata()?, "pipe").map(|()| Some(found))
        }
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => Ok(None),
    }
}

/// Fails now if `replace` is bound to fail later.
pub fn check(path: &Path) -> io::Result<()> {
    if is_descriptor(path) {
        return Ok(());
    }
    let (folder, name) = place(path)?;
    if stream(&folder, name)?.is_some() { Ok(()) } else { draft(&folder)?.as_file().write_all(b"\n") }
}

/// Gives the finished file, open at its end. A symbolic link at `path` is replaced, not followed.
pub fn replace(path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<File> {
    let fill = |file: File| {
        let mut buffered = BufWriter::new(file);
        write(&mut buffered)?;
        buffered.into_inner().map_err(io::IntoInnerError::into_error)
    };
    if is_descriptor(path) {
        return fill(File::options().append(true).open(path)?);
    }
    let (folder, name) = place(path)?;
    if let Some(stream) = stream(&folder, name)? {
        return fill(File::options().write(true).open(reopening_path(&stream))?);
    }
    let draft = draft(&folder)?;
    fill(draft.as_file().try_clone()?)?.sync_data()?;
    Ok(draft.persist(reopening_path(&folder).join(name))?)
}

/// Writes a new file that stays the tracer's, even under sudo. It fails if anything is at `path` already.
pub fn create_secret(path: &Path, contents: &[u8]) -> io::Result<()> {
    let (folder, name) = place(path)?;
    let folder = reopening_path(&folder);
    let draft = tempfile::Builder::new().prefix(".leakbpf-").tempfile_in(&folder);
    let mut draft = draft.map_err(|error| io::Error::from(error.kind()))?;
    draft.write_all(contents)?;
    draft.as_file().sync_data()?;
    draft.persist_noclobber(folder.join(name))?;
    Ok(())
}

/// Opens a file for reading, but not through another user's symbolic link.
pub fn open_secret(path: &Path) -> io::Result<File> {
    if is_descriptor(path) {
        return open_input(path);
    }
    let (folder, name) = place(path)?;
    let located = walk(folder, name, &mut { MAX_LINKS })?;
    open_input(&reopening_path(&located))
}

pub fn cannot_write(path: &Path, error: &io::Error) -> Error {
    let remedy = match error.kind() {
        io::ErrorKind::NotFound if !path.parent().is_some_and(Path::is_dir) => {
            "create its folder, or choose another path"
        }
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
            "free some space, or choose another disk"
        }
        io::ErrorKind::IsADirectory => "name a file",
        io::ErrorKind::Other => "give a path without it",
        _ => "choose a path that you can write to",
    };
    anyhow!("cannot write {}: {}; {remedy}", path.display(), crate::os_reason(error))
}
