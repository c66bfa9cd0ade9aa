//! The operations that a workload can call, and the variants of each.

/// What a workload calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each is the group's method of that name")]
pub enum Operation {
    AllReduce,
    Reduce,
    Broadcast,
    AllGather,
    ReduceScatter,
    AllToAll,
    Gather,
    Scatter,
    /// A batch in which each rank sends to the next, and receives from the one before.
    SendRecv,
    Barrier,
}

/// Which variant of an [`Operation`] is called.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Form {
    /// An input and a separate output.
    OutOfPlace,
    /// One buffer is both the input and the output.
    InPlace,
    /// Out of place, with parts of different lengths, some of them empty.
    Uneven,
}

impl Operation {
    /// Every operation.
    pub const ALL: &[Self] = &[
        Self::AllReduce,
        Self::Reduce,
        Self::Broadcast,
        Self::AllGather,
        Self::ReduceScatter,
        Self::AllToAll,
        Self::Gather,
        Self::Scatter,
        Self::SendRecv,
        Self::Barrier,
    ];

    /// The name that the command line uses.
    pub fn name(self) -> &'static str {
        match self {
            Self::AllReduce => "all_reduce",
            Self::Reduce => "reduce",
            Self::Broadcast => "broadcast",
            Self::AllGather => "all_gather",
            Self::ReduceScatter => "reduce_scatter",
            Self::AllToAll => "all_to_all",
            Self::Gather => "gather",
            Self::Scatter => "scatter",
            Self::SendRecv => "sendrecv",
            Self::Barrier => "barrier",
        }
    }

    /// The forms in which the operation exists.
    pub fn forms(self) -> &'static [Form] {
        use Form::{InPlace, OutOfPlace, Uneven};
        match self {
            Self::AllReduce | Self::Reduce => &[OutOfPlace, InPlace],
            Self::Broadcast => &[InPlace],
            Self::AllGather | Self::ReduceScatter => &[OutOfPlace, InPlace, Uneven],
            Self::AllToAll | Self::Gather | Self::Scatter => &[OutOfPlace, Uneven],
            Self::SendRecv | Self::Barrier => &[OutOfPlace],
        }
    }

    /// Whether the operation divides a buffer among the ranks.
    pub fn divides(self) -> bool {
        self.forms().contains(&Form::Uneven)
    }

    /// Whether the operation takes a reduction.
    pub fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::Reduce | Self::ReduceScatter)
    }

    /// Whether the operation can be one of several in `coalesce`.
    pub fn can_coalesce(self) -> bool {
        !matches!(self, Self::SendRecv | Self::Barrier)
    }

    /// Whether the operation takes a root.
    pub fn has_root(self) -> bool {
        matches!(self, Self::Reduce | Self::Broadcast | Self::Gather | Self::Scatter)
    }
}
