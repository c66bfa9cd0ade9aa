//! Everything between a validated operation and the backend, for one rank of one group.
//!
//! [`Communicator`] holds the data. Its methods are in one file for each step of its life:
//! `connect.rs`, `launch.rs`, `replay.rs`, `completion.rs` and `destroy.rs`. [`OwnedComm`] makes and
//! frees it. A communicator never waits for a failure's diagnosis, and leaves that to whoever gets its
//! [`CallError`](crate::state::CallError).

mod allocations;
mod backend_store;
mod communicator;
mod completion;
mod connect;
mod context;
mod control;
mod dependents;
mod destroy;
mod device_launch;
mod device_queue;
mod host_queue;
mod launch;
mod launch_order;
mod nan;
mod owned;
mod ready_send;
mod recording;
mod replay;
mod stash;
mod void_results;
mod watchdog;

pub(crate) use self::communicator::Communicator;
pub(crate) use self::connect::Interrupt;
pub(crate) use self::context::{
    BackendRequest, DeferredLaunches, SharedContext, check_device_kind,
};
pub(crate) use self::device_queue::{CompletionEvent, LaunchOutcome, OperationEnd};
pub(crate) use self::host_queue::Ticket;
pub(crate) use self::launch::LaunchGuard;
pub(crate) use self::launch_order::LaunchOrder;
pub(crate) use self::owned::{CommConfig, OwnedComm};
pub(crate) use self::replay::QueueGraph;
pub(crate) use self::void_results::VoidResults;
#[cfg(test)]
pub(crate) use self::watchdog::CommWatchdog;
