//! `split` and `subgroup`, which make a group from some members of another.

use std::sync::Arc;

use rankwise_backend::{
    AnyComm, Child, CommBackend, Deadline, Error, ErrorKind, Init, Result, Split,
};

use super::composite::CompositeCall;
use super::{GroupHandle, ProcessGroup};
use crate::dump::DepartureRecord;
use crate::engine::{CommConfig, LaunchOrder, OwnedComm, SharedContext};
use crate::memory::Device;
use crate::op::Composite;
use crate::record::SetupWaitGuard;
use crate::rendezvous::{JoinConfig, Round, WaitChecks};
use crate::state::{CallError, CallResult, ErrorOrigin, Lifecycle};
use crate::store::rendezvous_round_key;
use crate::util::error::invalid_argument;
use crate::util::hash;

/// A group's name lists its ranks up to this many. For more it has a hash of the list.
const MAX_RANKS_IN_NAME: usize = 8;

/// # Derived groups
///
/// They have the backend, the stream and the timeout of the handle that made them.
impl<B: CommBackend> ProcessGroup<B> {
    /// Divides the group. All ranks call this; those that give the same `color` get a group together,
    /// ordered by `key` and then by their rank here. A rank with no colour gets none.
    #[track_caller]
    #[doc(alias = "MPI_Comm_split", alias = "ncclCommSplit")]
    pub fn split(&self, color: Option<usize>, key: usize) -> Result<Option<Self>> {
        Ok(self.handle.split(SplitArguments { color, key }, None)?.map(Self::new))
    }

    /// Makes a group of `ranks`, in that order. They alone call this, all with the same list.
    #[track_caller]
    #[doc(alias = "new_group", alias = "MPI_Comm_create_group")]
    pub fn subgroup(&self, ranks: &[usize]) -> Result<Self> {
        self.handle.subgroup(ranks).map(Self::new)
    }
}

/// What a child group is made of.
pub(super) struct ChildConfig<'a> {
    /// The call that makes it, as a report of a long wait shows it.
    pub call_text: &'a str,
    /// What follows the parent's name in its own.
    pub name: &'a str,
    /// Its members, as ranks of the parent. They include this rank.
    pub ranks: &'a [usize],
    pub context: &'a Arc<SharedContext>,
    pub launch_order: Arc<LaunchOrder>,
}

/// What one rank has passed to `split`.
#[derive(Clone, Copy)]
pub(super) struct SplitArguments {
    pub color: Option<usize>,
    pub key: usize,
}

impl SplitArguments {
    /// Returns every rank's arguments, in rank order.
    fn all_gather(self, call: &CompositeCall<'_>) -> CallResult<Vec<Self>> {
        let own = [self.color.is_some().into(), self.color.unwrap_or(0) as u64, self.key as u64];
        let words = call.all_gather_words(&own)?;
        let from_words = |&[has_color, color, key]: &[u64; 3]| Self {
            color: (has_color != 0).then_some(color as usize),
            key: key as usize,
        };
        Ok(words.as_chunks().0.iter().map(from_words).collect())
    }
}

impl GroupHandle {
    /// For a mesh, `dimension` names the child in place of its colour.
    #[track_caller]
    pub(super) fn split(
        &self,
        own: SplitArguments,
        dimension: Option<&str>,
    ) -> Result<Option<Self>> {
        let composite = if dimension.is_some() { Composite::Mesh } else { Composite::Split };
        let call_text = self.options.call().describe(composite.name());
        self.run_composite(composite, self.check_not_pytorch_job(), |call| {
            let all = own.all_gather(call)?;
            let parent = call.guard.backend_comm();
            let Some(color) = own.color else {
                self.split_without_child(&call_text, parent)?;
                return Ok(None);
            };
            let mut ranks: Vec<_> =
                (0..all.len()).filter(|&rank| all[rank].color == own.color).collect();
            ranks.sort_by_key(|&rank| all[rank].key);
            // The name lists the members, since ranks that finish one split early may start the next.
            let name = match dimension {
                Some(dimension) => format!("{dimension} {}", name_of_ranks(&ranks)),
                None => format!("color {color} of {}", name_of_ranks(&ranks)),
            };
            let make_comm = |init: &Init<'_>| self.split_backend(parent, init, &ranks);
            Ok(Some(self.derive(&call_text, &name, &ranks, &make_comm)?))
        })
    }

