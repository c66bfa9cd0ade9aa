//! The bytes that ranks exchange, in the store and on their connections. Numbers are little-endian.
//!
//! Every message on a connection has a fixed length, so nothing that a stranger sends sizes a buffer.

use std::net::{IpAddr, Ipv6Addr};

use rankwise_util::secret::{Challenge, Proof};

/// This starts a published address and a greeting. Its last byte is the protocol's version.
const MAGIC: [u8; 8] = *b"rankwtc1";

/// Takes the next `N` bytes off `bytes`.
fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    let (first, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(*first)
}

fn take_rank(bytes: &mut &[u8]) -> Option<usize> {
    u64::from_le_bytes(take(bytes)?).try_into().ok()
}

fn rank_bytes(rank: usize) -> [u8; 8] {
    (rank as u64).to_le_bytes()
}

/// What a rank publishes in the store.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PublishedAddress {
    /// Random bytes, by which the rank's listener knows that a caller has read this published address.
    pub token: Challenge,
    pub port: u16,
    pub addresses: Vec<IpAddr>,
}

impl PublishedAddress {
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = [&MAGIC[..], &self.token, &self.port.to_le_bytes()].concat();
        for address in &self.addresses {
            bytes.extend(match address {
                IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
                IpAddr::V6(address) => address.octets(),
            });
        }
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let bytes = &mut bytes.strip_prefix(&MAGIC)?;
        let token = take(bytes)?;
        let port = u16::from_le_bytes(take(bytes)?);
        let mut addresses = Vec::new();
        while !bytes.is_empty() {
            addresses.push(Ipv6Addr::from(take::<16>(bytes)?).to_canonical());
        }
        Some(Self { token, port, addresses })
    }
}

/// The first message of a handshake, from the listener.
#[derive(Debug)]
pub struct Greeting {
    pub challenge: Challenge,
}

impl Greeting {
    pub const LEN: usize = 40;

    pub fn encode(&self) -> Vec<u8> {
        [&MAGIC[..], &self.challenge].concat()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        Some(Self { challenge: take(&mut bytes.strip_prefix(&MAGIC)?)? })
    }
}

/// What a connection is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// It carries at most a [`CloseReason`] each way.
    Control = 1,
    /// It carries transfers, each of which is a [`Header`] and then its bytes.
    Data = 2,
}

/// Who dials, and what for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Caller {
    pub rank: usize,
    pub purpose: Purpose,
}

impl Caller {
    pub fn encode(self) -> Vec<u8> {
        [&rank_bytes(self.rank)[..], &[self.purpose as u8]].concat()
    }
}

/// What a side of a handshake shows. There are two proofs so that a member with a wrong secret can be
/// told from a stranger.
#[derive(Debug)]
pub struct Proofs {
    pub of_token: Proof,
    pub of_secret: Proof,
}

impl Proofs {
    pub const LEN: usize = 64;

    pub fn encode(&self) -> Vec<u8> {
        [self.of_token, self.of_secret].concat()
    }

    pub fn decode(mut bytes: &[u8]) -> Option<Self> {
        Some(Self { of_token: take(&mut bytes)?, of_secret: take(&mut bytes)? })
    }
}

/// The second message of a handshake, from the caller. The third is the listener's [`Proofs`].
#[derive(Debug)]
pub struct Hello {
    pub caller: Caller,
    pub challenge: Challenge,
    pub proofs: Proofs,
}

impl Hello {
    pub const LEN: usize = 41 + Proofs::LEN;

    pub fn encode(&self) -> Vec<u8> {
        [&self.caller.encode()[..], &self.challenge, &self.proofs.encode()].concat()
    }

    pub fn decode(mut bytes: &[u8]) -> Option<Self> {
        let rank = take_rank(&mut bytes)?;
        let purpose = match take(&mut bytes)? {
            [1] => Purpose::Control,
            [2] => Purpose::Data,
            _ => return None,
        };
        let challenge = take(&mut bytes)?;
        Some(Self { caller: Caller { rank, purpose }, challenge, proofs: Proofs::decode(bytes)? })
    }
}

/// Why a rank will transfer nothing more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CloseReason {
    /// It has destroyed or dropped its communicator.
    Left,
    /// It, or a rank that it needed, has aborted.
    Aborted { rank: usize },
    /// It has aborted because a rank that it needed was gone.
    Lost { rank: usize },
}

impl CloseReason {
    pub const LEN: usize = 9;

    pub fn encode(self) -> Vec<u8> {
        match self {
            Self::Left => [&[1][..], &rank_bytes(0)].concat(),
            Self::Aborted { rank } => [&[2][..], &rank_bytes(rank)].concat(),
            Self::Lost { rank } => [&[3][..], &rank_bytes(rank)].concat(),
        }
    }

    /// `size` is the number of ranks.
    pub fn decode(mut bytes: &[u8], size: usize) -> Option<Self> {
        let [code] = take(&mut bytes)?;
        let rank = take_rank(&mut bytes).filter(|&rank| rank < size)?;
        match code {
            1 => Some(Self::Left),
            2 => Some(Self::Aborted { rank }),
            3 => Some(Self::Lost { rank }),
            _ => None,
        }
    }
}

/// What precedes the bytes of a transfer. A receiver only compares it with the one that it expects.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Header(pub [u8; Self::LEN]);

impl Header {
    pub const LEN: usize = 16;

    pub fn new(byte_len: usize, fingerprint: u64) -> Self {
        Self((u128::from(fingerprint) << 64 | byte_len as u128).to_le_bytes())
    }

    pub fn byte_len(self) -> u64 {
        u128::from_le_bytes(self.0) as u64
    }
}
