//! Decodes the bytes of one record.

use std::path::PathBuf;

use bytemuck::Pod;
use tracer_ebpf::records::{self as raw, Header, kind};

use crate::host::path_from_bytes;

pub enum Record<'a> {
    Alloc(raw::Block),
    Free(raw::Release),
    ResizeBegin(raw::Release),
    ResizeEnd(raw::Block),
    SyscallBegin(raw::Syscall),
    SyscallEnd(raw::Syscall),
    Fault(raw::Fault),
    Frames(raw::Frames, Vec<u64>),
    StackPage { start: u64, bytes: &'a [u8] },
    File { inode: u64, path: PathBuf },
    Thread { name: String },
    Fork(raw::Fork, String),
    Exec(raw::Exec, String),
    Exit(raw::Exit),
    WindowEnd { window: u64 },
    PythonCode { word: u64, bytes: &'a [u8] },
}

fn split<T: Pod>(bytes: &[u8]) -> Option<(T, &[u8])> {
    let (head, rest) = bytes.split_at_checked(size_of::<T>())?;
    Some((bytemuck::pod_read_unaligned(head), rest))
}

fn read<T: Pod>(bytes: &[u8]) -> Option<T> {
    split(bytes).map(|(value, _)| value)
}

fn name(bytes: [u8; 16]) -> String {
    String::from_utf8_lossy(bytes.split(|byte| *byte == 0).next().unwrap_or_default()).into_owned()
}

fn path(innermost_first: &[u8]) -> PathBuf {
    let components = innermost_first.rsplit(|byte| *byte == 0).filter(|component| !component.is_empty());
    components.fold(PathBuf::from("/"), |path, component| path.join(path_from_bytes(component)))
}

impl<'a> Record<'a> {
    pub fn decode(bytes: &'a [u8]) -> Option<(Header, Self)> {
        let header: Header = read(bytes)?;
        let record = match header.kind {
            kind::ALLOC => Self::Alloc(read(bytes)?),
            kind::FREE => Self::Free(read(bytes)?),
            kind::RESIZE_BEGIN => Self::ResizeBegin(read(bytes)?),
            kind::RESIZE_END => Self::ResizeEnd(read(bytes)?),
            kind::SYSCALL_BEGIN => Self::SyscallBegin(read(bytes)?),
            kind::SYSCALL_END => Self::SyscallEnd(read(bytes)?),
            kind::FAULT => Self::Fault(read(bytes)?),
            kind::FRAMES => split(bytes)
                .map(|(head, rest)| Self::Frames(head, rest.chunks(8).flat_map(read::<u64>).collect()))?,
            kind::STACK_PAGE => split::<raw::Bytes>(bytes)
                .map(|(head, bytes)| Self::StackPage { start: head.value, bytes })?,
            kind::FILE => split::<raw::Bytes>(bytes)
                .map(|(head, rest)| Self::File { inode: head.value, path: path(rest) })?,
            kind::THREAD => Self::Thread { name: name(read::<raw::Name>(bytes)?.name) },
            kind::FORK => read::<raw::Fork>(bytes).map(|fork| Self::Fork(fork, name(fork.name)))?,
            kind::EXEC => read::<raw::Exec>(bytes).map(|exec| Self::Exec(exec, name(exec.name)))?,
            kind::EXIT => Self::Exit(read(bytes)?),
            kind::WINDOW_END => Self::WindowEnd { window: read::<raw::Bytes>(bytes)?.value },
            kind::PYTHON_CODE => split::<raw::Bytes>(bytes)
                .map(|(head, bytes)| Self::PythonCode { word: head.value, bytes })?,
            _ => return None,
        };
        Some((header, record))
    }
}
