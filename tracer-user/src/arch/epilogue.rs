//! Derives an unwind rule for code that has no call frame information, as most of musl has not, by following its
//! instructions to where they return.
//!
//! A call that never returns is followed by the next function, whose `ret` would give a wrong frame. But the ABI
//! aligns the stack to 16 bytes at each call, and such a frame is off by 8. Paths that break the alignment are
//! dropped, and all the others must agree.

use std::collections::HashSet;

use iced_x86::{Code, Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind, Register};
use tracer_ebpf::unwind::Rule;

use super::writes;

const MAX_INSTRUCTIONS: usize = 4096;
const SYSCALL: [u8; 2] = [0x0f, 0x05];
const SAVED: [Register; 2] = [Register::RBP, Register::RBX];

/// An offset from `sp` or `bp` as they were at the start, named by a rule's kind.
type Position = (u8, i64);

#[derive(Clone, Copy, PartialEq)]
enum Value {
    /// What the register held at the start.
    Unchanged,
    LoadedFrom(Position),
    Unknown,
}

#[derive(Clone)]
struct Path {
    at: usize,
    sp: Position,
    /// Of the `SAVED` registers.
    values: [Value; 2],
    pushed: Vec<(Position, Register, Value)>,
    /// The stack pointer at each call that the path has passed.
    calls: Vec<Position>,
}

/// `resume` is the offset in `code` of the next instruction to run. `is_interrupted` is false if the frame is
/// waiting for a call or a system call.
pub fn rule(code: &[u8], resume: usize, is_interrupted: bool) -> Option<Rule> {
    let sp = (Rule::FROM_SP, 0);
    let is_in_call = !is_interrupted && !code.get(..resume)?.ends_with(&SYSCALL);
    let calls = Vec::from_iter(is_in_call.then_some(sp));
    let mut paths = vec![Path { at: resume, sp, values: [Value::Unchanged; 2], pushed: Vec::new(), calls }];
    let (mut seen, mut found) = (HashSet::new(), None);
    while let Some(mut path) = paths.pop() {
        if !seen.insert((path.at, path.sp)) || seen.len() > MAX_INSTRUCTIONS {
            continue;
        }
        let rest = code.get(path.at..).unwrap_or_default();
        let instruction = Decoder::with_ip(64, rest, path.at as u64, DecoderOptions::NONE).decode();
        let target = instruction.near_branch64() as usize;
        path.at += instruction.len();
        match instruction.flow_control() {
            FlowControl::Return => match (path.rule(), found) {
                (Some(rule), Some(earlier)) if rule != earlier => return None,
                (rule, earlier) => found = earlier.or(rule),
            },
            FlowControl::UnconditionalBranch => paths.push(Path { at: target, ..path }),
            FlowControl::ConditionalBranch => paths.extend([Path { at: target, ..path.clone() }, path]),
            FlowControl::Call | FlowControl::IndirectCall => {
                path.calls.extend((instruction.code() != Code::Syscall).then_some(path.sp));
                paths.push(path);
            }
            FlowControl::Next => paths.extend(path.run(&instruction).map(|()| path)),
            _ => {}
        }
    }
    found
}

impl Path {
    /// `None` if the stack pointer is lost.
    fn run(&mut self, instruction: &Instruction) -> Option<()> {
        let register = instruction.op0_register();
        let is_immediate = matches!(instruction.op1_kind(), OpKind::Immediate8to64 | OpKind::Immediate32to64);
        match (instruction.mnemonic(), register) {
            (Mnemonic::Push, _) => {
                self.sp.1 -= 8;
                let value = SAVED.iter().position(|saved| *saved == register).map(|index| self.values[index]);
                self.pushed.push((self.sp, register, value.unwrap_or(Value::Unknown)));
            }
            (Mnemonic::Pop, _) if register != Register::RSP => self.pop(register),
            (Mnemonic::Leave, _) => {
                self.sp = self.position(Register::RBP, 0)?;
                self.pop(Register::RBP);
            }
            (Mnemonic::Add, Register::RSP) if is_immediate => self.sp.1 += instruction.immediate(1) as i64,
            (Mnemonic::Sub, Register::RSP) if is_immediate => self.sp.1 -= instruction.immediate(1) as i64,
            (Mnemonic::Mov, Register::RSP) => self.sp = self.position(instruction.op1_register(), 0)?,
            (Mnemonic::Lea, Register::RSP) if instruction.memory_index() == Register::None => {
                self.sp =
                    self.position(instruction.memory_base(), instruction.memory_displacement64() as i64)?;
            }
            _ if writes(instruction, Register::RSP) => return None,
            _ => {
                let written =
                    SAVED.iter().zip(&mut self.values).filter(|(saved, _)| writes(instruction, **saved));
                written.for_each(|(_, value)| *value = Value::Unknown);
            }
        }
        Some(())
    }

