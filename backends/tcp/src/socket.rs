//! The socket options and system calls that the standard library lacks.

use std::io::{self, IoSlice};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use mio::net::{TcpListener, TcpStream};
use rankwise_backend::{Error, Result};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec};
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};

use crate::timeouts::Timeouts;

/// Listens on a free port of `address`, or of all the machine's addresses.
pub fn listen(address: Option<IpAddr>) -> io::Result<TcpListener> {
    let Some(address) = address else {
        // IPv6 may be switched off.
        return listen(Some(Ipv6Addr::UNSPECIFIED.into()))
            .or_else(|_| listen(Some(Ipv4Addr::UNSPECIFIED.into())));
    };
    let address = SocketAddr::new(address, 0);
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    if address.ip() == Ipv6Addr::UNSPECIFIED {
        socket.set_only_v6(false)?;
    }
    socket.bind(&address.into())?;
    // The kernel lowers this to its limit. A frozen rank accepts nothing, and would seem cut off once
    // its queue was full.
    socket.listen(i32::MAX)?;
    Ok(TcpListener::from_std(socket.into()))
}

/// Makes the kernel fail `stream` if the peer's kernel falls silent. A slow or frozen process does not
/// count, since its kernel still answers.
pub fn configure(stream: &TcpStream, timeouts: Timeouts) -> io::Result<()> {
    let keepalive = TcpKeepalive::new()
        .with_time(timeouts.keepalive_interval)
        .with_interval(timeouts.keepalive_interval)
        .with_retries(timeouts.keepalive_count());
    let socket = SockRef::from(stream);
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_keepalive(&keepalive)?;
    // Keepalives pause while something that was sent is unanswered, and this covers that time.
    socket.set_tcp_user_timeout(Some(timeouts.silence))
}

/// Lets data wait in `stream` for any time. The user timeout would also fail a connection whose peer
/// is merely late to receive.
pub fn allow_full_window(stream: &TcpStream) -> io::Result<()> {
    SockRef::from(stream).set_tcp_user_timeout(None)
}

/// Writes what fits. Unlike `write_vectored`, it raises no SIGPIPE, which would end a program that has not
/// set that signal aside.
pub fn send(stream: &TcpStream, buffers: &[IoSlice<'_>]) -> io::Result<usize> {
    SockRef::from(stream).send_vectored_with_flags(buffers, libc::MSG_NOSIGNAL)
}

/// Whether the connect that `stream` began has succeeded. It fails if the connect has.
pub fn is_connected(stream: &TcpStream) -> io::Result<bool> {
    match stream.take_error()? {
        Some(error) => Err(error),
        None => Ok(stream.peer_addr().is_ok()),
    }
}

/// Whether `error` means that packets do not get through, as opposed to an answer from the other end.
pub fn is_cut(error: &io::Error) -> bool {
    use libc::{EACCES, EHOSTDOWN, EHOSTUNREACH, ENETDOWN, ENETUNREACH, ENONET, EPERM, ETIMEDOUT};
    // A firewall or a prohibiting route gives the last two.
    let codes = [ETIMEDOUT, EHOSTUNREACH, EHOSTDOWN, ENETUNREACH, ENETDOWN, ENONET, EACCES, EPERM];
    error.raw_os_error().is_some_and(|code| codes.contains(&code))
}

/// The error for a socket that this rank cannot get.
pub fn shortage_error(action: &str, cause: &io::Error) -> Error {
    let advice = "tcp needs up to 3 descriptors for each peer, so check `ulimit -n`";
    Error::system(action, format_args!("{cause}; {advice}"))
}

/// Whether the peer's kernel has acknowledged all that was written to `stream`.
pub fn is_delivered(stream: &TcpStream) -> bool {
    let mut bytes: libc::c_int = 0;
    // SAFETY: the descriptor is open, and this request writes one `int` through the pointer.
    let status = unsafe { libc::ioctl(stream.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
    status != 0 || bytes == 0
}

/// Sleeps until one of `descriptors` is ready, a signal arrives, or `timeout` has passed.
pub fn poll(descriptors: &mut [PollFd<'_>], timeout: Duration) -> Result<()> {
    let timeout = Timespec { tv_sec: timeout.as_secs() as _, tv_nsec: timeout.subsec_nanos() as _ };
    match rustix::event::poll(descriptors, Some(&timeout)) {
        Ok(_) | Err(rustix::io::Errno::INTR) => Ok(()),
        Err(cause) => Err(Error::system("wait for sockets", cause)),
    }
}

/// Wakes a thread that sleeps in [`poll`].
#[derive(Debug)]
pub struct Wakeup(OwnedFd);

impl Wakeup {
    pub fn new() -> io::Result<Self> {
        Ok(Self(rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    pub fn wake(&self) {
        // This fails only if the counter is full, and then the thread is being woken already.
        let _ = rustix::io::write(&self.0, &1_u64.to_ne_bytes());
    }

    pub fn reset(&self) {
        // This fails only if nothing has woken the thread.
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }

    pub fn poll_fd(&self) -> PollFd<'_> {
        PollFd::new(&self.0, PollFlags::IN)
    }
}
