//! A channel is a sequence of calls that has to be the same on all ranks that take part in it.
//!
//! A group's collectives are one channel. The sends from one rank to another are a channel too, which
//! the receiver knows as its receives from that rank.
//!
//! The serialised forms here are part of the dump format, which is frozen.

use rankwise_backend::Direction;
use serde::{Deserialize, Serialize};

use crate::op::SourceLine;

/// A channel as one rank sees it. The numbers are peers, as ranks of the group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Channel {
    Collectives,
    SendsTo(usize),
    ReceivesFrom(usize),
    /// This rank's parts for that peer in uneven collectives. Only those two ranks know their counts.
    PartsTo(usize),
    PartsFrom(usize),
}

impl Channel {
    pub fn transfers(direction: Direction, peer: usize) -> Self {
        match direction {
            Direction::Send => Self::SendsTo(peer),
            Direction::Recv => Self::ReceivesFrom(peer),
        }
    }

    pub fn parts(direction: Direction, peer: usize) -> Self {
        match direction {
            Direction::Send => Self::PartsTo(peer),
            Direction::Recv => Self::PartsFrom(peer),
        }
    }

    pub fn peer(self) -> Option<usize> {
        match self {
            Self::Collectives => None,
            Self::SendsTo(peer)
            | Self::ReceivesFrom(peer)
            | Self::PartsTo(peer)
            | Self::PartsFrom(peer) => Some(peer),
        }
    }

    /// The same channel as the peer sees it.
    pub fn other_end(self, own_rank: usize) -> Self {
        match self {
            Self::Collectives => self,
            Self::SendsTo(_) => Self::ReceivesFrom(own_rank),
            Self::ReceivesFrom(_) => Self::SendsTo(own_rank),
            Self::PartsTo(_) => Self::PartsFrom(own_rank),
            Self::PartsFrom(_) => Self::PartsTo(own_rank),
        }
    }
}

/// A call's place in a channel. A dump stores it as a pair.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(from = "(Channel, u64)", into = "(Channel, u64)")]
pub(crate) struct Position {
    pub channel: Channel,
    /// Calls count from 1.
    pub number: u64,
}

impl From<(Channel, u64)> for Position {
    fn from((channel, number): (Channel, u64)) -> Self {
        Self { channel, number }
    }
}

impl From<Position> for (Channel, u64) {
    fn from(position: Position) -> Self {
        (position.channel, position.number)
    }
}

/// One rank's end of a channel, in a dump.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ChannelDump {
    pub channel: Channel,
    /// How many calls the rank has made in it.
    pub count: u64,
    /// The last of those, oldest first, as indices into `calls`.
    pub latest: Vec<usize>,
    /// Each distinct call once, since a training loop repeats a few calls many times.
    pub calls: Vec<CallDump>,
}

impl ChannelDump {
    /// The number of the oldest call in `latest`.
    pub fn first_number(&self) -> u64 {
        self.count.saturating_sub(self.latest.len() as u64).saturating_add(1)
    }

    pub fn call(&self, number: u64) -> Option<&CallDump> {
        let offset = number.checked_sub(self.first_number())?;
        self.calls.get(*self.latest.get(offset as usize)?)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct CallDump {
    pub fingerprint: String,
    /// Such as `all_reduce(sum) f32[1024]`, followed by its label if it has one.
    pub call: String,
    /// The source file and line.
    pub site: String,
}

impl CallDump {
    pub fn new(
        fingerprint: u64,
        mut call: String,
        label: Option<&str>,
        location: SourceLine,
    ) -> Self {
        if let Some(label) = label {
            call += &format!(" {label:?}");
        }
        let site = location.to_string();
        Self { fingerprint: format!("{fingerprint:016x}"), call, site }
    }
}
