//! From a call's arguments to a validated operation, for borrowed and owned buffers alike.

mod batch;
mod call;
mod collective;
mod extension;
pub(crate) mod fingerprint;
mod rank_info;
mod request;
mod summary;
mod transfers;

pub use self::batch::{Batch, RecvFrom, SendTo};
pub(crate) use self::call::{Call, CallOptions, Label};
pub(crate) use self::collective::{Collective, Counts};
pub(crate) use self::extension::{ExtensionName, OwnedExtensionCall};
pub(crate) use self::rank_info::RankInfo;
pub(crate) use self::request::{
    Barrier, InPlace, IntoBuffers, Native, OutOfPlace, Request, ValidatedOp,
};
pub(crate) use self::summary::{Composite, PackedSummary, Shape, Summary};
pub(crate) use self::transfers::Transfers;
