//! Goes over a process's regions and pages, and together with its blocks, gives each byte to at most one site.

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};

use super::account::{FreeReading, Totals};
use super::block_survey::BlockSurvey;
use super::estimator::Z;
use super::origins::OriginId;
use super::page::{COPY_ON_WRITE, FILE, RESIDENT, SWAPPED};
use super::pages::{COPIED, NEW, Page};
use super::process::Process;
use super::regions::{Owner, Region};
use super::{Arena, Backing, By, HeapProbes, Held, Interval, Memory, SiteId, SiteSnapshot, Time};
use crate::ids::{Address, PAGE_SIZE, Span, StackId, intersection, length};

/// Births are counted in at most this many periods, and at least half as many.
const PERIODS: u64 = 16;

#[derive(Clone, Copy, PartialEq)]
pub struct Periods {
    started: Time,
    length_ms: u64,
}

impl Periods {
    pub fn at(process: &Process, time: Time) -> Self {
        let length_ms = (time.0.saturating_sub(process.started.0) / PERIODS + 1).next_power_of_two();
        Self { started: process.started, length_ms }
    }

    pub fn index(self, born: Time) -> usize {
        (born.0.saturating_sub(self.started.0) / self.length_ms).min(PERIODS - 1) as usize
    }
}

pub struct Survey {
    pub sites: Vec<SiteSnapshot>,
    pub totals: Totals,
}

struct Surveyor<'a> {
    process: &'a Process,
    time: Time,
    periods: Periods,
    /// What each thread holds at each site.
    tallies: FxHashMap<(Memory, By), Held>,
    /// Pages of a site's mappings, by the stack that mapped them and the stack that touched them.
    touches: FxHashMap<(StackId, StackId), u64>,
    mappings_seen: FxHashSet<u64>,
    /// Resident bytes of shared memory, by inode.
    mapped_files: FxHashMap<u64, u64>,
    /// New pages that no site is known to have touched.
    unclaimed_pages: FxHashMap<Memory, u64>,
    /// The variance that the sampling of faults gives to each site's count of pages.
    page_variances: BTreeMap<SiteId, f64>,
    shares_pages: bool,
    totals: Totals,
}

impl Survey {
    pub fn of(process: &Process, blocks: &BlockSurvey, time: Time) -> Self {
        let mut surveyor = Surveyor {
            process,
            time,
            periods: Periods::at(process, time),
            tallies: blocks.tallies.iter().map(|(by, held)| ((Memory::Blocks, *by), held.clone())).collect(),
            touches: FxHashMap::default(),
            mappings_seen: FxHashSet::default(),
            mapped_files: FxHashMap::default(),
            unclaimed_pages: FxHashMap::default(),
            page_variances: BTreeMap::new(),
            shares_pages: false,
            totals: Totals {
                traced: blocks.heap_bytes,
                older_freed: process.blocks.older_freed.values().sum(),
                ..Totals::default()
            },
        };
        for (span, region) in process.regions.cover_all() {
            surveyor.region(&span, region);
        }
        if !surveyor.shares_pages {
            // No relative is left to hold the originals, so the copies are the only ones.
            surveyor.totals.copied = 0;
            surveyor.tallies.retain(|(memory, _), _| *memory != Memory::CopiedPages);
        }
        surveyor.weigh_sampled_faults();
        surveyor.files();
        surveyor.totals.free = process.arenas.as_deref().map(|arenas| surveyor.free_heap(arenas));
        Self { sites: surveyor.sites(), totals: surveyor.totals }
    }
}

impl Held {
    pub(super) fn add_born(&mut self, bytes: u64, period: usize) {
        self.retained += bytes;
        self.births.bytes.resize(self.births.bytes.len().max(period + 1), 0);
        self.births.bytes[period] += bytes;
    }

    fn add_page(&mut self, page: Page, region: Region) {
        self.resident += if page.has(RESIDENT) { PAGE_SIZE } else { 0 };
        self.swapped += if page.has(SWAPPED) { PAGE_SIZE } else { 0 };
        let is_of_file = matches!(region.backing, Backing::File | Backing::SharedFile);
        self.page_cache += if page.has(FILE) && is_of_file { PAGE_SIZE } else { 0 };
    }
}

