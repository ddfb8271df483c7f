//! Decides which of the pages that are touched before any scan has covered them are new.
//!
//! NUMA balancing makes resident pages fault, and such a fault looks like a first touch. Afterwards the page is there
//! either way, so a scan cannot tell; nor whether the pages beside it came with it. All of them are booked as new.
//! The kernel's counters then show how many were there before, and the pages' neighbours show which.

use rangemap::RangeSet;
use rustc_hash::FxHashMap;

use super::Counters;
use super::origins::OriginId;
use super::pages::{COPIED, GUESSED, NEW, Page, Pages};
use super::regions::Regions;
use crate::ids::{Address, PAGE_SIZE, Span};

#[derive(Default)]
pub struct Unscanned {
    /// Since the last census, and in the time before that. The counters are read a moment after the scan, so one
    /// census can leave a few pages to the next.
    in_doubt: [RangeSet<Address>; 2],
    /// Those of them that were mapped and refused a write. If they are older, they have been copied.
    protected: RangeSet<Address>,
    /// How many pages from before the trace are still to be found, by `Page::counter`.
    missing: Option<[i64; 2]>,
}

impl Unscanned {
    /// For a forked child, which starts with its parent's private pages only.
    pub fn inherited(&self) -> Self {
        Self { missing: self.missing.map(|[private, _]| [private, 0]), ..Self::default() }
    }

    pub fn touch(&mut self, address: Address, was_mapped: bool) {
        self.in_doubt[0].insert(address.pages(1));
        self.protected.extend(was_mapped.then(|| address.pages(1)));
    }

    pub fn forget(&mut self, span: &Span) {
        self.in_doubt.iter_mut().for_each(|pages| pages.remove(span.clone()));
    }

    /// A scan has found a page from before the trace.
    pub fn found(&mut self, page: Page) {
        self.missing.iter_mut().for_each(|missing| missing[page.counter()] -= 1);
    }

    /// Gives the pages that were booked as new and were there before, as they should be booked.
    pub fn settle(&mut self, counters: &Counters, pages: &Pages, regions: &Regions) -> Vec<(Address, Page)> {
        let counted = [counters.anonymous + counters.swap, counters.file + counters.shared];
        let booked = pages.counts();
        let unbooked = [0, 1].map(|counter| (counted[counter] / PAGE_SIZE) as i64 - booked[counter] as i64);
        let missing = self.missing.get_or_insert(unbooked);
        let mut surplus = [0, 1].map(|counter| missing[counter] - unbooked[counter].max(0));
        *missing = [0, 1].map(|counter| missing[counter].min(unbooked[counter]));

        let in_doubt = &self.in_doubt[0] | &self.in_doubt[1];
        self.in_doubt = [RangeSet::new(), std::mem::take(&mut self.in_doubt[0])];
        self.protected = &self.protected & &in_doubt;
        if surplus.iter().all(|surplus| *surplus <= 0) {
            return Vec::new();
        }
        let is_surplus = |&(_, page): &(Address, Page)| {
            surplus[page.counter()] -= 1;
            surplus[page.counter()] >= 0
        };
        let as_older = |(address, page): (Address, Page)| {
            let flags = page.flags & !(NEW | GUESSED);
            let is_copy = page.is_private_resident() && self.protected.contains(&address);
            (
                address,
                if is_copy { Page { flags: flags | COPIED, ..page } } else { Page { flags, origin: None } },
            )
        };
        likeliest_older_first(&in_doubt, pages, regions).filter(is_surplus).map(as_older).collect()
    }
}

/// A run of one stack's pages is likelier to be older the fewer of its ends meet new or unused pages. Between equals,
/// pages without a fault of their own go first, and then the other runs of the stacks decide.
fn likeliest_older_first(
    in_doubt: &RangeSet<Address>,
    pages: &Pages,
    regions: &Regions,
) -> impl Iterator<Item = (Address, Page)> {
    let is_fresh = |end: Address, neighbour: Address| {
        let page = pages.get(neighbour);
        let is_new = page.has(NEW) && !in_doubt.contains(&neighbour);
        regions.at(end).0.contains(&neighbour) && (is_new || (page.flags == 0 && pages.is_known(neighbour)))
    };
    let new: Vec<(Address, Page)> = in_doubt
        .iter()
        .flat_map(|span| pages.within(span.clone()))
        .filter(|(_, page)| page.has(NEW))
        .collect();
    let mut parts = Vec::new();
    let mut by_origin: FxHashMap<Option<OriginId>, (usize, usize)> = FxHashMap::default();
    for run in new.chunk_by(|lower, upper| lower.0 + PAGE_SIZE == upper.0 && lower.1.origin == upper.1.origin)
    {
        let ((first, Page { origin, .. }), (last, _)) = (run[0], run[run.len() - 1]);
        let fresh = [is_fresh(first, Address(first - Address(PAGE_SIZE))), is_fresh(last, last + PAGE_SIZE)];
        let fresh_ends: usize = fresh.map(usize::from).iter().sum();
        let (all_fresh_ends, runs) = by_origin.entry(origin).or_default();
        (*all_fresh_ends, *runs) = (*all_fresh_ends + fresh_ends, *runs + 1);
        for has_faulted in [false, true] {
            let mut part: Vec<_> =
                run.iter().copied().filter(|(_, page)| page.has(GUESSED) != has_faulted).collect();
            // A run can go from older memory into unused memory, and in either direction.
            if fresh == [true, false] {
                part.reverse();
            }
            parts.push((fresh_ends, has_faulted, origin, part));
        }
    }
    parts.sort_by_key(|(fresh_ends, has_faulted, origin, _)| {
        let (all_fresh_ends, runs) = by_origin[origin];
        (*fresh_ends, *has_faulted, 100 * all_fresh_ends / runs)
    });
    parts.into_iter().flat_map(|(.., part)| part)
}
