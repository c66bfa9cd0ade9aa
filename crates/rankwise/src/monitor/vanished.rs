//! Declares a rank lost long before its heartbeat timeout, when a backend has lost it too.
//!
//! A diagnosis round names such a rank after a short silence. Leaving it out of the job cannot be undone, so
//! it is first watched for longer, and any sign of life clears it. All ranks watch, since the round's
//! coordinator may exit as soon as it has its error.

use rankwise_backend::Result;
use rankwise_util::Stopwatch;

use super::event_log::LostRank;
use super::heartbeat::LatestHeartbeat;
use crate::config::timeouts::VANISHED_RANK_TIMEOUT;
use crate::job::JobState;

struct Suspect {
    rank: usize,
    /// The number of the diagnosis request that it has not answered.
    request: u64,
    heartbeat: LatestHeartbeat,
    /// It has run since that request.
    silence: Stopwatch,
}

#[derive(Default)]
pub(super) struct VanishedRanks(Vec<Suspect>);

impl VanishedRanks {
    pub fn watch(&mut self, job: &JobState, rank: usize, request: u64, silence: Stopwatch) {
        // If the store fails now, the heartbeat timeout still finds the rank.
        if let Ok(heartbeat) = LatestHeartbeat::read(job, rank)
            && !heartbeat.has_left()
        {
            self.0.push(Suspect { rank, request, heartbeat, silence });
        }
    }

    /// The loss that this rank should append to the event log, if any.
    pub fn unannounced_loss(&mut self, job: &JobState) -> Result<Option<LostRank>> {
        // A rank that the others have declared lost must not declare them lost in turn.
        self.0.retain(|suspect| !job.is_lost(suspect.rank) && !job.is_lost(job.info.rank));
        let timeout = job.poll_rate().scale(VANISHED_RANK_TIMEOUT);
        while let Some(index) = self.0.iter_mut().position(|one| one.silence.read() >= timeout) {
            let Suspect { rank, request, heartbeat, .. } = &self.0[index];
            let answer = job.monitors_store().get(&job.keys().answer(*request, *rank))?;
            if answer.is_none() && LatestHeartbeat::read(job, *rank)? == *heartbeat {
                let how = "a peer's connection to it has ended, and it is silent in the store too";
                return Ok(Some(LostRank { rank: *rank, how: how.to_owned() }));
            }
            self.0.swap_remove(index);
        }
        Ok(None)
    }
}
