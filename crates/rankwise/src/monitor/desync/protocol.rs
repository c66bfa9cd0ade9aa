//! The logic of the desync check. It does no I/O. Ranks here are ranks of the group.
//!
//! Each rank publishes the [`Head`] of each channel in its call log: a count of calls, and a running
//! hash of them. Of two ranks, the one that is ahead can compare, since it still has its own hash at
//! the other's count. It publishes the result, and the other rank takes that over.
//!
//! A channel of transfers has two ranks, so that is all. Collectives must match on all ranks, and are
//! compared along a tree so that each rank reads only a few others:
//!
//! 1. Each rank compares with its parent and its children.
//! 2. Each publishes how many collectives match in its whole subtree.
//! 3. For rank 0 the subtree is the group, so it marks those collectives as verified.
//! 4. Each other rank takes over its parent's verified count.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::record::{CallLog, Channel, Comparison, Head};

/// The number of a rank's children in the tree. It also reads this many transfer peers in a tick.
pub(super) const FAN_OUT: usize = 8;

type Heads = BTreeMap<Channel, Head>;

/// What a rank publishes in the store.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct PublishedHeads {
    /// Sorted by channel. It is no map, since JSON allows only strings as keys.
    heads: Vec<ChannelHead>,
    /// This many collectives are known to match the parent's.
    matching_parent: u64,
    /// This many collectives are known to match those of all ranks in this rank's subtree.
    matching_subtree: u64,
    has_made_last_call: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct ChannelHead {
    channel: Channel,
    head: Head,
}

impl PublishedHeads {
    fn head(&self, channel: Channel) -> Head {
        match self.heads.binary_search_by_key(&channel, |entry| entry.channel) {
            Ok(index) => self.heads[index].head,
            Err(_) => Head::default(),
        }
    }
}

/// What can be wrong between this rank and a peer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Finding {
    /// Their calls differ.
    Mismatch,
    /// The peer has made its last call, and has made fewer than this rank.
    PeerLeftEarly,
}

/// How many collectives are known to match below one child.
#[derive(Clone, Copy, Default)]
struct ChildProgress {
    /// Between the child and this rank.
    matching_this_rank: u64,
    /// Between the child and its subtree.
    matching_its_subtree: u64,
}

/// One rank's part in the protocol. A tick is one call of [`peers_to_read`](Self::peers_to_read), one
/// of [`compare`](Self::compare) for each of those peers, and one of
/// [`finish_tick`](Self::finish_tick).
pub(super) struct DesyncProtocol {
    rank: usize,
    size: usize,
    matching_parent: u64,
    children: BTreeMap<usize, ChildProgress>,
    /// The transfer peers are read in rotation, and the next tick starts at this rank.
    next_transfer_peer: usize,
}

impl DesyncProtocol {
    pub fn new(rank: usize, size: usize) -> Self {
        Self { rank, size, matching_parent: 0, children: BTreeMap::new(), next_transfer_peer: 0 }
    }

    fn parent(&self) -> Option<usize> {
        Some(self.rank.checked_sub(1)? / FAN_OUT)
    }

    fn child_ranks(&self) -> Range<usize> {
        let first = FAN_OUT * self.rank + 1;
        first..self.size.min(first + FAN_OUT)
    }

    /// The ranks whose heads this tick needs. There are none if all of this rank's calls are verified.
    pub fn peers_to_read(&mut self, own: &Heads) -> BTreeSet<usize> {
        let mut peers = BTreeSet::new();
        let mut transfer_peers = BTreeSet::new();
        for (channel, head) in own {
            if head.verified == head.count {
                continue;
            }
            match channel.peer() {
                Some(peer) => drop(transfer_peers.insert(peer)),
                None => peers.extend(self.child_ranks().chain(self.parent())),
            }
        }
        let start = self.next_transfer_peer;
        let rotation = transfer_peers.range(start..).chain(transfer_peers.range(..start));
        for &peer in rotation.take(FAN_OUT) {
            peers.insert(peer);
            self.next_transfer_peer = peer + 1;
        }
        peers
    }

    /// Compares each channel that this rank shares with `peer`, and marks in `log` what is verified.
    pub fn compare(
        &mut self,
        log: &CallLog,
        own: &Heads,
        peer: usize,
        theirs: &PublishedHeads,
    ) -> Vec<Finding> {
        let is_tree_neighbour = self.parent() == Some(peer) || self.child_ranks().contains(&peer);
        let mut findings = Vec::new();
        for (&channel, own_head) in own {
            let is_shared = match channel.peer() {
                Some(channel_peer) => channel_peer == peer,
                None => is_tree_neighbour,
            };
            if !is_shared {
                continue;
            }
            let their_head = theirs.head(channel.other_end(self.rank));
            let matching = match log.compare(channel, their_head) {
                Comparison::Equal => their_head.count,
                Comparison::Unknown => 0,
                Comparison::Different => {
                    findings.push(Finding::Mismatch);
                    continue;
                }
            };
            if theirs.has_made_last_call && their_head.count < own_head.count {
                findings.push(Finding::PeerLeftEarly);
            } else if channel != Channel::Collectives {
                log.mark_verified(channel, matching.max(their_head.verified));
            } else if self.parent() == Some(peer) {
                self.matching_parent = self.matching_parent.max(matching);
                log.mark_verified(channel, their_head.verified);
            } else {
                let child = self.children.entry(peer).or_default();
                let matching = matching.max(theirs.matching_parent);
                child.matching_this_rank = child.matching_this_rank.max(matching);
                child.matching_its_subtree = theirs.matching_subtree;
            }
        }
        findings
    }

    /// Returns what this rank should publish.
    pub fn finish_tick(&self, log: &CallLog, has_made_last_call: bool) -> PublishedHeads {
        let mut matching_subtree =
            log.heads().get(&Channel::Collectives).map_or(0, |head| head.count);
        for rank in self.child_ranks() {
            let child = self.children.get(&rank).copied().unwrap_or_default();
            matching_subtree =
                matching_subtree.min(child.matching_this_rank).min(child.matching_its_subtree);
        }
        if self.parent().is_none() {
            log.mark_verified(Channel::Collectives, matching_subtree);
        }
        PublishedHeads {
            heads: log
                .heads()
                .into_iter()
                .map(|(channel, head)| ChannelHead { channel, head })
                .collect(),
            matching_parent: self.matching_parent,
            matching_subtree,
            has_made_last_call,
        }
    }
}
