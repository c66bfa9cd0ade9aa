//! Passes the segment from rank 0 to the other ranks, as a file descriptor over a Unix socket.
//!
//! Rank 0 listens on a socket with a random name, which it puts in the store. Every other rank
//! connects and receives the descriptor in an `SCM_RIGHTS` message.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

use rankwise_backend::{Deadline, Error, ErrorKind, Init, Result};
use rankwise_util::socket::is_same_user;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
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
        return Segment::map(&receive_from_rank_zero(init)?, layout);
    }
    let file = segment::allocate(layout.segment_bytes)?;
    if layout.ranks > 1 {
        serve_to_peers(init, &file)?;
    }
    Segment::map(&file, layout)
}

/// Rank 0's side, which returns once it has sent `file` to every other rank.
fn serve_to_peers(init: &Init<'_>, file: &File) -> Result<()> {
    let mut nonce = [0; 16];
    rustix::rand::getrandom(&mut nonce, rustix::rand::GetRandomFlags::empty())
        .map_err(socket_error)?;
    let name = format!("rankwise-{:032x}", u128::from_ne_bytes(nonce));
    // A name in the abstract namespace leaves no file behind.
    let address = SocketAddr::from_abstract_name(&name).map_err(socket_error)?;
    let listener = UnixListener::bind_addr(&address).map_err(socket_error)?;
    listener.set_nonblocking(true).map_err(socket_error)?;
    init.store.set(HOSTNAME_KEY, hostname().as_bytes())?;
    init.store.set(SOCKET_KEY, name.as_bytes())?;

    let mut remaining_peers = init.size() - 1;
    while remaining_peers > 0 {
        wait_readable(&listener, init.deadline)?;
        let socket = match listener.accept() {
            Ok((socket, _)) => socket,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => continue,
            Err(error) => return Err(socket_error(error)),
        };
        // Any user can connect to an abstract socket.
        if !is_same_user(&socket) {
            continue;
        }
        let sent = send_descriptor(&socket, file);
        if sent.is_ok() {
            remaining_peers -= 1;
        }
    }
    Ok(())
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

/// The other ranks' side.
fn receive_from_rank_zero(init: &Init<'_>) -> Result<File> {
    let name = init.store.wait(SOCKET_KEY)?;
    let address = SocketAddr::from_abstract_name(name).map_err(socket_error)?;
    let socket = match UnixStream::connect_addr(&address) {
        Ok(socket) => socket,
        Err(cause) => {
            // Host names are compared only to explain a failure. Containers that share a network
            // namespace can reach each other although their host names differ.
            check_same_host(init)?;
            return Err(unreachable_error(&cause));
        }
    };
    if !is_same_user(&socket) {
        return Err(unreachable_error(&"it belongs to another user"));
    }
    wait_readable(&socket, init.deadline)?;
    receive_descriptor(&socket)
}

fn receive_descriptor(socket: &UnixStream) -> Result<File> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::CMSG_CLOEXEC;
    rustix::net::recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut control, flags)
        .map_err(|cause| unreachable_error(&cause))?;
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
