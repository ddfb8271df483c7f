//! Applies changes to one process's regions, blocks and pages.

use rangemap::RangeSet;
use rustc_hash::FxHashMap;

use super::account::Books;
use super::block_survey::BlockSurvey;
use super::blocks::{Block, Blocks};
use super::faults::Faults;
use super::lazily_freed::LazilyFreed;
use super::origins::Origins;
use super::page::{COPY_ON_WRITE, FILE, RESIDENT, SWAPPED};
use super::pages::{COPIED, GUESSED, NEW, Page, Pages, UNSHARED};
use super::recently_freed::RecentlyFreed;
use super::regions::{Owner, Region, Regions};
use super::sampling::Sampling;
use super::survey::Survey;
use super::threads::Threads;
use super::unscanned::Unscanned;
use super::{
    Arena, Backing, By, Census, Change, Context, Cost, Counters, Ending, Filter, HeapProbes, Mapper,
    MemoryFile, PageSet, ProcessSnapshot, Time, Toucher,
};
use crate::ids::{Address, PAGE_SIZE, ProcessId, Span, Tid, length};

pub struct Process {
    id: ProcessId,
    name: String,
    pub started: Time,
    pub heap_probes: HeapProbes,
    threads: Threads,
    pub origins: Origins,
    pub regions: Regions,
    pub blocks: Blocks,
    recently_freed: RecentlyFreed,
    pub pages: Pages,
    lazily_freed: LazilyFreed,
    unscanned: Unscanned,
    /// When the last census ended.
    scanned_until: Time,
    /// Present under a budget.
    pub sampling: Option<Sampling>,
    pub cost: Cost,
    pub filter: Filter,
    faults: Faults,
    pub files: Vec<MemoryFile>,
    pub reachable_pages: Option<PageSet>,
    /// A reading that no snapshot has used yet.
    pub arenas: Option<Vec<Arena>>,
    unmapping: FxHashMap<Tid, SetAside>,
    block_survey: BlockSurvey,
    books: Books,
    context: Context,
    mappings_made: u64,
    /// Since the last snapshot.
    touched_bytes: u64,
}

/// What a thread has passed to an `munmap` or `mremap` that has not returned.
struct SetAside {
    span: Span,
    regions: Vec<(Span, Region)>,
    pages: Vec<(Address, Page)>,
}

impl Process {
    pub fn new(id: ProcessId, started: Time, name: String, is_empty: bool) -> Self {
        let mut pages = Pages::default();
        if is_empty {
            pages.mark_known(Address(0)..Address(u64::MAX));
        }
        Self {
            id,
            name,
            started,
            heap_probes: HeapProbes::Off,
            threads: Threads::default(),
            origins: Origins::default(),
            regions: Regions::default(),
            blocks: Blocks::new(),
            recently_freed: RecentlyFreed::default(),
            pages,
            lazily_freed: LazilyFreed::default(),
            unscanned: Unscanned::default(),
            scanned_until: started,
            sampling: None,
            cost: Cost::default(),
            filter: Filter::default(),
            faults: Faults::default(),
            files: Vec::new(),
            reachable_pages: None,
            arenas: None,
            unmapping: FxHashMap::default(),
            block_survey: BlockSurvey::default(),
            books: if is_empty { Books::of_empty_process() } else { Books::default() },
            context: Context::default(),
            mappings_made: 0,
            touched_bytes: 0,
        }
    }

    pub fn fork(&self, id: ProcessId, time: Time, name: String) -> Self {
        let (regions, pages) = (self.regions.inherited(), self.pages.inherited());
        let books = self.books.inherited(&regions, &pages);
        let (unscanned, context) = (self.unscanned.inherited(), self.context.clone());
        Self { regions, pages, books, unscanned, context, ..Self::new(id, time, name, false) }
    }

