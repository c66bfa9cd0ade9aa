//! The application's way to end a wait, as for Ctrl-C in an interpreter.

use std::fmt;
use std::sync::Arc;

use rankwise_backend::{Error, ErrorKind, Result};

/// What was given to [`Builder::interrupt`](crate::Builder::interrupt), if anything.
#[derive(Clone, Default)]
pub(crate) struct InterruptCheck(Option<Arc<dyn Fn() -> bool + Send + Sync>>);

impl InterruptCheck {
    pub fn new(is_interrupted: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(is_interrupted)))
    }

    pub fn is_set(&self) -> bool {
        self.0.is_some()
    }

    /// Fails if this thread should stop waiting. `rank` is this rank in the job.
    #[inline]
    pub fn check(&self, rank: usize) -> Result<()> {
        match &self.0 {
            Some(is_interrupted) if is_interrupted() => {
                let message = format!("rank {rank} was interrupted while it waited");
                Err(Error::new(ErrorKind::Aborted, message).with_ranks([rank]))
            }
            _ => Ok(()),
        }
    }
}

impl fmt::Debug for InterruptCheck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("InterruptCheck").field("is_set", &self.is_set()).finish()
    }
}
