//! The key-value table behind every store, so that all stores give the same answers.
//!
//! The table also tracks its memory, which the TCP server limits.

use std::collections::HashMap;

use rankwise_backend::Result;

use crate::error::store_error;

/// Roughly what the map and the allocator need for an entry, on top of its key and value.
const ENTRY_OVERHEAD: usize = 96;

/// The memory that an entry takes.
pub(crate) fn entry_size(key: &[u8], value_len: usize) -> usize {
    ENTRY_OVERHEAD + key.len() + value_len
}

#[derive(Debug, Default)]
pub(crate) struct Table {
    entries: HashMap<Vec<u8>, Vec<u8>>,
    /// The sum of [`entry_size`] over all entries.
    bytes: usize,
}

impl Table {
    pub fn get(&self, key: &[u8]) -> Option<&[u8]> {
        self.entries.get(key).map(Vec::as_slice)
    }

    pub fn keys(&self) -> impl ExactSizeIterator<Item = &[u8]> + Clone {
        self.entries.keys().map(Vec::as_slice)
    }

    /// The memory that all entries take.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// By how much [`bytes`](Self::bytes) would grow if `key` had a value of `len` bytes.
    pub fn growth(&self, key: &[u8], len: usize) -> usize {
        match self.get(key) {
            Some(old) => len.saturating_sub(old.len()),
            None => entry_size(key, len),
        }
    }

    pub fn set(&mut self, key: &[u8], value: &[u8]) {
        self.bytes += entry_size(key, value.len());
        if let Some(old) = self.entries.insert(key.to_vec(), value.to_vec()) {
            self.bytes -= entry_size(key, old.len());
        }
    }

    pub fn append(&mut self, key: &[u8], suffix: &[u8]) {
        if !self.entries.contains_key(key) {
            self.bytes += entry_size(key, 0);
        }
        self.bytes += suffix.len();
        let value = self.entries.entry(key.to_vec()).or_default();
        // Spare capacity would be memory that `bytes` does not count.
        value.reserve_exact(suffix.len());
        value.extend_from_slice(suffix);
    }

    /// The value of `key` as a counter. A missing key counts as 0, and other text gives `None`.
    pub fn counter(&self, key: &[u8]) -> Option<i64> {
        let Some(text) = self.get(key) else { return Some(0) };
        str::from_utf8(text).ok()?.parse().ok()
    }

    pub fn add(&mut self, key: &[u8], amount: i64) -> Result<i64> {
        let Some(total) = self.counter(key).and_then(|count| count.checked_add(amount)) else {
            let key = String::from_utf8_lossy(key);
            let message = format!("cannot add to {key:?}: it is no counter, or would overflow");
            return Err(store_error(message));
        };
        self.set(key, total.to_string().as_bytes());
        Ok(total)
    }

    pub fn compare_set(&mut self, key: &[u8], expected: &[u8], desired: &[u8]) -> Vec<u8> {
        if self.get(key).unwrap_or_default() == expected {
            self.set(key, desired);
        }
        self.get(key).unwrap_or(expected).to_vec()
    }

    pub fn delete(&mut self, key: &[u8]) -> bool {
        let Some(old) = self.entries.remove(key) else { return false };
        self.bytes -= entry_size(key, old.len());
        true
    }
}
