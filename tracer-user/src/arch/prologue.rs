//! Chooses the instructions of a function on which to put its entry probes.
//!
//! Later instructions serve as well as the entry if every call that matters reaches one of them, with its arguments
//! still in registers. Two things make one better:
//!
//! - It lies beyond the first bytes, which a hot patcher overwrites with a jump and may copy elsewhere. A copy of a
//!   breakpoint kills the program that runs it.
//! - The kernel emulates it. Any other probed instruction it single-steps, at the price of a second trap.

use iced_x86::{Code, Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind, Register};
use tracer_ebpf::site::Site;

use super::{REGISTERS, copied_register, writes};

const ARGUMENTS: [Register; 3] = [Register::RDI, Register::RSI, Register::RDX];
const MAX_SKIPPED: usize = 32;
const MAX_BRANCHES: u32 = 4;
/// The longest usual patch is an indirect jump with its pointer.
pub const PATCHED_BYTES: u64 = 14;

/// What a probe must find intact.
#[derive(Clone, Copy, Debug)]
pub struct Needs {
    /// How many leading arguments it reads.
    pub arguments: usize,
    /// It frees its first argument. A null one may pass the probe by, and no call may meet two probes.
    pub is_release: bool,
    /// A call that returns zero has failed, and may pass the probe by.
    pub fails_with_null: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Place {
    pub at: u64,
    /// How far the stack pointer has moved since the entry.
    pub frame_bytes: u16,
    /// For each argument that has left its register, the position of another that has it.
    pub moved: [Option<u8>; 3],
}

/// What a jump out of a function leads to.
pub enum Onward<'a> {
    /// It has probes of its own.
    EntryPoint,
    /// The address and the code of a function that nothing can patch by name.
    Internal(u64, &'a [u8]),
}

/// Where to probe `function`, which is the whole of its code and lies at `start`.
pub fn probe_places<'a>(
    function: &[u8],
    start: u64,
    needs: Needs,
    onward: &dyn Fn(u64) -> Option<Onward<'a>>,
) -> Vec<Place> {
    let instructions: Vec<Instruction> =
        Decoder::with_ip(64, function, start, DecoderOptions::NONE).into_iter().collect();
    // Kernels that enforce branch targets need it to stay in place, and patchers leave it too.
    let landing = instructions.first().filter(|first| first.code() == Code::Endbr64);
    let entry = landing.map_or(start, Instruction::next_ip);
    let search = |safe_from| Search { instructions: &instructions, needs, safe_from, onward };
    let state = State { frame_bytes: 0, holders: ARGUMENTS.map(bit) };
    let early = || {
        let places = search(0).cover(0, state, 0)?;
        places
            .iter()
            .all(|place| starts_emulated(&function[place.at.wrapping_sub(start) as usize..]))
            .then_some(places)
    };
    (search(entry.saturating_add(PATCHED_BYTES)).cover(0, state, MAX_BRANCHES).or_else(early))
        .unwrap_or_else(|| vec![Place { at: entry, ..Place::default() }])
}

fn bit(register: Register) -> u16 {
    REGISTERS.iter().position(|known| *known == register).map_or(0, |position| 1 << position)
}

/// Along one path.
#[derive(Clone, Copy)]
struct State {
    frame_bytes: u16,
    /// For each argument, a bit for each register that has it.
    holders: [u16; 3],
}

impl State {
    fn after(self, instruction: &Instruction) -> Option<Self> {
        let frame_bytes = self.frame_bytes.checked_add(stack_growth(instruction)?)?;
        let written: u16 =
            REGISTERS.into_iter().filter(|register| writes(instruction, *register)).map(bit).sum();
        let source = copied_register(instruction).map_or(0, bit);
        let holders =
            self.holders.map(|bits| if bits & source != 0 { bits | written } else { bits & !written });
        (frame_bytes % 8 == 0 && frame_bytes <= Site::MAX_FRAME_BYTES)
            .then_some(Self { frame_bytes, holders })
    }

    fn place(self, at: u64, needs: Needs) -> Option<Place> {
        let mut moved = [None; 3];
        for (index, bits) in self.holders.into_iter().enumerate().take(needs.arguments) {
            (bits != 0).then_some(())?;
            moved[index] = (bits & bit(ARGUMENTS[index]) == 0).then_some(bits.trailing_zeros() as u8);
        }
        Some(Place { at, frame_bytes: self.frame_bytes, moved })
    }
}

