//! From a call's arguments to a validated operation, for borrowed and owned buffers alike.

mod batch;
mod call;
mod coalesced;
mod collective;
mod extension;
pub(crate) mod fingerprint;
mod overlap;
mod rank_info;
mod request;
mod source_line;
mod summary;
mod transfers;

pub use self::batch::{Batch, RecvFrom, SendTo};
pub(crate) use self::call::{Call, CallOptions, Label};
pub use self::coalesced::Coalesced;
pub(crate) use self::collective::{Collective, Counts, owned_counts};
pub(crate) use self::extension::{ExtensionName, OwnedExtensionCall};
pub(crate) use self::rank_info::RankInfo;
pub(crate) use self::request::{
    Barrier, InPlace, IntoBuffers, Native, OutOfPlace, Request, UseOp, ValidatedOp,
};
pub(crate) use self::source_line::{AtomicSourceLine, SourceLine};
pub(crate) use self::summary::{Composite, PackedSummary, Shape, Summary};
pub(crate) use self::transfers::Transfers;
