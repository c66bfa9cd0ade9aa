//! Model checks of a group's life: launch, abort, destroy, drop and the watchdog, racing on threads.
//!
//! The real engine runs over a stand-in backend and a stand-in monitor. shuttle picks the interleavings
//! from fixed seeds, and fails a test on a deadlock or a broken assertion.

mod backend;
mod harness;
mod races;
