//! Tells from short windows of allocator calls which sites a heap's growth belongs to.
//!
//! Outliving one window proves little: a bounded cache leaves as many survivors as a leak does. Three things tell
//! them apart.
//!
//! - A block allocated after all those of its site that were freed in the window may just not have had its turn. Nor
//!   may a young one, of a site that frees most of its blocks.
//! - Survivors are watched in later windows. A cache's are seen freed or handed out again; a leak's never are.
//! - Windows also see frees of blocks from outside them. In each size class those cancel survivors, first the ones
//!   that the other two signs point at.
//!
//! A window slows the program by an unknown factor, so the result is a share, and the total comes from the census.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::blocks::{chunk_size, size_class};
use super::{By, Time};
use crate::ids::{Address, StackId, Tid};

/// A window that lasts longer, or keeps more blocks, is no sample: its blocks are known for what they are.
const LONGEST_SAMPLE_MS: u64 = 3000;
/// A long window is cut into slices, each of which is evidence for the gaps like a window of its own.
const SLICE_MS: u64 = 500;
const MAX_WATCHED: usize = 200_000;
/// A site seen in fewer windows may allocate rarely and much, and then one sighting says nothing of its share.
const REGULAR_WINDOWS: u32 = 3;
/// So many of a site's survivors must be seen to die before it is taken for a cache.
const MORTAL_DEATHS: u64 = 2;
/// Smaller counts are often equal by chance.
const FEWEST_BALANCED: f64 = 10.0;
const SIGMAS: f64 = 3.0;
/// For 95% intervals.
pub const Z: f64 = 1.96;

#[derive(Default)]
pub struct Estimator {
    /// Missing between windows.
    sample: Option<Sample>,
    opened: Time,
    /// The survivors of this window's slices. It is missing once the window has become too long for a sample.
    unproven: Option<Vec<Address>>,
    /// Survivors of earlier windows.
    watched: FxHashMap<Address, Watched>,
    sites: BTreeMap<StackId, Evidence>,
    /// Frees of blocks from outside their window, by size class.
    outside_frees: BTreeMap<u64, f64>,
    windows: u32,
    /// The sizes of freed blocks are guessed, and too roughly to weigh a cache's balance.
    are_sizes_guessed: bool,
}

struct Watched {
    stack: StackId,
    window: u32,
    chunk_size: u64,
}

#[derive(Default)]
struct Sample {
    since: Time,
    calls: u64,
    /// The blocks of this window that are still live, with the number of the call that made each.
    fresh: FxHashMap<Address, (By, u64, u64)>,
    /// For each site that has allocated, the latest call whose block has been freed.
    latest_freed: FxHashMap<StackId, u64>,
    outside_frees: BTreeMap<u64, f64>,
    /// Where the allocator does not tell a freed block's size, the frees by page. Such allocators fill a page with
    /// blocks of one size, so any block that is handed out there tells it.
    unsized_frees: FxHashMap<Address, f64>,
    classes: FxHashMap<Address, u64>,
    /// An `operator delete` that goes on to `free` is reported twice.
    last_freed: Address,
}

#[derive(Default)]
struct Evidence {
    windows: u32,
    latest_window: u32,
    allocations: u64,
    classes: BTreeMap<u64, Survivors>,
    deaths: u64,
    /// In allocator calls, the longest life that began and ended within a window.
    longest_life: u64,
    short_lives: u64,
    /// Over windows: the bytes that survived, and their squares.
    sum: f64,
    sum_of_squares: f64,
    threads: BTreeMap<Tid, f64>,
}

#[derive(Clone, Copy, Default)]
struct Survivors {
    settled: f64,
    /// Younger than every block of their site that was freed, or found free later.
    untried: f64,
    bytes: f64,
    /// Some window had as many of them as it had frees of older blocks of their size.
    were_balanced: bool,
}

impl Survivors {
    fn count(&self) -> f64 {
        self.settled + self.untried
    }
}

/// A site's part of the growth, with a 95% interval.
#[derive(Clone, Debug)]
pub struct Share {
    pub stack: StackId,
    pub value: f64,
    pub low: f64,
    pub high: f64,
    pub mean_size: f64,
    /// They add up to one.
    pub threads: Vec<(Tid, f64)>,
}

/// What is left of a site's survivors once the outside frees have cancelled theirs.
#[derive(Default)]
struct Net {
    bytes: f64,
    count: f64,
    /// The variance that the cancelling adds to `bytes`.
    variance: f64,
}

fn are_alike(survivors: f64, frees: f64) -> bool {
    (survivors - frees).abs() < frees / 10.0
}

impl Estimator {
    pub fn open(&mut self, time: Time) {
        (self.opened, self.unproven) = (time, Some(Vec::new()));
        self.sample = Some(Sample { since: time, ..Sample::default() });
    }

