//! Measures the tmpfs files, memfds and System V segments that a process created or writes. They take memory, and
//! unless they are mapped they are in nobody's RSS.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, Metadata};
use std::os::unix::fs::{DirEntryExt, MetadataExt};
use std::path::{Path, PathBuf};

use nix::sys::statfs::{TMPFS_MAGIC, statfs};

use super::{Process, Root, reopening_path};
use crate::ledger::{By, MemoryFile, Time};

const MAX_FILES: usize = 1 << 17;

pub enum Whereabouts {
    /// The descriptor finds a file that has no name.
    File {
        path: PathBuf,
        descriptor: u64,
    },
    Segment,
}

/// By inode number, which for a segment is its id.
#[derive(Default)]
pub struct MemoryFiles(BTreeMap<(u64, bool), (Whereabouts, Creation)>);

type Creation = Option<(Time, By)>;

pub fn is_in_memory(path: &Path) -> bool {
    // The devices in /dev have that magic too.
    path.is_file() && statfs(path).is_ok_and(|system| system.filesystem_type() == TMPFS_MAGIC)
}

impl MemoryFiles {
    pub fn add(&mut self, inode: u64, whereabouts: Whereabouts, created: Creation) {
        if self.0.len() < MAX_FILES {
            self.0
                .entry((inode, matches!(whereabouts, Whereabouts::Segment)))
                .or_insert((whereabouts, created));
        }
    }

    /// Adds the files that the process already has open for writing.
    pub fn add_open_files(&mut self, process: Process) {
        for (inode, (path, descriptor)) in writable_files(process) {
            self.add(inode, Whereabouts::File { path, descriptor }, None);
        }
    }

    /// Follows a file that was renamed within its folder or moved to another descriptor, and forgets those that
    /// are gone.
    pub fn measure(&mut self, process: Process, root: &Root) -> Vec<MemoryFile> {
        let (mut segments, mut open_files, mut folders) = (None, None, HashMap::new());
        let mut files = Vec::new();
        self.0.retain(|&(inode, _), (whereabouts, created)| {
            let bytes = match whereabouts {
                Whereabouts::File { path, descriptor } => {
                    let same = |file: std::io::Result<Metadata>| file.ok().filter(|file| file.ino() == inode);
                    let named = |path: &Path| same(root.locate(path).and_then(|file| file.metadata()));
                    let open =
                        |descriptor: u64| same(fs::metadata(process.path(&format!("fd/{descriptor}"))));
                    let found = named(path).or_else(|| open(*descriptor));
                    let renamed = || {
                        let folder = path.parent()?.to_owned();
                        *path = folders
                            .entry(folder)
                            .or_insert_with_key(|folder| list(root, folder))
                            .get(&inode)?
                            .clone();
                        named(path)
                    };
                    let duplicated = || {
                        let open_files = open_files.get_or_insert_with(|| writable_files(process));
                        *descriptor = open_files.get(&inode)?.1;
                        open(*descriptor)
                    };
                    found.or_else(renamed).or_else(duplicated).map(|file| file.blocks() * 512)
                }
                Whereabouts::Segment => {
                    segments.get_or_insert_with(|| segments_made_by(process)).get(&inode).copied()
                }
            };
            files.extend(bytes.map(|bytes| MemoryFile { inode, bytes, created: *created }));
            bytes.is_some()
        });
        files
    }
}

/// The path and a descriptor of each in-memory file that a process has open for writing, by inode.
fn writable_files(process: Process) -> HashMap<u64, (PathBuf, u64)> {
    let file = |link: fs::DirEntry| {
        (link.metadata().ok()?.mode() & libc::S_IWUSR != 0 && is_in_memory(&link.path())).then_some(())?;
        let inode = fs::metadata(link.path()).ok().filter(Metadata::is_file)?.ino();
        Some((inode, (fs::read_link(link.path()).ok()?, link.file_name().to_str()?.parse().ok()?)))
    };
    fs::read_dir(process.path("fd")).into_iter().flatten().flatten().filter_map(file).collect()
}

/// The paths in one of a target's folders, by inode.
fn list(root: &Root, folder: &Path) -> HashMap<u64, PathBuf> {
    let entries = root.locate(folder).and_then(|located| fs::read_dir(reopening_path(&located)));
    entries
        .into_iter()
        .flatten()
        .flatten()
        .take(MAX_FILES)
        .map(|entry| (entry.ino(), folder.join(entry.file_name())))
        .collect()
}

/// Bytes by id. Only the tracer's own IPC namespace can be seen.
fn segments_made_by(process: Process) -> HashMap<u64, u64> {
    let text = fs::read_to_string("/proc/sysvipc/shm").unwrap_or_default();
    let mut lines = text.lines();
    let columns: Vec<&str> = lines.next().unwrap_or_default().split_whitespace().collect();
    let segment = |line: &str| {
        let get = |name| {
            line.split_whitespace()
                .nth(columns.iter().position(|column| *column == name)?)?
                .parse::<u64>()
                .ok()
        };
        (get("cpid")? == u64::from(process.pid.0)).then_some((get("shmid")?, get("rss")? + get("swap")?))
    };
    lines.filter_map(segment).collect()
}
