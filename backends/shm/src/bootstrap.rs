//! Passes shared memory from rank 0 to the other ranks, as a file descriptor over a Unix socket.
//!
//! Rank 0 listens on a socket with a random name, which it puts in the store for the segment, and in the lanes
//! for a window. Every other rank connects and receives the descriptor in an `SCM_RIGHTS` message.

use std::fmt::{self, Display};
use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

use rankwise_backend::{Deadline, Error, ErrorKind, Init, Result};
use rankwise_util::memfd;
use rankwise_util::socket::{is_same_user, is_shortage};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};

use crate::layout::Layout;
use crate::segment::{self, Segment};
use crate::timeouts::SOCKET_POLL_INTERVAL;

/// The store key for the name of rank 0's socket.
const SOCKET_KEY: &str = "socket";
/// The store key for rank 0's host name.
const HOSTNAME_KEY: &str = "machine";

/// A text that is equal on ranks that can pass a segment to each other: they have one kernel, one network
/// namespace and one user. It is `None` without `/proc`.
pub fn memory_scope() -> Option<String> {
    let boot_id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    let namespace = std::fs::read_link("/proc/thread-self/ns/net").ok()?;
    let user = rustix::process::geteuid().as_raw();
    Some(format!("{} {} {user}", boot_id.trim(), namespace.display()))
}

/// Gives every rank a mapping of the same new segment.
pub fn share_segment(init: &Init<'_>, layout: Layout) -> Result<Segment> {
    if init.rank != 0 {
        let file = receive_segment(init)?;
        check_size(&file, layout.segment_bytes)?;
        return Segment::map(&file, layout);
    }
    let file = segment::allocate(layout.segment_bytes)?;
    if layout.ranks > 1 {
        let server = Server::new()?;
        init.store.set(HOSTNAME_KEY, hostname().as_bytes())?;
        init.store.set(SOCKET_KEY, server.name.to_string().as_bytes())?;
        server.serve(&file, init.size() - 1, init.deadline)?;
    }
    Segment::map(&file, layout)
}

/// Fails unless a file from rank 0 can be mapped for `bytes`, and can never shrink.
pub fn check_size(file: &File, bytes: usize) -> Result<()> {
    if memfd::has_sealed_len(file, bytes).map_err(socket_error)? {
        return Ok(());
    }
    let message = "the shared memory has another layout; run one build on all ranks";
    Err(Error::new(ErrorKind::Mismatch, message).with_ranks([0]))
}

/// The random part of a socket's name. It displays as the whole name.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct SocketName([u8; 16]);

impl Display for SocketName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rankwise-{:032x}", u128::from_ne_bytes(self.0))
    }
}

/// Rank 0's side.
pub struct Server {
    pub name: SocketName,
    listener: UnixListener,
}

impl Server {
    pub fn new() -> Result<Self> {
        let mut name = SocketName([0; 16]);
        rustix::rand::getrandom(&mut name.0, rustix::rand::GetRandomFlags::empty())
            .map_err(socket_error)?;
        // A name in the abstract namespace leaves no file behind.
        let address = SocketAddr::from_abstract_name(name.to_string()).map_err(socket_error)?;
        let listener = UnixListener::bind_addr(&address).map_err(socket_error)?;
        listener.set_nonblocking(true).map_err(socket_error)?;
        Ok(Self { name, listener })
    }

    /// Returns once it has sent `file` to that many peers.
    pub fn serve(
        self,
        file: &File,
        mut remaining_peers: usize,
        deadline: &Deadline<'_>,
    ) -> Result<()> {
        while remaining_peers > 0 {
            wait_readable(&self.listener, deadline)?;
            let socket = match self.listener.accept() {
                Ok((socket, _)) => socket,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => continue,
                Err(error) => return Err(socket_error(error)),
            };
            // Any user can connect to an abstract socket.
            if is_same_user(&socket) && send_descriptor(&socket, file).is_ok() {
                remaining_peers -= 1;
            }
        }
        Ok(())
    }
}

fn send_descriptor(socket: &UnixStream, file: &File) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    let descriptors = [file.as_fd()];
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    // A stream socket carries ancillary data only along with at least one ordinary byte.
    rustix::net::sendmsg(socket, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}

fn receive_segment(init: &Init<'_>) -> Result<File> {
    let name = init.store.wait(SOCKET_KEY)?;
    let result = receive(&String::from_utf8_lossy(&name), init.deadline);
    if result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unavailable) {
        // Host names are compared only to explain a failure. Containers that share a network
        // namespace can reach each other although their host names differ.
        check_same_host(init)?;
    }
    result
}

/// The other ranks' side.
pub fn receive(socket_name: &str, deadline: &Deadline<'_>) -> Result<File> {
    let address = SocketAddr::from_abstract_name(socket_name).map_err(socket_error)?;
    let socket = match UnixStream::connect_addr(&address) {
        Ok(socket) => socket,
        Err(cause) if is_shortage(&cause) => return Err(socket_error(cause)),
        Err(cause) => return Err(unreachable_error(&cause)),
    };
    if !is_same_user(&socket) {
        return Err(unreachable_error(&"it belongs to another user"));
    }
    wait_readable(&socket, deadline)?;
    receive_descriptor(&socket)
}

fn receive_descriptor(socket: &UnixStream) -> Result<File> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::CMSG_CLOEXEC;
    let received =
        rustix::net::recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut control, flags)
            .map_err(|cause| unreachable_error(&cause))?;
    // The kernel drops a descriptor for which this process has no room, and says so only with this flag.
    if received.flags.contains(ReturnFlags::CTRUNC) {
        return Err(socket_error(rustix::io::Errno::MFILE));
    }
    let descriptor = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    descriptor.map(File::from).ok_or_else(|| unreachable_error(&"no descriptor arrived"))
}

fn hostname() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Fails if rank 0 has another host name than this rank.
fn check_same_host(init: &Init<'_>) -> Result<()> {
    let rank_zero_host = init.store.wait(HOSTNAME_KEY)?;
    let own_host = hostname();
    if rank_zero_host == own_host.as_bytes() {
        return Ok(());
    }
    let message = format!(
        "shm works within one machine, but the group has ranks on {} and on {own_host}; use the \
         tcp backend, or name none",
        String::from_utf8_lossy(&rank_zero_host)
    );
    // Neither rank is more at fault than the other.
    Err(Error::new(ErrorKind::InvalidConfig, message).with_ranks([0, init.rank]))
}

fn wait_readable(socket: &impl AsFd, deadline: &Deadline<'_>) -> Result<()> {
    let timeout = Timespec { tv_sec: 0, tv_nsec: SOCKET_POLL_INTERVAL.subsec_nanos().into() };
    loop {
        deadline.check()?;
        match rustix::event::poll(&mut [PollFd::new(socket, PollFlags::IN)], Some(&timeout)) {
            Ok(0) | Err(rustix::io::Errno::INTR) => {}
            Ok(_) => return Ok(()),
            Err(error) => return Err(socket_error(error)),
        }
    }
}

fn socket_error(cause: impl Into<io::Error>) -> Error {
    Error::system("pass the shared segment", cause.into())
}

fn unreachable_error(cause: &dyn Display) -> Error {
    let message = format!(
        "cannot get the shared segment from the group's first rank ({cause}); shm needs all ranks \
         alive, on one machine, in one network namespace and run by one user; if they are not, use the tcp backend"
    );
    Error::new(ErrorKind::Unavailable, message)
}
