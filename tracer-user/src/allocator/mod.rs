//! Finds an allocator in a module, and the places for its probes.

mod body;

use std::ops::Range;

use tracer_ebpf::site::Signature::{self, *};
use tracer_ebpf::site::Site;

use crate::arch::last_branch;
use crate::arch::prologue::{self, Needs};
use crate::ids::FileOffset;
use crate::stacks::{Function, Module};
use body::Explorer;

/// A prefix is in use if `malloc` and `free` are defined with it.
const PREFIXES: [&str; 5] = ["", "je_", "_rjem_", "tc_", "mi_"];

/// What follows any prefix, the most used first.
const COMMON: [(&str, Signature); 17] = [
    ("malloc", Malloc),
    ("free", Free),
    ("realloc", Realloc),
    ("calloc", Calloc),
    ("posix_memalign", PosixMemalign),
    ("aligned_alloc", Memalign),
    ("memalign", Memalign),
    ("reallocarray", ReallocArray),
    ("free_sized", Free),
    ("free_aligned_sized", Free),
    ("valloc", Malloc),
    ("pvalloc", Malloc),
    ("cfree", Free),
    ("mallocx", Malloc),
    ("rallocx", Realloc),
    ("dallocx", Free),
    ("sdallocx", Free),
];

/// What an allocator with a given prefix has besides. A final `*` stands for any ending.
const OWN: [(&str, Signature, &[&str]); 12] = [
    ("tc_", New, &["tc_new*"]),
    ("tc_", Free, &["tc_delete*"]),
    ("tc_", Malloc, &["tc_malloc_skip_new_handler"]),
    ("mi_", New, &["mi_new", "mi_new_aligned", "mi_new_nothrow", "mi_new_aligned_nothrow"]),
    ("mi_", NewArray, &["mi_new_n"]),
    ("mi_", Free, &["mi_free_size", "mi_free_aligned", "mi_free_size_aligned"]),
    (
        "mi_",
        Malloc,
        &["mi_zalloc", "mi_malloc_small", "mi_zalloc_small", "mi_malloc_aligned*", "mi_zalloc_aligned*"],
    ),
    ("mi_", Calloc, &["mi_mallocn", "mi_calloc_aligned*"]),
    ("mi_", Realloc, &["mi_reallocf", "reallocf", "mi_rezalloc*", "mi_realloc_aligned*"]),
    ("mi_", ReallocArray, &["mi_reallocn", "mi_recalloc*"]),
    ("mi_", Strdup, &["mi_strdup", "strdup"]),
    ("mi_", Strndup, &["mi_strndup", "strndup"]),
];

/// The global `operator new` and `operator delete` in all their forms. Placement forms take or give no memory.
fn operator(name: &str) -> Option<Signature> {
    let (signature, rest) = match name.split_at_checked(5)? {
        ("_Znwm" | "_Znam", rest) => (New, rest),
        _ => (Free, name.strip_prefix("_ZdlPv").or(name.strip_prefix("_ZdaPv"))?.trim_start_matches('m')),
    };
    let rest = rest.trim_start_matches("St11align_val_t").trim_start_matches("RKSt9nothrow_t");
    rest.is_empty().then_some(signature)
}

/// Libraries in which every function is the allocator's.
const DEDICATED: [&str; 3] = ["libjemalloc", "libtcmalloc", "libmimalloc"];

/// An allocator that the user has named.
#[derive(Clone, Debug)]
pub struct Custom {
    /// A part of the file's name.
    pub library: String,
    pub prefix: String,
}

#[derive(Clone, Debug)]
pub struct ProbePoint {
    pub signature: Signature,
    pub site: Site,
    pub at: FileOffset,
    /// The position of its function among the entry points, the most used first.
    pub rank: usize,
}

#[derive(Default)]
pub struct Allocator {
    /// In attach order, with aliases listed once.
    pub points: Vec<ProbePoint>,
    /// The entry points, and all that they can end in by jumps.
    pub probed_code: Vec<Range<u64>>,
    /// A stack with a frame at one of these addresses of the module is inside the allocator.
    pub code: Vec<Range<u64>>,
    /// Its chunks and arenas can be read.
    pub is_glibc: bool,
    /// The prefixes of its functions.
    pub prefixes: Vec<String>,
}

