//! Forms the first group of a job, in these steps:
//!
//! 1. Check the options, and read the settings.
//! 2. Connect to the store, and wait there for all ranks.
//! 3. Start the monitor, so that a rank that dies in the next step is noticed.
//! 4. Have the backend make its communicator.
//!
//! A newcomer to a running job takes step 1, and then those of [`grow`](super::grow).

use std::sync::Arc;
use std::time::Duration;

use rankwise_backend::{AnyBackend, CommBackend, Deadline, Error, ErrorKind, PYTORCH_HINT, Result};
use rankwise_store::__private::{exit_key, mark_admitted};
use rankwise_store::{Env, MemoryStore, Store};
use rankwise_util::secret::SECRET_VARIABLE;

use super::backend_choice::{ChosenBackend, placement};
use super::generation::{Generation, GenerationConfig};
use super::grow::Newcomer;
use crate::config::limits::MAX_RANKS;
use crate::config::timeouts::{CHILD_JOIN_TIMEOUT, FAILED_RENDEZVOUS_LINGER, NEWCOMER_TIMEOUT};
use crate::config::{Hint, Overrides, Settings};
use crate::engine::{BackendRequest, Interrupt, check_device_kind};
use crate::group::GroupHandle;
use crate::job::{JobInfo, JobOrigin, PyTorchStore, StoreIdentity};
use crate::memory::Device;
use crate::op::CallOptions;
use crate::record::{SetupWait, SetupWaitGuard};
use crate::rendezvous::{JoinConfig, Round, WaitChecks};
use crate::state::{CallError, GroupRegistry};
use crate::util::error::invalid_config;
use crate::util::log;

/// What a builder has been told about the group.
#[derive(Clone, Debug)]
pub(super) struct FirstGroup {
    pub device: Device,
    pub rank_source: RankSource,
    pub name: String,
    pub overrides: Overrides,
    pub hints: Vec<(String, String)>,
    pub joins_pytorch: bool,
    /// Set by `Builder::join`.
    pub is_newcomer: bool,
}

/// What the ranks know once they have met.
struct Meeting {
    job: JobInfo,
    chosen: ChosenBackend,
}

/// Where the rank, the size and the store come from.
#[derive(Clone, Debug)]
pub(super) enum RankSource {
    Given { rank: usize, size: usize, store: Arc<dyn Store> },
    Env(Env),
}

impl RankSource {
    fn rank(&self) -> usize {
        match self {
            Self::Given { rank, .. } => *rank,
            Self::Env(env) => env.rank(),
        }
    }

    fn size(&self) -> usize {
        match self {
            Self::Given { size, .. } => *size,
            Self::Env(env) => env.size(),
        }
    }

    fn check_range(&self) -> Result<()> {
        let rank = self.rank();
        let size = self.size();
        if let Self::Env(env) = self {
            tracing::info!("this is rank {rank} of {size}, from {}", env.launcher());
        }
        if rank >= size || size > MAX_RANKS {
            let message = format!("there is no rank {rank} of {size}; sizes are 1 to {MAX_RANKS}");
            return Err(invalid_config(message));
        }
        Ok(())
    }

    fn store_identity(&self) -> StoreIdentity {
        match self {
            Self::Given { store, .. } => StoreIdentity::Given(Arc::as_ptr(store).addr()),
            Self::Env(_) => StoreIdentity::FromEnvironment,
        }
    }
}

impl FirstGroup {
    pub fn form(mut self, backend: AnyBackend, interrupt: Interrupt<'_>) -> Result<GroupHandle> {
        let request = BackendRequest { backend, hints: self.hints.clone() };
        self.check_backend(&request)?;
        if self.joins_pytorch
            && let RankSource::Env(env) = &mut self.rank_source
        {
            // No such rank has a child that may join, but a child that tries is then told why.
            env.claim_rank();
            *env = env.for_pytorch()?;
        }
        self.rank_source.check_range()?;
        let settings = self.overrides.resolve(self.rank_source.size())?;
        let options = CallOptions::new(self.device.clone(), Some(settings.timeout));
        let rank = self.rank_source.rank();
        let interrupt = &|| {
            interrupt()?;
            self.overrides.interrupt.check(rank)
        };
        let is_newcomer = self.is_newcomer
            || matches!(&self.rank_source, RankSource::Env(env) if env.is_newcomer());
        let generation = if is_newcomer {
            self.join_running_job(&request, &settings, interrupt)?
        } else {
            self.start_job(request, settings, interrupt)?
        };
        Ok(generation.into_group(options))
    }

