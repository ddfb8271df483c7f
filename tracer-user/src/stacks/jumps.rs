//! Follows the jumps that leave a function, through the PLT and the GOT.

use std::ops::Range;

use object::read::elf::{Rela, SectionHeader, Sym};
use object::{LittleEndian as LE, SymbolIndex, elf};
use tracer_ebpf::unwind::Rule;

use super::Module;
use crate::arch::flow::{self, Destination};

pub enum Callee<'a> {
    /// An address in the same module.
    Own(u64),
    /// A function whose code is chosen as the program starts, by the address of its symbol.
    Indirect(u64),
    Imported(&'a [u8]),
}

impl Module {
    pub fn callee(&self, destination: Destination) -> Option<Callee<'_>> {
        match destination {
            Destination::Slot(slot) => self.slot_contents(slot),
            Destination::Address(address) => {
                let code = self.contents(&(address..address.checked_add(16)?)).unwrap_or_default();
                flow::stub_slot(code, address)
                    .map_or(Some(Callee::Own(address)), |slot| self.slot_contents(slot))
            }
        }
    }

    /// What a relocation puts into the pointer at `slot`.
    fn slot_contents(&self, slot: u64) -> Option<Callee<'_>> {
        let file = self.elf()?;
        let loaded = file.elf_section_table().iter();
        let loaded = loaded.filter(|section| section.sh_flags(LE) & u64::from(elf::SHF_ALLOC) != 0);
        let mut relocations =
            loaded.filter_map(|section| section.rela(LE, file.data()).ok()?).flat_map(|found| found.0);
        let relocation = relocations.find(|relocation| relocation.r_offset(LE) == slot)?;
        if relocation.r_type(LE, false) == crate::arch::INDIRECT_RELOCATION {
            return Some(Callee::Indirect(relocation.r_addend(LE) as u64));
        }
        let table = file.elf_dynamic_symbol_table();
        let symbol = table.symbol(SymbolIndex(relocation.r_sym(LE, false) as usize)).ok()?;
        Some(match symbol.st_type() {
            _ if symbol.is_undefined(LE) => Callee::Imported(table.symbol_name(LE, symbol).ok()?),
            elf::STT_GNU_IFUNC => Callee::Indirect(symbol.st_value(LE)),
            _ => Callee::Own(symbol.st_value(LE)),
        })
    }

    /// The other functions and parts of functions that the code at `addresses` jumps to, each with whether it is a
    /// function in its own right.
    pub fn jump_targets(&self, addresses: &Range<u64>) -> Vec<(Range<u64>, bool)> {
        let mut found: Vec<(Range<u64>, bool)> = Vec::new();
        for jump in flow::exits(self.contents(addresses).unwrap_or_default(), addresses.start).jumps {
            if let Some(Callee::Own(target)) = self.callee(jump.to)
                && found.iter().all(|(known, _)| !known.contains(&target))
                && let Some(extent) = self.extent(target)
            {
                found.push((extent, self.is_function_start(target)));
            }
        }
        found
    }

    /// Whether the return address is on top of the stack there.
    pub fn is_function_start(&self, address: u64) -> bool {
        let rule = self.rule(address, true);
        (rule.kind, rule.offset) == (Rule::FROM_SP, 8)
    }
}
