//! A two-way connection between two ranks.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use rankwise_backend::{AnyBackend, CommBackend, Result};

use super::link_connect::{RECEIVER, SENDER};
use super::link_state::{LinkKey, LinkState};
use super::{GroupHandle, ProcessGroup};
use crate::engine::SharedContext;
use crate::memory::{Buffer, BufferMut, Device, DeviceBuffer};
use crate::monitor::close_groups_at_exit;
use crate::op::{CallOptions, Composite, RecvFrom, SendTo};
use crate::work::{Rejected, Work, restore_type};

/// A connection to one other rank, from [`ProcessGroup::link`].
///
/// Each direction has a communicator of its own and keeps its own order, and a send never waits for a receive. So
/// two ranks that both send before they receive, or a ring of links, cannot deadlock.
///
/// Destroying the group waits for the sends that are still on their way.
#[doc(alias = "isend", alias = "irecv", alias = "p2p")]
pub struct Link<B: CommBackend = AnyBackend> {
    handle: LinkHandle,
    backend_type: PhantomData<fn() -> B>,
}

/// The part of a [`Link`] that has no type parameter.
#[derive(Clone)]
struct LinkHandle {
    state: Arc<LinkState>,
    options: CallOptions,
}

impl<B: CommBackend> ProcessGroup<B> {
    /// A connection with `peer` that is independent of this group's order. Both call this, and no
    /// other rank need. It has the stream and the timeout of this handle.
    ///
    /// It returns at once and connects in the background. On a device, each direction connects when
    /// either end first uses it. Later calls return the same link.
    #[track_caller]
    pub fn link(&self, peer: usize) -> Result<Link<B>> {
        let key = LinkKey { peer, other_device_kind: None };
        let context = || Ok(Arc::clone(&self.handle.comm.context));
        let handle = LinkHandle::new(&self.handle, key, self.device(), context)?;
        Ok(Link { handle, backend_type: PhantomData })
    }
}

impl Link {
    #[track_caller]
    pub(super) fn on_device(
        group: &GroupHandle,
        peer: usize,
        device: &Device,
        backend: &AnyBackend,
    ) -> Result<Self> {
        let key = LinkKey { peer, other_device_kind: Some(device.id().kind()) };
        let handle = LinkHandle::new(group, key, device, || {
            let context = group.comm.context.on_device(device, backend)?.context;
            close_groups_at_exit(&context.backend_info);
            Ok(context)
        })?;
        Ok(Self { handle, backend_type: PhantomData })
    }
}

impl LinkHandle {
    /// `context` is called only if the link does not exist yet.
    #[track_caller]
    fn new(
        group: &GroupHandle,
        key: LinkKey,
        device: &Device,
        context: impl FnOnce() -> Result<Arc<SharedContext>>,
    ) -> Result<Self> {
        let call = group.options.call();
        let add_context = |error| call.add_context("link", error);
        group.check_not_pytorch_job().map_err(add_context)?;
        group.comm.rank_info.check_other_rank(key.peer).map_err(add_context)?;
        let state = group.owner.link(key, || {
            let context = context().map_err(add_context)?;
            let options = CallOptions { device: device.clone(), ..group.options_for_child() };
            let monitor_guard = group.owner.closer.monitor_guard();
            LinkState::connect(&group.comm, &context, key, options, monitor_guard)
        })?;
        state.check_is_on(device).map_err(add_context)?;
        Ok(Self { state, options: CallOptions { device: device.clone(), ..group.options.clone() } })
    }

    /// `copy` is the copy of the application's buffer, or the reason why it could not be made.
    #[track_caller]
    fn send_copy(&self, copy: Result<DeviceBuffer>) -> Result<()> {
        let call = self.options.call();
        let copy = copy.map_err(|error| call.add_context("send", error))?;
        // Dropping the work does not stop the send.
        drop(self.state.outgoing.start(&call, Box::new(SendTo(copy, RECEIVER)))?);
        Ok(())
    }
}

impl<B: CommBackend> Link<B> {
    /// The other end's rank in the group that made the link.
    pub fn peer(&self) -> usize {
        self.handle.state.peer
    }

