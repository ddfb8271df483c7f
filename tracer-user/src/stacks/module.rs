//! An ELF file that a target has mapped. It is held open, so it can be read after the target has ended or the
//! file has been replaced.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use anyhow::{Result, ensure};
use memmap2::Mmap;
use object::read::elf::{FileHeader, ProgramHeader, Sym};
use object::{LittleEndian as LE, Object, ObjectSymbol, ObjectSymbolTable, RelocationTarget, elf};
use tracer_ebpf::unwind::Rule;

use super::call_frames::CallFrames;
use super::elf::{Elf, Symbol, parse, symbols};
use crate::arch;
use crate::host::{Guarded, Root, TargetFile, map, reopening_path};
use crate::ids::FileOffset;

/// Of those that `functions` gives.
const MAX_FUNCTIONS: usize = 4096;
const MAX_FUNCTION_BYTES: u64 = 64 << 10;
const STACK_SWITCHES: [&str; 8] = [
    "swapcontext",
    "setcontext",
    "jump_fcontext",
    "co_switch",
    "coctx_swap",
    "acosw",
    "libucontext_swapcontext",
    "fiber_switch",
];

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
    uses_coroutines: OnceLock<bool>,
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
    pub offset: FileOffset,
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
        let (fingerprint, uses_coroutines) = (fingerprint(&file), OnceLock::new());
        Ok(Self {
            path: path.to_owned(),
            root,
            fingerprint,
            uses_coroutines,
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

    /// Whether it calls or has a function that switches stacks. A C library only offers them.
    pub fn uses_coroutines(&self) -> bool {
        let search = |elf: Elf| {
            let mut all =
                symbols(&elf, elf.elf_dynamic_symbol_table()).chain(symbols(&elf, elf.elf_symbol_table()));
            all.any(|(name, _)| STACK_SWITCHES.iter().any(|known| known.as_bytes() == name))
        };
        *self
            .uses_coroutines
            .get_or_init(|| self.exported("__libc_start_main").is_none() && self.elf().is_some_and(search))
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

    /// The other functions and parts of functions that the code at `addresses` jumps to, each with whether it is a
    /// function in its own right.
    pub fn jump_targets(&self, addresses: &Range<u64>) -> Vec<(Range<u64>, bool)> {
        let targets = arch::flow::exits(self.contents(addresses).unwrap_or_default(), addresses.start).jumps;
        let mut found: Vec<(Range<u64>, bool)> = Vec::new();
        for target in targets.into_iter().filter_map(|target| self.through_stub(target)) {
            if found.iter().all(|(known, _)| !known.contains(&target))
                && let Some(extent) =
                    self.call_frames.as_ref().and_then(|frames| frames.extent(&self.bytes, target))
                && extent.end.wrapping_sub(extent.start) <= 16 * MAX_FUNCTION_BYTES
            {
                let rule = self.rule(target, true);
                found.push((extent, (rule.kind, rule.offset) == (Rule::FROM_SP, 8)));
            }
        }
        found
    }

    /// Where a jump to `address` leads, if that is in this module.
    fn through_stub(&self, address: u64) -> Option<u64> {
        let code = self.contents(&(address..address.checked_add(16)?)).unwrap_or_default();
        let Some(slot) = arch::flow::stub_slot(code, address) else { return Some(address) };
        let elf = self.elf()?;
        let (_, relocation) = elf.dynamic_relocations()?.find(|(at, _)| *at == slot)?;
        let RelocationTarget::Symbol(index) = relocation.target() else { return None };
        let symbol = elf.dynamic_symbol_table()?.symbol_by_index(index).ok()?;
        symbol.is_definition().then(|| symbol.address())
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
                let (offset, code) = (self.file_offset(addresses.start)?, self.contents(&addresses)?);
                Some(Function { name, addresses, offset, code })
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
