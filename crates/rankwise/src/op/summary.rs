//! An operation without its addresses, as it is recorded and shown in errors.

use std::fmt;

use rankwise_backend::{DType, Direction, Op, OpKind, Parts, RawBuffer, ReduceOp};

use super::ExtensionName;

/// An operation up to this size takes only microseconds, unless it has to wait for a peer.
const SMALL_BYTES: usize = 16 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Summary {
    Collective {
        kind: OpKind,
        shape: Shape,
        op: Option<ReduceOp>,
        root: Option<usize>,
        composite: Option<Composite>,
    },
    Transfer {
        direction: Direction,
        peer: usize,
        shape: Shape,
        composite: Option<Composite>,
    },
    Batch {
        transfers: usize,
    },
    Coalesced {
        calls: usize,
    },
    Extension {
        name: ExtensionName,
        shape: Shape,
    },
    Barrier,
    /// The application's use of the native handle.
    Native,
    Destroy,
    /// The replay of a captured graph.
    Replay,
}

/// The type and count of the whole buffer, or of this rank's part of a buffer that is divided.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Shape {
    pub dtype: DType,
    pub count: usize,
}

impl Shape {
    #[inline]
    pub fn of(buffer: RawBuffer) -> Self {
        Self { dtype: buffer.dtype(), count: buffer.len() }
    }
}

/// A method that launches several operations. Errors show each of them under the method's name.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Composite {
    // The numbering starts at 1, since a packed summary uses 0 for "none".
    Split = 1,
    BroadcastBytes,
    AllGatherBytes,
    SendBytes,
    RecvBytes,
    Grow,
    Alloc,
    Mesh,
}

impl Composite {
    const ALL: [Self; 8] = [
        Self::Split,
        Self::BroadcastBytes,
        Self::AllGatherBytes,
        Self::SendBytes,
        Self::RecvBytes,
        Self::Grow,
        Self::Alloc,
        Self::Mesh,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Split => "split",
            Self::BroadcastBytes => "broadcast_bytes",
            Self::AllGatherBytes => "all_gather_bytes",
            Self::SendBytes => "send_bytes",
            Self::RecvBytes => "recv_bytes",
            Self::Grow => "grow",
            Self::Alloc => "alloc",
            Self::Mesh => "mesh",
        }
    }
}

impl Summary {
    #[inline]
    pub fn of(op: &Op<'_>, composite: Option<Composite>) -> Self {
        let collective = |buffer, reduction, root| Self::Collective {
            kind: op.kind(),
            shape: Shape::of(buffer),
            op: reduction,
            root,
            composite,
        };
        match *op {
            Op::AllReduce { input, op, .. } => collective(input, Some(op), None),
            Op::Reduce { input, op, root, .. } => collective(input, Some(op), Some(root)),
            Op::Broadcast { buffer, root } => collective(buffer, None, Some(root)),
            Op::ReduceScatter { output, op, .. } => collective(output, Some(op), None),
            Op::AllToAll { input, input_parts: Parts::Even(count), .. } => {
                collective(input.slice(0..count), None, None)
            }
            Op::Gather { input, root, .. } => collective(input, None, Some(root)),
            Op::Scatter { output, root, .. } => collective(output, None, Some(root)),
            Op::Transfers([transfer]) => Self::Transfer {
                direction: transfer.direction,
                peer: transfer.peer,
                shape: Shape::of(transfer.buffer),
                composite,
            },
            Op::Transfers(transfers) => Self::Batch { transfers: transfers.len() },
            Op::Extension { ref call, input, .. } => {
                Self::Extension { name: ExtensionName::of(call), shape: Shape::of(input) }
            }
            Op::Coalesced(calls) => Self::Coalesced { calls: calls.len() },
            Op::Barrier => Self::Barrier,
            Op::Native(_) => Self::Native,
            _ => collective(op.input(), op.reduction(), None),
        }
    }

    #[inline]
    pub fn composite(self) -> Option<Composite> {
        match self {
            Self::Collective { composite, .. } | Self::Transfer { composite, .. } => composite,
            _ => None,
        }
    }

