//! Finds the conditional branch from which a function runs straight to a `ret`, with its result already in a register.
//! A probe there sees what one on the `ret` would, and the kernel need not single-step it.

use iced_x86::{Code, Decoder, DecoderOptions, FlowControl, Instruction, OpKind, Register};
use tracer_ebpf::site::{Epilogue, Site};

use super::prologue::starts_emulated;
use super::{REGISTERS, copied_register, writes};

/// In the order of [`Epilogue::saved`].
const UNWOUND: [Register; 3] = [Register::RBP, Register::RBX, Register::R13];

#[derive(Debug, PartialEq)]
pub struct LastBranch {
    pub at: u64,
    pub frame_bytes: u16,
    pub epilogue: Epilogue,
}

/// For the `ret` at `return_at` in `code`, which lies at `start`. `entered_at` has the addresses that other code jumps to.
pub fn find(code: &[u8], start: u64, return_at: u64, entered_at: &[u64]) -> Option<LastBranch> {
    let all: Vec<Instruction> = Decoder::with_ip(64, code, start, DecoderOptions::NONE).into_iter().collect();
    // A jump table can lead anywhere.
    let has_table = |jump: &Instruction| {
        jump.flow_control() == FlowControl::IndirectBranch && !jump.is_ip_rel_memory_operand()
    };
    (!all.iter().any(has_table)).then_some(())?;
    let is_joined = |address| {
        entered_at.contains(&address)
            || all
                .iter()
                .any(|jump| jump.op0_kind() == OpKind::NearBranch64 && jump.near_branch64() == address)
    };
    let (mut result, mut frame_bytes, mut saved) = (Register::RAX, 0_u16, [0; 3]);
    for instruction in all.iter().rev().skip_while(|instruction| instruction.ip() >= return_at) {
        (!is_joined(instruction.next_ip()) && frame_bytes <= Site::MAX_FRAME_BYTES).then_some(())?;
        if instruction.is_jcc_short_or_near() {
            let bytes = &code[(instruction.ip() - start) as usize..];
            let condition = bytes[usize::from(instruction.is_jcc_near())] & 0xf;
            let result = REGISTERS.iter().position(|register| *register == result)? as u8;
            let found = LastBranch {
                at: instruction.ip(),
                frame_bytes,
                epilogue: Epilogue { condition, result, saved },
            };
            return (starts_emulated(bytes) && frame_bytes % 8 == 0).then_some(found);
        }
        (instruction.flow_control() == FlowControl::Next).then_some(())?;
        frame_bytes = frame_bytes.checked_add(stack_release(instruction)?)?;
        for (register, words) in UNWOUND.into_iter().zip(&mut saved) {
            if *words == 0 && writes(instruction, register) {
                let is_known =
                    instruction.code() == Code::Pop_r64 && frame_bytes / 8 <= Site::MAX_SAVED_WORDS.into();
                *words = is_known.then_some((frame_bytes / 8) as u8)?;
            }
        }
        if writes(instruction, result) {
            result = copied_register(instruction)?;
        }
    }
    None
}

/// By how much it raises the stack pointer, if that is known.
fn stack_release(instruction: &Instruction) -> Option<u16> {
    match instruction.code() {
        Code::Pop_r64 => Some(8),
        Code::Add_rm64_imm8 | Code::Add_rm64_imm32 if instruction.op0_register() == Register::RSP => {
            instruction.immediate(1).try_into().ok()
        }
        _ => (!writes(instruction, Register::RSP)).then_some(0),
    }
}

#[cfg(test)]
mod tests {
    use tracer_ebpf::arch::Registers;
    use tracer_ebpf::site::Signature;

    use super::*;

    const JNE_FAR: &[u8] = &[0x0f, 0x85, 0x00, 0x01, 0x00, 0x00];
    const MOV_RAX_RBX: &[u8] = &[0x48, 0x89, 0xd8];
    const LOAD_RAX: &[u8] = &[0x48, 0x8b, 0x07];
    const ADD_RSP_16: &[u8] = &[0x48, 0x83, 0xc4, 0x10];
    const POP_RBX_RBP_R12: &[u8] = &[0x5b, 0x5d, 0x41, 0x5c];

    fn before_return(code: &[&[u8]], entered_at: &[u64]) -> Option<LastBranch> {
        let code = [&code.concat()[..], &[0xc3]].concat();
        find(&code, 0, code.len() as u64 - 1, entered_at)
    }

    #[test]
    fn the_result_and_the_saved_registers_are_followed_back_to_the_branch() {
        let epilogue = Epilogue { condition: 5, result: 5, saved: [2, 3, 0] };
        let found = before_return(&[LOAD_RAX, JNE_FAR, ADD_RSP_16, MOV_RAX_RBX, POP_RBX_RBP_R12], &[]);
        assert_eq!(found, Some(LastBranch { at: 3, frame_bytes: 40, epilogue }));
        let site = Site::new(Signature::LastBranch, 40, false).with(epilogue);
        assert_eq!((site.epilogue(), site.frame_bytes(), site.is_exit()), (epilogue, 40, true));
    }

    #[test]
    fn there_is_none_if_the_result_comes_later_or_another_path_joins() {
        let (back_to_pop, through_table) = (&[0x74, 6][..], &[0xff, 0xe0][..]);
        assert_eq!(before_return(&[JNE_FAR, LOAD_RAX], &[]), None);
        assert_eq!(before_return(&[JNE_FAR, POP_RBX_RBP_R12], &[7]), None);
        assert_eq!(before_return(&[back_to_pop, JNE_FAR, POP_RBX_RBP_R12], &[]), None);
        assert_eq!(before_return(&[through_table, JNE_FAR, POP_RBX_RBP_R12], &[]), None);
    }

    #[test]
    fn the_probes_judge_every_condition_as_a_comparison_would() {
        for (left, right) in [(1_i64, 2_i64), (2, 1), (3, 3), (-1, 1), (i64::MIN, 1), (i64::MAX, -1)] {
            let ((difference, overflows), (low, high)) =
                (left.overflowing_sub(right), (left as u64, right as u64));
            let is_even = (difference as u8).count_ones().is_multiple_of(2);
            let flags =
                [(low < high, 0), (is_even, 2), (difference == 0, 6), (difference < 0, 7), (overflows, 11)];
            let mut words = [0_u64; 21];
            words[18] = flags.into_iter().map(|(is_set, bit)| u64::from(is_set) << bit).sum();
            // SAFETY: the registers are that many words.
            let registers: Registers = unsafe { std::mem::transmute(words) };
            let expected = [
                overflows,
                low < high,
                left == right,
                low <= high,
                difference < 0,
                is_even,
                left < right,
                left <= right,
            ];
            for (condition, expected) in (0..16).zip(expected.into_iter().flat_map(|holds| [holds, !holds])) {
                assert_eq!(registers.meets(condition), expected, "{left} against {right}, {condition}");
            }
        }
    }
}
