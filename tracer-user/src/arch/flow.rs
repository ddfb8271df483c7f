//! Finds the ways out of a function.

use iced_x86::{Code, Decoder, DecoderOptions, FlowControl, OpKind, Register};

#[derive(Debug, Default, PartialEq)]
pub struct Exits {
    /// The addresses of its `ret` instructions.
    pub returns: Vec<u64>,
    /// The addresses outside it that it jumps to.
    pub jumps: Vec<u64>,
}

/// `code` lies at `start`. It gives nothing if any of it does not decode, since a probe in the middle of an
/// instruction would corrupt the target.
pub fn exits(code: &[u8], start: u64) -> Exits {
    let mut exits = Exits::default();
    for instruction in Decoder::with_ip(64, code, start, DecoderOptions::NONE) {
        let target = instruction.near_branch64();
        match instruction.flow_control() {
            _ if instruction.is_invalid() => return Exits::default(),
            _ if instruction.code() == Code::Retnq => exits.returns.push(instruction.ip()),
            FlowControl::UnconditionalBranch | FlowControl::ConditionalBranch
                if instruction.op0_kind() == OpKind::NearBranch64
                    && target.wrapping_sub(start) >= code.len() as u64 =>
            {
                exits.jumps.push(target);
            }
            _ => {}
        }
    }
    exits
}

/// Whether `code` takes a stack pointer from memory other than its own frame, as a switch of coroutines does.
pub fn switches_stacks(code: &[u8]) -> bool {
    const MAX_SEARCHED_BYTES: usize = 64 << 20;
    Decoder::new(64, &code[..code.len().min(MAX_SEARCHED_BYTES)], DecoderOptions::NONE).into_iter().any(
        |found| {
            let is_foreign = !matches!(found.memory_base(), Register::RSP | Register::RBP);
            match found.code() {
                Code::Mov_r64_rm64 => {
                    found.op0_register() == Register::RSP && found.op1_kind() == OpKind::Memory && is_foreign
                }
                Code::Xchg_rm64_r64 => [found.op0_register(), found.op1_register()].contains(&Register::RSP),
                _ => false,
            }
        },
    )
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
        assert_eq!(exits(&code, 0x1000), Exits { returns: vec![0x1004], jumps: vec![0x110a] });
    }

    #[test]
    fn a_stack_pointer_from_another_frame_is_a_switch_and_one_from_its_own_is_not() {
        let (from_rsi, from_frame, exchange) =
            ([0x48, 0x8b, 0x26], [0x48, 0x8b, 0x65, 0xf8], [0x48, 0x87, 0x27]);
        assert_eq!([&from_rsi[..], &from_frame, &exchange].map(switches_stacks), [true, false, true]);
    }

    #[test]
    fn code_that_does_not_decode_has_no_exits() {
        assert_eq!(exits(&[0xc3, 0x06, 0xc3], 0), Exits::default());
    }
}
