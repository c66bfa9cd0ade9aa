//! Object-safe forms of [`CommBackend`] and of its communicators.
//!
//! `CommBackend` has an associated type and a constructor, so it cannot be used as `dyn`. The two
//! traits here can, and every backend implements them. The registry produces these trait objects,
//! and `AnyBackend` wraps them.

use std::sync::Arc;

use crate::{
    BackendInfo, CommBackend, Deadline, DeviceRuntime, Dump, Init, Launch, RegisteredMemory,
    Result, Split,
};

/// The methods of [`CommBackend`] that take no communicator. The prefix keeps their names from
/// clashing with that trait's, since every backend has both.
pub(crate) trait ErasedBackend: Send + Sync {
    fn erased_info(&self) -> BackendInfo;
    fn erased_device(&self, ordinal: usize) -> Result<Option<Arc<dyn DeviceRuntime>>>;
    fn erased_create(self: Arc<Self>, init: &Init<'_>) -> Result<Box<dyn ErasedComm>>;
}

impl<B: CommBackend> ErasedBackend for B {
    fn erased_info(&self) -> BackendInfo {
        self.info()
    }

    fn erased_device(&self, ordinal: usize) -> Result<Option<Arc<dyn DeviceRuntime>>> {
        self.device(ordinal)
    }

    fn erased_create(self: Arc<Self>, init: &Init<'_>) -> Result<Box<dyn ErasedComm>> {
        let comm = self.create(init)?;
        Ok(Box::new(CommWithBackend { comm, backend: self }))
    }
}

/// The methods of [`CommBackend`] that take a communicator.
pub(crate) trait ErasedComm: Send + Sync {
    fn split(&self, split: &Split<'_>) -> Result<Option<Box<dyn ErasedComm>>>;
    fn shrink(&self, split: &Split<'_>) -> Result<Box<dyn ErasedComm>>;
    fn destroy(&self) -> Result<()>;
    fn abort(&self);
    fn dump(&self) -> Result<Dump>;
    fn health(&self) -> Result<()>;
    fn is_recv_posted(&self, peer: usize) -> Option<bool>;

    /// # Safety
    /// The caller meets the conditions of [`CommBackend::alloc`] for this communicator.
    unsafe fn alloc(
        &self,
        bytes: usize,
        deadline: &Deadline<'_>,
    ) -> Result<Option<RegisteredMemory>>;

    /// # Safety
    /// The caller meets the conditions of [`CommBackend::launch`] for this communicator.
    unsafe fn launch(&self, launch: &Launch<'_>) -> Result<()>;
}

/// A communicator and the backend that made it. Keeping them together means that no call needs a
/// downcast, which could fail.
struct CommWithBackend<B: CommBackend> {
    /// This field comes first so that the communicator is dropped before its backend.
    comm: B::Comm,
    backend: Arc<B>,
}

impl<B: CommBackend> CommWithBackend<B> {
    fn wrap_child(&self, child: B::Comm) -> Box<dyn ErasedComm> {
        Box::new(Self { comm: child, backend: Arc::clone(&self.backend) })
    }
}

impl<B: CommBackend> ErasedComm for CommWithBackend<B> {
    fn split(&self, split: &Split<'_>) -> Result<Option<Box<dyn ErasedComm>>> {
        let child = self.backend.split(&self.comm, split)?;
        Ok(child.map(|child| self.wrap_child(child)))
    }

    fn shrink(&self, split: &Split<'_>) -> Result<Box<dyn ErasedComm>> {
        let child = self.backend.shrink(&self.comm, split)?;
        Ok(self.wrap_child(child))
    }

    fn destroy(&self) -> Result<()> {
        self.backend.destroy(&self.comm)
    }

    fn abort(&self) {
        self.backend.abort(&self.comm);
    }

    fn dump(&self) -> Result<Dump> {
        self.backend.dump(&self.comm)
    }

    fn health(&self) -> Result<()> {
        self.backend.health(&self.comm)
    }

    fn is_recv_posted(&self, peer: usize) -> Option<bool> {
        self.backend.is_recv_posted(&self.comm, peer)
    }

    unsafe fn alloc(
        &self,
        bytes: usize,
        deadline: &Deadline<'_>,
    ) -> Result<Option<RegisteredMemory>> {
        // SAFETY: the caller meets the conditions of `CommBackend::alloc` for this communicator, and
        // `self.backend` is the backend that made it.
        unsafe { self.backend.alloc(&self.comm, bytes, deadline) }
    }

    unsafe fn launch(&self, launch: &Launch<'_>) -> Result<()> {
        // SAFETY: the caller meets the conditions of `CommBackend::launch` for this communicator,
        // and `self.backend` is the backend that made it.
        unsafe { self.backend.launch(&self.comm, launch) }
    }
}
