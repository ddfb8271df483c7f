//! Reads a process's page tables and memory, without stopping it and without making any page resident.

use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;

use memmap2::{Advice, MmapOptions};
use nix::sys::memfd::{MFdFlags, memfd_create};

use super::Process;
use crate::ids::{Address, PAGE_SIZE, Span, length};
use crate::ledger::{Scan, page};

// An entry of `pagemap`.
const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FILE: u64 = 1 << 61;
const GUARD: u64 = 1 << 58;
const EXCLUSIVE: u64 = 1 << 56;
const FRAME_NUMBER: u64 = (1 << 55) - 1;

const ENTRIES_PER_READ: u64 = 8192;
const HUGE_PAGE: usize = 2 << 20;

pub type PageBytes = [u8; PAGE_SIZE as usize];

/// Both files stay tied to one address space, whatever becomes of the pid.
pub struct Memory {
    pagemap: File,
    contents: File,
}

impl Memory {
    pub fn open(process: Process) -> io::Result<Self> {
        Ok(Self { pagemap: File::open(process.path("pagemap"))?, contents: File::open(process.path("mem"))? })
    }

    fn entries(&self, start: Address, entries: &mut [u64]) -> io::Result<()> {
        self.pagemap.read_exact_at(bytemuck::cast_slice_mut(entries), start.0 / PAGE_SIZE * 8)
    }

    /// The scan stops short if the process ends meanwhile.
    pub fn scan(&self, span: &Span) -> Scan {
        let total = length(span) / PAGE_SIZE;
        let mut pages = Vec::with_capacity(total as usize);
        let mut buffer = vec![0; total.min(ENTRIES_PER_READ) as usize];
        for first in (0..total).step_by(ENTRIES_PER_READ as usize) {
            let entries = &mut buffer[..(total - first).min(ENTRIES_PER_READ) as usize];
            if self.entries(span.start + first * PAGE_SIZE, entries).is_err() {
                break;
            }
            pages.extend(entries.iter().map(|entry| page_flags(*entry)));
        }
        Scan { start: span.start, pages }
    }

    pub fn is_resident(&self, address: Address) -> bool {
        let mut entry = [0];
        self.entries(address, &mut entry).is_ok() && entry[0] & PRESENT != 0
    }

    /// Reading a page that is not resident would bring it in, so the caller must know that it is.
    pub fn read_resident(&self, address: Address, into: &mut [u8]) -> bool {
        self.contents.read_exact_at(into, address.0).is_ok()
    }
}

fn page_flags(entry: u64) -> u8 {
    if entry & PRESENT == 0 {
        return if entry & (SWAPPED | FILE | GUARD) == SWAPPED { page::SWAPPED } else { 0 };
    }
    if entry & EXCLUSIVE == 0 && zero_frames().iter().any(|frames| frames.contains(&(entry & FRAME_NUMBER))) {
        return 0;
    }
    match entry & (FILE | EXCLUSIVE) {
        0 => page::RESIDENT | page::COPY_ON_WRITE,
        EXCLUSIVE => page::RESIDENT,
        _ => page::RESIDENT | page::FILE,
    }
}

/// The kernel's small and huge pages of zeros, which `pagemap` shows as present though they cost nothing. The
/// tracer finds them by reading untouched memory of its own.
fn zero_frames() -> &'static [Range<u64>] {
    static FRAMES: OnceLock<Vec<Range<u64>>> = OnceLock::new();
    let find = |advice| {
        let area = MmapOptions::new().len(2 * HUGE_PAGE).map_anon().ok()?;
        let _ = area.advise(advice);
        let offset = area.as_ptr().align_offset(HUGE_PAGE);
        std::hint::black_box(area[offset]);
        let mut entries = [0; HUGE_PAGE / PAGE_SIZE as usize];
        Memory::open(Process::own())
            .ok()?
            .entries(Address(area[offset..].as_ptr() as u64), &mut entries)
            .ok()?;
        let first = entries[0] & FRAME_NUMBER;
        let mapped = entries.iter().filter(|entry| *entry & (PRESENT | EXCLUSIVE) == PRESENT).count();
        // Frame numbers read as zero without CAP_SYS_ADMIN.
        (first != 0).then_some(first..first + mapped as u64)
    };
    FRAMES.get_or_init(|| [Advice::NoHugePage, Advice::HugePage].into_iter().filter_map(find).collect())
}

/// The kernel's vDSO as a file. Every 64-bit process has the same one.
pub fn own_vdso() -> Option<File> {
    let vdso = Process::own().mappings().ok()?.into_iter().find(|mapping| mapping.is_labelled("[vdso]"))?;
    let mut bytes = vec![0; length(&vdso.span) as usize];
    Memory::open(Process::own()).ok()?.read_resident(vdso.span.start, &mut bytes).then_some(())?;
    let mut file = File::from(memfd_create("vdso", MFdFlags::MFD_CLOEXEC).ok()?);
    file.write_all(&bytes).ok().map(|()| file)
}
