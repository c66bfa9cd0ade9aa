//! `acme`: a whole backend that sends and receives over a Unix socket to each peer. It also has one call
//! of its own, in `extension.rs`.
//!
//! It is a teaching example. It sleeps and retries where a product would block in `poll(2)`, and any
//! local user could connect to it while a group forms.

mod extension;

use std::collections::HashSet;
use std::ffi::OsStr;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

use rankwise_backend::{
    BackendInfo, CommBackend, Deadline, Direction, Error, ErrorKind, Init, Launch, Op, Result,
    Transfer,
};

rankwise_backend::export_backend!(Acme);

/// How long a wait sleeps before it tries again.
const RETRY_INTERVAL: Duration = Duration::from_micros(20);
/// How long a rank waits for a new connection to say which rank it comes from.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Each message starts with its transfer's fingerprint, so that the receiver can detect a mismatch.
const HEADER_BYTES: usize = size_of::<u64>();

/// The backend. A real one would hold its library here.
#[derive(Clone, Copy, Debug)]
pub struct Acme;

/// The communicator.
#[derive(Debug)]
pub struct Sockets {
    /// A socket to each peer, indexed by rank. This rank's own entry is `None`.
    sockets: Vec<Option<UnixStream>>,
    place: extension::Place,
}

impl CommBackend for Acme {
    type Comm = Sockets;

    fn open(library: Option<&OsStr>) -> Result<Self> {
        match library {
            None => Ok(Self),
            Some(_) => Err(Error::new(ErrorKind::InvalidConfig, "acme loads no library")),
        }
    }

    // This lists no collectives, so the group builds them all from sends and receives.
    fn info(&self) -> BackendInfo {
        BackendInfo::new("acme", env!("CARGO_PKG_VERSION"))
            .with_vendor("Acme")
            .with_extension("acme", 1)
    }

    // Each rank publishes an address, connects to the lower ranks, and accepts the higher ones.
    fn create(&self, init: &Init<'_>) -> Result<Sockets> {
        let failed = |cause| Error::system("connect the ranks", cause);
        let name = format!("acme-{:x}", RandomState::new().hash_one(std::process::id()));
        let address = SocketAddr::from_abstract_name(&name).map_err(failed)?;
        let listener = UnixListener::bind_addr(&address).map_err(failed)?;
        listener.set_nonblocking(true).map_err(failed)?;
        init.store.set(&format!("address/{}", init.rank), name.as_bytes())?;

        let mut sockets: Vec<_> = (0..init.size()).map(|_| None).collect();
        for (peer, socket) in sockets.iter_mut().enumerate().take(init.rank) {
            let name = init.store.wait(&format!("address/{peer}"))?;
            *socket = Some(connect(&name, init.rank).map_err(failed)?);
        }
        while sockets[init.rank + 1..].iter().any(Option::is_none) {
            match accept(&listener, init.size()) {
                Ok((peer, socket)) => sockets[peer] = Some(socket),
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {
                    sleep_and_check(init.deadline)?
                }
                Err(cause) => return Err(failed(cause)),
            }
        }
        tracing::debug!(rank = init.rank, "acme is connected");
        Ok(Sockets { sockets, place: extension::Place { rank: init.rank, size: init.size() } })
    }

    // Shutting the sockets down loses nothing, since a peer can still read what was already sent.
    fn destroy(&self, comm: &Sockets) -> Result<()> {
        self.abort(comm);
        Ok(())
    }

    // This takes no lock, so it works while `launch` is stuck. It fails the calls at both ends.
    fn abort(&self, comm: &Sockets) {
        for socket in comm.sockets.iter().flatten() {
            // This fails only if the socket is already shut down.
            let _ = socket.shutdown(Shutdown::Both);
        }
    }

    unsafe fn launch(&self, comm: &Sockets, launch: &Launch<'_>) -> Result<()> {
        // SAFETY: the caller of `launch` keeps every buffer valid and unused until we return. The other
        // buffers that `extension::launch` transfers are its own.
        unsafe {
            match *launch.op {
                Op::Transfers(transfers) => comm.transfer(transfers, launch.deadline),
                Op::Extension { call, output, .. } => {
                    let transfer =
                        |transfers: &[Transfer]| comm.transfer(transfers, launch.deadline);
                    extension::launch(call, output, comm.place, launch.fingerprint, transfer)
                }
                _ => Err(Error::unsupported(launch.op.kind())),
            }
        }
    }
}

