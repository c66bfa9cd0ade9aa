//! [`ProcessGroup`], with the methods that launch no operation.

use std::fmt;
use std::marker::PhantomData;
use std::panic::Location;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use rankwise_backend::{AnyBackend, BackendInfo, CommBackend, Error, Result};

use super::GroupHandle;
use crate::dump::save_dumps;
use crate::memory::Device;
use crate::op::{Label, SourceLine};
use crate::record::GroupDump;

/// One rank's handle to a group of ranks that communicate.
///
/// All ranks must call the same collectives in the same order. Clones are the same group, and
/// share that order.
///
/// On the host a call returns when its work is done. On a device it returns once the work is queued
/// on the handle's stream; [`synchronize`](Self::synchronize) waits for it.
///
/// Dropping the last handle destroys the group, but waits only a few seconds for unfinished work and
/// cannot report an error. [`destroy`](Self::destroy) does both properly.
#[doc(alias = "communicator", alias = "ncclComm_t", alias = "MPI_Comm")]
pub struct ProcessGroup<B: CommBackend = AnyBackend> {
    pub(crate) handle: GroupHandle,
    backend_type: PhantomData<fn() -> B>,
}

impl<B: CommBackend> ProcessGroup<B> {
    pub(crate) fn new(handle: GroupHandle) -> Self {
        Self { handle, backend_type: PhantomData }
    }

