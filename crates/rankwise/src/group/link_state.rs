//! What all handles of one link own together: a communicator of two ranks for each direction.

use std::sync::Arc;

use rankwise_backend::{Deadline, Error, Result};

use super::closer::Closer;
use super::composite::{CompositeCall, check_can_start, start_composite};
use super::link_connect::{ConnectTask, FirstUse, RECEIVER, SENDER};
use crate::engine::{CommConfig, OwnedComm, SharedContext};
use crate::memory::Device;
use crate::monitor::MonitorGuard;
use crate::op::{Call, CallOptions, Composite, Request};
use crate::record::{SetupWait, SetupWaitGuard};
use crate::state::{CallError, CallResult, ErrorOrigin, Lifecycle};
use crate::store::rendezvous_round_key;
use crate::util::error::invalid_argument;
use crate::work::{self, OwnedRequest, Submitted, Work};

/// Tells a group's links apart.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct LinkKey {
    pub peer: usize,
    /// Set for a link that is not on its group's device.
    pub other_device_kind: Option<&'static str>,
}

pub(super) struct LinkState {
    /// The other end's rank in the group that made the link.
    pub peer: usize,
    pub outgoing: LinkDirection,
    pub incoming: LinkDirection,
    // It is declared last, so that its closing thread drops the last references to the communicators.
    closer: Closer,
}

impl LinkState {
    /// Returns at once. Both directions connect in the background.
    pub fn connect(
        parent: &OwnedComm,
        context: &Arc<SharedContext>,
        key: LinkKey,
        options: CallOptions,
        monitor_guard: Option<Arc<MonitorGuard>>,
    ) -> Result<Self> {
        let rank = parent.rank_info.rank;
        let peer = key.peer;
        let noun = key.other_device_kind.map_or("link".into(), |kind| format!("{kind} link"));
        let outgoing = LinkDirection::new(parent, context, &noun, rank, peer)?;
        let incoming = LinkDirection::new(parent, context, &noun, peer, rank)?;
        parent.state.linked_peers.lock().insert(peer);

        // Destroying a direction may wait for the peer to destroy it too, so both ends use one order.
        let in_order = if rank < peer { [&outgoing, &incoming] } else { [&incoming, &outgoing] };
        let mut comms = Vec::new();
        for direction in in_order {
            let task = ConnectTask {
                comm: Arc::clone(&direction.comm),
                parent: Arc::clone(&parent.state),
                peer,
                first_use: Arc::clone(&direction.first_use),
                waiting: SetupWaitGuard { wait: Arc::clone(&direction.connect_wait) },
                options: CallOptions {
                    device: direction.comm.comm_stream.clone(),
                    ..options.clone()
                },
            };
            direction.comm.host_queue.push(Box::new(move || task.run()));
            comms.push(Arc::clone(&direction.comm));
        }
        Ok(Self { peer, outgoing, incoming, closer: Closer::new(comms, options, monitor_guard) })
    }

    pub fn check_not_inherited(&self) -> Result<()> {
        self.outgoing.comm.state.check_not_inherited()
    }

    pub fn check_is_on(&self, device: &Device) -> Result<()> {
        let (own, given) = (self.outgoing.comm.rank_info.device, device.id());
        if own != given {
            return Err(invalid_argument(format!("the link is on {own} already, not on {given}")));
        }
        Ok(())
    }

    fn directions(&self) -> [&LinkDirection; 2] {
        [&self.outgoing, &self.incoming]
    }

    pub fn is_idle(&self) -> bool {
        let is_idle = |one: &LinkDirection| {
            !one.is_used() || one.comm.is_idle() || one.comm.state.has_ended()
        };
        self.directions().into_iter().all(is_idle)
    }

    /// Waits for all transfers so far. `device` has the stream of the caller's handle.
    pub fn synchronize(&self, device: &Device) -> Result<()> {
        self.check_not_inherited()?;
        for direction in self.directions() {
            if direction.is_used() {
                direction.comm.synchronize_and_release(device)?;
            }
        }
        Ok(())
    }

