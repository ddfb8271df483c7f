//! Writes a file whole or not at all.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{FileTypeExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Error, anyhow};
use tempfile::NamedTempFile;

use crate::host::InvokingUser;

/// Puts the host's name for `%h`, `pid` for `%p`, and `%` for `%%`.
pub fn expand(path: &Path, pid: u32) -> PathBuf {
    let (mut expanded, mut rest) = (Vec::new(), path.as_os_str().as_encoded_bytes());
    while let Some(first) = rest.split_off_first() {
        let text = match (first, rest.first()) {
            (b'%', Some(b'h')) => crate::host::name().replace('/', "_"),
            (b'%', Some(b'p')) => pid.to_string(),
            (b'%', Some(b'%')) => "%".into(),
            _ => {
                expanded.push(*first);
                continue;
            }
        };
        expanded.extend(text.bytes());
        rest = &rest[1..];
    }
    crate::host::path_from_bytes(&expanded)
}

/// A device or a pipe, which can only be written in place.
pub fn is_stream(path: &Path) -> bool {
    let kind = path.symlink_metadata().map(|about| about.file_type());
    path.starts_with("/dev/fd")
        || path == Path::new("/dev/stderr")
        || kind.is_ok_and(|kind| kind.is_char_device() || kind.is_fifo())
}

/// A new file beside `path`, which only its owner can read. Under sudo, that is the invoking user.
fn draft(path: &Path) -> io::Result<NamedTempFile> {
    if path.is_dir() || path.as_os_str().as_encoded_bytes().ends_with(b"/") {
        return Err(io::Error::from_raw_os_error(libc::EISDIR));
    }
    let directory = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    // The name is tried here, so that one that is too long fails before the trace and not after it.
    if let Err(error) = path.symlink_metadata()
        && error.kind() != io::ErrorKind::NotFound
    {
        return Err(error);
    }
    let file = tempfile::Builder::new().prefix(".leakbpf-").tempfile_in(directory)?;
    if let Some(user) = InvokingUser::find() {
        // Some file systems have no owners.
        let _ = fchown(&file, Some(user.uid.as_raw()), Some(user.gid.as_raw()));
    }
    Ok(file)
}

/// Fails now if `replace` is bound to fail later.
pub fn check(path: &Path) -> io::Result<()> {
    if is_stream(path) { Ok(()) } else { draft(path)?.write_all(b"\n") }
}

/// Gives the finished file, open at its end. A symbolic link at `path` is replaced, not followed.
pub fn replace(path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<File> {
    let fill = |file: &File| {
        let mut buffered = BufWriter::new(file);
        write(&mut buffered).and_then(|()| buffered.flush())
    };
    if is_stream(path) {
        let file = File::options().write(true).open(path)?;
        return fill(&file).map(|()| file);
    }
    let draft = draft(path)?;
    fill(draft.as_file())?;
    draft.as_file().sync_data()?;
    Ok(draft.persist(path)?)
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
        _ => "choose a path that you can write to",
    };
    anyhow!("cannot write {}: {}; {remedy}", path.display(), crate::os_reason(error))
}
