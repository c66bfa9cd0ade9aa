//! Counts the ranks that have reached some point, so that the last of them can act for all.
//!
//! If a connection breaks during an `add`, nobody knows whether it was counted. The rank then adds again,
//! and marks the count as one that may be too high. Such a count is checked against the ranks' own keys.

use rankwise_backend::Result;
use rankwise_store::Store;

use super::read;

/// Added to a counter with each repeated `add`. It is far above any number of ranks.
const MAY_BE_TOO_HIGH: i64 = 1 << 32;

/// Counts this rank, and returns whether all `size` ranks are now counted. Rarely, that is true for more
/// than one of them.
///
/// `has_arrived` reads a key that a rank writes before it calls this.
pub(crate) fn count_rank(
    store: &dyn Store,
    key: &str,
    size: usize,
    has_arrived: impl Fn(usize) -> Result<bool>,
) -> Result<bool> {
    let total = match store.add(key, 1) {
        Ok(total) => total,
        Err(_) => store.add(key, 1 + MAY_BE_TOO_HIGH)?,
    };
    if total < MAY_BE_TOO_HIGH {
        return Ok(total == size as i64);
    }
    if total % MAY_BE_TOO_HIGH < size as i64 {
        return Ok(false);
    }
    for rank in 0..size {
        if !has_arrived(rank)? {
            return Ok(false);
        }
    }
    Ok(true)
}

/// About how many ranks have been counted. It is `None` before the first, and once the key is deleted.
pub(crate) fn read_count(store: &dyn Store, key: &str) -> Result<Option<usize>> {
    let total: Option<i64> = read(store, key)?;
    Ok(total.map(|total| (total % MAY_BE_TOO_HIGH) as usize))
}
