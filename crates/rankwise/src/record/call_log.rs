//! The calls that this rank has made, kept until the other ranks' are known to match.
//!
//! Each channel has a running hash of all its fingerprints. If two ranks have the same hash at the
//! same call number, they agree on every call up to there, so one comparison covers many calls.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;
use rankwise_backend::{Direction, Op, OpKind, Parts, RawBuffer, Transfer};
use serde::{Deserialize, Serialize};

use super::{Channel, ChannelDump, LoggedCall, Within};
use crate::config::limits::MAX_COALESCED_CALLS;
use crate::op::fingerprint::{self, NO_COLLECTIVE};
use crate::op::{Call, Shape, Summary};
use crate::util::hash::mix;

/// How many calls a channel keeps while they wait for the desync check.
const MAX_UNVERIFIED_CALLS: usize = 1 << 15;
/// At this many, the caller pauses so that the check can catch up.
const HIGH_WATER_MARK: usize = MAX_UNVERIFIED_CALLS / 4 * 3;
/// Below this many, the caller goes on.
const LOW_WATER_MARK: usize = MAX_UNVERIFIED_CALLS / 2;
/// How many uneven parts a channel keeps if there is no desync check. A backend that compares calls itself
/// fails the very launch that differs, so only the parts of one launch are needed to explain that.
const MAX_CALLS_WITHOUT_CHECK: usize = MAX_COALESCED_CALLS;

/// How far a channel has got.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Head {
    /// The number of calls made.
    pub count: u64,
    /// The running hash after the last of them.
    pub hash: u64,
    /// The calls up to this number are known to match on all ranks of the channel.
    pub verified: u64,
}

/// The result of comparing a peer's [`Head`] with this rank's calls.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Comparison {
    Equal,
    Different,
    /// This rank has not made that many calls yet, or has already forgotten that one.
    Unknown,
}

#[derive(Debug)]
struct Entry {
    call: LoggedCall,
    /// The channel's running hash after this call.
    hash: u64,
}

#[derive(Debug, Default)]
struct ChannelLog {
    head: Head,
    /// The last calls, oldest first.
    entries: VecDeque<Entry>,
}

#[derive(Debug, Default)]
struct Channels {
    /// It is not in the map, since a lookup would be a good part of a small collective's cost.
    collectives: ChannelLog,
    others: BTreeMap<Channel, ChannelLog>,
}

impl Channels {
    fn get(&mut self, channel: Channel) -> &mut ChannelLog {
        match channel {
            Channel::Collectives => &mut self.collectives,
            _ => self.others.entry(channel).or_default(),
        }
    }

    /// The channels that have calls, in sorted order.
    fn used(&self) -> impl Iterator<Item = (&Channel, &ChannelLog)> {
        let collectives = std::iter::once((&Channel::Collectives, &self.collectives));
        collectives.chain(&self.others).filter(|(_, log)| log.head.count > 0)
    }
}

#[derive(Debug)]
pub(crate) struct CallLog {
    rank: usize,
    size: usize,
    has_desync_check: bool,
    channels: Mutex<Channels>,
    reached_high_water: AtomicBool,
}

impl CallLog {
    pub fn new(rank: usize, size: usize, needs_desync_check: bool) -> Self {
        Self {
            rank,
            size,
            has_desync_check: size > 1 && needs_desync_check,
            channels: Mutex::default(),
            reached_high_water: AtomicBool::new(false),
        }
    }

    /// Whether the monitor compares these calls. If not, it keeps only uneven parts, to explain a failure.
    #[inline]
    pub fn has_desync_check(&self) -> bool {
        self.has_desync_check
    }

    /// Logs a collective for the desync check.
    #[inline]
    pub fn add_collective(&self, call: LoggedCall) {
        self.append(&mut self.channels.lock().collectives, call);
    }

    /// Logs the entries of one launch of coalesced calls for the desync check.
    pub fn add_coalesced(&self, calls: Vec<LoggedCall>) {
        let mut channels = self.channels.lock();
        for call in calls {
            self.append(&mut channels.collectives, call);
        }
    }

    /// Logs each transfer in its own channel for the desync check, and returns the last one's number there.
    pub fn add_transfers(&self, transfers: &[Transfer], call: &Call<'_>) -> u64 {
        let mut channels = self.channels.lock();
        let mut number = 0;
        for transfer in transfers.iter().filter(|transfer| transfer.peer != self.rank) {
            let log = channels.get(Channel::transfers(transfer.direction, transfer.peer));
            self.append(log, LoggedCall::of_transfer(transfer, call));
            number = log.head.count;
        }
        number
    }

    /// Logs the counts that only two ranks know, as if each part were a transfer between them.
    #[inline]
    pub fn add_uneven_parts(&self, op: &Op<'_>, call: &Call<'_>) {
        if matches!(
            op.kind(),
            OpKind::AllToAllUneven | OpKind::GatherUneven | OpKind::ScatterUneven
        ) {
            self.add_parts(op, call);
        }
    }