    pub fn apply(&mut self, time: Time, change: Change) {
        match change {
            Change::Allocated { address, size, by } => self.allocate(time, address, size, by),
            Change::Freed { address, chunk_size } => {
                if self.recently_freed.freed(address, chunk_size) && self.blocks.get(address).is_none() {
                    return;
                }
                self.sampling.iter_mut().for_each(|sampling| sampling.estimator.freed(address, chunk_size));
                self.blocks.free(address, chunk_size);
            }
            Change::ResizeBegan { address, chunk_size, tid } => {
                self.recently_freed.freed(address, chunk_size);
                self.sampling.iter_mut().for_each(|sampling| sampling.estimator.freed(address, chunk_size));
                self.blocks.begin_resize(tid, address, chunk_size);
            }
            Change::ResizeEnded { address, size, by } => {
                self.blocks.end_resize(by.tid, address.0 == 0 && size != 0);
                if address.0 != 0 {
                    self.allocate(time, address, size, by);
                }
            }
            Change::Mapped { span, backing, mapper } => {
                self.clear(&span);
                let owner = self.owner(time, mapper);
                self.regions.insert(span, Region { owner, backing });
            }
            Change::Unmapped { span } => drop(self.clear(&span)),
            Change::Detached { address } => drop(self.clear(&(address..self.regions.at(address).0.end))),
            Change::UnmapBegan { span, tid } => {
                let set_aside = self.set_aside(&span);
                self.unmapping.insert(tid, set_aside);
            }
            Change::UnmapEnded { succeeded, tid } => match self.unmapping.remove(&tid) {
                Some(old) if !succeeded => self.restore(old),
                Some(old) if !old.span.is_empty() => self.blocks.forget_pages(old.span),
                _ => {}
            },
            Change::Remapped { to, mapper, keeps_source, tid } => {
                self.remap(time, to, mapper, keeps_source, tid)
            }
            Change::Faulted { address, is_write, was_mapped, toucher, weight } => {
                self.faults.count(toucher, weight);
                self.fault(time, address, is_write, was_mapped, toucher, weight);
            }
            Change::Requested { span, by } => {
                let origin = self.origins.id(self.threads.booked(by));
                self.pages.populate(&span, origin);
                self.touched_bytes += length(&span);
            }
            Change::Discarded { span } | Change::LazilyFreed { span } if span.is_empty() => {}
            Change::Discarded { span } => drop(self.take_pages(&span)),
            Change::LazilyFreed { span } => {
                self.pages.mark_stale(&span);
                self.lazily_freed.add(span);
            }
            Change::ThreadNamed { tid, name } => {
                if tid.0 == self.id.pid.0 {
                    self.name.clone_from(&name);
                }
                self.threads.rename(tid, name);
            }
            Change::HeapProbes(state) => self.heap_probes = state,
            Change::WindowOpened => {
                self.recently_freed.forget();
                self.sampling.get_or_insert_default().open(time);
            }
            Change::WindowClosed => self.sampling.get_or_insert_default().close(time, &mut self.blocks),
            Change::BlockMapped { span, by } => {
                if let Some(sampling) =
                    self.sampling.as_mut().filter(|_| matches!(self.heap_probes, HeapProbes::On { .. }))
                {
                    let origin = self.origins.count_allocation(self.threads.booked(by));
                    sampling.map_block(span, |size| Block::new(size, origin, time), &mut self.blocks);
                }
            }
            Change::Cost(cost) => self.cost = cost,
            Change::Census(census) => self.absorb(time, *census),
        }
    }

    fn allocate(&mut self, time: Time, address: Address, size: u64, by: By) {
        self.recently_freed.allocated(address);
        self.faults.end_call(by);
        let by = self.threads.booked(by);
        if let Some(sampling) = &mut self.sampling {
            if sampling.claim_mapping(address, &mut self.blocks) {
                // It was counted with its mapping.
                return self.blocks.insert(address, Block::new(size, self.origins.id(by), time));
            }
            if !sampling.is_open {
                return;
            }
            sampling.estimator.allocated(time, address, size, by);
        }
        self.blocks.insert(address, Block::new(size, self.origins.count_allocation(by), time));
    }

