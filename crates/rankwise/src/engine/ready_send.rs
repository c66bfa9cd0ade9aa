//! Sends on the calling thread if the peer has posted its receive, as MPI's ready mode does.

use std::time::{Duration, Instant};

use rankwise_backend::{CommBackend, Error, Op};

use super::{Communicator, LaunchGuard};
use crate::config::timeouts::{POSTED_RECEIVE_WAIT, POSTED_RECEIVE_WAIT_PER_MIB};
use crate::op::{Call, Request};
use crate::state::CallResult;
use crate::util::panic::catch_backend_panic;

impl Communicator {
    /// Runs a lone send on the host, and returns true, if that will not wait for the peer's application.
    #[inline]
    pub fn send_if_posted(&self, call: &Call<'_>, request: &mut dyn Request) -> CallResult<bool> {
        let mut was_sent = false;
        self.with_validated(call, request, |validated| {
            let Op::Transfers([send]) = validated.op() else { return Ok(()) };
            let Some(guard) = self.lock_once_posted(send.peer, send.buffer.byte_len()) else {
                return Ok(());
            };
            was_sent = true;
            guard.run_borrowed(call, validated)
        })?;
        Ok(was_sent)
    }

    /// It looks for a moment, since a peer that has just sent is often about to receive the answer.
    #[inline]
    fn lock_once_posted(&self, peer: usize, bytes: usize) -> Option<LaunchGuard<'_>> {
        let backend_comm = self.backend_comm.get()?;
        // After a panic the launch will meet the same trouble, and explain it.
        let is_posted = || {
            let ask = || Ok(self.context.backend.is_recv_posted(backend_comm, peer));
            catch_backend_panic::<_, Error>(ask).ok()?
        };
        let mut start = None;
        loop {
            // Without the lock, the answer may be about a send that is still under way.
            let guard = self.try_lock_on_host();
            if is_posted()? && guard.is_some() {
                return guard;
            }
            drop(guard);
            if self.state.has_ended() {
                return None;
            }
            let elapsed = start.get_or_insert_with(Instant::now).elapsed();
            if elapsed >= POSTED_RECEIVE_WAIT {
                if elapsed >= wait_for_size(bytes) {
                    return None;
                }
                // The worker thread may need this core to finish an earlier send.
                std::thread::yield_now();
            }
        }
    }
}

fn wait_for_size(bytes: usize) -> Duration {
    POSTED_RECEIVE_WAIT_PER_MIB.saturating_mul(u32::try_from(bytes >> 20).unwrap_or(u32::MAX))
}