impl Sockets {
    /// # Safety
    /// The buffers are valid host memory that nothing else is using.
    unsafe fn transfer(&self, transfers: &[Transfer], deadline: &Deadline<'_>) -> Result<()> {
        let mut messages: Vec<_> = transfers.iter().map(Message::new).collect();
        while !messages.is_empty() {
            // All messages progress together. Those with the same peer and direction share a byte
            // stream, so only the first of them may use it.
            let mut busy_streams = HashSet::new();
            let mut has_progressed = false;
            for message in &mut messages {
                let Transfer { peer, direction, .. } = *message.transfer;
                let is_first = busy_streams.insert((peer, direction));
                if is_first && let Some(socket) = &self.sockets[peer] {
                    // SAFETY: the caller keeps every buffer valid and unused until we return.
                    has_progressed |= unsafe { message.advance(socket) }?;
                }
            }
            messages.retain(|message| !message.is_complete());
            if !has_progressed {
                sleep_and_check(deadline)?;
            }
        }
        Ok(())
    }
}

/// Connects to the listener called `name`, and tells it our rank.
fn connect(name: &[u8], own_rank: usize) -> io::Result<UnixStream> {
    let mut socket = UnixStream::connect_addr(&SocketAddr::from_abstract_name(name)?)?;
    socket.write_all(&own_rank.to_ne_bytes())?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}

/// Accepts one connection, and returns the rank that it comes from and its socket.
fn accept(listener: &UnixListener, size: usize) -> io::Result<(usize, UnixStream)> {
    let (mut socket, _address) = listener.accept()?;
    socket.set_read_timeout(Some(HANDSHAKE_TIMEOUT))?;
    let mut rank_bytes = [0; size_of::<usize>()];
    socket.read_exact(&mut rank_bytes)?;
    socket.set_nonblocking(true)?;
    let peer = usize::from_ne_bytes(rank_bytes);
    if peer >= size {
        return Err(io::ErrorKind::InvalidData.into());
    }
    Ok((peer, socket))
}

/// Every loop that waits for a peer must check the deadline, which also fails after an abort.
fn sleep_and_check(deadline: &Deadline<'_>) -> Result<()> {
    std::thread::sleep(RETRY_INTERVAL);
    deadline.check()
}

/// A transfer in progress. On the socket it is a header, and then the buffer's bytes.
struct Message<'a> {
    transfer: &'a Transfer,
    /// This starts as our own fingerprint. A receive overwrites it with the sender's.
    header: [u8; HEADER_BYTES],
    /// How many bytes have been sent or received, counting the header.
    bytes_done: usize,
}

impl<'a> Message<'a> {
    fn new(transfer: &'a Transfer) -> Self {
        Self { transfer, header: transfer.fingerprint.to_ne_bytes(), bytes_done: 0 }
    }

    fn is_complete(&self) -> bool {
        self.bytes_done >= HEADER_BYTES + self.transfer.buffer.byte_len()
    }

    /// Sends or receives as much as the socket allows without blocking. Returns whether that was
    /// anything.
    ///
    /// # Safety
    /// The transfer's buffer is valid host memory that nothing else is using.
    unsafe fn advance(&mut self, mut socket: &UnixStream) -> Result<bool> {
        let Transfer { direction, peer, buffer, fingerprint, .. } = *self.transfer;
        let result = if self.bytes_done < HEADER_BYTES {
            let rest = &mut self.header[self.bytes_done..];
            match direction {
                Direction::Send => socket.write(rest),
                Direction::Recv => socket.read(rest),
            }
        } else {
            let offset = self.bytes_done - HEADER_BYTES;
            match direction {
                // SAFETY: the caller promises that a send's buffer is readable and unchanging.
                Direction::Send => socket.write(&unsafe { buffer.as_bytes() }[offset..]),
                // SAFETY: the caller promises that a receive's buffer is writable and ours alone.
                Direction::Recv => socket.read(&mut unsafe { buffer.as_bytes_mut() }[offset..]),
            }
        };
        let blame_peer = |kind, message| Error::new(kind, message).with_ranks([peer]);
        match result {
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return Ok(false),
            Ok(0) | Err(_) => {
                return Err(blame_peer(ErrorKind::PeerLost, "the peer closed its socket"));
            }
            Ok(bytes) => self.bytes_done += bytes,
        }
        if self.bytes_done >= HEADER_BYTES && self.header != fingerprint.to_ne_bytes() {
            return Err(blame_peer(ErrorKind::Mismatch, "a send and its receive disagree"));
        }
        Ok(true)
    }
}
