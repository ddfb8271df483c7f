//! The tracer's own resource limits and priority.

use std::io;

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};

/// Each probe and each module takes a descriptor. Before Linux 5.11, maps count as locked memory.
const RAISED: [Resource; 2] = [Resource::RLIMIT_NOFILE, Resource::RLIMIT_MEMLOCK];

/// The limits that the tracer started with, which a command must get too.
#[derive(Clone, Copy)]
pub struct Inherited([Option<(u64, u64)>; 2]);

/// Raises the limits as far as it may.
pub fn raise() -> Inherited {
    Inherited(RAISED.map(|resource| {
        let (soft, hard) = getrlimit(resource).ok()?;
        let _ =
            setrlimit(resource, RLIM_INFINITY, RLIM_INFINITY).or_else(|_| setrlimit(resource, hard, hard));
        Some((soft, hard))
    }))
}

pub fn is_locked_memory_limited() -> bool {
    getrlimit(Resource::RLIMIT_MEMLOCK).is_ok_and(|(soft, _)| soft != RLIM_INFINITY)
}

pub fn open_files() -> u64 {
    getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(soft, _)| soft)
}

impl Inherited {
    pub fn restore(self) -> io::Result<()> {
        for (resource, limits) in RAISED.into_iter().zip(self.0) {
            if let Some((soft, hard)) = limits {
                setrlimit(resource, soft, hard)?;
            }
        }
        Ok(())
    }
}

/// Lets the calling thread run ahead of a target that keeps every core busy, where that is permitted. It does no
/// more work for it, but does it before the ring overflows.
pub fn prefer_this_thread() {
    // SAFETY: the call takes no pointers. On Linux, a `who` of zero means the calling thread.
    unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, -15) };
}

/// For a thread whose work can wait for an idle core.
pub fn defer_this_thread() {
    // SAFETY: as in `prefer_this_thread`.
    unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, 5) };
}

/// Gives freed heap back to the kernel, after a phase that needed much of it.
pub fn trim_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call takes no pointers.
    unsafe {
        libc::malloc_trim(0)
    };
}

/// For a helper that reads what others control. Where memory runs out, it goes before any target.
pub fn confine(most_bytes: u64) {
    let _ = setrlimit(Resource::RLIMIT_DATA, most_bytes, most_bytes);
    let _ = setrlimit(Resource::RLIMIT_CORE, 0, 0);
    let _ = std::fs::write("/proc/self/oom_score_adj", "1000");
}
