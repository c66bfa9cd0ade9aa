//! Tells the ranks of a single-machine job the port of their store.
//!
//! `srun` and `mpirun` give the ranks no port, and a fixed one would clash with other jobs. So rank 0
//! starts the store on a free port, and listens on a Unix socket whose name is derived from the job's.
//! Each other rank connects to that socket and reads the port, as two bytes.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

use parking_lot::Mutex;
use rankwise_backend::{Error, ErrorKind, Result};
use rankwise_util::socket::{is_same_user, is_shortage};
use rustix::process::geteuid;

use super::hash::stable_hash;
use super::hosting;
use super::launch_info::LaunchInfo;
use crate::error::shortage_error;
use crate::error::store_error;
use crate::retry::retry;
use crate::tcp::TcpServer;
use crate::timeouts::ACCEPT_RETRY_INTERVAL;

/// The loopback port of the store of `job`. Rank 0 starts the store, and the other ranks wait for it.
pub(super) fn store_port(job: &str, info: &LaunchInfo, timeout: Duration) -> Result<u16> {
    // Rank 0 answers each process only once, so a process that builds several groups must remember.
    static PORT_BY_JOB: Mutex<BTreeMap<String, u16>> = Mutex::new(BTreeMap::new());
    let mut port_by_job = PORT_BY_JOB.lock();
    if let Some(&port) = port_by_job.get(job) {
        return Ok(port);
    }

    // A socket in the abstract namespace disappears with its process, so a crash leaves nothing behind.
    let name = format!("rankwise-{}-{:016x}", geteuid().as_raw(), stable_hash(job));
    let socket_error = |cause| store_error(format!("cannot meet at the socket @{name}: {cause}"));
    let address = SocketAddr::from_abstract_name(&name).map_err(socket_error)?;
    let port = if info.rank == 0 {
        let server = TcpServer::bind_private()?;
        let port = server.address().port();
        publish_port(&address, port, info.size - 1).map_err(socket_error)?;
        hosting::keep_until_exit(server);
        port
    } else {
        retry(timeout, || query_port(&address, timeout)).map_err(|cause| {
            if is_shortage(&cause) {
                return shortage_error(&cause);
            }
            let message = format!(
                "rank 0 did not start the job's store within {timeout:?} ({cause}); it must be \
                 alive, and in this network namespace"
            );
            Error::new(ErrorKind::Timeout, message).with_ranks([0])
        })?
    };
    port_by_job.insert(job.into(), port);
    Ok(port)
}

/// Starts a thread that sends `port` to `peers` processes. The thread then closes the socket, so that
/// the next program of the same job can use the name for its own store.
fn publish_port(address: &SocketAddr, port: u16, peers: usize) -> io::Result<()> {
    let listener = UnixListener::bind_addr(address)?;
    rankwise_util::thread::spawn("port", move || {
        let mut answered = 0;
        while answered < peers {
            let Ok((mut socket, _)) = listener.accept() else {
                std::thread::sleep(ACCEPT_RETRY_INTERVAL);
                continue;
            };
            if !is_same_user(&socket) {
                continue;
            }
            let sent = socket.write_all(&port.to_ne_bytes());
            if sent.is_ok() {
                answered += 1;
            }
        }
    })
}

fn query_port(address: &SocketAddr, timeout: Duration) -> io::Result<u16> {
    let mut socket = UnixStream::connect_addr(address)?;
    if !is_same_user(&socket) {
        return Err(io::Error::other("another user has taken its socket's name"));
    }
    socket.set_read_timeout(Some(timeout))?;
    let mut port = [0; 2];
    socket.read_exact(&mut port)?;
    Ok(u16::from_ne_bytes(port))
}
