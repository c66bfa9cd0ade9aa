//! Makes communicators: init, split and shrink.
//!
//! Each of these can block on a peer for ever, so each runs on a helper thread that the caller can
//! stop waiting for. `handle.rs` has the locking.

use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use nccl_sys::{NCCL_SHRINK_DEFAULT, NCCL_SPLIT_NOCOLOR, ncclComm_t, ncclUniqueId};
use rankwise_backend::{Deadline, Dump, Error, Init, Launch, RegisteredMemory, Result, Split};

use crate::abort::abort;
use crate::config::{self, Config};
use crate::destroy::destroy;
use crate::handle::{CommContext, CommHandle, Entered};
use crate::helper_thread::run_on_helper_thread;
use crate::hints::Preconnect;
use crate::library::Version;
use crate::memory;
use crate::preconnect::preconnect;

/// One rank's NCCL communicator. Dropping it aborts it, unless it was destroyed.
#[derive(Debug)]
pub struct NcclComm(Arc<CommHandle>);

/// The arguments of `ncclCommInitRankConfig`.
struct InitArgs {
    id: ncclUniqueId,
    rank: usize,
    size: usize,
    config: Config,
}

/// A call that makes a communicator from some ranks of another, with its arguments.
enum ChildCall {
    Split { color: c_int, key: c_int },
    Shrink { excluded_ranks: Vec<c_int> },
}

impl NcclComm {
    fn new(context: CommContext, raw: ncclComm_t, size: usize) -> Result<Self> {
        Ok(Self(Arc::new(CommHandle::new(context, raw, size)?)))
    }

    pub(crate) fn create(
        context: CommContext,
        id: ncclUniqueId,
        config: Config,
        init: &Init<'_>,
    ) -> Result<Self> {
        let device = Arc::clone(&context.device);
        let what_to_connect = config.hints.preconnect;
        let args = InitArgs { id, rank: init.rank, size: init.size(), config };
        let comm = run_on_helper_thread(&device, &|| init.deadline.check(), move |is_abandoned| {
            init_rank(context, &args, is_abandoned)
        })?;
        comm.preconnect(what_to_connect, init)?;
        Ok(comm)
    }

    /// After an error the caller drops the communicator, and that abort releases the helper thread.
    fn preconnect(&self, what: Option<Preconnect>, init: &Init<'_>) -> Result<()> {
        let Some(what) = what.filter(|_| init.size() > 1) else { return Ok(()) };
        let comm = Arc::clone(&self.0);
        let rank = init.rank;
        let work = move |is_abandoned: &AtomicBool| preconnect(&comm, rank, what, is_abandoned);
        run_on_helper_thread(&self.0.context.device, &|| init.deadline.check(), work)
            .map_err(|error| error.context("the hint preconnect, which all ranks must give"))
    }

    pub(crate) fn split(&self, split: &Split<'_>) -> Result<Option<Self>> {
        // A child would share the abort flag that this communicator shares with its abort child. The
        // group then makes the new communicator with `create`.
        if self.0.context.library.version < Version::GROUPED_ABORT {
            return Err(Error::unsupported("a split before NCCL 2.22"));
        }
        let call = match &split.child {
            Some(child) => {
                ChildCall::Split { color: child.color() as c_int, key: child.init.rank as c_int }
            }
            None => ChildCall::Split { color: NCCL_SPLIT_NOCOLOR, key: 0 },
        };
        self.create_child(call, split)
    }

    pub(crate) fn shrink(&self, split: &Split<'_>) -> Result<Self> {
        // Survivors keep their order, so this list is sorted.
        let survivors = split.child.map(|child| child.parent_ranks).unwrap_or_default();
        let excluded_ranks: Vec<_> = (0..self.0.size)
            .filter(|rank| survivors.binary_search(rank).is_err())
            .map(|rank| rank as c_int)
            .collect();
        // NCCL refuses an empty list, and has `ncclCommShrink` only since 2.27. In either case the
        // group makes the new communicator with `create`.
        if excluded_ranks.is_empty() || self.0.context.library.api.ncclCommShrink.is_err() {
            return Err(Error::unsupported("this shrink"));
        }
        let child = self.create_child(ChildCall::Shrink { excluded_ranks }, split)?;
        child.ok_or_else(|| Error::unsupported("a shrink without a child"))
    }

    /// Runs `call` on a helper thread. Gives `None` if this rank joins no child.
    fn create_child(&self, mut call: ChildCall, split: &Split<'_>) -> Result<Option<Self>> {
        let parent = Arc::clone(&self.0);
        let child_size = split.child.map(|child| child.init.size());
        let library = &self.0.context.library;
        let config = split.child.map(|child| Config::new(library, &child.init)).transpose()?;
        let what_to_connect = config.as_ref().and_then(|config| config.hints.preconnect);
        let check = || {
            self.0.check_open()?;
            split.deadline.check()
        };
        let comm = run_on_helper_thread(&self.0.context.device, &check, move |_is_abandoned| {
            let entered = parent.enter()?;
            let raw_child = call.run(&entered, config.as_ref())?;
            match child_size {
                Some(size) => Self::new(parent.context.for_child(), raw_child, size).map(Some),
                None => Ok(None),
            }
        })?;
        if let Some(comm) = &comm
            && let Some(child) = &split.child
        {
            comm.preconnect(what_to_connect, &child.init)?;
        }
        Ok(comm)
    }

