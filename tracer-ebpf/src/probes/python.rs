//! Walks the Python frames of the current thread, whether or not it holds the GIL. All that it reads is the
//! target's to forge, so every loop is bounded.

use tracer_ebpf::python::{MAX_FRAMES, MAX_PART_BYTES, Word, marker, part};
use tracer_ebpf::records::{Bytes, Header, kind};

use crate::kernel::{self, field, read_user_word};
use crate::ring::{self, Wake};
use crate::scratch::{self, Scratch, mix};
use crate::stack;

/// How many interpreters and threads are searched.
const MAX_STATES: u32 = 2048;
const OBJECT_BYTES: usize = 512;

#[repr(C)]
pub struct Walk {
    /// The state that the thread had last time, and then the one that is being tried.
    pub thread: u64,
    interpreter: u64,
    frame: u64,
    /// Of the next read, kept here so that the compiler cannot drop the check that the verifier needs.
    length: u64,
    object: [u8; OBJECT_BYTES + 8],
}

impl Walk {
    #[inline(always)]
    fn load(&mut self, address: u64, length: u32) -> bool {
        kernel::read_user(address, &mut self.object[..length as usize % OBJECT_BYTES])
    }

    #[inline(always)]
    fn word(&self, offset: u32) -> u64 {
        // SAFETY: the buffer has eight bytes beyond any offset.
        unsafe { self.object.as_ptr().add(offset as usize % OBJECT_BYTES).cast::<u64>().read_volatile() }
    }
}

#[inline(always)]
fn follow(base: u64, offset: u32) -> u64 {
    read_user_word(base.wrapping_add(offset.into()))
}

/// Adds the frames to the stack in `slot`.
#[inline(always)]
pub fn walk(slot: u32) {
    if find_python_frame(slot) != 0 {
        for _ in 0..MAX_FRAMES {
            if walk_python_frame(slot) == 0 {
                break;
            }
        }
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn find_python_frame(slot: u32) -> u32 {
    const FOUND: u32 = 2;
    // glibc and musl use the thread pointer as `pthread_self`.
    let own_id: u64 = field!(kernel::current_task(), task_thread_pointer);
    let Some(scratch) = scratch::slot(slot) else { return 0 };
    let newest = read_user_word(scratch.runtimes.python.interpreters);
    // A thread that enters a subinterpreter keeps its first state, with its frames, and gets a second.
    if follow(newest, scratch.runtimes.python.interpreter_next) == 0 && is_running(scratch, own_id) {
        return FOUND;
    }
    scratch.python.thread = 0;
    scratch.python.interpreter = newest;
    for _ in 0..MAX_STATES {
        match try_python_thread(slot, own_id) {
            1 => {}
            end => return end,
        }
    }
    0
}

/// Gives 0 if no state is left, 1 if the next is another thread's, and 2 if it is this one's.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn try_python_thread(slot: u32, own_id: u64) -> u32 {
    let Some(scratch) = scratch::slot(slot) else { return 0 };
    let (walk, layout) = (&mut scratch.python, &scratch.runtimes.python);
    if walk.thread != 0 {
        walk.thread = follow(walk.thread, layout.thread_next);
    } else if walk.interpreter != 0 {
        walk.thread = follow(walk.interpreter, layout.interpreter_threads);
        walk.interpreter = follow(walk.interpreter, layout.interpreter_next);
    } else {
        return 0;
    }
    if is_running(scratch, own_id) { 2 } else { 1 }
}

/// Whether the state that is being tried is this thread's, and has a frame.
#[inline(always)]
fn is_running(scratch: &mut Scratch, own_id: u64) -> bool {
    let (walk, layout) = (&mut scratch.python, &scratch.runtimes.python);
    if walk.thread == 0 || follow(walk.thread, layout.thread_id) != own_id {
        return false;
    }
    walk.frame = follow(walk.thread, layout.thread_frame);
    if layout.has_holder != 0 {
        walk.frame = follow(walk.frame, layout.holder_frame);
    }
    walk.frame != 0
}

/// Gives zero when no frame is left.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn walk_python_frame(slot: u32) -> u32 {
    let Some(scratch) = scratch::slot(slot) else { return 0 };
    let (walk, layout) = (&mut scratch.python, &scratch.runtimes.python);
    if walk.frame == 0 || !walk.load(walk.frame, layout.frame_bytes) {
        return 0;
    }
    walk.frame = walk.word(layout.frame_previous);
    let mark = walk.word(layout.frame_marker) as u8;
    if layout.marker == marker::SHIM && mark >= marker::SHIM_OWNER {
        scratch.push(Word::new(0, 0, true).0);
        return 1;
    }
    let is_entry = layout.marker == marker::EVERY_FRAME || (layout.marker == marker::FLAG && mark != 0);
    // From 3.14 on, the low bits of the reference are flags.
    let (code, position) = (walk.word(layout.frame_code) & !7, walk.word(layout.frame_position));
    let offset = if layout.position_unit != 0 {
        i64::from(position as i32) * i64::from(layout.position_unit)
    } else if layout.frame_copy != 0 {
        let copy = walk.word(layout.frame_copy) as u16;
        position.wrapping_sub(follow(follow(code, layout.code_copies), 8 + 8 * u32::from(copy))) as i64
    } else {
        position.wrapping_sub(code).wrapping_sub(layout.code_instructions.into()) as i64
    };
    if !walk.load(code, layout.code_bytes) {
        return 0;
    }

    // An address alone would not do, as another code object may get it.
    let mut hash = mix(scratch.runtimes.salt ^ u64::from(scratch.frames.head.header.image), code);
    hash = mix(hash, walk.word(layout.code_name));
    hash = mix(hash, walk.word(layout.code_file));
    hash = mix(hash, walk.word(layout.code_lines));
    hash = mix(hash, u64::from(walk.word(layout.code_first_line) as u32));
    scratch.push(Word::new(hash, offset.max(0) as u64, is_entry).0);
    let Some(sent) = stack::sent_entry(hash).filter(|sent| **sent != hash) else { return 1 };
    for part in [part::NAME, part::FILE, part::LINES] {
        if send_python_code(slot, hash, part.into()) == 0 {
            // Under its true hash, the stack is sent again once it can have all its names.
            scratch::slot(slot).into_iter().for_each(|scratch| scratch.frames.head.stack ^= 1);
            return 1;
        }
    }
    *sent = hash;
    1
}

