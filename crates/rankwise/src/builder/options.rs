//! [`Builder`] and its options.

use std::any::Any;
use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use rankwise_backend::__private::selected_backend;
use rankwise_backend::{AnyBackend, CommBackend, Result};
use rankwise_store::{Env, MemoryStore, Store};

use super::first_group::{FirstGroup, RankSource};
use crate::config::{InterruptCheck, Overrides, start_logging};
use crate::engine::Interrupt;
use crate::group::{GroupHandle, ProcessGroup};
use crate::memory::Device;
use crate::util::error::invalid_config;

/// Makes a [`ProcessGroup`]. Without [`rank`](Self::rank) or [`env`](Self::env) it has one rank.
///
/// ```
/// # use std::{sync::Arc, time::Duration};
/// # use rankwise::{Device, MemoryStore, ProcessGroup};
/// # let (rank, size, store) = (0, 1, Arc::new(MemoryStore::new()));
/// let group = ProcessGroup::builder(Device::host())
///     .rank(rank, size, store)
///     .timeout(Duration::from_secs(30))
///     .build()?;
/// # Ok::<(), rankwise::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    group: FirstGroup,
    backend: Option<OsString>,
    /// Whether `rank` was called. The default is a given store too, but a private one, which `join` cannot use.
    is_store_given: bool,
}

impl ProcessGroup {
    /// Joins the job that the environment describes; see [`Env::read`].
    #[doc(alias = "init_process_group", alias = "MPI_Init")]
    pub fn from_env(device: Device) -> Result<Self> {
        Self::builder(device).env(Env::read()?).build()
    }

    /// Starts describing a group whose buffers are on `device`.
    pub fn builder(device: Device) -> Builder {
        let group = FirstGroup {
            device,
            rank_source: RankSource::Given {
                rank: 0,
                size: 1,
                store: Arc::new(MemoryStore::new()),
            },
            name: "world".into(),
            overrides: Overrides::default(),
            hints: Vec::new(),
            joins_pytorch: false,
            is_newcomer: false,
        };
        Builder { group, backend: None, is_store_given: false }
    }
}

impl Builder {
    /// Joins as `rank` of `size` ranks that find each other through `store`.
    pub fn rank(mut self, rank: usize, size: usize, store: Arc<dyn Store>) -> Self {
        self.group.rank_source = RankSource::Given { rank, size, store };
        self.is_store_given = true;
        self
    }

    /// Takes the rank, the size and the store from a launcher.
    pub fn env(mut self, env: Env) -> Self {
        self.group.rank_source = RankSource::Env(env);
        self.is_store_given = false;
        self
    }

