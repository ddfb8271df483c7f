//! Reads from a Julia type how large its objects are and where they have references.

use crate::host::Peek;

const MAX_REFERENCES: u64 = 1 << 16;
/// What the compiler keeps. It is large, and leads to little of the program's data.
const METADATA: [&str; 14] = [
    "CodeInfo",
    "CodeInstance",
    "DataType",
    "Method",
    "MethodCache",
    "MethodInstance",
    "MethodTable",
    "Symbol",
    "TypeMapEntry",
    "TypeMapLevel",
    "TypeName",
    "Union",
    "UnionAll",
    "WeakRef",
];

// Of a type.
const TYPE_NAME: u64 = 0;
const PARAMETERS: u64 = 16;
const LAYOUT: u64 = 40;
const SIZE_IN_1_8: u64 = 48;

#[derive(Clone, Copy, PartialEq)]
pub enum Sort {
    Plain,
    Metadata,
    Module,
    Task,
    String,
    SimpleVector,
    /// Up to 1.10 an array has its elements. Later it is a plain object that refers to a `Memory`.
    Array,
    Memory,
}

/// Of an object, or for an array, of one element.
#[derive(Default)]
pub struct Layout {
    pub bytes: u64,
    /// In bytes from the start.
    pub references: Vec<u64>,
}

pub struct Type {
    pub name: String,
    pub sort: Sort,
    pub layout: Layout,
}

/// The text of a symbol.
pub fn symbol(memory: &mut Peek, symbol: u64) -> Option<String> {
    memory.text(symbol.checked_add(24)?).filter(|name| !name.is_empty())
}

impl Type {
    pub fn read(memory: &mut Peek, minor: u32, address: u64) -> Option<Self> {
        let type_name = memory.pointer(address, TYPE_NAME)?;
        let [name, module] = memory.get(type_name, 0)?;
        let (name, module) =
            (symbol(memory, name)?, memory.pointer(module, 0).and_then(|name| symbol(memory, name))?);
        let sort = match name.as_str() {
            _ if module != "Core" => Sort::Plain,
            "Module" => Sort::Module,
            "Task" => Sort::Task,
            "String" => Sort::String,
            "SimpleVector" => Sort::SimpleVector,
            "Array" if minor <= 10 => Sort::Array,
            "GenericMemory" => Sort::Memory,
            name if METADATA.contains(&name) => Sort::Metadata,
            _ => Sort::Plain,
        };
        let parameter = |memory: &mut Peek, index: u64| {
            let parameters = memory.pointer(address, PARAMETERS)?;
            memory.pointer(parameters, 8 + index * 8)
        };
        let element = match sort {
            Sort::Array => parameter(memory, 0),
            Sort::Memory => parameter(memory, 1),
            _ => None,
        };
        let layout = match sort {
            Sort::Plain | Sort::Task | Sort::Memory => Layout::read(memory, minor, address)?,
            // It is used only if the array says that its elements are inline and have references.
            Sort::Array => {
                element.and_then(|element| Layout::read(memory, minor, element)).unwrap_or_default()
            }
            _ => Layout::default(),
        };
        let element_name = element.and_then(|element| {
            let name =
                memory.pointer(element, TYPE_NAME).and_then(|type_name| memory.pointer(type_name, 0))?;
            symbol(memory, name)
        });
        let name = match (sort, element_name) {
            (Sort::Array | Sort::Memory, Some(element)) => format!("Array{{{element}}}"),
            _ => name,
        };
        Some(Self { name, sort, layout })
    }
}

impl Layout {
    /// Its head is followed by the fields, and then by the references, in numbers of a width that its flags give.
    fn read(memory: &mut Peek, minor: u32, address: u64) -> Option<Self> {
        const FOREIGN: u64 = 3;
        const ELEMENTS_ARE_REFERENCES: u64 = 1 << 3;
        let mut head = memory.pointer(address, LAYOUT)?;
        let bytes = if minor <= 8 { memory.int(address, SIZE_IN_1_8)? } else { memory.int(head, 0)? };
        head += if minor <= 8 { 0 } else { 4 };
        let (fields, count, flags) = (memory.int(head, 0)?, memory.int(head, 4)?, memory.short(head, 14)?);
        if minor > 10 && flags & ELEMENTS_ARE_REFERENCES != 0 {
            return Some(Self { bytes, references: vec![0] });
        }
        let width = flags >> 1 & 3;
        let table = head + 16 + fields * (2 << width);
        // A `Memory` of plain data counts its own pointer, and has no first reference.
        let has_none = width == FOREIGN || memory.get::<i32>(head, 8)? < 0;
        let count = if has_none { 0 } else { count.min(MAX_REFERENCES) };
        let words = (0..count).map(|index| match width {
            0 => memory.byte(table, index),
            1 => memory.short(table, index * 2),
            _ => memory.int(table, index * 4),
        });
        Some(Self { bytes, references: words.map(|word| Some(word? * 8)).collect::<Option<_>>()? })
    }
}
