//! Names the file behind a mapping or a descriptor. A short-lived process is gone from procfs before the collector can look.

use tracer_ebpf::records::{Bytes, Header, flag, kind};

use crate::kernel::{self, field, offset};
use crate::ring::{self, Wake};
use crate::scratch;

const MAX_STEPS: u32 = 64;
/// The longest component, with its terminator.
const NAME_MAX: usize = 256;
/// Components start in the first half of the buffer, so the verifier can see that each fits.
const PATH_MAX: u64 = Bytes::MAX as u64 / 2;
const FILE_TYPE: u32 = 0o170_000;
const REGULAR_FILE: u32 = 0o100_000;
const TMPFS_MAGIC: u64 = 0x0102_1994;

/// The `struct file` behind one of the current task's descriptors.
#[inline(always)]
pub fn open_file(descriptor: u64) -> u64 {
    let files: u64 = field!(kernel::current_task(), task_files, files_table, table_files);
    kernel::read(files + u64::from(descriptor as u32) * 8)
}

/// Whether a file's contents are memory, as in tmpfs or a memfd.
#[inline(always)]
pub fn is_in_memory(file: u64) -> bool {
    let magic: u64 = field!(file, file_inode, inode_superblock, superblock_magic);
    // The devices in /dev have that magic too.
    let mode: u32 = field!(file, file_inode, inode_mode);
    magic == TMPFS_MAGIC && mode & FILE_TYPE == REGULAR_FILE
}

/// Sends the path from the root of the mount namespace. If that fails the collector asks procfs.
#[inline(always)]
pub fn send_path(header: &Header, file: u64) {
    scratch::with_slot(|slot| {
        let scratch = scratch::slot(slot)?;
        let flags = if is_in_memory(file) { flag::IN_MEMORY } else { 0 };
        scratch.buffer.head = Bytes {
            header: Header { kind: kind::FILE, flags, ..*header },
            value: field!(file, file_inode, inode_number),
        };
        scratch.length = 0;
        scratch.dentry = field!(file, file_dentry);
        scratch.mount = kernel::read::<u64>(file + offset!(file_mount)) - offset!(mount_vfsmount);
        for _ in 0..MAX_STEPS {
            if climb_path(slot) == 0 {
                break;
            }
        }
        let scratch = scratch::slot(slot)?;
        let length = kernel::load(&scratch.length) % Bytes::MAX as u64;
        Some(ring::send_prefix(&scratch.buffer, size_of::<Bytes>() as u64 + length, Wake::Later))
    });
}

/// Takes one step towards the root, and gives zero when there is none left.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn climb_path(slot: u32) -> u32 {
    let Some(scratch) = scratch::slot(slot) else { return 0 };
    let (dentry, mount) = (scratch.dentry, scratch.mount);
    if dentry == field!(mount, mount_root) {
        scratch.dentry = field!(mount, mount_point);
        scratch.mount = field!(mount, mount_parent);
        return u32::from(scratch.mount != mount);
    }
    let start = (scratch.length % PATH_MAX) as usize;
    scratch.length +=
        kernel::read_string(field!(dentry, dentry_name), &mut scratch.buffer.bytes[start..][..NAME_MAX]);
    scratch.dentry = field!(dentry, dentry_parent);
    u32::from(scratch.dentry != dentry && scratch.length < PATH_MAX)
}