    /// Names the group, `world` by default. Groups that form at the same time in one store need
    /// different names.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.group.name = name.into();
        self
    }

    /// Selects a backend, such as `shm` or `nccl:/opt/x/libnccl.so.2`.
    ///
    /// The default is `RANKWISE_BACKEND`, or else `nccl` on a GPU. On the host it is `shm` if all ranks
    /// can share memory, and otherwise `tcp`.
    pub fn backend(self, selection: impl AsRef<OsStr>) -> Self {
        Self { backend: Some(selection.as_ref().to_owned()), ..self }
    }

    /// Limits the time to form the group, and that of each operation.
    ///
    /// The default is `RANKWISE_TIMEOUT`, or else 600 seconds.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.group.overrides.timeout = Some(timeout);
        self
    }

    /// How long a rank may be silent before it counts as lost; at least a second, and the same on
    /// all ranks.
    ///
    /// The default is `RANKWISE_HEARTBEAT_TIMEOUT`, or else 60 seconds.
    pub fn heartbeat_timeout(mut self, timeout: Duration) -> Self {
        self.group.overrides.heartbeat_timeout = Some(timeout);
        self
    }

    /// Compares each call with the other ranks' before it is launched, on a backend that does not do
    /// so itself. That blocks the host until they have made it, and costs milliseconds.
    ///
    /// The default is `RANKWISE_STRICT`, or else off.
    pub fn strict(mut self, strict: bool) -> Self {
        self.group.overrides.strict = Some(strict);
        self
    }

    /// Fails the group when an operation's input holds a NaN, before that spreads. On a device each
    /// input is copied to the host for it.
    ///
    /// The default is `RANKWISE_CHECK_NAN`, or else off.
    pub fn check_nan(mut self, check_nan: bool) -> Self {
        self.group.overrides.check_nan = Some(check_nan);
        self
    }

    /// The folder that dumps are written to when a group fails. It is made if need be.
    ///
    /// The default is `RANKWISE_DUMP_DIR`, or else none.
    pub fn dump_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.group.overrides.dump_dir = Some(folder.into());
        self
    }

    /// Passes a tuning hint to the backend. One that it does not know is an error.
    ///
    /// It overrides a hint of the same name in `RANKWISE_HINTS`.
    pub fn hint(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.group.hints.push((key.into(), value.into()));
        self
    }

    /// Lets the application end a wait, as a binding does for Ctrl-C. A thread that waits for other ranks
    /// calls `is_interrupted` again and again, so that must be quick, and must not use the job's groups.
    ///
    /// If it returns true, the group that the thread waits in fails on all ranks, as after an
    /// [`abort`](ProcessGroup::abort). It holds for all groups and links of the job. Background threads call it
    /// too. A wait for the store to answer, or inside a vendor's library, does not.
    pub fn interrupt(mut self, is_interrupted: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        self.group.overrides.interrupt = InterruptCheck::new(is_interrupted);
        self
    }

    /// Makes this rank a member of the group that the job's other ranks make with PyTorch's
    /// `init_process_group("nccl")`. Building waits until they make its communicator, which is at
    /// their first collective. They must not pass `device_id`.
    ///
    /// Python ranks publish neither heartbeats nor calls. So a failure is a timeout or NCCL's own
    /// error, and names no rank; and no group or link can be derived from this one.
    pub fn join_pytorch(mut self, joins_pytorch: bool) -> Self {
        self.group.joins_pytorch = joins_pytorch;
        self
    }

    /// Opens the selected backend, and waits until all ranks have joined.
    ///
    /// With an [`env`](Self::env) that has `RANKWISE_NEWCOMER=1`, as after `rankwise run --respawn`, this and
    /// [`build_with`](Self::build_with) do what [`join`](Self::join) does.
    pub fn build(self) -> Result<ProcessGroup> {
        self.build_unless(&|| Ok(()))
    }

    /// Joins a job that is running, as a newcomer. It waits, up to the [timeout](Self::timeout), until the
    /// members call [`grow`](ProcessGroup::grow), and returns the group that they get.
    ///
    /// The store is the one given to [`rank`](Self::rank), whose size is ignored, or else the one at
    /// `MASTER_ADDR` and `MASTER_PORT`. The rank given there, or `RANK`, becomes this process's rank in the
    /// job, unless a running rank has it. The name and the backend must be those of the job's builders.
    pub fn join(mut self) -> Result<ProcessGroup> {
        match &mut self.group.rank_source {
            RankSource::Given { rank, size, .. } if self.is_store_given => {
                *size = rank.saturating_add(1);
            }
            source => *source = RankSource::Env(Env::read_as_newcomer()?),
        }
        self.group.is_newcomer = true;
        self.build()
    }

    /// Like [`build`](Self::build), but it stops waiting when `interrupt` fails.
    pub(crate) fn build_unless(self, interrupt: Interrupt<'_>) -> Result<ProcessGroup> {
        start_logging()?;
        let backend = self.open_backend()?;
        self.group.form(backend, interrupt).map(ProcessGroup::new)
    }

    fn open_backend(&self) -> Result<AnyBackend> {
        let device = &self.group.device;
        if self.backend.is_some() || selected_backend().is_some() || device.is_host() {
            return AnyBackend::open(self.backend.as_deref());
        }
        match device.id().kind() {
            "cuda" => AnyBackend::open(Some("nccl".as_ref())),
            kind => {
                Err(invalid_config(format!("{kind} devices have no default backend; name one")))
            }
        }
    }

    /// Like [`build`](Self::build), on a backend that is already open. The group keeps its type.
    pub fn build_with<B: CommBackend>(self, backend: B) -> Result<ProcessGroup<B>> {
        // Wrapping an `AnyBackend` in another would add a virtual call to every launch.
        let backend = match (&backend as &dyn Any).downcast_ref::<AnyBackend>() {
            Some(erased) => erased.clone(),
            None => AnyBackend::new(backend),
        };
        self.build_with_erased(backend).map(ProcessGroup::new)
    }

    fn build_with_erased(self, backend: AnyBackend) -> Result<GroupHandle> {
        start_logging()?;
        self.group.form(backend, &|| Ok(()))
    }
}
