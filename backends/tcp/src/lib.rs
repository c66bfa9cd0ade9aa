//! The `tcp` backend: sends and receives over TCP, for host memory on any number of machines.
//!
//! - It only moves bytes. The group composes the collectives.
//! - Two ranks connect when one first needs the other, over IPv4 or IPv6.
//! - Both ends of a connection prove that they have read a random token from the store, and that they know
//!   `RANKWISE_SECRET` if it is set. Nothing is encrypted.
//! - A receive checks the length and the fingerprint of its send, so it never succeeds with another's data.

// A guide to the modules, from the bottom up:
//
// - `socket`, `address` and `wire`: socket options, the choice of addresses, and the messages.
// - `directory` and `handshake`: finding a peer, and proving membership to it.
// - `peers`: the state that the launches share with the connector.
// - `connector`: the thread that dials, accepts, and learns how peers end.
// - `transfers` and `probe`: moving a batch, and looking around after a cut.
// - `comm`: a communicator's life.
mod address;
mod comm;
mod connector;
mod directory;
#[cfg(any(test, feature = "fuzzing"))]
mod fuzz;
mod handshake;
mod peers;
mod probe;
mod socket;
mod timeouts;
mod transfers;
mod wire;

use std::ffi::OsStr;

use rankwise_backend::{
    BackendInfo, CommBackend, Dump, Error, ErrorKind, Init, Launch, Op, Result,
};
use rankwise_util::secret::Secret;

pub use crate::comm::TcpComm;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub use crate::fuzz::fuzz;

// A vendor's own backend may be called `tcp` too, and must keep working.
rankwise_backend::__private::inventory::submit! {
    rankwise_backend::__private::Registration::new::<Tcp>("tcp").giving_way()
}

/// The TCP backend.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Tcp;

impl CommBackend for Tcp {
    type Comm = TcpComm;

    fn open(library: Option<&OsStr>) -> Result<Self> {
        let Some(library) = library else { return Ok(Self) };
        let message = format!("tcp loads no library, but was given {library:?}; write \"tcp\"");
        Err(Error::new(ErrorKind::InvalidConfig, message))
    }

    fn info(&self) -> BackendInfo {
        // It does not claim `compares_calls`, since a sender never hears what its receiver expected.
        BackendInfo::new("tcp", env!("CARGO_PKG_VERSION")).with_hints([address::INTERFACE_HINT])
    }

    fn create(&self, init: &Init<'_>) -> Result<TcpComm> {
        TcpComm::new(init, Secret::from_env().unwrap_or_default())
    }

    fn destroy(&self, comm: &TcpComm) -> Result<()> {
        comm.destroy();
        Ok(())
    }

    fn abort(&self, comm: &TcpComm) {
        comm.abort();
    }

    fn dump(&self, comm: &TcpComm) -> Result<Dump> {
        Ok(comm.dump())
    }

    fn health(&self, comm: &TcpComm) -> Result<()> {
        comm.health()
    }

    unsafe fn launch(&self, comm: &TcpComm, launch: &Launch<'_>) -> Result<()> {
        let Op::Transfers(transfers) = launch.op else {
            return Err(Error::unsupported(launch.op.kind()));
        };
        // SAFETY: `launch` requires valid host buffers that are left alone, and the rules of `Op` keep an
        // output apart from the other buffers.
        unsafe { comm.run(transfers, launch.deadline) }
    }
}
