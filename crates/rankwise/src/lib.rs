//! Collective communication: what `torch.distributed` is to PyTorch, with no framework attached.
//!
//! A [`ProcessGroup`] runs collectives over NCCL on GPUs, over shared memory on the host, or over any
//! other [`CommBackend`].
//!
//! ```
//! use rankwise::{Device, ProcessGroup, ReduceOp};
//!
//! // Under `rankwise run --ranks 4` this is one of four ranks; started by itself, the only one.
//! let group = ProcessGroup::from_env(Device::host())?;
//! let mut gradients = vec![1.0_f32; 1024];
//! group.all_reduce(&mut gradients, ReduceOp::Sum)?;
//! assert_eq!(gradients[0], group.size() as f32);
//! # Ok::<(), rankwise::Error>(())
//! ```
//!
//! # Design
//!
//! - **No global state to set up.** Groups are values: `Clone`, `Send` and `Sync`.
//! - **Borrow or own.** A plain call borrows its buffers. [`start`](ProcessGroup::start) takes them
//!   and returns a [`Work`], which is safe to drop or forget.
//! - **Order of issue.** A group runs its operations one after another, in the order of the calls.
//! - **Bad arguments change nothing.** They are refused before anything is launched.
//! - **The first failure stays.** It aborts the group, every rank gets the same explanation of it, and
//!   every later call returns that.

// docs/architecture.md gives the order in which these modules build on one another.
mod builder;
mod config;
mod diagnosis;
mod dump;
mod engine;
mod group;
mod job;
mod local;
mod memory;
mod monitor;
mod op;
mod record;
mod rendezvous;
mod state;
mod store;
mod util;
mod work;

/// The version of cudarc whose slices are buffers.
#[cfg(feature = "cuda")]
pub use cudarc;
pub use float8::{F8E4M3, F8E5M2};
pub use half::{bf16, f16};
pub use rankwise_backend::{
    AnyBackend, BackendInfo, Capability, CommBackend, DType, DeviceId, Element, Error, ErrorKind,
    ExtensionCall, ExtensionInfo, OpKind, RawBuffer, ReduceOp, Result, Scalar, Stream,
};
#[cfg(feature = "cuda")]
pub use rankwise_nccl::Nccl;
pub use rankwise_shm::Shm;
pub use rankwise_store::{Env, FileStore, MemoryStore, Store, TcpServer, TcpStore};
pub use rankwise_tcp::Tcp;

pub use builder::Builder;
pub use group::{Extension, Link, LinkStart, Mesh, ProcessGroup, Start};
pub use local::local;
pub use memory::{Buffer, BufferMut, Device, DeviceBuffer, Memory, RawSlice};
pub use op::{Batch, Coalesced, RecvFrom, SendTo};
pub use record::{GroupDump, OperationDump, OperationState};
pub use work::{Awaitable, Chain, Rejected, Sequential, Work};

/// For rankwise's other crates; no part of the API.
#[doc(hidden)]
pub mod __private {
    pub use crate::config::limits::MAX_COALESCED_CALLS;
    pub use crate::config::{
        HINTS_VARIABLE, Hint, check_hint, check_settings, resolve_hints, start_logging,
    };
    pub use crate::diagnosis::diagnose;
    pub use crate::work::Completion;
}
