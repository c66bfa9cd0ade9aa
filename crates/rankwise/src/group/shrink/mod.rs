//! `shrink`: the survivors of a group agree on who they are, and make a new group.
//!
//! [`agreement`] has the states and the decisions, and does no I/O. [`attempt`] reads and writes the
//! store for one attempt. [`run`] repeats attempts until one succeeds.

mod agreement;
mod attempt;
mod run;
#[cfg(test)]
mod tests;
