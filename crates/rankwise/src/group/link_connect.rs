//! Connects one direction of a link, in the background.
//!
//! This is the first task in the direction's host queue, so every transfer waits behind it.

use std::sync::{Arc, OnceLock};

use rankwise_backend::{DType, Deadline, Error, ErrorKind, Result};

use crate::dump::DepartureRecord;
use crate::engine::OwnedComm;
use crate::memory::DeviceBuffer;
use crate::op::{CallOptions, Transfers};
use crate::record::SetupWaitGuard;
use crate::rendezvous::{JoinConfig, Round, WaitChecks};
use crate::state::{CallError, CallResult, GroupState};
use crate::store::{self, WireError};
use crate::util::panic::catch_backend_panic;

/// The two ranks of a direction's communicator.
pub(super) const SENDER: usize = 0;
pub(super) const RECEIVER: usize = 1;

pub(super) struct ConnectTask {
    pub comm: Arc<OwnedComm>,
    /// The group that made the link.
    pub parent: Arc<GroupState>,
    /// The peer's rank in that group.
    pub peer: usize,
    /// The deadline of the direction's first transfer. The peer may take any time to make its end
    /// before that, since nothing is waiting for it.
    pub first_use: Arc<OnceLock<Deadline<'static>>>,
    pub waiting: SetupWaitGuard,
    pub options: CallOptions,
}

impl ConnectTask {
    pub fn run(self) {
        if let Err(CallError::Final(error)) = catch_backend_panic(|| self.connect()) {
            self.comm.fail(&error);
        }
    }

    fn connect(&self) -> CallResult<()> {
        let state = &self.comm.state;
        let config = JoinConfig {
            store: state.job.store(),
            backend: &self.comm.context.backend_info,
            settings: &state.job.settings,
            name: &state.info.name,
            rank: state.info.rank,
            members: &state.info.members,
            wait: &self.waiting.wait,
            // This rank has arrived itself, so only an answer about the peer is ever used.
            why_absent: &|_| self.why_peer_is_absent(),
        };
        let checks = WaitChecks {
            timeout: &|| self.check_timeout(),
            interrupt: &|| self.check_still_wanted(),
        };
        Round::find(&config)?.join(&checks)?;

        // From here on the peer's device may be waiting for this thread.
        let _deferred = self.comm.context.deferred_launches.add();
        let interrupt = || self.check_timeout().and_then(|()| self.check_still_wanted());
        self.comm.create(self.options.timeout, &interrupt)?;
        if self.options.device.is_host() { Ok(()) } else { self.warm_up() }
    }

    fn check_timeout(&self) -> Result<()> {
        self.first_use.get().map_or(Ok(()), Deadline::check)
    }

    fn check_still_wanted(&self) -> Result<()> {
        let state = &self.comm.state;
        match state.check_not_ended_unexplained() {
            Err(error) if error.kind() == ErrorKind::Destroyed => Err(state.closed_link_error()),
            result => result,
        }
    }

    fn why_peer_is_absent(&self) -> Result<Option<Error>> {
        let store = self.parent.job.store();
        let error_key = self.comm.state.info.keys().connect_error();
        if let Some(error) = store::read::<WireError>(store, &error_key)? {
            return Ok(Some(error.to_error()));
        }
        let Some(departure_record) =
            DepartureRecord::read(store, &self.parent.info.name, self.peer)?
        else {
            return Ok(None);
        };
        // A peer that has made its end of the link can leave the parent group and still connect.
        if departure_record.linked_peers.contains(&self.parent.info.rank) {
            return Ok(None);
        }
        Ok(Some(departure_record.into_error()))
    }

    /// NCCL connects two ranks at their first transfer, and blocks the host until both take part. One
    /// byte is sent here so that the application's first transfer does not block.
    fn warm_up(&self) -> CallResult<()> {
        let byte = DeviceBuffer::scratch(&self.options.device, DType::U8, 1)?;
        let guard = self.comm.lock_from_host_queue()?;
        let call = self.options.call();
        match self.comm.rank_info.rank {
            SENDER => guard.run(&call, &mut Transfers::send(byte, RECEIVER)),
            _ => guard.run(&call, &mut Transfers::recv(byte, SENDER)),
        }
    }
}
