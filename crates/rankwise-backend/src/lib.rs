//! The interface between rankwise's process groups and the libraries that move the data.
//!
//! Implement [`CommBackend`], make it a plugin with [`export_backend!`] or link it with
//! [`register_backend!`], and every process group can run on it. Applications use the `rankwise`
//! crate instead.
//!
//! # Design
//!
//! - **Operations are data.** One method, [`CommBackend::launch`], takes an [`Op`].
//! - **The group validates, the backend trusts.** The process group checks lengths, types, roots,
//!   overlap and the buffers' device before a launch.
//! - **A backend is thin.** Queues, threads, streams, events and deadlines belong to the group.
//! - **Send and receive are enough.** The group builds any collective that [`BackendInfo`] does not
//!   list from [`Op::Transfers`].
//! - **A backend can add and wrap.** It may offer calls of its own, as [`Op::Extension`], and a [`Layer`]
//!   runs around any other backend.
//! - **`abort` and `dump` work while a call is stuck.** They wait on no lock that `launch` holds.

mod any;
mod backend;
mod buffer;
mod capabilities;
mod compose;
mod deadline;
mod device;
mod element;
mod erased;
mod error;
mod extension;
mod info;
mod init;
mod launch;
mod layer;
mod library;
mod library_file;
mod op;
mod opening;
mod operands;
mod plugin;
pub mod reduce;
mod registered;
mod registry;
mod selection;

pub use any::{AnyBackend, AnyComm};
pub use backend::{CommBackend, Dump};
pub use buffer::{Parts, RawBuffer};
pub use capabilities::Capability;
pub use deadline::Deadline;
pub use device::{DeviceId, DeviceRuntime, Event, Stream};
pub use element::{DType, Element, ReduceOp, Scalar};
pub use error::{Error, ErrorKind, RankList, Result};
pub use extension::{ExtensionCall, ExtensionInfo, NativeCall};
pub use float8::{F8E4M3, F8E5M2};
pub use half::{bf16, f16};
pub use info::BackendInfo;
pub use init::{Child, Init, KeyValue, PYTORCH_HINT, RetainedStore, Split};
pub use launch::{CallSite, Launch};
pub use layer::{Layer, LayerComm, Layered};
pub use library::{open_library, open_library_apart};
pub use op::{Direction, Op, OpKind, Transfer};
pub use plugin::{Plugin, PluginComm};
pub use registered::RegisteredMemory;

/// Items for this crate's macros and for rankwise's other crates. They are no part of the API.
#[doc(hidden)]
pub mod __private {
    pub use crate::compose::{Composer, check_can_run, transfer_fingerprint};
    pub use crate::device::copy;
    pub use crate::plugin::abi::{RankwiseHost, RankwisePlugin};
    pub use crate::plugin::export::plugin_table;
    pub use crate::plugin::{
        INSTALL_DIR, configured_plugin_folders, distinct_plugin_files, installed_plugins,
        plugin_folders, program_folder,
    };
    pub use crate::registry::{Registration, linked_backends};
    pub use crate::selection::selected_backend;
    pub use inventory;
}
