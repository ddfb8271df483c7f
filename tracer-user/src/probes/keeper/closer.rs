//! Closes a perf uprobe, which takes long, in a way that a SIGKILL of the keeper cannot spoil.
//!
//! The kernel takes a breakpoint out in the task that closes the last descriptor, and gives up if that task has a
//! fatal signal pending. The breakpoint then stays, and slows the target. So the last descriptor is left to a child
//! that closes it by exiting, when no signal can reach it any more.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicU32, Ordering};

use nix::errno::Errno;
use nix::sys::signal::{SigSet, SigmaskHow};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;

const STACK_BYTES: usize = 32 << 10;
/// It runs out only if the keeper has been killed or stopped meanwhile.
const LONGEST_WAIT: libc::timespec = libc::timespec { tv_sec: 1, tv_nsec: 0 };

/// Its drop returns when the link is closed.
pub struct ClosedApart<T>(Option<T>);

impl<T> ClosedApart<T> {
    pub fn new(link: T) -> Self {
        Self(Some(link))
    }
}

extern "C" fn exit_when_told(is_told: *mut c_void) -> c_int {
    // SAFETY: the kernel checks the address, and these calls take no lock of the memory that the child shares.
    unsafe {
        libc::syscall(libc::SYS_futex, is_told, libc::FUTEX_WAIT, 0, &LONGEST_WAIT);
        libc::_exit(0)
    }
}

impl<T> Drop for ClosedApart<T> {
    fn drop(&mut self) {
        let (mut stack, is_told) = (vec![0_u128; STACK_BYTES / size_of::<u128>()], AtomicU32::new(0));
        let Ok(mask) = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK) else { return };
        let top = stack.as_mut_ptr_range().end.cast();
        // SAFETY: the child has its own stack and copies of the descriptors, runs no handler, and is waited for below.
        let child = unsafe { libc::clone(exit_when_told, top, libc::CLONE_VM, is_told.as_ptr().cast()) };
        self.0 = None;
        is_told.store(1, Ordering::Release);
        // SAFETY: the address is that of a live word.
        unsafe { libc::syscall(libc::SYS_futex, is_told.as_ptr(), libc::FUTEX_WAKE, 1) };
        while child > 0 && waitpid(Pid::from_raw(child), Some(WaitPidFlag::__WALL)) == Err(Errno::EINTR) {}
        let _ = mask.thread_set_mask();
    }
}
