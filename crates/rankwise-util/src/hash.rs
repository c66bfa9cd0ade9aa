//! Hashes that are the same in every process.

/// Adds `word` to `hash`. The function is one-to-one in each argument, so two sequences that differ
/// in a single word never collide.
#[inline]
pub fn mix(hash: u64, word: u64) -> u64 {
    (hash.rotate_left(29) ^ word).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// The hash of `bytes`.
pub fn of_bytes(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |hash, &byte| mix(hash, byte.into()))
}

/// The hash of `text`.
pub fn of_text(text: &str) -> u64 {
    of_bytes(text.as_bytes())
}
