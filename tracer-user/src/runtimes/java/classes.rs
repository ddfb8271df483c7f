//! Reads which classes the VM has loaded, how large their objects are, and where those have references.

use super::vm::Vm;
use crate::host::Peek;
use crate::runtimes::marking::Marks;

const MAX_ANCESTORS: usize = 32;
/// Of loaders and classes together. More than that is a list that loops.
const MAX_LISTED: usize = 2 << 20;
const MAX_FIELD_RUNS: u64 = 1024;

pub enum Shape {
    /// Runs of references by their offset and count, and whether it stands guard over another object's death.
    Instance {
        bytes: u64,
        runs: Vec<(u64, u64)>,
        is_cleaner: bool,
    },
    Array {
        header: u64,
        element_shift: u64,
        has_references: bool,
    },
}

/// A class loader's data in the VM.
pub struct Loader {
    pub address: u64,
    /// The boot loader has none.
    pub object: Option<u64>,
    pub classes: Vec<u64>,
}

pub struct Class {
    pub name: String,
    pub shape: Shape,
    /// Its objects are followed by the frames of a virtual thread that is not running.
    pub has_frames: bool,
}

/// The newest come first.
pub fn loaders(vm: &Vm, memory: &mut Peek, marks: &mut Marks) -> Option<Vec<Loader>> {
    let (mut next, mut loaders) = (vm.pointer(memory, 0, "ClassLoaderDataGraph::_head"), Vec::new());
    let mut room = 0..MAX_LISTED;
    let mut step = || room.next().and(marks.step());
    while let Some(address) = next {
        let (mut class, mut classes) = (vm.pointer(memory, address, "ClassLoaderData::_klasses"), Vec::new());
        while let Some(current) = class {
            step()?;
            classes.push(current);
            class = memory.metadata(|memory| vm.pointer(memory, current, "Klass::_next_link"));
        }
        step()?;
        let handle = vm.pointer(memory, address, "ClassLoaderData::_class_loader");
        loaders.push(Loader {
            address,
            object: handle.and_then(|handle| memory.pointer(handle, 0)),
            classes,
        });
        next = vm.pointer(memory, address, "ClassLoaderData::_next");
    }
    Some(loaders)
}

/// `[B` is `byte[]`.
pub fn readable(class: &str) -> String {
    const PRIMITIVES: [&str; 8] =
        ["Bbyte", "Cchar", "Ddouble", "Ffloat", "Iint", "Jlong", "Sshort", "Zboolean"];
    let element = class.trim_start_matches('[');
    let name = match element.strip_prefix('L').and_then(|name| name.strip_suffix(';')) {
        _ if element == class => class,
        Some(name) => name,
        None => PRIMITIVES.iter().find_map(|row| row.strip_prefix(element)).unwrap_or(element),
    };
    format!("{name}{}", "[]".repeat(class.len() - element.len()))
}

impl Class {
    pub fn read(vm: &Vm, memory: &mut Peek, class: u64) -> Option<Self> {
        class.is_multiple_of(8).then_some(())?;
        let (name, layout) = (vm.class_name(memory, class)?, vm.int(memory, class, "Klass::_layout_helper")?);
        (name.starts_with('[') == (layout >> 31 != 0)).then_some(())?;
        if layout >> 31 != 0 {
            let shape = Shape::Array {
                header: layout >> 16 & 0xff,
                element_shift: layout & 3,
                has_references: layout >> 30 == 2,
            };
            return Some(Self { name, shape, has_frames: false });
        }
        // The runs follow the class's two tables of methods. A weak reference's own target is not among them.
        let tables = vm.int(memory, class, "Klass::_vtable_len")?
            + vm.int(memory, class, "InstanceKlass::_itable_len")?;
        let runs_at = class.checked_add(vm.get("InstanceKlass")?)?.checked_add(tables * 8)?;
        let runs = (0..vm.int(memory, class, "InstanceKlass::_nonstatic_oop_map_size")?.min(MAX_FIELD_RUNS))
            .map(|index| Some((memory.int(runs_at, index * 8)?, memory.short(runs_at, index * 8 + 4)?)))
            .collect::<Option<_>>()?;
        let is_reference = memory.byte(class, vm.get("InstanceKlass::_reference_type")?)? != 0;
        let mut ancestor = Some(class).filter(|_| is_reference);
        let is_cleaner = (0..MAX_ANCESTORS)
            .map_while(|_| {
                let name = vm.class_name(memory, ancestor?);
                ancestor = vm.pointer(memory, ancestor?, "Klass::_super");
                name
            })
            .any(|name| {
                ["java.lang.ref.PhantomReference", "java.lang.ref.FinalReference"].contains(&name.as_str())
            });
        let has_frames = name == "jdk.internal.vm.StackChunk";
        Some(Self { name, shape: Shape::Instance { bytes: layout & !7, runs, is_cleaner }, has_frames })
    }
}
