//! Treats the replay of a captured graph as one operation of a group.

use rankwise_backend::{Error, ErrorKind, Op};

use super::Communicator;
use crate::op::{Call, Summary};
use crate::state::CallResult;

/// Queues the graph on the handle's stream, or says why it could not. It is the application's code.
pub(crate) type QueueGraph<'a> = Box<dyn FnOnce() -> Result<(), String> + 'a>;

impl Communicator {
    pub fn replay(&self, call: &Call<'_>, queue_graph: QueueGraph<'_>) -> CallResult<()> {
        // An operation that another thread launched between the two halves would overlap the graph.
        let mut _exclusive = None;
        // A graph that holds the operations of several groups is replayed through nested calls.
        if let Some(queue) = &self.device_queue
            && !queue.order().is_replaying_on_this_thread()
        {
            _exclusive =
                Some(self.wait_for_replay_lock(|pause| queue.order().try_begin_replay(pause))?);
        }
        self.begin_replay(call)?;
        queue_graph()
            .map_err(|cause| self.fail_during("replay", Error::new(ErrorKind::Device, cause)))?;
        self.end_replay(call)
    }

    /// Makes the handle's stream wait for the previous operation.
    fn begin_replay(&self, call: &Call<'_>) -> CallResult<()> {
        let _guard = self.lock()?;
        if let Some(queue) = &self.device_queue {
            queue.order().last.lock().order_before(&call.options.device)?;
        }
        Ok(())
    }

    /// Records the replay, and an event after it.
    fn end_replay(&self, call: &Call<'_>) -> CallResult<()> {
        let guard = self.lock()?;
        // To the other ranks a replay is a collective without buffers, as a barrier is.
        let op = guard.record(call, &Op::Barrier, Summary::Replay);
        let Some(queue) = &self.device_queue else {
            self.state.recorder.mark_completed_on_host(op.sequence);
            return guard.finish(&op, Ok(()));
        };
        let outcome = guard.enqueue(queue, &op, &[], || Ok(()));
        guard.finish(&op, outcome.result)
    }
}
