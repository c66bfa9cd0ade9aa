//! An `ncclComm_t`, and the lock and flags that make it safe to share between threads.
//!
//! NCCL allows one thread at a time in a communicator, and `ncclCommAbort` and `ncclCommDestroy` free
//! the handle. So a thread calls NCCL only while it holds an [`Entered`], which it cannot get once the
//! communicator is closed. A handle's life has three steps:
//!
//! 1. **Open.** [`CommHandle::enter`] admits one thread at a time.
//! 2. **Closed.** A destroy or an abort has set `is_closed`, so `enter` fails. Whichever set that flag
//!    first is the one that frees the handle.
//! 3. **Freed.** `ncclCommDestroy` or `ncclCommAbort` has returned, and `is_freed` is set.
//!
//! An abort may release a call that is stuck, and that call's status then means nothing. That is why
//! every call is followed by a check that the communicator is still open. `abort.rs` and `destroy.rs`
//! have the two ways to free a handle.
//!
//! The lock order is `call_lock` and then the [`Dumper`]'s lock or that of the registrations.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::time::{Duration, Instant};

use nccl_sys::{ncclComm, ncclComm_t, ncclResult_t};
use parking_lot::{Mutex, MutexGuard};
use rankwise_backend::{DeviceRuntime, Dump, Error, ErrorKind, Launch, Op, Result};
use rankwise_util::timeouts::COMM_DROP_TIMEOUT;

use crate::dump::Dumper;
use crate::library::Library;
use crate::registration::Registration;
use crate::timeouts::TEARDOWN_POLL_INTERVAL;

/// What a communicator is made on. A child has the same library and device as its parent.
#[derive(Debug)]
pub(crate) struct CommContext {
    pub library: Arc<Library>,
    pub device: Arc<dyn DeviceRuntime>,
    pub dumper: Dumper,
    /// False if the ranks are on one machine, where NCCL usually connects them through memory.
    pub may_use_network: bool,
}

impl CommContext {
    pub fn for_child(&self) -> Self {
        Self {
            library: Arc::clone(&self.library),
            device: Arc::clone(&self.device),
            dumper: self.dumper.for_child(),
            may_use_network: self.may_use_network,
        }
    }
}

/// One NCCL communicator. It is shared with helper threads, which may outlive its owner.
#[derive(Debug)]
pub(crate) struct CommHandle {
    pub context: CommContext,
    /// The number of ranks.
    pub size: usize,
    /// This never changes. It is atomic only because a raw pointer is neither `Send` nor `Sync`.
    raw: AtomicPtr<ncclComm>,
    /// See [`abort_child`](Self::abort_child). It is set at most once, during the init.
    abort_child: AtomicPtr<ncclComm>,
    /// Held by the thread that is calling NCCL on this communicator.
    call_lock: Mutex<()>,
    /// What is registered with it. Only the holder of the call lock uses this.
    pub registrations: Mutex<Vec<Registration>>,
    /// No new call may begin. The thread that sets this must free the handle.
    is_closed: AtomicBool,
    /// `abort` has been called, perhaps after a destroy had closed the communicator.
    pub is_aborted: AtomicBool,
    /// `ncclCommFinalize` has been called.
    pub is_finalizing: AtomicBool,
    /// A destroy has stopped waiting for the finalize, and has seen to it that the handle is freed.
    pub is_teardown_detached: AtomicBool,
    pub is_freed: AtomicBool,
    /// Whether the latest operation can complete here long before a peer takes its data.
    is_latest_one_sided: AtomicBool,
    /// Whether a graph has captured such an operation. Its replays do not pass through the backend.
    has_captured_one_sided: AtomicBool,
}

impl CommHandle {
    /// Takes ownership of a communicator that NCCL has just returned.
    pub fn new(context: CommContext, raw: ncclComm_t, size: usize) -> Result<Self> {
        if raw.is_null() {
            return Err(Error::new(ErrorKind::Backend, "NCCL returned no communicator"));
        }
        Ok(Self {
            context,
            size,
            raw: AtomicPtr::new(raw),
            abort_child: AtomicPtr::new(ptr::null_mut()),
            call_lock: Mutex::new(()),
            registrations: Mutex::default(),
            is_closed: AtomicBool::new(false),
            is_aborted: AtomicBool::new(false),
            is_finalizing: AtomicBool::new(false),
            is_teardown_detached: AtomicBool::new(false),
            is_freed: AtomicBool::new(false),
            is_latest_one_sided: AtomicBool::new(false),
            has_captured_one_sided: AtomicBool::new(false),
        })
    }

    #[inline]
    pub fn raw(&self) -> ncclComm_t {
        self.raw.load(Relaxed)
    }

