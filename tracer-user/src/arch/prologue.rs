//! Chooses the instruction of a function on which to put its probe.
//!
//! A later instruction serves as well as the entry if every call that matters reaches it exactly once, with its
//! arguments as they were. Two things make one better:
//!
//! - It lies beyond the first bytes, which a hot patcher overwrites with a jump and may copy elsewhere. A copy of a
//!   breakpoint kills the program that runs it.
//! - The kernel emulates it. Any other probed instruction it single-steps, at the price of a second trap.

use iced_x86::{Code, Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind, Register};
use tracer_ebpf::site::Site;

use super::writes;

const ARGUMENTS: [Register; 3] = [Register::RDI, Register::RSI, Register::RDX];
const MAX_SKIPPED: usize = 32;
/// The longest usual patch is an indirect jump with its pointer.
pub const PATCHED_BYTES: u64 = 14;

/// What a probe must find intact.
#[derive(Clone, Copy, Debug)]
pub struct Needs {
    /// How many leading arguments it reads.
    pub arguments: usize,
    /// Calls whose first argument is null may pass it by.
    pub ignores_null: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Place {
    pub offset: u64,
    /// How far the stack pointer has moved since the entry.
    pub frame_bytes: u16,
}

/// Where to probe `function`, which is the whole of its code.
pub fn probe_place(function: &[u8], needs: Needs) -> Place {
    let instructions: Vec<Instruction> =
        Decoder::new(64, function, DecoderOptions::NONE).into_iter().collect();
    // Kernels that enforce branch targets need it to stay in place, and patchers leave it too.
    let landing = instructions.first().filter(|first| first.code() == Code::Endbr64);
    let entry = Place { offset: landing.map_or(0, Instruction::next_ip), frame_bytes: 0 };
    let (mut best, mut frame_bytes) = (((false, false, false), entry), 0);
    for (index, instruction) in instructions.iter().enumerate().take(MAX_SKIPPED) {
        if index > 0 && is_branch_target(&instructions, instruction.ip()) {
            break;
        }
        // Beyond it, calls with a null pointer cost no trap at all.
        let is_null_check =
            needs.ignores_null && index > 0 && leaves_if_null(&instructions[index - 1], instruction);
        let is_emulated = is_emulated(instruction);
        let merit = (instruction.ip() >= entry.offset + PATCHED_BYTES, is_emulated, !is_null_check);
        if (is_emulated || (merit.0 && is_plain(instruction))) && merit > best.0 {
            best = (merit, Place { offset: instruction.ip(), frame_bytes });
        }
        match stack_growth(instruction).and_then(|growth| frame_bytes.checked_add(growth)) {
            Some(total)
                if total % 8 == 0
                    && total <= Site::MAX_FRAME_BYTES
                    && (is_null_check || keeps_arguments(instruction, needs)) =>
            {
                frame_bytes = total
            }
            _ => break,
        }
    }
    best.1
}

/// Whether the kernel emulates the first instruction of `code`.
pub fn starts_emulated(code: &[u8]) -> bool {
    is_emulated(&Decoder::new(64, code, DecoderOptions::NONE).decode())
}

/// It emulates a direct call too, but not all kernels keep a shadow stack in step with that.
fn is_emulated(instruction: &Instruction) -> bool {
    // The kernel emulates only the plain encodings, and a prefix shows in the length.
    match instruction.code() {
        Code::Push_r64 => instruction.len() == if instruction.op0_register() >= Register::R8 { 2 } else { 1 },
        Code::Jmp_rel8_64 => instruction.len() == 2,
        Code::Jmp_rel32_64 => instruction.len() == 5,
        _ if instruction.is_jcc_short() => instruction.len() == 2,
        _ => instruction.is_jcc_near() && instruction.len() == 6,
    }
}

/// Whether every kernel can single-step it.
fn is_plain(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    matches!(instruction.mnemonic(), Mov | Lea | Test | Cmp | Add | Sub | And | Xor | Shl | Shr)
        && !instruction.has_lock_prefix()
        && instruction.segment_prefix() == Register::None
}

/// By how much it lowers the stack pointer, if that is known.
fn stack_growth(instruction: &Instruction) -> Option<u16> {
    match instruction.code() {
        Code::Push_r64 => Some(8),
        Code::Sub_rm64_imm8 | Code::Sub_rm64_imm32 if instruction.op0_register() == Register::RSP => {
            instruction.immediate(1).try_into().ok()
        }
        _ => (!writes(instruction, Register::RSP)).then_some(0),
    }
}

/// Whether it falls through, and leaves alone what the probe reads.
fn keeps_arguments(instruction: &Instruction, needs: Needs) -> bool {
    instruction.flow_control() == FlowControl::Next
        && !ARGUMENTS[..needs.arguments].iter().any(|register| writes(instruction, *register))
}

fn leaves_if_null(test: &Instruction, branch: &Instruction) -> bool {
    test.code() == Code::Test_rm64_r64
        && [test.op0_register(), test.op1_register()] == [ARGUMENTS[0]; 2]
        && matches!(branch.code(), Code::Je_rel8_64 | Code::Je_rel32_64)
}

fn is_branch_target(instructions: &[Instruction], offset: u64) -> bool {
    instructions.iter().any(|jump| jump.op0_kind() == OpKind::NearBranch64 && jump.near_branch64() == offset)
}

#[cfg(test)]
mod tests {
    use super::*;

