//! Finds a rank's connections to the store, so that a test can break them.

use std::net::TcpStream;
use std::os::fd::BorrowedFd;

/// A duplicate of each of this process's connections to the store.
pub fn store_connections() -> Vec<TcpStream> {
    let store_port: u16 = std::env::var("MASTER_PORT").unwrap().parse().unwrap();
    let mut connections = Vec::new();
    for entry in Vec::from_iter(std::fs::read_dir("/proc/self/fd").unwrap().flatten()) {
        let number = entry.file_name().to_str().unwrap().parse().unwrap();
        // SAFETY: another thread may close the descriptor meanwhile. It is only duplicated, which then
        // fails or gives another of this process's files, and that is checked below.
        let descriptor = unsafe { BorrowedFd::borrow_raw(number) };
        if let Ok(stream) = descriptor.try_clone_to_owned().map(TcpStream::from)
            && stream.peer_addr().is_ok_and(|peer| peer.port() == store_port)
        {
            connections.push(stream);
        }
    }
    connections
}