impl Surveyor<'_> {
    fn tally(&mut self, memory: Memory, origin: OriginId) -> &mut Held {
        self.tallies.entry((memory, self.process.origins.by(origin))).or_default()
    }

    fn region(&mut self, span: &Span, region: Region) {
        let Process { blocks, pages, filter, .. } = self.process;
        let is_taken = match region.owner {
            Owner::Caller { born, .. } => filter.takes(length(span), born, self.time),
            _ => true,
        };
        for with_blocks in blocks.pages.overlapping(span) {
            for (_, page) in pages.within(intersection(with_blocks, span)) {
                self.count_page(page, region, region.is_heap() || page.has(NEW));
            }
        }
        for part in blocks.pages.gaps(span) {
            if let Owner::Caller { origin, serial, born } = region.owner {
                let (period, is_first_part) = (self.periods.index(born), self.mappings_seen.insert(serial));
                self.tally(Memory::Mappings, origin).count_with(is_taken, |tally| {
                    tally.add_born(length(&part), period);
                    tally.count += u64::from(is_first_part);
                });
            }
            for (address, page) in pages.within(part) {
                self.count_page(page, region, region.is_heap());
                self.attribute_page(address, page, region, is_taken);
            }
        }
    }

    fn count_page(&mut self, page: Page, region: Region, is_heap: bool) {
        self.shares_pages |= page.has(COPY_ON_WRITE);
        self.totals.copied += if page.has(COPIED) { PAGE_SIZE } else { 0 };
        if page.is_private_resident() {
            *(if is_heap { &mut self.totals.heap } else { &mut self.totals.other }) += PAGE_SIZE;
        } else if let Backing::Shared { inode } = region.backing {
            *self.mapped_files.entry(inode).or_default() += PAGE_SIZE;
        }
    }

    fn attribute_page(&mut self, address: Address, page: Page, region: Region, is_taken: bool) {
        let origins = &self.process.origins;
        if let Owner::Caller { origin, .. } = region.owner {
            self.tally(Memory::Mappings, origin).count_with(is_taken, |tally| tally.add_page(page, region));
            if let Some(toucher) = page.origin {
                *self.touches.entry((origins.by(origin).stack, origins.by(toucher).stack)).or_default() += 1;
            }
            return;
        }
        let memory = match region.owner {
            _ if page.has(COPIED) => Memory::CopiedPages,
            // Whoever faults in a heap page is seldom the one who keeps it, and the blocks tell who is.
            Owner::Allocator if matches!(self.process.heap_probes, HeapProbes::On { .. }) => {
                if let Some(origin) = page.origin.filter(|_| page.is_private_resident()) {
                    *self.totals.extensions.entry(origins.by(origin)).or_default() += PAGE_SIZE;
                }
                return;
            }
            Owner::Allocator => Memory::HeapPages,
            Owner::Pool => Memory::PoolPages,
            Owner::Image if page.has(FILE) => return,
            _ => Memory::TouchedPages,
        };
        if let Some(origin) = page.origin {
            let marked = self.process.reachable_pages.as_ref().filter(|_| memory == Memory::PoolPages);
            let tally = self.tally(memory, origin);
            if let Some(marked) = marked {
                *tally.reachable.get_or_insert(0) += if marked.contains(&address) { PAGE_SIZE } else { 0 };
            }
            tally.add_page(page, region);
            tally.retained += PAGE_SIZE;
            tally.count += 1;
            self.totals.in_older_blocks +=
                if region.owner == Owner::OlderBlock && page.has(NEW) { PAGE_SIZE } else { 0 };
        } else if page.has(NEW) && page.is_private_resident() {
            *self.unclaimed_pages.entry(memory).or_default() += 1;
        }
    }

    /// Where faults were sampled, the sites that were seen stand for the pages that no recorded fault came near.
    fn weigh_sampled_faults(&mut self) {
        let faults_per_record = self.process.cost.faults_per_record;
        for memory in [Memory::TouchedPages, Memory::HeapPages, Memory::CopiedPages, Memory::PoolPages]
            .into_iter()
            .filter(|_| faults_per_record > 1.0)
        {
            let tallies: Vec<_> = self
                .tallies
                .iter_mut()
                .filter(|((sort, _), _)| *sort == memory)
                .map(|((_, by), tally)| (*by, tally))
                .collect();
            let claimed = tallies.iter().map(|(_, tally)| tally.count).sum::<u64>() as f64;
            let unclaimed = self.unclaimed_pages.get(&memory).copied().unwrap_or(0) as f64;
            // Each recorded fault can stand for so many, and no more.
            let added_share = (unclaimed / claimed.max(1.0)).min(2.0 * (faults_per_record - 1.0));
            for (by, tally) in tallies {
                let added = (tally.count as f64 * added_share) as u64;
                tally.count += added;
                tally.retained += added * PAGE_SIZE;
                tally.resident += added * PAGE_SIZE;
                // A site whose recorded faults all stood alone may have had others that were passed over.
                let least = tally.count as f64 * (faults_per_record - 1.0);
                *self.page_variances.entry(SiteId { memory, stack: by.stack }).or_default() +=
                    self.process.origins.variance_of_pages(by, tally.count).max(least);
            }
        }
    }

    fn files(&mut self) {
        for file in &self.process.files {
            let unmapped =
                file.bytes.saturating_sub(self.mapped_files.get(&file.inode).copied().unwrap_or(0));
            self.totals.in_files += unmapped;
            if let Some((born, by)) = file.created.filter(|_| unmapped > 0) {
                let period = self.periods.index(born);
                let is_taken = self.process.filter.takes(file.bytes, born, self.time);
                self.tallies.entry((Memory::SharedFiles, by)).or_default().count_with(is_taken, |tally| {
                    tally.add_born(unmapped, period);
                    tally.resident += unmapped;
                    tally.count += 1;
                });
            } else {
                self.totals.in_older_files += unmapped;
            }
        }
    }

    fn free_heap(&self, arenas: &[Arena]) -> FreeReading {
        let Process { blocks, pages, origins, sampling, .. } = self.process;
        let mut reading = FreeReading::default();
        for arena in arenas {
            let mut resident = 0;
            for chunk in &arena.free {
                let usage = pages.usage(&chunk.span);
                resident += usage.resident;
                reading.heap.swapped += usage.swapped;
                let Some(above) = chunk.below else { continue };
                reading.heap.pinned += usage.resident;
                let known = blocks.get(above).map(|block| origins.by(block.origin).stack);
                if let Some(stack) = known.or_else(|| sampling.as_ref()?.estimator.watched_stack(above)) {
                    *reading.pins.entry(stack).or_default() += usage.resident;
                }
            }
            reading.heap.resident += resident;
            reading.heap.arenas.push(resident);
        }
        // The sampled blocks stand for the ones between windows.
        if sampling.as_ref().is_some_and(|sampling| sampling.unseen_until.is_some()) {
            let scale = reading.heap.pinned as f64 / reading.pins.values().sum::<u64>().max(1) as f64;
            let scale = scale.min(1.0 / self.process.cost.window_share.max(0.001));
            reading.pins.values_mut().for_each(|bytes| *bytes = (*bytes as f64 * scale) as u64);
        }
        reading
    }

    /// Joins the threads of each site.
    fn sites(&self) -> Vec<SiteSnapshot> {
        let mut sites: BTreeMap<SiteId, Held> = BTreeMap::new();
        for (&(memory, By { tid, stack }), tally) in &self.tallies {
            let held = sites.entry(SiteId { memory, stack }).or_default();
            held.add(tally);
            held.threads.push((tid, tally.retained));
            if let (Some(all), Some(own)) = (&mut held.left_out, &tally.left_out) {
                all.threads.push((tid, own.retained));
                all.threads.sort_unstable();
            }
            held.births.period_ms = if held.births.bytes.is_empty() { 0 } else { self.periods.length_ms };
        }
        for origin in &self.process.origins.all {
            if let Some(held) = sites.get_mut(&SiteId { memory: Memory::Blocks, stack: origin.by.stack }) {
                held.allocations += origin.allocations;
            }
        }
        let mut touches: Vec<_> = self.touches.iter().collect();
        touches.sort_by_key(|(stacks, pages)| (**pages, **stacks));
        for (&(stack, toucher), _) in touches {
            sites
                .entry(SiteId { memory: Memory::Mappings, stack })
                .and_modify(|held| held.touched_by = Some(toucher));
        }
        for (id, held) in &mut sites {
            held.threads.sort_unstable();
            if let Some(variance) = self.page_variances.get(id) {
                let margin = (Z * variance.sqrt()) as u64 * PAGE_SIZE;
                held.widen(Interval { below: margin, above: margin });
            }
            if id.memory.is_pages() && !self.process.filter.takes_size(PAGE_SIZE) {
                held.leave_out_all();
            }
        }
        sites.into_iter().map(|(id, held)| SiteSnapshot { id, held }).collect()
    }
}