    /// Whether all ranks of the group take part.
    #[inline]
    pub fn is_collective(self) -> bool {
        match self {
            Self::Collective { .. }
            | Self::Coalesced { .. }
            | Self::Extension { .. }
            | Self::Barrier
            | Self::Native
            | Self::Replay => true,
            Self::Transfer { .. } | Self::Batch { .. } | Self::Destroy => false,
        }
    }

    /// The size of its [`Shape`]. A batch and coalesced calls have no single one.
    #[inline]
    pub fn bytes(self) -> Option<usize> {
        match self {
            Self::Collective { shape, .. }
            | Self::Transfer { shape, .. }
            | Self::Extension { shape, .. } => Some(shape.count * shape.dtype.size()),
            Self::Batch { .. } | Self::Coalesced { .. } => None,
            Self::Barrier | Self::Native | Self::Destroy | Self::Replay => Some(0),
        }
    }

    #[inline]
    pub fn is_small(self) -> bool {
        self.bytes().is_some_and(|bytes| bytes <= SMALL_BYTES)
    }

    #[inline]
    pub fn pack(self) -> PackedSummary {
        let composite = self.composite().map_or(0, |composite| composite as u64) << COMPOSITE_SHIFT;
        match self {
            Self::Collective { kind, shape, op, root, .. } => PackedSummary {
                fields: COLLECTIVE
                    | composite
                    | (kind as u64) << KIND_SHIFT
                    | (shape.dtype as u64) << DTYPE_SHIFT
                    | op.map_or(0, |op| op as u64 + 1) << REDUCTION_SHIFT
                    | root.map_or(0, |root| root as u64 + 1) << RANK_SHIFT,
                count: shape.count as u64,
            },
            Self::Transfer { direction, peer, shape, .. } => PackedSummary {
                fields: TRANSFER
                    | composite
                    | (direction as u64) << KIND_SHIFT
                    | (shape.dtype as u64) << DTYPE_SHIFT
                    | (peer as u64) << RANK_SHIFT,
                count: shape.count as u64,
            },
            Self::Batch { transfers } => PackedSummary { fields: BATCH, count: transfers as u64 },
            Self::Coalesced { calls } => PackedSummary { fields: COALESCED, count: calls as u64 },
            Self::Extension { name, shape } => PackedSummary {
                fields: EXTENSION
                    | (shape.dtype as u64) << DTYPE_SHIFT
                    | u64::from(name.0) << RANK_SHIFT,
                count: shape.count as u64,
            },
            Self::Native => PackedSummary { fields: NATIVE, count: 0 },
            Self::Barrier => PackedSummary { fields: BARRIER, count: 0 },
            Self::Destroy => PackedSummary { fields: DESTROY, count: 0 },
            Self::Replay => PackedSummary { fields: REPLAY, count: 0 },
        }
    }
}

/// A [`Summary`] in two words, which the flight recorder can store with atomic writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct PackedSummary {
    /// The variant is in the lowest four bits, and the other fields are at the shifts below. An
    /// optional field holds 0 for "none", and otherwise its value plus one.
    pub fields: u64,
    pub count: u64,
}

const COLLECTIVE: u64 = 0;
const TRANSFER: u64 = 1;
const BATCH: u64 = 2;
const BARRIER: u64 = 3;
const DESTROY: u64 = 4;
const REPLAY: u64 = 5;
const EXTENSION: u64 = 6;
const NATIVE: u64 = 7;
const COALESCED: u64 = 8;

const COMPOSITE_SHIFT: u32 = 4;
/// A collective's `OpKind`, or a transfer's `Direction`.
const KIND_SHIFT: u32 = 8;
const DTYPE_SHIFT: u32 = 16;
const REDUCTION_SHIFT: u32 = 24;
/// A collective's root, a transfer's peer, or an `ExtensionName`.
const RANK_SHIFT: u32 = 32;

