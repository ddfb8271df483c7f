//! Marks the Java heap from its roots: the static fields of every class, JNI's global references, and threads.

use std::rc::Rc;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::classes::{Class, Loader, Shape, loaders, readable};
use super::vm::Vm;
use crate::host::Peek;
use crate::ids::{Address, PAGE_SIZE, Span, length};
use crate::runtimes::marking::{Heap, Marks, Wrappers, stack_words};

const MAX_THREADS: u64 = 1 << 16;
const MAX_STACK_BYTES: u64 = 8 << 20;

/// How a reference of 32 bits becomes an address.
#[derive(Clone, Copy)]
struct Narrow {
    base: u64,
    shift: u64,
}

impl Narrow {
    fn read(vm: &Vm, memory: &mut Peek, owner: &str) -> Option<Self> {
        let base = memory.word(0, vm.get(&format!("{owner}._base"))?)?;
        Some(Self { base, shift: vm.int(memory, 0, &format!("{owner}._shift"))? % 32 })
    }

    fn widen(self, narrow: u64) -> u64 {
        if narrow == 0 { 0 } else { self.base.wrapping_add(narrow << self.shift) }
    }
}

struct JavaHeap {
    vm: Arc<Vm>,
    span: Span,
    has_narrow_references: bool,
    has_narrow_classes: bool,
    /// The class loaders of the first marking. They count as alive, so that their classes are named as holders before
    /// anything else; one that is dead adds a constant.
    first_loaders: Option<FxHashSet<u64>>,
}

/// `None` under a collector that moves objects while the program runs.
pub fn open(vm: &Arc<Vm>, memory: &mut Peek, span: Span) -> Option<Box<dyn Heap>> {
    let mut is_on =
        |name| vm.option(memory, name).and_then(|at| memory.byte(at, 0)).is_some_and(|value| value != 0);
    (!is_on("UseZGC") && !is_on("UseShenandoahGC")).then_some(())?;
    let (has_narrow_references, has_narrow_classes) =
        (is_on("UseCompressedOops"), is_on("UseCompressedClassPointers"));
    Some(Box::new(JavaHeap {
        vm: Arc::clone(vm),
        span,
        has_narrow_references,
        has_narrow_classes,
        first_loaders: None,
    }))
}

struct Marker<'a> {
    heap: &'a JavaHeap,
    references: Option<Narrow>,
    class_pointers: Option<Narrow>,
    /// With the bytes of each one's objects.
    classes: FxHashMap<u64, Option<(Rc<Class>, u64)>>,
    /// What phantom and final references point at.
    guarded: Vec<u64>,
    /// Those references, until all else has been marked.
    cleaners: Option<Vec<u64>>,
    objects: u64,
    failures: u64,
}

impl Heap for JavaHeap {
    fn moves_objects(&self) -> bool {
        true
    }

    fn mark(&mut self, memory: &mut Peek, marks: &mut Marks) -> Option<()> {
        let vm = &*self.vm;
        let collections = vm.collections(memory)?;
        let loaders = loaders(vm, memory, marks)?;
        let first =
            self.first_loaders.get_or_insert_with(|| loaders.iter().map(|found| found.address).collect());
        let (mut alive, mut doubtful): (Vec<_>, Vec<_>) =
            loaders.into_iter().partition(|found| found.object.is_none() || first.contains(&found.address));
        let mut narrow =
            |is_on: bool, owner| if is_on { Narrow::read(vm, memory, owner).map(Some) } else { Some(None) };
        let mut marker = Marker {
            heap: self,
            references: narrow(self.has_narrow_references, "CompressedOops::_narrow_oop")?,
            class_pointers: narrow(self.has_narrow_classes, "CompressedKlassPointers::_narrow_klass")?,
            classes: FxHashMap::default(),
            guarded: Vec::new(),
            cleaners: Some(Vec::new()),
            objects: 0,
            failures: 0,
        };
        marker.static_fields(memory, marks, &alive)?;
        marker.global_references(memory, marks);
        marker.follow(memory, marks, |_| "JNI global references".into())?;
        marker.threads(memory, marks);
        // A loader stays listed until a collection unloads it, and its classes keep nothing alive if it is dead.
        loop {
            doubtful
                .iter()
                .try_for_each(|loader| (0..=loader.classes.len()).try_for_each(|_| marks.step()))?;
            (alive, doubtful) = doubtful.into_iter().partition(|loader| marker.is_in_use(marks, loader));
            if alive.is_empty() {
                break;
            }
            marker.static_fields(memory, marks, &alive)?;
        }
        marks.step()?;

        for (class, bytes) in marker.classes.values().flatten().filter(|(_, bytes)| *bytes > 0) {
            *marks.types.entry(readable(&class.name)).or_default() += bytes;
        }
        let wrappers = marker.wrappers(memory, marks)?;
        // A young collection moves few objects, which hardly changes the sum, but it makes them all look dead.
        memory.forget();

        let is_undisturbed =
            vm.collections(memory)? == collections && marker.failures <= marker.objects / 1000;
        marks.wrappers = is_undisturbed.then_some(wrappers);
        (marker.objects > 0 && marker.failures <= marker.objects / 1000).then_some(())
    }
}

