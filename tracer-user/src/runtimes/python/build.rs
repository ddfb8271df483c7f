//! Recognizes a build of CPython by what it exports, which even a stripped one does, and gives its layout.

use std::ops::Range;

use tracer_ebpf::python::{Layout, marker};

use crate::stacks::Module;

pub struct Build {
    pub version: String,
    pub minor: u32,
    /// Missing for a version that is not known. Its address is the module's own.
    pub layout: Option<Layout>,
    /// The interpreter's loop, with the parts that the compiler has moved out of it.
    pub evaluator: Vec<Range<u64>>,
}

const OBJECTS: Layout = Layout {
    interpreters: 0,
    interpreter_next: 0,
    interpreter_threads: 0,
    thread_next: 8,
    thread_id: 0,
    thread_frame: 0,
    has_holder: 0,
    holder_frame: 0,
    frame_bytes: 0,
    frame_previous: 0,
    frame_code: 0,
    frame_position: 0,
    position_unit: 0,
    frame_marker: 0,
    marker: marker::EVERY_FRAME,
    frame_copy: 0,
    code_copies: 0,
    code_bytes: 0,
    code_name: 0,
    code_file: 0,
    code_lines: 0,
    code_first_line: 0,
    code_instructions: 0,
    length: 16,
    bytes_data: 32,
    text_state: 32,
    text_width_bit: 2,
    ascii_data: 48,
    text_data: 72,
};

const V3_9: Layout = Layout {
    interpreters: 32,
    interpreter_threads: 8,
    thread_id: 176,
    thread_frame: 24,
    frame_previous: 24,
    frame_code: 32,
    frame_position: 104,
    position_unit: 1,
    code_first_line: 40,
    code_file: 104,
    code_name: 112,
    code_lines: 120,
    ..OBJECTS
};

const V3_10: Layout = Layout { frame_position: 96, position_unit: 2, ..V3_9 };

const V3_11: Layout = Layout {
    interpreters: 40,
    interpreter_threads: 16,
    thread_id: 152,
    thread_frame: 56,
    has_holder: 1,
    holder_frame: 8,
    frame_code: 32,
    frame_previous: 48,
    frame_position: 56,
    frame_marker: 68,
    marker: marker::FLAG,
    code_first_line: 72,
    code_file: 112,
    code_name: 120,
    code_lines: 136,
    code_instructions: 184,
    ..OBJECTS
};

const V3_12: Layout = Layout {
    interpreter_threads: 72,
    thread_id: 136,
    holder_frame: 0,
    frame_code: 0,
    frame_previous: 8,
    frame_marker: 70,
    marker: marker::SHIM,
    code_first_line: 68,
    code_instructions: 192,
    ascii_data: 40,
    text_data: 56,
    ..V3_11
};

impl Build {
    pub fn of(module: &Module) -> Option<Self> {
        let state = module.exported("_PyRuntime")?;
        let evaluator = module.exported("_PyEval_EvalFrameDefault")?;
        let exports = |name| module.exported(name).is_some();
        let number = module.exported("Py_Version").and_then(|addresses| module.contents(&addresses));
        let (minor, version) = match number {
            Some(&[_, micro, minor, major, ..]) => {
                (if major == 3 { minor.into() } else { 0 }, format!("{major}.{minor}.{micro}"))
            }
            _ if exports("Py_NewRef") => (10, "3.10".into()),
            _ if exports("PyThreadState_GetFrame") => (9, "3.9".into()),
            _ => (8, "3.8 or older".into()),
        };
        let layout = match minor {
            // A build that traces references has two more words in every object.
            ..=12 if exports("_Py_ForgetReference") => None,
            9 => Some(V3_9),
            10 => Some(V3_10),
            11 => Some(V3_11),
            12 => Some(V3_12),
            13 | 14 => module
                .contents(&(state.start..state.start.checked_add(1024)?))
                .and_then(|table| from_table(table, minor)),
            _ => None,
        };
        let layout = layout.and_then(|layout| {
            let frame_end = (layout.frame_previous.max(layout.frame_code).max(layout.frame_position) + 8)
                .max(layout.frame_marker + 1)
                .max(layout.frame_copy + 4);
            let code_end =
                layout.code_name.max(layout.code_file).max(layout.code_lines).max(layout.code_first_line) + 8;
            let interpreters = layout.interpreters.checked_add(state.start)?;
            Some(Layout { interpreters, frame_bytes: frame_end, code_bytes: code_end, ..layout })
        });
        let parts = module.jump_targets(&evaluator).into_iter().filter(|(_, is_function)| !is_function);
        let evaluator = parts.map(|(addresses, _)| addresses).chain([evaluator]).collect();
        Some(Self { version, minor, layout, evaluator })
    }
}

/// From 3.13 on, the runtime's state starts with a table of offsets for debuggers, whose own layout still differs.
fn from_table(table: &[u8], minor: u32) -> Option<Layout> {
    table.starts_with(b"xdebugpy").then_some(())?;
    let entry = |in_3_13: usize, in_3_14: usize| {
        let bytes = table.get(if minor == 13 { in_3_13 } else { in_3_14 }..)?.get(..8)?;
        u16::try_from(bytemuck::pod_read_unaligned::<u64>(bytes)).ok().map(u32::from)
    };
    let has_no_gil = entry(16, 16)? != 0;
    let has_copies = has_no_gil && minor >= 14;
    let (length, ascii_data) = (entry(552, 632)?, entry(560, 640)?);
    Some(Layout {
        interpreters: entry(40, 40)?.into(),
        interpreter_next: entry(64, 64)?,
        interpreter_threads: entry(72, 72)?,
        thread_next: entry(168, 192)?,
        thread_frame: entry(184, 208)?,
        thread_id: entry(192, 216)?,
        frame_previous: entry(232, 256)?,
        frame_code: entry(240, 264)?,
        frame_position: entry(248, 272)?,
        frame_marker: entry(264, 288)?,
        marker: marker::SHIM,
        frame_copy: if has_copies { entry(0, 304)? } else { 0 },
        code_copies: if has_copies { entry(0, 392)? } else { 0 },
        code_file: entry(280, 320)?,
        code_name: entry(288, 328)?,
        code_lines: entry(304, 344)?,
        code_first_line: entry(312, 352)?,
        code_instructions: entry(344, 384)?,
        length,
        bytes_data: length + 16,
        text_state: entry(544, 624)?,
        text_width_bit: if has_copies { 8 } else { 2 },
        ascii_data,
        text_data: ascii_data + 16,
        ..OBJECTS
    })
}
