//! The monitor's thread.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rankwise_backend::{Error, ErrorKind, Result};
use rankwise_store::__private::blame;

use super::abort_round::{AbortRound, allow_aborts};
use super::departure;
use super::desync::DesyncCheck;
use super::diagnosis_round::DiagnosisRounds;
use super::event_log::{EventLog, JobEvent, LogEntry};
use super::heartbeat::Heartbeat;
use super::liveness::Liveness;
use super::silence::Silence;
use super::stop::stop;
use crate::config::timeouts::{CUT_OFF_LINGER, MIN_MONITOR_PAUSE};
use crate::dump::keep_for_exit;
use crate::job::JobState;
use crate::state::{GroupId, GroupRegistry, GroupState};
use crate::store::WireError;
use crate::util::log;

/// The store counts as failed after this many failed ticks in a row. A single one may be this
/// process's own trouble, such as a lack of file descriptors.
const MAX_FAILED_TICKS: u32 = 3;

/// Beyond this many ranks the shortest pause grows with the job, so that all ranks together cannot
/// swamp the store after an event.
const MAX_RANKS_AT_MIN_PAUSE: f64 = 8.0;

pub(super) fn run(registry: &GroupRegistry, store_silence: Arc<Mutex<Silence>>) {
    let result = Monitor::new(registry, store_silence).run();
    stop(registry, result.err());
}

struct Monitor<'a> {
    registry: &'a GroupRegistry,
    job: &'a JobState,
    log: EventLog<'a>,
    heartbeat: Heartbeat<'a>,
    liveness: Liveness<'a>,
    diagnosis_rounds: DiagnosisRounds<'a>,
    /// Set while the latest event is an `AbortRequest`.
    abort_round: Option<AbortRound>,
    desync_checks: HashMap<GroupId, DesyncCheck>,
    /// By group name. They are kept, since one can arrive before this rank has made its end of a link.
    root_causes: HashMap<String, Error>,
    /// The errors of the `LinksFailed` events, by the name of the links' group.
    link_failures: HashMap<String, Error>,
    /// When this rank last learnt that a living rank is cut off.
    last_cut_off: Option<Instant>,
}

impl<'a> Monitor<'a> {
    fn new(registry: &'a GroupRegistry, store_silence: Arc<Mutex<Silence>>) -> Self {
        let job = &*registry.job;
        Self {
            registry,
            job,
            log: EventLog::new(job),
            heartbeat: Heartbeat::new(job, store_silence),
            liveness: Liveness::new(job),
            diagnosis_rounds: DiagnosisRounds::new(job),
            abort_round: None,
            desync_checks: HashMap::new(),
            root_causes: HashMap::new(),
            link_failures: HashMap::new(),
            last_cut_off: None,
        }
    }

    /// Ticks until the rank has left the job. An error is a failure of the store.
    fn run(mut self) -> Result<()> {
        // The pause is short after anything has happened, and grows while nothing does.
        let longest_pause = self.job.poll_rate().period();
        let shortest_pause = self.shortest_pause().min(longest_pause);
        let mut pause = shortest_pause;
        let mut failed_ticks = 0;
        loop {
            let is_leaving = self.job.is_leaving();
            match self.tick(is_leaving) {
                Ok(_) if self.job.has_monitor_stopped() => return Ok(()),
                Ok(_) if is_leaving && self.can_leave() => {
                    // The store's host may have gone already, which does a leaving rank no harm.
                    let _ = departure::leave_job(self.job, &mut self.log, &mut self.heartbeat);
                    return Ok(());
                }
                Ok(had_events) => {
                    failed_ticks = 0;
                    if had_events {
                        pause = shortest_pause;
                    }
                }
                Err(_) if self.job.has_store_host_left() || is_leaving => return Ok(()),
                Err(error) => {
                    failed_ticks += 1;
                    if failed_ticks == MAX_FAILED_TICKS {
                        return Err(error);
                    }
                    pause = longest_pause;
                }
            }
            let was_woken = self.job.monitor_wakeup.wait_and_clear(pause);
            pause = if was_woken { shortest_pause } else { longest_pause.min(pause * 3 / 2) };
        }
    }

