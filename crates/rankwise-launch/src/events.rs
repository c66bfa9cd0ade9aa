//! Turns the exits of ranks and the launcher's signals into one series of events.

use std::process::Child;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use rankwise_backend::{Error, Result};
use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};

use crate::signals::{ReceivedSignal, SignalListener};

pub enum Event {
    /// This rank has exited, and has not been reaped yet.
    Exited(usize),
    Signalled(ReceivedSignal),
}

pub struct Events {
    sender: Sender<Event>,
    receiver: Receiver<Event>,
    _signals: Option<SignalListener>,
}

impl Events {
    pub fn new(catch_signals: bool) -> Result<Self> {
        let (sender, receiver) = mpsc::channel();
        let mut signals = None;
        if catch_signals {
            let sender = sender.clone();
            let listener = SignalListener::start(move |signal| {
                let _ = sender.send(Event::Signalled(signal));
            });
            signals = Some(listener.map_err(|cause| Error::system("catch signals", cause))?);
        }
        Ok(Self { sender, receiver, _signals: signals })
    }

    /// Starts a thread that reports the exit of `child`. With a thread for each rank, the exits are
    /// reported in the order in which they happen, which polling could not tell.
    pub fn watch(&self, rank: usize, child: &Child) -> Result<()> {
        let pid = Pid::from_child(child);
        let sender = self.sender.clone();
        let spawned = rankwise_util::thread::spawn("waitid", move || {
            // `NOWAIT` leaves the reaping to `RankProcesses`, which may still signal this process id.
            let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
            let _ = rustix::io::retry_on_intr(|| waitid(WaitId::Pid(pid), options));
            let _ = sender.send(Event::Exited(rank));
        });
        spawned.map_err(|cause| Error::system("start a thread", cause))
    }

    /// Returns `None` if nothing happens within `timeout`.
    pub fn next(&self, timeout: Duration) -> Option<Event> {
        self.receiver.recv_timeout(timeout).ok()
    }
}
