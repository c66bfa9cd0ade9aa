//! Hashes that are the same in every process, and random numbers that are not.

use std::hash::{BuildHasher, RandomState};

pub(crate) use rankwise_util::hash::{mix, of_bytes, of_text};

/// A number that no other process is likely to draw.
pub(crate) fn nonce() -> u64 {
    // Many JSON readers hold numbers as doubles, which keep only 52 bits exactly.
    RandomState::new().hash_one(std::process::id()) >> 12
}
