//! What a rank records about its calls, and the form that takes in a dump.
//!
//! The [`FlightRecorder`] keeps the latest operations, for people and for timeouts. The [`CallLog`]
//! keeps fingerprints until the desync check has compared them with the other ranks'. A group without that
//! check has [`LatestCalls`] for the calls of its last launch.

mod call_log;
mod channel;
mod group_dump;
mod latest_calls;
mod logged_call;
mod recorder;
mod setup_wait;

pub(crate) use self::call_log::{CallLog, Comparison, Head};
pub(crate) use self::channel::{CallDump, Channel, ChannelDump, Position};
pub(crate) use self::group_dump::{DUMP_VERSION, OwnFailure, SetupWaitDump};
pub use self::group_dump::{GroupDump, OperationDump, OperationState};
pub(crate) use self::latest_calls::LatestCalls;
pub(crate) use self::logged_call::{BufferOrigins, LoggedCall, Within};
pub(crate) use self::recorder::{FlightRecorder, NewRecord, Record};
pub(crate) use self::setup_wait::{SetupWait, SetupWaitGuard};
