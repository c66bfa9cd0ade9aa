//! The public view of the launch environment.

use std::sync::Arc;
use std::time::Duration;

use rankwise_backend::Result;

use super::launch_info::LaunchInfo;
use super::launcher::Launcher;
use super::other_launchers::OtherLauncher;
use super::variables::read_var;
use super::{ancestry, connect, parent_rank};
use crate::store::Store;

/// This process's rank in its job, and the way to the job's store, as the launcher gave them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Env(LaunchInfo);

impl Env {
    /// Reads the variables of the innermost launcher: `rankwise run`, torchrun, the `mpirun` of Open
    /// MPI or MPICH, or `srun`. Under any other, set `RANK`, `WORLD_SIZE`, `MASTER_ADDR` and
    /// `MASTER_PORT`. `LOCAL_RANK` defaults to `RANK`.
    ///
    /// Common schedulers' own variables can stand in for the rank and the size, as Kubernetes'
    /// `JOB_COMPLETION_INDEX` does. If those show a job and the rest is missing, the error says what to set.
    /// If nothing shows a job, it has one rank.
    pub fn read() -> Result<Self> {
        LaunchInfo::read(&read_var, &ancestry::ancestors).map(Self)
    }

    /// This process's rank in the job.
    pub fn rank(&self) -> usize {
        self.0.rank
    }

    /// The number of ranks in the job.
    #[doc(alias = "world_size")]
    pub fn size(&self) -> usize {
        self.0.size
    }

    /// This process's rank on its machine, or its rank in the job if the launcher does not say.
    /// `Device::cuda_for_rank` picks a GPU by it.
    pub fn local_rank(&self) -> usize {
        self.0.local_rank
    }

    /// The name of the launcher that set these values, such as `srun`, for use in messages.
    pub fn launcher(&self) -> &str {
        self.0.launcher
    }

    /// Connects to the job's store, and first starts it if this process hosts it.
    ///
    /// The returned store hides the keys of other jobs, and those from before a torchrun restart.
    pub fn store(&self, timeout: Duration) -> Result<Arc<dyn Store>> {
        connect::job_store(&self.0, timeout)
    }

    /// Reads the variables as those of a newcomer to a running job.
    #[doc(hidden)]
    pub fn read_as_newcomer() -> Result<Self> {
        LaunchInfo::read_as_newcomer(&read_var).map(Self)
    }

    /// Whether this process joins a job that is running, as `RANKWISE_NEWCOMER` says.
    pub fn is_newcomer(&self) -> bool {
        self.0.is_newcomer
    }

    /// Whether any launcher's variable gives this process a rank.
    #[doc(hidden)]
    pub fn has_rank_variable() -> bool {
        Launcher::detect(&read_var, &Vec::new).is_some()
            || OtherLauncher::detect(&read_var).is_some()
    }

    /// Marks this process as the rank. If an ancestor is that rank already, returns its process id.
    #[doc(hidden)]
    pub fn claim_rank(&self) -> Option<u32> {
        parent_rank::claim_rank(&self.0)
    }

    /// If other machines cannot reach the store that rank 0 hosts, a sentence that says so.
    #[doc(hidden)]
    pub fn loopback_advice(&self) -> Option<String> {
        self.0.store.as_ref()?.loopback_advice()
    }

    /// The environment as PyTorch sees it. PyTorch reads `RANK`, `WORLD_SIZE` and `MASTER_*` under
    /// every launcher.
    #[doc(hidden)]
    pub fn for_pytorch(&self) -> Result<Self> {
        if self.0.store.is_none() && read_var("RANK")?.is_none() {
            return Ok(self.clone());
        }
        LaunchInfo::read_as_pytorch(&read_var).map(Self)
    }

    /// Connects to the store without a key prefix, and registers as one of PyTorch's workers.
    #[doc(hidden)]
    pub fn pytorch_store(&self, timeout: Duration) -> Result<Arc<dyn Store>> {
        connect::pytorch_store(&self.0, timeout)
    }
}
