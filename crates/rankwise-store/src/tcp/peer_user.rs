//! Finds the user at the other end of a loopback TCP connection.
//!
//! `SO_PEERCRED` only works on Unix sockets. Both ends of a loopback connection are on this machine,
//! though, so the kernel can be asked who owns the client's socket.

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, TcpListener, TcpStream};

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};
use rustix::process::geteuid;

/// The kernel's `TCP_ESTABLISHED`.
const ESTABLISHED: u8 = 1;
/// `/proc/net/tcp` can skip a line if sockets change while it is read, so a miss is retried.
const MAX_PROC_READS: usize = 3;

/// The only user whose connections a private server accepts.
#[derive(Clone, Copy, Debug)]
pub struct AllowedUser {
    pub uid: u32,
    pub lookup: UidLookup,
}

impl AllowedUser {
    /// This process's user, or `None` if this system does not reveal who owns a socket.
    pub fn current() -> Option<Self> {
        Some(Self { uid: geteuid().as_raw(), lookup: UidLookup::detect()? })
    }
}

/// A way to ask the kernel who owns a socket.
#[derive(Clone, Copy, Debug)]
pub enum UidLookup {
    /// A `sock_diag` request for the one socket.
    Netlink,
    /// A scan of `/proc/net/tcp`. It is slower, but works in sandboxes that have no `sock_diag`.
    ProcNet,
}

/// What the kernel reports about a socket.
struct SocketInfo {
    state: u8,
    uid: u32,
    inode: u64,
}

impl UidLookup {
    /// The first method that gives the right answer for a test connection.
    pub fn detect() -> Option<Self> {
        let own_uid = geteuid().as_raw();
        let methods = [Self::Netlink, Self::ProcNet];
        methods.into_iter().find(|lookup| lookup.uid_of_test_connection() == Some(own_uid))
    }

    fn uid_of_test_connection(self) -> Option<u32> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).ok()?;
        let server = listener.local_addr().ok()?;
        let client = TcpStream::connect(server).ok()?;
        self.peer_uid(client.local_addr().ok()?, server)
    }

    /// The owner of the socket at `client` that is connected to `server`. Returns `None` if the lookup
    /// fails, or if the client has closed its socket.
    pub fn peer_uid(self, client: SocketAddr, server: SocketAddr) -> Option<u32> {
        let (SocketAddr::V4(client), SocketAddr::V4(server)) = (client, server) else {
            return None;
        };
        let socket = match self {
            Self::Netlink => query_netlink(client, server)?,
            Self::ProcNet => (0..MAX_PROC_READS).find_map(|_| query_proc_net(client, server))?,
        };
        // The kernel reports a closed socket as root's, while the server can still read what it sent.
        // Without this check, any user could write to root's store by closing quickly.
        if socket.state != ESTABLISHED || socket.inode == 0 {
            return None;
        }
        Some(socket.uid)
    }
}