    /// This rank, from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        self.handle.comm.rank_info.rank
    }

    /// The number of ranks.
    #[inline]
    #[doc(alias = "world_size")]
    pub fn size(&self) -> usize {
        self.handle.comm.rank_info.size
    }

    /// Each member's rank in the whole job, by its rank in this group. Errors name ranks this way.
    #[doc(alias = "get_process_group_ranks")]
    pub fn members(&self) -> &[usize] {
        &self.handle.comm.state.info.members
    }

    /// The group's name, as errors and dumps show it.
    pub fn name(&self) -> &str {
        &self.handle.comm.state.info.name
    }

    /// The device that buffers must be on, with this handle's stream.
    pub fn device(&self) -> &Device {
        &self.handle.options.device
    }

    /// The backend in use.
    pub fn backend_info(&self) -> &BackendInfo {
        &self.handle.comm.context.backend_info
    }

    /// A handle whose calls have another timeout, or none.
    #[must_use]
    pub fn with_timeout(&self, timeout: impl Into<Option<Duration>>) -> Self {
        let mut group = self.clone();
        group.handle.options.timeout = timeout.into();
        group
    }

    /// A handle whose calls carry `label` in errors and dumps. It may differ between ranks, and replaces
    /// any unchecked label that this handle has.
    #[must_use]
    pub fn with_label(&self, label: impl Into<Arc<str>>) -> Self {
        let mut group = self.clone();
        group.handle.options.label =
            Some(Label::unchecked(label.into(), self.handle.options.label.as_ref()));
        group
    }

    /// Like [`with_label`](Self::with_label), but the ranks of a call must all give it the same label,
    /// or they get [`Mismatch`](crate::ErrorKind::Mismatch). That tells apart calls of one type and size.
    ///
    /// ```
    /// use rankwise::{Device, ErrorKind, ReduceOp};
    ///
    /// let result = rankwise::local(2, |_| Ok(Device::host()), |group| {
    ///     let name = ["loss", "grad_norm"][group.rank()];
    ///     group.with_checked_label(name).all_reduce(&mut [1.0_f32], ReduceOp::Sum)
    /// });
    /// assert_eq!(result.unwrap_err().kind(), ErrorKind::Mismatch);
    /// ```
    #[must_use]
    pub fn with_checked_label(&self, label: impl Into<Arc<str>>) -> Self {
        let mut group = self.clone();
        group.handle.options.label =
            Some(Label::checked(label.into(), self.handle.options.label.as_ref()));
        group
    }

    /// For rankwise's other crates; no part of the API. It adds to this handle's checked label.
    #[doc(hidden)]
    #[must_use]
    pub fn __with_checked_detail(&self, detail: &str) -> Self {
        let mut group = self.clone();
        group.handle.options.add_checked_detail(detail);
        group
    }

    /// For rankwise's other crates; no part of the API. It puts `method` and the call's source line before
    /// the message of `error`.
    #[doc(hidden)]
    #[track_caller]
    pub fn __add_context(&self, method: &str, error: Error) -> Error {
        self.handle.options.call().add_context(method, error)
    }

    /// For rankwise's other crates; no part of the API. It is the number of collectives that have been called
    /// or started on any handle of the group.
    #[doc(hidden)]
    pub fn __issued_collectives(&self) -> u64 {
        self.handle.comm.issued_collectives.load(Ordering::Relaxed)
    }

    /// For rankwise's other crates; no part of the API. It numbers steps that involve no communication, from 1
    /// after each collective.
    #[doc(hidden)]
    pub fn __next_local_step(&self) -> u64 {
        self.handle.owner.next_local_step(self.__issued_collectives())
    }

    /// A handle on which [`PreMulSum`](crate::ReduceOp::PreMulSum) multiplies this rank's input by
    /// `factor`. It is 1 by default, and may differ between ranks. A group that derives from this handle
    /// has it too.
    ///
    /// ```
    /// use rankwise::{Device, ReduceOp};
    ///
    /// rankwise::local(2, |_| Ok(Device::host()), |group| {
    ///     let weight = [0.25, 0.75][group.rank()];
    ///     let mut loss = [4.0_f32, 8.0][group.rank()];
    ///     group.with_premul_factor(weight).all_reduce(&mut loss, ReduceOp::PreMulSum)?;
    ///     assert_eq!(loss, 7.0);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), rankwise::Error>(())
    /// ```
    #[must_use]
    pub fn with_premul_factor(&self, factor: f64) -> Self {
        let mut group = self.clone();
        group.handle.options.premul_factor = factor;
        group
    }

    /// A handle whose calls are attributed to `location`, for libraries that call on a user's behalf.
    #[must_use]
    pub fn with_location(&self, location: &'static Location<'static>) -> Self {
        let mut group = self.clone();
        group.handle.options.location = Some(location.into());
        group
    }

    /// A handle whose calls are attributed to this one's caller, unless it has a location already.
    #[must_use]
    #[track_caller]
    pub fn with_caller_location(&self) -> Self {
        let mut group = self.clone();
        group.handle.options.location = Some(self.handle.options.call().location);
        group
    }

    /// Like [`with_location`](Self::with_location), for a binding whose users write in another language.
    ///
    /// Each different `file` and `line` is kept until the process ends.
    #[must_use]
    pub fn with_call_site(&self, file: &str, line: u32) -> Self {
        let mut group = self.clone();
        group.handle.options.location = Some(SourceLine::at_run_time(file, line));
        group
    }

    /// A handle whose calls are ordered on the stream of `device`, which must be the group's device.
    pub fn with_stream(&self, device: &Device) -> Result<Self> {
        self.handle.with_stream(device).map(Self::new)
    }

    /// Blocks until every operation issued so far is complete, and reports any failure.
    pub fn synchronize(&self) -> Result<()> {
        self.handle.synchronize()
    }

    /// Takes this group out of the launch order that it shares with its parent and its siblings. Its
    /// operations may then overlap with theirs on the device, and it outlives their failure. All
    /// members call this.
    ///
    /// Groups that are driven by different threads need it, since no order of theirs would be the same
    /// on all ranks. Their kernels must then fit on the GPU together, or they can deadlock.
    #[doc(alias = "launch_order", alias = "concurrent")]
    pub fn run_apart(&self) -> Result<()> {
        self.handle.leave_shared_order()
    }

    /// Calls `launch`, which queues a captured graph with this group's operations on the handle's
    /// stream. The graph counts as one collective: it has its place in the order, and is held to the
    /// timeout.
    ///
    /// All members replay through this, or none.
    #[track_caller]
    #[doc(alias = "cudaGraphLaunch")]
    pub fn replay<E: fmt::Display>(&self, launch: impl FnOnce() -> Result<(), E>) -> Result<()> {
        self.handle.replay(Box::new(|| launch().map_err(|cause| cause.to_string())))
    }

    /// Reports a failure, without waiting for any operation.
    ///
    /// A stream finishes normally even if its operation was aborted, so call this after copying a
    /// result back from a device.
    #[doc(alias = "ncclCommGetAsyncError")]
    pub fn check(&self) -> Result<()> {
        self.handle.check_health()
    }

    /// Waits for this rank's operations, and closes the group and its links. It may be repeated.
    ///
    /// Groups from [`split`](Self::split) and [`subgroup`](Self::subgroup) live on.
    #[track_caller]
    pub fn destroy(&self) -> Result<()> {
        self.handle.destroy()
    }

    /// Like [`destroy`](Self::destroy), for a rank that is giving up. A peer that still needs this rank gets
    /// an error that has this rank, this line and `reason`. Unlike an [`abort`](Self::abort), it lets the
    /// other peers finish. It does abort the group if started work is not complete within a second.
    #[track_caller]
    pub fn destroy_with_reason(&self, reason: impl fmt::Display) -> Result<()> {
        self.handle.destroy_with_reason(&reason)
    }

    /// Fails the group and its links on every rank: calls that are stuck, and all later ones, return
    /// an error that has this rank, this line and `reason`.
    ///
    /// It waits for no other rank, and any thread may call it.
    #[track_caller]
    pub fn abort(&self, reason: impl fmt::Display) {
        self.handle.abort(&reason);
    }

    /// The group's latest operations and the backend's own state. It works while a call is stuck.
    #[doc(alias = "flight_recorder")]
    pub fn dump(&self) -> GroupDump {
        self.handle.dump()
    }

    /// Writes the dumps of this rank's groups to `RANKWISE_DUMP_DIR`, as a failure does, and returns
    /// the path of this group's.
    pub fn save_dump(&self) -> Result<PathBuf> {
        save_dumps(&self.handle.comm.state)
    }
}

impl<B: CommBackend> Clone for ProcessGroup<B> {
    fn clone(&self) -> Self {
        Self::new(self.handle.clone())
    }
}

impl<B: CommBackend> fmt::Debug for ProcessGroup<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.handle.fmt(f)
    }
}
