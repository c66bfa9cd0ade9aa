//! The public handle to a server, which binds its port and starts and stops its thread.

use std::io::{self, ErrorKind, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, ToSocketAddrs, UdpSocket};
use std::thread::JoinHandle;

use mio::Waker;
use parking_lot::Mutex;
use rankwise_backend::{Error, Result};
use rankwise_util::secret::Secret;

use super::event_loop::EventLoop;
use super::limits::Limits;
use super::peer_user::AllowedUser;
use crate::error::store_error;

/// The addresses at which this process's servers listen.
static LISTENING_ADDRESSES: Mutex<Vec<SocketAddr>> = Mutex::new(Vec::new());

/// Whether a client that connects to `address` reaches a server in this process.
pub(super) fn is_served_by_this_process(address: SocketAddr) -> bool {
    for &listening in LISTENING_ADDRESSES.lock().iter() {
        let is_wildcard_match =
            listening.ip().is_unspecified() && listening.port() == address.port();
        if listening == address || (is_wildcard_match && is_on_this_machine(address)) {
            return true;
        }
    }
    false
}

fn is_on_this_machine(address: SocketAddr) -> bool {
    // The kernel only lets a socket bind to one of this machine's own addresses.
    UdpSocket::bind((address.ip(), 0)).is_ok()
}

/// Serves a store to [`TcpStore`](crate::TcpStore)s and to PyTorch's `TCPStore`, until dropped.
///
/// The server accepts up to 65,536 connections, keys of 8 KiB, values of 8 MiB, and 1 GiB in all. The
/// protocol has no error reply, so a client that exceeds a limit is disconnected.
#[derive(Debug)]
pub struct TcpServer {
    address: SocketAddr,
    stop: Waker,
    thread: Option<JoinHandle<()>>,
}

impl TcpServer {
    /// Starts serving at `address`. Port 0 picks a free one.
    ///
    /// If `RANKWISE_SECRET` is set, it admits only clients that prove that they know it, which PyTorch's
    /// cannot. Otherwise whoever can connect can read and change every key. Nothing is encrypted.
    pub fn bind(address: impl ToSocketAddrs) -> Result<Self> {
        Self::start(address, Limits::DEFAULT, None, Secret::from_env())
    }

    /// Starts serving on a free loopback port, to this process's user alone.
    ///
    /// Some sandboxes hide who owns a socket. There the server warns on stderr, and admits every user
    /// of the machine. `RANKWISE_SECRET` applies as in [`bind`](Self::bind).
    pub fn bind_private() -> Result<Self> {
        let allowed_user = AllowedUser::current();
        let secret = Secret::from_env();
        if allowed_user.is_none() && secret.is_none() {
            let warning = "rankwise: warning: this system does not say who owns a socket, so any \
                           user can reach the job's store\n";
            let _ = io::stderr().write_all(warning.as_bytes());
        }
        Self::start((Ipv4Addr::LOCALHOST, 0), Limits::DEFAULT, allowed_user, secret)
    }

    pub(super) fn start(
        address: impl ToSocketAddrs,
        limits: Limits,
        allowed_user: Option<AllowedUser>,
        secret: Option<Secret>,
    ) -> Result<Self> {
        let listener = bind_first(address).map_err(hosting_error)?;
        let server = Self::spawn(listener, limits, allowed_user, secret).map_err(hosting_error)?;
        LISTENING_ADDRESSES.lock().push(server.address);
        Ok(server)
    }

    fn spawn(
        listener: TcpListener,
        limits: Limits,
        allowed_user: Option<AllowedUser>,
        secret: Option<Secret>,
    ) -> io::Result<Self> {
        // All ranks connect at once, which would overflow the default backlog of 128.
        rustix::net::listen(&listener, i32::MAX)?;
        let address = listener.local_addr()?;
        let event_loop = EventLoop::new(listener, limits, allowed_user, secret)?;
        let stop = event_loop.stop_waker()?;
        // The handle is kept so that the port is free again when `drop` returns.
        let builder = std::thread::Builder::new().name("rankwise-store".into());
        let thread = builder.spawn(|| event_loop.run())?;
        Ok(Self { address, stop, thread: Some(thread) })
    }

    /// The address at which the server listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }
}

impl Drop for TcpServer {
    fn drop(&mut self) {
        LISTENING_ADDRESSES.lock().retain(|&address| address != self.address);
        let woken = self.stop.wake();
        // A thread that could not be woken would never end, so it is not joined.
        if woken.is_ok()
            && let Some(thread) = self.thread.take()
        {
            let _ = thread.join();
        }
    }
}

/// Binds the first of the name's addresses that this machine has.
///
/// Unlike `TcpListener::bind`, it fails if that address is in use. Clients connect to the first
/// address that answers, so they would reach the other program and not a server on the next address.
fn bind_first(name: impl ToSocketAddrs) -> io::Result<TcpListener> {
    let mut last_error = io::Error::other("its name has no address");
    for address in name.to_socket_addrs()? {
        match TcpListener::bind(address) {
            Ok(listener) => return Ok(listener),
            Err(cause) if cause.kind() == ErrorKind::AddrInUse => return Err(cause),
            Err(cause) => last_error = cause,
        }
    }
    Err(last_error)
}

fn hosting_error(cause: io::Error) -> Error {
    let hint = if cause.kind() == ErrorKind::AddrInUse { "; choose another port" } else { "" };
    store_error(format!("cannot host the store: {cause}{hint}"))
}
