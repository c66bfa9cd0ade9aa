//! What one rank knows about its job. The monitor thread writes most of it, and groups read it.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rankwise_backend::{Error, ErrorKind, Result};
use rankwise_store::Store;
use rankwise_util::log_thread;

use super::job_info::{JobInfo, StoreIdentity};
use super::watched_store::{MonitorStop, WatchedStore};
use crate::config::timeouts::{LEAVE_TIMEOUT, LOG_FLUSH_TIMEOUT, ROOT_CAUSE_TIMEOUT};
use crate::config::{PollRate, Settings};
use crate::store::JobKeys;
use crate::util::clock;
use crate::util::wait_flag::WaitFlag;

#[derive(Debug)]
struct RecentFailure {
    root_cause: Error,
    ticks: u64,
}

#[derive(Debug)]
pub(crate) struct JobState {
    pub info: JobInfo,
    pub settings: Settings,
    /// The ranks that have died or frozen, each with a sentence on what happened to it.
    lost_ranks: Mutex<BTreeMap<usize, String>>,
    /// The latest failure of any of this rank's groups.
    recent_failure: Mutex<Option<RecentFailure>>,
    /// The failures that the monitor has yet to announce for the links of each of these groups.
    link_failures: Mutex<BTreeMap<String, Error>>,
    /// Cuts the monitor's pause short.
    pub monitor_wakeup: WaitFlag,
    watched_store: WatchedStore,
    /// When the application last learnt of a failure of any group, in the ticks of the flight recorders.
    pub last_reported_failure: AtomicU64,
    /// Set once a wait for dumps has timed out, so that other groups do not wait in turn.
    pub is_disk_stuck: AtomicBool,
    has_store_host_left: AtomicBool,
    is_leaving: AtomicBool,
    has_left: WaitFlag,
}

impl JobState {
    pub fn new(info: JobInfo, settings: Settings) -> Self {
        let watched_store = WatchedStore {
            store: Arc::clone(&info.store),
            monitor_stop: OnceLock::new(),
            monitor_timeout: settings.poll_rate.scale(ROOT_CAUSE_TIMEOUT),
        };
        Self {
            info,
            settings,
            lost_ranks: Mutex::default(),
            recent_failure: Mutex::default(),
            link_failures: Mutex::default(),
            monitor_wakeup: WaitFlag::default(),
            watched_store,
            last_reported_failure: AtomicU64::new(0),
            is_disk_stuck: AtomicBool::new(false),
            has_store_host_left: AtomicBool::new(false),
            is_leaving: AtomicBool::new(false),
            has_left: WaitFlag::default(),
        }
    }

    /// Its requests fail as soon as the monitor has found that the store has failed.
    pub fn store(&self) -> &dyn Store {
        &self.watched_store
    }

    /// For the monitor's thread. If a request blocks for ever, the watchdog fails the job without it.
    pub fn monitors_store(&self) -> &dyn Store {
        &*self.info.store
    }

    pub fn keys(&self) -> JobKeys<'_> {
        JobKeys(&self.info.name)
    }

    pub fn poll_rate(&self) -> PollRate {
        self.settings.poll_rate
    }

    /// Whether both are the same rank of one launch, as when a program calls `from_env` twice.
    pub fn is_same_rank_as(&self, other: &Self) -> bool {
        self.is_rank(other.info.store_identity, other.info.rank, other.info.origin.size)
    }

    pub fn is_rank(&self, store: StoreIdentity, rank: usize, size: usize) -> bool {
        self.info.store_identity == store && self.info.rank == rank && self.info.origin.size == size
    }

    pub fn mark_lost(&self, rank: usize, how: String) {
        self.lost_ranks.lock().entry(rank).or_insert(how);
    }

    pub fn is_lost(&self, rank: usize) -> bool {
        self.lost_ranks.lock().contains_key(&rank)
    }

    pub fn lost_count(&self) -> usize {
        self.lost_ranks.lock().len()
    }

    /// Fails if any of `members` is lost, with an error that names all who are.
    pub fn check_none_lost(&self, members: &[usize]) -> Result<()> {
        let mut ranks = Vec::new();
        let mut sentences = Vec::new();
        for (&rank, how) in &*self.lost_ranks.lock() {
            if members.contains(&rank) {
                ranks.push(rank);
                sentences.push(format!("rank {rank} is lost: {how}"));
            }
        }
        if ranks.is_empty() {
            return Ok(());
        }
        Err(Error::new(ErrorKind::PeerLost, sentences.join("; ")).with_ranks(ranks))
    }

    /// Fails if the application wants this thread to stop waiting.
    #[inline]
    pub fn check_interrupt(&self) -> Result<()> {
        self.settings.interrupt.check(self.info.rank)
    }

    pub fn note_failure(&self, root_cause: Error) {
        *self.recent_failure.lock() = Some(RecentFailure { root_cause, ticks: clock::ticks() });
    }

    /// The latest failure of any of this rank's groups, unless it came before `ticks`.
    pub fn failure_since(&self, ticks: u64) -> Option<Error> {
        let recent = self.recent_failure.lock();
        let recent = recent.as_ref().filter(|recent| recent.ticks >= ticks)?;
        Some(recent.root_cause.clone())
    }

    /// Has the links of `group` fail on all ranks, though they have outlived that group's own failure.
    pub fn fail_links_of(&self, group: &str, error: &Error) {
        self.link_failures.lock().insert(group.to_owned(), error.clone());
        self.monitor_wakeup.set();
    }

    /// Forgets the requests of [`fail_links_of`](Self::fail_links_of) that are announced, and returns the
    /// others.
    pub fn unannounced_link_failures(
        &self,
        is_announced: impl Fn(&str) -> bool,
    ) -> BTreeMap<String, Error> {
        let mut failures = self.link_failures.lock();
        failures.retain(|group, _| !is_announced(group));
        failures.clone()
    }

    /// Notes that the monitor has stopped. Only the first call counts.
    pub fn mark_monitor_stopped(&self, store_failure: Option<Error>) {
        let _ = self.watched_store.monitor_stop.set(MonitorStop { store_failure });
    }

    /// If so, no failure is diagnosed any longer, and each rank reports the error that it met itself.
    pub fn has_monitor_stopped(&self) -> bool {
        self.watched_store.monitor_stop.get().is_some()
    }

    pub fn store_failure(&self) -> Option<&Error> {
        self.watched_store.failure()
    }

    pub fn mark_store_host_left(&self) {
        self.has_store_host_left.store(true, Ordering::Relaxed);
    }

    /// If so, the store may end at any time, and that is no failure.
    pub fn has_store_host_left(&self) -> bool {
        self.has_store_host_left.load(Ordering::Relaxed)
    }

    /// Asks the monitor to tell the other ranks that this one has finished, and then to stop.
    pub fn start_leaving(&self) {
        self.is_leaving.store(true, Ordering::Release);
        self.monitor_wakeup.set();
    }

    pub fn is_leaving(&self) -> bool {
        self.is_leaving.load(Ordering::Acquire)
    }

    pub fn mark_left(&self) {
        self.has_left.set();
    }

    pub fn wait_until_left(&self) {
        self.has_left.wait(self.poll_rate().scale(LEAVE_TIMEOUT));
        // The process may exit next, and its last warnings should not be lost.
        log_thread::flush(LOG_FLUSH_TIMEOUT);
    }
}