    const ENDBR64: &[u8] = &[0xf3, 0x0f, 0x1e, 0xfa];
    const PUSH_RBP: &[u8] = &[0x55];
    const PUSH_R12: &[u8] = &[0x41, 0x54];
    const TEST_RDI: &[u8] = &[0x48, 0x85, 0xff];
    const TEST_RSI: &[u8] = &[0x48, 0x85, 0xf6];
    const JE_FAR: &[u8] = &[0x0f, 0x84, 0x00, 0x01, 0x00, 0x00];
    const JMP_FAR: &[u8] = &[0xe9, 0x00, 0x10, 0x00, 0x00];
    const JMP_THROUGH_GOT: &[u8] = &[0xff, 0x25, 0x00, 0x10, 0x00, 0x00];
    const SUB_RSP: &[u8] = &[0x48, 0x83, 0xec, 0x18];
    const XOR_ESI: &[u8] = &[0x31, 0xf6];
    const MOV_RAX_RDI: &[u8] = &[0x48, 0x89, 0xf8];
    const MUL_RSI: &[u8] = &[0x48, 0xf7, 0xe6];
    const RET: &[u8] = &[0xc3];

    const FREE: Needs = Needs { arguments: 1, ignores_null: true };

    fn reads(arguments: usize) -> Needs {
        Needs { arguments, ignores_null: false }
    }

    fn choose(code: &[&[u8]], needs: Needs) -> u64 {
        probe_place(&code.concat(), needs).offset
    }

    #[test]
    fn the_site_is_beyond_the_bytes_that_a_patcher_takes_even_if_it_must_be_single_stepped() {
        let place = |code: &[&[u8]]| probe_place(&code.concat(), reads(1));
        let start = [PUSH_R12, PUSH_RBP, SUB_RSP, MOV_RAX_RDI, MOV_RAX_RDI, TEST_RSI].concat();
        assert_eq!(place(&[&start, TEST_RSI, JE_FAR]), Place { offset: 19, frame_bytes: 40 });
        assert_eq!(place(&[&start, TEST_RSI, RET]), Place { offset: 16, frame_bytes: 40 });
        assert_eq!(place(&[ENDBR64, &start, JE_FAR]), Place { offset: 20, frame_bytes: 40 });
    }

    #[test]
    fn in_a_short_prologue_a_leading_push_is_the_site() {
        assert_eq!(choose(&[PUSH_R12, PUSH_RBP, RET], reads(1)), 0);
    }

    #[test]
    fn endbr64_is_skipped() {
        assert_eq!(choose(&[ENDBR64, PUSH_RBP, RET], reads(1)), 4);
        assert_eq!(choose(&[ENDBR64, TEST_RDI, JE_FAR, PUSH_RBP, RET], FREE), 13);
    }

    #[test]
    fn only_free_is_probed_beyond_its_null_check() {
        let code = [TEST_RDI, JE_FAR, PUSH_RBP, RET];
        assert_eq!(choose(&code, FREE), 9);
        assert_eq!(choose(&code, reads(2)), 3);
        assert_eq!(choose(&[TEST_RSI, JE_FAR, PUSH_RBP, RET], FREE), 3);
    }

    #[test]
    fn the_null_check_is_the_site_when_nothing_beyond_it_serves() {
        assert_eq!(choose(&[TEST_RDI, JE_FAR, MOV_RAX_RDI, RET], FREE), 3);
    }

    #[test]
    fn a_tail_jump_stub_is_probed_on_its_jump() {
        assert_eq!(choose(&[JMP_FAR], reads(1)), 0);
        assert_eq!(choose(&[ENDBR64, XOR_ESI, JMP_FAR], reads(1)), 6);
    }

    #[test]
    fn it_falls_back_when_an_argument_changes() {
        assert_eq!(choose(&[XOR_ESI, JMP_FAR], reads(2)), 0);
        // `mul` writes rdx without naming it.
        assert_eq!(choose(&[MOV_RAX_RDI, MUL_RSI, PUSH_RBP], reads(3)), 0);
        assert_eq!(choose(&[MOV_RAX_RDI, MUL_RSI, PUSH_RBP], reads(2)), 6);
    }

    #[test]
    fn it_falls_back_when_the_stack_pointer_moves_by_an_unknown_amount() {
        let align_rsp = &[0x48, 0x83, 0xe4, 0xe0];
        assert_eq!(choose(&[align_rsp, PUSH_RBP, RET], reads(1)), 0);
        assert_eq!(choose(&[ENDBR64, align_rsp, PUSH_RBP, RET], reads(1)), 4);
    }

    #[test]
    fn it_falls_back_when_control_leaves_first() {
        assert_eq!(choose(&[MOV_RAX_RDI, JMP_THROUGH_GOT, PUSH_RBP], reads(1)), 0);
        assert_eq!(choose(&[MOV_RAX_RDI, RET, PUSH_RBP], reads(1)), 0);
    }

    #[test]
    fn it_falls_back_when_a_loop_would_hit_the_site_again() {
        let back_to_push = &[0xeb, 0xfd];
        assert_eq!(choose(&[MOV_RAX_RDI, PUSH_RBP, back_to_push], reads(1)), 0);
    }

    #[test]
    fn it_falls_back_on_code_that_does_not_decode() {
        assert_eq!(choose(&[], reads(1)), 0);
        assert_eq!(choose(&[&[0x06], PUSH_RBP], reads(1)), 0);
    }
}
