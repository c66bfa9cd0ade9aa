//! The format of the log's records.
//!
//! A record is a key's length, a value's length (all ones for a deletion), the key and the value.
//! Numbers are little-endian `u64`s. If it was written under another lock than number 0, its key begins
//! with the byte 255 and that lock's number.

/// The value length that marks a record as a deletion.
const DELETED: u64 = u64::MAX;
/// No key begins with this byte, since keys are UTF-8.
const LOCK_NUMBER_FOLLOWS: u8 = 255;

/// One change in the log.
pub(super) struct Record<'a> {
    /// The lock that its writer held.
    pub lock_number: u64,
    pub key: &'a [u8],
    /// The new value, or `None` if the key was deleted.
    pub value: Option<&'a [u8]>,
}

impl<'a> Record<'a> {
    /// A record that changes no key, and only makes `lock_number` the log's lock.
    pub fn takeover(lock_number: u64) -> Self {
        Self { lock_number, key: &[LOCK_NUMBER_FOLLOWS], value: None }
    }

    /// Splits the first record off `bytes`. Returns `None` if that record is incomplete.
    pub fn parse(bytes: &'a [u8]) -> Option<(Self, &'a [u8])> {
        let (key_len, rest) = split_number(bytes)?;
        let (value_len, rest) = split_number(rest)?;
        let (key, rest) = rest.split_at_checked(key_len as usize)?;
        let numbered_key = key.strip_prefix(&[LOCK_NUMBER_FOLLOWS]).and_then(split_number);
        let (lock_number, key) = numbered_key.unwrap_or((0, key));
        if value_len == DELETED {
            return Some((Self { lock_number, key, value: None }, rest));
        }
        let (value, rest) = rest.split_at_checked(value_len as usize)?;
        Some((Self { lock_number, key, value: Some(value) }, rest))
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut key = Vec::new();
        if self.lock_number > 0 {
            key.push(LOCK_NUMBER_FOLLOWS);
            key.extend(self.lock_number.to_le_bytes());
        }
        key.extend(self.key);
        let key_len = key.len() as u64;
        let value_len = self.value.map_or(DELETED, |value| value.len() as u64);
        let value = self.value.unwrap_or_default();
        [&key_len.to_le_bytes(), &value_len.to_le_bytes(), &key[..], value].concat()
    }
}

fn split_number(bytes: &[u8]) -> Option<(u64, &[u8])> {
    let (number, rest) = bytes.split_first_chunk()?;
    Some((u64::from_le_bytes(*number), rest))
}
