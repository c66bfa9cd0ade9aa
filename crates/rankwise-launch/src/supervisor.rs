//! Waits for the ranks to exit, and stops the job after a failure, a signal or its time limit.
//!
//! Stopping has two steps. The ranks first get SIGTERM, or the signal that the launcher received. Those
//! that are left get SIGKILL after [`EXIT_TIMEOUT`], or at once if a second signal arrives.

use std::process::Child;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use rankwise_backend::{Error, Result};
use rankwise_store::__private::{blamed, exit_key};
use rankwise_store::{Store, TcpStore};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, waitid};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::{Handle, Signals};

use crate::outcome::{Outcome, RankFailure};
use crate::processes::RankProcesses;
use crate::timeouts::{EXIT_TIMEOUT, FAILURE_REPORT_TIMEOUT};

enum Event {
    /// This rank has exited, and has not been reaped yet.
    Exited(usize),
    /// The launcher has received this signal.
    Signalled(Signal),
}

pub struct Supervisor {
    store: TcpStore,
    sender: Sender<Event>,
    events: Receiver<Event>,
    /// Ends the thread that listens for signals, if there is one.
    signals: Option<Handle>,
}

impl Supervisor {
    pub fn new(store: TcpStore, forward_signals: bool) -> Result<Self> {
        let (sender, events) = mpsc::channel();
        let mut supervisor = Self { store, sender, events, signals: None };
        if forward_signals {
            supervisor.listen_for_signals()?;
        }
        Ok(supervisor)
    }

    fn listen_for_signals(&mut self) -> Result<()> {
        let mut signals = Signals::new([SIGINT, SIGTERM])
            .map_err(|cause| Error::system("catch Ctrl-C", cause))?;
        self.signals = Some(signals.handle());
        let sender = self.sender.clone();
        spawn("signal", move || {
            for signal in signals.forever().filter_map(Signal::from_named_raw) {
                let _ = sender.send(Event::Signalled(signal));
            }
        })
    }

    /// Starts a thread that reports the exit of `child`. With a thread for each rank, the exits are
    /// reported in the order in which they happen, which polling could not tell.
    pub fn watch(&self, rank: usize, child: &Child) -> Result<()> {
        let pid = Pid::from_child(child);
        let sender = self.sender.clone();
        spawn("waitid", move || {
            // `NOWAIT` leaves the reaping to `RankProcesses`, which may still signal this process id.
            let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
            let _ = rustix::io::retry_on_intr(|| waitid(WaitId::Pid(pid), options));
            let _ = sender.send(Event::Exited(rank));
        })
    }

    /// Blocks until all ranks have exited.
    pub fn wait(
        &self,
        processes: &mut RankProcesses,
        keep_going: bool,
        time_limit: Option<Duration>,
    ) -> Outcome {
        let mut job = RunningJob {
            store: &self.store,
            running_ranks: processes.len(),
            processes,
            keep_going,
            is_stopping: false,
            deadline: time_limit.and_then(deadline_after),
            outcome: Outcome::default(),
        };
        while job.running_ranks > 0 {
            let timeout = match job.deadline {
                Some(deadline) => deadline.saturating_duration_since(Instant::now()),
                None => Duration::MAX,
            };
            match self.events.recv_timeout(timeout) {
                Ok(Event::Exited(rank)) => job.on_exit(rank),
                Ok(Event::Signalled(signal)) => job.on_signal(signal),
                // The channel cannot disconnect, since `self` holds a sender.
                Err(_) => job.on_deadline(),
            }
        }
        job.outcome
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        if let Some(signals) = &self.signals {
            signals.close();
        }
    }
}

/// The state of [`Supervisor::wait`].
struct RunningJob<'a> {
    store: &'a TcpStore,
    processes: &'a mut RankProcesses,
    keep_going: bool,
    running_ranks: usize,
    /// Whether the ranks have been signalled. From then on, an exit does not count as a failure.
    is_stopping: bool,
    /// When the ranks get their next signal: SIGTERM at first, and SIGKILL once `is_stopping` is set.
    deadline: Option<Instant>,
    outcome: Outcome,
}

impl RunningJob<'_> {
    fn on_exit(&mut self, rank: usize) {
        self.running_ranks -= 1;
        let exit = self.processes.reap(rank);
        let status = match &exit {
            Ok(status) => status.to_string(),
            Err(cause) => cause.to_string(),
        };
        // Ranks that are still waiting for this one to join read this key, and without it time out. Once
        // the group has formed, their monitors find an exit by themselves.
        let _ = self.store.set(&exit_key(rank), status.as_bytes());

        if self.is_stopping {
            self.outcome.stopped.push(rank);
            return;
        }
        if exit.is_ok_and(|status| status.success()) {
            return;
        }
        if self.outcome.failures.is_empty() {
            self.outcome.blamed = blamed(self.store);
            if !self.keep_going {
                self.deadline = deadline_after(FAILURE_REPORT_TIMEOUT);
            }
        }
        self.outcome.failures.push(RankFailure { rank, status });
    }

    fn on_signal(&mut self, signal: Signal) {
        if self.is_stopping {
            // A user who presses Ctrl-C again does not want to wait.
            self.stop_ranks(Signal::KILL);
        } else {
            self.outcome.stop_reason = Some("was interrupted");
            self.stop_ranks(signal);
        }
    }

    fn on_deadline(&mut self) {
        if self.is_stopping {
            self.stop_ranks(Signal::KILL);
            return;
        }
        // Unless a failure set this deadline, it is the job's time limit.
        if self.keep_going || self.outcome.failures.is_empty() {
            self.outcome.stop_reason = Some("ran out of time");
        }
        self.stop_ranks(Signal::TERM);
    }

    fn stop_ranks(&mut self, signal: Signal) {
        self.processes.signal(signal);
        self.is_stopping = true;
        self.deadline = deadline_after(EXIT_TIMEOUT);
    }
}

/// A delay that is too long for an `Instant` gives no deadline.
fn deadline_after(delay: Duration) -> Option<Instant> {
    Instant::now().checked_add(delay)
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    rankwise_util::thread::spawn(name, work).map_err(|cause| Error::system("start a thread", cause))
}
