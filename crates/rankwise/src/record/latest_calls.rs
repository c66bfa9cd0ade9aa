//! What takes the place of the call log in a group that has no desync check.
//!
//! Its backend compares calls itself, and fails the very launch that differs. So a diagnosis needs only the
//! number of calls in each channel, and the calls of the latest launch. The flight recorder has those unless the
//! launch had several, which spares a lone call the call log's lock.

use std::collections::BTreeMap;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use parking_lot::Mutex;
use rankwise_backend::{Direction, Transfer};

use super::{CallDump, Channel, ChannelDump, LoggedCall, Position, Record};
use crate::op::{Call, Summary};

/// Only the holder of the group's launch lock writes to it.
#[derive(Debug)]
pub(crate) struct LatestCalls {
    rank: usize,
    size: usize,
    /// Indexed by the peer, and then by the [`Direction`]. Most groups never need it.
    transfer_counts: OnceLock<Box<[[AtomicU64; 2]]>>,
    /// The calls of the latest batch or coalesced launch.
    latest_list: Mutex<Vec<ListedCall>>,
}

#[derive(Debug)]
struct ListedCall {
    position: Position,
    call: LoggedCall,
}

impl LatestCalls {
    pub fn new(rank: usize, size: usize) -> Self {
        Self { rank, size, transfer_counts: OnceLock::new(), latest_list: Mutex::default() }
    }

    /// Counts each transfer in its own channel, and returns the last one's number there.
    #[inline]
    pub fn add_transfers(&self, transfers: &[Transfer], call: &Call<'_>) -> u64 {
        if let [transfer] = transfers {
            return self.count(transfer);
        }
        let mut list = self.latest_list.lock();
        list.clear();
        for transfer in transfers.iter().filter(|transfer| transfer.peer != self.rank) {
            let channel = Channel::transfers(transfer.direction, transfer.peer);
            let position = Position { channel, number: self.count(transfer) };
            list.push(ListedCall { position, call: LoggedCall::of_transfer(transfer, call) });
        }
        list.last().map_or(0, |last| last.position.number)
    }

    #[inline]
    fn count(&self, transfer: &Transfer) -> u64 {
        let counts = self
            .transfer_counts
            .get_or_init(|| (0..self.size).map(|_| Default::default()).collect());
        let count = &counts[transfer.peer][transfer.direction as usize];
        let number = count.load(Relaxed) + 1;
        count.store(number, Release);
        number
    }

    /// Keeps the entries of one launch of coalesced calls, which are numbered from `first_number`.
    pub fn add_coalesced(&self, calls: Vec<LoggedCall>, first_number: u64) {
        let mut list = self.latest_list.lock();
        list.clear();
        for (number, call) in (first_number..).zip(calls) {
            list.push(ListedCall {
                position: Position { channel: Channel::Collectives, number },
                call,
            });
        }
    }

    /// The channels of collectives and transfers, in sorted order. `last` is the latest operation.
    pub fn dump(&self, last: Option<&Record>, collective_count: u64) -> Vec<ChannelDump> {
        let mut counts = BTreeMap::from([(Channel::Collectives, collective_count)]);
        for (peer, pair) in self.transfer_counts.get().into_iter().flatten().enumerate() {
            for direction in [Direction::Send, Direction::Recv] {
                let count = pair[direction as usize].load(Acquire);
                if count > 0 {
                    counts.insert(Channel::transfers(direction, peer), count);
                }
            }
        }
        let mut calls_by_channel = BTreeMap::<Channel, LastCalls>::new();
        if let Some(last) = last {
            self.for_each_call(last, |position, call| {
                let last_calls = calls_by_channel.entry(position.channel).or_default();
                last_calls.last_number = position.number;
                last_calls.calls.push(call);
            });
        }
        let dump_channel = |(channel, count)| {
            // Another call may have been counted since that record was read.
            let last_calls =
                calls_by_channel.remove(&channel).filter(|calls| calls.last_number == count);
            let calls = last_calls.unwrap_or_default().calls;
            ChannelDump { channel, count, latest: (0..calls.len()).collect(), calls }
        };
        counts.into_iter().map(dump_channel).collect()
    }

    fn for_each_call(&self, record: &Record, mut visit: impl FnMut(Position, CallDump)) {
        if matches!(record.summary, Summary::Batch { .. } | Summary::Coalesced { .. }) {
            for listed in self.latest_list.lock().iter() {
                visit(listed.position, listed.call.dump());
            }
        } else if let Some(position) = record.position() {
            let text = record.summary.to_string();
            visit(
                position,
                CallDump::new(record.fingerprint, text, record.label.as_deref(), record.location),
            );
        }
    }
}

/// Consecutive calls of one channel.
#[derive(Default)]
struct LastCalls {
    calls: Vec<CallDump>,
    last_number: u64,
}
