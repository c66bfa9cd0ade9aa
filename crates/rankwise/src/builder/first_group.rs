//! Forms the first group of a job, in these steps:
//!
//! 1. Check the options, and read the settings.
//! 2. Connect to the store, and wait there for all ranks.
//! 3. Start the monitor, so that a rank that dies in the next step is noticed.
//! 4. Have the backend make its communicator.

use std::sync::Arc;
use std::time::Duration;

use rankwise_backend::{
    AnyBackend, BackendInfo, CommBackend, Deadline, Error, ErrorKind, PYTORCH_HINT, Result,
};
use rankwise_store::__private::exit_key;
use rankwise_store::{Env, MemoryStore, Store};

use crate::config::limits::MAX_RANKS;
use crate::config::timeouts::{CHILD_JOIN_TIMEOUT, FAILED_RENDEZVOUS_LINGER};
use crate::config::{Hint, Overrides, Settings, resolve_hints};
use crate::engine::{
    CommConfig, DeferredLaunches, Interrupt, OwnedComm, SharedContext, VoidResults,
};
use crate::group::GroupHandle;
use crate::job::{JobInfo, JobState, PyTorchStore, StoreIdentity};
use crate::memory::Device;
use crate::monitor::{MonitorGuard, close_groups_at_exit};
use crate::op::CallOptions;
use crate::record::{SetupWait, SetupWaitGuard};
use crate::rendezvous::{JoinConfig, RankRecord, Round, WaitChecks};
use crate::state::{Ancestry, CallError, GroupRegistry, Lifecycle};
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
        let backend_info = backend.info();
        self.check_backend(&backend_info)?;
        self.add_hints_from_env(&backend_info)?;
        if self.joins_pytorch
            && let RankSource::Env(env) = &mut self.rank_source
        {
            // No such rank has a child that may join, but a child that tries is then told why.
            env.claim_rank();
            *env = env.for_pytorch()?;
        }
        self.rank_source.check_range()?;
        let settings = self.overrides.resolve(self.rank_source.size())?;

        let waiting = self.begin_wait(&settings);
        let job_info = if self.joins_pytorch {
            self.hints.push((PYTORCH_HINT.into(), "1".into()));
            self.join_pytorch_job(&backend_info, &settings)?
        } else {
            self.join_job(&backend_info, &settings, &waiting.wait, interrupt)?
        };

        let registry = Arc::new(GroupRegistry::new(Arc::new(JobState::new(job_info, settings))));
        let monitor_guard = Arc::new(MonitorGuard::start(&registry)?);
        let context = Arc::new(SharedContext {
            backend,
            backend_info,
            hints: self.hints,
            device: self.device.clone(),
            registry,
            deferred_launches: DeferredLaunches::default(),
            void_results: VoidResults::default(),
        });
        let comm = connect(&context, interrupt)?;
        drop(waiting);
        close_groups_at_exit(&context.backend_info);

        let timeout = Some(context.job().settings.timeout);
        let options = CallOptions::new(self.device, timeout);
        Ok(GroupHandle::new(comm, options, Some(monitor_guard)))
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

    fn check_backend(&self, backend: &BackendInfo) -> Result<()> {
        let name = &backend.name;
        let device = self.device.id();
        if backend.device_kind != device.kind() {
            return Err(invalid_config(format!(
                "the {name} backend works on {} memory, but the group is on {device}; choose another \
                 device or backend (a builder's choice overrides RANKWISE_BACKEND)",
                backend.device_kind
            )));
        }
        Ok(())
    }

    /// Adds the hints in `RANKWISE_HINTS` to the builder's, and checks that the backend knows them all.
    fn add_hints_from_env(&mut self, backend: &BackendInfo) -> Result<()> {
        self.hints = resolve_hints(backend, &self.hints)?;
        for hint in Hint::from_env()?.iter().filter(|hint| !hint.is_for(backend)) {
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
        backend: &BackendInfo,
        settings: &Settings,
        wait: &SetupWait,
        interrupt: Interrupt<'_>,
    ) -> Result<JobInfo> {
        let join = |name: &str, timeout| {
            self.meet_other_ranks(name, timeout, backend, settings, wait, interrupt)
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
        let children = join(&format!("{} of children", self.name), timeout)
            .map_err(|error| explain_inherited_rank(env, parent, timeout, error))?;
        // The first connection has the short timeout for every reply.
        Ok(JobInfo { store: self.open_store(settings.timeout)?, ..children })
    }

    fn meet_other_ranks(
        &self,
        name: &str,
        timeout: Duration,
        backend: &BackendInfo,
        settings: &Settings,
        wait: &SetupWait,
        interrupt: Interrupt<'_>,
    ) -> Result<JobInfo> {
        let rank = self.rank_source.rank();
        let size = self.rank_source.size();
        let store = self.open_store(timeout)?;
        let config = JoinConfig {
            store: &*store,
            backend,
            settings,
            name,
            rank,
            members: &Vec::from_iter(0..size),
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
        let rank_zero = RankRecord::read(&*store, &round.name, 0)?;
        Ok(JobInfo {
            store: Arc::clone(&store),
            store_identity: self.rank_source.store_identity(),
            name: round.name,
            id,
            rank,
            size,
            store_host: rank_zero.filter(|record| record.hosts_store).map(|record| record.process),
            pytorch: None,
        })
    }

    /// `rankwise run` writes to the store how each of its processes has ended.
    fn exit_reported_by_launcher(&self, store: &dyn Store, rank: usize) -> Result<Option<Error>> {
        // Ranks that the application has numbered itself need not be the launcher's.
        let RankSource::Env(_) = self.rank_source else { return Ok(None) };
        let Some(how) = store.get(&exit_key(rank))? else { return Ok(None) };
        let message = format!("a rank ended ({}) before it joined", String::from_utf8_lossy(&how));
        Ok(Some(Error::new(ErrorKind::PeerLost, message).with_ranks([rank])))
    }

    fn join_pytorch_job(&self, backend: &BackendInfo, settings: &Settings) -> Result<JobInfo> {
        let size = self.rank_source.size();
        PyTorchStore::check_can_join(backend, settings, size)?;
        Ok(JobInfo {
            store: Arc::new(MemoryStore::new()),
            store_identity: self.rank_source.store_identity(),
            name: self.name.clone(),
            id: 0,
            rank: self.rank_source.rank(),
            size,
            store_host: None,
            pytorch: Some(PyTorchStore(self.open_store(settings.timeout)?)),
        })
    }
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

/// Makes the communicator of all the job's ranks.
fn connect(context: &Arc<SharedContext>, interrupt: Interrupt<'_>) -> Result<Arc<OwnedComm>> {
    let job = context.job();
    let JobInfo { name, rank, size, pytorch, .. } = &job.info;
    let config = CommConfig {
        name: name.clone(),
        rank: *rank,
        members: (0..*size).collect(),
        ancestry: Ancestry::default(),
        launch_order: Arc::default(),
        lifecycle: Lifecycle::new(),
    };
    let comm = OwnedComm::new(context, config)?;
    let create = || comm.create(Some(job.settings.timeout), interrupt).map_err(CallError::explain);
    match pytorch {
        Some(pytorch) => pytorch.connect_once(*rank, create)?,
        None => create()?,
    }
    let device = context.device.id();
    tracing::info!("rank {rank} of {size} joined {name:?} on {device}, {}", context.backend_info);
    Ok(comm)
}
