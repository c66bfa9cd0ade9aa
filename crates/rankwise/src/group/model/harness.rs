//! Sets up one rank of a group under shuttle.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rankwise_backend::{AnyBackend, CommBackend};
use rankwise_store::MemoryStore;
use shuttle::scheduler::{PctScheduler, RandomScheduler};
use shuttle::thread::{self, JoinHandle};
use shuttle::{Config, FailurePersistence, Runner};

use super::backend::{Calls, ModelBackend, Peers, WATCHDOG_THREAD};
use crate::config::Overrides;
use crate::engine::{
    BackendRequest, CommConfig, CommWatchdog, DeferredLaunches, OwnedComm, SharedContext,
    VoidResults,
};
use crate::group::{GroupHandle, ProcessGroup};
use crate::job::{JobInfo, JobOrigin, JobState, StoreIdentity};
use crate::memory::Device;
use crate::op::CallOptions;
use crate::state::{Ancestry, GroupRegistry, GroupState, Lifecycle};

const SEED: u64 = 1;
const SCHEDULES: usize = 500;
/// The PCT scheduler finds any bug that needs this many orderings, with a known probability.
const BUG_DEPTH: usize = 4;
/// Two polls of the watchdog are enough to see it pass.
const TIMEOUT: Duration = Duration::from_millis(1);
const LONG: Duration = Duration::from_secs(600);

/// Runs `race` under many schedules. A failure prints the schedule, which `shuttle::replay` takes.
pub(super) fn check(race: fn()) {
    let mut config = Config::new();
    config.stack_size = 1 << 20;
    config.failure_persistence = FailurePersistence::Print;
    Runner::new(RandomScheduler::new_from_seed(SEED, SCHEDULES), config.clone()).run(race);
    Runner::new(PctScheduler::new_from_seed(SEED, BUG_DEPTH, SCHEDULES), config).run(race);
}

/// What a test keeps when it has given away all handles to the group.
pub(super) struct Rank {
    pub backend: ModelBackend,
    pub state: Arc<GroupState>,
    monitor: JoinHandle<()>,
}

impl Rank {
    /// A rank, and its group, which has yet to connect.
    pub fn unconnected(peers: Peers) -> (Self, ProcessGroup) {
        let backend = ModelBackend::new(peers);
        let config = CommConfig {
            name: "world".into(),
            rank: 0,
            members: vec![0],
            ancestry: Ancestry::default(),
            launch_order: Arc::default(),
            lifecycle: Lifecycle::new(),
        };
        let comm = OwnedComm::unwatched(&context(&backend), config).unwrap();
        let state = Arc::clone(&comm.state);
        let monitored = Arc::clone(&state);
        let monitor = thread::spawn(move || stand_in_monitor(&monitored));
        let options = CallOptions {
            device: Device::host(),
            timeout: Some(TIMEOUT),
            label: None,
            location: None,
            premul_factor: 1.0,
        };
        (Self { backend, state, monitor }, ProcessGroup::new(GroupHandle::new(comm, options, None)))
    }

    pub fn connected(peers: Peers) -> (Self, ProcessGroup) {
        let (rank, group) = Self::unconnected(peers);
        assert!(group.handle.comm.create(None, &|| Ok(())).is_ok());
        (rank, group)
    }

    /// Call this when all handles are dropped. It checks what must hold however the group has ended.
    pub fn finish(self) -> Calls {
        self.monitor.join().unwrap();
        let calls = self.backend.calls();
        let lifecycle = self.state.lifecycle();
        assert_eq!(calls.frees, 1);
        if lifecycle.is_destroyed() {
            assert!(calls.destroys == 1 && calls.aborts == 0, "{calls:?}");
        } else {
            assert!(
                lifecycle.root_cause().is_some() && calls.aborts == 1,
                "{calls:?} {lifecycle:?}"
            );
        }
        calls
    }
}

fn context(backend: &ModelBackend) -> Arc<SharedContext> {
    let info = JobInfo {
        store: Arc::new(MemoryStore::new()),
        store_identity: StoreIdentity::FromEnvironment,
        origin: JobOrigin { given_name: "world".into(), root: "world".into(), size: 1, id: 0 },
        name: "world".into(),
        rank: 0,
        ranks: vec![0],
        store_host: None,
        pytorch: None,
    };
    let job = JobState::new(info, Overrides::default().resolve(1).unwrap());
    Arc::new(SharedContext {
        backend: AnyBackend::new(backend.clone()),
        backend_info: backend.info(),
        hints: Vec::new(),
        request: BackendRequest { backend: AnyBackend::new(backend.clone()), hints: Vec::new() },
        device: Device::host(),
        registry: Arc::new(GroupRegistry::new(Arc::new(job))),
        deferred_launches: DeferredLaunches::default(),
        void_results: VoidResults::default(),
        other_devices: Arc::default(),
    })
}

/// Takes the first error for the root cause. It acts only when woken, so a lost wake-up is a deadlock.
fn stand_in_monitor(group: &Arc<GroupState>) {
    while !group.lifecycle().can_be_forgotten() {
        group.job.monitor_wakeup.wait_and_clear(LONG);
        group.skip_diagnosis();
    }
}

/// Starts a watchdog that polls twice. By the second poll, the call that the first saw has timed out.
pub(super) fn start_watchdog(
    group: &ProcessGroup,
    wait_to_start: impl FnOnce() + Send + 'static,
) -> JoinHandle<()> {
    let mut watchdog = CommWatchdog::new(group.handle.comm.downgrade());
    let poll_twice = move || {
        wait_to_start();
        let now = Instant::now();
        let _ = watchdog.poll_at(now);
        let _ = watchdog.poll_at(now + LONG);
    };
    thread::Builder::new().name(WATCHDOG_THREAD.into()).spawn(poll_twice).unwrap()
}

/// Runs `call` on a new thread, with a handle of its own that it drops afterwards.
pub(super) fn spawn_with<R: Send + 'static>(
    group: &ProcessGroup,
    call: impl FnOnce(&ProcessGroup) -> R + Send + 'static,
) -> JoinHandle<R> {
    let group = group.clone();
    thread::spawn(move || call(&group))
}
