//! Finds an allocator's entry points in a module.

use std::ops::Range;

use crate::arch::flow;
use crate::arch::prologue::{self, Needs};
use crate::ids::FileOffset;
use crate::stacks::{Function, Module};
use Signature::*;

/// The shapes of entry point that the probes understand, in the order in which they are attached: whatever can
/// release a block comes before whatever only creates one, or the start of a trace would invent leaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Signature {
    /// A `ret` instruction through which a `New` can leave.
    NewReturn,
    Free,
    Realloc,
    ReallocArray,
    Malloc,
    Calloc,
    Memalign,
    PosixMemalign,
    Strdup,
    Strndup,
    /// Like `Malloc`, but an exception may pass through it, so it must not get a return probe.
    New,
    /// The same, with the arguments of `Calloc`.
    NewArray,
}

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
const MAX_PARTS: usize = 64;

/// An allocator that the user has named.
#[derive(Clone, Debug)]
pub struct Custom {
    /// A part of the file's name.
    pub library: String,
    pub prefix: String,
}

#[derive(Clone, Debug)]
pub struct EntryPoint {
    pub signature: Signature,
    pub probe_at: FileOffset,
    /// Its position among entry points, the most used first.
    pub rank: usize,
    /// The kernel need not single-step the probed instruction.
    pub is_emulated: bool,
}

#[derive(Default)]
pub struct Allocator {
    /// In attach order, with aliases listed once.
    pub entry_points: Vec<EntryPoint>,
    /// A stack with a frame at one of these addresses of the module is inside the allocator.
    pub code: Vec<Range<u64>>,
    /// Its chunks and arenas can be read.
    pub is_glibc: bool,
    /// It is one of those that are known to stay on their caller's stack.
    pub is_known: bool,
    /// It is not, and its file has code that moves to another stack.
    pub switches_stacks: bool,
    /// The prefixes of its functions.
    pub prefixes: Vec<String>,
}

impl Signature {
    fn needs(self) -> Needs {
        let arguments = match self {
            NewReturn | Free | Malloc | Strdup | New => 1,
            Realloc | Calloc | Memalign | Strndup | NewArray => 2,
            ReallocArray | PosixMemalign => 3,
        };
        Needs { arguments, ignores_null: self == Free }
    }

    pub fn has_return_probe(self) -> bool {
        !matches!(self, NewReturn | Free | New | NewArray)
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

        let is_marked = |prefix: &&str| {
            ["tc_", "mi_"].contains(prefix)
                || !functions(&|name| name.strip_prefix(prefix) == Some("mallctl")).is_empty()
        };
        let is_musl = || module.symbol("_dlstart").or_else(|| module.symbol("__malloc_context")).is_some();
        let is_known = is_glibc || prefixes.iter().any(is_marked) || (prefixes == [""] && is_musl());
        let switches_stacks = !is_known
            && (module.uses_coroutines()
                || module.code().and_then(|code| module.contents(&code)).is_some_and(flow::switches_stacks));
        let mut allocator = Self {
            is_glibc,
            is_known,
            switches_stacks,
            prefixes: prefixes.into_iter().map(Into::into).collect(),
            ..Self::default()
        };
        let is_entry =
            |part: &Range<u64>| found.iter().any(|(_, function)| function.addresses.start == part.start);
        for ((rank, signature), function) in &found {
            let parts =
                if is_glibc { vec![function.addresses.clone()] } else { parts(module, function, is_entry) };
            allocator.add(module, function, *rank, *signature, parts);
        }
        if DEDICATED.iter().any(|start| name.starts_with(start)) {
            allocator.code = Vec::from_iter(module.code());
        }
        allocator.entry_points.sort_by_key(|point| (point.signature, point.probe_at));
        allocator.entry_points.dedup_by_key(|point| (point.signature, point.probe_at));
        Some(allocator)
    }

    fn add(
        &mut self,
        module: &Module,
        function: &Function,
        rank: usize,
        signature: Signature,
        parts: Vec<Range<u64>>,
    ) {
        let offset = prologue::probe_offset(function.code, signature.needs());
        let is_emulated = prologue::starts_emulated(&function.code[offset as usize..]);
        let probe_at = FileOffset(function.offset.0 + offset);
        self.entry_points.push(EntryPoint { signature, probe_at, rank, is_emulated });
        for part in parts.iter().filter(|_| matches!(signature, New | NewArray)) {
            let returns = flow::exits(module.contents(part).unwrap_or_default(), part.start).returns;
            let point = |probe_at| EntryPoint { signature: NewReturn, probe_at, rank, is_emulated: false };
            self.entry_points.extend(returns.into_iter().filter_map(|at| module.file_offset(at)).map(point));
        }
        self.code.extend(parts);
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

/// A function, and all that it can end in by jumps, short of other entry points.
fn parts(module: &Module, function: &Function, is_entry: impl Fn(&Range<u64>) -> bool) -> Vec<Range<u64>> {
    let mut parts = vec![function.addresses.clone()];
    for index in 0..MAX_PARTS {
        let Some(targets) = parts.get(index).map(|part| module.jump_targets(part)) else { break };
        for (target, _) in targets {
            if !is_entry(&target) && !parts.contains(&target) {
                parts.push(target);
            }
        }
    }
    parts
}

/// Go moves goroutine stacks, and crashes on the return address that a return probe leaves there.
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
