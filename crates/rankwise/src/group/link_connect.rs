//! Connects one direction of a link, in the background.
//!
//! This is the first task in the direction's host queue, so every transfer waits behind it.
//!
//! 1. The two ends meet in the store.
//! 2. On a device, where a communicator costs memory, they wait until either end has a transfer. Both
//!    connect then, so that a transfer never depends on when the peer makes its matching call.
//! 3. The backend makes its communicator.

use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use rankwise_backend::{DType, Deadline, Error, ErrorKind, Result};

use crate::config::timeouts::{LAST_LINK_CONNECT_DELAY, MAX_UNUSED_LINK_POLL_PERIOD};
use crate::dump::DepartureRecord;
use crate::engine::OwnedComm;
use crate::memory::DeviceBuffer;
use crate::op::{CallOptions, RecvFrom, SendTo};
use crate::record::SetupWaitGuard;
use crate::rendezvous::{JoinConfig, Round, WaitChecks};
use crate::state::{CallError, CallResult, GroupState};
use crate::store::{self, WireError};
use crate::util::panic::catch_backend_panic;
use crate::util::wait_flag::WaitFlag;

/// The two ranks of a direction's communicator.
pub(super) const SENDER: usize = 0;
pub(super) const RECEIVER: usize = 1;

/// Tells the connecting thread of a direction's first transfer on this rank.
#[derive(Default)]
pub(super) struct FirstUse {
    /// The peer may take any time to make its end before this is set, since nothing is waiting for it.
    deadline: OnceLock<Deadline<'static>>,
    wakeup: WaitFlag,
}

impl FirstUse {
    pub fn is_set(&self) -> bool {
        self.deadline.get().is_some()
    }

    pub fn set(&self, deadline: Deadline<'static>) {
        self.deadline.get_or_init(|| deadline);
        self.wakeup.set();
    }
}

pub(super) struct ConnectTask {
    pub comm: Arc<OwnedComm>,
    /// The group that made the link.
    pub parent: Arc<GroupState>,
    /// The peer's rank in that group.
    pub peer: usize,
    pub first_use: Arc<FirstUse>,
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
            placement: None,
            wait: &self.waiting.wait,
            // This rank has arrived itself, so only an answer about the peer is ever used.
            why_absent: &|_| self.why_peer_is_absent(),
        };
        let checks = WaitChecks {
            timeout: &|| self.check_timeout(),
            interrupt: &|| self.check_still_wanted(),
        };
        Round::find(&config)?.join(&checks)?;
        state.has_both_ends.store(true, Ordering::Relaxed);
        if !self.options.device.is_host() {
            self.wait_until_needed().inspect_err(|error| self.comm.give_up_connecting(error))?;
        }

        // From here on the peer's device may be waiting for this thread.
        let _deferred = self.comm.context.deferred_launches.add();
        let interrupt = || self.check_timeout().and_then(|()| self.check_still_wanted());
        self.comm.create(self.options.timeout, &interrupt)?;
        if self.options.device.is_host() { Ok(()) } else { self.warm_up() }
    }

    fn wait_until_needed(&self) -> Result<()> {
        let state = &self.comm.state;
        let store = state.job.store();
        let request_key = state.info.keys().connect_request();
        let shortest_pause = state.job.poll_rate().period();
        let longest_pause = state.job.poll_rate().scale(MAX_UNUSED_LINK_POLL_PERIOD);
        let start = Instant::now();
        let mut last_read = start;
        while !self.first_use.is_set() {
            self.check_still_wanted()?;
            if state.job.has_store_host_left() {
                // The store is about to go, and no direction can connect without it.
                self.first_use.wakeup.wait(LAST_LINK_CONNECT_DELAY);
                break;
            }
            // The pause grows, so that a direction that is never used makes few requests.
            if last_read.elapsed() >= longest_pause.min(start.elapsed() / 10) {
                // If the store has failed for good, the monitor fails the link.
                if matches!(store.get(&request_key), Ok(Some(_))) {
                    return Ok(());
                }
                last_read = Instant::now();
            }
            self.first_use.wakeup.wait(shortest_pause);
        }
        self.check_still_wanted()?;
        // The peer may have left since the two met.
        if let Some(error) = self.why_peer_is_absent()? {
            return Err(error);
        }
        state.delete_with_group(request_key.clone());
        store.set(&request_key, b"1")
    }

    fn check_timeout(&self) -> Result<()> {
        self.first_use.deadline.get().map_or(Ok(()), Deadline::check)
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
            SENDER => guard.run(&call, &mut SendTo(byte, RECEIVER)),
            _ => guard.run(&call, &mut RecvFrom(byte, SENDER)),
        }
    }
}
