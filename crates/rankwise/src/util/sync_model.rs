//! A stand-in for `sync.rs` in unit tests: the same interface over shuttle's primitives.
//!
//! No wait times out here, unless its time had run out before it began. So code that needs a timeout
//! to recover from a lost wake-up shows as a deadlock.

use std::io;
use std::ops::{Deref, DerefMut};
use std::time::{Duration, Instant};

use rankwise_util::thread::Unfinished;
pub(crate) use shuttle::sync::atomic::AtomicBool;

const IS_LOCKED: &str = "a guard is empty only while its condition variable waits";

#[derive(Debug, Default)]
pub(crate) struct Mutex<T>(shuttle::sync::Mutex<T>);

pub(crate) struct MutexGuard<'a, T>(Option<shuttle::sync::MutexGuard<'a, T>>);

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self(shuttle::sync::Mutex::new(value))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        MutexGuard(Some(self.0.lock().unwrap()))
    }

    pub fn get_mut(&mut self) -> &mut T {
        self.0.get_mut().unwrap()
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect(IS_LOCKED)
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        self.0.as_mut().expect(IS_LOCKED)
    }
}

#[derive(Debug, Default)]
pub(crate) struct Condvar(shuttle::sync::Condvar);

impl Condvar {
    pub fn notify_all(&self) {
        self.0.notify_all();
    }

    pub fn wait_while<T>(&self, guard: &mut MutexGuard<'_, T>, wait: impl FnMut(&mut T) -> bool) {
        let locked = guard.0.take().expect(IS_LOCKED);
        guard.0 = Some(self.0.wait_while(locked, wait).unwrap());
    }

    pub fn wait_while_until<T>(
        &self,
        guard: &mut MutexGuard<'_, T>,
        wait: impl FnMut(&mut T) -> bool,
        deadline: Instant,
    ) {
        if Instant::now() < deadline {
            self.wait_while(guard, wait);
        }
    }

    pub fn wait_while_for<T>(
        &self,
        guard: &mut MutexGuard<'_, T>,
        wait: impl FnMut(&mut T) -> bool,
        timeout: Duration,
    ) {
        if !timeout.is_zero() {
            self.wait_while(guard, wait);
        }
    }
}

pub(crate) fn sleep(_: Duration) {
    shuttle::thread::yield_now();
}

pub(crate) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    shuttle::thread::Builder::new().name(format!("rankwise-{name}")).spawn(work)?;
    Ok(())
}

pub(crate) struct Task<T>(shuttle::sync::mpsc::Receiver<T>);

impl<T: Send + 'static> Task<T> {
    pub fn spawn(name: &str, work: impl FnOnce() -> T + Send + 'static) -> io::Result<Self> {
        let (sender, result) = shuttle::sync::mpsc::channel();
        spawn(name, move || drop(sender.send(work())))?;
        Ok(Self(result))
    }

    pub fn wait(&self, _: Duration) -> Result<T, Unfinished> {
        self.0.recv().map_err(|_| Unfinished::Panicked)
    }
}