impl Marker<'_> {
    fn follow(
        &mut self,
        memory: &mut Peek,
        marks: &mut Marks,
        holder: impl FnOnce(&mut Peek) -> String,
    ) -> Option<()> {
        let bytes = marks.follow(|marks, object| {
            self.objects += 1;
            self.failures += u64::from(self.visit(memory, marks, object).is_none());
        })?;
        marks.charge(bytes, || holder(memory));
        Some(())
    }

    fn header_bytes(&self) -> u64 {
        if self.class_pointers.is_some() { 12 } else { 16 }
    }

    fn reference(&self, memory: &mut Peek, base: u64, index: u64) -> Option<u64> {
        match self.references {
            Some(narrow) => memory.int(base, index * 4).map(|value| narrow.widen(value)),
            None => memory.word(base, index * 8),
        }
    }

    /// Untouched pages of a large array hold nulls.
    fn reach_all(&self, memory: &mut Peek, marks: &mut Marks, base: u64, count: u64) -> Option<()> {
        for index in 0..count {
            marks.step()?;
            marks.reach(self.reference(memory, base, index).unwrap_or(0));
        }
        Some(())
    }

    fn class_of(&mut self, memory: &mut Peek, object: u64) -> Option<&mut (Rc<Class>, u64)> {
        (object.is_multiple_of(8) && self.heap.span.contains(&Address(object))).then_some(())?;
        let class = match self.class_pointers {
            Some(narrow) => narrow.widen(memory.int(object, 8)?),
            None => memory.word(object, 8)?,
        };
        let read = || {
            memory
                .metadata(|memory| Class::read(&self.heap.vm, memory, class))
                .map(|class| (Rc::new(class), 0))
        };
        self.classes.entry(class).or_insert_with(read).as_mut()
    }

    fn visit(&mut self, memory: &mut Peek, marks: &mut Marks, object: u64) -> Option<()> {
        let (header_bytes, most) = (self.header_bytes(), length(&self.heap.span));
        // Objects that the VM maps from its archive may not have been touched yet.
        let class = Rc::clone(&memory.metadata(|memory| self.class_of(memory, object))?.0);
        let (bytes, count) = match class.shape {
            Shape::Instance { bytes, .. } if class.has_frames => {
                // Its first field is the number of words. It fills the gap after a short header, or else follows a pointer.
                let count = memory.int(object, if header_bytes == 12 { 12 } else { 24 })?;
                (bytes + count * 8, count)
            }
            Shape::Instance { bytes, .. } => (bytes, 0),
            Shape::Array { header, element_shift, .. } => {
                let count = memory.int(object, header_bytes)?;
                ((header + (count << element_shift)).next_multiple_of(8), count)
            }
        };
        (bytes <= most).then_some(())?;
        let is_cleaner = matches!(class.shape, Shape::Instance { is_cleaner: true, .. });
        if let Some(cleaners) = self.cleaners.as_mut().filter(|_| is_cleaner) {
            cleaners.push(object);
            return Some(());
        }
        self.class_of(memory, object)?.1 += bytes;
        marks.bytes += bytes;
        match &class.shape {
            Shape::Instance { bytes, runs, is_cleaner } => {
                let frames = stack_words(memory, object + bytes, (count * 8).min(MAX_STACK_BYTES));
                for word in frames.into_iter().take(count as usize) {
                    marks.step()?;
                    self.meanings(word).for_each(|address| _ = self.guess(memory, marks, address));
                }
                if *is_cleaner {
                    self.guarded.extend(self.reference(
                        memory,
                        object + header_bytes.next_multiple_of(if self.references.is_some() { 4 } else { 8 }),
                        0,
                    ));
                }
                runs.iter()
                    .try_for_each(|(offset, count)| self.reach_all(memory, marks, object + offset, *count))
            }
            Shape::Array { header, has_references: true, .. } => {
                self.reach_all(memory, marks, object + header, count)
            }
            Shape::Array { .. } => Some(()),
        }
    }

    fn is_in_use(&self, marks: &Marks, loader: &Loader) -> bool {
        let has_objects = |class| self.classes.get(class).into_iter().flatten().any(|(_, bytes)| *bytes > 0);
        loader.object.is_some_and(|object| marks.is_marked(object)) || loader.classes.iter().any(has_objects)
    }

    fn static_fields(&mut self, memory: &mut Peek, marks: &mut Marks, loaders: &[Loader]) -> Option<()> {
        let vm = &*self.heap.vm;
        let count_at = vm.int(memory, 0, "java_lang_Class::_static_oop_field_count_offset")?;
        // The newest come first, and so the program's classes get what the platform's also lead to.
        for &class in loaders.iter().flat_map(|loader| &loader.classes) {
            let statics = memory.metadata(|memory| {
                let handle = vm.pointer(memory, class, "Klass::_java_mirror")?;
                let mirror = memory.pointer(handle, 0)?;
                let Shape::Instance { bytes, .. } = self.class_of(memory, mirror)?.0.shape else {
                    return None;
                };
                Some((mirror, bytes, memory.int(mirror, count_at)?))
            });
            let Some((mirror, offset, count)) = statics else { continue };
            marks.reach(mirror);
            self.reach_all(memory, marks, mirror + offset, count)?;
            let name = |memory: &mut Peek| {
                memory.metadata(|memory| vm.class_name(memory, class)).unwrap_or_default()
            };
            self.follow(memory, marks, |memory| format!("a static field of {}", name(memory)))?;
        }
        Some(())
    }

    /// The tables do not describe the storage of handles. It has a list of blocks that each start with 64 of them.
    fn global_references(&mut self, memory: &mut Peek, marks: &mut Marks) -> Option<()> {
        let storage = self.heap.vm.pointer(memory, 0, "JNIHandles::_global_handles")?;
        let (list, count) = [0, 8, 16].into_iter().find_map(|offset| {
            let list = memory.pointer(storage, offset)?;
            let [room, count] = memory.get::<[u64; 2]>(list, 0)?;
            (room.is_power_of_two() && room < 1 << 24 && count <= room).then_some((list, count))
        })?;
        for index in 0..count {
            marks.step()?;
            let block = memory.pointer(list, 24 + index * 8)?;
            memory
                .get::<[u64; 64]>(block, 0)?
                .into_iter()
                .for_each(|word| _ = self.guess(memory, marks, word));
        }
        Some(())
    }

    /// Anything in a stack may be a reference.
    fn threads(&mut self, memory: &mut Peek, marks: &mut Marks) -> Option<()> {
        let vm = &*self.heap.vm;
        let list = vm.pointer(memory, 0, "ThreadsSMRSupport::_java_thread_list")?;
        let threads = vm.pointer(memory, list, "ThreadsList::_threads")?;
        for index in 0..vm.int(memory, list, "ThreadsList::_length")?.min(MAX_THREADS) {
            let thread = memory.pointer(threads, index * 8)?;
            let object = vm
                .pointer(memory, thread, "JavaThread::_threadObj")
                .and_then(|handle| memory.word(handle, 0));
            let base = vm.pointer(memory, thread, "JavaThread::_stack_base")?;
            let pages = (PAGE_SIZE..=MAX_STACK_BYTES.min(base)).step_by(PAGE_SIZE as usize);
            let used =
                pages.take_while(|depth| memory.rest_of_page(base - depth).is_some()).last().unwrap_or(0);
            // The outermost frames come first, as they have the longest-lived variables.
            for word in stack_words(memory, base - used, used).into_iter().rev().chain(object) {
                marks.step()?;
                for word in self.meanings(word) {
                    if let Some(class) = self.guess(memory, marks, word) {
                        self.follow(memory, marks, |_| {
                            format!("a local variable of type {}", readable(&class.name))
                        })?;
                    }
                }
            }
        }
        Some(())
    }

    /// The addresses that a word of a stack can stand for.
    fn meanings(&self, word: u64) -> impl Iterator<Item = u64> + use<> {
        let halves =
            self.references.map(|narrow| [word >> 32, word & 0xffff_ffff].map(|half| narrow.widen(half)));
        halves.into_iter().flatten().chain([word])
    }

    fn guess(&mut self, memory: &mut Peek, marks: &mut Marks, word: u64) -> Option<Rc<Class>> {
        let class = Rc::clone(&self.class_of(memory, word)?.0);
        // A copy that a collection has left behind has both of the lowest bits set.
        (memory.word(word, 0)? & 3 != 3).then(|| marks.reach(word)).map(|()| class)
    }

    /// A cleaner stays reachable until its object has been collected, so only those of live objects count.
    fn wrappers(&mut self, memory: &mut Peek, marks: &mut Marks) -> Option<FxHashMap<String, Wrappers>> {
        for cleaner in self.cleaners.take()? {
            self.visit(memory, marks, cleaner);
        }
        let bytes = marks.follow(|marks, object| _ = self.visit(memory, marks, object))?;
        let mut wrappers: FxHashMap<String, Wrappers> = FxHashMap::default();
        for object in std::mem::take(&mut self.guarded) {
            if let Some((class, _)) = self.class_of(memory, object) {
                let counts = wrappers.entry(class.name.clone()).or_default();
                *(if marks.is_marked(object) { &mut counts.live } else { &mut counts.dead }) += 1;
            }
        }
        let (live, dead) =
            wrappers.values().fold((0, 0), |sum, counts| (sum.0 + counts.live, sum.1 + counts.dead));
        marks.bytes -= (bytes as f64 * dead as f64 / (live + dead).max(1) as f64) as u64;
        Some(wrappers)
    }
}