    /// An allocator without a census shows its older mappings only by the blocks that it hands out there. Once
    /// blocks are sampled, all growth of those mappings must count as the heap's.
    fn adopt_heaps(&mut self) {
        let starts: Vec<Address> = self.blocks.pages.iter().map(|span| span.start).collect();
        for start in starts {
            let (span, region) = self.regions.at(start);
            if region == Region::UNKNOWN && length(&span) > PAGE_SIZE {
                self.make_heap(&span);
            }
        }
    }

    /// What `span` held before the trace was the heap's too, though it was not known to be.
    fn make_heap(&mut self, span: &Span) {
        for (part, _) in self.regions.cover(span).filter(|(_, region)| !region.is_heap()) {
            let older = self.pages.within(part).filter(|(_, page)| !page.has(NEW));
            self.books.move_to_heap(older.filter(|(_, page)| page.is_private_resident()).count() as u64);
        }
        self.regions.insert(span.clone(), Region { owner: Owner::Allocator, backing: Backing::Anonymous });
    }

    fn owner(&mut self, born: Time, mapper: Mapper) -> Owner {
        match mapper {
            Mapper::Caller(by) => {
                self.mappings_made += 1;
                Owner::Caller {
                    origin: self.origins.id(self.threads.booked(by)),
                    serial: self.mappings_made,
                    born,
                }
            }
            Mapper::Allocator => Owner::Allocator,
            Mapper::Pool => Owner::Pool,
            Mapper::Image => Owner::Image,
            Mapper::OlderBlock => Owner::OlderBlock,
            Mapper::Older => Owner::Older,
        }
    }

    fn take_pages(&mut self, span: &Span) -> Vec<(Address, Page)> {
        self.lazily_freed.forget(span);
        self.unscanned.forget(span);
        self.pages.take(span)
    }

    fn set_aside(&mut self, span: &Span) -> SetAside {
        let (regions, pages) = if span.is_empty() {
            Default::default()
        } else {
            self.sampling.iter_mut().for_each(|sampling| sampling.unmap_blocks(span, &mut self.blocks));
            (self.regions.take(span), self.take_pages(span))
        };
        SetAside { span: span.clone(), regions, pages }
    }

    fn clear(&mut self, span: &Span) -> SetAside {
        if !span.is_empty() {
            self.blocks.forget_pages(span.clone());
        }
        self.set_aside(span)
    }

    fn restore(&mut self, old: SetAside) {
        old.regions.into_iter().for_each(|(span, region)| self.regions.insert(span, region));
        old.pages.into_iter().for_each(|(address, page)| self.pages.set(address, page));
    }

    /// Like `realloc`, the caller takes over the whole mapping, except for a part from before the trace.
    fn remap(&mut self, time: Time, to: Span, mapper: Mapper, keeps_source: bool, tid: Tid) {
        let old = self.unmapping.remove(&tid).unwrap_or_else(|| self.set_aside(&Span::default()));
        let source = old.regions.first().map_or(Region::UNKNOWN, |(_, region)| *region);
        let moved = |address: Address| to.start + (address - old.span.start);
        if keeps_source {
            old.regions.iter().for_each(|(span, region)| self.regions.insert(span.clone(), *region));
        } else if !old.span.is_empty() {
            self.blocks.forget_pages(old.span.clone());
        }
        self.clear(&to);
        let owner = self.owner(time, mapper);
        self.regions.insert(to.clone(), Region { owner, ..source });
        if source.owner == Owner::Older && owner != Owner::Allocator {
            self.regions.insert(to.start..moved(old.span.end).min(to.end), source);
        }
        for (address, page) in old.pages.iter().filter(|(address, _)| moved(*address) < to.end) {
            self.pages.set(moved(*address), *page);
        }
    }

