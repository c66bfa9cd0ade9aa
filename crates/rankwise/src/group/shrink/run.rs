//! Repeats attempts to shrink a group until one succeeds, or none can.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use rankwise_backend::{Child, CommBackend, Error, ErrorKind, Result, Split};

use super::agreement::{CheckIn, Decision, FailedAttempt, Survivors, decide, is_worth_retrying};
use super::attempt::{Attempt, excluded};
use crate::engine::{CommConfig, LaunchGuard, OwnedComm};
use crate::group::connection_agreement::agree_on_connection;
use crate::group::{GroupHandle, ProcessGroup};
use crate::op::Call;
use crate::record::SetupWaitGuard;
use crate::state::{CallError, CallResult, ErrorOrigin, Lifecycle};

impl<B: CommBackend> ProcessGroup<B> {
    /// Makes a group of the members that are still there, in their old order. All of them call this,
    /// usually after a call has failed.
    ///
    /// It waits for every member that has neither been lost nor left. One that has not called by the
    /// end of this handle's timeout is left out too, and gets [`ErrorKind::Excluded`] if it ever does.
    /// The store must have outlived the lost ranks. If this group has failed, those that were derived
    /// from it now fail too, so that no survivor is left waiting in one.
    ///
    /// The operation that failed may have completed on some ranks, so agree on where to go on from.
    #[track_caller]
    #[doc(alias = "ncclCommShrink", alias = "MPIX_Comm_shrink")]
    pub fn shrink(&self) -> Result<Self> {
        self.handle.shrink().map(Self::new)
    }
}

impl GroupHandle {
    #[track_caller]
    fn shrink(&self) -> Result<Self> {
        let call = self.options.call();
        self.run_shrink_attempts(&call).map_err(|mut error| {
            if error.kind() == ErrorKind::Excluded {
                self.owner.is_excluded.store(true, Ordering::Relaxed);
            }
            if error.kind() == ErrorKind::Store && self.comm.state.job.store_failure().is_some() {
                error = error.context(
                    "a shrink needs a store that outlives the lost ranks, as under \
                     `rankwise run --keep-going` or in a file",
                );
            }
            call.add_context("shrink", error)
        })
    }

    fn run_shrink_attempts(&self, call: &Call<'_>) -> Result<Self> {
        let old_group = &self.comm.state;
        self.check_shrinkable()?;
        // A backend can shrink a healthy communicator in place, and needs the launch lock for that. A
        // group that has failed gives no guard: its communicator is aborted, so the survivors use `create`.
        // `explain` is called only to wait for the root cause, which the descendants get below.
        let mut old_launch_guard = self.lock_when_idle().map_err(CallError::explain).ok();
        if let Some(failure) = old_group.failure() {
            self.fail_descendants(&failure);
        }

        let waiting = SetupWaitGuard::default();
        let call_text = format!("{} of group {:?}", call.describe("shrink"), old_group.info.name);
        waiting.wait.begin(old_group.info.job_rank(), call_text, self.options.timeout);
        old_group.add_setup_wait(&waiting.wait);

        let mut last_attempt = None;
        loop {
            let number = self.owner.shrink_attempts.fetch_add(1, Ordering::Relaxed) + 1;
            let attempt = Attempt::new(old_group, number, self.options.timeout);
            let check_in = CheckIn { is_comm_usable: old_launch_guard.is_some() };
            let survivors = attempt.find_survivors(check_in, &waiting.wait)?;
            waiting.wait.clear_missing();
            let new_rank = match decide(old_group.info.rank, &survivors, last_attempt) {
                Decision::Connect { new_rank } => new_rank,
                Decision::Excluded => return Err(excluded(old_group)),
                Decision::GiveUp(error) => return Err(error),
            };

            let new_comm = self.new_comm_of_survivors(&attempt.name, &survivors, new_rank)?;
            // A failed attempt may have aborted the old communicator, so only the first one uses it.
            let old_launch_guard = old_launch_guard.take().filter(|_| survivors.is_comm_usable);
            let connected = self.connect_survivors(&new_comm, &survivors, old_launch_guard);
            let connected = connected.map_err(CallError::explain);
            match agree_on_connection(&new_comm.state, connected, self.options.timeout) {
                Ok(()) => return Ok(self.new_child(new_comm)),
                Err(error) if is_worth_retrying(&error) => {
                    new_comm.state.set_root_cause(&error);
                    last_attempt = Some(FailedAttempt { ranks: survivors.ranks, error });
                }
                Err(error) => return Err(error),
            }
        }
    }

    fn check_shrinkable(&self) -> Result<()> {
        self.comm.state.check_not_inherited()?;
        self.check_not_pytorch_job()?;
        if self.owner.closer.was_destroyed() {
            let message = "the group was destroyed; shrink it before that";
            return Err(Error::new(ErrorKind::Destroyed, message));
        }
        // In a new attempt this rank would take the others for gone, and go on alone beside them.
        if self.owner.is_excluded.load(Ordering::Relaxed) {
            return Err(excluded(&self.comm.state));
        }
        Ok(())
    }

    fn lock_when_idle(&self) -> CallResult<LaunchGuard<'_>> {
        let guard = self.comm.lock()?;
        guard.synchronize()?;
        Ok(guard)
    }

    /// A survivor that is blocked in a derived group would otherwise never get to call `shrink`.
    fn fail_descendants(&self, failure: &Error) {
        for group in self.comm.context.registry.groups() {
            if group.info.is_descendant_of(self.comm.state.info.id) {
                group.set_error(failure, ErrorOrigin::Cause);
                // A link on standby tells nobody of its failure, but its peer may be waiting in it.
                if let Some(parent) = &group.info.ancestry.fails_with {
                    group.job.fail_links_of(parent, failure);
                }
            }
        }
    }

    fn new_comm_of_survivors(
        &self,
        name: &str,
        survivors: &Survivors,
        new_rank: usize,
    ) -> Result<Arc<OwnedComm>> {
        let old = &self.comm.state.info;
        // A failed group has failed its launch order too, so the new group cannot go on in that one.
        let launch_order =
            if survivors.is_comm_usable { self.comm.launch_order() } else { Arc::default() };
        let config = CommConfig {
            name: name.to_owned(),
            rank: new_rank,
            members: survivors
                .ranks
                .iter()
                .filter_map(|&rank| old.members.get(rank).copied())
                .collect(),
            ancestry: old.ancestry_of_replacement(),
            launch_order,
            lifecycle: Lifecycle::new(),
        };
        OwnedComm::new(&self.comm.context, config)
    }

    /// Uses the backend's `shrink` if there is an `old_launch_guard`, and otherwise its `create`.
    fn connect_survivors(
        &self,
        new_comm: &OwnedComm,
        survivors: &Survivors,
        old_launch_guard: Option<LaunchGuard<'_>>,
    ) -> CallResult<()> {
        let backend = &self.comm.context.backend;
        new_comm.connect(self.options.timeout, &|| Ok(()), &|init| {
            let Some(old_launch_guard) = &old_launch_guard else { return backend.create(init) };
            let split = Split::new(Some(Child::new(*init, &survivors.ranks)), init.deadline);
            match backend.shrink(old_launch_guard.backend_comm(), &split) {
                Err(error) if error.kind() == ErrorKind::Unsupported => backend.create(init),
                result => result,
            }
        })
    }
}
