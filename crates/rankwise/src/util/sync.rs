//! The locks, flags and threads that order a group's launches, failure and teardown.
//!
//! Unit tests replace this file with `sync_model.rs`, so that the model checker decides how threads
//! interleave. Use these types for a lock that is waited on, or held while another of them is used.
//! A lock that only guards a few fields can come from `parking_lot` directly.

pub(crate) use std::sync::atomic::AtomicBool;
pub(crate) use std::thread::sleep;

pub(crate) use parking_lot::{Condvar, Mutex, MutexGuard};
pub(crate) use rankwise_util::thread::{Task, spawn};
