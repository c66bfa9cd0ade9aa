//! What the store and the backends ask about their sockets.

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

/// Whether the process at the other end of `socket` runs as this process's effective user.
///
/// A socket in the abstract namespace has no file permissions, so any user can connect to it or take
/// its name first. Both ends should therefore make this check.
pub fn is_same_user(socket: &UnixStream) -> bool {
    // A peer in another PID namespace has the process id 0 here, which rustix's `UCred` cannot hold.
    let mut peer = libc::ucred { pid: 0, uid: libc::uid_t::MAX, gid: 0 };
    let mut size = size_of::<libc::ucred>() as libc::socklen_t;
    let value = (&raw mut peer).cast();
    // SAFETY: the kernel writes at most `size` bytes to `value`, which points to a `ucred` of that size.
    let status = unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, value, &mut size)
    };
    status == 0 && peer.uid == rustix::process::geteuid().as_raw()
}

/// Whether `error` means that this process or machine has run out of something.
pub fn is_shortage(error: &io::Error) -> bool {
    let codes = [libc::EMFILE, libc::ENFILE, libc::ENOBUFS, libc::ENOMEM, libc::ENOSPC];
    error.raw_os_error().is_some_and(|code| codes.contains(&code))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_socket_pair_belongs_to_one_user() {
        let (first, second) = UnixStream::pair().unwrap();
        assert!(is_same_user(&first) && is_same_user(&second));
    }
}
