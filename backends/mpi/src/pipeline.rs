//! Runs a collective as a series of rounds, each of which is one MPI call on one chunk of the data.
//!
//! Two rounds overlap: while MPI moves one chunk, this rank copies the next into staging memory.

use std::ops::Range;

use rankwise_backend::{DType, Result};

use crate::session::Session;
use crate::staging::{MpiCall, Request, Slot, StagingBuffer};

/// MPI's transports send a message of up to about this many bytes eagerly, without a handshake.
const EAGER_LIMIT_BYTES: usize = 48 << 10;

/// How a run of elements is cut into chunks.
#[derive(Clone, Copy)]
pub struct Chunking {
    total_len: usize,
    chunk_len: usize,
}

impl Chunking {
    /// One round, for a call that has no data.
    pub const SINGLE_ROUND: Self = Self { total_len: 1, chunk_len: 1 };

    /// Cuts `total_len` elements of `dtype` into chunks of at most `max_chunk_bytes`.
    pub fn new(dtype: DType, total_len: usize, max_chunk_bytes: usize) -> Self {
        let mut chunk_len = max_chunk_bytes / dtype.size();
        // A handshake costs more than a second message, so halve the data if that makes both eager.
        let eager_len = EAGER_LIMIT_BYTES / dtype.size();
        if eager_len < total_len && total_len <= 2 * eager_len {
            chunk_len = chunk_len.min(total_len.div_ceil(2));
        }
        Self { total_len, chunk_len }
    }
}

/// A round that has been started.
struct Round {
    request: Request,
    range: Range<usize>,
}

/// Runs one round for each chunk.
///
/// `fill` copies a chunk's input into a slot, and returns the call to make. When that call is complete,
/// `drain` copies its result out of the slot's `data`. Both are given the chunk as a range of elements.
/// The last range may run past the data's end, and `RawBuffer::slice` cuts it off.
pub fn run_rounds(
    session: &mut Session<'_>,
    chunking: Chunking,
    mut fill: impl FnMut(&mut Slot, Range<usize>) -> MpiCall,
    mut drain: impl FnMut(&mut StagingBuffer, Range<usize>),
) -> Result<()> {
    let mut previous = None;
    for start in (0..chunking.total_len).step_by(chunking.chunk_len) {
        let range = start..start + chunking.chunk_len;
        let request = session.start(|slot| fill(slot, range.clone()))?;
        if let Some(round) = previous {
            finish_round(session, round, &mut drain)?;
        }
        previous = Some(Round { request, range });
    }
    if let Some(round) = previous {
        finish_round(session, round, &mut drain)?;
    }
    Ok(())
}

fn finish_round(
    session: &mut Session<'_>,
    mut round: Round,
    drain: &mut impl FnMut(&mut StagingBuffer, Range<usize>),
) -> Result<()> {
    let mut slot = session.wait(|| round.request.test())?;
    drain(&mut slot.data, round.range);
    session.recycle(slot);
    Ok(())
}
