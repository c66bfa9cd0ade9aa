//! The locks, flags and threads that order a group's launches, failure and teardown.
//!
//! In unit tests they are shuttle's, so that the model checker decides how threads interleave. No wait
//! times out there, so code that needs a timeout to recover from a lost wake-up shows as a deadlock.
//!
//! Use these types for a lock that an idle thread waits on, or that is held while another of them is
//! used. They wrap the standard library's because `parking_lot` keeps waiting threads in a global table,
//! which a forked child would inherit without the threads. Other locks can come from `parking_lot`.

#[cfg(not(test))]
use std::sync as primitives;
use std::sync::{PoisonError, TryLockError};
use std::time::{Duration, Instant};

#[cfg(test)]
use shuttle::sync as primitives;

#[cfg(not(test))]
pub(crate) use {
    rankwise_util::thread::{Task, spawn},
    std::thread::sleep,
};

#[cfg(test)]
pub(crate) use super::model_threads::{Task, sleep, spawn};

pub(crate) type AtomicBool = primitives::atomic::AtomicBool;
pub(crate) type MutexGuard<'a, T> = primitives::MutexGuard<'a, T>;

/// A panic does not poison it, since a group must still be able to close while a panic unwinds.
#[derive(Debug, Default)]
pub(crate) struct Mutex<T>(primitives::Mutex<T>);

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self(primitives::Mutex::new(value))
    }

    pub fn get_mut(&mut self) -> &mut T {
        self.0.get_mut().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline]
    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        match self.0.try_lock() {
            Ok(guard) => Some(guard),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Condvar(primitives::Condvar);

impl Condvar {
    pub fn notify_all(&self) {
        self.0.notify_all();
    }

    /// It may return without a notification.
    pub fn wait<'a, T>(&self, guard: MutexGuard<'a, T>) -> MutexGuard<'a, T> {
        self.0.wait(guard).unwrap_or_else(PoisonError::into_inner)
    }

    /// Like [`wait`](Self::wait), for `timeout` at most.
    pub fn wait_for<'a, T>(
        &self,
        guard: MutexGuard<'a, T>,
        timeout: Duration,
    ) -> MutexGuard<'a, T> {
        self.0.wait_timeout(guard, timeout).unwrap_or_else(PoisonError::into_inner).0
    }

    /// Waits until `is_done` holds or `deadline` has come.
    pub fn wait_until<'a, T>(
        &self,
        mut guard: MutexGuard<'a, T>,
        deadline: Instant,
        is_done: impl Fn(&T) -> bool,
    ) -> MutexGuard<'a, T> {
        while !is_done(&guard) {
            let time_left = deadline.saturating_duration_since(Instant::now());
            if time_left == Duration::ZERO {
                break;
            }
            guard = self.wait_for(guard, time_left);
        }
        guard
    }
}