/// Sends an `inet_diag_req_v2` and reads the `inet_diag_msg` that answers it. `sock_diag(7)` defines
/// both, and each follows a 16-byte `nlmsghdr`.
fn query_netlink(client: SocketAddrV4, server: SocketAddrV4) -> Option<SocketInfo> {
    const SOCK_DIAG_BY_FAMILY: u16 = 20;
    const NLM_F_REQUEST: u16 = 1;
    const IPPROTO_TCP: u8 = 6;
    const REQUEST_LEN: u32 = 72;
    const REPLY_LEN: usize = 88;
    // The offsets of `nlmsg_type`, `idiag_state`, `idiag_uid` and `idiag_inode` in the reply.
    const TYPE_OFFSET: usize = 4;
    const STATE_OFFSET: usize = 17;
    const UID_OFFSET: usize = 80;
    const INODE_OFFSET: usize = 84;

    // An address field has room for IPv6.
    let padded_ip = |address: SocketAddrV4| [address.ip().octets(), [0; 4], [0; 4], [0; 4]];
    let request = [
        &REQUEST_LEN.to_ne_bytes()[..],
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &NLM_F_REQUEST.to_ne_bytes(),
        &[0; 8], // nlmsg_seq and nlmsg_pid
        &[AddressFamily::INET.as_raw() as u8, IPPROTO_TCP, 0, 0],
        &[0xff; 4], // idiag_states: all
        &client.port().to_be_bytes(),
        &server.port().to_be_bytes(),
        padded_ip(client).as_flattened(),
        padded_ip(server).as_flattened(),
        &[0; 4],    // idiag_if: any interface
        &[0xff; 8], // idiag_cookie: INET_DIAG_NOCOOKIE
    ]
    .concat();
    let socket = rustix::net::socket_with(
        AddressFamily::NETLINK,
        SocketType::DGRAM,
        SocketFlags::CLOEXEC,
        Some(netlink::SOCK_DIAG),
    )
    .ok()?;
    rustix::net::send(&socket, &request, SendFlags::empty()).ok()?;

    // The kernel queues its reply before `send` returns, so there is no need to wait.
    let mut reply = [0_u8; REPLY_LEN];
    let (len, _) = rustix::net::recv(&socket, &mut reply, RecvFlags::DONTWAIT).ok()?;
    // If there is no such socket, the reply is an error message of another type.
    if len != REPLY_LEN || !reply[TYPE_OFFSET..].starts_with(&SOCK_DIAG_BY_FAMILY.to_ne_bytes()) {
        return None;
    }
    let u32_at = |offset: usize| reply[offset..].first_chunk().copied().map(u32::from_ne_bytes);
    Some(SocketInfo {
        state: reply[STATE_OFFSET],
        uid: u32_at(UID_OFFSET)?,
        inode: u32_at(INODE_OFFSET)?.into(),
    })
}

fn query_proc_net(client: SocketAddrV4, server: SocketAddrV4) -> Option<SocketInfo> {
    if let Some(socket) = search_proc_table("/proc/net/tcp", "", client, server) {
        return Some(socket);
    }
    // An IPv6 client reaches an IPv4 server through a mapped address, `::ffff:a.b.c.d`.
    let mapped_prefix = format!("{:016X}{:08X}", 0, u32::from_ne_bytes([0, 0, 0xff, 0xff]));
    search_proc_table("/proc/net/tcp6", &mapped_prefix, client, server)
}

/// The table has a line for every socket on the machine and is read for each new connection, so this
/// parses only the line that matches. `procfs` would parse them all.
fn search_proc_table(
    path: &str,
    ip_prefix: &str,
    client: SocketAddrV4,
    server: SocketAddrV4,
) -> Option<SocketInfo> {
    const STATE_COLUMN: usize = 3;
    const UID_COLUMN: usize = 7;
    const INODE_COLUMN: usize = 9;

    let to_hex = |address: SocketAddrV4| {
        let ip = u32::from_ne_bytes(address.ip().octets());
        format!("{ip_prefix}{ip:08X}:{:04X}", address.port())
    };
    let endpoints = format!(" {} {} ", to_hex(client), to_hex(server));
    let table = std::fs::read_to_string(path).ok()?;
    let line = table.lines().find(|line| line.contains(&endpoints))?;
    let columns: Vec<_> = line.split_whitespace().collect();
    Some(SocketInfo {
        state: u8::from_str_radix(columns.get(STATE_COLUMN)?, 16).ok()?,
        uid: columns.get(UID_COLUMN)?.parse().ok()?,
        inode: columns.get(INODE_COLUMN)?.parse().ok()?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_client_has_its_user_until_it_closes() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = listener.local_addr().unwrap();
        let own_uid = geteuid().as_raw();
        let mapped = (Ipv4Addr::LOCALHOST.to_ipv6_mapped(), server.port());
        for lookup in [UidLookup::detect().unwrap(), UidLookup::ProcNet] {
            // The second connection fails, and is skipped, on a machine without IPv6.
            for client in
                [TcpStream::connect(server), TcpStream::connect(mapped)].into_iter().flatten()
            {
                let (_socket, address) = listener.accept().unwrap();
                assert_eq!(lookup.peer_uid(address, server), Some(own_uid), "{lookup:?}");
                drop(client);
                assert_eq!(lookup.peer_uid(address, server), None, "{lookup:?}");
            }
        }
    }
}
