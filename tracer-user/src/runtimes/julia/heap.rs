//! Marks Julia's heap from its roots: the variables of every module, and the stacks of tasks. Objects never move.

use std::collections::VecDeque;
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::types::{self, Layout, Sort, Type};
use crate::host::Peek;
use crate::ids::PAGE_SIZE;
use crate::runtimes::marking::{Heap, Marks, stack_words};
use crate::stacks::{CodeMap, Placed};

/// Each version whose objects are known, with where a task has the top of its stack of roots.
const VERSIONS: [(u32, u64); 3] = [(8, 96), (10, 112), (12, 152)];
/// Anything larger comes from `malloc`.
const LARGEST_POOLED: u64 = 2032;
/// From 1.10 on, a header below this is an index into a table of types.
const SMALL_TAGS: u64 = 64 << 4;
const MAX_OBJECT_BYTES: u64 = 1 << 42;
const MAX_THREADS: u64 = 4096;
const THREAD_BYTES: u64 = 16 << 10;
const STACK_BYTES: u64 = 1 << 20;
const BINDINGS: u64 = 16;

/// All but the first two are the addresses of variables.
struct JuliaHeap {
    minor: u32,
    task_roots: u64,
    main: u64,
    type_of_types: u64,
    small_types: Option<u64>,
    threads: u64,
    thread_count: u64,
}

pub fn open(minor: u32, library: &Placed, code: &CodeMap) -> Option<Box<dyn Heap>> {
    let (_, task_roots) = *VERSIONS.iter().find(|(version, _)| *version == minor)?;
    let loader = code.named("libjulia.so")?;
    Some(Box::new(JuliaHeap {
        minor,
        task_roots,
        main: loader.address("jl_main_module")?,
        type_of_types: loader.address("jl_datatype_type")?,
        small_types: library.address("ijl_small_typeof"),
        threads: library.address("jl_all_tls_states")?,
        thread_count: loader.address("jl_n_threads")?,
    }))
}

#[cfg(any(test, feature = "fuzzing"))]
pub fn forged(memory: &mut Peek) -> Option<Box<dyn Heap>> {
    let [version, main, type_of_types, threads, thread_count] = memory.get::<[u64; 5]>(PAGE_SIZE, 0)?;
    let (minor, task_roots) = VERSIONS[version as usize / 8 % VERSIONS.len()];
    types::Type::read(memory, minor, main);
    Some(Box::new(JuliaHeap {
        minor,
        task_roots,
        main,
        type_of_types,
        small_types: Some(main),
        threads,
        thread_count,
    }))
}

struct Marker<'a> {
    heap: &'a JuliaHeap,
    /// By header, with the bytes of each one's objects.
    types: FxHashMap<u64, Option<(Rc<Type>, u64)>>,
    modules: VecDeque<u64>,
    tasks: Vec<u64>,
}

impl Heap for JuliaHeap {
    fn moves_objects(&self) -> bool {
        false
    }

    fn mark(&mut self, memory: &mut Peek, marks: &mut Marks) -> Option<()> {
        let mut marker =
            Marker { heap: self, types: FxHashMap::default(), modules: VecDeque::new(), tasks: Vec::new() };
        marks.reach(memory.pointer(self.main, 0)?);
        marker.follow(memory, marks, |_| None)?;
        (!marker.modules.is_empty()).then_some(())?;
        marker.running_tasks(memory, marks)?;
        loop {
            if let Some(module) = marker.modules.pop_front() {
                marker.variables(memory, marks, module);
            } else if let Some(task) = marker.tasks.pop() {
                marker.stack(memory, marks, task);
            } else {
                break;
            }
            marks.step()?;
        }
        for (found, bytes) in marker.types.values().flatten().filter(|(_, bytes)| *bytes > 0) {
            *marks.types.entry(found.name.clone()).or_default() += bytes;
        }
        Some(())
    }
}

