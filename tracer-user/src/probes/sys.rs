//! The `bpf` and `perf` calls that aya does not offer.

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use anyhow::{Result, ensure};
use aya_obj::Function;
use aya_obj::generated::{
    bpf_attach_type, bpf_attr, bpf_cmd, bpf_map_type, bpf_prog_info, bpf_prog_type, perf_event_attr,
};
use nix::errno::Errno;

use crate::host::capabilities;

/// Fails unless the process may load tracing programs.
pub fn check_rights() -> Result<()> {
    let may_trace = capabilities::allow_tracing();
    let is_root = nix::unistd::geteuid().is_root();
    ensure!(may_trace || is_root, "loading eBPF needs root; run leakbpf with sudo");
    ensure!(
        may_trace,
        "loading eBPF needs CAP_SYS_ADMIN, which root lacks here; start the container with --privileged"
    );
    Ok(())
}

/// # Safety
///
/// Every pointer that `fill` stores must be valid for what `command` does with it.
unsafe fn bpf(command: bpf_cmd, fill: impl FnOnce(&mut bpf_attr)) -> io::Result<i32> {
    // SAFETY: the union holds integers only, and the kernel wants the unused ones to be zero.
    let mut attributes: bpf_attr = unsafe { std::mem::zeroed() };
    fill(&mut attributes);
    // SAFETY: the size is the union's, and the caller vouches for the pointers in it.
    let result =
        unsafe { libc::syscall(libc::SYS_bpf, command as u32, &raw mut attributes, size_of::<bpf_attr>()) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as i32) }
}

/// # Safety
///
/// As for `bpf`, and `command` must return a new descriptor.
unsafe fn create(command: bpf_cmd, fill: impl FnOnce(&mut bpf_attr)) -> io::Result<OwnedFd> {
    // SAFETY: passed on to the caller.
    unsafe { bpf(command, fill).map(|descriptor| OwnedFd::from_raw_fd(descriptor)) }
}

/// The smallest that there can be.
pub fn create_ring() -> io::Result<OwnedFd> {
    // SAFETY: no pointer is stored.
    unsafe {
        create(bpf_cmd::BPF_MAP_CREATE, |attributes| {
            attributes.__bindgen_anon_1.map_type = bpf_map_type::BPF_MAP_TYPE_RINGBUF as u32;
            attributes.__bindgen_anon_1.max_entries = crate::ids::PAGE_SIZE as u32;
        })
    }
}

pub fn load_btf(btf: &[u8]) -> io::Result<OwnedFd> {
    // SAFETY: `btf` outlives the call, and its length goes with it.
    unsafe {
        create(bpf_cmd::BPF_BTF_LOAD, |attributes| {
            attributes.__bindgen_anon_7.btf = btf.as_ptr() as u64;
            attributes.__bindgen_anon_7.btf_size = btf.len() as u32;
        })
    }
}

pub fn load_uprobe_program(
    function: &Function,
    license: &CStr,
    btf: BorrowedFd,
    is_multi: bool,
) -> io::Result<OwnedFd> {
    let function_info = function.func_info.func_info_bytes();
    // SAFETY: every buffer outlives the call, and its length goes with it.
    unsafe {
        create(bpf_cmd::BPF_PROG_LOAD, |attributes| {
            let load = &mut attributes.__bindgen_anon_3;
            load.prog_type = bpf_prog_type::BPF_PROG_TYPE_KPROBE as u32;
            load.expected_attach_type =
                if is_multi { bpf_attach_type::BPF_TRACE_UPROBE_MULTI as u32 } else { 0 };
            load.prog_name[..15].iter_mut().zip(function.name.bytes()).for_each(|(to, byte)| *to = byte as _);
            load.insns = function.instructions.as_ptr() as u64;
            load.insn_cnt = function.instructions.len() as u32;
            load.license = license.as_ptr() as u64;
            load.prog_btf_fd = btf.as_raw_fd() as u32;
            load.func_info = function_info.as_ptr() as u64;
            load.func_info_cnt = function.func_info.len() as u32;
            load.func_info_rec_size = function.func_info_rec_size as u32;
        })
    }
}

pub fn link_multi(
    program: BorrowedFd,
    path: &CStr,
    offsets: &[u64],
    cookies: &[u64],
    pid: u32,
) -> io::Result<OwnedFd> {
    assert_ne!(pid, 0, "zero would attach to every process");
    assert_eq!(offsets.len(), cookies.len());
    // SAFETY: the path and the arrays outlive the call, and the count goes with them.
    unsafe {
        create(bpf_cmd::BPF_LINK_CREATE, |attributes| {
            let link = &mut attributes.link_create;
            link.__bindgen_anon_1.prog_fd = program.as_raw_fd() as u32;
            link.attach_type = bpf_attach_type::BPF_TRACE_UPROBE_MULTI as u32;
            let multi = &mut link.__bindgen_anon_3.uprobe_multi;
            multi.path = path.as_ptr() as u64;
            multi.offsets = offsets.as_ptr() as u64;
            multi.cnt = offsets.len() as u32;
            multi.pid = pid;
            multi.cookies = cookies.as_ptr() as u64;
        })
    }
}

pub fn link_perf(program: BorrowedFd, path: &CStr, offset: u64, thread: u32) -> io::Result<OwnedFd> {
    const CLOSE_ON_EXEC: u64 = 1 << 3;
    const SET_PROGRAM: libc::Ioctl = libc::_IOW::<u32>(b'$' as u32, 8);
    assert!(thread as i32 > 0, "the others stand for this thread and for every process");
    let source = std::fs::read_to_string("/sys/bus/event_source/devices/uprobe/type")?;
    // SAFETY: the structure holds integers only, `path` outlives the call, and the call gives a new descriptor.
    unsafe {
        let mut attributes: perf_event_attr = std::mem::zeroed();
        attributes.type_ = source.trim().parse().map_err(io::Error::other)?;
        attributes.size = size_of::<perf_event_attr>() as u32;
        attributes.__bindgen_anon_3.uprobe_path = path.as_ptr() as u64;
        attributes.__bindgen_anon_4.probe_offset = offset;
        let event =
            libc::syscall(libc::SYS_perf_event_open, &raw mut attributes, thread, -1, -1, CLOSE_ON_EXEC);
        let event = OwnedFd::from_raw_fd(Errno::result(event)? as i32);
        Errno::result(libc::ioctl(event.as_raw_fd(), SET_PROGRAM, program.as_raw_fd()))?;
        Ok(event)
    }
}

/// How often the kernel did not run a program because it was already running on that CPU.
pub fn skipped_runs(program: impl AsFd) -> u64 {
    // SAFETY: the structure holds integers only. `info` outlives the call, and its size goes with it.
    unsafe {
        let mut info: bpf_prog_info = std::mem::zeroed();
        let result = bpf(bpf_cmd::BPF_OBJ_GET_INFO_BY_FD, |attributes| {
            attributes.info.bpf_fd = program.as_fd().as_raw_fd() as u32;
            attributes.info.info = &raw mut info as u64;
            attributes.info.info_len = size_of::<bpf_prog_info>() as u32;
        });
        result.map_or(0, |_| info.recursion_misses)
    }
}
