//! The members' side: `grow`.

use std::collections::BTreeSet;

use rankwise_backend::{CommBackend, Error, Result};

use super::attempt::{Participant, Plan};
use super::waiting_list::{Announcement, WaitingList};
use crate::builder::backend_choice::placement;
use crate::builder::generation::Generation;
use crate::engine::SharedContext;
use crate::group::{GroupHandle, ProcessGroup};
use crate::job::JobState;
use crate::monitor::has_left_job;
use crate::op::Composite;
use crate::record::SetupWaitGuard;
use crate::rendezvous::Setup;
use crate::state::GroupState;
use crate::store::{self, GroupKeys, WireError};
use crate::util::log;
use crate::util::process::Process;

/// The member that decides who is admitted.
const LEADER: usize = 0;

impl<B: CommBackend> ProcessGroup<B> {
    /// Admits the processes that wait in [`Builder::join`](crate::Builder::join). All members call this.
    ///
    /// If nobody waits, it returns `None` after one small collective. Otherwise it returns a larger group,
    /// in which the members keep their ranks and the newcomers follow them. This group stays usable.
    ///
    /// A newcomer that has died, or that cannot connect, is left out with a warning. An error means that
    /// this group has failed.
    ///
    /// ```
    /// # let mut group = rankwise::ProcessGroup::builder(rankwise::Device::host()).build()?;
    /// # let mut weights = [0.0_f32; 8];
    /// if let Some(larger) = group.grow()? {
    ///     group = larger;
    ///     group.broadcast(&mut weights, 0)?;
    /// }
    /// # Ok::<(), rankwise::Error>(())
    /// ```
    #[track_caller]
    #[doc(alias = "ncclCommGrow")]
    pub fn grow(&self) -> Result<Option<Self>> {
        Ok(grow(&self.handle)?.map(Self::new))
    }
}

#[track_caller]
fn grow(group: &GroupHandle) -> Result<Option<GroupHandle>> {
    let state = &*group.comm.state;
    let is_leader = state.info.rank == LEADER;
    let mut leader = is_leader.then(|| Leader::new(state, &group.comm.context));
    let call_text = group.options.call().describe("grow");
    while let Some(plan) = agree_on_plan(group, leader.as_mut())? {
        let result = take_part(group, &plan, &call_text);
        if let Some(leader) = &mut leader {
            leader.end_attempt(&plan, result.as_ref().err());
        }
        if let Ok(generation) = result {
            return Ok(Some(generation.into_group(group.options_for_child())));
        }
    }
    Ok(None)
}

/// Returns the leader's plan for the next attempt, if it has one.
#[track_caller]
fn agree_on_plan(group: &GroupHandle, leader: Option<&mut Leader<'_>>) -> Result<Option<Plan>> {
    let can_grow = group.check_not_pytorch_job();
    group.run_composite(Composite::Grow, can_grow, |call| {
        // This also waits for all members, so that the newcomers need not.
        let has_candidates = leader.as_ref().is_some_and(|leader| leader.has_candidates());
        if call.all_gather_words(&[has_candidates.into()])?[LEADER] == 0 {
            return Ok(None);
        }
        let plan = leader.and_then(Leader::invite);
        Ok(store::decode(&call.broadcast_bytes(&store::encode(&plan), LEADER)?)?)
    })
}

fn take_part(group: &GroupHandle, plan: &Plan, call_text: &str) -> Result<Generation> {
    let state = &group.comm.state;
    let context = &group.comm.context;
    let waiting = SetupWaitGuard::default();
    let call_text = format!("{call_text} for group {:?}", plan.name);
    waiting.wait.begin(state.info.job_rank(), call_text, group.options.timeout);
    let participant = Participant {
        store: &state.job.info.store,
        watched_store: state.job.store(),
        store_identity: state.job.info.store_identity,
        device: &context.device,
        request: &context.request,
        settings: &state.job.settings,
        timeout: group.options.timeout,
        wait: &waiting.wait,
        interrupt: &|| state.check_not_ended_unexplained(),
    };
    participant.attempt(plan, state.info.rank)
}

/// The leader's part in one call of `grow`.
///
/// If a request to the store fails, it admits nobody. The newcomers then put themselves on the list again,
/// and if the store has failed for good, the monitor fails the group.
struct Leader<'a> {
    group: &'a GroupState,
    context: &'a SharedContext,
    list: WaitingList<'a>,
    /// The newcomers for the next attempt. It is `None` until they are taken from the list, which happens
    /// once, so that `grow` ends.
    candidates: Option<Vec<Announcement>>,
}

impl<'a> Leader<'a> {
    fn new(group: &'a GroupState, context: &'a SharedContext) -> Self {
        let job = &group.job;
        let list = WaitingList::new(job.store(), &job.info.origin.given_name, &group.info.device);
        Self { group, context, list, candidates: None }
    }

