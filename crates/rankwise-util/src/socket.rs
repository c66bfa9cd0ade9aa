//! Access control for Unix sockets.

use std::os::unix::net::UnixStream;

/// Whether the process at the other end of `socket` runs as this process's effective user.
///
/// A socket in the abstract namespace has no file permissions, so any user can connect to it or take
/// its name first. Both ends should therefore make this check.
pub fn is_same_user(socket: &UnixStream) -> bool {
    rustix::net::sockopt::socket_peercred(socket)
        .is_ok_and(|peer| peer.uid == rustix::process::geteuid())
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
