//! Stops this process as Ctrl-Z would have, had it not been caught.

use nix::sys::signal::{SIGTSTP, SaFlags, SigAction, SigHandler, SigSet, raise, sigaction};

fn set(handler: SigHandler) -> Option<SigAction> {
    // SAFETY: the callers pass no function, and only hand the former action back to the kernel.
    unsafe { sigaction(SIGTSTP, &SigAction::new(handler, SaFlags::empty(), SigSet::empty())) }.ok()
}

/// Returns when it has been continued, or at once if the kernel sees no shell that could do that. A second Ctrl-Z
/// during `prepare` counts as the same one.
pub fn suspend_after<T>(prepare: impl FnOnce() -> T) {
    let catching = set(SigHandler::SigIgn);
    let _prepared = prepare();
    stop_catching(true);
    // SAFETY: it is the action that was there before.
    catching.inspect(|action| _ = unsafe { sigaction(SIGTSTP, action) });
}

pub fn stop_catching(suspends: bool) {
    set(SigHandler::SigDfl);
    if suspends {
        let _ = raise(SIGTSTP);
    }
}
