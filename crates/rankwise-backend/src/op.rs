//! The operations that a backend can be asked to run, described as plain data.

use std::fmt;

use crate::{ExtensionCall, NativeCall, Parts, RawBuffer, ReduceOp};

/// One operation, already validated.
///
/// A collective's buffers have one element type, are aligned for it, and may be empty. An input and
/// an output are disjoint unless the variant names an in-place form. Inputs are never written, except
/// where they are the output.
///
/// A variant never changes: a new operation or form is a new variant, and a backend is given only
/// the kinds that it lists.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Op<'a> {
    /// Every rank gets the reduction of all inputs.
    AllReduce {
        /// This rank's contribution.
        input: RawBuffer,
        /// As long as `input`; in place, the same buffer.
        output: RawBuffer,
        /// How to combine.
        op: ReduceOp,
    },
    /// The root gets the reduction of all inputs.
    Reduce {
        /// This rank's contribution.
        input: RawBuffer,
        /// On the root as long as `input`, or in place the same buffer; elsewhere empty.
        output: RawBuffer,
        /// How to combine.
        op: ReduceOp,
        /// The rank that gets the result.
        root: usize,
    },
    /// Every rank gets the root's buffer.
    Broadcast {
        /// Read on the root, written elsewhere.
        buffer: RawBuffer,
        /// The rank that has the data.
        root: usize,
    },
    /// Every rank gets all inputs, in rank order.
    AllGather {
        /// This rank's contribution; in place, its own part of `output`.
        input: RawBuffer,
        /// Room for all parts.
        output: RawBuffer,
        /// How `output` is divided; the same on every rank.
        parts: Parts<'a>,
    },
    /// Every rank gets its part of the reduction of all inputs.
    ReduceScatter {
        /// This rank's contribution to every part.
        input: RawBuffer,
        /// This rank's part of the result; in place, its own part of `input`.
        output: RawBuffer,
        /// How `input` is divided; the same on every rank.
        parts: Parts<'a>,
        /// How to combine.
        op: ReduceOp,
    },
    /// Every rank sends a part to every rank.
    AllToAll {
        /// What this rank sends.
        input: RawBuffer,
        /// How `input` is divided, by receiver.
        input_parts: Parts<'a>,
        /// What this rank receives.
        output: RawBuffer,
        /// How `output` is divided, by sender.
        output_parts: Parts<'a>,
    },
    /// The root gets all inputs, in rank order.
    Gather {
        /// This rank's contribution.
        input: RawBuffer,
        /// On the root, room for all parts; elsewhere empty.
        output: RawBuffer,
        /// How `output` is divided. Only the root knows uneven counts.
        parts: Parts<'a>,
        /// The rank that gets the result.
        root: usize,
    },
    /// Every rank gets its part of the root's input.
    Scatter {
        /// On the root, all parts; elsewhere empty.
        input: RawBuffer,
        /// This rank's part.
        output: RawBuffer,
        /// How `input` is divided. Only the root knows uneven counts.
        parts: Parts<'a>,
        /// The rank that has the data.
        root: usize,
    },
    /// Completes once every rank has begun it.
    Barrier,
    /// Sends and receives that progress together, as those within one `ncclGroupStart` do. There is
    /// at least one, and none has this rank itself as its peer.
    ///
    /// Between two ranks, the n-th send matches the n-th receive. No other rank takes part.
    #[doc(alias = "batch_isend_irecv", alias = "p2p")]
    Transfers(&'a [Transfer]),
    /// A call of an extension that the backend [lists](crate::BackendInfo::with_extension). All ranks
    /// make it. Its buffers may have any types and lengths.
    Extension {
        /// Which call it is, and its other arguments.
        call: ExtensionCall<'a>,
        /// What the call reads.
        input: RawBuffer,
        /// What the call writes; in place, the same buffer.
        output: RawBuffer,
    },
    /// The application borrows the communicator's [native handle](crate::BackendInfo::with_native_handle).
    /// All ranks do so.
    Native(NativeCall<'a>),
    /// Collectives in one launch, as within one `ncclGroupStart`. All ranks have the same list, and the
    /// launch's fingerprint covers all of it.
    ///
    /// There is at least one, and each is one of the variants from `AllReduce` to `Scatter`, in a form that the
    /// backend lists. No call's output overlaps a buffer of another, so they may run in any order.
    #[doc(alias = "ncclGroupStart")]
    Coalesced(&'a [Op<'a>]),
}

