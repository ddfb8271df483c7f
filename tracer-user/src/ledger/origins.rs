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
}

#[derive(Default)]
pub struct Origins {
    pub all: Vec<Origin>,
    ids: FxHashMap<By, OriginId>,
}

impl Origins {
    pub fn id(&mut self, by: By) -> OriginId {
        *self.ids.entry(by).or_insert_with(|| {
            self.all.push(Origin { by, allocations: 0 });
            OriginId((self.all.len() as u32).try_into().expect("the list is not empty"))
        })
    }

    pub fn count_allocation(&mut self, by: By) -> OriginId {
        let id = self.id(by);
        self.all[id.index()].allocations += 1;
        id
    }

    pub fn by(&self, id: OriginId) -> By {
        self.all[id.index()].by
    }
}
