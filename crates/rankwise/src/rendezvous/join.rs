//! The rendezvous protocol.
//!
//! 1. Each member claims its rank, and compares its set-up with that of the first to arrive.
//! 2. Each adds one to a counter. The member that brings it to the group's size proposes success.
//! 3. The others wait for the result. One that finds a reason to give up proposes that error.
//!
//! The first proposal stands, so all members agree on whether the group formed.
//!
//! A name can be used again. Each rendezvous under it is a *round*, with keys of its own: round 0 of
//! `world` makes the group `world`, and round 1 makes `world#1`.

use rankwise_backend::{BackendInfo, Error, ErrorKind, Result};
use rankwise_store::Store;

use super::records::{Placement, RankRecord, Setup};
use crate::config::{Settings, time_to_read_all};
use crate::record::SetupWait;
use crate::store::{self, GroupKeys, WireError, rendezvous_round_key};
use crate::util::error::as_seen_by_peers;
use crate::util::hash;
use crate::util::process::Process;

/// The id of the group, or the reason why it did not form.
type Outcome = Result<u64, WireError>;

pub(crate) struct JoinConfig<'a> {
    pub store: &'a dyn Store,
    pub backend: &'a BackendInfo,
    pub settings: &'a Settings,
    pub name: &'a str,
    /// This rank in the new group.
    pub rank: usize,
    /// Each member's rank in the job.
    pub members: &'a [usize],
    /// `None` if the backend is settled.
    pub placement: Option<Placement>,
    /// It is told which members are missing.
    pub wait: &'a SetupWait,
    /// Given a rank of the new group, returns the reason why it will never arrive, if one is known.
    pub why_absent: &'a dyn Fn(usize) -> Result<Option<Error>>,
}

impl JoinConfig<'_> {
    fn add_context(&self, error: Error) -> Error {
        error.context(format_args!("cannot form group {:?}", self.name))
    }
}

/// What a waiting rank checks in each pass. An error from either ends the rendezvous for all members.
pub(crate) struct WaitChecks<'a> {
    /// Its error blames the members that have not arrived.
    pub timeout: &'a dyn Fn() -> Result<()>,
    /// Its error is passed on as it is, even if it is another group's timeout.
    pub interrupt: &'a dyn Fn() -> Result<()>,
}

/// One rendezvous.
pub(crate) struct Round<'a> {
    config: &'a JoinConfig<'a>,
    process: Process,
    /// The round counter's value, as it is stored. A name that is used only once has no counter.
    counter: Option<Vec<u8>>,
    number: u64,
    /// The group's name with its round, which is unique in the store.
    pub name: String,
}

impl<'a> Round<'a> {
    /// The round that this rank should join. The other members do not hear of it yet.
    pub fn find(config: &'a JoinConfig<'a>) -> Result<Self> {
        Self::first_open(config).map_err(|error| config.add_context(error))
    }

    /// The one round of a name that is never used again.
    pub fn only(config: &'a JoinConfig<'a>) -> Self {
        let name = config.name.to_owned();
        Self { config, process: Process::current(), counter: None, number: 0, name }
    }

    /// Waits until all members have arrived, and returns a random number that they all share.
    pub fn join(&self, checks: &WaitChecks<'_>) -> Result<u64> {
        let id = self.run(checks).map_err(|error| self.config.add_context(error))?;
        self.config.wait.clear_missing();
        Ok(id)
    }

    /// After [`join`](Self::join), whether some members cannot share memory, and none has named `shm`.
    pub fn needs_tcp(&self) -> Result<bool> {
        Ok(store::read(self.config.store, &self.keys().needs_tcp())? == Some(true))
    }

    /// After [`join`](Self::join), the process of job rank 0 if that is a member and hosts the store.
    pub fn store_host(&self) -> Result<Option<Process>> {
        let Some(rank) = self.config.members.iter().position(|&job_rank| job_rank == 0) else {
            return Ok(None);
        };
        Ok(self.record_of(rank)?.filter(|record| record.hosts_store).map(|record| record.process))
    }

