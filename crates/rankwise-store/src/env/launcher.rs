//! The launchers that rankwise knows, and the choice among them when they are nested.
//!
//! Under `srun torchrun ./train`, a rank inherits the variables of both launchers, and only those of
//! torchrun describe it. The variables alone do not say which launcher is the inner one. The
//! process's ancestors do: the inner launcher is the one whose variables were set most recently.

use super::ancestry::Ancestor;
use super::variables::{VarLookup, is_set};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Launcher {
    /// Whatever sets `RANK` and `WORLD_SIZE`: torchrun, `rankwise run`, or a user's script.
    Generic,
    OpenMpi,
    Mpich,
    Slurm,
}

/// How to recognise a launcher, and which variables it sets.
pub(super) struct LauncherSpec {
    /// What messages call the launcher.
    pub name: &'static str,
    /// A variable that no other launcher sets.
    pub detect_var: &'static str,
    pub rank_var: &'static str,
    pub size_var: &'static str,
    pub local_rank_var: &'static str,
    /// The programs that start the launcher's ranks on each machine.
    daemons: &'static [&'static str],
}

/// How far above this process a launcher is. The fields are compared in order, and the launcher with
/// the smallest distance is the innermost.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Distance {
    /// The index of the ancestor that set the launcher's variables.
    depth: usize,
    /// Breaks a tie. A daemon forwards variables from the submitting shell that it does not have
    /// itself, so it also appears to have set those of an outer launcher.
    is_set_by_other_program: bool,
}

impl Launcher {
    /// If two launchers are at the same [`Distance`], the earlier one in this list is chosen.
    const ALL: [Self; 4] = [Self::Generic, Self::OpenMpi, Self::Mpich, Self::Slurm];

    pub const fn spec(self) -> LauncherSpec {
        match self {
            Self::Generic => LauncherSpec {
                name: "RANK and WORLD_SIZE",
                detect_var: "RANK",
                rank_var: "RANK",
                size_var: "WORLD_SIZE",
                local_rank_var: "LOCAL_RANK",
                daemons: &[],
            },
            Self::OpenMpi => LauncherSpec {
                name: "Open MPI's mpirun",
                detect_var: "OMPI_COMM_WORLD_RANK",
                rank_var: "OMPI_COMM_WORLD_RANK",
                size_var: "OMPI_COMM_WORLD_SIZE",
                local_rank_var: "OMPI_COMM_WORLD_LOCAL_RANK",
                daemons: &["prterun", "prted", "orted"],
            },
            Self::Mpich => LauncherSpec {
                name: "MPICH's mpirun",
                // PMI_RANK does not identify MPICH, because srun can set it too.
                detect_var: "MPI_LOCALRANKID",
                rank_var: "PMI_RANK",
                size_var: "PMI_SIZE",
                local_rank_var: "MPI_LOCALRANKID",
                daemons: &["hydra_pmi_proxy"],
            },
            Self::Slurm => LauncherSpec {
                name: "srun",
                // A batch script is a single process, but has SLURM_PROCID and SLURM_NTASKS too.
                detect_var: "SLURM_STEP_NUM_TASKS",
                rank_var: "SLURM_PROCID",
                size_var: "SLURM_STEP_NUM_TASKS",
                local_rank_var: "SLURM_LOCALID",
                daemons: &["slurmstepd"],
            },
        }
    }

    /// The innermost launcher whose variables are set. `read_ancestors` reads `/proc`, and is only
    /// called if there is more than one.
    pub fn detect(var: VarLookup<'_>, read_ancestors: &dyn Fn() -> Vec<Ancestor>) -> Option<Self> {
        let mut candidates = Self::ALL.to_vec();
        candidates.retain(|launcher| is_set(var, launcher.spec().detect_var));
        if candidates.len() <= 1 {
            return candidates.pop();
        }
        let ancestors = read_ancestors();
        candidates.into_iter().min_by_key(|launcher| launcher.distance(var, &ancestors))
    }

    /// The index of the ancestor that set this launcher's variables. The ancestors before it, such as
    /// wrapper scripts, only inherited them.
    pub fn depth(self, var: VarLookup<'_>, ancestors: &[Ancestor]) -> usize {
        let spec = self.spec();
        let mut names = vec![spec.detect_var, spec.rank_var, spec.size_var];
        if self == Self::Generic {
            // torchrun may itself have been started with the same RANK and WORLD_SIZE that it gives
            // to a worker. Only the worker has a run id.
            names.push("TORCHELASTIC_RUN_ID");
        }
        let has_our_value = |ancestor: &Ancestor, name: &str| {
            var(name).is_ok_and(|ours| ours.as_ref() == ancestor.variables.get(name))
        };
        for (depth, ancestor) in ancestors.iter().enumerate() {
            let has_inherited = names.iter().all(|name| has_our_value(ancestor, name));
            if self.is_daemon(ancestor) || !has_inherited {
                return depth;
            }
        }
        ancestors.len()
    }

    fn distance(self, var: VarLookup<'_>, ancestors: &[Ancestor]) -> Distance {
        let depth = self.depth(var, ancestors);
        let is_set_by_own_daemon =
            ancestors.get(depth).is_some_and(|setter| self.is_daemon(setter));
        Distance { depth, is_set_by_other_program: !is_set_by_own_daemon }
    }

    fn is_daemon(self, ancestor: &Ancestor) -> bool {
        self.spec().daemons.contains(&ancestor.program.as_str())
    }
}