    fn start_job(
        &self,
        request: BackendRequest,
        settings: Settings,
        interrupt: Interrupt<'_>,
    ) -> Result<Generation> {
        let waiting = self.begin_wait(&settings);
        let Meeting { job, chosen } = if self.joins_pytorch {
            self.join_pytorch_job(&request, &settings)?
        } else {
            self.join_job(&request, &settings, &waiting.wait, interrupt)?
        };
        let device = self.device.clone();
        let generation =
            Generation::start(GenerationConfig { job, settings, device, request, chosen })?;

        let comm = &generation.comm;
        let job = comm.context.job();
        let create =
            || comm.create(Some(job.settings.timeout), interrupt).map_err(CallError::explain);
        match &job.info.pytorch {
            Some(pytorch) => pytorch.connect_once(job.info.rank, create)?,
            None => create()?,
        }
        Ok(generation)
    }

    fn join_running_job(
        &self,
        request: &BackendRequest,
        settings: &Settings,
        interrupt: Interrupt<'_>,
    ) -> Result<Generation> {
        if self.joins_pytorch {
            return Err(invalid_config(
                "a PyTorch job admits no newcomer; start all its ranks again",
            ));
        }
        if let RankSource::Env(env) = &self.rank_source
            && let Some(parent) = env.claim_rank()
        {
            return Err(invalid_config(format!(
                "this process has inherited its variables from process {parent}, which is a rank itself; \
                 start it with RANK=0 WORLD_SIZE=1 to run it alone, or with a RANK of its own to join"
            )));
        }
        let newcomer = Newcomer {
            name: &self.name,
            wanted_rank: self.rank_source.rank(),
            store: self.open_store(settings.timeout)?,
            store_identity: self.rank_source.store_identity(),
            device: &self.device,
            request,
            settings,
            interrupt,
        };
        let generation = newcomer.join()?;
        // The members count on this rank by now, so an error here must not fail it.
        let _ = report_admission_to_launcher();
        Ok(generation)
    }

    fn begin_wait(&self, settings: &Settings) -> SetupWaitGuard {
        let source = &self.rank_source;
        let waiting = SetupWaitGuard::default();
        let mut call = format!("the build of group {:?}", self.name);
        if self.joins_pytorch {
            call += &format!(" ({})", PyTorchStore::ADVICE_ON_WAITING);
        } else if let RankSource::Env(env) = source
            && let Some(advice) = env.loopback_advice()
        {
            call += &format!(" ({advice})");
        }
        waiting.wait.begin(source.rank(), call, Some(settings.timeout));
        // Other ranks may be waiting for this one in a group that it has built before.
        for registry in GroupRegistry::all() {
            if registry.job.is_rank(source.store_identity(), source.rank(), source.size())
                && let Some(group) = registry.groups().first()
            {
                group.add_setup_wait(&waiting.wait);
            }
        }
        waiting
    }

    /// Finds all that can be wrong with the backend or its hints before any other rank waits for this one.
    fn check_backend(&self, request: &BackendRequest) -> Result<()> {
        let backend = request.backend.info();
        check_device_kind(&backend, &self.device)?;
        ChosenBackend::on_one_machine(request)?;
        if std::env::var_os(SECRET_VARIABLE).is_some_and(|secret| secret.is_empty()) {
            let warning = format!("{SECRET_VARIABLE} is empty, so the job has no secret");
            log::warn(self.rank_source.rank(), warning);
        }
        for hint in Hint::from_env()?.iter().filter(|hint| !hint.is_for(&backend)) {
            if let Some(warning) = hint.unknown_backend_warning() {
                log::warn(self.rank_source.rank(), warning);
            }
        }
        Ok(())
    }

    fn open_store(&self, timeout: Duration) -> Result<Arc<dyn Store>> {
        match &self.rank_source {
            RankSource::Given { store, .. } => Ok(Arc::clone(store)),
            RankSource::Env(env) if self.joins_pytorch => env.pytorch_store(timeout),
            RankSource::Env(env) => env.store(timeout),
        }
    }

    fn join_job(
        &self,
        request: &BackendRequest,
        settings: &Settings,
        wait: &SetupWait,
        interrupt: Interrupt<'_>,
    ) -> Result<Meeting> {
        let join = |name: &str, timeout| {
            self.meet_other_ranks(name, timeout, request, settings, wait, interrupt)
        };
        let RankSource::Env(env) = &self.rank_source else {
            return join(&self.name, settings.timeout);
        };
        let Some(parent) = env.claim_rank() else {
            return join(&self.name, settings.timeout)
                .map_err(|error| add_loopback_advice(env, error));
        };
        // If every rank has started such a child, the children make a job. The name keeps it apart from a
        // group that the ranks themselves are building.
        let timeout = self.overrides.timeout.unwrap_or(settings.timeout.min(CHILD_JOIN_TIMEOUT));
        let mut children = join(&format!("{} of children", self.name), timeout)
            .map_err(|error| explain_inherited_rank(env, parent, timeout, error))?;
        // The first connection has the short timeout for every reply.
        children.job.store = self.open_store(settings.timeout)?;
        Ok(children)
    }

