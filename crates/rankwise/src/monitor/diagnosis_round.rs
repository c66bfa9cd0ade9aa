//! Explains a failure, or a long wait, so that all ranks get one explanation.
//!
//! 1. A rank whose group has failed or is slow appends a `DiagnosisRequest` to the event log. The
//!    first rank to do so is the round's *coordinator*.
//! 2. Every rank of the job reads the request, and writes a report on each of its groups. If the
//!    request has an error, the members fail the group too, which aborts their backends. A member that
//!    the error accuses of a broken connection is not failed yet, and answers a little later: whether its
//!    own backend fails meanwhile is evidence.
//! 3. The coordinator reads the reports, runs the diagnosis, and appends a `RootCause` or a `Warning`.
//!
//! A rank that is known to be lost needs no round; see `Monitor::apply_known_failures`.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use rankwise_backend::{ErrorKind, Result};
use rankwise_util::Stopwatch;

use super::event_log::{DiagnosisRequest, JobEvent, LostRank};
use super::heartbeat::{Heartbeat, LatestHeartbeat};
use super::vanished::VanishedRanks;
use crate::config::timeouts::{
    ACCUSED_RANK_GRACE, COORDINATOR_TIMEOUT, RANK_REPORT_TIMEOUT, WARN_AFTER,
};
use crate::diagnosis::{Evidence, find_root_cause, find_stall, may_be_broken_connection};
use crate::dump::{CollectedReports, DepartureRecord, Detail, RankReport};
use crate::job::JobState;
use crate::state::{ErrorOrigin, GroupRegistry, GroupState};
use crate::store::{self, WireError};

const TEXT_FOR_SILENT_RANK: &str = "no answer; perhaps dead, frozen or cut off";

/// The rounds that this rank has seen start, and not yet seen end.
pub(super) struct DiagnosisRounds<'a> {
    job: &'a JobState,
    /// By group name.
    open: HashMap<String, Round>,
    /// When each group last had a round for being slow.
    last_slow_round: HashMap<String, Instant>,
    vanished: VanishedRanks,
}

impl<'a> DiagnosisRounds<'a> {
    pub fn new(job: &'a JobState) -> Self {
        Self {
            job,
            open: HashMap::new(),
            last_slow_round: HashMap::new(),
            vanished: VanishedRanks::default(),
        }
    }

    /// Step 1: the request that this rank should append for `group`, if any.
    pub fn request_for(&mut self, group: &GroupState) -> Option<DiagnosisRequest> {
        let name = &group.info.name;
        let lifecycle = group.lifecycle();
        let is_needed = if lifecycle.needs_diagnosis() {
            !self.open.get(name).is_some_and(Round::is_for_failure)
        } else {
            self.needs_warning(group)
        };
        is_needed.then(|| DiagnosisRequest {
            group: name.clone(),
            coordinator: self.job.info.rank,
            symptom: group.unweighed_failure().as_ref().map(WireError::from),
        })
    }

    fn needs_warning(&mut self, group: &GroupState) -> bool {
        // All waiting ranks find the group slow at about the same time, and one warning serves them all.
        self.last_slow_round.retain(|_, started| started.elapsed() < WARN_AFTER / 2);
        if self.last_slow_round.contains_key(&group.info.name) || group.has_ended() {
            group.is_slow.store(false, Ordering::Relaxed);
            return false;
        }
        group.is_slow.load(Ordering::Relaxed)
    }

    /// Step 2: answers the request that is entry `number` of the event log.
    pub fn answer(&mut self, number: u64, request: DiagnosisRequest) -> Result<()> {
        let name = request.group.clone();
        if request.symptom.is_none() {
            self.last_slow_round.insert(name.clone(), Instant::now());
        }
        let groups = GroupRegistry::all_groups_of_rank(self.job);
        let diagnosed = groups.iter().find(|group| group.info.name == name);
        let members = diagnosed.map(|group| group.info.members.clone()).unwrap_or_default();
        self.open.insert(name.clone(), Round::new(self.job, number, request, members));
        if let Some(group) = diagnosed {
            self.fail_if_under_diagnosis(group);
        }
        self.send_due_answers()
    }

