//! Gives each pair of thread and stack a small id, since every block and page stores one.

use rustc_hash::FxHashMap;

use super::By;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct OriginId(std::num::NonZeroU32);

impl OriginId {
    pub fn index(self) -> usize {
        self.0.get() as usize - 1
    }
}

pub struct Origin {
    pub by: By,
    pub allocations: u64,
    /// The faults that brought it a page, estimated from those recorded, and the variance of that.
    faults: u64,
    fault_variance: u64,
    /// The most faults that one of its records has stood for.
    heaviest: u64,
}

#[derive(Default)]
pub struct Origins {
    pub all: Vec<Origin>,
    ids: FxHashMap<By, OriginId>,
}

impl Origins {
    pub fn id(&mut self, by: By) -> OriginId {
        *self.ids.entry(by).or_insert_with(|| {
            self.all.push(Origin { by, allocations: 0, faults: 0, fault_variance: 0, heaviest: 1 });
            OriginId((self.all.len() as u32).try_into().expect("the list is not empty"))
        })
    }

    pub fn count_allocation(&mut self, by: By) -> OriginId {
        let id = self.id(by);
        self.all[id.index()].allocations += 1;
        id
    }

    pub fn count_fault(&mut self, by: By, weight: u64) -> OriginId {
        let id = self.id(by);
        let origin = &mut self.all[id.index()];
        origin.faults += weight;
        origin.fault_variance += weight * (weight - 1);
        origin.heaviest = origin.heaviest.max(weight);
        id
    }

    /// The variance that the sampling of faults gives to a count of pages that `by` has touched.
    pub fn variance_of_pages(&self, by: By, pages: u64) -> f64 {
        self.ids.get(&by).map_or(0.0, |id| {
            let origin = &self.all[id.index()];
            // With huge pages, one fault brings many.
            let pages_per_fault = (pages as f64 / origin.faults.max(1) as f64).max(1.0);
            // Where pages have gone again, those that stay are taken to be the most coarsely sampled.
            let most = pages as f64 / pages_per_fault * (origin.heaviest - 1) as f64;
            (origin.fault_variance as f64).min(most) * pages_per_fault.powi(2)
        })
    }

    pub fn by(&self, id: OriginId) -> By {
        self.all[id.index()].by
    }
}