    /// Nobody waits for lost ranks. But one that is only cut off has yet to read why, before the event log is
    /// deleted or the store ends.
    fn can_leave(&self) -> bool {
        let linger = self.job.poll_rate().scale(CUT_OFF_LINGER);
        let is_cut_recent = self.last_cut_off.is_some_and(|time| time.elapsed() < linger);
        self.registry.groups().is_empty() && !is_cut_recent
    }

    fn shortest_pause(&self) -> Duration {
        MIN_MONITOR_PAUSE.mul_f64((self.job.info.size() as f64 / MAX_RANKS_AT_MIN_PAUSE).max(1.0))
    }

    /// Returns whether it read or appended an event, after which more is likely to happen soon.
    fn tick(&mut self, is_leaving: bool) -> Result<bool> {
        self.heartbeat.keep_alive()?;
        let mut has_read_event = false;
        while let Some(entry) = self.log.read_next()? {
            self.handle(entry)?;
            has_read_event = true;
        }

        let groups = self.registry.groups();
        // A rank that has finished stops watching. When a whole job ends, each rank would otherwise
        // search around the ring past all those that have left before it.
        if !groups.iter().all(|group| group.lifecycle().can_be_forgotten()) {
            self.liveness.check_neighbours()?;
        }

        // A tick appends at most one event. If another rank's event takes its place in the log, the
        // next tick reads that one, and then decides afresh.
        let mut event = self.liveness.unannounced_loss().cloned().map(JobEvent::RankLost);
        for group in &groups {
            self.apply_known_failures(group);
        }
        self.diagnosis_rounds.send_due_answers()?;
        let is_settled = pass_failures_on(&groups);
        for group in &groups {
            if event.is_none() {
                event = self.diagnosis_rounds.request_for(group).map(JobEvent::DiagnosisRequest);
            }
            self.check_calls_and_leave_if_done(group, is_leaving)?;
        }
        if event.is_none() {
            event = self.unannounced_link_failure();
        }
        if event.is_none() {
            event = self.diagnosis_rounds.coordinate(&mut self.heartbeat)?;
        }
        if event.is_none() && is_settled {
            event = match &mut self.abort_round {
                Some(round) => round.advance(self.job, &mut self.heartbeat)?,
                None => AbortRound::request(self.job, &groups),
            };
        }
        let Some(event) = event else { return Ok(has_read_event) };
        if let JobEvent::RootCause { error, .. } = &event {
            // The launcher is told first, since ranks may exit as soon as they have read the event.
            blame(self.job.monitors_store(), error.to_error().ranks())?;
        }
        self.log.try_append(&event)?;
        Ok(true)
    }

    fn unannounced_link_failure(&self) -> Option<JobEvent> {
        let is_announced = |group: &str| self.link_failures.contains_key(group);
        let (group, error) = self.job.unannounced_link_failures(is_announced).pop_first()?;
        Some(JobEvent::LinksFailed { group, error: WireError::from(&error) })
    }

    fn handle(&mut self, LogEntry { number, event }: LogEntry) -> Result<()> {
        self.abort_round = None;
        match event {
            JobEvent::RankLost(lost) => self.job.mark_lost(lost.rank, lost.how),
            JobEvent::StoreHostLeft => self.job.mark_store_host_left(),
            JobEvent::DiagnosisRequest(request) => self.diagnosis_rounds.answer(number, request)?,
            JobEvent::AbortRequest { coordinator } => {
                self.abort_round = Some(AbortRound::new(self.job, number, coordinator));
            }
            JobEvent::AbortsAllowed => allow_aborts(&self.registry.groups()),
            JobEvent::LinksFailed { group, error } => {
                self.link_failures.entry(group).or_insert_with(|| error.to_error());
            }
            JobEvent::Warning { group, text } => {
                self.diagnosis_rounds.close_unless_for_failure(&group);
                if self.registry.groups().iter().any(|own| own.info.name == group) {
                    log::warn(self.job.info.rank, text);
                }
            }
            JobEvent::RootCause { groups, error, cut_off, vanished } => {
                if let Some(lost) = cut_off {
                    self.last_cut_off = Some(Instant::now());
                    self.job.mark_lost(lost.rank, lost.how);
                }
                for group in groups {
                    self.diagnosis_rounds.watch_vanished(&group, &vanished);
                    self.diagnosis_rounds.close(&group);
                    self.root_causes.entry(group).or_insert_with(|| error.to_error());
                }
            }
        }
        // Each event is applied before the next is read. So the first event that explains a group's
        // failure becomes its root cause, and that is the same event on every rank.
        for group in self.registry.groups() {
            self.apply_known_failures(&group);
        }
        Ok(())
    }

