//! Expresses collectives as sends and receives, for a backend that lacks them. It launches nothing.

use rankwise_util::hash::mix;
use smallvec::SmallVec;

use crate::Direction::{Recv, Send};
use crate::{Direction, Op, Parts, RawBuffer, Transfer};

/// A batch up to this size needs no allocation: a send and a receive for each of eight ranks.
pub(super) type TransferList = SmallVec<[Transfer; 16]>;

/// `collective` is the fingerprint of the composed collective that the transfer is a step of.
#[inline]
pub fn transfer_fingerprint(buffer: RawBuffer, collective: u64) -> u64 {
    mix(mix(collective, buffer.dtype() as u64), buffer.len() as u64)
}

/// A batch of transfers that is one step of a composed collective.
pub(super) struct Exchange {
    transfers: TransferList,
    size: usize,
    /// The collective's fingerprint. It goes into each transfer's, so that a backend which compares
    /// transfers also notices ranks that are in different collectives.
    collective: u64,
}

impl Exchange {
    pub fn new(size: usize, collective: u64) -> Self {
        Self { transfers: TransferList::new(), size, collective }
    }

    /// The one batch that does `op`, or `None` if one batch is not the way to do it.
    pub fn for_data_movement(
        op: &Op<'_>,
        rank: usize,
        size: usize,
        collective: u64,
    ) -> Option<Self> {
        let mut exchange = Self::new(size, collective);
        match *op {
            Op::AllGather { input, output, parts } => {
                for peer in 0..size {
                    exchange.add(Send, peer, input);
                }
                exchange.add_parts(Recv, output, parts);
            }
            Op::AllToAll { input, input_parts, output, output_parts } => {
                exchange.add_parts(Send, input, input_parts);
                exchange.add_parts(Recv, output, output_parts);
            }
            Op::Gather { input, output, parts, root } => {
                if root == rank {
                    exchange.add_parts(Recv, output, parts);
                }
                exchange.add(Send, root, input);
            }
            Op::Scatter { input, output, parts, root } => {
                if root == rank {
                    exchange.add_parts(Send, input, parts);
                }
                exchange.add(Recv, root, output);
            }
            _ => return None,
        }
        Some(exchange)
    }

    pub fn add(&mut self, direction: Direction, peer: usize, buffer: RawBuffer) {
        let fingerprint = transfer_fingerprint(buffer, self.collective);
        self.transfers.push(Transfer::new(direction, peer, buffer, fingerprint));
    }

    /// Adds a transfer to or from each rank, with that rank's part of `buffer`.
    pub fn add_parts(&mut self, direction: Direction, buffer: RawBuffer, parts: Parts<'_>) {
        for (peer, part) in parts.split(buffer, self.size).enumerate() {
            self.add(direction, peer, part);
        }
    }

    pub fn op(&self) -> Op<'_> {
        Op::Transfers(&self.transfers)
    }
}