    fn first_open(config: &'a JoinConfig<'a>) -> Result<Self> {
        let mut round = Self::current(config)?;
        // A failed round stays open, so that late ranks learn why it failed, until a member tries again.
        while round.is_over_for_this_process()? {
            round.close()?;
            round = Self::current(config)?;
        }
        Ok(round)
    }

    fn current(config: &'a JoinConfig<'a>) -> Result<Self> {
        let counter = config.store.compare_set(&rendezvous_round_key(config.name), b"", b"0")?;
        let number = String::from_utf8_lossy(&counter).parse().unwrap_or(0);
        let name = match number {
            0 => config.name.to_owned(),
            _ => format!("{}#{number}", config.name),
        };
        Ok(Self { config, process: Process::current(), counter: Some(counter), number, name })
    }

    /// Makes the next rendezvous under this name use a new round. Several members may call it.
    fn close(&self) -> Result<()> {
        let Some(counter) = &self.counter else { return Ok(()) };
        let key = rendezvous_round_key(self.config.name);
        let next = self.number.wrapping_add(1).to_string();
        self.config.store.compare_set(&key, counter, next.as_bytes())?;
        Ok(())
    }

    fn keys(&self) -> GroupKeys<'_> {
        GroupKeys(&self.name)
    }

    fn job_rank(&self) -> usize {
        self.config.members[self.config.rank]
    }

    fn record_of(&self, rank: usize) -> Result<Option<RankRecord>> {
        RankRecord::read(self.config.store, &self.name, rank)
    }

    fn is_over_for_this_process(&self) -> Result<bool> {
        let Some(RankRecord { process: holder, .. }) = self.record_of(self.config.rank)? else {
            return Ok(false);
        };
        if holder.has_ended(&self.process) {
            // This process replaces one that died in this round, which can therefore never succeed.
            let _ = self.propose(Err(&ended_while_waiting(&holder, self.job_rank())))?;
            return Ok(true);
        }
        let has_result = self.config.store.get(&self.keys().rendezvous_result())?.is_some();
        Ok(has_result && holder == self.process)
    }

    fn run(&self, checks: &WaitChecks<'_>) -> Result<u64> {
        if let Some(conflict) = self.check_in()? {
            // This rank reports its own conflict, even if another error reached the store first.
            let _ = self.propose(Err(&conflict))?;
            // A second claim on a rank is no arrival. Counting it would close the round before the last
            // member has come and learnt why it failed.
            if self
                .record_of(self.config.rank)?
                .is_some_and(|record| record.process == self.process)
            {
                self.count_arrival()?;
            }
            return Err(conflict);
        }
        let is_last = self.count_arrival()?;
        let outcome = if is_last { self.propose(Ok(hash::nonce()))? } else { self.wait(checks)? };
        outcome.map_err(|error| error.to_error())
    }

    fn propose(&self, outcome: Result<u64, &Error>) -> Result<Outcome> {
        let outcome = outcome.map_err(WireError::from);
        store::propose(self.config.store, &self.keys().rendezvous_result(), &outcome)
    }

    /// Claims this rank and compares its set-up. Returns the conflict with another rank, if any.
    fn check_in(&self) -> Result<Option<Error>> {
        let JoinConfig { store, backend, settings, rank, members, .. } = *self.config;
        let record = RankRecord::new(self.process.clone(), store.is_served_by_this_process());
        let holder = store::propose(store, &self.keys().rank_record(rank), &record)?;
        if holder != record {
            let message = if holder.process == self.process {
                format!(
                    "two threads of {} both claim one rank; give each its own, or give their groups \
                     different names",
                    self.process
                )
            } else {
                format!(
                    "{} and {} both claim one rank; give each its own, and each job a new store",
                    holder.process, self.process
                )
            };
            let error = Error::new(ErrorKind::InvalidConfig, message);
            return Ok(Some(error.with_ranks([self.job_rank()])));
        }
        let placement = self.config.placement.clone();
        let setup = Setup::new(
            self.job_rank(),
            members.len(),
            backend,
            settings.heartbeat_timeout,
            placement,
        );
        let first = store::propose(store, &self.keys().setup(), &setup)?;
        if let (Some(own), Some(first)) = (&setup.placement, &first.placement) {
            self.vote_on_tcp(own, first)?;
        }
        Ok(setup.conflict_with(&first))
    }

    /// All ranks must take the same backend, so one that has named `shm` overrules the others.
    fn vote_on_tcp(&self, own: &Placement, first: &Placement) -> Result<()> {
        let key = self.keys().needs_tcp();
        if own.is_backend_named {
            return store::write(self.config.store, &key, &false);
        }
        if let (Some(own_scope), Some(first_scope)) = (&own.memory_scope, &first.memory_scope)
            && own_scope != first_scope
        {
            store::propose(self.config.store, &key, &true)?;
        }
        Ok(())
    }

    /// Returns whether this rank is the last to arrive.
    fn count_arrival(&self) -> Result<bool> {
        let JoinConfig { store, members, .. } = *self.config;
        let has_arrived = |rank| Ok(self.record_of(rank)?.is_some());
        let is_last =
            store::count_rank(store, &self.keys().arrived_count(), members.len(), has_arrived)?;
        if is_last {
            self.close()?;
        }
        Ok(is_last)
    }

    fn wait(&self, checks: &WaitChecks<'_>) -> Result<Outcome> {
        let JoinConfig { store, settings, members, .. } = *self.config;
        let result_key = self.keys().rendezvous_result();
        let mut watched_rank = self.config.rank;
        let mut loss = None;
        loop {
            // An interruption goes before a loss, since it may be the reason why that rank has left.
            if let Err(error) = (checks.interrupt)() {
                return self.propose(Err(&as_seen_by_peers(error, self.job_rank())));
            }
            if let Some(loss) = loss {
                return self.propose(Err(&loss));
            }
            if let Err(timeout) = (checks.timeout)() {
                return self.time_out(&timeout);
            }
            if let Some(outcome) = store::wait(store, &result_key, settings.poll_rate.period())? {
                return Ok(outcome);
            }
            // Each waiting rank checks one other in each pass, starting from its own neighbour.
            // Between them they soon find a dead rank, at a constant cost for each.
            watched_rank = (watched_rank + 1) % members.len();
            loss = self.check_for_loss(watched_rank)?;
        }
    }

    fn check_for_loss(&self, rank: usize) -> Result<Option<Error>> {
        // This is read before the record. Otherwise a rank that joined and finished between the two
        // reads would seem never to have come.
        let why_absent = (self.config.why_absent)(rank)?;
        let record = self.record_of(rank)?;
        self.config.wait.set_missing(self.config.members[rank], record.is_none());
        let Some(record) = record else { return Ok(why_absent) };
        if !record.process.has_ended(&self.process) {
            return Ok(None);
        }
        Ok(Some(ended_while_waiting(&record.process, self.config.members[rank])))
    }

    /// Names the ranks that never arrived.
    fn time_out(&self, timeout: &Error) -> Result<Outcome> {
        let JoinConfig { store, members, .. } = *self.config;
        // Only the first rank to time out reads every record. If all did, they would swamp the store.
        let timed_out_count = store.add(&self.keys().timed_out_count(), 1);
        if timed_out_count.is_ok_and(|count| count > 1) {
            let key = self.keys().rendezvous_result();
            if let Some(outcome) = store::wait(store, &key, time_to_read_all(members.len()))? {
                return Ok(outcome);
            }
        }
        let mut absent = Vec::new();
        for (rank, &job_rank) in members.iter().enumerate() {
            let is_absent = self.record_of(rank)?.is_none();
            self.config.wait.set_missing(job_rank, is_absent);
            if is_absent {
                absent.push(job_rank);
            }
        }
        self.close()?;
        let message = format!("{} waiting for ranks that never joined", timeout.message());
        self.propose(Err(&Error::new(ErrorKind::Timeout, message).with_ranks(absent)))
    }
}

fn ended_while_waiting(process: &Process, job_rank: usize) -> Error {
    let message = format!("{process} ended while it waited for the others");
    Error::new(ErrorKind::PeerLost, message).with_ranks([job_rank])
}
