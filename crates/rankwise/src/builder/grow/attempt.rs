//! One attempt to form a larger group. Members and newcomers take the same steps.

use std::sync::Arc;
use std::time::Duration;

use rankwise_backend::{CommBackend, Deadline, Error, Result};
use rankwise_store::Store;
use serde::{Deserialize, Serialize};

use crate::builder::backend_choice::{ChosenBackend, placement};
use crate::builder::generation::{Generation, GenerationConfig};
use crate::config::Settings;
use crate::config::timeouts::NEWCOMER_TIMEOUT;
use crate::engine::{BackendRequest, Interrupt, OwnedComm};
use crate::group::agree_on_connection;
use crate::job::{JobInfo, JobOrigin, StoreIdentity};
use crate::memory::Device;
use crate::op::{Barrier, CallOptions};
use crate::record::SetupWait;
use crate::rendezvous::{JoinConfig, Round, WaitChecks};
use crate::state::{CallError, CallResult};

/// The group that an attempt is to make.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Plan {
    /// No other attempt has it.
    pub name: String,
    pub origin: JobOrigin,
    /// The job ranks of the members, and then those of the newcomers.
    pub ranks: Vec<usize>,
    /// The ids of the newcomers, in that order.
    pub newcomers: Vec<u64>,
}

impl Plan {
    /// A newcomer's rank in the new group.
    pub fn rank_of(&self, id: u64) -> Option<usize> {
        let index = self.newcomers.iter().position(|&other| other == id)?;
        (self.ranks.len() + index).checked_sub(self.newcomers.len())
    }

    /// The job ranks of the newcomers that `error` names.
    pub fn newcomers_at_fault(&self, error: &Error) -> Vec<usize> {
        let newcomers = self.ranks.iter().rev().take(self.newcomers.len());
        newcomers.copied().filter(|job_rank| error.ranks().contains(job_rank)).collect()
    }
}

/// What a member or a newcomer brings to an attempt.
pub(super) struct Participant<'a> {
    pub store: &'a Arc<dyn Store>,
    /// The same store, for this thread's own requests.
    pub watched_store: &'a dyn Store,
    pub store_identity: StoreIdentity,
    pub device: &'a Device,
    pub request: &'a BackendRequest,
    pub settings: &'a Settings,
    /// For the backend to connect.
    pub timeout: Option<Duration>,
    pub wait: &'a SetupWait,
    pub interrupt: Interrupt<'a>,
}

impl Participant<'_> {
    /// Takes part as `rank` of the new group. While the store works, it succeeds on all or on none.
    pub fn attempt(&self, plan: &Plan, rank: usize) -> Result<Generation> {
        let generation = Generation::start(self.meet(plan, rank)?)?;
        let comm = &generation.comm;
        let connected = self.connect(comm).map_err(CallError::explain);
        if let Err(error) = agree_on_connection(&comm.state, connected, self.timeout) {
            comm.state.set_root_cause(&error);
            // The generation ends here. Its keys would stay if it waited for a dead newcomer to leave.
            for job_rank in plan.newcomers_at_fault(&error) {
                comm.state.job.mark_lost(job_rank, "it could not join".into());
            }
            return Err(error);
        }
        Ok(generation)
    }

    fn connect(&self, comm: &OwnedComm) -> CallResult<()> {
        comm.create(self.timeout, self.interrupt)?;
        // A backend may connect only at its first call. A newcomer that it cannot reach should fail this
        // attempt, and not the group that the members go on with.
        let options = CallOptions::new(self.device.clone(), self.timeout);
        comm.run(&options.call(), &mut Barrier)?;
        comm.synchronize()
    }

    fn meet(&self, plan: &Plan, rank: usize) -> Result<GenerationConfig> {
        let settings = self.settings.for_size(plan.ranks.len());
        let config = JoinConfig {
            store: self.watched_store,
            backend: &self.request.backend.info(),
            settings: &settings,
            name: &plan.name,
            rank,
            members: &plan.ranks,
            placement: placement(self.request),
            wait: self.wait,
            why_absent: &|_| Ok(None),
        };
        // All were ready a moment ago, so a short timeout tells which newcomers have died unseen.
        let deadline = Deadline::new(Some(settings.poll_rate.scale_with_reads(NEWCOMER_TIMEOUT)));
        let round = Round::only(&config);
        round.join(&WaitChecks { timeout: &|| deadline.check(), interrupt: self.interrupt })?;

        let job = JobInfo {
            store: Arc::clone(self.store),
            store_identity: self.store_identity,
            origin: plan.origin.clone(),
            name: plan.name.clone(),
            rank: plan.ranks[rank],
            ranks: plan.ranks.clone(),
            store_host: round.store_host()?,
            pytorch: None,
        };
        let chosen = ChosenBackend::new(self.request, job.size(), || round.needs_tcp())?;
        let device = self.device.clone();
        Ok(GenerationConfig { job, settings, device, request: self.request.clone(), chosen })
    }
}
