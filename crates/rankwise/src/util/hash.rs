//! Hashes that are the same in every process, and random numbers that are not.

use std::hash::{BuildHasher, RandomState};

/// Adds `word` to `hash`. The function is one-to-one in each argument, so two sequences that differ
/// in a single word never collide.
#[inline]
pub(crate) fn mix(hash: u64, word: u64) -> u64 {
    (hash.rotate_left(29) ^ word).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

pub(crate) fn of_text(text: &str) -> u64 {
    text.bytes().fold(0, |hash, byte| mix(hash, byte.into()))
}

/// A number that no other process is likely to draw.
pub(crate) fn nonce() -> u64 {
    // Many JSON readers hold numbers as doubles, which keep only 52 bits exactly.
    RandomState::new().hash_one(std::process::id()) >> 12
}
