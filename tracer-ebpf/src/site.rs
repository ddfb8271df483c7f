//! Tells a heap probe what its place in the allocator is. The value comes to it as its attach cookie.

/// The shapes of entry point and exit that the probes understand, in the order in which they are attached. Whatever
/// can release a block comes before whatever only creates one, or the start of a trace would invent leaks.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Signature {
    /// A `ret` instruction.
    Return,
    /// The last conditional branch before a `ret`. See [`Epilogue`].
    LastBranch,
    /// A final jump to a function that returns its first argument, as `calloc` has to `memset`.
    ReturnOfArgument,
    /// The start of a function that a call is passed on to, and that may enter the same entry point again.
    Hook,
    /// `free(block)`
    Free,
    /// `realloc(block, size)`
    Realloc,
    /// `reallocarray(block, count, size)`
    ReallocArray,
    /// `malloc(size)`
    Malloc,
    /// `calloc(count, size)`
    Calloc,
    /// `memalign(alignment, size)`
    Memalign,
    /// `posix_memalign(&block, alignment, size)`
    PosixMemalign,
    /// `strdup(text)`, where that does not call `malloc`.
    Strdup,
    /// `strndup(text, most)`
    Strndup,
    /// Like `Malloc`, but it may leave by an exception.
    New,
    /// The same, with the arguments of `Calloc`.
    NewArray,
}

/// What is left for a function to do if its last branch is not taken. The kernel emulates a branch, which costs a
/// third of single-stepping the `ret`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Epilogue {
    /// In the CPU's encoding.
    pub condition: u8,
    /// The position in `pt_regs` of the register that has the result.
    pub result: u8,
    /// For each register that unwinding needs, how many words below the return address the caller's value is saved.
    /// Zero if it is in the register.
    pub saved: [u8; 3],
}

/// From the lowest bit: the signature in 4 bits, single-stepping in 1, the epilogue or the arguments in 17,
/// and the frame's words.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Site(pub u32);

impl Site {
    pub const MAX_FRAME_BYTES: u16 = 1023 * 8;
    pub const MAX_SAVED_WORDS: u8 = 7;

    /// `frame_bytes` is how far the stack pointer is below the return address there.
    pub fn new(signature: Signature, frame_bytes: u16, is_single_stepped: bool) -> Self {
        Self(signature as u32 | u32::from(is_single_stepped) << 4 | u32::from(frame_bytes / 8) << 22)
    }

    pub fn with(self, Epilogue { condition, result, saved: [first, second, third] }: Epilogue) -> Self {
        let fields = [(condition, 5), (result, 9), (first, 13), (second, 16), (third, 19)];
        Self(fields.into_iter().fold(self.0, |bits, (value, shift)| bits | u32::from(value) << shift))
    }

    /// For each argument, the position in `pt_regs` of the register that it has been moved to, if it has.
    pub fn with_arguments(self, moved: [Option<u8>; 3]) -> Self {
        let field = |(position, shift): (Option<u8>, u32)| {
            position.map_or(0, |position| u32::from(position + 1) << shift)
        };
        Self(self.0 | moved.into_iter().zip([5, 9, 13]).map(field).sum::<u32>())
    }

    #[inline(always)]
    pub fn moved_argument(self, index: u32) -> Option<u8> {
        self.field(5 + 4 * index, 4).checked_sub(1)
    }

    #[inline(always)]
    fn field(self, shift: u32, bits: u32) -> u8 {
        (self.0 >> shift & ((1 << bits) - 1)) as u8
    }

    #[inline(always)]
    pub fn is(self, signature: Signature) -> bool {
        self.field(0, 4) == signature as u8
    }

    #[inline(always)]
    pub fn is_exit(self) -> bool {
        self.field(0, 4) < Signature::Free as u8
    }

    /// The kernel cannot emulate the instruction, and takes a second trap to step over it.
    #[inline(always)]
    pub fn is_single_stepped(self) -> bool {
        self.field(4, 1) != 0
    }

    #[inline(always)]
    pub fn epilogue(self) -> Epilogue {
        let saved = [self.field(13, 3), self.field(16, 3), self.field(19, 3)];
        Epilogue { condition: self.field(5, 4), result: self.field(9, 4), saved }
    }

    #[inline(always)]
    pub fn frame_bytes(self) -> u64 {
        u64::from(self.0 >> 22) * 8
    }
}
