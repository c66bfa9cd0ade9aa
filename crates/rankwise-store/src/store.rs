//! The interface that all stores implement. It follows c10d's `Store`.

use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use rankwise_backend::Result;

/// A key-value table that all ranks share. Each method is atomic.
///
/// A thread that is in [`wait`](Self::wait) must not block other threads' calls.
pub trait Store: fmt::Debug + Send + Sync + 'static {
    /// Stores `value` under `key`.
    fn set(&self, key: &str, value: &[u8]) -> Result<()>;

    /// Blocks until `key` exists and returns its value, or returns `None` after `timeout`.
    fn wait(&self, key: &str, timeout: Duration) -> Result<Option<Vec<u8>>>;

    /// Returns the value of `key` without waiting for it, unlike c10d's `get`.
    fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        self.wait(key, Duration::ZERO)
    }

    /// Adds to a counter, which starts at 0 and is stored as decimal text, and returns the total.
    fn add(&self, key: &str, amount: i64) -> Result<i64>;

    /// Stores `desired` if the value is `expected`, and returns the value afterwards.
    ///
    /// A missing key matches an empty `expected`. Otherwise it stays missing and, as in PyTorch,
    /// `expected` is returned.
    fn compare_set(&self, key: &str, expected: &[u8], desired: &[u8]) -> Result<Vec<u8>>;

    /// Removes `key`, and returns whether it existed.
    fn delete(&self, key: &str) -> Result<bool>;

    /// Whether other processes would lose the store if this one ended.
    fn is_served_by_this_process(&self) -> bool {
        false
    }

    /// This machine's address on the network that reaches the store, if the store is on a network.
    fn local_address(&self) -> Option<IpAddr> {
        None
    }
}
