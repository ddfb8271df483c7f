//! Reduces a row of call frame information to a [`Rule`] that the probes can follow.

use gimli::{CfaRule, Register, RegisterRule, UnwindTableRow, X86_64};
use tracer_ebpf::unwind::Rule;

/// `expression` gives the bytes of a DWARF expression in the row.
pub fn rule<'a>(
    row: &UnwindTableRow<usize>,
    pc: u64,
    expression: impl Fn(&gimli::UnwindExpression<usize>) -> Option<&'a [u8]>,
) -> Option<Rule> {
    match row.register(X86_64::RA) {
        None | Some(RegisterRule::Undefined) => return Some(Rule::of_kind(Rule::ROOT)),
        Some(RegisterRule::Offset(-8)) => {}
        Some(_) => return None,
    }
    let (kind, offset) = match row.cfa() {
        CfaRule::RegisterAndOffset { register: X86_64::RSP, offset } => (Rule::FROM_SP, *offset),
        CfaRule::RegisterAndOffset { register: X86_64::RBP, offset } => (Rule::FROM_BP, *offset),
        CfaRule::RegisterAndOffset { register: X86_64::RBX, offset } => (Rule::FROM_BX, *offset),
        CfaRule::RegisterAndOffset { .. } => return None,
        CfaRule::Expression(bytes) => known_expression(expression(bytes)?, pc)?,
    };
    let bp_slot = match row.register(X86_64::RBP) {
        // The step itself restores `bp` in a realigned frame.
        Some(RegisterRule::Expression(bytes))
            if kind == Rule::REALIGNED && expression(&bytes)? == [BREG_BP, 0] =>
        {
            Rule::SLOT_UNCHANGED
        }
        _ if kind == Rule::REALIGNED => Rule::SLOT_UNKNOWN,
        _ => slot(row, X86_64::RBP),
    };
    Some(Rule { offset: offset.try_into().ok()?, kind, bp_slot, bx_slot: slot(row, X86_64::RBX), unused: 0 })
}

const BREG_BP: u8 = gimli::DW_OP_breg6.0;
const BREG_SP: u8 = gimli::DW_OP_breg7.0;
const BREG_IP: u8 = gimli::DW_OP_breg16.0;
const DEREF: u8 = gimli::DW_OP_deref.0;
const LITERAL_0: u8 = gimli::DW_OP_lit0.0;

/// The two expressions that toolchains emit for a frame address.
fn known_expression(bytes: &[u8], pc: u64) -> Option<(u8, i64)> {
    match *bytes {
        // GCC, for a function that realigns its stack.
        [BREG_BP, ref offset @ .., DEREF] => {
            let mut offset = gimli::EndianSlice::new(offset, gimli::LittleEndian);
            let value = gimli::leb128::read::signed(&mut offset).ok()?;
            offset.is_empty().then_some((Rule::REALIGNED, value))
        }
        // The linker, for 16-byte PLT entries that push a word part of the way through.
        [BREG_SP, 8, BREG_IP, 0, _, _, pushed_at, _, _, _, _] => {
            let has_pushed = pc % 16 >= u64::from(pushed_at.checked_sub(LITERAL_0)?);
            Some((Rule::FROM_SP, if has_pushed { 16 } else { 8 }))
        }
        _ => None,
    }
}

fn slot(row: &UnwindTableRow<usize>, register: Register) -> u8 {
    match row.register(register) {
        None | Some(RegisterRule::SameValue) => Rule::SLOT_UNCHANGED,
        Some(RegisterRule::Offset(offset)) if offset < 0 && offset % 8 == 0 => {
            u8::try_from(offset / -8).unwrap_or(Rule::SLOT_UNKNOWN)
        }
        Some(_) => Rule::SLOT_UNKNOWN,
    }
}
