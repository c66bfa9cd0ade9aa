//! Reads the rank, the world size and the store's location from one launcher's variables.

use std::num::NonZeroU16;
use std::ops::Range;
use std::str::FromStr;

use rankwise_backend::Result;

use super::ancestry::Ancestor;
use super::hash::stable_hash;
use super::launcher::Launcher;
use super::location::{HostedBy, StoreLocation};
use super::node_list;
use super::other_launchers::OtherLauncher;
use super::variables::{VarLookup, is_set};
use crate::error::config_error;

/// The variables of [`Launcher::Generic`].
const GENERIC_VARIABLES: [&str; 5] =
    ["RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT"];

/// If it is 1, this process joins a job that is running.
pub const NEWCOMER_VARIABLE: &str = "RANKWISE_NEWCOMER";

/// The ports from which a Slurm step on several machines picks one. They lie below the kernel's
/// ephemeral ports and below PyTorch's default of 29500.
const SLURM_STEP_PORTS: Range<u64> = 20_000..29_000;

/// What the launcher has told this process.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct LaunchInfo {
    pub rank: usize,
    pub size: usize,
    pub local_rank: usize,
    /// What messages call the launcher.
    pub launcher: &'static str,
    /// A job of one rank needs no shared store, and has `None` here.
    pub store: Option<StoreLocation>,
    pub is_newcomer: bool,
}

impl LaunchInfo {
    /// Reads the variables of the innermost launcher.
    pub fn read(var: VarLookup<'_>, read_ancestors: &dyn Fn() -> Vec<Ancestor>) -> Result<Self> {
        if is_marked_as_newcomer(var)? {
            return Self::read_as_newcomer(var);
        }
        let other = OtherLauncher::detect(var);
        if let Some(launcher) = Launcher::detect(var, read_ancestors) {
            let chosen_by = launcher.spec().detect_var;
            let info = Reader { var, read_ancestors, launcher, chosen_by }.read()?;
            // A step of one task may be a shell, as from `srun --pty`, in which another launcher runs.
            let has_inner_job = info.size == 1
                && launcher != Launcher::Generic
                && other.is_some_and(|other| other.shows_several_ranks(var));
            if !has_inner_job {
                return Ok(info);
            }
        }
        if let Some(other) = other {
            let chosen_by = other.rank_var;
            let reader = Reader { var, read_ancestors, launcher: Launcher::Generic, chosen_by };
            return reader.read_other(other);
        }
        // If only some of the generic variables are set, the user meant to start several ranks. The
        // reader then reports the missing one.
        if let Some(chosen_by) = GENERIC_VARIABLES.into_iter().find(|name| is_set(var, name)) {
            return Reader { var, read_ancestors, launcher: Launcher::Generic, chosen_by }.read();
        }
        Ok(Self {
            rank: 0,
            size: 1,
            local_rank: 0,
            launcher: "no launcher",
            store: None,
            is_newcomer: false,
        })
    }

    /// Reads only the generic variables, as PyTorch does under every launcher.
    pub fn read_as_pytorch(var: VarLookup<'_>) -> Result<Self> {
        let chosen_by = "Builder::join_pytorch";
        Reader { var, read_ancestors: &Vec::new, launcher: Launcher::Generic, chosen_by }.read()
    }

    /// Reads where a running job's store is. The rank is only a wish, and the size is unknown.
    pub fn read_as_newcomer(var: VarLookup<'_>) -> Result<Self> {
        let (Some(host), Some(port)) = (var("MASTER_ADDR")?, var("MASTER_PORT")?) else {
            return Err(config_error(
                "a newcomer needs the running job's store; set MASTER_ADDR and MASTER_PORT as its \
                 ranks have them, or give the builder a store",
            ));
        };
        let number = |name| var(name)?.map(|text| parse(name, &text, "a whole number")).transpose();
        let rank: usize = number("RANK")?.unwrap_or(0);
        Ok(Self {
            rank,
            size: number("WORLD_SIZE")?.unwrap_or(0).max(rank.saturating_add(1)),
            local_rank: number("LOCAL_RANK")?.unwrap_or(rank),
            launcher: Launcher::Generic.spec().name,
            // Even with a RANK of 0 it does not host the store, which is running already.
            store: Some(StoreLocation::address(&host, parse_port(&port)?, HostedBy::Launcher)?),
            is_newcomer: true,
        })
    }

    /// Whether this process has to start the job's store.
    pub fn hosts_store(&self) -> bool {
        self.rank == 0 && self.store.as_ref().is_some_and(StoreLocation::is_hosted_by_rank_zero)
    }
}