    /// Sends `buffer` without waiting for the peer to receive; a later call may report a failure.
    ///
    /// It copies the buffer and sends the copy in the background, unless the peer is known to be in its
    /// receive already. Copies pile up if the peer falls behind. [`start`](Self::start) never makes one.
    ///
    /// A long send without a copy waits while the peer's process is suspended in that receive.
    #[track_caller]
    pub fn send(&self, buffer: &(impl Buffer + ?Sized)) -> Result<()> {
        let LinkHandle { state, options } = &self.handle;
        state.check_not_inherited()?;
        if state.outgoing.send_if_posted(&options.call(), &mut SendTo(buffer, RECEIVER))? {
            return Ok(());
        }
        let copy = buffer.with_raw(|memory| DeviceBuffer::copy_of(&options.device, memory));
        self.handle.send_copy(copy)
    }

    /// Fills `buffer` from the peer's next send.
    ///
    /// On a device the receive is only queued. But it may block the host while one of this rank's
    /// links is connecting, or is launching the transfers that were issued meanwhile, and while a `_bytes` form is
    /// under way in the background. A receive from [`start`](Self::start) never does.
    #[track_caller]
    pub fn recv(&self, buffer: &mut (impl BufferMut + ?Sized)) -> Result<()> {
        let LinkHandle { state, options } = &self.handle;
        state.incoming.run(&options.call(), &mut RecvFrom(buffer, SENDER))
    }

    /// Like [`send`](Self::send), for host bytes whose length the peer does not know.
    #[track_caller]
    pub fn send_bytes(&self, bytes: &[u8]) -> Result<()> {
        // Dropping the work does not stop the send.
        self.start().send_bytes(bytes).map(drop)
    }

    /// Returns what the peer gave to [`send_bytes`](Self::send_bytes). It blocks the host on a device too.
    #[track_caller]
    pub fn recv_bytes(&self) -> Result<Vec<u8>> {
        self.start().recv_bytes()?.wait()
    }

    /// Sends and receives that take their buffers and run in the background.
    pub fn start(&self) -> LinkStart<'_, B> {
        LinkStart(self)
    }

    /// Blocks until all sends and receives so far are complete, and reports any failure.
    pub fn synchronize(&self) -> Result<()> {
        self.handle.state.synchronize(&self.handle.options.device)
    }
}

/// Starts a transfer on a [`Link`].
#[derive(Debug)]
#[must_use]
pub struct LinkStart<'a, B: CommBackend = AnyBackend>(&'a Link<B>);

impl<B: CommBackend> LinkStart<'_, B> {
    /// Sends `buffer`, without a copy.
    #[track_caller]
    pub fn send<T: Buffer + Send + 'static>(self, buffer: T) -> Result<Work<T>, Rejected<T>> {
        let LinkHandle { state, options } = &self.0.handle;
        let request = Box::new(SendTo(buffer, RECEIVER));
        restore_type(state.outgoing.start(&options.call(), request))
    }

    /// Fills `buffer` from the peer's next send.
    #[track_caller]
    pub fn recv<T: BufferMut + Send + 'static>(self, buffer: T) -> Result<Work<T>, Rejected<T>> {
        let LinkHandle { state, options } = &self.0.handle;
        let request = Box::new(RecvFrom(buffer, SENDER));
        restore_type(state.incoming.start(&options.call(), request))
    }

    /// Sends a copy of `bytes`, as [`Link::send_bytes`] does.
    #[track_caller]
    pub fn send_bytes(self, bytes: &[u8]) -> Result<Work<()>> {
        let LinkHandle { state, options } = &self.0.handle;
        let bytes = bytes.to_vec();
        state.outgoing.start_composite(&options.call(), Composite::SendBytes, move |call| {
            call.send_bytes(&bytes, RECEIVER)
        })
    }

    /// Starts [`Link::recv_bytes`].
    #[track_caller]
    pub fn recv_bytes(self) -> Result<Work<Vec<u8>>> {
        let LinkHandle { state, options } = &self.0.handle;
        state
            .incoming
            .start_composite(&options.call(), Composite::RecvBytes, |call| call.recv_bytes(SENDER))
    }
}

impl<B: CommBackend> Clone for Link<B> {
    fn clone(&self) -> Self {
        Self { handle: self.handle.clone(), backend_type: PhantomData }
    }
}

impl<B: CommBackend> fmt::Debug for Link<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Link").field("peer", &self.peer()).finish_non_exhaustive()
    }
}
