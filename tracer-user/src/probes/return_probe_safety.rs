//! Finds out whether a return probe is safe for a target with a seccomp filter.
//!
//! From Linux 6.11 a return probe makes the target issue a system call. Until that call was exempted from seccomp,
//! a filter that did not know it could kill the target. Kernels backport both changes, so a child of the tracer
//! tries the call.

use std::sync::OnceLock;

use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};

use crate::arch::URETPROBE_SYSCALL;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ReturnProbes {
    Safe,
    /// They make a system call, and filters see it.
    Unsafe,
    /// The tracer's own filter refused the trial, and the kernel's symbols cannot be read.
    Unknown,
}

impl ReturnProbes {
    /// Why a process must not get them. One that has no filter yet can install one at any moment, so on any but a safe
    /// kernel it gets them only where the user has asked for every call.
    pub fn danger(self, has_filter: impl FnOnce() -> bool, is_insisted_on: bool) -> Option<&'static str> {
        match self {
            Self::Safe => None,
            _ if has_filter() => {
                Some("it has a seccomp filter, which on this kernel could kill it for a return probe")
            }
            _ if !is_insisted_on => Some(
                "on this kernel it could be killed for a return probe if it installs a seccomp filter, a risk that only --mode exact takes",
            ),
            _ => None,
        }
    }
}

pub fn return_probes() -> ReturnProbes {
    static ANSWER: OnceLock<ReturnProbes> = OnceLock::new();
    *ANSWER.get_or_init(|| match (reaches_kernel(false), reaches_kernel(true)) {
        (Some(false), _) | (_, Some(true)) => ReturnProbes::Safe,
        (Some(true), Some(false)) => ReturnProbes::Unsafe,
        _ => by_symbols(&std::fs::read_to_string("/proc/kallsyms").unwrap_or_default()),
    })
}

/// For a tracer whose own filter has refused the call. That is harmless if the kernel has no such call.
fn by_symbols(symbols: &str) -> ReturnProbes {
    match ["sys_getpid", "sys_uretprobe"].map(|name| symbols.contains(name)) {
        [false, _] => ReturnProbes::Unknown,
        [true, false] => ReturnProbes::Safe,
        [true, true] => ReturnProbes::Unsafe,
    }
}

/// Whether the kernel carries out the call, which it answers with SIGILL when no return probe made it.
fn reaches_kernel(with_filter: bool) -> Option<bool> {
    const REACHED: i32 = 0;
    const REFUSED: i32 = 1;
    const NO_FILTER: i32 = 2;

    extern "C" fn on_illegal_instruction(_: i32) {
        // SAFETY: `_exit` may be called from a signal handler.
        unsafe { libc::_exit(REACHED) }
    }

    let step =
        |code: u32, skip_if_false, k| libc::sock_filter { code: code as u16, jt: 0, jf: skip_if_false, k };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, 1, URETPROBE_SYSCALL),
        step(libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
        step(libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let filter = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };

    // SAFETY: the child makes system calls only, with pointers to its copy of `filter`, and never returns.
    let child = unsafe {
        let ForkResult::Parent { child } = fork().ok()? else {
            libc::signal(libc::SIGILL, on_illegal_instruction as *const () as libc::sighandler_t);
            if with_filter
                && (libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0
                    || libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const filter) != 0)
            {
                libc::_exit(NO_FILTER);
            }
            libc::syscall(URETPROBE_SYSCALL.into());
            // The tracer's own filter, in a container, can refuse the call too, and with any error.
            let is_clear = with_filter || libc::prctl(libc::PR_GET_SECCOMP) <= 0;
            libc::_exit(if is_clear { REFUSED } else { NO_FILTER });
        };
        child
    };
    match waitpid(child, None).ok()? {
        WaitStatus::Exited(_, REACHED) => Some(true),
        WaitStatus::Exited(_, REFUSED) => Some(false),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_filter_is_never_risked_and_a_later_one_only_on_request() {
        let refused = |kernel: ReturnProbes| {
            [(true, true), (false, false), (false, true)]
                .map(|(has_filter, is_insisted_on)| kernel.danger(|| has_filter, is_insisted_on).is_some())
        };
        assert_eq!(refused(ReturnProbes::Safe), [false, false, false]);
        assert_eq!(refused(ReturnProbes::Unsafe), [true, true, false]);
        assert_eq!(refused(ReturnProbes::Unknown), [true, true, false]);
    }

    #[test]
    fn a_refusal_by_the_tracers_own_filter_matters_only_where_the_call_exists() {
        let symbols = ["", "0 T __x64_sys_getpid\n", "0 T __x64_sys_uretprobe\n0 T __x64_sys_getpid\n"];
        assert_eq!(
            symbols.map(by_symbols),
            [ReturnProbes::Unknown, ReturnProbes::Safe, ReturnProbes::Unsafe]
        );
    }
}
