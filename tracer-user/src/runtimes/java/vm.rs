//! HotSpot's description of itself: the offsets of fields, the addresses of statics, sizes and constants.

use rustc_hash::FxHashMap;

use crate::host::Peek;
use crate::ids::{Address, Span};
use crate::stacks::Module;

const MAX_ENTRIES: u64 = 8192;

/// For each table, the variables that hold its address, its stride, and where an entry has its parts.
const VARIABLES: [&str; 15] = [
    "Structs",
    "StructEntryArrayStride",
    "StructEntryTypeNameOffset",
    "StructEntryFieldNameOffset",
    "StructEntryIsStaticOffset",
    "StructEntryOffsetOffset",
    "StructEntryAddressOffset",
    "Types",
    "TypeEntryArrayStride",
    "TypeEntryTypeNameOffset",
    "TypeEntrySizeOffset",
    "IntConstants",
    "IntConstantEntryArrayStride",
    "IntConstantEntryNameOffset",
    "IntConstantEntryValueOffset",
];

/// The module's addresses of the `VARIABLES`.
#[derive(Clone, Copy)]
pub struct Tables([u64; VARIABLES.len()]);

impl Tables {
    pub fn of(module: &Module) -> Option<Self> {
        let address = |name: &&str| Some(module.exported(&format!("gHotSpotVM{name}"))?.start);
        Some(Self(VARIABLES.iter().map(address).collect::<Option<Vec<_>>>()?.try_into().ok()?))
    }

    #[cfg(any(test, feature = "fuzzing"))]
    pub fn forged() -> Self {
        Self(std::array::from_fn(|index| 0x1100 + index as u64 * 8))
    }
}

pub struct Vm {
    pub version: u64,
    /// `Type::field` gives an offset or a static's address, `Type` a size, and a constant its value.
    numbers: FxHashMap<String, u64>,
}

impl Vm {
    /// It fails until the VM has begun to start.
    pub fn read(memory: &mut Peek, tables: &Tables, bias: u64) -> Option<Self> {
        let values = tables.0.map(|address| memory.word(address, bias).unwrap_or(0));
        let [fields, field_stride, owner, name, is_static, offset, address, rest @ ..] = values;
        let [types, type_stride, type_name, size, constants, constant_stride, constant_name, value] = rest;
        let entries = |table: u64, stride: u64| {
            (0..MAX_ENTRIES).map(move |index| table.wrapping_add(index.wrapping_mul(stride)))
        };
        let text =
            |memory: &mut Peek, entry, offset| memory.pointer(entry, offset).and_then(|at| memory.text(at));

        let mut numbers = FxHashMap::default();
        numbers.extend(entries(fields, field_stride).map_while(|entry| {
            let key = format!("{}::{}", text(memory, entry, owner)?, text(memory, entry, name)?);
            let part = if memory.int(entry, is_static)? != 0 { address } else { offset };
            Some((key, memory.word(entry, part)?))
        }));
        numbers.extend(
            entries(types, type_stride)
                .map_while(|entry| Some((text(memory, entry, type_name)?, memory.word(entry, size)?))),
        );
        numbers.extend(
            entries(constants, constant_stride)
                .map_while(|entry| Some((text(memory, entry, constant_name)?, memory.int(entry, value)?))),
        );
        let version = memory.int(*numbers.get("Abstract_VM_Version::_vm_major_version")?, 0)?;
        // Up to Java 8 that is HotSpot's own number, such as 25.
        let is_older = !numbers.contains_key("Abstract_VM_Version::_vm_security_version");
        (version != 0).then_some(Self { version: if is_older { 8 } else { version }, numbers })
    }

    /// It has every name that these sources quote: the statics at some address, and the rest at some offset.
    #[cfg(any(test, feature = "fuzzing"))]
    pub fn forged(memory: &mut Peek) -> Self {
        let sources = [
            include_str!("vm.rs"),
            include_str!("heap.rs"),
            include_str!("classes.rs"),
            include_str!("methods.rs"),
            include_str!("code_cache.rs"),
        ];
        let names = sources.iter().flat_map(|source| source.split('"')).filter(|name| !name.contains(' '));
        let number = |(at, name): (u64, &str)| Some((name.to_owned(), memory.word(at, 0)? & 0xfff8));
        Self { version: 21, numbers: (0x1000..).step_by(8).zip(names).filter_map(number).collect() }
    }

    pub fn get(&self, name: &str) -> Option<u64> {
        self.numbers.get(name).copied()
    }

    /// A field of `base`, or with a `base` of zero, a static.
    pub fn pointer(&self, memory: &mut Peek, base: u64, field: &str) -> Option<u64> {
        memory.pointer(base, self.get(field)?)
    }

