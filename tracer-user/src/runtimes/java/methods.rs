//! Names a Java method and a place in its bytecode. Whether it was inlined is left out, so that one call site gives
//! one stack at every tier of the JIT.

use super::vm::Vm;
use crate::host::Peek;
use crate::stacks::{Frame, Language};

const MAX_LINES: usize = 1 << 16;

/// Numbers of one to five bytes, in which small bytes end a number.
pub struct Stream {
    at: u64,
    /// From 20 on no byte is zero, and each stands for one less.
    excluded: u64,
}

impl Stream {
    pub fn new(vm: &Vm, at: u64) -> Self {
        Self { at, excluded: u64::from(vm.version >= 20) }
    }

    fn byte(&mut self, memory: &mut Peek) -> Option<u64> {
        self.at = self.at.checked_add(1)?;
        memory.byte(self.at - 1, 0)
    }

    pub fn number(&mut self, memory: &mut Peek) -> Option<u64> {
        let mut sum = 0;
        for index in 0..5 {
            let byte = self.byte(memory)?;
            sum += byte.checked_sub(self.excluded)? << (6 * index);
            if byte < 192 {
                break;
            }
        }
        Some(sum)
    }

    fn signed(&mut self, memory: &mut Peek) -> Option<i64> {
        self.number(memory).map(|number| (number >> 1) as i64 ^ -((number & 1) as i64))
    }
}

/// `position` is the address of the bytecode that the interpreter is at.
pub fn interpreted(vm: &Vm, memory: &mut Peek, method: u64, position: u64) -> Option<Frame> {
    let code = vm.pointer(memory, method, "Method::_constMethod")?.checked_add(vm.get("ConstMethod")?)?;
    frame(vm, memory, method, position.checked_sub(code))
}

/// `position` is an offset into the bytecode.
pub fn frame(vm: &Vm, memory: &mut Peek, method: u64, position: Option<u64>) -> Option<Frame> {
    let body = vm.pointer(memory, method, "Method::_constMethod")?;
    let pool = vm.pointer(memory, body, "ConstMethod::_constants")?;
    let class = vm.pointer(memory, pool, "ConstantPool::_pool_holder")?;
    let constant = |memory: &mut Peek, base, field| {
        let index = vm.short(memory, base, field).filter(|index| *index != 0)?;
        let symbol = memory.pointer(pool, vm.get("ConstantPool")?.checked_add(index * 8)?)?;
        vm.symbol(memory, symbol)
    };
    let function =
        format!("{}.{}", vm.class_name(memory, class)?, constant(memory, body, "ConstMethod::_name_index")?);
    let file = constant(memory, pool, "ConstantPool::_source_file_name_index");
    Some(Language::Java.frame(function, file, position.and_then(|position| line(vm, memory, body, position))))
}

fn line(vm: &Vm, memory: &mut Peek, body: u64, position: u64) -> Option<u32> {
    let flags = vm.get("ConstMethod::_flags").or(vm.get("ConstMethod::_flags._flags"))?;
    let has_lines = vm
        .get("ConstMethod::_has_linenumber_table")
        .or(vm.get("ConstMethodFlags::_misc_has_linenumber_table"))?;
    let code_bytes = vm.short(memory, body, "ConstMethod::_code_size")?;
    (memory.short(body, flags)? & has_lines != 0 && position < code_bytes).then_some(())?;

    // The table follows the bytecode. Its entries are changes of position and line, in no order.
    let mut stream = Stream::new(vm, body.checked_add(vm.get("ConstMethod")?)?.checked_add(code_bytes)?);
    let (mut start, mut line, mut best) = (0, 0, None);
    for _ in 0..MAX_LINES {
        let (start_change, line_change) = match stream.byte(memory)? as i64 {
            0 => return u32::try_from(best.map(|(_, line)| line)?).ok(),
            0xff => (stream.signed(memory)?, stream.signed(memory)?),
            both => (both >> 3, both & 7),
        };
        (start, line) = (start + start_change, line + line_change);
        if start == position as i64 {
            return u32::try_from(line).ok();
        }
        if start < position as i64 && best.is_none_or(|(best_start, _)| start >= best_start) {
            best = Some((start, line));
        }
    }
    None
}
