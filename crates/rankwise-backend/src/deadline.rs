//! [`Deadline`], which tells a waiting backend when to give up.

use std::fmt;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use crate::{Error, Result};

/// A timeout, together with the group's other reasons to stop waiting, such as an abort.
///
/// The timeout runs from the first [`check`](Self::check), so a call that never waits never reads the
/// clock.
pub struct Deadline<'a> {
    timeout: Option<Duration>,
    started: OnceLock<Instant>,
    interrupt: Option<&'a (dyn Fn() -> Result<()> + Sync)>,
}

impl<'a> Deadline<'a> {
    /// A deadline of `timeout`, or none.
    #[inline]
    pub fn new(timeout: Option<Duration>) -> Self {
        Self { timeout, started: OnceLock::new(), interrupt: None }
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
        let started = self.started.get_or_init(Instant::now);
        if started.elapsed() >= timeout {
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
