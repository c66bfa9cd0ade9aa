//! [`Deadline`], which tells a waiting backend when to give up.

use std::fmt;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use rankwise_util::Stopwatch;

use crate::{Error, Result};

/// A timeout, together with the group's other reasons to stop waiting, such as an abort.
///
/// The timeout runs from the first [`check`](Self::check), so a call that never waits never reads the
/// clock. A long gap between two checks is taken for time in which the process was stopped, and only a
/// tenth of the timeout counts: at least 0.25 seconds, and at most 10.
pub struct Deadline<'a> {
    timeout: Option<Duration>,
    stopwatch: Mutex<Option<Stopwatch>>,
    interrupt: Option<&'a (dyn Fn() -> Result<()> + Sync)>,
}

impl<'a> Deadline<'a> {
    /// A deadline of `timeout`, or none.
    #[inline]
    pub fn new(timeout: Option<Duration>) -> Self {
        Self { timeout, stopwatch: Mutex::new(None), interrupt: None }
    }

    /// Also gives up as soon as `interrupt` returns an error.
    #[inline]
    #[must_use]
    pub fn or_when(self, interrupt: &'a (dyn Fn() -> Result<()> + Sync)) -> Self {
        Self { interrupt: Some(interrupt), ..self }
    }

    /// The whole time allowed.
    pub fn timeout(&self) -> Option<Duration> {
        self.timeout
    }

    /// Fails once it is time to give up. Call it every few milliseconds while waiting, and return
    /// its error.
    pub fn check(&self) -> Result<()> {
        if let Some(interrupt) = self.interrupt {
            interrupt()?;
        }
        let Some(timeout) = self.timeout else { return Ok(()) };
        let mut stopwatch = self.stopwatch.lock().unwrap_or_else(PoisonError::into_inner);
        if stopwatch.get_or_insert_with(|| Stopwatch::for_timeout(timeout)).read() >= timeout {
            return Err(Error::timed_out(timeout));
        }
        Ok(())
    }
}

impl fmt::Debug for Deadline<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Deadline").field("timeout", &self.timeout).finish_non_exhaustive()
    }
}
