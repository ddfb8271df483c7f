//! Reads a process's page tables and memory, without stopping it. No page becomes resident unless a reader asks.

use std::cell::RefCell;
use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;

use memmap2::{Advice, MmapOptions};
use nix::sys::memfd::{MFdFlags, memfd_create};
use rangemap::RangeSet;
use rustc_hash::FxHashMap;

use super::{Fetch, Mapping, Pages, Process};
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
    /// Without root, a kernel may show the page tables and not the memory.
    contents: Option<File>,
    process: Process,
    /// Where regular files are mapped, as last read.
    files: RefCell<RangeSet<Address>>,
    /// A bit for each page that was present, by groups of 64.
    present: RefCell<FxHashMap<u64, u64>>,
}

impl Memory {
    pub fn open(process: Process) -> io::Result<Self> {
        Ok(Self {
            pagemap: File::open(process.path("pagemap"))?,
            contents: File::open(process.path("mem")).ok(),
            process,
            files: RefCell::default(),
            present: RefCell::default(),
        })
    }

    fn entries(&self, start: Address, entries: &mut [u64]) -> io::Result<()> {
        self.pagemap.read_exact_at(bytemuck::cast_slice_mut(entries), start.0 / PAGE_SIZE * 8)
    }

    /// Forgets which files are mapped, and which pages are present.
    pub fn refresh(&self) {
        self.present.borrow_mut().clear();
        self.files.borrow_mut().clear();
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
        self.contents.as_ref().is_some_and(|file| file.read_exact_at(into, address.0).is_ok())
    }
}

impl Pages for Memory {
    fn read_page(&self, start: Address, fetch: Fetch, into: &mut PageBytes) -> bool {
        // A device's memory never shows as present, and reading it could have effects.
        let is_of_file = || {
            let mut files = self.files.borrow_mut();
            if files.is_empty() {
                let mappings = self.process.mappings().unwrap_or_default().into_iter();
                let is_plain =
                    |found: &Mapping| found.inode != 0 && !found.is_shared && !found.path.starts_with("/dev");
                files.extend(mappings.filter(is_plain).map(|found| found.span));
            }
            files.contains(&start)
        };
        let (number, mut present) = (start.0 / PAGE_SIZE, self.present.borrow_mut());
        let (group, index) = (present.entry(number / 64).or_default(), number % 64);
        let mut entries = [0; 64];
        if *group >> index & 1 == 0
            && self.entries(Address((number - index) * PAGE_SIZE), &mut entries).is_ok()
        {
            *group = entries.iter().rev().fold(0, |bits, entry| bits << 1 | u64::from(entry & PRESENT != 0));
        }
        let is_swapped = page_flags(entries[index as usize]) == page::SWAPPED;
        (*group >> index & 1 != 0 || (fetch == Fetch::Metadata && (is_swapped || is_of_file())))
            && self.read_resident(start, into)
    }
}

fn page_flags(entry: u64) -> u8 {
    if entry & PRESENT == 0 {
        const MIGRATING_FILE: u64 = SWAPPED | FILE;
        return match entry & (SWAPPED | FILE | GUARD) {
            SWAPPED => page::SWAPPED,
            // A page on its way to another NUMA node shows as swapped, which a file's page otherwise never does.
            MIGRATING_FILE => page::RESIDENT | page::FILE,
            _ => 0,
        };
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

pub fn knows_zero_pages() -> bool {
    !zero_frames().is_empty()
}

/// The kernel's vDSO as a file. Every 64-bit process has the same one.
pub fn own_vdso() -> Option<File> {
    let vdso = Process::own().mappings().ok()?.into_iter().find(|mapping| mapping.is_labelled("[vdso]"))?;
    let mut bytes = vec![0; length(&vdso.span) as usize];
    Memory::open(Process::own()).ok()?.read_resident(vdso.span.start, &mut bytes).then_some(())?;
    file_of(&bytes)
}

/// A file in the tracer's memory.
pub fn file_of(bytes: &[u8]) -> Option<File> {
    let mut file = File::from(memfd_create("code", MFdFlags::MFD_CLOEXEC).ok()?);
    file.write_all(bytes).ok().map(|()| file)
}
