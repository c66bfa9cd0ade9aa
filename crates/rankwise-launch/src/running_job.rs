//! Waits for the ranks to exit, passes signals on, and ends the job after a failure, a signal or its time
//! limit.
//!
//! Ending has two steps. The ranks first get SIGTERM, or the signal that the launcher received. Those that
//! are left get SIGKILL after the grace period, or at once after a second Ctrl-C.

use std::io::Write;
use std::process::Command;
use std::time::{Duration, Instant};

use rankwise_backend::Result;
use rankwise_store::__private::{NEWCOMER_VARIABLE, blamed, exit_key};
use rankwise_store::{Store, TcpStore};
use rankwise_util::{Stopwatch, log_thread};
use rustix::process::{Signal, kill_current_process_group};

use crate::events::{Event, Events};
use crate::outcome::{Outcome, RankFailure, StopReason, exit_code_of};
use crate::output::OutputRelays;
use crate::processes::RankProcesses;
use crate::respawn::Respawns;
use crate::signals::{ReceivedSignal, stop_this_process};
use crate::terminal::Terminal;
use crate::timeouts::{
    CLOCK_INTERVAL, FAILURE_REPORT_TIMEOUT, LAST_OUTPUT_POLL_INTERVAL, LAST_OUTPUT_TIMEOUT,
    MAX_CLOCK_GAP, NOTICE_FLUSH_TIMEOUT, REPEATED_SIGNAL_DELAY, TERMINAL_SIGNAL_TIMEOUT,
    WAITING_NOTICE_DELAY,
};

/// The kernel ignores a stop if no shell could continue the process. SIGCONT may also just be late.
const MAX_STOPS_WITHOUT_EFFECT: u32 = 10;

/// When and how a job is ended.
#[derive(Clone, Copy, Debug)]
pub struct EndRules {
    pub keep_going: bool,
    pub max_respawns: usize,
    pub time_limit: Option<Duration>,
    pub grace: Duration,
}

pub struct RunningJob<'a> {
    events: &'a Events,
    /// Gives the command that starts a rank.
    command_of: &'a dyn Fn(usize) -> Command,
    respawns: Respawns,
    store: TcpStore,
    processes: RankProcesses,
    relays: OutputRelays,
    terminal: Terminal,
    rules: EndRules,
    running_ranks: usize,
    /// For how long the job has run. Time in which it was stopped does not count.
    clock: Stopwatch,
    /// When the ranks were told to end. From then on, an exit does not count as a failure.
    ending_since: Option<Instant>,
    /// On `clock`, when the ranks get their next signal: SIGTERM at first, and then SIGKILL.
    deadline: Option<Duration>,
    /// On `clock`, when to tell a user who has pressed Ctrl-C what the launcher is waiting for.
    notice_due: Option<Duration>,
    /// How often the launcher has tried to stop since it last got SIGCONT.
    stops_since_continued: u32,
    outcome: Outcome,
}

impl<'a> RunningJob<'a> {
    pub fn new(
        store: TcpStore,
        processes: RankProcesses,
        relays: OutputRelays,
        rules: EndRules,
        events: &'a Events,
        command_of: &'a dyn Fn(usize) -> Command,
    ) -> Self {
        Self {
            events,
            command_of,
            respawns: Respawns::new(rules.max_respawns),
            store,
            terminal: Terminal::new(processes.group()),
            running_ranks: processes.len(),
            processes,
            relays,
            rules,
            clock: Stopwatch::new(MAX_CLOCK_GAP),
            ending_since: None,
            deadline: rules.time_limit,
            notice_due: None,
            stops_since_continued: 0,
            outcome: Outcome::default(),
        }
    }

    /// Blocks until all ranks have exited, and their output is written.
    pub fn wait(mut self) -> Outcome {
        while self.running_ranks > 0 {
            if self.is_past_deadline() {
                self.on_deadline();
            }
            self.show_notice_if_due();
            self.handle(self.events.next(CLOCK_INTERVAL));
        }
        if self.terminal.is_lent() {
            self.wait_for_terminal_signal();
        }
        self.terminal.restore();
        // The ranks' descendants may hold their output open.
        self.processes.signal(Signal::KILL);
        self.wait_for_output();
        log_thread::flush(NOTICE_FLUSH_TIMEOUT);
        self.outcome
    }

    /// The ranks may have ended at a Ctrl-C that their group's leader is still passing on.
    fn wait_for_terminal_signal(&mut self) {
        let is_likely = [Signal::INT, Signal::QUIT]
            .iter()
            .any(|signal| self.outcome.has_rank_ended_by(signal.as_raw()));
        let timeout = if is_likely { TERMINAL_SIGNAL_TIMEOUT } else { CLOCK_INTERVAL };
        let start = self.clock.read();
        while self.ending_since.is_none() && self.clock.read() - start < timeout {
            self.handle(self.events.next(CLOCK_INTERVAL));
        }
    }

