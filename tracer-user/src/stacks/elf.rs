//! Parses an ELF file that anyone may have made, within limits that keep every later pass over it short.

use anyhow::{Result, ensure};
use object::read::elf::{ElfFile64, FileHeader, SectionHeader, Sym, SymbolTable};
use object::{LittleEndian as LE, elf};

pub type Elf<'a> = ElfFile64<'a, LE>;
type Header = elf::FileHeader64<LE>;
pub type Symbol = elf::Sym64<LE>;

const MAX_SECTIONS: usize = 1 << 14;
/// Of section names, and of notes.
const MAX_SMALL_BYTES: u64 = 1 << 20;
/// Of symbols, and of relocations: about 22 million.
const MAX_TABLE_BYTES: u64 = 512 << 20;
/// No name that is looked for is longer.
const MAX_NAME_BYTES: usize = 256;

pub fn parse(bytes: &[u8]) -> Result<Elf<'_>> {
    let header = Header::parse(bytes)?;
    let (sections, segments) = (header.section_headers(LE, bytes)?, header.program_headers(LE, bytes)?);
    let names = header.shstrndx(LE, bytes).ok().and_then(|index| sections.get(index as usize));
    let total = |sorts: &[u32]| {
        let members = sections.iter().filter(|section| sorts.contains(&section.sh_type(LE)));
        members.fold(0_u64, |sum, section| sum.saturating_add(section.sh_size(LE)))
    };
    let notes = segments.iter().filter(|segment| segment.p_type.get(LE) == elf::PT_NOTE);
    ensure!(
        sections.len().max(segments.len()) <= MAX_SECTIONS
            && names.is_none_or(|names| names.sh_size(LE) <= MAX_SMALL_BYTES)
            && notes.fold(total(&[elf::SHT_NOTE]), |sum, notes| sum.saturating_add(notes.p_filesz.get(LE)))
                <= 16 * MAX_SMALL_BYTES
            && total(&[elf::SHT_SYMTAB, elf::SHT_DYNSYM]).max(total(&[elf::SHT_RELA, elf::SHT_REL]))
                <= MAX_TABLE_BYTES,
        "its tables are too large"
    );
    Ok(Elf::parse(bytes)?)
}

/// The symbols of a table that have short names.
pub fn symbols<'a>(
    file: &Elf<'a>,
    table: &SymbolTable<'a, Header>,
) -> impl Iterator<Item = (&'a [u8], &'a Symbol)> + use<'a> {
    let section = file.elf_section_table().section(table.string_section()).ok();
    let strings = section.and_then(|section| section.data(LE, file.data()).ok()).unwrap_or_default();
    table.symbols().iter().filter_map(move |symbol| {
        let rest = strings.get(symbol.st_name(LE) as usize..)?;
        Some((
            std::ffi::CStr::from_bytes_until_nul(&rest[..rest.len().min(MAX_NAME_BYTES)]).ok()?.to_bytes(),
            symbol,
        ))
    })
}
