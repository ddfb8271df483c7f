//! The code that HotSpot has generated: how large its frames are, and which methods a place in it stands for.

use tracer_ebpf::unwind::Rule;

use super::methods::{self, Stream};
use super::vm::Vm;
use crate::arch;
use crate::host::Peek;
use crate::stacks::Frame;

const MAX_HEAPS: u64 = 8;
const MAX_HOPS: usize = 4096;
const MAX_PLACES: u64 = 1 << 20;
const MAX_INLINED: usize = 128;
const FREE_SEGMENT: u64 = 0xff;

/// A compiled method, the interpreter, or a stub.
pub struct Blob {
    pub address: u64,
    name: String,
}

impl Blob {
    pub fn at(vm: &Vm, memory: &mut Peek, pc: u64) -> Option<Self> {
        let heaps = vm.pointer(memory, 0, "CodeCache::_heaps")?;
        let count = vm.int(memory, heaps, "GrowableArrayBase::_len")?.min(MAX_HEAPS);
        let heaps = vm.pointer(memory, heaps, "GrowableArray<int>::_data")?;
        (0..count).find_map(|index| {
            let heap = memory.pointer(heaps, index * 8)?;
            Self::in_heap(vm, memory, heap, pc)
        })
    }

    /// A byte for each segment of the heap tells how far back to hop towards the start of its block.
    fn in_heap(vm: &Vm, memory: &mut Peek, heap: u64, pc: u64) -> Option<Self> {
        let space = heap.checked_add(vm.get("CodeHeap::_memory")?)?;
        let low = vm.pointer(memory, space, "VirtualSpace::_low")?;
        (low..vm.pointer(memory, space, "VirtualSpace::_high")?).contains(&pc).then_some(())?;
        let map =
            vm.pointer(memory, heap.checked_add(vm.get("CodeHeap::_segmap")?)?, "VirtualSpace::_low")?;
        let shift = vm.int(memory, heap, "CodeHeap::_log2_segment_size")? % 32;
        let mut segment = (pc - low) >> shift;
        for _ in 0..MAX_HOPS {
            let hop = memory.byte(map, segment).filter(|hop| *hop != FREE_SEGMENT)?;
            if hop == 0 {
                let block = low + (segment << shift);
                (memory.byte(block, vm.get("HeapBlock::Header::_used")?)? != 0).then_some(())?;
                let address = block.checked_add(vm.get("HeapBlock")?)?;
                let name = vm.pointer(memory, address, "CodeBlob::_name")?;
                return Some(Self { address, name: memory.text(name)? });
            }
            segment = segment.checked_sub(hop)?;
        }
        None
    }

    fn is_method(&self) -> bool {
        matches!(self.name.as_str(), "nmethod" | "native nmethod")
    }

    pub fn compilation(&self, vm: &Vm, memory: &mut Peek) -> Option<u64> {
        self.is_method().then(|| vm.int(memory, self.address, "nmethod::_compile_id"))?
    }

    pub fn rule(&self, vm: &Vm, memory: &mut Peek, pc: u64, is_interrupted: bool) -> Option<Rule> {
        if self.name == "Interpreter" {
            return Some(Rule::with_frame_pointer(Rule::JAVA));
        }
        let words = vm.int(memory, self.address, "CodeBlob::_frame_size")? as i32;
        if words <= 0 {
            return self.name.starts_with("StubRoutines").then_some(Rule::with_frame_pointer(Rule::FROM_BP));
        }
        if is_interrupted && self.is_method() {
            let complete = vm.int(memory, self.address, "CodeBlob::_frame_complete_offset")?;
            if pc < vm.pointer(memory, self.address, "CodeBlob::_code_begin")? + complete {
                let has_no_frame = arch::flow::tests_stack(&memory.bytes(pc, 16)?);
                return has_no_frame.then_some(Rule { offset: 8, ..Rule::of_kind(Rule::FROM_SP) });
            }
        }
        Some(Rule { offset: words.checked_mul(8)?, ..Rule::with_frame_pointer(Rule::FROM_SP) })
    }

    /// Innermost first. The interpreter and the stubs have none of their own.
    pub fn frames(&self, vm: &Vm, memory: &mut Peek, pc: u64) -> Option<Vec<Frame>> {
        if !self.is_method() {
            return Some(Vec::new());
        }
        // Between calls the VM records nothing, and the nearest record could be another method's.
        self.scopes(vm, memory, pc + 1).or_else(|| {
            let method = vm.pointer(memory, self.address, "CompiledMethod::_method")?;
            Some(vec![methods::frame(vm, memory, method, None)?])
        })
    }

    fn scopes(&self, vm: &Vm, memory: &mut Peek, return_address: u64) -> Option<Vec<Frame>> {
        let wanted =
            return_address.checked_sub(vm.pointer(memory, self.address, "CodeBlob::_code_begin")?)?;
        let mut part = |field| Some(self.address + vm.int(memory, self.address, field)?);
        let (places, end) = (part("nmethod::_scopes_pcs_offset")?, part("nmethod::_dependencies_offset")?);
        let metadata = part("nmethod::_metadata_offset")?;
        let (size, offset_at) = (vm.get("PcDesc").filter(|size| *size > 0)?, vm.get("PcDesc::_pc_offset")?);
        let place = (0..(end.checked_sub(places)? / size).min(MAX_PLACES))
            .map(|index| places + index * size)
            .find(|place| memory.int(*place, offset_at) == Some(wanted))?;

        let data = vm.pointer(memory, self.address, "CompiledMethod::_scopes_data_begin")?;
        let mut scope = vm.int(memory, place, "PcDesc::_scope_decode_offset")?;
        let mut frames = Vec::new();
        while scope != 0 && frames.len() < MAX_INLINED {
            let mut stream = Stream::new(vm, data + scope);
            let [outer, method, position] = [(); 3].map(|()| stream.number(memory));
            let method = memory.pointer(metadata, method?.checked_sub(1)? * 8)?;
            frames.push(methods::frame(vm, memory, method, Some(position?.saturating_sub(1)))?);
            scope = outer?;
        }
        (scope == 0 && !frames.is_empty()).then_some(frames)
    }
}