fn needs(signature: Signature) -> Needs {
    let arguments = match signature {
        Return | LastBranch | ReturnOfArgument | Hook | Free | Malloc | Strdup | New => 1,
        Realloc | Calloc | Memalign | Strndup | NewArray => 2,
        ReallocArray | PosixMemalign => 3,
    };
    Needs {
        arguments,
        is_release: signature == Free,
        fails_with_null: !matches!(signature, Free | PosixMemalign | Realloc | ReallocArray),
    }
}

impl Allocator {
    pub fn of(module: &Module, customs: &[Custom]) -> Option<Self> {
        let name = module.name();
        // Up to glibc 2.31 the loader exports the small allocator that it starts with.
        (!name.starts_with("ld-linux") && !name.starts_with("ld-2.")).then_some(())?;
        let customs = customs.iter().filter(|custom| name.contains(&custom.library));
        let customs: Vec<&str> = customs.map(|custom| custom.prefix.as_str()).collect();
        let functions = |wanted: &dyn Fn(&str) -> bool| module.functions(!customs.is_empty(), wanted);

        let basics = functions(&|name| name.ends_with("malloc") || name.ends_with("free"));
        let has = |prefix: &str, end| basics.iter().any(|found| found.name.strip_prefix(prefix) == Some(end));
        let mut prefixes = PREFIXES.to_vec();
        prefixes.extend(customs.iter().filter(|prefix| !PREFIXES.contains(prefix)));
        prefixes.retain(|prefix| has(prefix, "malloc") && has(prefix, "free"));
        // CPython has a mimalloc of its own, and takes its objects from there by inlined code.
        prefixes.retain(|prefix| *prefix != "mi_" || module.exported("_PyRuntime").is_none());
        (!prefixes.is_empty()).then_some(())?;

        let is_glibc = prefixes == [""] && !functions(&|name| name == "__libc_mallinfo").is_empty();
        let has_operators = !is_glibc && prefixes.iter().any(|prefix| PREFIXES.contains(prefix));
        let classify = |name: &str| {
            classify(name, &prefixes).or_else(|| Some((2, operator(name).filter(|_| has_operators)?)))
        };
        let found = functions(&|name| classify(name).is_some()).into_iter();
        let mut found: Vec<_> =
            found.filter_map(|function| Some((classify(function.name)?, function))).collect();
        found.sort_by_key(|((rank, signature), function)| {
            (function.addresses.start, *signature != New, *rank)
        });
        found.dedup_by_key(|(_, function)| function.addresses.start);

        let mut allocator =
            Self { is_glibc, prefixes: prefixes.into_iter().map(Into::into).collect(), ..Self::default() };
        let explorer =
            Explorer::new(module, found.iter().map(|(_, function)| function.addresses.start).collect());
        for ((rank, signature), function) in &found {
            allocator.add(module, function, *rank, *signature, &explorer);
        }
        allocator.probed_code.sort_by_key(|part| (part.start, part.end));
        allocator.probed_code.dedup();
        allocator.code = match DEDICATED.iter().any(|start| name.starts_with(start)) {
            true => Vec::from_iter(module.code()),
            false => allocator.probed_code.clone(),
        };
        allocator.points.sort_by_key(|point| (point.signature, point.at, point.rank));
        allocator.points.dedup_by_key(|point| (point.signature, point.at));
        for ProbePoint { signature, site, at, rank } in &allocator.points {
            log::debug!(
                "{name} at {:#x}: {signature:?} of rank {rank}, near a start: {}, single-stepped: {}",
                at.0,
                found
                    .iter()
                    .filter_map(|(_, function)| module.file_offset(function.addresses.start))
                    .any(|start| at.0.wrapping_sub(start.0) < prologue::PATCHED_BYTES),
                site.is_single_stepped()
            );
        }
        Some(allocator)
    }

