//! The `nccl` backend: NVIDIA's NCCL, 2.18 or newer, loaded at run time.
//!
//! Communicators are *blocking*, because a nonblocking one starts a thread on every launch. The few
//! calls that can wait for a peer get their timeout in other ways:
//!
//! - Init, split, shrink and destroy run on a helper thread, which is left behind if they never return.
//! - A launch that is stuck making its first connection is released by `abort`, which frees the
//!   communicator only after that.
//!
//! A vendor whose library is NCCL plus extras implements [`Variant`], and gets a whole backend in
//! [`NcclBased`].

mod abort;
mod backend;
mod comm;
mod config;
mod destroy;
mod dump;
mod exit;
mod handle;
mod helper_thread;
mod hints;
mod launch;
mod library;
mod memory;
mod pool_access;
mod preconnect;
mod reductions;
mod registration;
mod rendezvous;
mod search;
mod settings;
mod timeouts;
mod variant;

pub use nccl_sys::{ncclComm_t, ncclResult_t};

pub use crate::backend::{Nccl, NcclBased};
pub use crate::comm::NcclComm;
pub use crate::handle::Entered;
pub use crate::library::Library;
pub use crate::variant::{Stock, Variant};
