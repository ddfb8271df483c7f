//! An ELF file that a target has mapped. It is held open, so it can be read after the target has ended or the
//! file has been replaced.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, ensure};
use memmap2::Mmap;
use object::read::elf::{FileHeader, ProgramHeader, Sym};
use object::{LittleEndian as LE, Object, elf};
use tracer_ebpf::unwind::Rule;

use super::call_frames::CallFrames;
use super::elf::{Elf, Symbol, parse, symbols};
use crate::arch;
use crate::host::{Guarded, Root, TargetFile, map, reopening_path};
use crate::ids::FileOffset;

/// Of those that `functions` gives.
const MAX_FUNCTIONS: usize = 4096;
const MAX_FUNCTION_BYTES: u64 = 64 << 10;

pub struct Module {
    /// As the target sees it, under `root`.
    pub path: PathBuf,
    pub root: Arc<Root>,
    pub(super) file: File,
    /// The target's file, if `file` is a copy of it.
    original: Option<Guarded>,
    /// Where probes may be put.
    pub probed_offsets: Vec<u64>,
    bytes: Mmap,
    fingerprint: Option<(u64, u32)>,
    segments: Vec<Segment>,
    call_frames: Option<CallFrames>,
    pub entry: u64,
}

/// Addresses in a module are the ones that it was linked for.
struct Segment {
    addresses: Range<u64>,
    offset: u64,
    is_code: bool,
}

pub struct Function<'a> {
    pub name: &'a str,
    pub addresses: Range<u64>,
    pub code: &'a [u8],
}

fn addresses(symbol: &Symbol) -> Range<u64> {
    symbol.st_value(LE)..symbol.st_value(LE).saturating_add(symbol.st_size(LE))
}

fn find<'a>(mut symbols: impl Iterator<Item = (&'a [u8], &'a Symbol)>, wanted: &str) -> Option<Range<u64>> {
    symbols
        .find(|(name, symbol)| *name == wanted.as_bytes() && !symbol.is_undefined(LE))
        .map(|(_, symbol)| addresses(symbol))
}

/// Its length, and a checksum of its start, where the headers and the build id are.
fn fingerprint(file: &File) -> Option<(u64, u32)> {
    let mut start = [0; 4096];
    let length = file.read_at(&mut start, 0).ok()?;
    Some((file.metadata().ok()?.len(), crc32fast::hash(&start[..length])))
}

impl Module {
    pub fn open(file: impl Into<TargetFile>, path: &Path, root: Arc<Root>) -> Result<Self> {
        let (file, original) = file.into().readable(path)?;
        let bytes = map(&file)?;
        let elf = parse(&bytes)?;
        ensure!(elf.elf_header().e_machine(LE) == arch::ELF_MACHINE, "it is for another processor");
        let loaded = elf.elf_program_headers().iter().filter(|header| header.p_type(LE) == elf::PT_LOAD);
        let segments = loaded
            .map(|header| Segment {
                addresses: header.p_vaddr(LE)..header.p_vaddr(LE).saturating_add(header.p_filesz(LE)),
                offset: header.p_offset(LE),
                is_code: header.p_flags(LE) & elf::PF_X != 0,
            })
            .collect();
        let (call_frames, entry) = (CallFrames::locate(&elf), elf.entry());
        let fingerprint = fingerprint(&file);
        Ok(Self {
            path: path.to_owned(),
            root,
            fingerprint,
            file,
            original,
            probed_offsets: Vec::new(),
            bytes,
            segments,
            call_frames,
            entry,
        })
    }

