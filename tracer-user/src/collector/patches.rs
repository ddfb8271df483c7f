//! Tells whether a process has rewritten its allocator in memory, as hot patchers do.
//!
//! The kernel takes a probed instruction from the file, and does not look at what the process has there. A breakpoint
//! in a patch would corrupt it.

use super::code::Code;
use super::modules::Binary;
use crate::arch::BREAKPOINT;
use crate::host::{Memory, Process};
use crate::ids::{Address, PAGE_SIZE};
use crate::ledger::page;

pub fn is_patched(process: Process, code: &Code, binary: &Binary) -> bool {
    let (Some(allocator), Ok(memory)) = (&binary.allocator, Memory::open(process)) else { return false };
    // A page that has been written to is the process's own. Reading any other could make it resident.
    let is_own = |address: Address| {
        let flags = memory.scan(&address.page_start().span(PAGE_SIZE)).pages;
        flags.iter().any(|flags| *flags != 0 && flags & page::FILE == 0)
    };
    let differs = |start: Address, original: &[u8]| {
        let (head, rest) = original.split_at(original.len().min((start.page_end() - start) as usize));
        let pages =
            (0..).map(|index| start.page_end() + index * PAGE_SIZE).zip(rest.chunks(PAGE_SIZE as usize));
        [(start, head)].into_iter().chain(pages).any(|(address, original)| {
            let mut bytes = vec![0; original.len()];
            is_own(address)
                && memory.read_resident(address, &mut bytes)
                && bytes.iter().zip(original).any(|(byte, original)| byte != original && *byte != BREAKPOINT)
        })
    };
    // The record of an unmap or an exec may still be on its way.
    let is_mapped = |address: Address, offset: u64| {
        process.mappings().unwrap_or_default().iter().any(|mapping| {
            mapping.span.contains(&address)
                && Some(mapping.inode) == binary.inode
                && mapping.offset.0 + (address - mapping.span.start) == offset
        })
    };
    code.map.places_of(&binary.module).any(|placed| {
        allocator.probed_code.iter().any(|part| {
            let address = Address(part.start.wrapping_add(placed.bias));
            binary.module.contents(part).is_some_and(|original| differs(address, original))
                && binary.module.file_offset(part.start).is_some_and(|offset| is_mapped(address, offset.0))
        })
    })
}
