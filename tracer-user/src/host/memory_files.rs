//! Measures the tmpfs files, memfds and System V segments that a process created or writes. They take memory, and
//! unless they are mapped they are in nobody's RSS.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::sys::statfs::{TMPFS_MAGIC, statfs};

use super::{Process, Root};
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
    statfs(path).is_ok_and(|system| system.filesystem_type() == TMPFS_MAGIC)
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
        for link in fs::read_dir(process.path("fd")).into_iter().flatten().flatten() {
            let is_writable = link.metadata().is_ok_and(|link| link.mode() & libc::S_IWUSR != 0);
            if is_writable
                && is_in_memory(&link.path())
                && let Some(file) = fs::metadata(link.path()).ok().filter(Metadata::is_file)
                && let (Ok(path), Ok(descriptor)) =
                    (fs::read_link(link.path()), link.file_name().to_string_lossy().parse())
            {
                self.add(file.ino(), Whereabouts::File { path, descriptor }, None);
            }
        }
    }

    /// Forgets the files that are gone.
    pub fn measure(&mut self, process: Process, root: &Root) -> Vec<MemoryFile> {
        let mut segments = None;
        let mut files = Vec::new();
        self.0.retain(|&(inode, _), (whereabouts, created)| {
            let bytes = match whereabouts {
                Whereabouts::File { path, descriptor } => {
                    let same = |file: std::io::Result<Metadata>| file.ok().filter(|file| file.ino() == inode);
                    let named = same(root.locate(path).and_then(|file| file.metadata()));
                    named
                        .or_else(|| same(fs::metadata(process.path(&format!("fd/{descriptor}")))))
                        .map(|file| file.blocks() * 512)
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
