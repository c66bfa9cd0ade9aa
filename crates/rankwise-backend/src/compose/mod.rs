//! Builds the operations that a backend lacks from those that it has.
//!
//! A process group launches through a [`Composer`]. So does [`Complete`], which is what a layer wraps, so
//! that the layer sees each of the application's operations whole. `plan` chooses among the algorithms.

mod broadcast;
mod coalesced;
mod complete;
mod composer;
mod exchange;
mod host_reduction;
mod movement;
mod plan;
mod reduction;
mod refusal;
mod rounds;
mod scratch;

pub(crate) use self::complete::Complete;
pub use self::composer::Composer;
pub use self::exchange::transfer_fingerprint;
pub use self::refusal::check_can_run;
