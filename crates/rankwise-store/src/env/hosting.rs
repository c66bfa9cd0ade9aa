//! The store servers that rank 0 runs for its job.

use std::net::{Ipv4Addr, Ipv6Addr};

use parking_lot::Mutex;
use rankwise_backend::Result;

use super::location::is_loopback;
use crate::tcp::TcpServer;

/// These servers run until the process ends. If one stopped with its group, a peer that builds the
/// next group could connect just before it stopped.
static SERVERS: Mutex<Vec<TcpServer>> = Mutex::new(Vec::new());

pub(super) fn keep_until_exit(server: TcpServer) {
    SERVERS.lock().push(server);
}

/// Starts a server on `port` for clients that connect to `host`, unless this process has one already.
pub(super) fn ensure_server(host: &str, port: u16) -> Result<()> {
    let mut servers = SERVERS.lock();
    if servers.iter().any(|server| server.address().port() == port) {
        return Ok(());
    }
    servers.push(bind_for(host, port)?);
    Ok(())
}

/// Starts a server for clients that connect to `host`, which is this machine.
pub fn bind_for(host: &str, port: u16) -> Result<TcpServer> {
    if is_loopback(host) {
        return TcpServer::bind((host, port));
    }
    // The IPv6 wildcard accepts IPv4 clients too, but some machines have no IPv6.
    TcpServer::bind((Ipv6Addr::UNSPECIFIED, port))
        .or_else(|_| TcpServer::bind((Ipv4Addr::UNSPECIFIED, port)))
}
