//! The desync check, which compares a group's calls between its ranks where the backend does not.
//!
//! [`protocol`] has the logic, and [`check`] connects it to the store and the group.

mod check;
mod protocol;
#[cfg(test)]
mod tests;

pub(super) use self::check::DesyncCheck;