    fn add_parts(&self, op: &Op<'_>, call: &Call<'_>) {
        let mut channels = self.channels.lock();
        let mut add_part = |direction, peer, part: RawBuffer| {
            if peer == self.rank {
                return;
            }
            let shape = Shape::of(part);
            let summary = Summary::Transfer { direction, peer, shape, composite: None }.pack();
            let logged =
                LoggedCall::new(summary, fingerprint::of_transfer(part, NO_COLLECTIVE), call);
            self.append(
                channels.get(Channel::parts(direction, peer)),
                logged.within(Within::Uneven(op.kind())),
            );
        };
        let mut add_all_parts = |direction, buffer, parts: Parts<'_>| {
            for (peer, part) in parts.split(buffer, self.size).enumerate() {
                add_part(direction, peer, part);
            }
        };
        match *op {
            Op::AllToAll { input, input_parts, output, output_parts } => {
                add_all_parts(Direction::Send, input, input_parts);
                add_all_parts(Direction::Recv, output, output_parts);
            }
            Op::Gather { output, parts, root, .. } if root == self.rank => {
                add_all_parts(Direction::Recv, output, parts);
            }
            Op::Scatter { input, parts, root, .. } if root == self.rank => {
                add_all_parts(Direction::Send, input, parts);
            }
            Op::Gather { input, root, .. } => add_part(Direction::Send, root, input),
            Op::Scatter { output, root, .. } => add_part(Direction::Recv, root, output),
            _ => {}
        }
    }

    #[inline(always)]
    fn append(&self, log: &mut ChannelLog, call: LoggedCall) {
        log.head.count += 1;
        log.head.hash = mix(log.head.hash, call.fingerprint);
        let capacity =
            if self.has_desync_check { MAX_UNVERIFIED_CALLS } else { MAX_CALLS_WITHOUT_CHECK };
        if log.entries.len() == HIGH_WATER_MARK {
            self.reached_high_water.store(true, Relaxed);
        } else if log.entries.len() == capacity {
            log.entries.pop_front();
        }
        log.entries.push_back(Entry { call, hash: log.head.hash });
    }

    /// Returns true once each time that a channel has become nearly full.
    #[inline]
    pub fn take_high_water_alert(&self) -> bool {
        // The plain load spares every call an atomic swap.
        self.reached_high_water.load(Relaxed) && self.reached_high_water.swap(false, Relaxed)
    }

    pub fn has_room(&self) -> bool {
        self.channels.lock().used().all(|(_, log)| log.entries.len() < LOW_WATER_MARK)
    }

    pub fn heads(&self) -> BTreeMap<Channel, Head> {
        self.channels.lock().used().map(|(&channel, log)| (channel, log.head)).collect()
    }

    /// Compares this rank's first `theirs.count` calls in `channel` with a peer's.
    pub fn compare(&self, channel: Channel, theirs: Head) -> Comparison {
        let mut channels = self.channels.lock();
        let log = channels.get(channel);
        let Some(calls_ahead) = log.head.count.checked_sub(theirs.count) else {
            return Comparison::Unknown;
        };
        match log.entries.iter().nth_back(calls_ahead as usize) {
            Some(entry) if entry.hash == theirs.hash => Comparison::Equal,
            Some(_) => Comparison::Different,
            None => Comparison::Unknown,
        }
    }

    /// Notes that the first `count` calls match on all ranks of the channel, and forgets them.
    pub fn mark_verified(&self, channel: Channel, count: u64) {
        let mut channels = self.channels.lock();
        let log = channels.get(channel);
        log.head.verified = count.clamp(log.head.verified, log.head.count);
        let unverified = (log.head.count - log.head.verified) as usize;
        log.entries.drain(..log.entries.len().saturating_sub(unverified));
    }

    pub fn is_fully_verified(&self) -> bool {
        self.channels.lock().used().all(|(_, log)| log.head.verified == log.head.count)
    }

    /// The channels in sorted order.
    pub fn dump(&self) -> Vec<ChannelDump> {
        self.channels.lock().used().map(|(&channel, log)| log.dump(channel)).collect()
    }
}

impl ChannelLog {
    fn dump(&self, channel: Channel) -> ChannelDump {
        let mut dump =
            ChannelDump { channel, count: self.head.count, latest: Vec::new(), calls: Vec::new() };
        let mut indices = HashMap::new();
        for entry in &self.entries {
            let index = *indices.entry(&entry.call).or_insert(dump.calls.len());
            if index == dump.calls.len() {
                dump.calls.push(entry.call.dump());
            }
            dump.latest.push(index);
        }
        dump
    }
}
