//! What a job's groups and links on one device share on one rank.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rankwise_backend::{AnyBackend, BackendInfo, CommBackend, Result};

use super::{LaunchOrder, VoidResults};
use crate::config::resolve_hints;
use crate::job::JobState;
use crate::memory::Device;
use crate::state::GroupRegistry;
use crate::util::error::invalid_config;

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
    /// The device that the first of these groups was made with.
    pub device: Device,
    pub registry: Arc<GroupRegistry>,
    pub deferred_launches: DeferredLaunches,
    pub void_results: VoidResults,
    /// All contexts of the job share this.
    pub other_devices: Arc<OtherDevices>,
}

/// The contexts that a job has besides that of its first group. Their groups and links keep them alive.
#[derive(Default)]
pub(crate) struct OtherDevices(Mutex<Vec<KnownDevice>>);

struct KnownDevice {
    context: Weak<SharedContext>,
    launch_order: Weak<LaunchOrder>,
}

/// What a new group on another device shares with the job's earlier ones there.
pub(crate) struct OtherDevice {
    pub context: Arc<SharedContext>,
    pub launch_order: Arc<LaunchOrder>,
}

/// Fails unless `backend` works on the memory of `device`.
pub(crate) fn check_device_kind(backend: &BackendInfo, device: &Device) -> Result<()> {
    let device = device.id();
    if backend.device_kind == device.kind() {
        return Ok(());
    }
    Err(invalid_config(format!(
        "the {} backend works on {} memory, but the group is on {device}; choose another \
         device or backend (a builder's choice overrides RANKWISE_BACKEND)",
        backend.name, backend.device_kind
    )))
}

impl SharedContext {
    pub fn job(&self) -> &Arc<JobState> {
        &self.registry.job
    }

    /// The job's context for `backend` on `device`. The first call makes it.
    pub fn on_device(&self, device: &Device, backend: &AnyBackend) -> Result<OtherDevice> {
        let backend_info = backend.info();
        check_device_kind(&backend_info, device)?;
        let mut known_devices = self.other_devices.0.lock();
        known_devices.retain(|known| known.context.strong_count() > 0);
        for known in known_devices.iter_mut() {
            if let Some(context) = known.context.upgrade()
                && context.device.id() == device.id()
                && context.backend_info == backend_info
            {
                let in_use = known.launch_order.upgrade().inspect(|order| order.mark_shared());
                let launch_order = in_use.unwrap_or_default();
                known.launch_order = Arc::downgrade(&launch_order);
                return Ok(OtherDevice { context, launch_order });
            }
        }
        let context = Arc::new(Self {
            backend: backend.clone(),
            hints: resolve_hints(&backend_info, &[])?,
            backend_info,
            request: BackendRequest { backend: backend.clone(), hints: Vec::new() },
            device: device.clone(),
            registry: Arc::clone(&self.registry),
            deferred_launches: DeferredLaunches::default(),
            void_results: VoidResults::default(),
            other_devices: Arc::clone(&self.other_devices),
        });
        let launch_order = Arc::default();
        known_devices.push(KnownDevice {
            context: Arc::downgrade(&context),
            launch_order: Arc::downgrade(&launch_order),
        });
        Ok(OtherDevice { context, launch_order })
    }
}

/// Counts the device operations that background threads have yet to launch. They come from a link that is
/// connecting, from a started `_bytes` form, and from what was issued behind either.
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