    /// A communicator of this rank alone, which was split from this one and shares its abort flag.
    /// Before NCCL 2.22, aborting it is the only way to raise that flag without freeing this handle.
    pub fn abort_child(&self) -> Option<ncclComm_t> {
        Some(self.abort_child.load(SeqCst)).filter(|child| !child.is_null())
    }

    pub fn set_abort_child(&self, child: ncclComm_t) {
        self.abort_child.store(child, SeqCst);
    }

    /// Lets no new call begin. Returns true to the first caller, which must then free the handle.
    pub fn close(&self) -> bool {
        !self.is_closed.swap(true, SeqCst)
    }

    /// # Safety
    /// The launch's stream is a live one of the communicator's device.
    #[inline]
    pub unsafe fn note_launch(&self, launch: &Launch<'_>) {
        let meets_all_ranks = meets_all_ranks(launch.op);
        self.is_latest_one_sided.store(!meets_all_ranks, Relaxed);
        // SAFETY: the caller promises a live stream.
        if !meets_all_ranks && unsafe { self.context.device.is_capturing(launch.stream) } {
            self.has_captured_one_sided.store(true, Relaxed);
        }
    }

    /// Whether a peer may have yet to take the data of an operation that is complete here.
    pub fn may_have_data_in_flight(&self) -> bool {
        self.is_latest_one_sided.load(Relaxed) || self.has_captured_one_sided.load(Relaxed)
    }

    /// Fails once a destroy or an abort has closed the communicator.
    #[inline]
    pub fn check_open(&self) -> Result<()> {
        if !self.is_closed.load(SeqCst) {
            Ok(())
        } else if self.is_aborted.load(SeqCst) {
            Err(Error::new(ErrorKind::Aborted, "the communicator was aborted"))
        } else {
            Err(Error::new(ErrorKind::Destroyed, "the communicator was destroyed"))
        }
    }

    /// Like [`check_open`](Self::check_open), but a communicator that a destroy has closed passes.
    pub fn check_not_aborted(&self) -> Result<()> {
        if self.is_aborted.load(SeqCst) { self.check_open() } else { Ok(()) }
    }

    /// Waits for the call lock. Fails if the communicator is closed.
    #[inline]
    pub fn enter(&self) -> Result<Entered<'_>> {
        // The first check avoids waiting behind a stuck call after an abort. The second catches an
        // abort that came while this thread waited for the lock.
        self.check_open()?;
        let lock = self.call_lock.lock();
        self.check_open()?;
        Ok(Entered::new(self, lock))
    }

    /// Reports the communicator's asynchronous error, without waiting for another call.
    pub fn health(&self) -> Result<()> {
        if self.is_teardown_detached.load(SeqCst) {
            return Ok(());
        }
        // If another thread is in a call, that call will see any error for itself.
        let Some(lock) = self.call_lock.try_lock() else { return Ok(()) };
        self.check_open()?;
        let status = Entered::new(self, lock).async_status();
        self.context.library.check("an earlier operation", status)
    }

    pub fn dump(&self) -> Result<Dump> {
        let CommContext { dumper, device, .. } = &self.context;
        // SAFETY: `destroy` and `abort` both set `is_closed` and then close the dumper, before they
        // free the handle.
        unsafe { dumper.dump(device.as_ref(), self.raw(), &self.is_closed) }
    }

    /// Waits up to `timeout` until no thread holds the call lock, and returns whether that came about.
    pub fn wait_for_call(&self, timeout: Duration) -> bool {
        self.call_lock.try_lock_for(timeout).is_some()
    }

    /// Waits, without a limit, until no thread is in a call or a dump.
    pub fn wait_until_vacant(&self) {
        drop(self.call_lock.lock());
        self.context.dumper.wait_until_idle();
    }

    /// Waits until a destroy or an abort has freed the handle, for up to [`COMM_DROP_TIMEOUT`].
    pub fn wait_until_freed(&self) {
        let start = Instant::now();
        while !self.is_freed.load(SeqCst) && start.elapsed() < COMM_DROP_TIMEOUT {
            std::thread::sleep(TEARDOWN_POLL_INTERVAL);
        }
    }
}

/// Whether `op` needs every rank's input, so that when it completes, all peers are running it too.
#[inline]
fn meets_all_ranks(op: &Op<'_>) -> bool {
    match op {
        Op::AllReduce { output, .. }
        | Op::AllGather { output, .. }
        | Op::ReduceScatter { output, .. }
        | Op::AllToAll { output, .. } => !output.is_empty(),
        Op::Coalesced(calls) => calls.iter().all(meets_all_ranks),
        _ => false,
    }
}

/// A lock guard on a communicator. Its holder is the one thread that may call NCCL with the handle.
#[derive(Debug)]
#[doc(alias = "CommGuard")]
pub struct Entered<'a> {
    comm: &'a CommHandle,
    /// It is atomic only so that the guard is `Sync`.
    is_group_open: AtomicBool,
    _lock: MutexGuard<'a, ()>,
}

