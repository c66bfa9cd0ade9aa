//! One rank's bookkeeping for one group: who is in it, what was called, and how it has ended.
//!
//! [`Lifecycle`] is the state machine, and [`GroupState`] runs it. Nothing here
//! holds the backend, a stream or a buffer, so any thread may keep a `GroupState` or drop the last one.

mod call_error;
mod control;
mod group_info;
mod group_state;
mod lifecycle;
mod registry;
mod verification;

pub(crate) use self::call_error::{CallError, CallResult, GroupFailure};
pub(crate) use self::control::CommControl;
pub(crate) use self::group_info::{Ancestry, GroupId, GroupInfo};
pub(crate) use self::group_state::{DumpedState, GroupState};
pub(crate) use self::lifecycle::{ErrorOrigin, Lifecycle};
pub(crate) use self::registry::GroupRegistry;
