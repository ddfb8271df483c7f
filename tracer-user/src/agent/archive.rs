//! The agent's folder. Hosts may share it, and each removes only its own files.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::Result;

use crate::host::file;
use crate::output;

const ENDINGS: [&str; 3] = [".leakbpf", "-oom.txt", "-oom.json"];
/// `20260131T235959.999Z`
const STAMP_BYTES: usize = 20;

pub struct Archive {
    folder: PathBuf,
    prefix: String,
    max_bytes: u64,
}

impl Archive {
    pub fn open(folder: &Path, max_bytes: u64) -> Result<Self> {
        let archive = Self {
            folder: output::expand(folder, std::process::id()),
            prefix: format!("{}-", crate::host::name().replace('/', "_")),
            max_bytes,
        };
        let created = DirBuilder::new().recursive(true).mode(0o700).create(&archive.folder);
        created.and_then(|()| file::check(&archive.path(ENDINGS[0]))).map_err(|error| {
            anyhow::anyhow!(
                "cannot write in {}: {}; name another folder with --record-dir",
                archive.folder.display(),
                crate::os_reason(&error)
            )
        })?;
        Ok(archive)
    }

    /// Where the token is kept, unless the user names another file.
    pub fn token_path(&self) -> PathBuf {
        self.folder.join("agent-token")
    }

    /// A name for a new file. Names sort by time.
    pub fn path(&self, ending: &str) -> PathBuf {
        let stamp = humantime::format_rfc3339_millis(SystemTime::now()).to_string().replace(['-', ':'], "");
        self.folder.join(format!("{}{stamp}{ending}", self.prefix))
    }

    fn is_own(&self, name: &str) -> bool {
        let parts = name.strip_prefix(&self.prefix).and_then(|rest| rest.split_at_checked(STAMP_BYTES));
        parts.is_some_and(|(stamp, ending)| {
            ENDINGS.contains(&ending)
                && stamp.bytes().all(|byte| byte.is_ascii_digit() || b"T.Z".contains(&byte))
        })
    }

    /// Removes the oldest files until the rest fit. `in_use` stays whatever its size.
    pub fn prune(&self, in_use: &Path) {
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let own = entries.filter(|entry| entry.file_name().to_str().is_some_and(|name| self.is_own(name)));
        let mut files: Vec<(PathBuf, u64)> =
            own.filter_map(|entry| Some((entry.path(), entry.metadata().ok()?.len()))).collect();
        files.sort();
        let mut total: u64 = files.iter().map(|(_, bytes)| bytes).sum();
        for (path, bytes) in files.iter().filter(|(path, _)| path != in_use) {
            if total > self.max_bytes && fs::remove_file(path).is_ok() {
                total -= bytes;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_its_own_oldest_files_are_removed() {
        let folder = tempfile::tempdir().unwrap();
        let archive = Archive::open(folder.path(), 250).unwrap();
        let own = (1..=4).map(|day| format!("{}2026010{day}T000000.000Z.leakbpf", archive.prefix));
        let others = ["notes.txt".into(), format!("{}b-20260101T000000.000Z.leakbpf", archive.prefix)];
        let paths: Vec<PathBuf> = own.chain(others).map(|name| folder.path().join(name)).collect();
        paths.iter().for_each(|path| fs::write(path, [0; 100]).unwrap());
        archive.prune(&paths[0]);
        assert_eq!(
            paths.iter().map(|path| path.exists()).collect::<Vec<_>>(),
            [true, false, false, true, true, true]
        );
        assert!(archive.is_own(archive.path("-oom.txt").file_name().unwrap().to_str().unwrap()));
    }
}