fn is_marked_as_newcomer(var: VarLookup<'_>) -> Result<bool> {
    match var(NEWCOMER_VARIABLE)?.as_deref() {
        None | Some("0") => Ok(false),
        // A newcomer's own child inherits the mark, and is told to run alone by that size.
        Some("1") => Ok(var("WORLD_SIZE")?.as_deref() != Some("1")),
        Some(other) => {
            Err(config_error(format!("{NEWCOMER_VARIABLE}={other:?} is neither 1 nor 0")))
        }
    }
}

/// Reads the variables of one launcher.
struct Reader<'a> {
    var: VarLookup<'a>,
    read_ancestors: &'a dyn Fn() -> Vec<Ancestor>,
    launcher: Launcher,
    /// The variable or option that selected this launcher, for the error about a missing variable.
    chosen_by: &'static str,
}

impl Reader<'_> {
    fn read(&self) -> Result<LaunchInfo> {
        let spec = self.launcher.spec();
        let size = self.size_above_rank(spec.rank_var, spec.size_var)?;
        let rank = self.number(spec.rank_var)?;
        let is_generic = self.launcher == Launcher::Generic;
        let local_rank = if is_generic && self.optional(spec.local_rank_var)?.is_none() {
            rank
        } else {
            self.number(spec.local_rank_var)?
        };
        let is_torchrun = is_generic && self.optional("TORCHELASTIC_RUN_ID")?.is_some();
        let store = match self.launcher {
            _ if size == 1 => None,
            Launcher::Generic => Some(self.generic_store(is_torchrun)?),
            Launcher::OpenMpi => Some(self.open_mpi_store(size)?),
            Launcher::Mpich => Some(self.mpich_store(size)?),
            Launcher::Slurm => Some(self.slurm_store()?),
        };
        let launcher = if is_torchrun { "torchrun" } else { spec.name };
        Ok(LaunchInfo { rank, size, local_rank, launcher, store, is_newcomer: false })
    }

    fn size_above_rank(&self, rank_var: &str, size_var: &str) -> Result<usize> {
        let rank = self.number(rank_var)?;
        let size = self.number(size_var)?;
        if rank >= size {
            let message = format!("{rank_var}={rank} must be less than {size_var}={size}");
            return Err(config_error(message));
        }
        Ok(size)
    }

    fn read_other(&self, other: &OtherLauncher) -> Result<LaunchInfo> {
        let OtherLauncher { name, rank_var, size_var, local_rank_var, .. } = *other;
        let rank = self.number(rank_var)?;
        let mut needed = vec![size_var];
        if self.optional(size_var)?.as_deref() != Some("1") {
            needed.extend(["MASTER_ADDR", "MASTER_PORT"]);
        }
        needed.retain(|name| !is_set(self.var, name));
        if !needed.is_empty() {
            return Err(config_error(format!(
                "{rank_var}={rank} shows that {name} has started this process as one rank of a job, but \
                 not how to reach the others; set {} in all of them, where the address is rank 0's \
                 machine and the port is free there. To run this process alone, set RANK=0 WORLD_SIZE=1",
                needed.join(", ")
            )));
        }
        let size = self.size_above_rank(rank_var, size_var)?;
        let local_rank =
            match [local_rank_var, "LOCAL_RANK"].into_iter().find(|name| is_set(self.var, name)) {
                Some(name) => self.number(name)?,
                None => rank,
            };
        let store = if size == 1 { None } else { Some(self.generic_store(false)?) };
        Ok(LaunchInfo { rank, size, local_rank, launcher: name, store, is_newcomer: false })
    }

    fn generic_store(&self, is_torchrun: bool) -> Result<StoreLocation> {
        let host = self.required("MASTER_ADDR")?;
        let port = self.required("MASTER_PORT")?;
        let hosted_by = match self.optional("TORCHELASTIC_USE_AGENT_STORE")?.as_deref() {
            Some("True") if is_torchrun => HostedBy::TorchrunAgent,
            Some("True") => HostedBy::Launcher,
            _ => HostedBy::RankZero { key_prefix: None },
        };
        StoreLocation::address(&host, parse_port(&port)?, hosted_by)
    }

    fn open_mpi_store(&self, size: usize) -> Result<StoreLocation> {
        let mut local_job = None;
        if self.number("OMPI_COMM_WORLD_LOCAL_SIZE")? == size {
            local_job = self.pmix_job_name().or_else(|| self.launcher_process());
        }
        self.mpi_store(local_job, "-x MASTER_ADDR=NAME -x MASTER_PORT=29500")
    }

    fn mpich_store(&self, size: usize) -> Result<StoreLocation> {
        let mut local_job = None;
        if self.number("MPI_LOCALNRANKS")? == size {
            // MPICH has no variable that names the job.
            local_job = self.launcher_process();
        }
        self.mpi_store(local_job, "-genv MASTER_ADDR NAME -genv MASTER_PORT 29500")
    }

    /// `local_job` is the job's name if all its ranks are on this machine. `flags` shows the user how
    /// to pass an address through this `mpirun`.
    fn mpi_store(&self, local_job: Option<String>, flags: &str) -> Result<StoreLocation> {
        let host = self.optional("MASTER_ADDR")?;
        let port = self.optional("MASTER_PORT")?;
        // On one machine the address is ignored, because two jobs may have inherited the same one.
        if let Some(job) = local_job {
            return Ok(StoreLocation::Local { job });
        }
        let (Some(host), Some(port)) = (host, port) else {
            return Err(config_error(format!(
                "{} gives ranks on different machines or in different containers no address to \
                 meet at; set MASTER_ADDR to rank 0's machine and MASTER_PORT to a free port there, \
                 with `{flags}`",
                self.launcher.spec().name
            )));
        };
        StoreLocation::address(&host, parse_port(&port)?, HostedBy::RankZero { key_prefix: None })
    }

    fn pmix_job_name(&self) -> Option<String> {
        let Ok(Some(namespace)) = self.optional("PMIX_NAMESPACE") else { return None };
        let Ok(folder) = self.optional("PMIX_SERVER_TMPDIR") else { return None };
        Some(namespace + &folder.unwrap_or_default())
    }

    /// Identifies the process that started this machine's ranks. That can serve as the job's name.
    fn launcher_process(&self) -> Option<String> {
        let ancestors = (self.read_ancestors)();
        let launcher = ancestors.get(self.launcher.depth(self.var, &ancestors))?;
        Some(launcher.identity.clone())
    }

    fn slurm_store(&self) -> Result<StoreLocation> {
        let job_id = self.required("SLURM_JOB_ID")?;
        let step_id = self.required("SLURM_STEP_ID")?;
        let job = format!("step {job_id}.{step_id}");
        if self.number("SLURM_STEP_NUM_NODES")? == 1 {
            return Ok(StoreLocation::Local { job });
        }
        let host = match self.optional("MASTER_ADDR")? {
            Some(host) => host,
            None => self.first_slurm_node()?,
        };
        let port = match self.optional("MASTER_PORT")? {
            Some(port) => parse_port(&port)?,
            None => slurm_step_port(&job),
        };
        StoreLocation::address(&host, port, HostedBy::RankZero { key_prefix: Some(job) })
    }

    fn first_slurm_node(&self) -> Result<String> {
        let list = self.required("SLURM_STEP_NODELIST")?;
        let error = |problem: &str| {
            config_error(format!(
                "SLURM_STEP_NODELIST={list:?} {problem}; set MASTER_ADDR to the machine of rank 0"
            ))
        };
        if self.number("SLURM_PROCID")? == 0 && self.number("SLURM_NODEID")? != 0 {
            return Err(error("does not start with rank 0's machine"));
        }
        node_list::first(&list).ok_or_else(|| error("is not a list of machines"))
    }

    fn optional(&self, name: &str) -> Result<Option<String>> {
        (self.var)(name)
    }

    fn required(&self, name: &str) -> Result<String> {
        if let Some(value) = self.optional(name)? {
            return Ok(value);
        }
        let hint = match self.launcher {
            Launcher::Generic => format!(
                "start the job with `rankwise run`, torchrun, srun or mpirun, set all of {}, or \
                 unset them for a job of one rank",
                GENERIC_VARIABLES.join(", ")
            ),
            launcher => format!("pass on all that {} sets, or none", launcher.spec().name),
        };
        Err(config_error(format!("{} is set but {name} is not; {hint}", self.chosen_by)))
    }

    fn number(&self, name: &str) -> Result<usize> {
        parse(name, &self.required(name)?, "a whole number")
    }
}

/// A port that all ranks of the step compute alike, and that other steps are unlikely to pick.
fn slurm_step_port(job: &str) -> u16 {
    let Range { start, end } = SLURM_STEP_PORTS;
    (start + stable_hash(job) % (end - start)) as u16
}

fn parse_port(text: &str) -> Result<u16> {
    parse("MASTER_PORT", text, "a port from 1 to 65535").map(NonZeroU16::get)
}

fn parse<T: FromStr>(name: &str, text: &str, expected: &str) -> Result<T> {
    text.parse().map_err(|_| config_error(format!("{name}={text:?} is not {expected}")))
}