/// Sends a part of the code object that was last loaded, and gives zero if that fails.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn send_python_code(slot: u32, id: u64, part: u32) -> u32 {
    let Some(scratch) = scratch::slot(slot).filter(|_| ring::is_below(7)) else { return 0 };
    let (walk, layout, record) = (&mut scratch.python, &scratch.runtimes.python, &mut scratch.buffer);
    let (object, mut number) = match part as u16 {
        part::NAME => (walk.word(layout.code_name), u64::from(walk.word(layout.code_first_line) as u32)),
        part::FILE => (walk.word(layout.code_file), 0),
        _ => (walk.word(layout.code_lines), 0),
    };
    let (data, width, most) = if part as u16 == part::LINES {
        (layout.bytes_data, 1, MAX_PART_BYTES)
    } else {
        // After the width come the bits for a compact string, and for one that is all ASCII.
        let state = follow(object, layout.text_state) >> (layout.text_width_bit % 32);
        let data = if state & 0x10 != 0 { layout.ascii_data } else { layout.text_data };
        (data, if state & 0x8 != 0 { state & 7 } else { 0 }, Bytes::MAX)
    };
    let mut at = object.wrapping_add(data.into());
    let end = at.wrapping_add(follow(object, layout.length).wrapping_mul(width).min(most as u64));
    record.head.header = Header {
        kind: kind::PYTHON_CODE,
        flags: part as u16 | (width as u16) << 8,
        ..scratch.frames.head.header
    };
    for _ in 0..MAX_PART_BYTES / Bytes::MAX {
        if at == end {
            break;
        }
        walk.length = end.wrapping_sub(at).min(Bytes::MAX as u64) - 1;
        let length = kernel::load(&walk.length) % Bytes::MAX as u64 + 1;
        record.head.value = Word::new(id, number, false).0;
        if !kernel::read_user(at, &mut record.bytes[..length as usize])
            || !ring::send_prefix(record, size_of::<Bytes>() as u64 + length, Wake::Later)
        {
            return 0;
        }
        (at, number) = (at.wrapping_add(length), number + length);
    }
    1
}
