//! Makes and ends communicators: init, split, shrink and destroy.
//!
//! Each of these can block on a peer for ever, so each runs on a helper thread that the caller can
//! stop waiting for. `handle.rs` has the locking, and the abort.

use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use nccl_sys::{NCCL_SHRINK_DEFAULT, NCCL_SPLIT_NOCOLOR, ncclComm_t, ncclUniqueId};
use rankwise_backend::{Dump, Error, Init, Result, Split};

use crate::config::Config;
use crate::handle::{CommContext, CommHandle, Entered};
use crate::helper_thread::run_on_helper_thread;

/// One rank's NCCL communicator. Dropping it aborts it, unless it was destroyed.
#[derive(Debug)]
pub struct NcclComm(Arc<CommHandle>);

/// The arguments of `ncclCommInitRankConfig`.
struct InitArgs {
    id: ncclUniqueId,
    rank: usize,
    size: usize,
    config: Option<Config>,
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
        config: Option<Config>,
        init: &Init<'_>,
    ) -> Result<Self> {
        let device = Arc::clone(&context.device);
        let args = InitArgs { id, rank: init.rank, size: init.size(), config };
        run_on_helper_thread(&device, &|| init.deadline.check(), move |is_abandoned| {
            init_rank(context, &args, is_abandoned)
        })
    }

    pub(crate) fn split(&self, split: &Split<'_>) -> Result<Option<Self>> {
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
        let check = || {
            self.0.check_open()?;
            split.deadline.check()
        };
        run_on_helper_thread(&self.0.context.device, &check, move |_is_abandoned| {
            let entered = parent.enter()?;
            let raw_child = call.run(&entered)?;
            match child_size {
                Some(size) => Self::new(parent.context.for_child(), raw_child, size).map(Some),
                None => Ok(None),
            }
        })
    }

    pub(crate) fn destroy(&self) -> Result<()> {
        let comm = Arc::clone(&self.0);
        // There is no deadline here, because the group calls this on a thread that it can leave behind.
        let check = || self.0.check_not_aborted();
        run_on_helper_thread(&self.0.context.device, &check, move |_is_abandoned| comm.destroy())
    }

    pub(crate) fn abort(&self) {
        self.0.abort();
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
        self.0.abort();
        // The process may exit right after this, and NCCL crashes if that interrupts an abort.
        self.0.wait_until_freed();
    }
}

/// Calls `ncclCommInitRankConfig`, and waits for it to finish.
fn init_rank(context: CommContext, args: &InitArgs, is_abandoned: &AtomicBool) -> Result<NcclComm> {
    const CALL: &str = "ncclCommInitRankConfig";
    let mut raw_config = args.config.as_ref().map(Config::to_raw);
    let config_ptr = match &mut raw_config {
        Some(padded) => ptr::from_mut(padded).cast(),
        None => ptr::null_mut(),
    };
    let mut raw_comm = ptr::null_mut();
    // SAFETY: the config lives until this function returns, which is after the init has finished or
    // been aborted. NCCL writes the handle before the call returns, even in nonblocking mode.
    let status = unsafe {
        context.library.api.ncclCommInitRankConfig(
            &mut raw_comm,
            args.size as c_int,
            args.id,
            args.rank as c_int,
            config_ptr,
        )
    };
    context.library.check(CALL, status)?;
    // From here on, an error drops the communicator, which aborts it.
    let comm = NcclComm::new(context, raw_comm, args.size)?;
    comm.enter()?.confirm_unless_abandoned(CALL, status, is_abandoned)?;
    Ok(comm)
}

impl ChildCall {
    /// Makes the call on `parent`, waits for it to finish, and returns the child's handle.
    fn run(&mut self, parent: &Entered<'_>) -> Result<ncclComm_t> {
        // In nonblocking mode NCCL writes the child's handle later, from a thread of its own, perhaps
        // after we have given up. So the slot is on the heap, and is leaked unless the call finishes.
        let slot: *mut ncclComm_t = Box::into_raw(Box::new(ptr::null_mut()));
        // With no config, the child inherits its parent's.
        let config = ptr::null_mut();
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