    /// A reader may take any time, unless the user has asked for the job to end.
    fn wait_for_output(&mut self) {
        self.relays.mark_job_ended();
        let start = self.clock.read();
        while !self.relays.are_finished() {
            let waited = self.clock.read() - start;
            let is_interrupted = self.outcome.stop_reason == Some(StopReason::Interrupted);
            if is_interrupted && waited >= LAST_OUTPUT_TIMEOUT {
                self.outcome.lost_output = Some("nobody was reading it".into());
                return;
            }
            self.handle(self.events.next(waited.clamp(LAST_OUTPUT_POLL_INTERVAL, CLOCK_INTERVAL)));
        }
        self.outcome.lost_output = self.relays.first_loss();
    }

    fn show_notice_if_due(&mut self) {
        let now = self.clock.read();
        if self.notice_due.take_if(|due| now >= *due).is_some() {
            let grace = self.rules.grace;
            tell_user(&format!(
                "the ranks get {grace:?} to end; press Ctrl-C again to kill them now"
            ));
        }
    }

    fn handle(&mut self, event: Option<Event>) {
        match event {
            Some(Event::Exited(rank)) => self.on_exit(rank),
            Some(Event::Signalled(received)) => self.on_signal(received),
            None => {}
        }
    }

    fn is_past_deadline(&mut self) -> bool {
        let now = self.clock.read();
        self.deadline.is_some_and(|deadline| now >= deadline)
    }

    fn set_deadline(&mut self, delay: Duration) {
        self.deadline = self.clock.read().checked_add(delay);
    }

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

        for admitted in self.respawns.take_admitted(&self.store) {
            self.outcome.excuse_rank(admitted);
        }
        self.respawns.note_exit(rank);

