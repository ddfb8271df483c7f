//! What the machine and its processes show from outside, and the tracer's own standing there.

mod address_space;
pub mod capabilities;
mod census;
mod cgroup;
pub mod file;
mod glibc;
pub mod group;
pub mod job_total;
pub mod labels;
mod launch;
pub mod limits;
pub mod load;
mod mapped;
mod maps;
mod memory;
mod memory_files;
mod owner;
mod peek;
mod process;
mod rank;
mod root;
pub mod slurm;
pub mod suspension;
mod target_file;
mod user;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

pub use census::{CensusTaker, read_contexts};
#[cfg(any(test, feature = "fuzzing"))]
pub use glibc::fuzz as fuzz_arenas;
pub use launch::Held;
pub use mapped::map;
pub use maps::Mapping;
pub use memory::{Memory, PageBytes, file_of, knows_zero_pages, own_vdso};
pub use memory_files::Whereabouts;
pub use owner::serve as serve_as_owner;
#[cfg(test)]
pub use peek::Forged;
pub use peek::{Fetch, Pages, Peek};
pub use process::{Fields, Process, with_inode};
pub use root::{Root, open_input, reopening_path};
pub use target_file::{Guarded, Stamp, TargetFile};
pub use user::{InvokingUser, refuse_setuid};

pub fn path_from_bytes(bytes: &[u8]) -> PathBuf {
    OsStr::from_bytes(bytes).into()
}

/// In a container the host's name is not the node's, and so a variable can give that.
pub fn name() -> String {
    let given = std::env::var_os("LEAKBPF_HOST").filter(|name| !name.is_empty());
    given.or_else(|| nix::unistd::gethostname().ok()).unwrap_or_default().to_string_lossy().into_owned()
}

#[cfg(any(test, feature = "fuzzing"))]
pub fn fuzz(bytes: &[u8]) {
    maps::parse(bytes);
    let paths: Vec<String> = String::from_utf8_lossy(bytes).lines().map(Into::into).collect();
    labels::add_variables(&mut labels::from_cgroups(&paths), bytes);
    rank::of(bytes, std::iter::empty());
}