impl Marker<'_> {
    fn follow(
        &mut self,
        memory: &mut Peek,
        marks: &mut Marks,
        holder: impl FnOnce(&mut Peek) -> Option<String>,
    ) -> Option<()> {
        let bytes = marks.follow(|marks, object| _ = self.visit(memory, marks, object))?;
        marks.charge(bytes, || memory.metadata(holder).unwrap_or_else(|| "a task".into()));
        Some(())
    }

    /// The word before an object has its type, and four bits for the collector.
    fn type_of(&mut self, memory: &mut Peek, object: u64) -> Option<&mut (Rc<Type>, u64)> {
        let heap = self.heap;
        let resolve = |memory: &mut Peek, header: u64| match header & !15 {
            tag @ ..SMALL_TAGS => memory.pointer(heap.small_types?, tag),
            address => Some(address),
        };
        let header = memory.word(object.checked_sub(8).filter(|at| at.is_multiple_of(8))?, 0)? & !15;
        let read = |memory: &mut Peek| {
            let address = resolve(memory, header)?;
            let its_header = memory.word(address - 8, 0)?;
            (resolve(memory, its_header)? == memory.word(heap.type_of_types, 0)?).then_some(())?;
            Some((Rc::new(Type::read(memory, heap.minor, address)?), 0))
        };
        self.types.entry(header).or_insert_with(|| memory.metadata(read)).as_mut()
    }

    fn visit(&mut self, memory: &mut Peek, marks: &mut Marks, object: u64) -> Option<()> {
        let found = Rc::clone(&self.type_of(memory, object)?.0);
        let boxed = || Layout { bytes: 8, references: vec![0] };
        let bytes = match found.sort {
            Sort::Metadata => return Some(()),
            Sort::Module => {
                self.modules.push_back(object);
                return Some(());
            }
            Sort::Plain | Sort::Task => {
                self.tasks.extend((found.sort == Sort::Task).then_some(object));
                elements(memory, marks, object, 1, found.layout.bytes, &found.layout)?
            }
            Sort::String => {
                let length = memory.word(object, 0).filter(|length| *length < MAX_OBJECT_BYTES)?;
                (memory.byte(object, 8 + length)? == 0).then_some(length + 9)?
            }
            Sort::SimpleVector => {
                let count = memory.word(object, 0).filter(|count| *count < 1 << 24)?;
                elements(memory, marks, object + 8, count, 8, &boxed())?
            }
            Sort::Memory => {
                let [count, data] = memory.get(object, 0)?;
                16 + shared_elements(memory, marks, data, count, found.layout.bytes, &found.layout)?
            }
            Sort::Array => {
                const ARE_REFERENCES: u64 = 1 << 12;
                const HAVE_REFERENCES: u64 = 1 << 13;
                let [data, count] = memory.get(object, 0)?;
                let (flags, stride) = (memory.short(object, 16)?, memory.short(object, 18)?);
                let layout = match flags {
                    _ if flags & ARE_REFERENCES != 0 => &boxed(),
                    _ if flags & HAVE_REFERENCES != 0 => &found.layout,
                    _ => &Layout::default(),
                };
                // A vector also owns the room that it has reserved, or has been cut back from.
                let is_vector = flags >> 2 & 0x1ff == 1;
                let room = if is_vector { memory.word(object, 32)?.saturating_sub(count) } else { 0 };
                let spare = room.checked_mul(stride).filter(|bytes| *bytes < MAX_OBJECT_BYTES)?;
                40 + spare + shared_elements(memory, marks, data, count, stride, layout)?
            }
        };
        let bytes = (bytes + 8).next_multiple_of(16);
        self.type_of(memory, object)?.1 += bytes;
        marks.bytes += bytes;
        marks.block_bytes += if bytes > LARGEST_POOLED { bytes } else { 0 };
        Some(())
    }

    fn variables(&mut self, memory: &mut Peek, marks: &mut Marks, module: u64) -> Option<()> {
        let minor = self.heap.minor;
        // In 1.8 they are in a hash table of names and plain structures, and later in a vector of objects.
        let (count, first, stride) = if minor <= 8 {
            (memory.word(module, BINDINGS)? / 2, memory.pointer(module, BINDINGS + 8)? + 8, 16)
        } else {
            let vector = memory.pointer(module, BINDINGS)?;
            (memory.word(vector, 0)?, vector + 8, 8)
        };
        for index in 0..count.min(1 << 24) {
            marks.step()?;
            let Some(binding) = memory.pointer(first, index * stride) else { continue };
            marks.reach(if minor <= 8 { memory.word(binding, 8).unwrap_or(0) } else { binding });
            self.follow(memory, marks, |memory| {
                let name = match minor {
                    ..=8 => memory.pointer(binding, 0)?,
                    _ => memory
                        .pointer(binding, if minor <= 10 { 8 } else { 0 })
                        .and_then(|global| memory.pointer(global, 8))?,
                };
                let module = memory.pointer(module, 0)?;
                Some(format!("{}.{}", types::symbol(memory, module)?, types::symbol(memory, name)?))
            })?;
        }
        Some(())
    }

    /// A thread's state points at its first task and its current one, at places that differ from build to build.
    fn running_tasks(&mut self, memory: &mut Peek, marks: &mut Marks) -> Option<()> {
        let threads = memory.pointer(self.heap.threads, 0)?;
        for index in 0..memory.int(self.heap.thread_count, 0)?.min(MAX_THREADS) {
            let Some(thread) = memory.pointer(threads, index * 8) else { continue };
            for word in stack_words(memory, thread, THREAD_BYTES) {
                marks.step()?;
                if self.type_of(memory, word).is_some_and(|(found, _)| found.sort == Sort::Task) {
                    marks.reach(word);
                }
            }
        }
        self.follow(memory, marks, |_| None)
    }

    /// The list of roots changes faster than it can be followed, so anything in the stack may be a reference.
    fn stack(&mut self, memory: &mut Peek, marks: &mut Marks, task: u64) -> Option<()> {
        let top = memory.pointer(task, self.heap.task_roots)?;
        for word in stack_words(memory, top & !(PAGE_SIZE - 1), STACK_BYTES)
            .into_iter()
            .rev()
            .filter(|word| word.is_multiple_of(16))
        {
            marks.step()?;
            let Some(found) = self.type_of(memory, word).map(|(found, _)| Rc::clone(found)) else { continue };
            // Many small numbers look like the header of one of these, and few addresses like that of a type.
            if !matches!(found.sort, Sort::SimpleVector | Sort::Module | Sort::Task) {
                marks.reach(word);
                self.follow(memory, marks, |_| Some(format!("a local variable of type {}", found.name)))?;
            }
        }
        Some(())
    }
}

/// Reaches the references of `count` elements, and gives their bytes.
fn elements(
    memory: &mut Peek,
    marks: &mut Marks,
    data: u64,
    count: u64,
    stride: u64,
    layout: &Layout,
) -> Option<u64> {
    let bytes = count.checked_mul(stride).filter(|bytes| *bytes < MAX_OBJECT_BYTES)?;
    for index in 0..if layout.references.is_empty() { 0 } else { count } {
        for offset in &layout.references {
            marks.step()?;
            marks.reach(memory.pointer(data, index * stride + offset).unwrap_or(0));
        }
    }
    Some(bytes)
}

/// Several arrays can have the same elements, which count once.
fn shared_elements(
    memory: &mut Peek,
    marks: &mut Marks,
    data: u64,
    count: u64,
    stride: u64,
    layout: &Layout,
) -> Option<u64> {
    if count > 0 && marks.mark(data) { elements(memory, marks, data, count, stride, layout) } else { Some(0) }
}
