//! Reads a process's memory state from outside. It traps nothing, but it takes the target's memory locks for
//! moments, so each part has a bound.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::{Duration, Instant};

use rangemap::RangeSet;

use super::cgroup::Membership;
use super::glibc::{self, MainArena, PageReader, Pieces, Scattered, Walk};
use super::labels::{self, Labels};
use super::memory::Memory;
use super::memory_files::{self, MemoryFiles};
use super::slurm::PolledLimits;
use super::{Fields, Mapping, Process, Root, address_space};
use crate::ids::{Address, Span, intersection, length};
use crate::ledger::{Arena, Backing, Census, Context, Counters, Mapper};

/// How much address space one census scans, at about 2 ms for each resident GiB. A larger process is scanned in
/// turns, and where it has changed.
const SCAN_BYTES: u64 = 4 << 30;
const LONGEST_WALK: Duration = Duration::from_millis(400);
/// A walk of the arenas is followed by a rest this many times as long.
const REST: u32 = 30;

/// The starts of file names, and what they show.
const GPU_DRIVERS: [&str; 7] =
    ["nvidia", "libcuda.so", "kfd", "libamdhip64.so", "libhsa-runtime64.so", "libze_loader.so", "renderD"];
const RUNTIMES: [(&str, &str); 4] =
    [("libjvm.so", "Java"), ("libjulia", "Julia"), ("libcoreclr.so", ".NET"), ("libnode.so", "Node")];

#[derive(Default)]
pub struct CensusTaker {
    memory: Option<Memory>,
    pub files: MemoryFiles,
    /// The inode of the file that has glibc's malloc, if that serves the process.
    pub allocator_inode: Option<u64>,
    /// Only then is the costly count of such pages worth reading.
    pub frees_lazily: bool,
    /// How many such pages the whole machine had dropped when the process was first seen to have some.
    lazily_dropped: Option<u64>,
    main_arena: Option<MainArena>,
    pieces: Pieces,
    /// The last walk found all of the main arena under the program break.
    is_contiguous: bool,
    next_walk: Option<Instant>,
    /// Whether each shared file lives in memory, by inode.
    in_memory: HashMap<u64, bool>,
    scan_cursor: Address,
    has_begun: bool,
    /// They are kept once seen, as a program can overwrite its environment.
    pub labels: Labels,
    start_ticks: u64,
    count: u64,
}

impl CensusTaker {
    /// For a forked child, whose allocator lies where its parent's does.
    pub fn forked(&self) -> Self {
        Self {
            main_arena: self.main_arena,
            pieces: self.pieces.clone(),
            is_contiguous: self.is_contiguous,
            frees_lazily: self.frees_lazily,
            has_begun: true,
            labels: self.labels.clone(),
            ..Self::default()
        }
    }

    fn is_glibc(&self) -> bool {
        self.main_arena.is_some()
    }

    /// Takes note of a mapping of glibc's, and tells whether it is for the main arena. The call for a single block is
    /// the same, and only the header differs. If that is not written yet, a census will tell.
    pub fn claim_for_arena(&mut self, process: impl FnOnce() -> Option<Process>, start: Address) -> bool {
        if self.is_contiguous {
            return false;
        }
        self.memory = self.memory.take().or_else(|| Memory::open(process()?).ok());
        let is_piece = |memory| glibc::starts_piece(&mut PageReader::new(memory, true), start);
        let is_piece = self.memory.as_ref().is_some_and(is_piece);
        self.pieces.expected.extend(is_piece.then_some(start));
        is_piece
    }

    /// `stale` is where the process has been active. `is_last` has the arenas read whatever it costs.
    pub fn take(&mut self, process: Process, root: &Root, stale: &[Span], is_last: bool) -> Option<Census> {
        let memory = self.memory.take().or_else(|| Memory::open(process).ok())?;
        let census = self.read(process, &memory, root, stale, is_last);
        self.memory = Some(memory);
        census
    }