    pub fn int(&self, memory: &mut Peek, base: u64, field: &str) -> Option<u64> {
        memory.int(base, self.get(field)?)
    }

    pub fn short(&self, memory: &mut Peek, base: u64, field: &str) -> Option<u64> {
        memory.short(base, self.get(field)?)
    }

    pub fn symbol(&self, memory: &mut Peek, symbol: u64) -> Option<String> {
        let length = self.short(memory, symbol, "Symbol::_length")?;
        let text = decode(&memory.bytes(symbol.checked_add(self.get("Symbol::_body")?)?, length)?)?;
        (!text.is_empty() && !text.contains(char::is_control)).then_some(text)
    }

    pub fn class_name(&self, memory: &mut Peek, class: u64) -> Option<String> {
        let symbol = self.pointer(memory, class, "Klass::_name")?;
        // A class that the VM has generated ends in its address, which differs from run to run.
        Some(self.symbol(memory, symbol)?.split("+0x").next()?.replace('/', "."))
    }

    /// The address of an option's value.
    pub fn option(&self, memory: &mut Peek, name: &str) -> Option<u64> {
        let (first, size) = (self.pointer(memory, 0, "JVMFlag::flags")?, self.get("JVMFlag")?);
        let count = self.int(memory, 0, "JVMFlag::numFlags")?.min(MAX_ENTRIES);
        let option = (0..count).map(|index| first.wrapping_add(index.wrapping_mul(size))).find(|option| {
            self.pointer(memory, *option, "JVMFlag::_name")
                .and_then(|at| memory.text(at))
                .is_some_and(|found| found == name)
        })?;
        self.pointer(memory, option, "JVMFlag::_addr")
    }

    /// The range that is reserved for the Java heap. ZGC has none.
    pub fn heap(&self, memory: &mut Peek) -> Option<Span> {
        let heap = self.pointer(memory, 0, "Universe::_collectedHeap")?;
        let region = heap.checked_add(self.get("CollectedHeap::_reserved")?)?;
        let start = self.pointer(memory, region, "MemRegion::_start")?;
        Some(Address(start).pages(self.pointer(memory, region, "MemRegion::_word_size")? * 8))
    }

    pub fn collections(&self, memory: &mut Peek) -> Option<u64> {
        let heap = self.pointer(memory, 0, "Universe::_collectedHeap")?;
        self.int(memory, heap, "CollectedHeap::_total_collections")
    }

    /// From the counters that `jstat` reads.
    pub fn old_generation_bytes(&self, memory: &mut Peek) -> Option<u64> {
        const WANTED: &[u8] = b"sun.gc.generation.1.space.0.used\0";
        let start = self.pointer(memory, 0, "PerfMemory::_prologue")?;
        let mut entry = start + self.int(memory, start, "PerfDataPrologue::entry_offset")?;
        for _ in 0..self.int(memory, start, "PerfDataPrologue::num_entries")?.min(MAX_ENTRIES) {
            let name = entry + self.int(memory, entry, "PerfDataEntry::name_offset")?;
            if memory.get::<[u8; WANTED.len()]>(name, 0)? == WANTED {
                let offset = self.int(memory, entry, "PerfDataEntry::data_offset")?;
                return memory.word(entry, offset);
            }
            entry += self.int(memory, entry, "PerfDataEntry::entry_length")?;
        }
        None
    }
}

/// The VM's UTF-8 has each half of a surrogate pair as a character of its own.
fn decode(mut bytes: &[u8]) -> Option<String> {
    let mut units = Vec::new();
    while let Some(&first) = bytes.first() {
        let (length, mask) = match first.leading_ones() {
            0 => (1, 0x7f),
            2 => (2, 0x1f),
            3 => (3, 0x0f),
            _ => return None,
        };
        let (sequence, rest) = bytes.split_at_checked(length)?;
        let append = |unit: u16, byte: &u8| (byte >> 6 == 2).then_some(unit << 6 | u16::from(byte & 0x3f));
        units.push(sequence[1..].iter().try_fold(u16::from(first & mask), append)?);
        bytes = rest;
    }
    String::from_utf16(&units).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_beyond_the_first_plane_is_read_and_noise_is_not() {
        assert_eq!(
            decode(b"a\xc3\xb6\xe8\xa1\xa8\xed\xa0\xb5\xed\xb0\x80").as_deref(),
            Some("a\u{f6}\u{8868}\u{1d400}")
        );
        assert_eq!([&b"\xed\xa0\xb5"[..], b"\xc3a", b"\x80", b"\xe8\xa1"].map(decode), [const { None }; 4]);
    }
}