impl PackedSummary {
    /// Returns `None` for words that did not come from [`Summary::pack`].
    pub fn unpack(self) -> Option<Summary> {
        let byte = |shift: u32| usize::from((self.fields >> shift) as u8);
        let rank = (self.fields >> RANK_SHIFT) as usize;
        let shape =
            Shape { dtype: *DType::ALL.get(byte(DTYPE_SHIFT))?, count: self.count as usize };
        let composite_number = byte(COMPOSITE_SHIFT) & 0xf;
        let composite = Composite::ALL.into_iter().find(|&one| one as usize == composite_number);
        let summary = match self.fields & 0xf {
            COLLECTIVE => Summary::Collective {
                kind: *OpKind::ALL.get(byte(KIND_SHIFT))?,
                shape,
                op: match byte(REDUCTION_SHIFT) {
                    0 => None,
                    number => Some(*ReduceOp::ALL.get(number - 1)?),
                },
                root: rank.checked_sub(1),
                composite,
            },
            TRANSFER => Summary::Transfer {
                direction: *[Direction::Send, Direction::Recv].get(byte(KIND_SHIFT))?,
                peer: rank,
                shape,
                composite,
            },
            BATCH => Summary::Batch { transfers: shape.count },
            EXTENSION => Summary::Extension { name: ExtensionName(rank as u32), shape },
            COALESCED => Summary::Coalesced { calls: shape.count },
            NATIVE => Summary::Native,
            BARRIER => Summary::Barrier,
            DESTROY => Summary::Destroy,
            REPLAY => Summary::Replay,
            _ => return None,
        };
        Some(summary)
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(composite) = self.composite() {
            write!(f, "{}: ", composite.name())?;
        }
        match *self {
            Self::Collective { kind, shape, op, root, .. } => match (op, root) {
                (Some(op), Some(root)) => write!(f, "{kind}({op}, root {root}) {shape}"),
                (Some(op), None) => write!(f, "{kind}({op}) {shape}"),
                (None, Some(root)) => write!(f, "{kind}(root {root}) {shape}"),
                (None, None) => write!(f, "{kind} {shape}"),
            },
            Self::Transfer { direction: Direction::Send, peer, shape, .. } => {
                write!(f, "send(to {peer}) {shape}")
            }
            Self::Transfer { peer, shape, .. } => write!(f, "recv(from {peer}) {shape}"),
            Self::Batch { transfers } => write!(f, "batch of {transfers} transfers"),
            Self::Coalesced { calls: 1 } => f.write_str("coalesce of 1 call"),
            Self::Coalesced { calls } => write!(f, "coalesce of {calls} calls"),
            Self::Extension { name, shape } => write!(f, "{name} {shape}"),
            Self::Native => f.write_str("call_native"),
            Self::Barrier => f.write_str("barrier"),
            Self::Destroy => f.write_str("destroy"),
            Self::Replay => f.write_str("replay"),
        }
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}[{}]", self.dtype, self.count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::limits::MAX_RANKS;

    #[test]
    fn every_summary_survives_packing() {
        let shape = Shape { dtype: DType::BF16, count: usize::MAX / 2 };
        let last_rank = MAX_RANKS - 1;
        let mut summaries = vec![
            Summary::Batch { transfers: 7 },
            Summary::Coalesced { calls: 100 },
            Summary::Barrier,
            Summary::Extension { name: ExtensionName(u32::MAX), shape },
            Summary::Native,
            Summary::Destroy,
            Summary::Replay,
        ];
        for composite in Composite::ALL.map(Some).into_iter().chain([None]) {
            for direction in [Direction::Send, Direction::Recv] {
                summaries.push(Summary::Transfer { direction, peer: last_rank, shape, composite });
            }
            for &kind in OpKind::ALL {
                summaries.push(Summary::Collective {
                    kind,
                    shape,
                    op: None,
                    root: None,
                    composite,
                });
                for &op in ReduceOp::ALL {
                    let root = Some(last_rank);
                    summaries.push(Summary::Collective {
                        kind,
                        shape,
                        op: Some(op),
                        root,
                        composite,
                    });
                }
            }
        }
        for summary in summaries {
            assert_eq!(summary.pack().unpack(), Some(summary));
        }
    }
}
