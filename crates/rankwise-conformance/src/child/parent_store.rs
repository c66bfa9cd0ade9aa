//! The child's side: the job's store, reached through the rank that has started this process.

use std::io;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rankwise::{Error, ErrorKind, Result, Store};
use rustix::process::{Signal, set_parent_process_death_signal};
use serde::de::DeserializeOwned;

use super::protocol::{Connection, Reply, Request};
use crate::timeouts::CHILD_STORE_POLL_INTERVAL;

#[derive(Debug)]
pub struct ParentStore(Mutex<Connection>);

impl ParentStore {
    /// Also has the kernel kill this process when the rank dies, which works even if it is stopped by
    /// then. If the rank has died already, the first request fails.
    pub fn connect() -> Result<Self> {
        set_parent_process_death_signal(Some(Signal::KILL))
            .map_err(|cause| connection_error(cause.into()))?;
        let socket = io::stdin().as_fd().try_clone_to_owned().map_err(connection_error)?;
        Ok(Self(Mutex::new(Connection::new(socket.into()))))
    }

    /// The plan that the rank gave to `ChildProcess::start`.
    pub fn plan<T: DeserializeOwned>(&self) -> Result<T> {
        self.request(&Request::Plan)
    }

    fn request<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        let mut connection = self.0.lock();
        connection.send(request).map_err(connection_error)?;
        let reply: Reply<T> = connection.receive().map_err(connection_error)?;
        reply.map_err(|message| Error::new(ErrorKind::Store, message))
    }
}

fn connection_error(cause: io::Error) -> Error {
    Error::system("reach the rank that has started this process", cause)
}

impl Store for ParentStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.request(&Request::Set { key: key.into(), value: value.into() })
    }

    // This polls, because a request that waited would block the other threads' requests.
    fn wait(&self, key: &str, timeout: Duration) -> Result<Option<Vec<u8>>> {
        let start = Instant::now();
        loop {
            let value: Option<_> = self.request(&Request::Get { key: key.into() })?;
            if value.is_some() || start.elapsed() >= timeout {
                return Ok(value);
            }
            std::thread::sleep(CHILD_STORE_POLL_INTERVAL);
        }
    }

    fn add(&self, key: &str, amount: i64) -> Result<i64> {
        self.request(&Request::Add { key: key.into(), amount })
    }

    fn compare_set(&self, key: &str, expected: &[u8], desired: &[u8]) -> Result<Vec<u8>> {
        self.request(&Request::CompareSet {
            key: key.into(),
            expected: expected.into(),
            desired: desired.into(),
        })
    }

    fn delete(&self, key: &str) -> Result<bool> {
        self.request(&Request::Delete { key: key.into() })
    }

    fn local_address(&self) -> Option<IpAddr> {
        self.request(&Request::LocalAddress).ok()?
    }
}
