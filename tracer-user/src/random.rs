//! Random numbers, from the keys that the standard library draws for its hash tables.

use std::hash::{BuildHasher, RandomState};

pub fn word() -> u64 {
    RandomState::new().hash_one(0)
}

/// Between zero and one.
pub fn share() -> f64 {
    (word() >> 11) as f64 / (1_u64 << 53) as f64
}
