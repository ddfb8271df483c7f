//! Looks up a module's `.eh_frame`.

use std::ops::Range;
use std::sync::OnceLock;

use gimli::{
    BaseAddresses, CieOrFde, EhFrame, EhFrameHdr, EhFrameOffset, EndianSlice, LittleEndian, UnwindSection,
};
use object::{Object, ObjectSection};
use tracer_ebpf::unwind::Rule;

use super::elf::Elf;
use crate::arch;

type Section<'a> = EhFrame<EndianSlice<'a, LittleEndian>>;
type Entry<'a> = gimli::FrameDescriptionEntry<EndianSlice<'a, LittleEndian>>;

const MAX_BYTES: u64 = 256 << 20;

pub struct CallFrames {
    bases: BaseAddresses,
    /// Positions in the file.
    entries: Range<usize>,
    search_table: Option<Range<usize>>,
    /// Entries by their first address, for files without a search table, as static programs often are.
    index: OnceLock<Vec<(u64, usize)>>,
}

impl CallFrames {
    pub fn locate(elf: &Elf) -> Option<Self> {
        let find = |name| {
            let section = elf.section_by_name(name)?;
            let (start, length) = section.file_range().filter(|(_, length)| *length <= MAX_BYTES)?;
            Some((section.address(), start as usize..start.checked_add(length)? as usize))
        };
        let (address, entries) = find(".eh_frame")?;
        let mut bases = BaseAddresses::default().set_eh_frame(address);
        let search_table = find(".eh_frame_hdr").map(|(address, range)| {
            bases = bases.clone().set_eh_frame_hdr(address);
            range
        });
        Some(Self { bases, entries, search_table, index: OnceLock::new() })
    }

    /// `None` if no entry covers the address. An entry that no rule can express gives a cut.
    pub fn rule(&self, file: &[u8], address: u64) -> Option<Rule> {
        let section = EhFrame::new(file.get(self.entries.clone())?, LittleEndian);
        let entry = self.entry(file, &section, address)?;
        if entry.is_signal_trampoline() {
            return Some(Rule::of_kind(Rule::SIGNAL));
        }
        let mut context = gimli::UnwindContext::new();
        let row = entry.unwind_info_for_address(&section, &self.bases, &mut context, address).ok();
        let rule = row
            .and_then(|row| arch::cfi::rule(row, address, |bytes| Some(bytes.get(&section).ok()?.0.slice())));
        Some(rule.unwrap_or(Rule::of_kind(Rule::CUT)))
    }

    /// The addresses of the function, or the part of one, that has `address`.
    pub fn extent(&self, file: &[u8], address: u64) -> Option<Range<u64>> {
        let entry =
            self.entry(file, &EhFrame::new(file.get(self.entries.clone())?, LittleEndian), address)?;
        Some(entry.initial_address()..entry.end_address())
    }

    fn entry<'a>(&self, file: &'a [u8], section: &Section<'a>, address: u64) -> Option<Entry<'a>> {
        let header = self.search_table.clone().and_then(|range| file.get(range));
        let header = header.and_then(|bytes| EhFrameHdr::new(bytes, LittleEndian).parse(&self.bases, 8).ok());
        if let Some(table) = header.as_ref().and_then(|header| header.table()) {
            return table.fde_for_address(section, &self.bases, address, EhFrame::cie_from_offset).ok();
        }
        let index = self.index.get_or_init(|| self.build_index(section));
        let (_, offset) = index[index.partition_point(|(start, _)| *start <= address).checked_sub(1)?];
        let entry =
            section.fde_from_offset(&self.bases, EhFrameOffset(offset), EhFrame::cie_from_offset).ok()?;
        entry.contains(address).then_some(entry)
    }

    fn build_index(&self, section: &Section) -> Vec<(u64, usize)> {
        let mut index = Vec::new();
        let mut entries = section.entries(&self.bases);
        while let Ok(Some(entry)) = entries.next() {
            if let CieOrFde::Fde(partial) = entry
                && let Ok(entry) = partial.parse(EhFrame::cie_from_offset)
            {
                index.push((entry.initial_address(), entry.offset()));
            }
        }
        index.sort_unstable();
        index
    }
}
