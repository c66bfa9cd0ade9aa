//! The store over TCP, in the protocol of PyTorch's `TCPStore`.
//!
//! [`client`] and the server share the format in [`wire`]. The server has these layers, of which the
//! last four need no real socket and can therefore be fuzzed:
//!
//! - [`server`] is the public handle, which binds the port and starts the thread.
//! - [`event_loop`] is that thread. It polls the sockets and accepts connections.
//! - [`scheduler`] serves the ready connections round-robin, and enforces the shared [`limits`].
//! - [`admission`] has a new connection prove the job's secret, if there is one.
//! - [`connection`] buffers one client's requests and replies.
//! - [`service`] executes a request.

mod admission;
mod client;
mod connection;
mod event_loop;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod fuzz;
mod limits;
mod peer_user;
mod scheduler;
mod server;
mod service;
mod wire;

pub(crate) use admission::{Credentials, is_refusal};
pub use client::TcpStore;
pub use server::TcpServer;

#[cfg(test)]
mod secret_tests;
#[cfg(test)]
mod tests;
