//! [`Layer`], by which one backend wraps another.

use std::ffi::OsStr;
use std::sync::Arc;

use crate::compose::Complete;
use crate::registry::DEFAULT_BACKEND;
use crate::{
    AnyBackend, AnyComm, BackendInfo, CommBackend, Deadline, DeviceRuntime, Dump, Error, Init,
    Launch, OpKind, RegisteredMemory, Result, Split,
};

/// Code that runs around any backend, to log, check or change what passes. [`Layered`] makes a backend of
/// it.
///
/// Each provided method stands for the [`CommBackend`] method of the same name, under the same rules, and
/// by default forwards to `inner`. That is the wrapped backend with all that can be composed for it. So a
/// layer sees each of the application's operations whole, and may launch others in its place. One that
/// treats some collectives specially has to look for them inside an [`Op::Coalesced`](crate::Op::Coalesced) too.
///
/// ```
/// use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
///
/// use rankwise_backend::{AnyBackend, CommBackend, Init, Launch, Layer, LayerComm, Layered, Result};
///
/// struct Count;
///
/// // SAFETY: it overrides only `launch`, which passes everything on.
/// unsafe impl Layer for Count {
///     const NAME: &str = "count";
///     type State = AtomicU64;
///
///     fn open() -> Result<Self> {
///         Ok(Self)
///     }
///
///     fn new_state(&self, _: &Init<'_>) -> Result<AtomicU64> {
///         Ok(AtomicU64::new(0))
///     }
///
///     unsafe fn launch(
///         &self,
///         inner: &AnyBackend,
///         comm: &LayerComm<AtomicU64>,
///         launch: &Launch<'_>,
///     ) -> Result<()> {
///         comm.state.fetch_add(1, Relaxed);
///         // SAFETY: the launch is passed on unchanged.
///         unsafe { inner.launch(&comm.inner, launch) }
///     }
/// }
///
/// // Operators can now select `count:nccl`.
/// rankwise_backend::export_backend!(Layered<Count>);
/// ```
///
/// # Safety
/// The wrapped backend's `launch` is unsafe, and by default gets each launch unchanged. So unless the layer's
/// `launch` makes up for it:
///
/// - a communicator that it returns comes from `inner`, and has the rank, size and device of its `Init`;
/// - [`info`](Self::info) keeps the kind of device and of native handle, and adds no capability.
pub unsafe trait Layer: Sized + Send + Sync + 'static {
    /// The name that users select it by.
    const NAME: &'static str;

    /// What the layer keeps for each communicator.
    type State: Send + Sync + 'static;

    /// Makes the layer when a backend string selects it.
    fn open() -> Result<Self>;

    /// Makes the state for a communicator, once a create, a split or a shrink has made that.
    fn new_state(&self, init: &Init<'_>) -> Result<Self::State>;

    /// Amends the info, for example with the layer's own hints and extensions. The wrapped backend is
    /// given only the hints that it knows itself. What the result lacks is composed above the layer.
    fn info(&self, inner: BackendInfo) -> BackendInfo {
        inner
    }

    /// See [`CommBackend::device`].
    fn device(&self, inner: &AnyBackend, ordinal: usize) -> Result<Option<Arc<dyn DeviceRuntime>>> {
        inner.device(ordinal)
    }

    /// See [`CommBackend::create`].
    fn create(&self, inner: &AnyBackend, init: &Init<'_>) -> Result<AnyComm> {
        inner.create(init)
    }

    /// See [`CommBackend::split`].
    fn split(
        &self,
        inner: &AnyBackend,
        parent: &LayerComm<Self::State>,
        split: &Split<'_>,
    ) -> Result<Option<AnyComm>> {
        inner.split(&parent.inner, split)
    }

    /// See [`CommBackend::shrink`].
    fn shrink(
        &self,
        inner: &AnyBackend,
        parent: &LayerComm<Self::State>,
        split: &Split<'_>,
    ) -> Result<AnyComm> {
        inner.shrink(&parent.inner, split)
    }

    /// See [`CommBackend::destroy`].
    fn destroy(&self, inner: &AnyBackend, comm: &LayerComm<Self::State>) -> Result<()> {
        inner.destroy(&comm.inner)
    }

    /// See [`CommBackend::abort`].
    fn abort(&self, inner: &AnyBackend, comm: &LayerComm<Self::State>) {
        inner.abort(&comm.inner);
    }

    /// See [`CommBackend::dump`].
    fn dump(&self, inner: &AnyBackend, comm: &LayerComm<Self::State>) -> Result<Dump> {
        inner.dump(&comm.inner)
    }

    /// See [`CommBackend::health`].
    fn health(&self, inner: &AnyBackend, comm: &LayerComm<Self::State>) -> Result<()> {
        inner.health(&comm.inner)
    }

    /// See [`CommBackend::is_recv_posted`].
    fn is_recv_posted(
        &self,
        inner: &AnyBackend,
        comm: &LayerComm<Self::State>,
        peer: usize,
    ) -> Option<bool> {
        inner.is_recv_posted(&comm.inner, peer)
    }

    /// See [`CommBackend::alloc`].
    ///
    /// # Safety
    /// The caller meets the conditions of that method.
    unsafe fn alloc(
        &self,
        inner: &AnyBackend,
        comm: &LayerComm<Self::State>,
        bytes: usize,
        deadline: &Deadline<'_>,
    ) -> Result<Option<RegisteredMemory>> {
        // SAFETY: that method has the same conditions as this one, which the caller meets.
        unsafe { inner.alloc(&comm.inner, bytes, deadline) }
    }

    /// See [`CommBackend::launch`].
    ///
    /// # Safety
    /// The caller meets the conditions of that method.
    unsafe fn launch(
        &self,
        inner: &AnyBackend,
        comm: &LayerComm<Self::State>,
        launch: &Launch<'_>,
    ) -> Result<()> {
        // SAFETY: the caller meets the same conditions, and the launch is passed on unchanged.
        unsafe { inner.launch(&comm.inner, launch) }
    }
}

