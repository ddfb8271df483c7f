//! Finds the ways out of a function.

use iced_x86::{Code, Decoder, DecoderOptions, FlowControl, OpKind, Register};

#[derive(Debug, Default, PartialEq)]
pub struct Exits {
    /// The addresses of its `ret` instructions.
    pub returns: Vec<u64>,
    /// Those that lead outside it, as far as the instruction tells where.
    pub jumps: Vec<Jump>,
    /// It also jumps through a register.
    pub has_computed_jump: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Jump {
    pub at: u64,
    pub to: Destination,
    pub is_conditional: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Destination {
    Address(u64),
    /// The address of a pointer, such as one in the GOT.
    Slot(u64),
}

/// `code` lies at `start`. It gives nothing if any of it does not decode, since a probe in the middle of an
/// instruction would corrupt the target.
pub fn exits(code: &[u8], start: u64) -> Exits {
    let mut exits = Exits::default();
    for instruction in Decoder::with_ip(64, code, start, DecoderOptions::NONE) {
        let (at, target) = (instruction.ip(), instruction.near_branch64());
        let is_conditional = instruction.flow_control() == FlowControl::ConditionalBranch;
        let to = match instruction.flow_control() {
            _ if instruction.is_invalid() => return Exits::default(),
            _ if instruction.code() == Code::Retnq => {
                exits.returns.push(at);
                continue;
            }
            FlowControl::UnconditionalBranch | FlowControl::ConditionalBranch
                if instruction.op0_kind() == OpKind::NearBranch64
                    && target.wrapping_sub(start) >= code.len() as u64 =>
            {
                Destination::Address(target)
            }
            FlowControl::IndirectBranch if instruction.is_ip_rel_memory_operand() => {
                Destination::Slot(instruction.ip_rel_memory_address())
            }
            FlowControl::IndirectBranch if instruction.op0_kind() == OpKind::Register => {
                exits.has_computed_jump = true;
                continue;
            }
            _ => continue,
        };
        exits.jumps.push(Jump { at, to, is_conditional });
    }
    exits
}

/// How many bytes at the start of `code` run on into each other. That stands in for a function whose end is not known.
pub fn run_length(code: &[u8]) -> Option<u64> {
    let last = Decoder::new(64, code, DecoderOptions::NONE).into_iter().find(|instruction| {
        use FlowControl::*;
        instruction.code() == Code::Hlt
            || !matches!(instruction.flow_control(), Next | ConditionalBranch | Call | IndirectCall)
    })?;
    (!last.is_invalid()).then(|| last.next_ip())
}

/// The addresses that `code` computes from its own, such as the variants that a resolver chooses among.
pub fn addresses_taken(code: &[u8], start: u64) -> impl Iterator<Item = u64> {
    let instructions = Decoder::with_ip(64, code, start, DecoderOptions::NONE).into_iter();
    instructions
        .filter(|instruction| instruction.code() == Code::Lea_r64_m && instruction.is_ip_rel_memory_operand())
        .map(|instruction| instruction.ip_rel_memory_address())
}

/// If `code` only jumps through a pointer, as an entry of the PLT does, the address of that pointer.
pub fn stub_slot(code: &[u8], start: u64) -> Option<u64> {
    let mut instructions = Decoder::with_ip(64, code, start, DecoderOptions::NONE).into_iter();
    let first = instructions.find(|instruction| instruction.code() != Code::Endbr64)?;
    (first.code() == Code::Jmp_rm64 && first.is_ip_rel_memory_operand())
        .then(|| first.ip_rel_memory_address())
}

/// Whether `code` starts by writing far below the stack pointer, as HotSpot's methods do before they make a frame.
pub fn tests_stack(code: &[u8]) -> bool {
    let first = Decoder::new(64, code, DecoderOptions::NONE).decode();
    first.code() == Code::Mov_rm32_r32
        && first.memory_base() == Register::RSP
        && (first.memory_displacement64() as i64) <= -4096
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn returns_and_jumps_that_leave_are_found_and_an_operand_is_no_return() {
        let (mov_al_c3, je_inside, ret, jmp_far) = ([0xb0, 0xc3], [0x74, 1], [0xc3], [0xe9, 0, 1, 0, 0]);
        let code = [&mov_al_c3[..], &je_inside, &ret, &jmp_far].concat();
        let jump = Jump { at: 0x1005, to: Destination::Address(0x110a), is_conditional: false };
        assert_eq!(
            exits(&code, 0x1000),
            Exits { returns: vec![0x1004], jumps: vec![jump], ..Exits::default() }
        );
    }

    #[test]
    fn a_run_goes_on_past_a_branch_and_a_call_and_ends_with_a_return() {
        let (je, call, ret, push) = ([0x74, 9], [0xe8, 0, 1, 0, 0], [0xc3], [0x53]);
        assert_eq!(run_length(&[&je[..], &call, &ret, &push].concat()), Some(8));
        assert_eq!([run_length(&push), run_length(&[0x53, 0x06, 0xc3])], [None; 2]);
    }

    #[test]
    fn code_that_does_not_decode_has_no_exits() {
        assert_eq!(exits(&[0xc3, 0x06, 0xc3], 0), Exits::default());
    }
}