    fn position(&self, base: Register, offset: i64) -> Option<Position> {
        match base {
            Register::RSP => Some((self.sp.0, self.sp.1.checked_add(offset)?)),
            Register::RBP if self.values[0] == Value::Unchanged => Some((Rule::FROM_BP, offset)),
            _ => None,
        }
    }

    fn pop(&mut self, register: Register) {
        if let Some(index) = SAVED.iter().position(|saved| *saved == register) {
            self.values[index] = match self.pushed.iter().rfind(|(position, ..)| *position == self.sp) {
                Some((_, pushed, value)) if *pushed == register => *value,
                Some(_) => Value::Unknown,
                None => Value::LoadedFrom(self.sp),
            };
        }
        self.sp.1 += 8;
    }

    /// At a `ret`.
    fn rule(&self) -> Option<Rule> {
        let (kind, frame) = (self.sp.0, self.sp.1 + 8);
        let is_aligned = self.calls.iter().all(|(base, offset)| *base != kind || (frame - offset) % 16 == 0);
        let [bp_slot, bx_slot] = self.values.map(|value| match value {
            Value::Unchanged => Rule::SLOT_UNCHANGED,
            Value::LoadedFrom((base, offset)) if base == kind && offset < frame => {
                u8::try_from((frame - offset) / 8).unwrap_or(Rule::SLOT_UNKNOWN)
            }
            _ => Rule::SLOT_UNKNOWN,
        });
        (is_aligned && frame > 0).then_some(Rule {
            offset: frame.try_into().ok()?,
            kind,
            bp_slot,
            bx_slot,
            unused: 0,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CALL: &[u8] = &[0xe8, 0, 0, 0, 0];
    const ADD_24: &[u8] = &[0x48, 0x83, 0xc4, 24];
    const PUSH_RBX: &[u8] = &[0x53];
    const POP_RBX: &[u8] = &[0x5b];
    const POP_RBP: &[u8] = &[0x5d];
    const LEAVE: &[u8] = &[0xc9];
    const RET: &[u8] = &[0xc3];

    /// The kind, the offset and the slots.
    fn after_call(code: &[&[u8]]) -> Option<(u8, i32, u8, u8)> {
        let rule = rule(&[CALL, &code.concat()].concat(), CALL.len(), false)?;
        Some((rule.kind, rule.offset, rule.bp_slot, rule.bx_slot))
    }

    #[test]
    fn an_epilogue_gives_the_frame_and_the_saved_registers() {
        assert_eq!(after_call(&[CALL, ADD_24, POP_RBX, POP_RBP, RET]), Some((Rule::FROM_SP, 48, 2, 3)));
        assert_eq!(after_call(&[LEAVE, RET]), Some((Rule::FROM_BP, 16, 2, Rule::SLOT_UNCHANGED)));
    }

    #[test]
    fn the_function_after_a_call_that_never_returns_gives_no_rule() {
        assert_eq!(after_call(&[CALL, PUSH_RBX, CALL, POP_RBX, RET]), None);
        assert_eq!(after_call(&[RET]), None);
    }

    #[test]
    fn paths_that_disagree_give_no_rule() {
        let skip_next_two = &[0x74, 2];
        assert_eq!(after_call(&[skip_next_two, POP_RBX, RET, ADD_24, RET]), None);
    }

    #[test]
    fn a_leaf_that_was_interrupted_needs_no_alignment() {
        assert_eq!(
            rule(&[PUSH_RBX, POP_RBX, RET].concat(), 0, true),
            Some(Rule { offset: 8, ..Rule::of_kind(Rule::FROM_SP) })
        );
    }
}