    /// Fails `group` if the event log has given a reason to.
    fn apply_known_failures(&mut self, group: &Arc<GroupState>) {
        let lifecycle = group.lifecycle();
        if lifecycle.is_destroyed() || lifecycle.root_cause().is_some() {
            return;
        }
        let info = &group.info;
        let own_cause = self.root_causes.get(&info.name);
        let parents_cause = self.inherited_failure(group);
        if let Some(root_cause) = own_cause.or(parents_cause) {
            group.set_root_cause(root_cause);
        } else if let Err(loss) = self.job.check_none_lost(&info.members) {
            // A lost member explains any failure of the group, so no diagnosis round is needed.
            self.diagnosis_rounds.close(&info.name);
            let root_cause = with_waiting_call(loss, group);
            group.set_root_cause(&root_cause);
            // The group's links look for it here.
            self.root_causes.insert(info.name.clone(), root_cause);
        } else {
            self.diagnosis_rounds.fail_if_under_diagnosis(group);
        }
    }

    /// For a direction of a link, the failure that it gets from the group that made it.
    fn inherited_failure(&self, direction: &GroupState) -> Option<&Error> {
        let link = &direction.info;
        let parent = link.ancestry.fails_with.as_ref()?;
        if let Some(error) = self.link_failures.get(parent) {
            return Some(error);
        }
        let root_cause = self.root_causes.get(parent)?;
        let is_third_ranks_fault = root_cause.kind() != ErrorKind::Aborted
            && !root_cause.ranks().is_empty()
            && root_cause.ranks().iter().all(|rank| !link.members.contains(rank));
        // The peer cannot make its end once the group has failed, so a link needs both to live on.
        let has_both_ends = direction.has_both_ends.load(Ordering::Relaxed);
        if is_third_ranks_fault && has_both_ends { None } else { Some(root_cause) }
    }

    fn check_calls_and_leave_if_done(
        &mut self,
        group: &Arc<GroupState>,
        is_leaving: bool,
    ) -> Result<()> {
        if group.call_log.has_desync_check() {
            let check = self.desync_checks.entry(group.info.id);
            check.or_insert_with(|| DesyncCheck::new(&group.info)).run(group)?;
        }
        let lifecycle = group.lifecycle();
        if lifecycle.can_be_forgotten() || (is_leaving && !lifecycle.is_handling_failure()) {
            departure::leave_group(group, &mut self.heartbeat)?;
            self.desync_checks.remove(&group.info.id);
            keep_for_exit(group);
            self.registry.remove(group);
        }
        Ok(())
    }
}

/// Fails the groups that may send on the void results of one that has failed. Returns false if a failure
/// has yet to be diagnosed, since it is passed on only after that.
fn pass_failures_on(groups: &[Arc<GroupState>]) -> bool {
    let mut is_settled = true;
    for group in groups.iter().filter(|group| group.has_ended()) {
        let lifecycle = group.lifecycle();
        is_settled &= !lifecycle.needs_diagnosis();
        // The thread that has failed the group does this too, but may not have got that far.
        if lifecycle.is_abort_held() {
            group.spread_failure();
        }
    }
    for group in groups {
        if let Some(control) = group.control.upgrade() {
            control.inherit_failure();
        }
        is_settled &= !group.lifecycle().needs_diagnosis();
    }
    is_settled
}

/// Puts the group's name, and this rank's oldest unfinished call in it, before the message of `error`.
fn with_waiting_call(error: Error, group: &GroupState) -> Error {
    let name = &group.info.name;
    match group.recorder.get(group.recorder.last_completed() + 1) {
        Some(call) => error.context(format_args!("{call} in group {name:?}")),
        None => error.context(format_args!("group {name:?}")),
    }
}
