//! The three places where a caller waits for the desync check, which runs on the monitor thread.

use std::time::Instant;

use rankwise_backend::{OpKind, Result};

use super::GroupState;
use crate::config::timeouts::{CALL_LOG_FULL_TIMEOUT, DESYNC_POLL_PERIOD, MISMATCH_GRACE};

impl GroupState {
    /// Waits until all of this rank's calls are known to match the other ranks'. Returns false if that
    /// will never be known, because the rank that hosted the store has finished.
    pub fn wait_until_verified(&self) -> Result<bool> {
        // The peer may not have made its end of a link that is on standby.
        let is_needed = self.call_log.has_desync_check() && !self.lifecycle().is_on_standby();
        let is_verified = || !is_needed || self.call_log.is_fully_verified();
        self.wait_for_desync_check(is_verified);
        self.check_not_ended_unexplained()?;
        match self.job.store_failure() {
            Some(error) => Err(error.clone()),
            None => Ok(is_verified()),
        }
    }

    /// Slows a rank whose call log is nearly full, so that a mismatched call is still in the log when
    /// the check finds it.
    #[cold]
    pub fn wait_for_room_in_call_log(&self) {
        let deadline = Instant::now() + self.job.poll_rate().scale(CALL_LOG_FULL_TIMEOUT);
        self.wait_for_desync_check(|| self.call_log.has_room() || Instant::now() >= deadline);
    }

    /// Call this when the backend has found that two ranks disagree about a collective, before failing
    /// the group. A failed group would refuse the other ranks' calls, and those show who is wrong.
    #[cold]
    pub fn wait_for_other_ranks_calls(&self, kind: OpKind) {
        // A backend that compares calls itself has seen all ranks' calls, except for counts that only
        // two ranks know.
        let is_between_pairs = matches!(
            kind,
            OpKind::AllToAllUneven
                | OpKind::GatherUneven
                | OpKind::ScatterUneven
                | OpKind::Coalesced
        );
        let may_lack_calls = self.call_log.has_desync_check() || is_between_pairs;
        if may_lack_calls && self.info.size() > 2 && !self.has_ended() {
            std::thread::sleep(self.job.poll_rate().scale(MISMATCH_GRACE));
        }
    }

    fn wait_for_desync_check(&self, is_enough: impl Fn() -> bool) {
        if !is_enough() {
            self.job.monitor_wakeup.set();
        }
        while !is_enough() && !self.job.has_monitor_stopped() && !self.has_ended() {
            self.desync_progress.wait_and_clear(DESYNC_POLL_PERIOD);
        }
    }
}
