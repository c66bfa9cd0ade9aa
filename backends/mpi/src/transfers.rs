//! A batch of sends and receives that progress together.
//!
//! The transfers are sorted into a [`Channel`] for each peer and direction. Every channel keeps a few
//! chunks in flight, and the channels are polled in turn, so that no transfer waits for another peer.

use std::collections::{BTreeMap, VecDeque};

use rankwise_backend::{Direction, RawBuffer, Result, Transfer};

use crate::session::Session;
use crate::staging::{MpiCall, Request, copy_in, copy_out};

/// With two chunks in flight in a channel, one is copied while the other moves.
const MAX_CHUNKS_IN_FLIGHT: usize = 2;
/// The standard guarantees only the tags below this.
const TAG_COUNT: u64 = 1 << 15;

/// The transfers with one peer in one direction, which MPI matches in order.
#[derive(Default)]
struct Channel {
    /// The transfers that have chunks left to start. Each one's buffer is cut down to those chunks.
    pending: VecDeque<Transfer>,
    in_flight: VecDeque<Chunk>,
}

/// The derived order puts receives first. They are then posted before the sends, so that MPI need not
/// buffer what arrives.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct ChannelKey {
    is_send: bool,
    peer: usize,
}

/// One `MPI_Isend` or `MPI_Irecv`.
struct Chunk {
    request: Request,
    /// For a receive, the part of the user's buffer that the data belongs in.
    destination: Option<RawBuffer>,
}

/// Runs `transfers` to completion.
///
/// # Safety
/// The buffers of the sends are readable and those of the receives are writable, and nothing else uses
/// them during the call.
pub unsafe fn run_transfers(session: &mut Session<'_>, transfers: &[Transfer]) -> Result<()> {
    let mut channels = sort_into_channels(transfers);
    for channel in &mut channels {
        // SAFETY: the channel's buffers are those of `transfers`, which the caller keeps valid.
        unsafe { channel.start_chunks(session) }?;
    }
    // Every channel in the list has a chunk in flight, since a channel is removed once it has none.
    let mut index = 0;
    while !channels.is_empty() {
        let mut slot = session.wait(|| {
            index = (index + 1) % channels.len();
            channels[index].in_flight[0].request.test()
        })?;
        let channel = &mut channels[index];
        let completed = channel.in_flight.pop_front();
        if let Some(Chunk { destination: Some(destination), .. }) = completed {
            // SAFETY: the destination is within a receive's buffer, which is writable.
            unsafe { copy_out(slot.data.part(0), destination) };
        }
        session.recycle(slot);
        // SAFETY: the channel's buffers are those of `transfers`, which the caller keeps valid.
        unsafe { channel.start_chunks(session) }?;
        if channel.in_flight.is_empty() {
            channels.swap_remove(index);
        }
    }
    Ok(())
}

fn sort_into_channels(transfers: &[Transfer]) -> Vec<Channel> {
    let mut channels = BTreeMap::<ChannelKey, Channel>::new();
    for transfer in transfers {
        let key =
            ChannelKey { is_send: transfer.direction == Direction::Send, peer: transfer.peer };
        channels.entry(key).or_default().pending.push_back(*transfer);
    }
    channels.into_values().collect()
}

impl Channel {
    /// Starts chunks until the channel has enough in flight, or none left to start.
    ///
    /// # Safety
    /// The buffers of the pending sends are readable.
    unsafe fn start_chunks(&mut self, session: &mut Session<'_>) -> Result<()> {
        while self.in_flight.len() < MAX_CHUNKS_IN_FLIGHT {
            let Some(transfer) = self.pending.front_mut() else { break };
            let Transfer { direction, peer, buffer, fingerprint, .. } = *transfer;
            let chunk_len = session.chunk_bytes / buffer.dtype().size();
            let chunk = buffer.slice(0..chunk_len);
            transfer.buffer = buffer.slice(chunk_len..buffer.len());
            if transfer.buffer.is_empty() {
                self.pending.pop_front();
            }
            // A send and a receive that disagree nearly always get different tags, and so never match.
            // Both then wait until the group's desync check reports the mismatch.
            let tag = (fingerprint % TAG_COUNT) as u16;
            let request = session.start(|slot| {
                slot.data.set_parts([chunk.byte_len()]);
                match direction {
                    Direction::Recv => MpiCall::Recv { peer, tag },
                    Direction::Send => {
                        // SAFETY: the chunk is within a send's buffer, which is readable.
                        unsafe { copy_in(chunk, slot.data.part(0)) };
                        MpiCall::Send { peer, tag }
                    }
                }
            })?;
            let destination = (direction == Direction::Recv).then_some(chunk);
            self.in_flight.push_back(Chunk { request, destination });
        }
        Ok(())
    }
}