    fn fault(
        &mut self,
        time: Time,
        address: Address,
        is_write: bool,
        was_mapped: bool,
        toucher: Toucher,
        weight: u64,
    ) {
        let (span, region) = self.regions.at(address);
        let before = self.pages.get(address);
        let is_late = before.has(GUESSED) && time <= self.scanned_until;
        let may_have_left = is_write && self.lazily_freed.reuse(address, before);
        let flags = match region.backing {
            _ if before.has(SWAPPED) => {
                return self
                    .pages
                    .set(address, Page { flags: before.flags ^ (SWAPPED | RESIDENT), ..before });
            }
            _ if is_write && was_mapped && before.has(COPY_ON_WRITE | UNSHARED) => RESIDENT | COPIED,
            Backing::Anonymous if may_have_left => RESIDENT | NEW,
            Backing::File if is_write && before.has(FILE) => RESIDENT | NEW,
            // NUMA balancing and `PROT_NONE` make a page that is there look absent. And if it has been to swap or
            // out of the page cache since the last scan, it is still the same memory.
            _ if before.has(RESIDENT) && !is_late => return,
            // Only the protection was in the way.
            _ if was_mapped && (before.is_private_resident() || !is_write) => return,
            // Reading untouched memory maps the kernel's page of zeros, which costs nothing.
            Backing::Anonymous if !is_write => return,
            Backing::Anonymous => RESIDENT | NEW,
            Backing::File if is_write => RESIDENT | NEW,
            Backing::File | Backing::SharedFile | Backing::Shared { .. } => RESIDENT | NEW | FILE,
        };
        if before.flags == 0 && !self.pages.is_known(address) {
            self.unscanned.touch(address, was_mapped);
        }
        // In a heap whose blocks are sampled, a page goes to the call that extended the heap over it. The
        // allocator writes the header after a new block, so that call takes the fault on the block's last page.
        let is_sampled_heap = region.owner == Owner::Allocator && flags & NEW != 0 && self.samples_heap();
        let origin = match toucher {
            Toucher::Program(_) if is_sampled_heap => before.origin,
            Toucher::Program(by) | Toucher::Allocator(by) => {
                Some(self.origins.count_fault(self.threads.booked(by), weight))
            }
            Toucher::TracedCall(_) => None,
        };
        if let (Toucher::Allocator(_), Some(origin), true) = (toucher, origin, is_sampled_heap) {
            self.pages.reserve_below(address, span.start, origin);
        }
        let neighbourhood = Pages::neighbourhood(address, &span);
        // The first fault in a neighbourhood may bring all of it.
        self.touched_bytes +=
            if self.pages.is_empty_around(address) { length(&neighbourhood) } else { PAGE_SIZE };
        self.pages.set(address, Page { flags, origin });
        if !(is_sampled_heap && matches!(toucher, Toucher::Program(_))) {
            self.pages.bequeath(&neighbourhood, origin);
            self.pages.mark_sampled(address, &neighbourhood, weight, is_late);
        }
    }

    fn samples_heap(&self) -> bool {
        self.sampling.is_some() && matches!(self.heap_probes, HeapProbes::On { .. })
    }

    fn absorb(&mut self, time: Time, census: Census) {
        for heap in census.arenas.iter().flatten().flat_map(|arena| &arena.heaps) {
            self.make_heap(heap);
            self.sampling.iter_mut().for_each(|sampling| sampling.forget_mappings(heap, &mut self.blocks));
        }
        if !self.books.has_begun() {
            // Whatever turns up later outside the first mappings is new, though a scan may see it before its record.
            let mapped: RangeSet<Address> = census.mappings.iter().map(|(span, ..)| span.clone()).collect();
            mapped.gaps(&(Address(0)..Address(u64::MAX))).for_each(|gap| self.pages.mark_known(gap));
        }
        if self.heap_probes == HeapProbes::NoRights {
            // No record tells what has been unmapped.
            let mapped: RangeSet<Address> = census.mappings.iter().map(|(span, ..)| span.clone()).collect();
            mapped.gaps(&(Address(0)..Address(u64::MAX))).for_each(|gap| drop(self.clear(&gap)));
        }
        for (span, backing, mapper) in census.mappings {
            let owner = self.owner(time, mapper);
            self.regions.fill(&span, Region { owner, backing });
        }
        census.pools.iter().for_each(|pool| self.regions.make_pool(pool));
        for (address, before) in self.lazily_freed.take_reused() {
            if census.keeps_lazily_freed && !self.pages.get(address).has(COPIED) {
                self.pages.set(address, before);
            }
        }
        for scan in &census.scans {
            self.pages.absorb(scan, |address, page| {
                if page.has(NEW) {
                    return self.unscanned.touch(address, false);
                }
                self.unscanned.found(page);
                self.books.add_older(&self.regions.at(address).1, page);
            });
        }
        self.scanned_until = Time(time.0 + census.lasted_ms);
        self.settle_unscanned(&census.counters);
        self.books.set_counters(census.counters);
        if let (Some(sampling), Some(arenas)) =
            (self.sampling.as_mut().filter(|sampling| sampling.unseen_until.is_some()), &census.arenas)
        {
            sampling.drop_freed(arenas, &mut self.blocks);
            arenas.iter().flat_map(|arena| &arena.free).for_each(|chunk| self.pages.disown(&chunk.span));
        }
        self.arenas = census.arenas;
        self.files = census.files;
        self.reachable_pages = census.reachable_pages;
        self.context = census.context;
    }

