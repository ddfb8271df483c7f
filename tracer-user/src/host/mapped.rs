//! Maps files that their owners may cut short at any moment, as `cp` does to a library that it replaces.

use std::ffi::c_void;
use std::fs::File;
use std::sync::Once;

use memmap2::Mmap;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

use crate::ids::{Address, PAGE_SIZE};

/// A page that is gone reads as zeros.
pub fn map(file: &File) -> std::io::Result<Mmap> {
    static HANDLER: Once = Once::new();
    HANDLER.call_once(|| {
        let action =
            SigAction::new(SigHandler::SigAction(replace_page), SaFlags::SA_ONSTACK, SigSet::empty());
        // SAFETY: the handler makes system calls only.
        let _ = unsafe { sigaction(Signal::SIGBUS, &action) };
    });
    // SAFETY: the bytes are only parsed, with bounds checks, so a change to the file cannot corrupt memory.
    unsafe { Mmap::map(file) }
}

extern "C" fn replace_page(signal: i32, about: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes a valid `about`. With this code the page is of a file and has no contents, so
    // nothing is lost in replacing it. For any other fault the default action is put back, and follows.
    unsafe {
        let page = Address((*about).si_addr() as u64).page_start().0 as *mut c_void;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
        if (*about).si_code != libc::BUS_ADRERR
            || libc::mmap(page, PAGE_SIZE as usize, libc::PROT_READ, flags, -1, 0) != page
        {
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_is_cut_short_reads_as_zeros() {
        let file = crate::host::file_of(&[1; 3 * PAGE_SIZE as usize]).unwrap();
        let bytes = map(&file).unwrap();
        file.set_len(PAGE_SIZE).unwrap();
        assert_eq!(bytes.iter().map(|byte| u64::from(*byte)).sum::<u64>(), PAGE_SIZE);
    }
}
