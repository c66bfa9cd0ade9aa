//! Starts a generation of a job, once its ranks have met: its monitor, and then its first group.

use std::sync::Arc;

use rankwise_backend::Result;

use super::backend_choice::ChosenBackend;
use crate::config::Settings;
use crate::engine::{
    BackendRequest, CommConfig, DeferredLaunches, OwnedComm, SharedContext, VoidResults,
};
use crate::group::GroupHandle;
use crate::job::{JobInfo, JobState};
use crate::memory::Device;
use crate::monitor::{MonitorGuard, close_groups_at_exit};
use crate::op::CallOptions;
use crate::state::{Ancestry, GroupRegistry, Lifecycle};

/// What the ranks of a new generation have settled.
pub(super) struct GenerationConfig {
    pub job: JobInfo,
    pub settings: Settings,
    pub device: Device,
    pub request: BackendRequest,
    pub chosen: ChosenBackend,
}

/// A generation whose monitor runs, so that a rank that dies while its group connects is noticed.
pub(super) struct Generation {
    /// The communicator of all its ranks, which has yet to connect. It is dropped before the monitor stops.
    pub comm: Arc<OwnedComm>,
    monitor_guard: Arc<MonitorGuard>,
}

impl Generation {
    pub fn start(config: GenerationConfig) -> Result<Self> {
        let GenerationConfig { job, settings, device, request, chosen } = config;
        let comm_config = CommConfig {
            name: job.name.clone(),
            rank: job.position(),
            members: job.ranks.clone(),
            ancestry: Ancestry::default(),
            launch_order: Arc::default(),
            lifecycle: Lifecycle::new(),
        };
        let registry = Arc::new(GroupRegistry::new(Arc::new(JobState::new(job, settings))));
        let monitor_guard = Arc::new(MonitorGuard::start(&registry)?);
        let context = Arc::new(SharedContext {
            backend: chosen.backend,
            backend_info: chosen.info,
            hints: chosen.hints,
            request,
            device,
            registry,
            deferred_launches: DeferredLaunches::default(),
            void_results: VoidResults::default(),
            other_devices: Arc::default(),
        });
        Ok(Self { comm: OwnedComm::new(&context, comm_config)?, monitor_guard })
    }

    /// Call this once the communicator has connected.
    pub fn into_group(self, options: CallOptions) -> GroupHandle {
        let info = &self.comm.state.info;
        let backend = &self.comm.context.backend_info;
        tracing::info!(
            "rank {} of {} joined {:?} on {}, {backend}",
            info.rank,
            info.size(),
            info.name,
            info.device
        );
        close_groups_at_exit(backend);
        GroupHandle::new(self.comm, options, Some(self.monitor_guard))
    }
}