struct Search<'a, 'b> {
    instructions: &'b [Instruction],
    needs: Needs,
    /// No place is before this address.
    safe_from: u64,
    onward: &'b dyn Fn(u64) -> Option<Onward<'a>>,
}

impl Search<'_, '_> {
    /// Places of which every call that comes to the instruction `first` meets one. It may follow so many `branches`.
    fn cover(&self, first: usize, mut state: State, branches: u32) -> Option<Vec<Place>> {
        let mut best: Option<(bool, Place)> = None;
        for (index, instruction) in self.instructions.iter().enumerate().skip(first).take(MAX_SKIPPED) {
            if index > first && self.jumps_to(instruction.ip()).next().is_some() {
                break;
            }
            // Beyond it, calls with a null pointer cost no trap at all.
            let is_null_check = self.needs.is_release
                && index > first
                && state.holders[0] & bit(ARGUMENTS[0]) != 0
                && leaves_if_null(&self.instructions[index - 1], instruction);
            if let Some(place) =
                state.place(instruction.ip(), self.needs).filter(|place| place.at >= self.safe_from)
            {
                match is_emulated(instruction) {
                    true if !is_null_check => return Some(vec![place]),
                    true => best = Some((true, place)),
                    false if is_plain(instruction) => best = best.or(Some((false, place))),
                    false => {}
                }
            }
            match (instruction.flow_control(), state.after(instruction)) {
                (FlowControl::Next, Some(next)) => state = next,
                _ if is_null_check => {}
                (FlowControl::ConditionalBranch | FlowControl::UnconditionalBranch, _) if best.is_none() => {
                    return self.follow(index, state, branches.checked_sub(1)?);
                }
                _ => break,
            }
        }
        best.map(|(_, place)| vec![place])
    }

    /// Covers each way on from the branch at `index`.
    fn follow(&self, index: usize, state: State, branches: u32) -> Option<Vec<Place>> {
        let branch =
            self.instructions.get(index).filter(|branch| branch.op0_kind() == OpKind::NearBranch64)?;
        let onto = |next: usize| match () {
            _ if self.needs.fails_with_null && self.returns_null(next) => Some(Vec::new()),
            _ if self.may_start_at(next, index) => self.cover(next, state, branches),
            _ => None,
        };
        let mut places = match self.index_of(branch.near_branch64()) {
            Some(target) => onto(target)?,
            None => match (self.onward)(branch.near_branch64()).filter(|_| state.frame_bytes == 0)? {
                Onward::EntryPoint => Vec::new(),
                // Its other callers pass their arguments in the usual registers, and may have met a probe already.
                Onward::Internal(address, code) => {
                    let first = Decoder::new(64, code, DecoderOptions::NONE).decode();
                    let serves = !self.needs.is_release && (is_emulated(&first) || is_plain(&first));
                    vec![
                        state
                            .place(address, self.needs)
                            .filter(|place| serves && place.moved == [None; 3])?,
                    ]
                }
            },
        };
        if branch.flow_control() == FlowControl::ConditionalBranch {
            places.extend(onto(index + 1)?);
        }
        Some(places)
    }

    fn index_of(&self, address: u64) -> Option<usize> {
        self.instructions.iter().position(|instruction| instruction.ip() == address)
    }

    fn jumps_to(&self, address: u64) -> impl Iterator<Item = usize> {
        let leads_there = move |jump: &Instruction| {
            jump.op0_kind() == OpKind::NearBranch64 && jump.near_branch64() == address
        };
        (0..self.instructions.len()).filter(move |index| leads_there(&self.instructions[*index]))
    }

    /// Other paths may join the one from `branch` there, since the probes ignore a second entry of a call that
    /// allocates. No call may come there twice.
    fn may_start_at(&self, index: usize, branch: usize) -> bool {
        let Some(instruction) = self.instructions.get(index).filter(|_| index > branch) else { return false };
        let is_fallen_into = index - 1 != branch
            && self.instructions[..index]
                .iter()
                .rfind(|earlier| earlier.mnemonic() != Mnemonic::Nop)
                .is_none_or(|earlier| {
                    !matches!(earlier.flow_control(), FlowControl::UnconditionalBranch | FlowControl::Return)
                });
        let mut others = self.jumps_to(instruction.ip()).filter(|jump| *jump != branch);
        if self.needs.is_release {
            !is_fallen_into && others.next().is_none()
        } else {
            // No loop goes through a jump that leaves the function.
            let leaves =
                instruction.is_jmp_short_or_near() && self.index_of(instruction.near_branch64()).is_none();
            leaves || others.all(|jump| jump < index)
        }
    }