/// A communicator of a [`Layered`] backend.
#[derive(Debug)]
#[non_exhaustive]
pub struct LayerComm<S> {
    /// The wrapped backend's communicator. It is dropped first, since its work may still use the state.
    pub inner: AnyComm,
    /// From [`Layer::new_state`].
    pub state: S,
}

/// The backend that a [`Layer`] makes of another.
///
/// [`open`](CommBackend::open) takes the wrapped backend's string, so `log:nccl:/opt/x` is the layer `log`
/// around `nccl:/opt/x`. With no string it wraps `shm`.
#[derive(Clone, Debug)]
pub struct Layered<L> {
    layer: L,
    inner: AnyBackend,
}

impl<L: Layer> Layered<L> {
    /// Puts `layer` around `inner`.
    pub fn new(layer: L, inner: impl CommBackend) -> Self {
        Self { layer, inner: AnyBackend::new(Complete::new(inner)) }
    }

    fn wrap(&self, inner: AnyComm, init: &Init<'_>) -> Result<LayerComm<L::State>> {
        // The peers may be ready to use the communicator, and must not wait for this rank.
        let state = self.layer.new_state(init).inspect_err(|_| self.inner.abort(&inner))?;
        Ok(LayerComm { inner, state })
    }
}

impl<L: Layer> CommBackend for Layered<L> {
    type Comm = LayerComm<L::State>;

    fn open(inner: Option<&OsStr>) -> Result<Self> {
        // `RANKWISE_BACKEND` is no default here, since it probably names this very layer.
        let inner = AnyBackend::open(Some(inner.unwrap_or(DEFAULT_BACKEND.as_ref())))?;
        Ok(Self::new(L::open()?, inner))
    }

    fn info(&self) -> BackendInfo {
        let mut info = self.inner.info();
        info.version = format!("over {} {}", info.name, info.version);
        info.name = L::NAME.into();
        let mut amended = self.layer.info(info.clone());
        // The wrapped backend cannot compare calls that end in the layer, so the group has to.
        if amended.extensions != info.extensions || amended.native_handle != info.native_handle {
            amended.compares_calls = false;
        }
        // A layer that runs an operation itself would pass it on unnoticed within a list.
        if amended.capabilities() != info.capabilities() {
            amended.remove_op(OpKind::Coalesced);
        }
        amended
    }

    fn device(&self, ordinal: usize) -> Result<Option<Arc<dyn DeviceRuntime>>> {
        self.layer.device(&self.inner, ordinal)
    }

    fn create(&self, init: &Init<'_>) -> Result<Self::Comm> {
        self.wrap(self.layer.create(&self.inner, init)?, init)
    }

    fn split(&self, parent: &Self::Comm, split: &Split<'_>) -> Result<Option<Self::Comm>> {
        match (self.layer.split(&self.inner, parent, split)?, &split.child) {
            (Some(inner), Some(child)) => self.wrap(inner, &child.init).map(Some),
            _ => Ok(None),
        }
    }

    fn shrink(&self, parent: &Self::Comm, split: &Split<'_>) -> Result<Self::Comm> {
        let child = split.child.ok_or_else(|| Error::unsupported("a shrink without a child"))?;
        self.wrap(self.layer.shrink(&self.inner, parent, split)?, &child.init)
    }

    fn destroy(&self, comm: &Self::Comm) -> Result<()> {
        self.layer.destroy(&self.inner, comm)
    }

    fn abort(&self, comm: &Self::Comm) {
        self.layer.abort(&self.inner, comm);
    }

    fn dump(&self, comm: &Self::Comm) -> Result<Dump> {
        self.layer.dump(&self.inner, comm)
    }

    fn health(&self, comm: &Self::Comm) -> Result<()> {
        self.layer.health(&self.inner, comm)
    }

    fn is_recv_posted(&self, comm: &Self::Comm, peer: usize) -> Option<bool> {
        self.layer.is_recv_posted(&self.inner, comm, peer)
    }

    unsafe fn alloc(
        &self,
        comm: &Self::Comm,
        bytes: usize,
        deadline: &Deadline<'_>,
    ) -> Result<Option<RegisteredMemory>> {
        // SAFETY: that method has the same conditions as this one, which the caller meets.
        unsafe { self.layer.alloc(&self.inner, comm, bytes, deadline) }
    }

    unsafe fn launch(&self, comm: &Self::Comm, launch: &Launch<'_>) -> Result<()> {
        // SAFETY: `Layer::launch` has the same conditions as this method, which the caller meets.
        unsafe { self.layer.launch(&self.inner, comm, launch) }
    }
}
