//! Waits for the ranks, and ends the job when one fails.

use std::process::Child;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use rankwise_backend::{Error, Result};
use rankwise_store::__private::{blamed, exit_key};
use rankwise_store::{Store, TcpStore};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::{Handle, Signals};

use crate::Outcome;
use crate::ranks::{Ranks, spawn_thread};

/// Time for the other ranks to notice a failure and say what they saw.
const TIME_TO_REPORT: Duration = Duration::from_secs(2);
/// Time to clean up after a signal.
const TIME_TO_EXIT: Duration = Duration::from_secs(5);

enum Event {
    Exited(usize),
    Signalled(Signal),
}

pub struct Supervisor {
    store: TcpStore,
    sender: Sender<Event>,
    events: Receiver<Event>,
    signals: Option<Handle>,
}

impl Supervisor {
    pub fn new(store: TcpStore, forward_signals: bool) -> Result<Self> {
        let (sender, events) = mpsc::channel();
        let mut supervisor = Self { store, sender: sender.clone(), events, signals: None };
        if forward_signals {
            let signals = Signals::new([SIGINT, SIGTERM]);
            let mut signals = signals.map_err(|cause| Error::system("catch Ctrl-C", cause))?;
            supervisor.signals = Some(signals.handle());
            spawn_thread(move || {
                for signal in signals.forever().filter_map(Signal::from_named_raw) {
                    let _ = sender.send(Event::Signalled(signal));
                }
            })?;
        }
        Ok(supervisor)
    }

    /// A thread for each rank, so that exits are heard in the order in which they happen.
    pub fn watch(&self, rank: usize, child: &Child) -> Result<()> {
        let (pid, sender) = (Pid::from_child(child), self.sender.clone());
        let wait = move || {
            let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
            let _ =
                rustix::io::retry_on_intr(|| rustix::process::waitid(WaitId::Pid(pid), options));
            let _ = sender.send(Event::Exited(rank));
        };
        spawn_thread(wait).map(drop)
    }

    pub fn wait(&self, ranks: &mut Ranks, keep_going: bool, limit: Option<Duration>) -> Outcome {
        let after = |delay, signal| Instant::now().checked_add(delay).map(|at| (at, signal));
        let mut outcome = Outcome::default();
        let mut next_signal = limit.and_then(|limit| after(limit, Signal::TERM));
        let (mut running, mut is_stopping) = (ranks.len(), false);
        while running > 0 {
            let patience = next_signal.map_or(Duration::MAX, |(at, _)| at - Instant::now());
            let signal = match self.events.recv_timeout(patience) {
                Ok(Event::Exited(rank)) => {
                    running -= 1;
                    let status = ranks.reap(rank).map_err(|cause| cause.to_string());
                    let how = status.as_ref().map_or_else(Clone::clone, ToString::to_string);
                    // Without it the others wait longer, and no more.
                    let _ = self.store.set(&exit_key(rank), how.as_bytes());
                    if is_stopping {
                        outcome.stopped.push(rank);
                    } else if !status.is_ok_and(|status| status.success()) {
                        if outcome.failures.is_empty() {
                            outcome.blamed = blamed(&self.store);
                            next_signal = after(TIME_TO_REPORT, Signal::TERM)
                                .filter(|_| !keep_going)
                                .or(next_signal);
                        }
                        outcome.failures.push((rank, how));
                    }
                    continue;
                }
                // A second Ctrl-C does not wait.
                Ok(Event::Signalled(_)) if is_stopping => Signal::KILL,
                Ok(Event::Signalled(signal)) => {
                    outcome.cut_short = Some("was interrupted");
                    signal
                }
                Err(_) => {
                    if !is_stopping && (keep_going || outcome.failures.is_empty()) {
                        outcome.cut_short = Some("ran out of time");
                    }
                    next_signal.map_or(Signal::KILL, |(_, signal)| signal)
                }
            };
            ranks.signal(signal);
            (next_signal, is_stopping) = (after(TIME_TO_EXIT, Signal::KILL), true);
        }
        outcome
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        self.signals.iter().for_each(Handle::close);
    }
}
