//! Removes this host's old recordings from the folder that the Slurm prolog fills, `FOLDER/JOB/HOST.leakbpf`.
//! Hosts may share it, and people may keep other files there.

use std::fs::{self, DirEntry};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::is_recording;

/// A trace writes every few seconds, so a file this fresh may be a running job's.
const IN_USE: Duration = Duration::from_secs(60);

pub struct Old {
    pub path: PathBuf,
    age: Duration,
    bytes: u64,
}

/// The recordings with this file name that are older than `max_age`, or that the newer ones leave no room for.
pub fn excess(folder: &Path, name: &Path, max_bytes: u64, max_age: Duration) -> io::Result<Vec<Old>> {
    let mut files: Vec<Old> =
        fs::read_dir(folder)?.flatten().filter_map(|job| recording_in(&job, name)).collect();
    files.sort_by_key(|file| file.age);
    let mut total = 0;
    files.retain(|file| {
        total += file.bytes;
        file.age > max_age.max(IN_USE) || (total > max_bytes && file.age > IN_USE)
    });
    Ok(files)
}

/// No link is followed.
fn recording_in(job: &DirEntry, name: &Path) -> Option<Old> {
    let is_jobs = job.file_name().to_str()?.parse::<u32>().is_ok() && job.file_type().ok()?.is_dir();
    let path = is_jobs.then(|| job.path().join(name))?;
    let about = path.symlink_metadata().ok().filter(|about| about.is_file() && is_recording(&path))?;
    let age = about.modified().ok()?.elapsed().unwrap_or_default();
    Some(Old { path, age, bytes: about.len().max(about.blocks() * 512) })
}

impl Old {
    /// The job's folder goes with its last file.
    pub fn remove(&self) -> io::Result<()> {
        fs::remove_file(&self.path)?;
        self.path.parent().into_iter().for_each(|job| _ = fs::remove_dir(job));
        Ok(())
    }
}
