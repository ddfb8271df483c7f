//! CPython's frames. They live on its heap and are gone by the time that the collector could look, so the probes
//! walk them. Each becomes one word of a stack, and each code object is sent once, in [`part`]s.

use bytemuck::{Pod, Zeroable};

use crate::unwind::tag;

/// The deepest Python stack that is kept.
pub const MAX_FRAMES: usize = 1000;
/// A longer line table is cut.
pub const MAX_PART_BYTES: usize = 32 << 10;

/// Where one build keeps what the walk needs. All but `interpreters` are offsets and sizes.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
pub struct Layout {
    /// The address of the pointer to the first interpreter, or zero if there is no Python.
    pub interpreters: u64,
    pub interpreter_next: u32,
    pub interpreter_threads: u32,
    pub thread_next: u32,
    pub thread_id: u32,
    pub thread_frame: u32,
    /// Nonzero if `thread_frame` leads to a structure that has the frame at `holder_frame`.
    pub has_holder: u32,
    pub holder_frame: u32,

    pub frame_bytes: u32,
    pub frame_previous: u32,
    pub frame_code: u32,
    pub frame_position: u32,
    /// How many bytes the position counts in, or zero if it is a pointer.
    pub position_unit: u32,
    pub frame_marker: u32,
    /// One of [`marker`].
    pub marker: u32,
    /// Without the GIL each thread can run a copy of the instructions. Zero where there are none.
    pub frame_copy: u32,
    pub code_copies: u32,

    pub code_bytes: u32,
    pub code_name: u32,
    pub code_file: u32,
    pub code_lines: u32,
    pub code_first_line: u32,
    pub code_instructions: u32,

    /// Of a string, and of a bytes object.
    pub length: u32,
    pub bytes_data: u32,
    pub text_state: u32,
    /// The bit of the state at which the width of a character starts.
    pub text_width_bit: u32,
    pub ascii_data: u32,
    pub text_data: u32,
}

/// How to tell the first frame of each native call of the interpreter's loop.
pub mod marker {
    pub const EVERY_FRAME: u32 = 0;
    pub const FLAG: u32 = 1;
    /// It is a frame without code, whose owner is at least [`SHIM_OWNER`].
    pub const SHIM: u32 = 2;
    pub const SHIM_OWNER: u8 = 3;
}

/// A record of a code object has one of these in the low byte of its flags, and a character's width in the high.
pub mod part {
    /// With the first line as its number.
    pub const NAME: u16 = 0;
    pub const FILE: u16 = 1;
    /// With its offset in the line table as its number.
    pub const LINES: u16 = 2;
}

const ID_BITS: u32 = 38;
const NUMBER_MASK: u64 = (1 << 24) - 1;
const ENTRY: u64 = 1 << 62;

/// The id of a code object, and a number: for a frame, the offset of its instruction.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Word(pub u64);

impl Word {
    /// An id of zero stands for no code.
    #[inline(always)]
    pub fn new(id: u64, number: u64, is_entry: bool) -> Self {
        let id = id & ((1 << ID_BITS) - 1);
        Self(tag::PYTHON | if is_entry { ENTRY } else { 0 } | id << 24 | number.min(NUMBER_MASK))
    }

    pub fn id(self) -> u64 {
        self.0 >> 24 & ((1 << ID_BITS) - 1)
    }

    pub fn number(self) -> u32 {
        (self.0 & NUMBER_MASK) as u32
    }

    /// Whether the frames that follow belong to an outer call of the interpreter's loop.
    pub fn is_entry(self) -> bool {
        self.0 & ENTRY != 0
    }
}