    fn read(
        &mut self,
        process: Process,
        memory: &Memory,
        root: &Root,
        stale: &[Span],
        is_last: bool,
    ) -> Option<Census> {
        let mappings = process.mappings().ok()?;
        let has_swap = self.counters(process, false)?.swap > 0;
        let is_due = is_last || self.next_walk.is_none_or(|time| time <= Instant::now());
        let arenas = is_due.then(|| self.walk_arenas(memory, &mappings, has_swap)).flatten();
        let regions = self.classify(process, memory, &mappings, arenas.as_deref().unwrap_or_default());
        let files = self.files.measure(process, root);
        let keeps_lazily_freed = self.frees_lazily && self.has_dropped_none();
        let scans = self.plan_scan(&mappings, stale).iter().map(|span| memory.scan(span)).collect();
        let counters = self.counters(process, self.frees_lazily)?;
        self.has_begun = true;
        self.count += 1;
        // A new process is often moved to its cgroup just after it has started.
        if self.count.is_power_of_two() || self.count.is_multiple_of(64) {
            self.labels.extend(labels::of(process));
            self.start_ticks = process.start_ticks();
        }

        let names = || mappings.iter().filter_map(|mapping| mapping.path.file_name()?.to_str());
        let context = Context {
            gpu: names()
                .find(|name| GPU_DRIVERS.iter().any(|start| name.starts_with(start)))
                .map(str::to_owned),
            runtime: names()
                .find_map(|name| RUNTIMES.iter().find(|row| name.starts_with(row.0)))
                .map(|row| row.1.to_owned())
                .or_else(|| (names().next() == Some("node")).then(|| "Node".into())),
            labels: self.labels.clone(),
            start_ticks: self.start_ticks,
            ..Context::default()
        };
        Some(Census {
            counters,
            keeps_lazily_freed,
            mappings: regions,
            scans,
            arenas,
            files,
            context,
            ..Census::default()
        })
    }

    /// Pages that were dropped before the first reading show in the scan that follows it.
    fn has_dropped_none(&mut self) -> bool {
        let dropped = Fields::read("/proc/vmstat").ok().and_then(|fields| fields.number("pglazyfreed"));
        let is_same = dropped.is_some() && dropped == self.lazily_dropped;
        self.lazily_dropped = self.lazily_dropped.or(dropped);
        is_same
    }

    fn counters(&self, process: Process, with_lazily_freed: bool) -> Option<Counters> {
        let counters = process.counters()?;
        let rollup = with_lazily_freed.then(|| Fields::read(process.path("smaps_rollup")).ok()).flatten();
        Some(Counters {
            lazily_freed: rollup.and_then(|rollup| rollup.number("LazyFree")).unwrap_or(0),
            ..counters
        })
    }

    fn walk_arenas(&mut self, memory: &Memory, mappings: &[Mapping], has_swap: bool) -> Option<Vec<Arena>> {
        let inode = self.allocator_inode?;
        let began = Instant::now();
        let is_first = self.main_arena.is_none();
        if is_first {
            let mut data = mappings.iter().filter(|mapping| mapping.inode == inode && mapping.is_writable);
            self.main_arena =
                data.find_map(|mapping| MainArena::find(&mut PageReader::new(memory, true), &mapping.span));
        }
        let walk = self.main_arena.and_then(|arena| self.walk_from(arena, memory, mappings, has_swap));
        self.next_walk = Some(began + began.elapsed() * REST);
        // A part of the free memory does as a starting point. Later it would look as if the rest had come into use.
        walk.filter(|walk| walk.is_whole || is_first).map(|walk| walk.arenas)
    }

    fn walk_from(
        &mut self,
        main: MainArena,
        memory: &Memory,
        mappings: &[Mapping],
        has_swap: bool,
    ) -> Option<Walk> {
        let reserved = mappings.iter().filter(|found| !found.is_accessible).map(|found| found.span.clone());
        let mut words = PageReader::new(memory, has_swap);
        let mut walk = main.walk(&mut words, &reserved.collect(), Instant::now() + LONGEST_WALK)?;
        let scattered = main.scattered(&mut words);
        self.is_contiguous = scattered.is_none();
        if let Some(arena) = scattered {
            let heaps = heaps_of(&walk.arenas);
            let is_candidate =
                |found: &&Mapping| glibc::is_plain(found) && heaps.gaps(&found.span).next().is_some();
            let candidates: Vec<&Mapping> = mappings.iter().filter(is_candidate).collect();
            let under_break = mappings.iter().filter(|found| found.is_labelled("[heap]"));
            let bytes = arena.bytes.saturating_sub(under_break.map(|found| length(&found.span)).sum());
            let (mut words, deadline) = (PageReader::new(memory, true), Instant::now() + LONGEST_WALK);
            self.pieces.search(&mut words, Scattered { bytes, ..arena }, &candidates, deadline);
            walk.arenas.first_mut()?.heaps.extend(self.pieces.found.iter().cloned());
        }
        Some(walk)
    }