    fn settle_unscanned(&mut self, counters: &Counters) {
        for (address, page) in self.unscanned.settle(counters, &self.pages, &self.regions) {
            self.pages.set(address, page);
            self.books.add_older(&self.regions.at(address).1, page);
        }
    }

    pub fn is_surging(&self) -> bool {
        const SMALLEST_SURGE: u64 = 4 << 20;
        self.touched_bytes > SMALLEST_SURGE.max(self.books.rss() / 8)
    }

    pub fn snapshot(&mut self, time: Time, is_last: bool) -> ProcessSnapshot {
        if !self.blocks.is_complete && !self.books.has_read_allocator() {
            self.adopt_heaps();
        }
        let is_fresh = is_last || self.block_survey.is_due(self, time);
        if is_fresh {
            self.block_survey = BlockSurvey::of(self, time);
        }
        let Survey { mut sites, totals } = Survey::of(self, &self.block_survey, time);
        let is_probed = matches!(self.heap_probes, HeapProbes::On { .. });
        let mut account = self.books.close(&totals, is_probed && is_fresh && self.blocks.is_complete);
        if let Some(sampling) =
            self.sampling.as_mut().filter(|sampling| is_probed && sampling.unseen_until.is_some())
        {
            let growth = self.books.heap_growth(&totals) - account.growth.heap_free_bytes;
            let unplaced = growth - (totals.traced + totals.in_older_blocks) as i64;
            let sure = sampling.divide(unplaced, &totals.extensions, &self.filter, &mut sites);
            if account.free_heap.is_none() {
                let live = (sure as i64).min(account.growth.unexplained_bytes).max(0);
                account.growth.heap_live_bytes += live;
                account.growth.unexplained_bytes -= live;
            }
        }
        self.books.assign_pins(&mut sites, totals.free);
        self.arenas = None;
        self.touched_bytes = 0;
        let tids = sites.iter().flat_map(|site| &site.held.threads).map(|(tid, _)| *tid);
        let faults = self.faults.list();
        let tids = tids.chain(faults.iter().filter_map(|((_, tid), _)| *tid));
        let threads =
            tids.map(|tid| (tid, self.threads.name(tid).unwrap_or(&self.name).to_owned())).collect();
        ProcessSnapshot {
            id: self.id,
            name: self.name.clone(),
            started: self.started,
            time,
            ended: None,
            heap_probes: self.heap_probes.clone(),
            cost: Cost { is_at_memory_cap: self.blocks.is_thinned(), ..self.cost },
            account,
            context: self.context.clone(),
            threads,
            sites,
            faults,
        }
    }

    pub fn end(mut self, time: Time, ending: Ending, counters: Option<Counters>) -> ProcessSnapshot {
        if let Some(counters) = counters {
            let counters = self.books.with_hugetlb(counters);
            self.settle_unscanned(&counters);
            self.books.set_counters(counters);
        }
        ProcessSnapshot { ended: Some(ending), ..self.snapshot(time, true) }
    }
}