impl<'a> Entered<'a> {
    #[inline]
    fn new(comm: &'a CommHandle, lock: MutexGuard<'a, ()>) -> Self {
        Self { comm, is_group_open: AtomicBool::new(false), _lock: lock }
    }

    /// The library that the communicator belongs to.
    pub fn library(&self) -> &Library {
        &self.comm.context.library
    }

    pub(crate) fn api(&self) -> &nccl_sys::Nccl {
        &self.comm.context.library.api
    }

    /// The `ncclComm_t`.
    ///
    /// An abort may stop a call at any time, and frees the handle once this guard is dropped. So after
    /// each call with this handle, [`settle`](Self::settle) must succeed before the next.
    pub fn handle(&self) -> ncclComm_t {
        self.comm.raw()
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.comm.size
    }

    /// Turns the `status` that `call` returned into a result. If the status is `ncclInProgress`, this
    /// polls `ncclCommGetAsyncError` until the call has finished. It fails after an abort.
    ///
    /// Our communicators are blocking, but `NCCL_COMM_BLOCKING=0` overrides that. A call's work is then
    /// on the stream only after the polling.
    #[inline]
    #[doc(alias = "wait_ready")]
    pub fn settle(&self, call: &str, status: ncclResult_t) -> Result<()> {
        // Nothing progresses before `ncclGroupEnd`, so polling for an unfinished call would never end.
        if status == ncclResult_t::ncclInProgress && self.is_group_open.load(Relaxed) {
            return self.comm.check_open();
        }
        self.poll_while_in_progress(call, status, &self.comm.is_closed)
    }

    /// Has NCCL launch the calls that `add_calls` makes together.
    #[inline]
    pub(crate) fn in_group(&self, add_calls: impl FnOnce() -> Result<()>) -> Result<()> {
        // SAFETY: this takes no arguments, and the group that it opens is closed below.
        self.library().check("ncclGroupStart", unsafe { self.api().ncclGroupStart() })?;
        // An error must not return before `ncclGroupEnd`. The group would stay open, and this thread's
        // later calls, on any communicator, would report success without being launched.
        self.is_group_open.store(true, Relaxed);
        let added = add_calls();
        self.is_group_open.store(false, Relaxed);
        // SAFETY: this closes the group that this thread opened above.
        let end_status = unsafe { self.api().ncclGroupEnd() };
        added?;
        // Before NCCL 2.24 this can report success while still in progress, so it is polled in any case.
        self.confirm("ncclGroupEnd", end_status)
    }

    /// Like [`settle`](Self::settle), but this polls even after `ncclSuccess`. Use it for a call that
    /// can report success while it is still in progress. `ncclCommSplit` does that, and so does a
    /// group of sends and receives before NCCL 2.24.
    #[inline]
    #[doc(alias = "ncclCommGetAsyncError")]
    pub fn confirm(&self, call: &str, status: ncclResult_t) -> Result<()> {
        self.settle(call, success_as_in_progress(status))
    }

    /// Like [`confirm`](Self::confirm), but this stops polling once `is_abandoned` is set. It is for
    /// an init, whose communicator no other thread has yet, and so none can abort.
    pub(crate) fn confirm_unless_abandoned(
        &self,
        call: &str,
        status: ncclResult_t,
        is_abandoned: &AtomicBool,
    ) -> Result<()> {
        self.poll_while_in_progress(call, success_as_in_progress(status), is_abandoned)
    }

    #[inline]
    fn poll_while_in_progress(
        &self,
        call: &str,
        mut status: ncclResult_t,
        should_stop: &AtomicBool,
    ) -> Result<()> {
        // If an abort released the call, its status means nothing.
        self.comm.check_open()?;
        while status == ncclResult_t::ncclInProgress {
            if should_stop.load(SeqCst) {
                return Err(Error::new(ErrorKind::Aborted, format!("{call} was aborted")));
            }
            status = self.async_status();
            if status == ncclResult_t::ncclInProgress {
                std::thread::yield_now();
            }
        }
        self.library().check(call, status)
    }

    /// The status from `ncclCommGetAsyncError`, or that call's own failure.
    fn async_status(&self) -> ncclResult_t {
        let mut async_status = ncclResult_t::ncclSuccess;
        // SAFETY: this thread holds the call lock, and every caller has just found the communicator
        // open.
        match unsafe { self.api().ncclCommGetAsyncError(self.handle(), &mut async_status) } {
            ncclResult_t::ncclSuccess => async_status,
            failure => failure,
        }
    }
}

#[inline]
fn success_as_in_progress(status: ncclResult_t) -> ncclResult_t {
    if status == ncclResult_t::ncclSuccess { ncclResult_t::ncclInProgress } else { status }
}
