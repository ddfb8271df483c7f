//! The eBPF programs. They must pass the verifier of Linux 5.10.
//!
//! Functions marked `#[unsafe(no_mangle)]` are BPF global functions: the verifier checks each once, not once for
//! every call and every turn of a loop. On 5.10 they can take and return only integers.

#![no_std]
#![no_main]
#![feature(asm_experimental_arch)]

mod budget;
mod death;
mod faults;
mod files;
mod heap;
mod jobs;
mod kernel;
mod lifecycle;
mod python;
mod ring;
mod scratch;
mod stack;
mod syscalls;
mod targets;

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

/// The verifier refuses this loop, so a probe that could panic never loads.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