    /// Sends the answers that this rank owes, and has no reason to hold back any longer.
    pub fn send_due_answers(&mut self) -> Result<()> {
        let job = self.job;
        for round in self.open.values_mut().filter(|round| !round.has_answered) {
            let groups = GroupRegistry::all_groups_of_rank(job);
            let name = &round.request.group;
            let is_running = groups.iter().any(|one| one.info.name == *name && !one.has_ended());
            let is_early = round.stopwatch.read() < job.poll_rate().scale(ACCUSED_RANK_GRACE);
            if is_running && is_early && round.accused.contains(&job.info.rank) {
                continue;
            }
            let mut reports = Vec::new();
            for group in &groups {
                let detail = if group.info.name == *name { Detail::Calls } else { Detail::Counts };
                reports.push(RankReport::new(group, detail));
            }
            let key = job.keys().answer(round.number, job.info.rank);
            store::write(job.monitors_store(), &key, &reports)?;
            round.has_answered = true;
        }
        Ok(())
    }

    /// Fails `group` if another rank has asked about its failure. If that coordinator is overdue, this
    /// also stops waiting for it.
    pub fn fail_if_under_diagnosis(&mut self, group: &Arc<GroupState>) {
        let Some(round) = self.open.get_mut(&group.info.name) else { return };
        let Some(symptom) = &round.request.symptom else { return };
        let symptom = symptom.to_error();
        if !round.accused.contains(&self.job.info.rank) {
            group.set_error(&symptom, ErrorOrigin::Relayed);
        }
        if round.stopwatch.read() >= self.job.poll_rate().scale_with_reads(COORDINATOR_TIMEOUT) {
            match group.lifecycle().first_error() {
                Some(own) if own.origin == ErrorOrigin::Cause => group.set_root_cause(&own.error),
                _ => group.set_root_cause(&symptom),
            }
        }
    }

    /// Step 3: the result of a round that this rank coordinates, if one has enough reports. After that,
    /// the loss of each rank that the round has shown to have vanished.
    pub fn coordinate(&mut self, heartbeat: &mut Heartbeat<'_>) -> Result<Option<JobEvent>> {
        for round in self.open.values_mut() {
            if round.request.coordinator == self.job.info.rank
                && round.read_reports(self.job, heartbeat)?
            {
                round.read_departures(self.job, heartbeat)?;
                return Ok(Some(round.result(self.job)));
            }
        }
        Ok(self.vanished.unannounced_loss(self.job)?.map(JobEvent::RankLost))
    }

    /// Keeps watching `ranks` after the round for `group`, which they have not answered.
    pub fn watch_vanished(&mut self, group: &str, ranks: &[usize]) {
        let Some(round) = self.open.get(group) else { return };
        for &rank in ranks {
            self.vanished.watch(self.job, rank, round.number, round.stopwatch.clone());
        }
    }

    pub fn close(&mut self, group: &str) {
        self.open.remove(group);
    }

    /// A round for a failure may have replaced the one for slowness, and a warning must not end that.
    pub fn close_unless_for_failure(&mut self, group: &str) {
        if !self.open.get(group).is_some_and(Round::is_for_failure) {
            self.close(group);
        }
    }
}

struct Round {
    /// The request's number in the event log.
    number: u64,
    request: DiagnosisRequest,
    stopwatch: Stopwatch,
    /// The diagnosed group's members. It is empty on a rank that is not one of them.
    members: Vec<usize>,
    /// The ranks that the request names, if its error may be a broken connection.
    accused: Vec<usize>,
    has_answered: bool,
    /// Only the coordinator fills this and `reports`.
    heard_from: BTreeSet<usize>,
    reports: CollectedReports,
}

impl Round {
    fn new(job: &JobState, number: u64, request: DiagnosisRequest, members: Vec<usize>) -> Self {
        let stopwatch = job.poll_rate().stopwatch();
        let reports = CollectedReports::default();
        let accused = match &request.symptom {
            Some(error) if may_be_broken_connection(error.kind()) => {
                error.to_error().ranks().into()
            }
            _ => Vec::new(),
        };
        Self {
            number,
            request,
            stopwatch,
            members,
            accused,
            has_answered: false,
            heard_from: BTreeSet::new(),
            reports,
        }
    }

    fn is_for_failure(&self) -> bool {
        self.request.symptom.is_some()
    }

