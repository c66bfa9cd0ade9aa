//! The job's event log. Each entry is written once, so all ranks see the same events in one order.

use rankwise_backend::Result;
use serde::{Deserialize, Serialize};

use crate::job::JobState;
use crate::store::{self, WireError};

/// Ranks here are ranks of the job, and groups are given by name.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum JobEvent {
    RankLost(LostRank),
    /// Rank 0 has finished, and the store will end with its process.
    StoreHostLeft,
    /// Starts a diagnosis round.
    DiagnosisRequest(DiagnosisRequest),
    /// A group that had failed already was aborted or is being shrunk, so its links now fail too.
    LinksFailed {
        group: String,
        error: WireError,
    },
    /// Ends the diagnosis round of a group that is only slow.
    Warning {
        group: String,
        text: String,
    },
    /// Ends the diagnosis round of a group that has failed. All of `groups` fail with `error`.
    RootCause {
        groups: Vec<String>,
        error: WireError,
        /// It is part of this event, so that no rank can begin to shrink before it knows.
        cut_off: Option<LostRank>,
        /// The ranks that are probably dead; see `vanished.rs`.
        vanished: Vec<usize>,
    },
    /// Starts an abort round.
    AbortRequest {
        coordinator: usize,
    },
    /// Ends an abort round.
    AbortsAllowed,
}

/// A rank that has died, frozen or been cut off.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct LostRank {
    pub rank: usize,
    /// A sentence on what happened to it.
    pub how: String,
}

/// Asks every rank for a report on its groups.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct DiagnosisRequest {
    pub group: String,
    /// The rank that asks, and that reads the reports.
    pub coordinator: usize,
    /// The error that the coordinator met. It is `None` if the group is only slow.
    pub symptom: Option<WireError>,
}

pub(super) struct LogEntry {
    pub number: u64,
    pub event: JobEvent,
}

/// One rank's position in the log.
pub(super) struct EventLog<'a> {
    job: &'a JobState,
    next_number: u64,
}

impl<'a> EventLog<'a> {
    pub fn new(job: &'a JobState) -> Self {
        Self { job, next_number: 0 }
    }

    pub fn read_next(&mut self) -> Result<Option<LogEntry>> {
        let number = self.next_number;
        let Some(event) = store::read(self.job.monitors_store(), &self.job.keys().event(number))?
        else {
            return Ok(None);
        };
        self.next_number += 1;
        Ok(Some(LogEntry { number, event }))
    }

    /// Appends `event`, unless the log has an entry that this rank has not read. Either way, the next
    /// [`read_next`](Self::read_next) returns whichever event got that place.
    pub fn try_append(&self, event: &JobEvent) -> Result<()> {
        store::propose(self.job.monitors_store(), &self.job.keys().event(self.next_number), event)?;
        Ok(())
    }

    /// Deletes the log, and the answers to its requests.
    pub fn delete_all(job: &JobState) -> Result<()> {
        let mut log = EventLog::new(job);
        while let Some(LogEntry { number, event }) = log.read_next()? {
            if matches!(event, JobEvent::DiagnosisRequest(_) | JobEvent::AbortRequest { .. }) {
                for &rank in &job.info.ranks {
                    job.monitors_store().delete(&job.keys().answer(number, rank))?;
                }
            }
            job.monitors_store().delete(&job.keys().event(number))?;
        }
        Ok(())
    }
}
