//! The cases. All ranks run each one, in the same order.

mod case;
mod checks;
mod collectives;
mod groups;
mod lifecycle;
mod mismatches;
mod transfers;

pub use self::case::Case;

/// Every case, in the order in which they run.
pub fn all() -> Vec<Case> {
    let lists = [
        collectives::cases(),
        transfers::cases(),
        groups::cases(),
        lifecycle::cases(),
        mismatches::cases(),
    ];
    lists.into_iter().flatten().collect()
}
