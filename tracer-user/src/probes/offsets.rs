//! Reads the layout of the running kernel's structures from its BTF.

use std::collections::HashMap;

use anyhow::{Context, Result, anyhow};
use btfparse::{ErrorKind, Offset, Readable, TypeInformation, TypeVariant};
use tracer_ebpf::tables::{KernelOffsets, OptionalOffsets};

const PATH: &str = "/sys/kernel/btf/vmlinux";

struct Image(Vec<u8>);

impl Readable for Image {
    fn read(&self, offset: u64, buffer: &mut [u8]) -> btfparse::Result<()> {
        let bytes = self.0.get(offset as usize..).and_then(|rest| rest.get(..buffer.len()));
        buffer.copy_from_slice(
            bytes.ok_or_else(|| btfparse::Error::new(ErrorKind::EOF, "the file is cut short"))?,
        );
        Ok(())
    }
}

struct Types {
    all: TypeInformation,
    /// A function or a variable can have the same name as a structure.
    structures: HashMap<String, u32>,
}

pub struct Kernel {
    pub offsets: KernelOffsets,
    pub optional: OptionalOffsets,
    /// The tracepoint `mmap_lock_start_locking` is there, and no longer works out a cgroup's path for each event.
    pub has_cheap_lock_tracepoint: bool,
}

pub fn read() -> Result<Kernel> {
    let image = std::fs::read(PATH).map_err(|error| {
        anyhow!(
            "cannot read the kernel's types from {PATH}: {}; use a kernel with CONFIG_DEBUG_INFO_BTF, and mount /sys",
            crate::os_reason(&error)
        )
    })?;
    let all =
        TypeInformation::new(&Image(image)).map_err(|error| anyhow!("cannot parse {PATH}: {error:?}"))?;
    let structures = all.get().iter().rev().filter_map(|(id, found)| match found {
        TypeVariant::Struct(structure) => Some((structure.name().clone()?, *id)),
        _ => None,
    });
    let types = Types { structures: structures.collect(), all };
    let offsets = KernelOffsets::resolve(|owner, path| {
        types.offset(owner, path).with_context(|| {
            format!("the kernel has no {owner}.{path}; leakbpf needs Linux 5.10 or later with CONFIG_UPROBES")
        })
    })?;
    let has_cheap_lock_tracepoint =
        types.tracepoint_arguments("mmap_lock_start_locking").is_some_and(|arguments| arguments.len() == 2);
    Ok(Kernel { offsets, optional: types.optional(), has_cheap_lock_tracepoint })
}

impl Types {
    fn offset(&self, owner: &str, path: &str) -> Option<u32> {
        match self.all.offset_of(*self.structures.get(owner)?, path).ok()? {
            (_, Offset::ByteOffset(offset)) => Some(offset),
            _ => None,
        }
    }

    fn optional(&self) -> OptionalOffsets {
        // Per-CPU counters since 6.2, plain ones before.
        let counter = |index: usize| {
            let paths = [format!("rss_stat[{index}].count"), format!("rss_stat.count[{index}]")];
            paths.iter().find_map(|path| self.offset("mm_struct", path)).unwrap_or(0)
        };
        OptionalOffsets {
            mm_counters: std::array::from_fn(counter),
            mm_peak: self.offset("mm_struct", "hiwater_rss").unwrap_or(0),
            victim_is_task: self.victim_is_task().unwrap_or(false).into(),
        }
    }

    /// The tracepoint `mark_victim` was given a pid at first, and a task later.
    fn victim_is_task(&self) -> Option<bool> {
        Some(matches!(self.tracepoint_arguments("mark_victim")?.first()?, TypeVariant::Ptr(_)))
    }

    fn tracepoint_arguments(&self, name: &str) -> Option<Vec<TypeVariant>> {
        let TypeVariant::Typedef(alias) = self.all.from_id(self.all.id_of(&format!("btf_trace_{name}"))?)?
        else {
            return None;
        };
        let TypeVariant::FuncProto(handler) = self.all.from_id(self.all.pointee_tid(*alias.tid()).ok()?)?
        else {
            return None;
        };
        // The first parameter is the handler's own data.
        handler.parameter_list().iter().skip(1).map(|parameter| self.all.from_id(parameter.tid())).collect()
    }
}
