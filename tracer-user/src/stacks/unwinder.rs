//! Finishes a stack walk that a probe could not, from the memory that it sent.

use tracer_ebpf::unwind::{Cursor, INTERRUPTED, MAX_FRAMES, Rule, Step};

use crate::ids::{Address, PAGE_SIZE};

/// Pages of one thread's stack, in rising order. They are the user's data: they live for one unwind, and never
/// reach a file or a log.
#[derive(Default)]
pub struct StackMemory {
    starts: Vec<Address>,
    bytes: Vec<u8>,
}

impl StackMemory {
    pub fn add_page(&mut self, start: Address, bytes: &[u8]) {
        if bytes.len() as u64 == PAGE_SIZE {
            self.starts.push(start);
            self.bytes.extend_from_slice(bytes);
        }
    }

    fn word(&self, address: u64) -> u64 {
        let Ok(page) = self.starts.binary_search(&Address(address).page_start()) else { return 0 };
        let offset = page * PAGE_SIZE as usize + (address & (PAGE_SIZE - 8)) as usize;
        bytemuck::pod_read_unaligned(&self.bytes[offset..offset + 8])
    }
}

/// Appends the frames from `cursor` outwards, and tells whether the last is the thread's first.
pub fn unwind(
    mut cursor: Cursor,
    memory: &StackMemory,
    frames: &mut Vec<u64>,
    mut rule_at: impl FnMut(u64) -> Rule,
) -> bool {
    while frames.len() < MAX_FRAMES {
        frames.push(cursor.pc & !INTERRUPTED);
        let rule = rule_at(cursor.pc);
        if rule.kind == Rule::JAVA {
            frames.extend(Rule::java_words(&cursor, |address| memory.word(address)));
        }
        match rule.step(&mut cursor, |address| memory.word(address)) {
            Step::Caller => {}
            Step::Root => return true,
            Step::Cut => break,
        }
    }
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    const BASE: u64 = 0x7000;

    fn rule(kind: u8, offset: i32, bp_slot: u8) -> Rule {
        Rule { offset, bp_slot, ..Rule::of_kind(kind) }
    }

    /// Unwinds from address 0x100 at the bottom of a page that holds `words`, by offset.
    fn walk(bp: u64, words: &[(usize, u64)], rules: &[(u64, Rule)]) -> (Vec<u64>, bool) {
        let mut page = [0_u64; 512];
        words.iter().for_each(|(offset, word)| page[offset / 8] = *word);
        let mut memory = StackMemory::default();
        memory.add_page(Address(BASE), bytemuck::cast_slice(&page));
        let rule_at =
            |pc| rules.iter().find(|(at, _)| *at == pc).map_or(Rule::of_kind(Rule::CUT), |found| found.1);
        let mut frames = Vec::new();
        let rooted =
            unwind(Cursor { pc: 0x100, sp: BASE, bp, ..Cursor::default() }, &memory, &mut frames, rule_at);
        (frames, rooted)
    }

    #[test]
    fn a_frame_pointer_saved_by_a_frameless_callee_finds_its_caller() {
        let rules = [
            (0x100, rule(Rule::FROM_SP, 32, 2)),
            (0x200, rule(Rule::FROM_BP, 16, 2)),
            (0x300, Rule::of_kind(Rule::ROOT)),
        ];
        let words = [(16, BASE + 96), (24, 0x201), (104, 0x301)];
        assert_eq!(walk(0xdead, &words, &rules), (vec![0x100, 0x200, 0x300], true));
    }

    #[test]
    fn a_realigned_frame_keeps_its_address_below_the_frame_pointer() {
        let rules = [(0x100, rule(Rule::REALIGNED, -8, 0)), (0x200, Rule::of_kind(Rule::ROOT))];
        assert_eq!(walk(BASE + 64, &[(56, BASE + 128), (120, 0x201)], &rules), (vec![0x100, 0x200], true));
    }

    #[test]
    fn a_signal_frame_resumes_at_the_interrupted_instruction() {
        let rules = [(0x100, Rule::of_kind(Rule::SIGNAL)), (0x200 | INTERRUPTED, Rule::of_kind(Rule::ROOT))];
        assert_eq!(walk(0, &[(160, BASE + 2048), (168, 0x200)], &rules), (vec![0x100, 0x200], true));
    }

    #[test]
    fn missing_memory_cuts_the_stack() {
        assert_eq!(walk(0, &[], &[(0x100, rule(Rule::FROM_SP, 8192, 0))]), (vec![0x100], false));
    }

    #[test]
    fn a_frame_that_points_at_itself_cuts_the_stack() {
        let rules = [(0x100, rule(Rule::FROM_BP, 16, 2))];
        assert_eq!(walk(BASE, &[(0, BASE), (8, 0x101)], &rules), (vec![0x100, 0x100], false));
    }
}
