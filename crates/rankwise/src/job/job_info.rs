//! The facts about a job that are fixed when a rank joins it, or it grows.

use std::sync::Arc;

use rankwise_store::Store;
use serde::{Deserialize, Serialize};

use super::PyTorchStore;
use crate::util::process::Process;

/// Describes one *generation* of a job: the group that a builder or `grow` has made, and all that derives
/// from it. The rest of this crate sees only one generation at a time, and calls that the job.
#[derive(Debug)]
pub(crate) struct JobInfo {
    pub store: Arc<dyn Store>,
    pub store_identity: StoreIdentity,
    pub origin: JobOrigin,
    /// The name of the generation's first group, which is unique in the store.
    pub name: String,
    /// This process's job rank, which is the same in all generations.
    pub rank: usize,
    /// The job ranks of that group's members. After a `grow` they may have gaps, and any order.
    pub ranks: Vec<usize>,
    /// Rank 0's process, if the store lives in it and so ends with it.
    pub store_host: Option<Process>,
    /// Set if the other ranks are PyTorch's. `store` is then private to this rank, and no monitor runs.
    pub pytorch: Option<PyTorchStore>,
}

impl JobInfo {
    pub fn size(&self) -> usize {
        self.ranks.len()
    }

    /// This process's rank in the generation's first group.
    pub fn position(&self) -> usize {
        self.ranks.iter().take_while(|&&rank| rank != self.rank).count()
    }
}

/// What all generations of a job have in common.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct JobOrigin {
    /// The name that the builder was given.
    pub given_name: String,
    /// The name of the group that the builder made, which is unique in the store.
    pub root: String,
    /// That group's size.
    pub size: usize,
    /// A random number, which tells this job's dumps from those of an earlier run.
    pub id: u64,
}

/// Tells whether two jobs of this process were built from the same store.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum StoreIdentity {
    /// The store that the launcher's environment variables name.
    FromEnvironment,
    /// A store that the application passed in, by its address in memory.
    Given(usize),
}
