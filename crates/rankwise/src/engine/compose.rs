//! Expresses collectives as sends and receives, for a backend that lacks them. It launches nothing.

use rankwise_backend::Direction::{Recv, Send};
use rankwise_backend::{Direction, Op, Parts, RawBuffer, Transfer};

use crate::op::{RankInfo, TransferList, fingerprint};

/// A batch of transfers that is one step of a composed collective.
pub(super) struct Exchange {
    transfers: TransferList,
    size: usize,
    /// The collective's fingerprint. It goes into each transfer's, so that a backend which compares
    /// transfers also notices ranks that are in different collectives.
    collective: u64,
}

impl Exchange {
    pub fn new(group: &RankInfo, collective: u64) -> Self {
        Self { transfers: TransferList::new(), size: group.size, collective }
    }

    /// The one batch that does `op`, or `None` if `op` does more than move data.
    pub fn for_data_movement(op: &Op<'_>, group: &RankInfo, collective: u64) -> Option<Self> {
        let mut exchange = Self::new(group, collective);
        match *op {
            Op::Broadcast { buffer, root } if root == group.rank => {
                for peer in (0..group.size).filter(|&peer| peer != root) {
                    exchange.add(Send, peer, buffer);
                }
            }
            Op::Broadcast { buffer, root } => exchange.add(Recv, root, buffer),
            Op::AllGather { input, output, parts } => {
                for peer in 0..group.size {
                    exchange.add(Send, peer, input);
                }
                exchange.add_parts(Recv, output, parts);
            }
            Op::AllToAll { input, input_parts, output, output_parts } => {
                exchange.add_parts(Send, input, input_parts);
                exchange.add_parts(Recv, output, output_parts);
            }
            Op::Gather { input, output, parts, root } => {
                if root == group.rank {
                    exchange.add_parts(Recv, output, parts);
                }
                exchange.add(Send, root, input);
            }
            Op::Scatter { input, output, parts, root } => {
                if root == group.rank {
                    exchange.add_parts(Send, input, parts);
                }
                exchange.add(Recv, root, output);
            }
            _ => return None,
        }
        Some(exchange)
    }

    pub fn add(&mut self, direction: Direction, peer: usize, buffer: RawBuffer) {
        let fingerprint = fingerprint::of_transfer(buffer, self.collective);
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

/// Divides `len` elements among `size` ranks as evenly as possible.
pub(super) fn balanced_counts(len: usize, size: usize) -> Vec<usize> {
    (0..size).map(|rank| len / size + usize::from(rank < len % size)).collect()
}
