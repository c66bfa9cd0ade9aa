//! Launchers and schedulers that give a process its rank, and no place to meet the others.
//!
//! They count only if no launcher in [`launcher`](super::launcher) has started several ranks. The process then needs
//! `MASTER_ADDR` and `MASTER_PORT` too. Without this list, it would run as a job of one rank and succeed.

use super::variables::{VarLookup, is_set};

pub(super) struct OtherLauncher {
    /// What messages call it.
    pub name: &'static str,
    pub rank_var: &'static str,
    /// For a launcher that does not give the size, this is `WORLD_SIZE`, which the user has to set.
    pub size_var: &'static str,
    pub local_rank_var: &'static str,
    /// Whether a lone process, such as a batch script, may have a rank of 0 and no size.
    may_be_alone: bool,
}

impl OtherLauncher {
    const fn new(name: &'static str, rank_var: &'static str, size_var: &'static str) -> Self {
        Self { name, rank_var, size_var, local_rank_var: "LOCAL_RANK", may_be_alone: false }
    }

    const fn with_local_rank(self, local_rank_var: &'static str) -> Self {
        Self { local_rank_var, ..self }
    }

    const fn or_batch_script(self) -> Self {
        Self { may_be_alone: true, ..self }
    }

    /// The first in the list whose variables are set.
    pub fn detect(var: VarLookup<'_>) -> Option<&'static Self> {
        ALL.iter().find(|launcher| launcher.has_started_this_process(var))
    }

    /// Whether its own size variable is above 1.
    pub fn shows_several_ranks(&self, var: VarLookup<'_>) -> bool {
        let size = var(self.size_var).ok().flatten().and_then(|size| size.parse::<usize>().ok());
        size.is_some_and(|size| size > 1)
    }

    fn has_started_this_process(&self, var: VarLookup<'_>) -> bool {
        if !is_set(var, self.rank_var) {
            return false;
        }
        let is_first_of_unknown_size =
            var(self.rank_var) == Ok(Some("0".into())) && !is_set(var, self.size_var);
        !(self.may_be_alone && is_first_of_unknown_size)
    }
}

/// Process launchers come before node schedulers, since the former may run under the latter.
static ALL: [OtherLauncher; 14] = [
    OtherLauncher::new("MVAPICH", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE")
        .with_local_rank("MV2_COMM_WORLD_LOCAL_RANK"),
    OtherLauncher::new("jsrun", "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE")
        .with_local_rank("JSM_NAMESPACE_LOCAL_RANK"),
    OtherLauncher::new("horovodrun", "HOROVOD_RANK", "HOROVOD_SIZE")
        .with_local_rank("HOROVOD_LOCAL_RANK"),
    OtherLauncher::new("Flux", "FLUX_TASK_RANK", "FLUX_JOB_SIZE")
        .with_local_rank("FLUX_TASK_LOCAL_ID")
        .or_batch_script(),
    OtherLauncher::new("a PMI launcher", "PMI_RANK", "PMI_SIZE").with_local_rank("PMI_LOCAL_RANK"),
    OtherLauncher::new("PALS", "PALS_RANKID", "WORLD_SIZE").with_local_rank("PALS_LOCAL_RANKID"),
    OtherLauncher::new("aprun", "ALPS_APP_PE", "WORLD_SIZE"),
    OtherLauncher::new("a PMIx launcher", "PMIX_RANK", "WORLD_SIZE").or_batch_script(),
    OtherLauncher::new("pbsdsh", "PBS_VNODENUM", "WORLD_SIZE").or_batch_script(),
    OtherLauncher::new("a Kubeflow TrainJob", "PET_NODE_RANK", "PET_NNODES"),
    OtherLauncher::new("a LeaderWorkerSet", "LWS_WORKER_INDEX", "LWS_GROUP_SIZE"),
    OtherLauncher::new("a Kubernetes indexed job", "JOB_COMPLETION_INDEX", "WORLD_SIZE"),
    OtherLauncher::new("AWS Batch", "AWS_BATCH_JOB_NODE_INDEX", "AWS_BATCH_JOB_NUM_NODES"),
    OtherLauncher::new("SkyPilot", "SKYPILOT_NODE_RANK", "SKYPILOT_NUM_NODES"),
];