    fn evidence(&self) -> Evidence<'_> {
        let mut evidence =
            Evidence::new(&self.request.group, self.reports.dumps(), TEXT_FOR_SILENT_RANK);
        evidence.heard_from.extend(&self.heard_from);
        evidence
    }

    /// Reads the reports that have arrived since the last call, and returns whether there are enough.
    fn read_reports(&mut self, job: &JobState, heartbeat: &mut Heartbeat<'_>) -> Result<bool> {
        // The clock is read first, so that a coordinator that was held up still looks once more.
        let grace = if self.accused.is_empty() { Duration::ZERO } else { ACCUSED_RANK_GRACE };
        let is_overdue =
            self.stopwatch.read() >= job.poll_rate().scale(RANK_REPORT_TIMEOUT + grace);
        // The first pass reads the members' reports, which show whose else are needed.
        let is_first_pass = self.reports.is_empty();
        let primary_kind = self.evidence().primary_error().map(|error| error.kind());
        let ranks = if is_first_pass || primary_kind == Some(ErrorKind::Mismatch) {
            self.members.clone()
        } else {
            // A member may itself be waiting, in another group, for any rank of the job.
            job.info.ranks.clone()
        };

        let mut has_all = true;
        for rank in ranks {
            if job.is_lost(rank) || self.heard_from.contains(&rank) {
                continue;
            }
            heartbeat.keep_alive()?;
            match self.read_reports_of(job, rank)? {
                Some(reports) => {
                    self.heard_from.insert(rank);
                    self.reports.extend(reports);
                }
                None => has_all = false,
            }
        }
        let knows_cause = self.is_for_failure() && self.evidence().has_known_cause();
        Ok(is_overdue || knows_cause || (has_all && !is_first_pass))
    }

    /// Returns `None` if `rank` is still in the job and has not answered yet.
    fn read_reports_of(&self, job: &JobState, rank: usize) -> Result<Option<Vec<RankReport>>> {
        let key = job.keys().answer(self.number, rank);
        let mut reports: Vec<RankReport> = match store::read(job.monitors_store(), &key)? {
            Some(reports) => reports,
            None if LatestHeartbeat::read(job, rank)?.has_left() => Vec::new(),
            None => return Ok(None),
        };

        // A member that has left the diagnosed group wrote its last report on it when it left.
        let group = &self.request.group;
        if reports.iter().all(|report| report.group() != group)
            && let Some(group_rank) = self.members.iter().position(|&member| member == rank)
            && let Some(record) = DepartureRecord::read(job.monitors_store(), group, group_rank)?
        {
            reports.push(record.report);
        }
        Ok(Some(reports))
    }

    /// A chain of waits may lead to a rank that has left some other group. Its last report there says why.
    fn read_departures(&mut self, job: &JobState, heartbeat: &mut Heartbeat<'_>) -> Result<()> {
        let mut reports = Vec::new();
        for member in self.reports.unreported_members(&job.info.name) {
            if !self.heard_from.contains(&member.job_rank) {
                continue;
            }
            heartbeat.keep_alive()?;
            let record =
                DepartureRecord::read(job.monitors_store(), member.group, member.group_rank)?;
            reports.extend(record.map(|record| record.report));
        }
        self.reports.extend(reports);
        Ok(())
    }

    fn result(&self, job: &JobState) -> JobEvent {
        let mut evidence = self.evidence();
        if let Some(symptom) = &self.request.symptom {
            let root_cause = find_root_cause(&evidence, symptom.to_error());
            let error = WireError::from(&root_cause.error);
            let how = "it is alive, but cut off from the other ranks".to_owned();
            // The members of a smaller group may be the ones that are cut off, together.
            let covers_job = job
                .info
                .ranks
                .iter()
                .all(|&rank| job.is_lost(rank) || self.members.contains(&rank));
            let cut_off =
                root_cause.cut_off.filter(|_| covers_job).map(|rank| LostRank { rank, how });
            return JobEvent::RootCause {
                groups: root_cause.groups,
                error,
                cut_off,
                vanished: root_cause.vanished,
            };
        }
        evidence.waiting_rank = Some(self.request.coordinator);
        let details = match find_stall(&evidence) {
            Some(stall) => stall.details,
            None => "; every rank has made the call".to_owned(),
        };
        let group = self.request.group.clone();
        let text = format!("group {group:?} has been waiting for {WARN_AFTER:?}{details}");
        JobEvent::Warning { group, text }
    }
}
