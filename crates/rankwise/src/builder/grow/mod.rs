//! `grow` and `join`: the members of a group admit the processes that wait to join their job.
//!
//! 1. A newcomer puts itself on the [waiting list](waiting_list), and waits for a reply ([`newcomer`]).
//! 2. In `grow`, the group's rank 0 takes the list, and sends one plan to the newcomers and to the other
//!    members ([`members`]).
//! 3. All of them meet, start a new generation of the job, and agree on whether it has connected
//!    ([`attempt`]).
//! 4. If it has not, the members make another attempt without the newcomers at fault.
//!
//! The new generation has a monitor, an event log and keys of its own. So a failed attempt does not touch the
//! members' group, a newcomer needs none of the job's history, and that history is deleted with the old groups.

mod attempt;
mod members;
mod newcomer;
mod waiting_list;

pub(super) use self::newcomer::Newcomer;