    pub fn elf(&self) -> Option<Elf<'_>> {
        parse(&self.bytes).ok()
    }

    pub fn name(&self) -> String {
        self.path.file_name().unwrap_or(self.path.as_os_str()).to_string_lossy().into_owned()
    }

    /// A path by which to put probes on this very file, whatever has become of its name.
    pub fn handle(&self) -> PathBuf {
        match &self.original {
            Some(original) => original.handle(&self.probed_offsets),
            None => reopening_path(&self.file),
        }
    }

    /// The addresses from the first to the last byte of code.
    pub fn code(&self) -> Option<Range<u64>> {
        let code =
            || self.segments.iter().filter(|segment| segment.is_code).map(|segment| &segment.addresses);
        Some(code().map(|addresses| addresses.start).min()?..code().map(|addresses| addresses.end).max()?)
    }

    /// The address that the start of an executable mapping of `length` bytes at `offset` stands for.
    pub fn code_address(&self, offset: FileOffset, length: u64) -> Option<u64> {
        let segment = self.segments.iter().find(|segment| {
            let end = segment.offset.saturating_add(segment.addresses.end - segment.addresses.start);
            segment.is_code && offset.0 < end && segment.offset < offset.0.saturating_add(length)
        })?;
        Some(segment.addresses.start.wrapping_add(offset.0).wrapping_sub(segment.offset))
    }

    /// The dynamic loader that this program asks for.
    pub fn interpreter(&self) -> Option<PathBuf> {
        let elf = self.elf()?;
        let path =
            elf.elf_program_headers().iter().find_map(|header| header.interpreter(LE, elf.data()).ok()?)?;
        Some(crate::host::path_from_bytes(path))
    }

    pub fn has_section(&self, name: &str) -> bool {
        self.elf().is_some_and(|elf| elf.section_by_name(name).is_some())
    }

    /// The addresses of an exported symbol.
    pub fn exported(&self, name: &str) -> Option<Range<u64>> {
        let elf = self.elf()?;
        find(symbols(&elf, elf.elf_dynamic_symbol_table()), name)
    }

    /// The addresses of a symbol from either table.
    pub fn symbol(&self, name: &str) -> Option<Range<u64>> {
        let elf = self.elf()?;
        self.exported(name).or_else(|| find(symbols(&elf, elf.elf_symbol_table()), name))
    }

    /// Where the symbols with these names start, in all their versions.
    pub fn addresses_of(&self, names: &[&str]) -> Vec<u64> {
        let Some(elf) = self.elf() else { return Vec::new() };
        symbols(&elf, elf.elf_dynamic_symbol_table())
            .chain(symbols(&elf, elf.elf_symbol_table()))
            .filter(|(name, symbol)| {
                !symbol.is_undefined(LE) && names.iter().any(|wanted| wanted.as_bytes() == *name)
            })
            .map(|(_, symbol)| symbol.st_value(LE))
            .collect()
    }

    /// A file that is overwritten in place is no longer what the target has loaded.
    pub fn is_unchanged(&self) -> bool {
        fingerprint(&self.file) == self.fingerprint
            && self.original.as_ref().is_none_or(Guarded::is_unchanged)
    }

    pub fn file_offset(&self, address: u64) -> Option<FileOffset> {
        let segment = self.segments.iter().find(|segment| segment.addresses.contains(&address))?;
        segment.offset.checked_add(address - segment.addresses.start).map(FileOffset)
    }

    /// What the file has at `addresses`.
    pub fn contents(&self, addresses: &Range<u64>) -> Option<&[u8]> {
        let from = self.bytes.get(self.file_offset(addresses.start)?.0 as usize..)?;
        from.get(..addresses.end.checked_sub(addresses.start)? as usize)
    }

    /// The function, or the part of one, that `.eh_frame` has at `address`.
    pub fn extent(&self, address: u64) -> Option<Range<u64>> {
        let extent = self.call_frames.as_ref()?.extent(&self.bytes, address)?;
        (extent.end.wrapping_sub(extent.start) <= 16 * MAX_FUNCTION_BYTES).then_some(extent)
    }

    pub fn has_call_frames_at(&self, address: u64) -> bool {
        self.call_frames.as_ref().is_some_and(|frames| frames.extent(&self.bytes, address).is_some())
    }

    /// The functions defined here whose names are `wanted`, each once for every name and symbol table. A library's
    /// hidden ones count only if `with_hidden`.
    pub fn functions(&self, with_hidden: bool, wanted: impl Fn(&str) -> bool) -> Vec<Function<'_>> {
        let Some(elf) = self.elf() else { return Vec::new() };
        // A library can only stand in for the allocator through the symbols that it exports.
        let is_program = elf.elf_header().e_type(LE) == elf::ET_EXEC || self.entry != 0;
        let internal =
            (is_program || with_hidden).then(|| symbols(&elf, elf.elf_symbol_table())).into_iter().flatten();
        symbols(&elf, elf.elf_dynamic_symbol_table())
            .chain(internal)
            .filter(|(_, symbol)| {
                symbol.st_type() == elf::STT_FUNC
                    && !symbol.is_undefined(LE)
                    && symbol.st_size(LE) <= MAX_FUNCTION_BYTES
            })
            .filter_map(|(name, symbol)| {
                let (name, addresses) =
                    (str::from_utf8(name).ok().filter(|name| wanted(name))?, addresses(symbol));
                Some(Function { name, code: self.contents(&addresses)?, addresses })
            })
            .take(MAX_FUNCTIONS)
            .collect()
    }

    /// How to find the caller of the code at `address`.
    pub fn rule(&self, address: u64, is_interrupted: bool) -> Rule {
        /// Entry points are a few lines of assembly, and some have no call frame information.
        const ENTRY_STUB_BYTES: u64 = 64;
        let is_entry = self.entry != 0 && address.wrapping_sub(self.entry) < ENTRY_STUB_BYTES;
        let from_instructions = || {
            let segment = self.segments.iter().find(|segment| segment.addresses.contains(&address))?;
            let length = segment.addresses.end - segment.addresses.start;
            let code = self.bytes.get(segment.offset as usize..)?.get(..length as usize)?;
            let resume = address - segment.addresses.start + u64::from(!is_interrupted);
            arch::epilogue::rule(code, resume as usize, is_interrupted)
        };
        (self.call_frames.as_ref().and_then(|frames| frames.rule(&self.bytes, address)))
            .or(is_entry.then_some(Rule::of_kind(Rule::ROOT)))
            .or_else(from_instructions)
            .unwrap_or(Rule::of_kind(Rule::CUT))
    }
}
