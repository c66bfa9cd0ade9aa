//! Finds ranks that have died or frozen.
//!
//! The ranks that are still in the job form a ring. Each watches the heartbeat of the next, which
//! finds a frozen or remote rank within the heartbeat timeout. Each also looks in `/proc` for the
//! processes of both its neighbours, which finds a killed rank at once if it is on the same machine
//! and in the same container.
//!
//! A neighbour that sees a debugger holding a rank sends heartbeats for it, so that nobody counts it as
//! frozen.

use std::time::Instant;

use rankwise_backend::Result;

use super::event_log::LostRank;
use super::heartbeat::LatestHeartbeat;
use super::silence::Silence;
use crate::config::timeouts::LIVENESS_PERIOD;
use crate::job::JobState;
use crate::rendezvous::RankRecord;
use crate::util::log;
use crate::util::process::Process;

pub(super) struct Liveness<'a> {
    job: &'a JobState,
    own_process: Process,
    last_check: Option<Instant>,
    next: RingSide,
    previous: RingSide,
    /// A loss that this rank has found, and has not yet read back from the event log.
    unannounced: Option<LostRank>,
}

impl<'a> Liveness<'a> {
    pub fn new(job: &'a JobState) -> Self {
        Self {
            job,
            own_process: Process::current(),
            last_check: None,
            next: RingSide::new(Side::Next),
            previous: RingSide::new(Side::Previous),
            unannounced: None,
        }
    }

    /// Checks both neighbours, if that is due.
    pub fn check_neighbours(&mut self) -> Result<()> {
        let job = self.job;
        let is_due = self.last_check.is_none_or(|last| last.elapsed() >= LIVENESS_PERIOD);
        // A rank that the others have declared lost must not declare them lost in turn.
        if !is_due || self.unannounced_loss().is_some() || job.is_lost(job.info.rank) {
            return Ok(());
        }
        self.last_check = Some(Instant::now());
        let next = self.next.check(job, &self.own_process)?;
        let previous = self.previous.check(job, &self.own_process)?;
        self.unannounced = next.or(previous);
        Ok(())
    }

    /// The loss that this rank should append to the event log, if any.
    pub fn unannounced_loss(&self) -> Option<&LostRank> {
        self.unannounced.as_ref().filter(|loss| !self.job.is_lost(loss.rank))
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Next,
    Previous,
}

/// Watches the nearest rank on one side that is still in the job.
struct RingSide {
    side: Side,
    /// How many steps around the ring that rank is.
    distance: usize,
    neighbour: Option<Neighbour>,
}

impl RingSide {
    fn new(side: Side) -> Self {
        Self { side, distance: 1, neighbour: None }
    }

    fn check(&mut self, job: &JobState, own_process: &Process) -> Result<Option<LostRank>> {
        let size = job.info.size();
        while self.distance < size {
            let offset = if self.side == Side::Next { self.distance } else { size - self.distance };
            let neighbour = match &mut self.neighbour {
                Some(neighbour) => neighbour,
                None => self
                    .neighbour
                    .insert(Neighbour::new(job, (job.info.position() + offset) % size)?),
            };
            match neighbour.check(job, own_process, self.side)? {
                Status::Alive => return Ok(None),
                Status::Lost { how } => return Ok(Some(LostRank { rank: neighbour.rank, how })),
                Status::OutOfTheRing => {
                    self.neighbour = None;
                    self.distance += 1;
                }
            }
        }
        Ok(None)
    }
}

struct Neighbour {
    rank: usize,
    process: Option<Process>,
    last_heartbeat: LatestHeartbeat,
    silence: Silence,
    debugger_hold: Option<DebuggerHold>,
}

struct DebuggerHold {
    since: Instant,
    has_warned: bool,
}

enum Status {
    Alive,
    Lost {
        how: String,
    },
    /// It has left the job, or its loss is in the event log already.
    OutOfTheRing,
}

impl Neighbour {
    /// `position` is its rank in the job's first group.
    fn new(job: &JobState, position: usize) -> Result<Self> {
        let record = RankRecord::read(job.monitors_store(), &job.info.name, position)?;
        Ok(Self {
            rank: job.info.ranks[position],
            process: record.map(|record| record.process),
            last_heartbeat: LatestHeartbeat::default(),
            silence: Silence::new(&job.settings),
            debugger_hold: None,
        })
    }

    fn check(&mut self, job: &JobState, own_process: &Process, side: Side) -> Result<Status> {
        if job.is_lost(self.rank) {
            return Ok(Status::OutOfTheRing);
        }
        // The process is checked before the heartbeat is read, since a rank marks its heartbeat as left
        // before it exits. In the other order, a rank that did both in between would seem killed.
        let has_ended = self.process.as_ref().is_some_and(|process| process.has_ended(own_process));
        // In a job of two ranks both sides have the same neighbour, and one warning is enough.
        if side == Side::Next || job.info.size() > 2 {
            self.stand_in_if_debugged(job, own_process)?;
        }
        if side == Side::Previous && !has_ended {
            return Ok(Status::Alive);
        }
        let heartbeat = LatestHeartbeat::read(job, self.rank)?;
        if heartbeat.has_left() {
            return Ok(Status::OutOfTheRing);
        }
        if has_ended {
            return Ok(self.lost("was killed, or exited with work under way"));
        }
        if heartbeat != self.last_heartbeat {
            self.last_heartbeat = heartbeat;
            self.silence.reset();
        }
        if self.silence.check(Instant::now()) {
            let timeout = job.settings.heartbeat_timeout;
            return Ok(self.lost(&format!(
                "missed the heartbeat timeout of {timeout:?}; it is frozen, cut off or dead"
            )));
        }
        Ok(Status::Alive)
    }

    fn stand_in_if_debugged(&mut self, job: &JobState, own_process: &Process) -> Result<()> {
        let Some(process) =
            self.process.as_ref().filter(|one| one.is_held_by_debugger(own_process))
        else {
            self.debugger_hold = None;
            return Ok(());
        };
        let hold = self
            .debugger_hold
            .get_or_insert(DebuggerHold { since: Instant::now(), has_warned: false });
        // A tracer such as strace holds a process too, but only for moments.
        if hold.since.elapsed() < job.settings.heartbeat_timeout / 4 {
            return Ok(());
        }
        if !hold.has_warned {
            hold.has_warned = true;
            log::warn(job.info.rank, debugger_warning(self.rank, process));
        }
        let heartbeat = LatestHeartbeat::read(job, self.rank)?;
        if heartbeat.has_left() { Ok(()) } else { heartbeat.renew_for(job, self.rank) }
    }

    fn lost(&self, what_happened: &str) -> Status {
        let how = match &self.process {
            Some(process) => format!("{process} {what_happened}"),
            None => format!("its process {what_happened}"),
        };
        Status::Lost { how }
    }
}

pub(super) fn debugger_warning(rank: usize, process: &Process) -> String {
    format!("a debugger holds rank {rank} ({process}); waiting for it until the calls time out")
}
