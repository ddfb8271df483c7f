//! Knows a block that is freed for the second time.
//!
//! When a thread ends, glibc passes every chunk in that thread's cache to `free` again. Taken for frees of older
//! blocks, these would cancel a leak of the same size in a program that starts a thread for each request.

use crate::ids::Address;

/// The largest chunk that glibc caches by default.
const LARGEST_CACHED: u64 = 0x410;
/// A thread's cache has at most a few hundred chunks, and the newest of them matter.
const SLOT_BITS: u32 = 13;

/// Addresses that have been freed and not handed out since. A newer one displaces an older.
#[derive(Default)]
pub struct RecentlyFreed(Vec<Address>);

fn slot(address: Address) -> usize {
    (address.0.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - SLOT_BITS)) as usize
}

impl RecentlyFreed {
    /// Tells whether the block was free already. `chunk_size` is zero for other allocators than glibc's.
    pub fn freed(&mut self, address: Address, chunk_size: u64) -> bool {
        if !(1..=LARGEST_CACHED).contains(&chunk_size) {
            return false;
        }
        self.0.resize(1 << SLOT_BITS, Address(0));
        std::mem::replace(&mut self.0[slot(address)], address) == address
    }

    pub fn allocated(&mut self, address: Address) {
        if let Some(entry) = self.0.get_mut(slot(address)).filter(|entry| **entry == address) {
            *entry = Address(0);
        }
    }

    /// For when calls have gone unseen.
    pub fn forget(&mut self) {
        self.0.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_free_is_a_second_one_until_the_address_is_handed_out_again() {
        let (mut recent, address) = (RecentlyFreed::default(), Address(0x1010));
        assert_eq!([recent.freed(address, 48), recent.freed(address, 48)], [false, true]);
        recent.allocated(address);
        assert!(!recent.freed(address, 48));
        recent.forget();
        assert!(!recent.freed(address, 48));
        assert_eq!([recent.freed(address, 0), recent.freed(address, 4096)], [false; 2]);
    }
}