    fn returns_null(&self, mut index: usize) -> bool {
        let mut is_null = false;
        for _ in 0..MAX_SKIPPED {
            let Some(instruction) = self.instructions.get(index) else { break };
            if writes(instruction, Register::RAX) {
                is_null = instruction.mnemonic() == Mnemonic::Xor
                    && instruction.op0_register() == Register::EAX
                    && instruction.op1_register() == Register::EAX;
            }
            index = match instruction.flow_control() {
                FlowControl::Return => return is_null,
                FlowControl::Next => index + 1,
                FlowControl::UnconditionalBranch => {
                    self.index_of(instruction.near_branch64()).unwrap_or(usize::MAX)
                }
                _ => break,
            };
        }
        false
    }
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

fn leaves_if_null(test: &Instruction, branch: &Instruction) -> bool {
    test.code() == Code::Test_rm64_r64
        && [test.op0_register(), test.op1_register()] == [ARGUMENTS[0]; 2]
        && matches!(branch.code(), Code::Je_rel8_64 | Code::Je_rel32_64)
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

    const FREE: Needs = Needs { arguments: 1, is_release: true, fails_with_null: false };

    fn reads(arguments: usize) -> Needs {
        Needs { arguments, is_release: false, fails_with_null: true }
    }

    fn places(code: &[&[u8]], needs: Needs) -> Vec<(u64, u16)> {
        let places = probe_places(&code.concat(), 0, needs, &|_| None);
        places.iter().map(|place| (place.at, place.frame_bytes)).collect()
    }

    fn choose(code: &[&[u8]], needs: Needs) -> u64 {
        let [(at, _)] = places(code, needs)[..] else { panic!("it has no single place") };
        at
    }

    #[test]
    fn the_site_is_beyond_the_bytes_that_a_patcher_takes_even_if_it_must_be_single_stepped() {
        let start = [PUSH_R12, PUSH_RBP, SUB_RSP, MOV_RAX_RDI, MOV_RAX_RDI, TEST_RSI].concat();
        assert_eq!(places(&[&start, TEST_RSI, JE_FAR], reads(1)), [(19, 40)]);
        assert_eq!(places(&[&start, TEST_RSI, RET], reads(1)), [(16, 40)]);
        assert_eq!(places(&[ENDBR64, &start, JE_FAR], reads(1)), [(20, 40)]);
    }

    #[test]
    fn each_way_on_from_an_early_branch_has_a_site_unless_it_only_fails() {
        let (skip_main, xor_eax) = (&[0x74, 14][..], &[0x31, 0xc0][..]);
        let main = [TEST_RSI, TEST_RSI, TEST_RSI, TEST_RSI, PUSH_RBP, RET].concat();
        assert_eq!(places(&[TEST_RSI, skip_main, &main, PUSH_R12, RET], reads(1)), [(19, 0), (17, 0)]);
        assert_eq!(places(&[TEST_RSI, skip_main, &main, xor_eax, RET], reads(1)), [(17, 0)]);
    }

    #[test]
    fn an_argument_is_followed_into_another_register_and_a_stub_into_its_target() {
        let xor_edi = &[0x31, 0xff][..];
        let code = [MOV_RAX_RDI, xor_edi, TEST_RSI, TEST_RSI, TEST_RSI, PUSH_RBP].concat();
        let moved = Place { at: 14, frame_bytes: 0, moved: [Some(10), None, None] };
        assert_eq!(probe_places(&code, 0, reads(1), &|_| None), [moved]);
        assert_eq!(probe_places(JMP_FAR, 0, FREE, &|_| Some(Onward::EntryPoint)), []);
        let inside = probe_places(JMP_FAR, 0, reads(2), &|address| Some(Onward::Internal(address, PUSH_RBP)));
        assert_eq!(inside, [Place { at: 0x1005, ..Place::default() }]);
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