    pub fn destroy(&self, call: &Call<'_>) -> Result<()> {
        self.closer.destroy(call)
    }

    pub fn fail(&self, root_cause: &Error) {
        for direction in self.directions() {
            direction.comm.state.set_error(root_cause, ErrorOrigin::Cause);
        }
    }
}

/// One direction of a link. It is on standby until its first transfer; see [`Lifecycle`].
pub(super) struct LinkDirection {
    comm: Arc<OwnedComm>,
    first_use: Arc<FirstUse>,
    /// The wait for the peer's end. It begins with the first transfer.
    connect_wait: Arc<SetupWait>,
}

impl LinkDirection {
    /// `from` and `to` are ranks of the parent group.
    fn new(
        parent: &OwnedComm,
        context: &Arc<SharedContext>,
        noun: &str,
        from: usize,
        to: usize,
    ) -> Result<Self> {
        let info = &parent.state.info;
        let name = info.name_of_child(format_args!("{noun} {from} to {to}"));
        parent.state.delete_with_group(rendezvous_round_key(&name));
        let config = CommConfig {
            name,
            rank: if info.rank == from { SENDER } else { RECEIVER },
            members: vec![info.members[from], info.members[to]],
            ancestry: info.ancestry_of_link(),
            // An order of its own keeps a send that nobody receives yet from holding up anything else.
            launch_order: Arc::default(),
            lifecycle: Lifecycle::on_standby(),
        };
        let comm = OwnedComm::new(context, config)?;
        comm.host_queue.start_thread()?;
        let connect_wait = Arc::default();
        comm.state.add_setup_wait(&connect_wait);
        Ok(Self { comm, first_use: Arc::default(), connect_wait })
    }

    fn is_used(&self) -> bool {
        self.first_use.is_set()
    }

    /// Runs a transfer that borrows its buffer.
    pub fn run(&self, call: &Call<'_>, request: &mut dyn Request) -> Result<()> {
        self.note_use(call, request);
        self.comm.run(call, request).map_err(CallError::explain)?;
        if call.options.device.is_capturing() {
            return Ok(());
        }
        self.comm.wait_for_deferred_launches().map_err(CallError::explain)
    }

    /// Runs a send that borrows its buffer if the peer has posted the receive, and returns whether it did.
    pub fn send_if_posted(&self, call: &Call<'_>, request: &mut dyn Request) -> Result<bool> {
        // The first transfer ends the standby, which this method leaves to `start`.
        if !self.is_used() || !call.options.device.is_host() {
            return Ok(false);
        }
        self.comm.send_if_posted(call, request).map_err(CallError::explain)
    }

    /// Starts a transfer that owns its buffer.
    pub fn start(&self, call: &Call<'_>, mut request: Box<dyn OwnedRequest>) -> Submitted {
        self.note_use(call, &mut *request);
        work::submit(&self.comm, call, request)
    }

    /// Starts a call of several transfers.
    pub fn start_composite<R: Send + 'static>(
        &self,
        call: &Call<'_>,
        composite: Composite,
        steps: impl FnOnce(&CompositeCall<'_>) -> CallResult<R> + Send + 'static,
    ) -> Result<Work<R>> {
        if !self.is_used() && check_can_start(&self.comm, call).is_ok() {
            self.leave_standby(call, composite.name());
        }
        start_composite(&self.comm, call, composite, Ok(()), steps)
    }

    fn note_use(&self, call: &Call<'_>, request: &mut dyn Request) {
        // A call with bad arguments changes nothing, so it must not end the standby either.
        if !self.is_used() && self.comm.with_validated(call, request, |_| Ok(())).is_ok() {
            self.leave_standby(call, request.method());
        }
    }

    fn leave_standby(&self, call: &Call<'_>, method: &str) {
        let info = &self.comm.state.info;
        let call_text = format!("{} on link {:?}", call.describe(method), info.name);
        self.connect_wait.begin(info.job_rank(), call_text, call.options.timeout);
        self.comm.state.leave_standby();
        self.first_use.set(Deadline::new(call.options.timeout));
    }
}
