//! [`CommBackend`], the trait that every backend implements.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::sync::Arc;

use crate::{
    BackendInfo, Deadline, DeviceRuntime, Error, Init, Launch, RegisteredMemory, Result, Split,
};

/// A backend's description of a communicator's state, as text under keys that the backend chooses.
pub type Dump = BTreeMap<String, String>;

/// A library that moves data between ranks.
///
/// # Threads
/// On one communicator, `launch`, `alloc`, `split`, `shrink` and `destroy` never overlap, but may come from
/// different threads. `abort`, `dump`, `health` and `is_recv_posted` may be called at any time, even after
/// `destroy` or `abort`, and must not wait for a call that is stuck.
///
/// # Failure
/// When `launch`, `alloc`, `split`, `destroy` or `health` fails, the group calls `abort` and launches nothing
/// more. On a device, a failed operation must keep its stream blocked until this rank calls `abort`.
/// Otherwise later work in that stream would treat the operation's output as valid.
///
/// # Exit
/// When the process exits, rankwise closes the groups that are open and idle. It does so before any
/// `atexit` handler that was installed by the time the backend's first `create` returned.
pub trait CommBackend: Sized + Send + Sync + 'static {
    /// One rank's end of a communicator. Dropping it frees it, and must not hang.
    type Comm: Send + Sync + 'static;

    /// Loads the backend. `library` is the part after the colon in `nccl:/path`.
    fn open(library: Option<&OsStr>) -> Result<Self>;

    /// Describes the library that was loaded, and lists the operations that the backend implements.
    fn info(&self) -> BackendInfo;

    /// Opens device number `ordinal` of this machine, for programs that run on any backend. A host
    /// backend has none, which is the default.
    fn device(&self, _ordinal: usize) -> Result<Option<Arc<dyn DeviceRuntime>>> {
        Ok(None)
    }

    /// Makes a communicator. Every member calls this at about the same time.
    fn create(&self, init: &Init<'_>) -> Result<Self::Comm>;

    /// Divides `parent`, as `ncclCommSplit` does. All its members call this, and a member that joins
    /// no child returns `None`. By default it is unsupported, and the group uses
    /// [`create`](Self::create).
    fn split(&self, _parent: &Self::Comm, _split: &Split<'_>) -> Result<Option<Self::Comm>> {
        Err(Error::unsupported("split"))
    }

    /// Makes a communicator of the surviving members of `parent`, in their old order. Only the
    /// survivors call this, [`Split::child`] is always set, and none of them has aborted `parent`. By
    /// default it is unsupported, and the group uses [`create`](Self::create), as it does after an
    /// abort.
    fn shrink(&self, _parent: &Self::Comm, _split: &Split<'_>) -> Result<Self::Comm> {
        Err(Error::unsupported("shrink"))
    }

    /// Shuts a communicator down normally. Everything launched on it has completed.
    fn destroy(&self, comm: &Self::Comm) -> Result<()>;

    /// Makes stuck calls fail and stuck streams drain. It returns at once and may be repeated.
    fn abort(&self, comm: &Self::Comm);

    /// Describes the communicator's state for a person who is debugging. By default unsupported.
    fn dump(&self, _comm: &Self::Comm) -> Result<Dump> {
        Err(Error::unsupported("dump"))
    }

    /// Reports an asynchronous error, which is one that no call has returned.
    #[doc(alias = "ncclCommGetAsyncError", alias = "async_error")]
    fn health(&self, _comm: &Self::Comm) -> Result<()> {
        Ok(())
    }

    /// Whether `peer` is already inside the receive that matches this rank's next send to it. A link on the
    /// host then sends at once, without a copy or a thread. It is polled, so it must be quick. By default it
    /// gives `None`, which means that the backend can never tell.
    #[doc(alias = "MPI_Rsend")]
    fn is_recv_posted(&self, _comm: &Self::Comm, _peer: usize) -> Option<bool> {
        None
    }

    /// Allocates at least `bytes` that operations on `comm` can use faster than other memory. By default it
    /// gives `None`, and the group allocates ordinary memory. All members must answer alike.
    ///
    /// A backend that [compares calls](BackendInfo::with_compares_calls) must cope when only some ranks pass
    /// such memory to a collective. For any other, the group counts that as a mismatch.
    ///
    /// # Safety
    /// All members call this with the same `bytes`, which is not 0. The caller keeps the
    /// [rule on threads](Self#threads), `comm` is not destroyed, and everything launched on it has completed.
    /// The memory is dropped only as [`RegisteredMemory`] says.
    #[doc(alias = "ncclMemAlloc", alias = "ncclCommWindowRegister")]
    unsafe fn alloc(
        &self,
        _comm: &Self::Comm,
        _bytes: usize,
        _deadline: &Deadline<'_>,
    ) -> Result<Option<RegisteredMemory>> {
        Ok(None)
    }

    /// Runs an operation. On the host it returns when the work is done; on a device, when the work
    /// is queued on the stream. Once it has failed, it never touches host buffers again.
    ///
    /// # Safety
    /// The caller keeps the rules of [`Op`](crate::Op), launches only what
    /// [`info`](Self::info) lists, and keeps the [rule on threads](Self#threads). `comm` is not
    /// destroyed. On a device, the stream is ordered after the previous launch's work. The buffers are
    /// in the communicator's kind of memory, and are valid and left alone until the work is done.
    unsafe fn launch(&self, comm: &Self::Comm, launch: &Launch<'_>) -> Result<()>;
}
