//! Each rank keeps raising a number in the store, and replaces it with a mark when it leaves the job.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use rankwise_backend::Result;

use super::silence::Silence;
use crate::config::timeouts::{HEARTBEATS_PER_TIMEOUT, MAX_HEARTBEAT_PERIOD};
use crate::job::JobState;
use crate::store::GroupKeys;
use crate::util::hash;

const LEFT_MARK: &[u8] = b"left";

/// What the store holds for one rank.
#[derive(Debug, Default, PartialEq)]
pub(super) struct LatestHeartbeat(Option<Vec<u8>>);

impl LatestHeartbeat {
    pub fn read(job: &JobState, rank: usize) -> Result<Self> {
        job.monitors_store().get(&job.keys().heartbeat(rank)).map(Self)
    }

    /// Sends a heartbeat for `rank`, unless it has sent one itself since this was read.
    pub fn renew_for(&self, job: &JobState, rank: usize) -> Result<()> {
        let latest = self.0.as_deref().unwrap_or_default();
        let renewed = format!("held {}", hash::nonce());
        job.monitors_store().compare_set(
            &job.keys().heartbeat(rank),
            latest,
            renewed.as_bytes(),
        )?;
        Ok(())
    }

    /// Whether the rank has left the job in good order.
    pub fn has_left(&self) -> bool {
        self.0.as_deref() == Some(LEFT_MARK)
    }
}

/// Whether `rank` has left the job in good order. Any thread but the monitor may call this.
pub(crate) fn has_left_job(job: &JobState, rank: usize) -> Result<bool> {
    Ok(LatestHeartbeat(job.store().get(&job.keys().heartbeat(rank))?).has_left())
}

/// This rank's heartbeat.
pub(super) struct Heartbeat<'a> {
    job: &'a JobState,
    count: u64,
    last_sent: Option<Instant>,
    has_left: bool,
    /// For how long the store has not answered the monitor. The watchdog thread checks it.
    store_silence: Arc<Mutex<Silence>>,
}

impl<'a> Heartbeat<'a> {
    pub fn new(job: &'a JobState, store_silence: Arc<Mutex<Silence>>) -> Self {
        Self { job, count: 0, last_sent: None, has_left: false, store_silence }
    }

    /// Shows the other ranks that this one is alive, and the watchdog that the store answers.
    ///
    /// Every tick calls this, and so does each pass of a loop whose length grows with the job. It
    /// writes to the store only when a heartbeat is due.
    pub fn keep_alive(&mut self) -> Result<()> {
        self.store_silence.lock().reset();
        let timeout = self.job.settings.heartbeat_timeout;
        let period = MAX_HEARTBEAT_PERIOD.min(timeout / HEARTBEATS_PER_TIMEOUT);
        if self.has_left || self.last_sent.is_some_and(|last_sent| last_sent.elapsed() < period) {
            return Ok(());
        }
        self.last_sent = Some(Instant::now());
        if self.is_job_deleted()? {
            self.has_left = true;
            let how = "it was frozen or cut off, and the other ranks have gone on without it";
            self.job.mark_lost(self.job.info.rank, how.into());
            return Ok(());
        }
        self.count += 1;
        self.write(self.count.to_string().as_bytes())
    }

    /// The last rank to leave deletes the job's keys without waiting for lost ranks. One that was only frozen
    /// then finds no event that says so.
    fn is_job_deleted(&self) -> Result<bool> {
        let key = GroupKeys(&self.job.info.name).rendezvous_result();
        Ok(self.job.monitors_store().get(&key)?.is_none())
    }

    /// Tells the other ranks to expect no more heartbeats.
    pub fn mark_left(&mut self) -> Result<()> {
        self.has_left = true;
        self.write(LEFT_MARK)
    }

    fn write(&self, value: &[u8]) -> Result<()> {
        self.job.monitors_store().set(&self.job.keys().heartbeat(self.job.info.rank), value)
    }
}