    pub fn allocated(&mut self, time: Time, address: Address, size: u64, by: By) {
        self.saw_reused(address);
        let is_over =
            |sample: &Sample| time.0 > sample.since.0 + SLICE_MS || sample.fresh.len() > MAX_WATCHED;
        if self.sample.as_ref().is_some_and(is_over) {
            self.end_slice(time);
            self.sample = Some(Sample { since: time, ..Sample::default() });
        }
        if let Some(sample) = &mut self.sample {
            self.sites.entry(by.stack).or_default().allocations += 1;
            sample.calls += 1;
            sample.fresh.insert(address, (by, size, sample.calls));
            sample.latest_freed.entry(by.stack).or_default();
            sample.last_freed = Address(0);
            if !sample.unsized_frees.is_empty() {
                sample.classes.insert(address.page_start(), size_class(chunk_size(size)));
            }
        }
    }

    /// `chunk_size` is zero if the allocator does not tell it.
    pub fn freed(&mut self, address: Address, chunk_size: u64) {
        self.saw_reused(address);
        let Some(sample) = self.sample.as_mut().filter(|sample| sample.last_freed != address) else { return };
        sample.last_freed = address;
        if let Some((by, _, call)) = sample.fresh.remove(&address) {
            sample.latest_freed.entry(by.stack).and_modify(|latest| *latest = call.max(*latest));
            let site = self.sites.entry(by.stack).or_default();
            site.longest_life = site.longest_life.max(sample.calls - call);
            site.short_lives += 1;
        } else if chunk_size != 0 {
            *sample.outside_frees.entry(size_class(chunk_size)).or_default() += 1.0;
        } else {
            *sample.unsized_frees.entry(address.page_start()).or_default() += 1.0;
        }
    }

    fn saw_reused(&mut self, address: Address) {
        if !self.watched.is_empty()
            && let Some(Watched { stack, .. }) = self.watched.remove(&address)
        {
            self.sites.entry(stack).or_default().deaths += 1;
        }
    }

    /// Takes back the survivors that a census shows to have been freed between windows.
    pub fn drop_freed(&mut self, is_freed: impl Fn(Address) -> bool) {
        for (_, Watched { stack, chunk_size, .. }) in self.watched.extract_if(|address, _| is_freed(*address))
        {
            let site = self.sites.entry(stack).or_default();
            let class = site.classes.entry(size_class(chunk_size)).or_default();
            site.deaths += 1;
            class.settled -= 1.0;
            class.untried += 1.0;
        }
    }

    /// Gives the blocks that have become evidence, and so are no longer known to be live.
    pub fn close(&mut self, time: Time) -> Vec<Address> {
        self.end_slice(time);
        self.unproven.take().unwrap_or_default()
    }

    fn end_slice(&mut self, time: Time) {
        let Some(sample) = self.sample.take() else { return };
        self.windows += 1;
        let by_page = sample
            .unsized_frees
            .iter()
            .filter_map(|(page, frees)| Some((*sample.classes.get(page)?, *frees)));
        self.are_sizes_guessed |= sample.unsized_frees.len() > sample.outside_frees.len();
        let mut outside_frees = sample.outside_frees;
        by_page.for_each(|(class, frees)| *outside_frees.entry(class).or_default() += frees);
        outside_frees
            .iter()
            .for_each(|(class, frees)| *self.outside_frees.entry(*class).or_default() += frees);
        let mut settled: FxHashMap<(StackId, u64), f64> = FxHashMap::default();
        let mut survived: FxHashMap<StackId, f64> = FxHashMap::default();
        for (&address, &(by, size, call)) in &sample.fresh {
            let site = self.sites.entry(by.stack).or_default();
            let class = site.classes.entry(size_class(chunk_size(size))).or_default();
            let bytes = chunk_size(size) as f64;
            class.bytes += bytes;
            *site.threads.entry(by.tid).or_default() += bytes;
            let latest_freed = sample.latest_freed[&by.stack];
            let is_young =
                2 * site.short_lives >= site.allocations && sample.calls - call <= site.longest_life;
            // Nested temporaries are freed last to first. Lives that span most of a window would leave no survivor.
            let may_be_nested = 2 * site.longest_life <= sample.calls;
            if (1..call).contains(&latest_freed) || (is_young && (latest_freed == 0 || may_be_nested)) {
                class.untried += 1.0;
            } else {
                class.settled += 1.0;
                *settled.entry((by.stack, size_class(chunk_size(size)))).or_default() += 1.0;
                *survived.entry(by.stack).or_default() += bytes;
                self.watched.insert(
                    address,
                    Watched { stack: by.stack, window: self.windows, chunk_size: chunk_size(size) },
                );
            }
        }
        for ((stack, class), count) in settled {
            if outside_frees
                .get(&class)
                .is_some_and(|frees| *frees >= FEWEST_BALANCED && are_alike(count, *frees))
            {
                self.sites.entry(stack).or_default().classes.entry(class).or_default().were_balanced = true;
            }
        }
        for stack in sample.latest_freed.keys() {
            let (site, bytes) =
                (self.sites.entry(*stack).or_default(), survived.get(stack).copied().unwrap_or(0.0));
            site.windows += 1;
            site.latest_window = self.windows;
            site.sum += bytes;
            site.sum_of_squares += bytes * bytes;
        }
        self.forget_oldest();
        self.unproven
            .take_if(|unproven| time.0 > self.opened.0 + LONGEST_SAMPLE_MS || unproven.len() > MAX_WATCHED);
        self.unproven.iter_mut().for_each(|unproven| unproven.extend(sample.fresh.keys()));
    }

