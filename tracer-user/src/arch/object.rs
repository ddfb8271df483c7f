//! Links a JIT's ELF object where it lies, so that its symbols, lines and call frames read like any program's.

use object::read::elf::{FileHeader, SectionHeader, Sym};
use object::{LittleEndian as LE, SymbolIndex, elf};

type Header = elf::FileHeader64<LE>;
type Section = elf::SectionHeader64<LE>;

/// Gives each section its offset in the file as its address, and gives the address of the code of `code_bytes`.
pub fn link(bytes: &mut [u8], code_bytes: u64) -> Option<u64> {
    let original = bytes.to_vec();
    let header = Header::parse(&*original).ok()?;
    let sections = header.sections(LE, &*original).ok()?;
    let symbols = sections.symbols(LE, &*original, elf::SHT_SYMTAB).ok()?;
    let address = |section: &Section| {
        if section.sh_flags(LE) & u64::from(elf::SHF_ALLOC) != 0 { section.sh_offset(LE) } else { 0 }
    };
    let value = |symbol: &elf::Sym64<LE>| {
        let section = sections.iter().nth(symbol.st_shndx(LE).into());
        symbol.st_value(LE).wrapping_add(section.map_or(0, address))
    };
    let mut write = |at: u64, new: &[u8]| {
        bytes.get_mut(usize::try_from(at).ok()?..)?.get_mut(..new.len()).map(|old| old.copy_from_slice(new))
    };

    for (index, section) in (0..).zip(sections.iter()) {
        let mut linked = *section;
        linked.sh_addr.set(LE, address(section));
        if let Some((relocations, _)) = section.rela(LE, &*original).ok()? {
            linked.sh_type.set(LE, elf::SHT_NULL);
            let target = sections.iter().nth(section.sh_info(LE) as usize)?;
            for relocation in relocations {
                let symbol = symbols.symbol(SymbolIndex(relocation.r_sym(LE, false) as usize));
                let absolute = symbol.map_or(0, value).wrapping_add_signed(relocation.r_addend.get(LE));
                let at = target.sh_offset(LE).checked_add(relocation.r_offset.get(LE))?;
                let (number, length) = match relocation.r_type(LE, false) {
                    elf::R_X86_64_64 => (absolute, 8),
                    elf::R_X86_64_32 => (absolute, 4),
                    elf::R_X86_64_PC64 => (absolute.wrapping_sub(at), 8),
                    elf::R_X86_64_PC32 => (absolute.wrapping_sub(at), 4),
                    _ => continue,
                };
                write(at, &number.to_le_bytes()[..length])?;
            }
        }
        write(header.e_shoff(LE) + index * size_of::<Section>() as u64, object::bytes_of(&linked))?;
    }
    let table = sections.section(symbols.section()).ok()?.sh_offset(LE);
    for (index, symbol) in (0..).zip(symbols.iter()) {
        let mut linked = *symbol;
        linked.st_value.set(LE, value(symbol));
        write(table + index * size_of_val(symbol) as u64, object::bytes_of(&linked))?;
    }
    let mut linked = *header;
    linked.e_type.set(LE, elf::ET_EXEC);
    write(0, object::bytes_of(&linked))?;

    let mut code = sections.iter().filter(|section| {
        section.sh_flags(LE) & u64::from(elf::SHF_EXECINSTR) != 0 && section.sh_size(LE) == code_bytes
    });
    code.next().filter(|_| code.next().is_none()).map(address)
}
