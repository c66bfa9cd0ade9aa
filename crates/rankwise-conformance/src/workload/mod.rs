//! One operation on known data, with its expected result. The suite and `rankwise bench` share it.
//!
//! A [`Workload`] describes a call, and is the same on all ranks. [`Workload::prepare`] gives a
//! [`Trial`], which holds one rank's buffers, makes the call, and checks the result.

mod coalesce;
mod layout;
mod operation;
mod pattern;
mod spec;
mod trial;

pub use self::operation::{Form, Operation};
pub use self::spec::{Workload, check_tolerance};
pub use self::trial::Trial;
