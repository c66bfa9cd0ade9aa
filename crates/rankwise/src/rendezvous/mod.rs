//! How the members of a new group find each other, before the backend is called.
//!
//! A backend's own set-up tends to hang if a rank is missing or configured differently. So all members
//! first check in at the store, with a constant number of requests each, and whatever goes wrong there
//! is reported with the ranks at fault.

mod join;
mod records;

pub(crate) use self::join::{JoinConfig, Round, WaitChecks};
pub(crate) use self::records::{Placement, RankRecord, Setup};
