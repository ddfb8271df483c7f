//! The mapped ranges of a process, and whose each is.

use rangemap::RangeMap;

use super::origins::OriginId;
use super::{Backing, Time};
use crate::ids::{Address, Span, intersection};

const EVERYWHERE: Span = Address(0)..Address(u64::MAX);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    /// `serial` tells one call's mapping from its neighbour's, which the map would otherwise merge with it.
    Caller {
        origin: OriginId,
        serial: u64,
        born: Time,
    },
    Allocator,
    Pool,
    Image,
    OlderBlock,
    Older,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region {
    pub owner: Owner,
    pub backing: Backing,
}

impl Region {
    /// What stands for a range that nothing has told of yet, such as the newest pages of the main stack.
    pub const UNKNOWN: Self = Self { owner: Owner::Older, backing: Backing::Anonymous };

    pub fn is_heap(&self) -> bool {
        matches!(self.owner, Owner::Allocator | Owner::OlderBlock)
    }
}

#[derive(Default)]
pub struct Regions(RangeMap<Address, Region>);

impl Regions {
    pub fn insert(&mut self, span: Span, region: Region) {
        if !span.is_empty() {
            self.0.insert(span, region);
        }
    }

    /// Inserts `region` only where nothing is known.
    pub fn fill(&mut self, span: &Span, region: Region) {
        let gaps: Vec<Span> = self.0.gaps(span).collect();
        gaps.into_iter().for_each(|gap| self.insert(gap, region));
    }

    /// Makes a pool of the anonymous memory in `span` that is not the allocator's.
    pub fn make_pool(&mut self, span: &Span) {
        let is_other = |region: &Region| {
            region.backing == Backing::Anonymous && !region.is_heap() && region.owner != Owner::Pool
        };
        let pieces = self.0.overlapping(span).filter(|(_, region)| is_other(region));
        for piece in pieces.map(|(piece, _)| intersection(piece, span)).collect::<Vec<_>>() {
            self.insert(piece, Region { owner: Owner::Pool, backing: Backing::Anonymous });
        }
    }

    /// Removes a span that is not empty, and gives the pieces that were in it.
    pub fn take(&mut self, span: &Span) -> Vec<(Span, Region)> {
        let pieces =
            self.0.overlapping(span).map(|(piece, region)| (intersection(piece, span), *region)).collect();
        self.0.remove(span.clone());
        pieces
    }

    pub fn at(&self, address: Address) -> (Span, Region) {
        match self.0.get_key_value(&address) {
            Some((span, region)) => (span.clone(), *region),
            None => (address.pages(1), Region::UNKNOWN),
        }
    }

    /// Pieces that cover the whole of `span`, in no order.
    pub fn cover<'a>(&'a self, span: &'a Span) -> impl Iterator<Item = (Span, Region)> + 'a {
        let known = self.0.overlapping(span).map(|(piece, region)| (intersection(piece, span), *region));
        known.chain(self.0.gaps(span).map(|gap| (gap, Region::UNKNOWN)))
    }

    pub fn cover_all(&self) -> impl Iterator<Item = (Span, Region)> {
        self.cover(&EVERYWHERE)
    }

    /// What a forked child starts with: the same ranges, none of them its own doing.
    pub fn inherited(&self) -> Self {
        let inherit = |region: &Region| match region.owner {
            Owner::Caller { .. } => Region { owner: Owner::Older, ..*region },
            _ => *region,
        };
        Self(self.0.iter().map(|(span, region)| (span.clone(), inherit(region))).collect())
    }
}
