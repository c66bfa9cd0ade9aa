//! Has the backend make its communicator, after the rendezvous.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rankwise_backend::{AnyComm, CommBackend, Deadline, Error, Init, Result};

use super::Communicator;
use super::backend_store::{BackendKeys, ConnectingStore};
use crate::state::{CallResult, GroupState};
use crate::store::{self, WireError};
use crate::util::error::{as_seen_by_peers, may_be_either_ends_fault};

/// Returns an error when a wait should be given up.
pub(crate) type Interrupt<'a> = &'a (dyn Fn() -> Result<()> + Sync);

impl Communicator {
    /// Connects with the backend's `create`.
    pub fn create(&self, timeout: Option<Duration>, interrupt: Interrupt<'_>) -> CallResult<()> {
        self.connect(timeout, interrupt, &|init| self.context.backend.create(init))
    }

    /// Tells the other members that this one will not call the backend, so that they do not wait for it.
    pub fn give_up_connecting(&self, error: &Error) {
        share_connect_error(&self.state, error.clone());
    }

    /// Connects with `make_comm`, which calls the backend. If that fails on one member, the group fails
    /// on all.
    pub fn connect(
        &self,
        timeout: Option<Duration>,
        interrupt: Interrupt<'_>,
        make_comm: &dyn Fn(&Init<'_>) -> Result<AnyComm>,
    ) -> CallResult<()> {
        let state = &self.state;
        let watch = ConnectWatch::new(state, interrupt);
        let check = || watch.check();
        let deadline = Deadline::new(timeout).or_when(&check);
        let store = ConnectingStore { keys: BackendKeys(Arc::clone(state)), deadline: &deadline };
        let info = &state.info;
        let mut init = Init::new(&info.name, info.rank, &info.members, &store, &deadline);
        init.device = self.context.device.runtime();
        init.hints = &self.context.hints;
        init.local_address = store.keys.store().local_address();
        init.is_link = info.is_link();
        init.heartbeat_timeout = Some(state.job.settings.heartbeat_timeout);

        match self.context.device.bind().and_then(|()| make_comm(&init)) {
            Ok(backend_comm) => {
                self.backend_comm.get_or_init(|| Arc::new(backend_comm));
                state.connected();
                Ok(())
            }
            Err(error) => {
                // A backend names ranks of the group, but an interruption has those of the job.
                let error = watch.interruption.into_inner().unwrap_or(info.with_job_ranks(error));
                let error = share_connect_error(state, error);
                Err(self.fail(&error.context(format_args!("cannot form group {:?}", info.name))))
            }
        }
    }
}

/// Tells the other members that this one will not connect. Returns the first such error of any member,
/// which is probably the cause of the later ones.
fn share_connect_error(state: &GroupState, error: Error) -> Error {
    let rank = state.info.job_rank();
    let own = if error.ranks().is_empty() && may_be_either_ends_fault(error.kind()) {
        error.clone().context(format_args!("on rank {rank}"))
    } else {
        as_seen_by_peers(error.clone(), rank)
    };
    let own = WireError::from(&own);
    match store::propose(state.job.store(), &state.info.keys().connect_error(), &own) {
        Ok(first) if first != own => first.to_error(),
        _ => error,
    }
}

/// Looks for reasons to stop connecting.
struct ConnectWatch<'a> {
    state: &'a GroupState,
    interrupt: Interrupt<'a>,
    last_store_read: Mutex<Instant>,
    /// The first reason that was found.
    interruption: OnceLock<Error>,
}

impl<'a> ConnectWatch<'a> {
    fn new(state: &'a GroupState, interrupt: Interrupt<'a>) -> Self {
        let last_store_read = Mutex::new(Instant::now());
        Self { state, interrupt, last_store_read, interruption: OnceLock::new() }
    }

    fn check(&self) -> Result<()> {
        let Err(error) = self.find_reason() else { return Ok(()) };
        // The others are told before the backend closes its sockets, or they would report that instead.
        Err(self.interruption.get_or_init(|| share_connect_error(self.state, error)).clone())
    }

    fn find_reason(&self) -> Result<()> {
        let state = self.state;
        (self.interrupt)()?;
        state.job.check_interrupt()?;
        state.check_not_ended_unexplained()?;
        if self.last_store_read.lock().elapsed() < state.job.poll_rate().period() {
            return Ok(());
        }
        *self.last_store_read.lock() = Instant::now();
        // The key is read here since the monitor does not pass on the failure of a link on standby.
        match store::read::<WireError>(state.job.store(), &state.info.keys().connect_error())? {
            Some(error) => Err(error.to_error()),
            None => Ok(()),
        }
    }
}