    /// Makes the child's communicator with the backend's `split`, or with `create` if it has none.
    fn split_backend(&self, parent: &AnyComm, init: &Init<'_>, ranks: &[usize]) -> Result<AnyComm> {
        let backend = &self.comm.context.backend;
        match backend.split(parent, &Split::new(Some(Child::new(*init, ranks)), init.deadline)) {
            Ok(Some(child)) => Ok(child),
            Ok(None) => Err(invalid_argument("the backend's split gave no child")),
            Err(error) if error.kind() == ErrorKind::Unsupported => backend.create(init),
            Err(error) => Err(error),
        }
    }

    /// The backend's `split` is collective, so a rank with no colour has to call it too.
    fn split_without_child(&self, call_text: &str, parent: &AnyComm) -> CallResult<()> {
        // The other ranks' order is shared now, and all ranks must refuse the same calls.
        self.comm.launch_order().mark_shared();
        let waiting = SetupWaitGuard::default();
        let own_rank = self.comm.state.info.job_rank();
        waiting.wait.begin(own_rank, call_text.to_owned(), self.options.timeout);
        let interrupt = || self.comm.state.check_not_ended_unexplained();
        let deadline = Deadline::new(self.options.timeout).or_when(&interrupt);
        match self.comm.context.backend.split(parent, &Split::new(None, &deadline)) {
            Err(error) if error.kind() != ErrorKind::Unsupported => {
                Err(self.comm.fail_during("split", error))
            }
            _ => Ok(()),
        }
    }

    #[track_caller]
    fn subgroup(&self, ranks: &[usize]) -> Result<Self> {
        let call = self.options.call();
        let add_context = |error| call.add_context("subgroup", error);
        self.check_not_pytorch_job().map_err(add_context)?;
        self.check_members(ranks).map_err(add_context)?;
        self.check_not_ended()?;
        let name = name_of_ranks(ranks);
        if !self.owner.forming_subgroups.lock().insert(name.clone()) {
            return Err(add_context(invalid_argument(format!(
                "another thread is forming a subgroup of {name} now, and the other ranks could not \
                 tell the two apart; form them one after the other"
            ))));
        }
        let create = |init: &Init<'_>| self.comm.context.backend.create(init);
        let subgroup = self.derive(&call.describe("subgroup"), &name, ranks, &create);
        self.owner.forming_subgroups.lock().remove(&name);
        subgroup
    }

    /// No group or link can be made from a group that has joined a PyTorch job.
    pub fn check_not_pytorch_job(&self) -> Result<()> {
        if self.comm.state.job.info.pytorch.is_none() {
            return Ok(());
        }
        let message = "the Python ranks of a PyTorch job cannot take part; build a second group \
                       of the Rust ranks, with ranks and a store of its own";
        Err(Error::new(ErrorKind::Unsupported, message))
    }

    fn check_members(&self, ranks: &[usize]) -> Result<()> {
        let group = self.comm.rank_info;
        let mut is_listed = vec![false; group.size];
        for &rank in ranks {
            group.check_rank("rank", rank)?;
            if is_listed[rank] {
                return Err(invalid_argument(format!("rank {rank} is listed twice")));
            }
            is_listed[rank] = true;
        }
        if !is_listed[group.rank] {
            let message =
                format!("rank {} is not listed; only the members call subgroup", group.rank);
            return Err(invalid_argument(message));
        }
        Ok(())
    }

