//! Runs coalesced collectives on a backend that cannot take the whole list.

use rankwise_util::hash::mix;

use super::Composer;
use crate::{CommBackend, DType, Launch, Op, OpKind, Result};

impl<B: CommBackend> Composer<'_, B> {
    /// Launches together the calls that the backend can take together, and then the others one by one. The
    /// calls share no output, so their order makes no difference.
    ///
    /// # Safety
    /// As for [`step`](Self::step), with `Op::Coalesced(calls)`.
    pub(super) unsafe fn compose_coalesced(&self, calls: &[Op<'_>]) -> Result<()> {
        if calls.is_empty() {
            // The ranks still meet, so that a backend that compares calls notices a peer that has some.
            // SAFETY: a barrier has no buffers.
            return unsafe { self.step(&Op::Barrier) };
        }
        let takes_lists = self.moves(OpKind::Coalesced, DType::U8);
        let (together, apart): (Vec<Op<'_>>, Vec<Op<'_>>) =
            calls.iter().partition(|call| takes_lists && self.is_direct(call));
        if !together.is_empty() {
            // SAFETY: a part of a valid list is valid.
            unsafe { self.step(&Op::Coalesced(&together)) }?;
        }
        for (index, op) in apart.iter().enumerate() {
            let fingerprint = mix(self.launch.fingerprint, index as u64);
            let launch = Launch { op, fingerprint, ..*self.launch };
            // SAFETY: each call of a valid list is a valid operation.
            unsafe { Composer { launch: &launch, ..*self }.run() }?;
        }
        Ok(())
    }
}