    /// # Safety
    /// The caller meets the conditions of `CommBackend::alloc`.
    pub(crate) unsafe fn alloc(
        &self,
        bytes: usize,
        deadline: &Deadline<'_>,
    ) -> Result<Option<RegisteredMemory>> {
        // SAFETY: the caller meets the same conditions.
        unsafe { memory::alloc(&self.0, bytes, deadline) }
    }

    pub(crate) fn destroy(&self) -> Result<()> {
        destroy(&self.0)
    }

    pub(crate) fn abort(&self) {
        abort(&self.0);
    }

    /// # Safety
    /// The launch's stream is a live one of the communicator's device.
    #[inline]
    pub(crate) unsafe fn note_launch(&self, launch: &Launch<'_>) {
        // SAFETY: the caller promises a live stream.
        unsafe { self.0.note_launch(launch) };
    }

    pub(crate) fn dump(&self) -> Result<Dump> {
        self.0.dump()
    }

    pub(crate) fn health(&self) -> Result<()> {
        self.0.health()
    }

    #[inline]
    pub(crate) fn enter(&self) -> Result<Entered<'_>> {
        self.0.enter()
    }
}

impl Drop for NcclComm {
    fn drop(&mut self) {
        if self.0.is_teardown_detached.load(SeqCst) {
            return;
        }
        self.abort();
        // The process may exit right after this, and NCCL crashes if that interrupts an abort.
        self.0.wait_until_freed();
    }
}

/// Calls `ncclCommInitRankConfig`, and waits for it to finish.
fn init_rank(context: CommContext, args: &InitArgs, is_abandoned: &AtomicBool) -> Result<NcclComm> {
    const CALL: &str = "ncclCommInitRankConfig";
    let mut raw_config = args.config.to_raw(&context.library);
    let mut raw_comm = ptr::null_mut();
    // SAFETY: the config lives until this function returns, which is after the init has finished or
    // been aborted. NCCL writes the handle before the call returns, even in nonblocking mode.
    let status = unsafe {
        context.library.api.ncclCommInitRankConfig(
            &mut raw_comm,
            args.size as c_int,
            args.id,
            args.rank as c_int,
            config::as_pointer(&mut raw_config),
        )
    };
    context.library.check(CALL, status)?;
    // From here on, an error drops the communicator, which aborts it.
    let comm = NcclComm::new(context, raw_comm, args.size)?;
    comm.enter()?.confirm_unless_abandoned(CALL, status, is_abandoned)?;
    if args.config.has_abort_child {
        let mut call = ChildCall::Split { color: args.rank as c_int, key: 0 };
        comm.0.set_abort_child(call.run(&comm.enter()?, None)?);
    }
    Ok(comm)
}

impl ChildCall {
    /// Makes the call on `parent`, waits for it to finish, and returns the child's handle.
    fn run(&mut self, parent: &Entered<'_>, config: Option<&Config>) -> Result<ncclComm_t> {
        // In nonblocking mode NCCL writes the child's handle later, from a thread of its own, perhaps
        // after we have given up. So the slot is on the heap, and is leaked unless the call finishes.
        let slot: *mut ncclComm_t = Box::into_raw(Box::new(ptr::null_mut()));
        // With no config, the child inherits its parent's, name and all. NCCL has read it by the time
        // that its call returns.
        let mut raw_config = config.and_then(|config| config.to_raw(parent.library()));
        let config = config::as_pointer(&mut raw_config);
        match self {
            Self::Split { color, key } => {
                // SAFETY: `parent` holds the call lock of an open communicator, and the slot stays
                // valid for as long as NCCL may write to it.
                let status = unsafe {
                    parent.api().ncclCommSplit(parent.handle(), *color, *key, slot, config)
                };
                parent.confirm("ncclCommSplit", status)?;
            }
            Self::Shrink { excluded_ranks } => {
                let count = excluded_ranks.len() as c_int;
                // SAFETY: `parent` holds the call lock of an open communicator, and the slot stays
                // valid for as long as NCCL may write to it. The list has `count` elements, and is
                // writable because NCCL sorts it in place.
                let status = unsafe {
                    parent.api().ncclCommShrink(
                        parent.handle(),
                        excluded_ranks.as_mut_ptr(),
                        count,
                        slot,
                        config,
                        NCCL_SHRINK_DEFAULT as c_int,
                    )
                };
                parent.confirm("ncclCommShrink", status)?;
            }
        }
        // SAFETY: the slot came from `Box::into_raw`, and NCCL has finished with it.
        Ok(*unsafe { Box::from_raw(slot) })
    }
}
