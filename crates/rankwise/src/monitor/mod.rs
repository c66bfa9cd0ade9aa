//! The monitor: one thread for each job that a process is a rank of. It talks to the other ranks
//! through the store. A healthy call waits for it only in the cases of `state/verification.rs`.
//!
//! One pass of its loop is a *tick*. While all is well, a tick costs the same at any job size. The monitor
//!
//! - sends a heartbeat and checks its two neighbours ([`heartbeat`], [`liveness`]),
//! - compares this rank's calls with those of a few other ranks ([`desync`]), and
//! - looks for the next entry of the job's event log ([`event_log`]).
//!
//! Only after a failure does one rank read a report from all the others ([`diagnosis_round`]), and
//! on a device an answer that lets the aborts begin ([`abort_round`]). Start reading at [`run_loop`].

mod abort_round;
mod departure;
mod desync;
mod diagnosis_round;
mod event_log;
mod exit;
mod guard;
mod heartbeat;
mod liveness;
mod run_loop;
mod silence;
mod stop;
mod vanished;

pub(crate) use self::exit::close_groups_at_exit;
pub(crate) use self::guard::MonitorGuard;
pub(crate) use self::heartbeat::has_left_job;
