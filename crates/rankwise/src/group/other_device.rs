//! Groups and links of a job's ranks on a second device, such as a GPU beside a group on the host.

use std::sync::Arc;

use rankwise_backend::{AnyBackend, CommBackend, Init, Result};

use super::derive::ChildConfig;
use super::{GroupHandle, Link, ProcessGroup};
use crate::memory::Device;
use crate::monitor::close_groups_at_exit;

/// # Another device
///
/// What these make belongs to this group's job: it has the job's ranks and monitor, and this handle's timeout.
/// `backend` must work on `device`, and gets only the hints in `RANKWISE_HINTS`.
impl<B: CommBackend> ProcessGroup<B> {
    /// Makes a group of the same ranks, for buffers on `device`. All members call this.
    ///
    /// The groups that a job makes in this way with one backend and device share a launch order, as
    /// subgroups do. So a job can begin on the host, and use a GPU only in the groups that need one.
    #[track_caller]
    pub fn on_device(&self, device: &Device, backend: &AnyBackend) -> Result<ProcessGroup> {
        self.handle.on_device(device, backend).map(ProcessGroup::new)
    }

    /// Like [`link`](Self::link), for buffers on `device`. Later calls with this kind of device return the
    /// same link, with the stream of the device that they give.
    #[track_caller]
    pub fn link_on_device(
        &self,
        peer: usize,
        device: &Device,
        backend: &AnyBackend,
    ) -> Result<Link> {
        Link::on_device(&self.handle, peer, device, backend)
    }
}

impl GroupHandle {
    #[track_caller]
    fn on_device(&self, device: &Device, backend: &AnyBackend) -> Result<Self> {
        let call = self.options.call();
        let add_context = |error| call.add_context("on_device", error);
        self.check_not_pytorch_job().map_err(add_context)?;
        self.check_not_ended()?;
        let other = self.comm.context.on_device(device, backend).map_err(add_context)?;
        let config = ChildConfig {
            call_text: &call.describe("on_device"),
            name: device.id().kind(),
            ranks: &Vec::from_iter(0..self.comm.rank_info.size),
            context: &other.context,
            launch_order: Arc::clone(&other.launch_order),
        };
        let create = |init: &Init<'_>| other.context.backend.create(init);
        let child = self.derive_on(config, device, &create)?;
        close_groups_at_exit(&other.context.backend_info);
        Ok(child)
    }
}