    fn forget_oldest(&mut self) {
        if self.watched.len() > MAX_WATCHED {
            let mut windows: Vec<u32> = self.watched.values().map(|block| block.window).collect();
            let (_, middle, _) = windows.select_nth_unstable(self.watched.len() / 2);
            self.watched.retain(|_, block| block.window > *middle);
        }
    }

    /// Whether the windows see enough of a site to speak for it.
    pub fn is_regular(&self, stack: StackId) -> bool {
        // Early on, fewer must do. The first may have seen nothing but a program's start.
        let needed = (self.windows / REGULAR_WINDOWS).min(REGULAR_WINDOWS).max(self.windows / 8);
        let is_regular = |site: &Evidence| site.windows >= needed && site.latest_window > 1;
        self.sites.get(&stack).is_some_and(is_regular)
    }

    /// Whether a site has been seen to free all of many blocks.
    pub fn keeps_nothing(&self, stack: StackId) -> bool {
        const MANY: u64 = 20;
        let has_survivors = |site: &Evidence| site.classes.values().any(|class| class.settled > 0.0);
        self.sites.get(&stack).is_some_and(|site| site.allocations >= MANY && !has_survivors(site))
    }

    /// The space that a site's surviving blocks take, on average.
    pub fn mean_size(&self, stack: StackId) -> Option<f64> {
        let classes = &self.sites.get(&stack)?.classes;
        let count: f64 = classes.values().map(Survivors::count).sum();
        (count > 0.0).then(|| classes.values().map(|class| class.bytes).sum::<f64>() / count)
    }

    pub fn watched_stack(&self, address: Address) -> Option<StackId> {
        self.watched.get(&address).map(|block| block.stack)
    }

    /// The sites that keep what they allocate. If there is none, the regular ones that may, with wide intervals.
    pub fn shares(&self) -> Vec<Share> {
        let mut nets = self.nets();
        nets.retain(|stack, net| net.bytes > 0.0 && self.is_regular(*stack));
        let kept_part = |stack: &StackId, net: &Net| {
            net.bytes / self.sites[stack].classes.values().map(|class| class.bytes).sum::<f64>()
        };
        let is_convincing = |stack: &StackId, net: &Net| {
            let site = &self.sites[stack];
            // A cache's balance is the small difference of two large counts, and sizes near a class's edge tip it.
            let is_clear = net.bytes > SIGMAS * (net.variance + self.variance(site)).sqrt()
                && kept_part(stack, net) > 0.25;
            site.deaths < MORTAL_DEATHS || (is_clear && !self.are_sizes_guessed)
        };
        let convincing: f64 =
            nets.iter().filter(|(stack, net)| is_convincing(stack, net)).map(|(_, net)| net.bytes).sum();
        // A cache that is filling loses a few blocks too. If it were left out for lack of windows, all its growth would go
        // to whichever small sites had not been seen to lose any.
        let is_likely = |stack: &StackId, net: &Net| kept_part(stack, net) > 0.5 && !self.are_sizes_guessed;
        nets.retain(|stack, net| convincing == 0.0 || is_convincing(stack, net) || is_likely(stack, net));
        let is_convinced = 2.0 * convincing > nets.values().map(|net| net.bytes).sum();
        self.shares_of(&nets, is_convinced)
    }

    /// Every site whose blocks have outlived a window, with intervals from nothing to all. A collector frees in bulk,
    /// and one window that meets it cancels the survivors of all the others.
    pub fn guesses(&self) -> Vec<Share> {
        let net = |(stack, site): (&StackId, &Evidence)| {
            Some((*stack, Net { bytes: site.sum, count: site.sum / self.mean_size(*stack)?, variance: 0.0 }))
        };
        let nets = self.sites.iter().filter_map(net);
        self.shares_of(&nets.filter(|(_, net)| net.bytes > 0.0).collect(), false)
    }