        let exit_code = exit.map_or(1, exit_code_of);
        if self.outcome.first_exit_code == 0 {
            self.outcome.first_exit_code = exit_code;
        }
        if self.ending_since.is_some() {
            self.outcome.stopped.push(rank);
            return;
        }
        if exit_code != 0 {
            self.on_failure(RankFailure { rank, status, exit_code });
        }
        if self.running_ranks > 0 && !self.respawns.has_members(self.running_ranks) {
            // The processes that are left wait for a job that has ended.
            self.processes.signal(Signal::TERM);
            self.begin_grace_period();
        }
    }

    fn on_failure(&mut self, failure: RankFailure) {
        if self.outcome.failures.is_empty() {
            self.outcome.blamed = blamed(&self.store);
            if !self.rules.keep_going {
                self.set_deadline(FAILURE_REPORT_TIMEOUT);
            }
        }
        if self.respawns.has_any_left() && self.respawns.has_members(self.running_ranks) {
            let RankFailure { rank, status, .. } = &failure;
            match self.respawn(*rank) {
                Ok(()) => {
                    tell_user(&format!("rank {rank} failed ({status}), and was started again"))
                }
                Err(error) => tell_user(&format!("rank {rank} stays lost: {}", error.message())),
            }
        }
        self.outcome.failures.push(failure);
    }

    fn respawn(&mut self, rank: usize) -> Result<()> {
        let mut command = (self.command_of)(rank);
        command.env(NEWCOMER_VARIABLE, "1");
        self.respawns.start(&self.store, rank, || {
            self.relays.connect(rank, &mut command)?;
            self.events.watch(rank, self.processes.spawn(rank, command)?)
        })?;
        self.running_ranks += 1;
        Ok(())
    }

    fn on_deadline(&mut self) {
        if self.ending_since.is_some() {
            return self.kill_ranks();
        }
        // Unless a failure set this deadline, it is the job's time limit.
        if self.rules.keep_going || self.outcome.failures.is_empty() {
            self.outcome.stop_reason = Some(StopReason::OutOfTime);
        }
        self.processes.signal(Signal::TERM);
        self.begin_grace_period();
    }

    fn on_signal(&mut self, ReceivedSignal { signal, sender }: ReceivedSignal) {
        // The group's leader passes on what the ranks' process group has got already.
        let is_from_ranks_group = sender == Some(self.processes.group());
        match signal {
            Signal::INT | Signal::TERM | Signal::HUP | Signal::QUIT => {
                self.on_request_to_end(signal, is_from_ranks_group);
            }
            Signal::TSTP => self.suspend(signal, is_from_ranks_group),
            Signal::TTIN | Signal::TTOU if is_from_ranks_group => {
                self.on_ranks_need_terminal(signal)
            }
            Signal::TTIN | Signal::TTOU => self.on_own_group_needs_terminal(signal),
            Signal::WINCH => {
                // The ranks get it even if they have had it, since their own terminals change only now.
                self.relays.copy_window_size();
                self.processes.signal(signal);
            }
            Signal::CONT => {
                // `suspend` continues the ranks itself, and a second SIGCONT could undo the next Ctrl-Z.
                if self.stops_since_continued == 0 {
                    self.continue_ranks();
                }
                self.stops_since_continued = 0;
            }
            _ => self.forward(signal, is_from_ranks_group),
        }
    }

    fn forward(&mut self, signal: Signal, is_from_ranks_group: bool) {
        if is_from_ranks_group {
            self.processes.signal_outside_group(signal);
        } else {
            self.processes.signal(signal);
        }
    }

    fn on_request_to_end(&mut self, signal: Signal, is_from_ranks_group: bool) {
        self.outcome.stop_reason.get_or_insert(StopReason::Interrupted);
        let Some(ending_since) = self.ending_since else {
            self.forward(signal, is_from_ranks_group);
            if is_from_ranks_group {
                self.outcome.excuse_ranks_ended_by(signal.as_raw());
            }
            if signal == Signal::INT {
                self.notice_due = Some(self.clock.read() + WAITING_NOTICE_DELAY);
            }
            return self.begin_grace_period();
        };
        // A user who presses Ctrl-C again does not want to wait. Other signals often come twice at once:
        // `timeout` signals its child and then its group, and both a terminal and a shell send SIGHUP.
        if signal == Signal::INT || ending_since.elapsed() >= REPEATED_SIGNAL_DELAY {
            self.kill_ranks();
        }
    }

    fn begin_grace_period(&mut self) {
        // A rank that is stopped would not act on its signal.
        self.continue_ranks();
        self.ending_since = Some(Instant::now());
        self.set_deadline(self.rules.grace);
    }

    fn kill_ranks(&mut self) {
        self.processes.signal(Signal::KILL);
        self.deadline = None;
        self.notice_due = None;
    }

    /// Stops the ranks and the launcher, and continues the ranks when the launcher is continued.
    fn suspend(&mut self, signal: Signal, is_from_ranks_group: bool) {
        let was_lent = self.terminal.is_lent();
        self.forward(Signal::TSTP, is_from_ranks_group);
        self.stops_since_continued += 1;
        stop_this_process(signal);
        self.terminal.forget_loan();
        // `continue_ranks` can make a rank in the background ask for the terminal twice, and the second
        // answer could undo the next Ctrl-Z.
        if was_lent {
            self.terminal.lend();
        }
        self.continue_ranks();
    }

    fn continue_ranks(&mut self) {
        self.processes.signal(Signal::CONT);
        // SIGCONT discards pending stop signals, and reaches the group's leader last. A rank may have been
        // stopped by the terminal again before that, and the leader then has no SIGTTIN to pass on. A
        // SIGCONT that leaves the leader out makes such a rank try once more.
        if self.terminal.are_ranks_in_background() {
            self.processes.continue_each_member();
        }
    }

    /// The terminal has stopped the ranks, because one of them has used it from the background.
    fn on_ranks_need_terminal(&mut self, signal: Signal) {
        // After the last rank, nothing would take the terminal back.
        if self.running_ranks == 0 {
            return;
        }
        if self.terminal.lend() {
            self.continue_ranks();
        } else {
            // The whole job is in the background, so it stops until the user brings it forward.
            let _ = kill_current_process_group(signal);
        }
    }

    /// The launcher, or another program in its pipeline, has used the terminal from the background.
    fn on_own_group_needs_terminal(&mut self, signal: Signal) {
        // The user may have brought the job forward since the signal. A shell then sends no SIGCONT,
        // because it has not seen the launcher stop.
        if self.terminal.take_back() || self.terminal.is_launcher_in_foreground() {
            let _ = kill_current_process_group(Signal::CONT);
        } else if self.stops_since_continued < MAX_STOPS_WITHOUT_EFFECT {
            self.suspend(signal, false);
        } else {
            // No shell is left to bring the job forward. The kernel hangs up on such a job too.
            self.on_request_to_end(Signal::HUP, false);
        }
    }
}

/// The write may block, and the launcher's thread has to go on watching the ranks.
fn tell_user(message: &str) {
    let line = format!("rankwise: {message}\n");
    log_thread::submit(move || drop(std::io::stderr().write_all(line.as_bytes())));
}
