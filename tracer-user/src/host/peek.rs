//! Follows pointers through a target's memory, which may change meanwhile or be forged. Every read can fail.

use bytemuck::Pod;

use super::memory::PageBytes;
use crate::ids::{Address, PAGE_SIZE};

/// No name or table that is read in one piece is longer.
const MAX_BYTES: u64 = 256 << 20;

/// What a read may bring into the target's memory.
#[derive(Clone, Copy, PartialEq)]
pub enum Fetch {
    Nothing,
    /// Pages of files, and from swap. It is for the few places that hold names and types.
    Metadata,
}

pub trait Pages {
    fn read_page(&self, start: Address, fetch: Fetch, into: &mut PageBytes) -> bool;
}

struct Cached {
    start: Address,
    /// What was allowed in the read, if it failed.
    failed: Option<Fetch>,
    bytes: PageBytes,
}

/// It keeps the pages that it has read, so it must not outlive one task.
pub struct Peek<'a> {
    pages: &'a dyn Pages,
    cache: Vec<Option<Box<Cached>>>,
    fetch: Fetch,
}

impl<'a> Peek<'a> {
    pub fn new(pages: &'a dyn Pages, cached_pages: usize, fetch: Fetch) -> Self {
        Self { pages, cache: (0..cached_pages.next_power_of_two()).map(|_| None).collect(), fetch }
    }

    /// The bytes from `address` to the end of its page.
    pub fn rest_of_page(&mut self, address: u64) -> Option<&[u8]> {
        let (start, slots) = (Address(address).page_start(), self.cache.len());
        (start.0 != 0 && address < tracer_ebpf::arch::USER_END).then_some(())?;
        let slot = self.cache[(address / PAGE_SIZE) as usize & (slots - 1)]
            .get_or_insert_with(|| Box::new(Cached { start: Address(0), failed: None, bytes: [0; _] }));
        if slot.start != start || (slot.failed == Some(Fetch::Nothing) && self.fetch == Fetch::Metadata) {
            slot.start = start;
            slot.failed = (!self.pages.read_page(start, self.fetch, &mut slot.bytes)).then_some(self.fetch);
        }
        slot.failed.is_none().then(|| &slot.bytes[(address - start.0) as usize..])
    }

    fn fill(&mut self, mut address: u64, mut into: &mut [u8]) -> Option<()> {
        while !into.is_empty() {
            let page = self.rest_of_page(address)?;
            let length = page.len().min(into.len());
            into.split_off_mut(..length)?.copy_from_slice(&page[..length]);
            address += length as u64;
        }
        Some(())
    }

    /// The value `offset` bytes after `base`.
    pub fn get<T: Pod>(&mut self, base: u64, offset: u64) -> Option<T> {
        let address = base.wrapping_add(offset);
        if let Some(bytes) = self.rest_of_page(address)?.get(..size_of::<T>()) {
            return Some(bytemuck::pod_read_unaligned(bytes));
        }
        let mut value = T::zeroed();
        self.fill(address, bytemuck::bytes_of_mut(&mut value)).map(|()| value)
    }

    pub fn word(&mut self, base: u64, offset: u64) -> Option<u64> {
        self.get(base, offset)
    }

    /// A word that is not null.
    pub fn pointer(&mut self, base: u64, offset: u64) -> Option<u64> {
        self.word(base, offset).filter(|pointer| (1..tracer_ebpf::arch::USER_END).contains(pointer))
    }

    pub fn int(&mut self, base: u64, offset: u64) -> Option<u64> {
        self.get::<u32>(base, offset).map(u64::from)
    }

    pub fn short(&mut self, base: u64, offset: u64) -> Option<u64> {
        self.get::<u16>(base, offset).map(u64::from)
    }

    pub fn byte(&mut self, base: u64, offset: u64) -> Option<u64> {
        self.get::<u8>(base, offset).map(u64::from)
    }

    pub fn bytes(&mut self, address: u64, length: u64) -> Option<Vec<u8>> {
        let mut bytes = vec![0; (length <= MAX_BYTES).then_some(length)? as usize];
        self.fill(address, &mut bytes).map(|()| bytes)
    }

    /// A name that ends in a zero byte.
    pub fn text(&mut self, address: u64) -> Option<String> {
        const LONGEST: u64 = 512;
        let bytes =
            (0..LONGEST).map(|offset| self.get::<u8>(address, offset)).take_while(|byte| *byte != Some(0));
        String::from_utf8(bytes.collect::<Option<_>>()?).ok()
    }

    /// So that the next reads see the memory as it is then.
    pub fn forget(&mut self) {
        self.cache.iter_mut().flatten().for_each(|cached| cached.start = Address(0));
    }

    /// Runs `read` with leave to fetch metadata.
    pub fn metadata<T>(&mut self, read: impl FnOnce(&mut Self) -> T) -> T {
        let before = std::mem::replace(&mut self.fetch, Fetch::Metadata);
        let value = read(self);
        self.fetch = before;
        value
    }
}

/// Memory for tests: every page is there, and holds what a function gives for each word's address.
#[cfg(test)]
pub struct Forged<F>(pub F);

#[cfg(test)]
impl<F: Fn(u64) -> u64> Pages for Forged<F> {
    fn read_page(&self, start: Address, _: Fetch, into: &mut PageBytes) -> bool {
        for (address, word) in (start.0..).step_by(8).zip(into.chunks_exact_mut(8)) {
            word.copy_from_slice(&self.0(address).to_ne_bytes());
        }
        true
    }
}
