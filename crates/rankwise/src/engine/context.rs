//! What all groups and links of one job share on one rank.

use std::sync::Arc;

use rankwise_backend::{AnyBackend, BackendInfo};

use super::VoidResults;
use crate::job::JobState;
use crate::memory::Device;
use crate::state::GroupRegistry;

/// What a builder was told about the backend. Each generation of a job chooses from it again.
#[derive(Clone)]
pub(crate) struct BackendRequest {
    pub backend: AnyBackend,
    /// Without those of `RANKWISE_HINTS`.
    pub hints: Vec<(String, String)>,
}

pub(crate) struct SharedContext {
    pub backend: AnyBackend,
    pub backend_info: BackendInfo,
    pub hints: Vec<(String, String)>,
    pub request: BackendRequest,
    /// The device that the first group was built with.
    pub device: Device,
    pub registry: Arc<GroupRegistry>,
    pub deferred_launches: DeferredLaunches,
    pub void_results: VoidResults,
}

impl SharedContext {
    pub fn job(&self) -> &Arc<JobState> {
        &self.registry.job
    }
}

/// Counts the device operations that background threads have yet to launch. Only a link that is
/// connecting, or working through what was issued meanwhile, has any.
#[derive(Debug, Default)]
pub(crate) struct DeferredLaunches {
    /// Each deferred launch holds a clone, so the reference count is the counter.
    tokens: Arc<()>,
}

/// Counts as one deferred launch until it is dropped.
pub(crate) struct DeferredLaunch {
    _token: Arc<()>,
}

impl DeferredLaunches {
    pub fn add(&self) -> DeferredLaunch {
        DeferredLaunch { _token: Arc::clone(&self.tokens) }
    }

    pub fn is_empty(&self) -> bool {
        Arc::strong_count(&self.tokens) == 1
    }
}
