//! The cases. All ranks run each one, in the same order.

mod case;
mod checks;
mod coalesced;
mod collectives;
mod faults;
mod groups;
mod large;
mod lifecycle;
mod mismatches;
mod registered;
mod release;
mod traffic;
mod transfers;

pub use self::case::Case;
pub use self::faults::run_child;
use crate::child::ChildCommand;

/// Every case, in the order in which they run.
pub fn all(child_command: Option<&ChildCommand>) -> Vec<Case> {
    let lists = [
        collectives::cases(),
        transfers::cases(),
        coalesced::cases(),
        registered::cases(),
        groups::cases(),
        large::cases(),
        lifecycle::cases(),
        release::cases(),
        faults::cases(child_command),
        mismatches::cases(),
    ];
    lists.into_iter().flatten().collect()
}