    /// Makes a child group of `ranks` with this group's backend. `make_comm` calls that.
    fn derive(
        &self,
        call_text: &str,
        name: &str,
        ranks: &[usize],
        make_comm: &dyn Fn(&Init<'_>) -> Result<AnyComm>,
    ) -> Result<Self> {
        let context = &self.comm.context;
        let launch_order = self.comm.launch_order();
        launch_order.mark_shared();
        if !self.options.device.is_host() {
            // The child's operations must not get between the steps of a started `_bytes` form.
            self.comm.host_queue.drain(&self.comm.state);
        }
        let config = ChildConfig { call_text, name, ranks, context, launch_order };
        self.derive_on(config, &self.options.device, make_comm)
    }

    /// Makes a child group whose handle has the stream of `device`.
    pub(super) fn derive_on(
        &self,
        config: ChildConfig<'_>,
        device: &Device,
        make_comm: &dyn Fn(&Init<'_>) -> Result<AnyComm>,
    ) -> Result<Self> {
        let ChildConfig { call_text, name, ranks, context, launch_order } = config;
        let parent = &self.comm.state;
        let store = parent.job.store();
        let name = parent.info.name_of_child(name);
        let members: Vec<_> = ranks.iter().map(|&rank| parent.info.members[rank]).collect();
        let rank = ranks.iter().take_while(|&&rank| rank != parent.info.rank).count();
        let waiting = SetupWaitGuard::default();
        let call_text = format!("{call_text} for group {name:?}");
        waiting.wait.begin(parent.info.job_rank(), call_text, self.options.timeout);

        parent.delete_with_group(rendezvous_round_key(&name));
        let join_config = JoinConfig {
            store,
            backend: &context.backend_info,
            settings: &parent.job.settings,
            name: &name,
            rank,
            members: &members,
            placement: None,
            wait: &waiting.wait,
            why_absent: &|child_rank| {
                let departure_record =
                    DepartureRecord::read(store, &parent.info.name, ranks[child_rank])?;
                Ok(departure_record.map(DepartureRecord::into_error))
            },
        };
        let round = Round::find(&join_config)?;

        // The child exists from before the rendezvous, so that a diagnosis can see and fail its wait.
        let config = CommConfig {
            name: round.name.clone(),
            rank,
            members: members.clone(),
            ancestry: parent.info.ancestry_of_child(),
            launch_order,
            lifecycle: Lifecycle::new(),
        };
        let child = OwnedComm::new(context, config)?;
        child.state.add_setup_wait(&waiting.wait);
        self.join_and_connect(&child, &round, make_comm).map_err(CallError::explain)?;
        Ok(self.new_child_on(child, device))
    }

    fn join_and_connect(
        &self,
        child: &OwnedComm,
        round: &Round<'_>,
        make_comm: &dyn Fn(&Init<'_>) -> Result<AnyComm>,
    ) -> CallResult<()> {
        let check_parent = || self.check_not_ended();
        let check_both = || {
            check_parent()?;
            child.state.job.check_interrupt()?;
            child.state.check_not_ended().map_err(CallError::explain)
        };
        let deadline = Deadline::new(self.options.timeout);
        let checks = WaitChecks { timeout: &|| deadline.check(), interrupt: &check_both };
        if let Err(error) = round.join(&checks) {
            // The members have agreed on this error. Only their own timeout needs a diagnosis, since a
            // missing rank may itself be waiting for another.
            if error.kind() != ErrorKind::Timeout || self.comm.state.has_ended() {
                child.state.set_root_cause(&error);
            }
            return Err(child.state.fail(&error, ErrorOrigin::Symptom));
        }
        child.connect(self.options.timeout, &check_parent, make_comm)
    }
}

/// A short name that differs between lists.
fn name_of_ranks(ranks: &[usize]) -> String {
    if ranks.len() <= MAX_RANKS_IN_NAME {
        return format!("{ranks:?}").replace(' ', "");
    }
    let hash = ranks.iter().fold(0, |hash, &rank| hash::mix(hash, rank as u64));
    format!("[{} ranks {hash:x}]", ranks.len())
}