    fn shares_of(&self, nets: &BTreeMap<StackId, Net>, is_convinced: bool) -> Vec<Share> {
        let variance = |stack: &StackId, net: &Net| net.variance + self.variance(&self.sites[stack]);
        let total: f64 = nets.values().map(|net| net.bytes).sum();
        let total_variance: f64 = nets.iter().map(|(stack, net)| variance(stack, net)).sum();
        // Many small blocks say little of a few large ones, so the sample counts as so many blocks of one size.
        let blocks = total * total / nets.values().map(|net| net.bytes * net.bytes / net.count).sum::<f64>();
        // A site that was never caught can still hold about three blocks' worth of the sample.
        let unseen = 3.0 / (3.0 + blocks);
        let share = |(stack, net): (&StackId, &Net)| {
            let (value, own) = (net.bytes / total, variance(stack, net));
            let others = (total_variance - own).max(0.0);
            // Windows that happen to agree do not make it finer than a block.
            let margin = Z * ((1.0 - value).powi(2) * own + value.powi(2) * others).sqrt() / total
                + value.min(1.0 - value) / blocks;
            let (low, high) =
                if is_convinced { (value * (1.0 - unseen) - margin, value + margin) } else { (0.0, 1.0) };
            let threads = &self.sites[stack].threads;
            let all_threads: f64 = threads.values().sum();
            let threads = threads.iter().map(|(tid, bytes)| (*tid, bytes / all_threads)).collect();
            Share {
                stack: *stack,
                value,
                low: low.max(0.0),
                high: high.min(1.0),
                mean_size: net.bytes / net.count,
                threads,
            }
        };
        nets.iter().map(share).collect()
    }

    /// Of a site's surviving bytes, from how they vary between windows.
    fn variance(&self, site: &Evidence) -> f64 {
        let windows = f64::from(self.windows.max(2));
        (site.sum_of_squares - site.sum * site.sum / windows).max(0.0) * windows / (windows - 1.0)
    }

    fn nets(&self) -> BTreeMap<StackId, Net> {
        let mut classes: BTreeMap<u64, Vec<(StackId, Survivors)>> = BTreeMap::new();
        for (stack, site) in &self.sites {
            site.classes
                .iter()
                .for_each(|(class, survivors)| classes.entry(*class).or_default().push((*stack, *survivors)));
        }
        let mut nets: BTreeMap<StackId, Net> = BTreeMap::new();
        for (class, members) in classes {
            let is_mortal = |stack: &StackId| self.sites[stack].deaths >= MORTAL_DEATHS;
            let settled = |mortal| {
                members
                    .iter()
                    .filter(|(stack, _)| is_mortal(stack) == mortal)
                    .map(|member| member.1.settled)
                    .sum::<f64>()
            };
            let untried: f64 = members.iter().map(|(_, survivors)| survivors.untried).sum();
            let frees = self.outside_frees.get(&class).copied().unwrap_or(0.0);
            // The untried are cancelled first, then the mortal. What is left falls on the rest, unless it is noise.
            let for_mortal = (frees - untried).max(0.0);
            let left = for_mortal - settled(true);
            let noise = SIGMAS * (2.0 * (untried + settled(true))).sqrt();
            // A page that has gone over to another size has its earlier frees counted with that size.
            let noise = if self.are_sizes_guessed { noise.max(settled(false) * 0.7) } else { noise };
            let for_rest = if left > noise { left } else { 0.0 };
            // No survivor of the rest was seen to die. But a bounded cache's number as many as its frees.
            let rest =
                || members.iter().filter(|(stack, survivors)| !is_mortal(stack) && survivors.settled > 0.0);
            // One window tells that better than the totals do, which also cover the time in which the cache filled.
            let has_balanced = for_rest > 0.0 && rest().any(|(_, survivors)| survivors.were_balanced);
            let is_cache = |survivors: &Survivors| {
                if has_balanced { survivors.were_balanced } else { are_alike(survivors.settled, for_rest) }
            };
            let matching: Vec<_> = rest().filter(|(_, survivors)| is_cache(survivors)).collect();
            let is_ambiguous = rest().count() > 1 && matching.len() != 1;
            for (stack, survivors) in &members {
                let cancelled_share = match matching[..] {
                    _ if is_mortal(stack) => for_mortal / settled(true).max(1.0),
                    [(cache, _)] => f64::from(cache == stack),
                    _ => for_rest / settled(false).max(1.0),
                };
                let cancelled = cancelled_share.min(1.0) * survivors.settled;
                let (size, net) = (survivors.bytes / survivors.count(), nets.entry(*stack).or_default());
                let kept = survivors.settled - cancelled;
                net.count += kept;
                net.bytes += kept * size;
                // If it is not known whose the frees were, all of them may have been this site's.
                let doubt = if is_ambiguous && !is_mortal(stack) { kept.min(for_rest) } else { 0.0 };
                net.variance += (cancelled + doubt * doubt) * size * size;
            }
        }
        nets
    }
}

#[cfg(test)]
mod tests;
