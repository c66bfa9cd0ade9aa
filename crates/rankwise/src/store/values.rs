//! Typed reads and writes. Values are stored as JSON.

use std::time::Duration;

use rankwise_backend::{Error, ErrorKind, Result};
use rankwise_store::Store;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub(crate) fn write(store: &dyn Store, key: &str, value: &impl Serialize) -> Result<()> {
    store.set(key, &encode(value))
}

/// The value of `key` now.
pub(crate) fn read<T: DeserializeOwned>(store: &dyn Store, key: &str) -> Result<Option<T>> {
    store.get(key)?.as_deref().map(decode).transpose()
}

/// The value of `key`, if it has one within `timeout`.
pub(crate) fn wait<T: DeserializeOwned>(
    store: &dyn Store,
    key: &str,
    timeout: Duration,
) -> Result<Option<T>> {
    store.wait(key, timeout)?.as_deref().map(decode).transpose()
}

/// Writes `value` unless the key has one already, and returns the value that it has afterwards.
///
/// This is how ranks agree on anything: each proposes, and all act on the first proposal.
pub(crate) fn propose<T: Serialize + DeserializeOwned>(
    store: &dyn Store,
    key: &str,
    value: &T,
) -> Result<T> {
    decode(&store.compare_set(key, b"", &encode(value))?)
}

/// Applies `change` to the value of `key`, or to the default, and again if another process gets in between.
pub(crate) fn update<T: Serialize + DeserializeOwned + Default, R>(
    store: &dyn Store,
    key: &str,
    change: impl Fn(&mut T) -> R,
) -> Result<R> {
    loop {
        let before = store.get(key)?;
        let mut value = before.as_deref().map(decode).transpose()?.unwrap_or_default();
        let result = change(&mut value);
        let before = before.unwrap_or_default();
        let after = encode(&value);
        if after == before || store.compare_set(key, &before, &after)? == after {
            return Ok(result);
        }
    }
}

pub(crate) fn encode(value: &impl Serialize) -> Vec<u8> {
    // Encoding fails only for a map whose keys are not strings, and no stored type has one.
    serde_json::to_vec(value).unwrap_or_default()
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(bytes).map_err(|cause| {
        let message =
            format!("the store holds a key that is damaged, or from another release: {cause}");
        Error::new(ErrorKind::Store, message)
    })
}

/// An [`Error`] as it is kept in the store and in dumps.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct WireError {
    kind: u32,
    message: String,
    ranks: Vec<usize>,
    vendor_code: Option<i64>,
}

impl WireError {
    pub fn kind(&self) -> ErrorKind {
        ErrorKind::from_code(self.kind)
    }

    pub fn to_error(&self) -> Error {
        let error = Error::new(self.kind(), &self.message).with_ranks(self.ranks.iter().copied());
        match self.vendor_code {
            Some(code) => error.with_vendor_code(code),
            None => error,
        }
    }
}

impl From<&Error> for WireError {
    fn from(error: &Error) -> Self {
        Self {
            kind: error.kind().code(),
            message: error.message().into(),
            ranks: error.ranks().into(),
            vendor_code: error.vendor_code(),
        }
    }
}