    fn has_candidates(&self) -> bool {
        match &self.candidates {
            Some(candidates) => !candidates.is_empty(),
            None => self.list.is_empty() == Ok(false),
        }
    }

    /// Sends a plan to the candidates that can be admitted, if there are any.
    fn invite(&mut self) -> Option<Plan> {
        self.try_to_invite().unwrap_or_else(|error| {
            self.warn(&error);
            None
        })
    }

    fn try_to_invite(&mut self) -> Result<Option<Plan>> {
        let candidates = match self.candidates.take() {
            Some(candidates) => candidates,
            None => self.list.take_all()?,
        };
        let mut invited = Vec::new();
        let mut ranks = self.group.info.members.clone();
        let mut free_ranks = FreeRanks::new(self.group);
        let own_process = Process::current();
        for candidate in candidates.into_iter().filter(|one| !one.process.has_ended(&own_process)) {
            let job_rank = free_ranks.take(candidate.wanted_rank)?;
            if self.check_setup(&candidate, job_rank)? {
                ranks.push(job_rank);
                invited.push(candidate);
            }
        }
        if invited.is_empty() {
            return Ok(None);
        }

        let origin = self.group.job.info.origin.clone();
        let number = self.group.job.store().add(&self.list.keys.attempt_count(), 1)?;
        let name = format!("{}/grow {number}", origin.given_name);
        let newcomers = invited.iter().map(|candidate| candidate.id).collect();
        let plan = Plan { name, origin, ranks, newcomers };
        let reply = Ok(plan.clone());
        for &id in &plan.newcomers {
            self.list.reply(id, &reply)?;
        }
        self.candidates = Some(invited);
        Ok(Some(plan))
    }

    /// Returns whether `candidate` is set up as the members are, and otherwise tells it what differs.
    fn check_setup(&self, candidate: &Announcement, job_rank: usize) -> Result<bool> {
        let info = &self.group.info;
        let backend = self.context.request.backend.info();
        let heartbeat_timeout = self.group.job.settings.heartbeat_timeout;
        let own = Setup::new(
            info.job_rank(),
            info.size(),
            &backend,
            heartbeat_timeout,
            placement(&self.context.request),
        );
        let other = candidate.setup.clone().placed_at(job_rank, info.size());
        let Some(conflict) = other.conflict_with(&own) else { return Ok(true) };
        let conflict = conflict.with_ranks([job_rank]);
        self.warn(&conflict.clone().context(&candidate.process));
        self.group.delete_with_group(self.list.keys.reply(candidate.id));
        self.list.reply(candidate.id, &Err(WireError::from(&conflict)))?;
        Ok(false)
    }

    /// Deletes the attempt's replies. After a failure, it keeps only the candidates to try again with.
    fn end_attempt(&mut self, plan: &Plan, failure: Option<&Error>) {
        for &id in &plan.newcomers {
            let _ = self.list.delete_reply(id);
        }
        let Some(error) = failure else { return };
        if !self.group.has_ended() {
            self.warn(error);
        }
        // No generation deletes these if the attempt has failed at its rendezvous.
        for key in GroupKeys(&plan.name).all(plan.ranks.len()) {
            self.group.delete_with_group(key);
        }
        let is_at_fault = |candidate: &Announcement| {
            plan.rank_of(candidate.id).is_some_and(|rank| error.ranks().contains(&plan.ranks[rank]))
        };
        let mut candidates = self.candidates.take().unwrap_or_default();
        if candidates.iter().any(is_at_fault) {
            candidates.retain(|candidate| !is_at_fault(candidate));
        } else {
            candidates.clear();
        }
        self.candidates = Some(candidates);
    }

    fn warn(&self, error: &Error) {
        let name = &self.group.info.name;
        log::warn(
            self.group.info.job_rank(),
            format!("group {name:?} left a newcomer out: {error}"),
        );
    }
}

/// Gives out job ranks. A newcomer gets the one that it wants, unless a rank that is still in the job has it.
struct FreeRanks<'a> {
    job: &'a JobState,
    /// Those of the group's members, and those given out so far.
    taken: BTreeSet<usize>,
    /// No rank of the job has this number or a higher one.
    next: usize,
}

impl<'a> FreeRanks<'a> {
    fn new(group: &'a GroupState) -> Self {
        let next = group.job.info.ranks.iter().max().map_or(0, |highest| highest + 1);
        Self { job: &group.job, taken: group.info.members.iter().copied().collect(), next }
    }

    fn take(&mut self, wanted: usize) -> Result<usize> {
        let rank = if self.is_free(wanted)? { wanted } else { self.next };
        self.taken.insert(rank);
        self.next = self.next.max(rank + 1);
        Ok(rank)
    }

    fn is_free(&self, rank: usize) -> Result<bool> {
        if self.taken.contains(&rank) {
            return Ok(false);
        }
        let job = self.job;
        Ok(!job.info.ranks.contains(&rank) || job.is_lost(rank) || has_left_job(job, rank)?)
    }
}