    fn meet_other_ranks(
        &self,
        name: &str,
        timeout: Duration,
        request: &BackendRequest,
        settings: &Settings,
        wait: &SetupWait,
        interrupt: Interrupt<'_>,
    ) -> Result<Meeting> {
        let rank = self.rank_source.rank();
        let size = self.rank_source.size();
        let store = self.open_store(timeout)?;
        let config = JoinConfig {
            store: &*store,
            backend: &request.backend.info(),
            settings,
            name,
            rank,
            members: &Vec::from_iter(0..size),
            placement: placement(request),
            wait,
            why_absent: &|other| self.exit_reported_by_launcher(&*store, other),
        };
        let round = Round::find(&config)?;
        let deadline = Deadline::new(Some(timeout));
        let joined = round.join(&WaitChecks { timeout: &|| deadline.check(), interrupt });
        if joined.is_err() && rank == 0 && store.is_served_by_this_process() {
            std::thread::sleep(settings.poll_rate.scale(FAILED_RENDEZVOUS_LINGER));
        }
        let id = joined?;
        let job = JobInfo {
            store: Arc::clone(&store),
            store_identity: self.rank_source.store_identity(),
            origin: JobOrigin { given_name: name.into(), root: round.name.clone(), size, id },
            name: round.name.clone(),
            rank,
            ranks: config.members.to_vec(),
            store_host: round.store_host()?,
            pytorch: None,
        };
        Ok(Meeting { job, chosen: ChosenBackend::new(request, size, || round.needs_tcp())? })
    }

    /// `rankwise run` writes to the store how each of its processes has ended.
    fn exit_reported_by_launcher(&self, store: &dyn Store, rank: usize) -> Result<Option<Error>> {
        // Ranks that the application has numbered itself need not be the launcher's.
        let RankSource::Env(_) = self.rank_source else { return Ok(None) };
        let Some(how) = store.get(&exit_key(rank))? else { return Ok(None) };
        let message = format!("a rank ended ({}) before it joined", String::from_utf8_lossy(&how));
        Ok(Some(Error::new(ErrorKind::PeerLost, message).with_ranks([rank])))
    }

    fn join_pytorch_job(&self, request: &BackendRequest, settings: &Settings) -> Result<Meeting> {
        let size = self.rank_source.size();
        let mut chosen = ChosenBackend::on_one_machine(request)?;
        chosen.hints.push((PYTORCH_HINT.into(), "1".into()));
        PyTorchStore::check_can_join(&chosen.info, settings, size)?;
        let job = JobInfo {
            store: Arc::new(MemoryStore::new()),
            store_identity: self.rank_source.store_identity(),
            origin: JobOrigin {
                given_name: self.name.clone(),
                root: self.name.clone(),
                size,
                id: 0,
            },
            name: self.name.clone(),
            rank: self.rank_source.rank(),
            ranks: (0..size).collect(),
            store_host: None,
            pytorch: Some(PyTorchStore(self.open_store(settings.timeout)?)),
        };
        Ok(Meeting { job, chosen })
    }
}

/// Tells `rankwise run` that this respawned rank was admitted; otherwise the launcher stops it when the members
/// exit. The launcher's store need not be the job's.
fn report_admission_to_launcher() -> Result<()> {
    let env = Env::read()?;
    if env.is_newcomer() {
        mark_admitted(&*env.store(NEWCOMER_TIMEOUT)?, env.rank())?;
    }
    Ok(())
}

fn add_loopback_advice(env: &Env, error: Error) -> Error {
    match env.loopback_advice() {
        Some(advice) if matches!(error.kind(), ErrorKind::Timeout | ErrorKind::Store) => {
            let message = format!("{}; {advice}", error.message());
            Error::new(error.kind(), message).with_ranks(error.ranks().iter().copied())
        }
        _ => error,
    }
}

/// The other ranks have done nothing wrong if they have no child to match this process.
fn explain_inherited_rank(env: &Env, parent: u32, timeout: Duration, error: Error) -> Error {
    if !matches!(error.kind(), ErrorKind::Timeout | ErrorKind::Store | ErrorKind::PeerLost) {
        return error;
    }
    invalid_config(format!(
        "this process has inherited its variables from process {parent}, which is rank {} of {} itself, \
         and the other ranks have not started such a child within {timeout:?}; start it with \
         RANK=0 WORLD_SIZE=1 to run it alone, or under `rankwise run` for a job of its own",
        env.rank(),
        env.size()
    ))
}