impl Op<'_> {
    /// The capability that a backend needs in order to be given this operation.
    #[inline]
    pub fn kind(&self) -> OpKind {
        use Parts::Even;
        match self {
            Self::AllReduce { .. } => OpKind::AllReduce,
            Self::Reduce { .. } => OpKind::Reduce,
            Self::Broadcast { .. } => OpKind::Broadcast,
            Self::AllGather { parts: Even(_), .. } => OpKind::AllGather,
            Self::AllGather { .. } => OpKind::AllGatherUneven,
            Self::ReduceScatter { parts: Even(_), .. } => OpKind::ReduceScatter,
            Self::ReduceScatter { .. } => OpKind::ReduceScatterUneven,
            Self::AllToAll { input_parts: Even(_), .. } => OpKind::AllToAll,
            Self::AllToAll { .. } => OpKind::AllToAllUneven,
            Self::Gather { parts: Even(_), .. } => OpKind::Gather,
            Self::Gather { .. } => OpKind::GatherUneven,
            Self::Scatter { parts: Even(_), .. } => OpKind::Scatter,
            Self::Scatter { .. } => OpKind::ScatterUneven,
            Self::Barrier => OpKind::Barrier,
            Self::Transfers(_) => OpKind::Transfers,
            Self::Extension { .. } => OpKind::Extension,
            Self::Native(_) => OpKind::Native,
            Self::Coalesced(_) => OpKind::Coalesced,
        }
    }
}

/// Defines [`OpKind`] from each kind's variant and name. The order gives the plugin ABI's numbers.
macro_rules! kinds {
    ($($variant:ident $name:literal),* $(,)?) => {
        /// A kind of operation that a backend may or may not implement itself.
        ///
        /// The `Uneven` kinds are the operations with [`Parts::Uneven`].
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum OpKind {
            $(#[doc = concat!("`", $name, "`")] $variant,)*
        }

        impl OpKind {
            // This is hidden because a backend that listed `ALL` would also claim the kinds that are
            // added after it was written.
            #[doc(hidden)]
            pub const ALL: &[Self] = &[$(Self::$variant),*];
        }

        impl fmt::Display for OpKind {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self { $(Self::$variant => $name,)* })
            }
        }
    };
}

kinds! {
    Transfers "transfers",
    Barrier "barrier",
    AllReduce "all_reduce",
    Reduce "reduce",
    Broadcast "broadcast",
    AllGather "all_gather",
    AllGatherUneven "all_gather_uneven",
    ReduceScatter "reduce_scatter",
    ReduceScatterUneven "reduce_scatter_uneven",
    AllToAll "all_to_all",
    AllToAllUneven "all_to_all_uneven",
    Gather "gather",
    GatherUneven "gather_uneven",
    Scatter "scatter",
    ScatterUneven "scatter_uneven",
    Extension "extension",
    Native "call_native",
    Coalesced "coalesce",
}

impl OpKind {
    /// Whether operations of this kind take a [`ReduceOp`].
    #[inline]
    pub(crate) const fn reduces(self) -> bool {
        matches!(
            self,
            Self::AllReduce | Self::Reduce | Self::ReduceScatter | Self::ReduceScatterUneven
        )
    }

    /// This kind's bit in a set of operations of the plugin ABI.
    #[inline]
    pub(crate) const fn bit(self) -> u64 {
        1 << self as u32
    }
}

/// Which way a [`Transfer`] goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Direction {
    /// The buffer is read.
    Send,
    /// The buffer is written.
    Recv,
}

/// One send or receive.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Transfer {
    /// Whether this rank sends or receives.
    pub direction: Direction,
    /// The rank at the other end.
    pub peer: usize,
    /// The data, or room for it; may be empty.
    pub buffer: RawBuffer,
    /// A hash of the transfer's description. It is equal at both ends if the send and its receive
    /// agree.
    pub fingerprint: u64,
}

impl Transfer {
    /// Describes a transfer.
    #[inline]
    pub fn new(direction: Direction, peer: usize, buffer: RawBuffer, fingerprint: u64) -> Self {
        Self { direction, peer, buffer, fingerprint }
    }
}