    fn classify(
        &mut self,
        process: Process,
        memory: &Memory,
        mappings: &[Mapping],
        arenas: &[Arena],
    ) -> Vec<(Span, Backing, Mapper)> {
        let heaps = heaps_of(arenas);
        let code: HashSet<u64> =
            mappings.iter().filter(|found| found.is_executable).map(|found| found.inode).collect();
        let mut regions = Vec::with_capacity(mappings.len());
        for mapping in mappings {
            let backing = self.backing(process, mapping);
            let mapper = match backing {
                Backing::Anonymous if mapping.is_labelled("[heap]") => Mapper::Allocator,
                Backing::File if code.contains(&mapping.inode) => Mapper::Image,
                _ => Mapper::Older,
            };
            if !self.has_begun && self.is_glibc() && glibc::is_plain(mapping) {
                for rest in heaps.gaps(&mapping.span) {
                    let blocks = glibc::mapped_blocks(&mut PageReader::new(memory, true), &rest);
                    regions.extend((!blocks.is_empty()).then_some((blocks, backing, Mapper::OlderBlock)));
                }
            }
            regions.push((mapping.span.clone(), backing, mapper));
        }
        regions
    }

    fn backing(&mut self, process: Process, mapping: &Mapping) -> Backing {
        let Mapping { inode, ref span, .. } = *mapping;
        if !mapping.is_shared {
            return if inode == 0 || mapping.is_labelled("/dev/zero") || mapping.is_anonymous_hugetlb() {
                Backing::Anonymous
            } else {
                Backing::File
            };
        }
        let is_in_memory = self
            .in_memory
            .entry(inode)
            .or_insert_with(|| memory_files::is_in_memory(&process.mapping_link(span)));
        if *is_in_memory { Backing::Shared { inode } } else { Backing::SharedFile }
    }

    fn plan_scan(&mut self, mappings: &[Mapping], stale: &[Span]) -> RangeSet<Address> {
        let is_scannable = |mapping: &&Mapping| mapping.is_accessible && !mapping.is_labelled("[vsyscall]");
        let spans = || mappings.iter().filter(is_scannable).map(|mapping| &mapping.span);
        let (ahead, behind) = (self.scan_cursor..Address(u64::MAX), Address(0)..self.scan_cursor);
        let in_turn = spans()
            .map(|span| intersection(span, &ahead))
            .chain(spans().map(|span| intersection(span, &behind)));
        let turn = first_bytes(in_turn, SCAN_BYTES);
        self.scan_cursor = turn.last().map_or(Address(0), |span| span.end);
        turn.into_iter().chain(first_bytes(stale.iter().cloned(), SCAN_BYTES)).collect()
    }
}

fn heaps_of(arenas: &[Arena]) -> RangeSet<Address> {
    arenas.iter().flat_map(|arena| arena.heaps.iter().cloned()).collect()
}

fn first_bytes(spans: impl Iterator<Item = Span>, mut budget: u64) -> Vec<Span> {
    let take = |span: Span| {
        let taken = length(&span).min(budget);
        budget -= taken;
        span.start.span(taken)
    };
    spans.map(take).filter(|span| !span.is_empty()).collect()
}

/// Adds the machine's figures, the cgroups' and the limits to the censuses of one round. Each group is read once.
pub fn read_contexts<'a>(censuses: impl Iterator<Item = (Process, &'a mut Census)>) {
    let machine = Fields::read("/proc/meminfo").ok();
    let machine = |name| machine.as_ref().and_then(|fields| fields.number(name)).unwrap_or(0);
    let mounts = std::fs::read("/proc/self/mountinfo").unwrap_or_default();
    let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (process, census) in censuses {
        groups.entry(Membership::of(process)).or_default().push((process, census));
    }
    let mut polled = Vec::new();
    for (group, members) in groups {
        let pids: Vec<_> = members.iter().map(|(process, _)| process.pid).collect();
        let mapped_shmem = members.iter().map(|(_, census)| census.counters.shared).sum();
        let (cgroup, limits) = group
            .and_then(|group| group.read(&String::from_utf8_lossy(&mounts), &pids, mapped_shmem))
            .unzip();
        let limits = limits.unwrap_or_default();
        for (process, Census { context, .. }) in members {
            context.cgroup.clone_from(&cgroup);
            context.limits = limits.iter().cloned().chain(address_space::limit(process)).collect();
            context.machine_bytes = machine("MemTotal");
            context.machine_available_bytes = machine("MemAvailable");
            if PolledLimits::may_apply(&context.labels, &limits) {
                polled.push((process, context));
            }
        }
    }
    let jobs = PolledLimits::read(&polled.iter().map(|(process, _)| *process).collect::<Vec<_>>());
    polled.into_iter().for_each(|(process, context)| context.limits.extend(jobs.of(process.pid)));
}
