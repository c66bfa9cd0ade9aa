use rankwise_backend::{DType, Direction, RawBuffer, Transfer};

use super::protocol::{DesyncProtocol, FAN_OUT, Finding, PublishedHeads};
use crate::memory::Device;
use crate::op::{CallOptions, Summary};
use crate::record::{CallLog, Channel, LoggedCall};

/// A group of three levels: rank 0, its eight children, and their children.
const THREE_LEVELS: usize = 30;

static OPTIONS: CallOptions = CallOptions::new(Device::host(), None);

struct Rank {
    log: CallLog,
    protocol: DesyncProtocol,
    published: PublishedHeads,
    has_made_last_call: bool,
}

#[derive(Debug, PartialEq)]
struct Found {
    by: usize,
    peer: usize,
    finding: Finding,
}

/// All ranks of a group, with their published heads in place of a store.
struct Group(Vec<Rank>);

impl Group {
    fn new(size: usize) -> Self {
        let rank = |rank| Rank {
            log: CallLog::new(rank, size, true),
            protocol: DesyncProtocol::new(rank, size),
            published: PublishedHeads::default(),
            has_made_last_call: false,
        };
        Self((0..size).map(rank).collect())
    }

    fn collectives(&self, rank: usize, fingerprints: &[u64]) {
        for &fingerprint in fingerprints {
            self.0[rank].log.add_collective(LoggedCall::new(
                Summary::Barrier.pack(),
                fingerprint,
                &OPTIONS.call(),
            ));
        }
    }

    fn transfer(&self, rank: usize, direction: Direction, peer: usize, fingerprint: u64) {
        let transfer = Transfer::new(direction, peer, RawBuffer::empty(DType::U8), fingerprint);
        self.0[rank].log.add_transfers(&[transfer], &OPTIONS.call());
    }

    /// Runs enough ticks on every rank for news to travel up the tree and down again.
    fn settle(&mut self) -> Vec<Found> {
        let mut found = Vec::new();
        for _ in 0..8 {
            for by in 0..self.0.len() {
                let own = self.0[by].log.heads();
                for peer in self.0[by].protocol.peers_to_read(&own) {
                    let theirs = self.0[peer].published.clone();
                    let Rank { log, protocol, .. } = &mut self.0[by];
                    for finding in protocol.compare(log, &own, peer, &theirs) {
                        let one = Found { by, peer, finding };
                        if !found.contains(&one) {
                            found.push(one);
                        }
                    }
                }
                let rank = &mut self.0[by];
                rank.published = rank.protocol.finish_tick(&rank.log, rank.has_made_last_call);
            }
        }
        found
    }

    fn verified_collectives(&self) -> Vec<u64> {
        self.0.iter().map(|rank| rank.log.heads()[&Channel::Collectives].verified).collect()
    }
}

#[test]
fn matching_collectives_are_verified_on_every_rank_and_then_nothing_is_read() {
    let mut group = Group::new(THREE_LEVELS);
    for rank in 0..THREE_LEVELS {
        group.collectives(rank, &[7, 8, 9]);
    }
    assert_eq!(group.settle(), []);
    assert_eq!(group.verified_collectives(), [3; THREE_LEVELS]);
    for rank in &mut group.0 {
        assert!(rank.protocol.peers_to_read(&rank.log.heads()).is_empty());
    }
}

#[test]
fn a_collective_is_verified_only_once_the_slowest_rank_has_made_it() {
    for slow in 0..THREE_LEVELS {
        let mut group = Group::new(THREE_LEVELS);
        for rank in 0..THREE_LEVELS {
            group.collectives(rank, if rank == slow { &[7] } else { &[7, 8, 9] });
        }
        assert_eq!(group.settle(), []);
        assert_eq!(group.verified_collectives(), [1; THREE_LEVELS], "rank {slow} is slow");
        group.collectives(slow, &[8, 9]);
        assert_eq!(group.settle(), []);
        assert_eq!(group.verified_collectives(), [3; THREE_LEVELS], "rank {slow} was slow");
    }
}

#[test]
fn a_different_collective_on_any_rank_is_found_and_never_verified() {
    for odd in 0..THREE_LEVELS {
        let mut group = Group::new(THREE_LEVELS);
        for rank in 0..THREE_LEVELS {
            // The later calls match again, which must not hide the difference.
            group.collectives(rank, if rank == odd { &[7, 0, 9] } else { &[7, 8, 9] });
        }
        let found = group.settle();
        assert!(!found.is_empty(), "rank {odd} differs");
        for Found { by, peer, finding } in found {
            assert!(finding == Finding::Mismatch && (by == odd || peer == odd));
        }
        assert!(group.verified_collectives().iter().all(|&count| count < 2));
    }
}

#[test]
fn the_rank_that_is_ahead_finds_a_mismatch() {
    let mut group = Group::new(2);
    group.collectives(0, &[7]);
    group.collectives(1, &[0, 8]);
    assert_eq!(group.settle(), [Found { by: 1, peer: 0, finding: Finding::Mismatch }]);
}

#[test]
fn a_rank_that_is_behind_is_at_fault_only_once_it_has_made_its_last_call() {
    let mut group = Group::new(2);
    group.collectives(0, &[7, 8]);
    group.collectives(1, &[7]);
    assert_eq!(group.settle(), []);
    group.0[1].has_made_last_call = true;
    assert_eq!(group.settle(), [Found { by: 0, peer: 1, finding: Finding::PeerLeftEarly }]);
}

#[test]
fn transfers_are_compared_between_their_two_ranks_wherever_those_are_in_the_tree() {
    let mut group = Group::new(THREE_LEVELS);
    group.transfer(11, Direction::Send, 29, 7);
    group.transfer(29, Direction::Recv, 11, 7);
    assert_eq!(group.settle(), []);
    assert!(group.0.iter().all(|rank| rank.log.is_fully_verified()));

    group.transfer(11, Direction::Send, 29, 8);
    group.transfer(29, Direction::Recv, 11, 0);
    let finding = Finding::Mismatch;
    let both = [Found { by: 29, peer: 11, finding }, Found { by: 11, peer: 29, finding }];
    assert_eq!(group.settle(), both);
}

#[test]
fn many_transfer_peers_are_read_in_rotation_and_none_is_starved() {
    let mut group = Group::new(THREE_LEVELS);
    // No peer ever receives, so all of these channels stay unverified.
    for peer in 1..THREE_LEVELS {
        group.transfer(0, Direction::Send, peer, 7);
    }
    let Rank { log, protocol, .. } = &mut group.0[0];
    let mut read = std::collections::BTreeSet::new();
    for _ in 0..THREE_LEVELS.div_ceil(FAN_OUT) {
        let peers = protocol.peers_to_read(&log.heads());
        assert_eq!(peers.len(), FAN_OUT);
        read.extend(peers);
    }
    assert!(read.into_iter().eq(1..THREE_LEVELS));
}
