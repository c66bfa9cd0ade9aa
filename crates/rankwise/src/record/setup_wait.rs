//! A wait for other ranks that is no operation: forming a group, connecting a link, or shrinking.
//!
//! The flight recorder does not hold these. So this is how they get into dumps, and get a warning.

use std::collections::BTreeSet;
use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use rankwise_backend::RankList;
use rankwise_util::Stopwatch;

use super::SetupWaitDump;
use crate::config::timeouts::{MAX_WATCHDOG_GAP, WARN_AFTER, WATCHDOG_PERIOD};
use crate::util::log;
use crate::util::poller::{Polled, WATCHDOG};

#[derive(Debug, Default)]
pub(crate) struct SetupWait {
    /// Such as `subgroup at main.rs:9 for group "world/[0,1]"`. A link has none before its first
    /// transfer, since no call is waiting for it until then.
    call: OnceLock<String>,
    /// The ranks of the job that were missing when the waiter last looked. It looks at one at a time.
    missing: Mutex<BTreeSet<usize>>,
    has_ended: AtomicBool,
}

impl SetupWait {
    /// Notes that `call` is waiting from now on. Like an operation, it gets a warning only if it has a
    /// `timeout`.
    pub fn begin(self: &Arc<Self>, own_rank: usize, call: String, timeout: Option<Duration>) {
        let is_first = self.call.set(call).is_ok();
        if is_first && timeout.is_some() && !self.has_ended() {
            let stopwatch = Stopwatch::new(MAX_WATCHDOG_GAP);
            // The wait can do without its warning if no thread can be started.
            let _ = WATCHDOG.add(Box::new(Warning { wait: Arc::clone(self), own_rank, stopwatch }));
        }
    }

    pub fn set_missing(&self, rank: usize, is_missing: bool) {
        let mut missing = self.missing.lock();
        if is_missing {
            missing.insert(rank);
        } else {
            missing.remove(&rank);
        }
    }

    pub fn clear_missing(&self) {
        self.missing.lock().clear();
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended.load(Ordering::Relaxed)
    }

    /// Returns `None` if no call is waiting yet.
    pub fn dump(&self) -> Option<SetupWaitDump> {
        let call = self.call.get()?.clone();
        let missing = Vec::from_iter(self.missing.lock().iter().copied());
        Some(SetupWaitDump { call, missing })
    }
}

/// The waiter holds this. Dropping it ends the wait.
#[derive(Debug, Default)]
pub(crate) struct SetupWaitGuard {
    pub wait: Arc<SetupWait>,
}

impl Drop for SetupWaitGuard {
    fn drop(&mut self) {
        self.wait.has_ended.store(true, Ordering::Relaxed);
    }
}

/// The watchdog thread warns, since the waiter itself may be blocked in the store or the backend.
struct Warning {
    wait: Arc<SetupWait>,
    own_rank: usize,
    stopwatch: Stopwatch,
}

impl Polled for Warning {
    fn poll(&mut self) -> ControlFlow<()> {
        if self.wait.has_ended() {
            return ControlFlow::Break(());
        }
        if self.stopwatch.read() < WARN_AFTER {
            return ControlFlow::Continue(());
        }
        let Some(SetupWaitDump { call, missing }) = self.wait.dump() else {
            return ControlFlow::Break(());
        };
        let mut message = format!("{call} has been waiting for {WARN_AFTER:?}");
        if !missing.is_empty() {
            message += &format!("; no matching call from {}", RankList(&missing));
        }
        log::warn(self.own_rank, message);
        ControlFlow::Break(())
    }

    fn pause(&self) -> Duration {
        WATCHDOG_PERIOD
    }
}
