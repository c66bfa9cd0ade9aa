//! What each rank writes to the store when it arrives, and what must match between ranks.

use std::time::Duration;

use rankwise_backend::{BackendInfo, Error, ErrorKind, Result};
use rankwise_store::Store;
use serde::{Deserialize, Serialize};

use crate::store::{self, GroupKeys};
use crate::util::hash;
use crate::util::process::Process;

/// The process that has claimed a rank.
#[derive(PartialEq, Serialize, Deserialize)]
pub(crate) struct RankRecord {
    pub process: Process,
    pub hosts_store: bool,
    /// Tells apart two threads of one process that claim the same rank.
    nonce: u64,
}

impl RankRecord {
    pub(super) fn new(process: Process, hosts_store: bool) -> Self {
        Self { process, hosts_store, nonce: hash::nonce() }
    }

    /// Returns `None` if `rank` has not arrived at the rendezvous of `group`.
    pub fn read(store: &dyn Store, group: &str, rank: usize) -> Result<Option<Self>> {
        store::read(store, &GroupKeys(group).rank_record(rank))
    }
}

/// How one rank is configured.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Setup {
    job_rank: usize,
    size: usize,
    /// The backend's name and version.
    summary: String,
    /// The operations that the backend implements itself. Ranks must compose the others alike.
    ops: Vec<String>,
    /// A hash of their element types and reductions, of the extensions, and of the same below any layer.
    capabilities: u64,
    heartbeat_timeout: Duration,
    /// The library's path is shown in an error, but may differ between machines.
    library: Option<String>,
    /// It may differ between ranks.
    pub(super) placement: Option<Placement>,
}

/// What decides between `shm` and `tcp`, for a rank whose backend is `shm` so far.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Placement {
    pub is_backend_named: bool,
    /// Equal on ranks that can share memory, or `None` if it is unknown.
    pub memory_scope: Option<String>,
}

impl Setup {
    pub fn new(
        job_rank: usize,
        size: usize,
        backend: &BackendInfo,
        heartbeat_timeout: Duration,
        placement: Option<Placement>,
    ) -> Self {
        let mut backend = backend.clone();
        let library = backend.library.take().map(|path| path.display().to_string());
        Self {
            job_rank,
            size,
            summary: backend.to_string(),
            ops: backend.ops().map(|op| op.to_string()).collect(),
            capabilities: backend.hash(),
            heartbeat_timeout,
            library,
            placement,
        }
    }

    /// The set-up of a newcomer, once it has a place in a group.
    pub fn placed_at(self, job_rank: usize, size: usize) -> Self {
        Self { job_rank, size, ..self }
    }

    /// The reason why this rank cannot be in a group with `first`, if there is one.
    pub fn conflict_with(&self, first: &Self) -> Option<Error> {
        let both_ranks = [first.job_rank, self.job_rank];
        if first.heartbeat_timeout != self.heartbeat_timeout {
            let message = format!(
                "rank {} has a heartbeat timeout of {:?}, but rank {} has {:?}; give all the same",
                first.job_rank, first.heartbeat_timeout, self.job_rank, self.heartbeat_timeout
            );
            return Some(Error::new(ErrorKind::InvalidConfig, message).with_ranks(both_ranks));
        }
        let is_summary_equal = first.size == self.size && first.summary == self.summary;
        if is_summary_equal && first.ops == self.ops {
            if first.capabilities == self.capabilities {
                return None;
            }
            let message = format!(
                "the ranks are set up differently: {}, and {}, but with other capabilities or \
                 extensions; compare what `rankwise doctor` says on each",
                first.describe(false),
                self.describe(false)
            );
            return Some(Error::new(ErrorKind::Mismatch, message).with_ranks(both_ranks));
        }
        let message = format!(
            "the ranks are set up differently: {}, but {}",
            first.describe(is_summary_equal),
            self.describe(is_summary_equal)
        );
        Some(Error::new(ErrorKind::Mismatch, message).with_ranks(both_ranks))
    }

    fn describe(&self, with_ops: bool) -> String {
        let mut text =
            format!("rank {} has {} ranks on {}", self.job_rank, self.size, self.summary);
        if self.placement.as_ref().is_some_and(|placement| !placement.is_backend_named) {
            text += " or tcp, since it has named no backend";
        }
        if let Some(library) = &self.library {
            text += &format!(" from {library}");
        }
        if with_ops {
            text += &format!(" with {:?}", self.ops);
        }
        text
    }
}