    fn add(
        &mut self,
        module: &Module,
        function: &Function,
        rank: usize,
        signature: Signature,
        explorer: &Explorer,
    ) {
        let body = explorer.explore(&function.addresses);
        let onward = |address| explorer.onward(address);
        let entries =
            prologue::probe_places(function.code, function.addresses.start, needs(signature), &onward);
        let part_with = |address| body.parts.iter().find(|part| part.contains(&address));
        let plain = |address, signature, frame_bytes| {
            let code = part_with(address).and_then(|part| module.contents(&(address..part.end)));
            (
                address,
                signature,
                Site::new(signature, frame_bytes, !prologue::starts_emulated(code.unwrap_or_default())),
            )
        };
        // Not where a patcher writes, even after a landing instruction, nor where an entry's probe is.
        let patched = function.addresses.start..function.addresses.start + prologue::PATCHED_BYTES + 4;
        let cheaper = |address| {
            let part = part_with(address)?;
            let last_branch::LastBranch { at, frame_bytes, epilogue } =
                last_branch::find(module.contents(part)?, part.start, address, &body.joins)?;
            let site = Site::new(Signature::LastBranch, frame_bytes, false).with(epilogue);
            (!patched.contains(&at) && entries.iter().all(|entry| entry.at != at)).then_some((
                at,
                Signature::LastBranch,
                site,
            ))
        };
        let exits = body.exits.iter().filter(|_| signature != Free).map(|&(address, exit)| {
            (exit == Return).then(|| cheaper(address)).flatten().unwrap_or_else(|| plain(address, exit, 0))
        });
        let entries = entries.iter().map(|place| {
            let (address, signature, site) = plain(place.at, signature, place.frame_bytes);
            (address, signature, site.with_arguments(place.moved))
        });
        for (address, signature, site) in exits.chain(entries) {
            self.points.extend(module.file_offset(address).map(|at| ProbePoint {
                signature,
                site,
                at,
                rank,
            }));
        }
        self.probed_code.extend(body.parts);
    }
}

/// Gives a function's rank too.
fn classify(name: &str, prefixes: &[&str]) -> Option<(usize, Signature)> {
    let common = |prefix: &&str| {
        let end = name.strip_prefix(prefix)?;
        COMMON.iter().position(|(known, _)| *known == end).map(|rank| (rank, COMMON[rank].1))
    };
    let matches = |pattern: &&str| match pattern.strip_suffix('*') {
        // A part that the compiler has split off is no entry point.
        Some(start) => name.starts_with(start) && !name.contains('.'),
        None => name == *pattern,
    };
    prefixes.iter().find_map(common).or_else(|| {
        let row =
            OWN.iter().find(|(prefix, _, names)| prefixes.contains(prefix) && names.iter().any(matches))?;
        Some((COMMON.len(), row.1))
    })
}

pub fn is_go(module: &Module) -> bool {
    module.has_section(".go.buildinfo") || module.has_section(".note.go.buildid")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_operators_that_take_or_give_memory_are_entry_points() {
        for name in ["_Znwm", "_ZnamRKSt9nothrow_t", "_ZnwmSt11align_val_tRKSt9nothrow_t"] {
            assert_eq!(operator(name), Some(New), "{name}");
        }
        for name in ["_ZdlPv", "_ZdaPvm", "_ZdlPvmSt11align_val_t", "_ZdlPvRKSt9nothrow_t"] {
            assert_eq!(operator(name), Some(Free), "{name}");
        }
        for name in ["_ZnwmPv", "_ZdlPvS_", "_ZnwmR5Arena", "_Znwm.cold", "main"] {
            assert_eq!(operator(name), None, "{name}");
        }
    }

    #[test]
    fn a_name_counts_only_with_the_prefix_of_an_allocator_that_is_there() {
        assert_eq!(classify("je_sdallocx", &["je_"]).map(|found| found.1), Some(Free));
        assert_eq!(classify("strdup", &["", "mi_"]).map(|found| found.1), Some(Strdup));
        assert_eq!([classify("malloc", &["je_"]), classify("strdup", &[""])], [None; 2]);
    }
}
