//! Stand-ins for `rankwise_util::thread` in unit tests. Their threads are shuttle's.

use std::io;
use std::time::Duration;

use rankwise_util::thread::Unfinished;
use shuttle::sync::mpsc;

pub(crate) fn sleep(_: Duration) {
    shuttle::thread::yield_now();
}

pub(crate) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    shuttle::thread::Builder::new().name(format!("rankwise-{name}")).spawn(work)?;
    Ok(())
}

pub(crate) struct Task<T>(mpsc::Receiver<T>);

impl<T: Send + 'static> Task<T> {
    pub fn spawn(name: &str, work: impl FnOnce() -> T + Send + 'static) -> io::Result<Self> {
        let (sender, result) = mpsc::channel();
        spawn(name, move || drop(sender.send(work())))?;
        Ok(Self(result))
    }

    /// It never times out.
    pub fn wait(&self, _: Duration) -> Result<T, Unfinished> {
        self.0.recv().map_err(|_| Unfinished::Panicked)
    }
}
