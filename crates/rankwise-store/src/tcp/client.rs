//! The TCP store's client. It uses only opcodes 0 to 12, which older PyTorch servers know too.

use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rankwise_backend::{Error, Result};
use rankwise_util::socket::is_shortage;
use rustix::event::{PollFd, PollFlags, Timespec};

use super::admission::Credentials;
use super::server;
use super::wire::{MAX_KEY_BYTES, MAX_VALUE_BYTES, Request, WAIT_CANCELLED, Writer};
use crate::error::{config_error, shortage_error, store_error};
use crate::retry::retry;
use crate::secret::is_refusal;
use crate::store::Store;
use crate::timeouts::{CONNECT_TIMEOUT, MIN_REPLY_TIMEOUT, MIN_RETRY_INTERVAL};

/// Random bytes, which no key holds.
const MISSING: &[u8] = b"\xc7\x1f\x93\x5a\xe8\x04\xb6\x7d\x2e\xf1\x68\xab\x39\xd0\x85\x4c";

/// A client of a [`TcpServer`](crate::TcpServer), or of PyTorch's `TCPStore`.
///
/// Keys are limited to 8 KiB and values to 8 MiB. A connection that breaks is replaced. Only an `add`
/// that is under way at that moment fails, since it may have been counted.
#[derive(Debug)]
pub struct TcpStore {
    address: SocketAddr,
    /// This machine's end of the first connection.
    local_address: IpAddr,
    reply_timeout: Duration,
    credentials: Credentials,
    /// A pool of connections. A wait occupies its connection, so concurrent calls each take their own.
    idle: Mutex<Vec<Connection>>,
}

/// What happens if a request is sent again, though the server has carried out the first one.
#[derive(Clone, Copy, PartialEq)]
enum Repeat {
    IsHarmless,
    CountsTwice,
}

impl TcpStore {
    /// Connects to the server at `address`, and retries for up to `timeout` if it is not up yet.
    ///
    /// The same timeout, but at least 5 seconds, applies to each later reply.
    ///
    /// If `RANKWISE_SECRET` is set, both sides must prove that they know it, which PyTorch's server cannot.
    /// A secret that is wrong, or that only one side has, gives `InvalidConfig` at once.
    pub fn connect(address: impl ToSocketAddrs, timeout: Duration) -> Result<Self> {
        Self::connect_as(&Credentials::from_env(), address, timeout)
    }

    pub(crate) fn connect_as(
        credentials: &Credentials,
        address: impl ToSocketAddrs,
        timeout: Duration,
    ) -> Result<Self> {
        Self::connect_with(credentials, &|| Ok(address.to_socket_addrs()?.collect()), timeout)
    }

    /// `resolve` is called for every attempt, because a name may only appear when its machine does.
    fn connect_with(
        credentials: &Credentials,
        resolve: &dyn Fn() -> io::Result<Vec<SocketAddr>>,
        timeout: Duration,
    ) -> Result<Self> {
        if let Err(cause) = resolve()
            && cause.kind() == ErrorKind::InvalidInput
        {
            return Err(store_error(format!("the store's address is malformed: {cause}")));
        }
        let reply_timeout = timeout.max(MIN_REPLY_TIMEOUT);
        let attempt = || Self::connect_to_first(credentials, &resolve()?, reply_timeout);
        retry(timeout, attempt).map_err(|cause| {
            if is_refusal(&cause) {
                return config_error(format!("cannot use the store: {cause}"));
            }
            if is_shortage(&cause) {
                return shortage_error(&cause);
            }
            store_error(format!(
                "no store answered within {timeout:?} ({cause}); is its host running?"
            ))
        })
    }

    fn connect_to_first(
        credentials: &Credentials,
        addresses: &[SocketAddr],
        reply_timeout: Duration,
    ) -> io::Result<Self> {
        let mut last_error = io::Error::other("its name has no address");
        for &address in addresses {
            match Connection::open(credentials, address, CONNECT_TIMEOUT, reply_timeout) {
                Ok(connection) => {
                    let local_address =
                        connection.socket.get_ref().local_addr()?.ip().to_canonical();
                    let idle = Mutex::new(vec![connection]);
                    let credentials = credentials.clone();
                    return Ok(Self { address, local_address, reply_timeout, credentials, idle });
                }
                Err(cause) if is_refusal(&cause) || is_shortage(&cause) => return Err(cause),
                Err(cause) => last_error = io::Error::other(format!("{address}: {cause}")),
            }
        }
        Err(last_error)
    }

    /// Increments PyTorch's count of workers. A Python process that hosts the store waits until all
    /// ranks have done so.
    pub(crate) fn register_as_pytorch_worker(&self) -> Result<()> {
        self.call("", &[], Repeat::CountsTwice, |connection, _| {
            // Unlike a user's keys, this one has no leading slash.
            connection.send(&[Request::Add { key: b"init/", amount: 1 }])?;
            connection.read_i64()?;
            Ok(())
        })
    }

    /// Runs `exchange` with a pooled connection and the wire form of `key`. The key and `values` are
    /// first checked against the server's limits, since the server would only disconnect.
    fn call<R>(
        &self,
        key: &str,
        values: &[&[u8]],
        repeat: Repeat,
        exchange: impl Fn(&mut Connection, &[u8]) -> io::Result<R>,
    ) -> Result<R> {
        // PyTorch's client puts a slash before every key.
        let key = format!("/{key}");
        if key.len() > MAX_KEY_BYTES || values.iter().any(|value| value.len() > MAX_VALUE_BYTES) {
            return Err(store_error("the TCP store takes keys up to 8 KiB and values up to 8 MiB"));
        }
        let attempt = || {
            let mut connection = self.take_connection(repeat)?;
            // After an error a reply may still be on its way, so the connection is not reused.
            let result = exchange(&mut connection, key.as_bytes())?;
            self.idle.lock().push(connection);
            Ok(result)
        };
        let mut result: io::Result<R> = attempt();
        // A server that is merely silent would only make the caller wait twice as long.
        let has_broken = result.as_ref().is_err_and(|cause| cause.kind() != ErrorKind::WouldBlock);
        if has_broken && repeat == Repeat::IsHarmless {
            // Whatever broke this connection has probably broken the others too.
            self.idle.lock().clear();
            result = attempt();
        }
        result.map_err(|cause| self.lost_error(&cause))
    }

    fn take_connection(&self, repeat: Repeat) -> io::Result<Connection> {
        loop {
            let Some(connection) = self.idle.lock().pop() else {
                return self.open_another_connection();
            };
            // A forked child must leave its parent's connections alone, or each would get the other's
            // replies.
            if connection.process != std::process::id() {
                continue;
            }
            // An idle connection is readable only if it has been closed or reset.
            if repeat == Repeat::IsHarmless || !connection.poll_for_reply(Duration::ZERO)? {
                return Ok(connection);
            }
        }
    }

    fn open_another_connection(&self) -> io::Result<Connection> {
        let start = Instant::now();
        loop {
            let timeout = self.reply_timeout;
            let result = Connection::open(&self.credentials, self.address, timeout, timeout);
            // A server with a secret drops the oldest of too many connections that have yet to prove it.
            let may_be_crowded = self.credentials.secret.is_some()
                && result.as_ref().is_err_and(|cause| cause.kind() == ErrorKind::ConnectionAborted);
            if !may_be_crowded || start.elapsed() >= CONNECT_TIMEOUT {
                return result;
            }
            std::thread::sleep(MIN_RETRY_INTERVAL);
        }
    }

    fn lost_error(&self, cause: &io::Error) -> Error {
        if is_shortage(cause) {
            return shortage_error(cause);
        }
        let cause = match cause.kind() {
            ErrorKind::UnexpectedEof => "it closed the connection".into(),
            ErrorKind::WouldBlock => format!("no reply within {:?}", self.reply_timeout),
            _ => cause.to_string(),
        };
        store_error(format!("lost the store at {}: {cause}", self.address))
    }
}

impl Store for TcpStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.call(key, &[value], Repeat::IsHarmless, |connection, key| {
            // `Set` has no reply. The reply to `Check` proves that the server has stored the value.
            connection.send(&[Request::Set { key, value }, Request::Check { keys: vec![key] }])?;
            connection.read_byte()?;
            Ok(())
        })
    }

    fn wait(&self, key: &str, timeout: Duration) -> Result<Option<Vec<u8>>> {
        self.call(key, &[], Repeat::IsHarmless, |connection, key| {
            if !timeout.is_zero() {
                connection.wait(key, timeout)?;
            }
            // PyTorch's server without libuv drops a client that sends `Get` for a missing key. This request
            // changes nothing, and gives back `expected` for such a key.
            let expected = MISSING;
            connection.send(&[Request::CompareSet { key, expected, desired: expected }])?;
            let value = connection.read_blob()?;
            Ok(if value == MISSING { None } else { Some(value) })
        })
    }

    fn add(&self, key: &str, amount: i64) -> Result<i64> {
        let repeat = if amount == 0 { Repeat::IsHarmless } else { Repeat::CountsTwice };
        self.call(key, &[], repeat, |connection, key| {
            connection.send(&[Request::Add { key, amount }])?;
            connection.read_i64()
        })
    }

    fn compare_set(&self, key: &str, expected: &[u8], desired: &[u8]) -> Result<Vec<u8>> {
        self.call(key, &[expected, desired], Repeat::IsHarmless, |connection, key| {
            connection.send(&[Request::CompareSet { key, expected, desired }])?;
            connection.read_blob()
        })
    }

    fn delete(&self, key: &str) -> Result<bool> {
        self.call(key, &[], Repeat::IsHarmless, |connection, key| {
            connection.send(&[Request::Delete { key }])?;
            Ok(connection.read_i64()? > 0)
        })
    }

    fn is_served_by_this_process(&self) -> bool {
        server::is_served_by_this_process(self.address)
    }

    fn local_address(&self) -> Option<IpAddr> {
        Some(self.local_address)
    }
}

/// One blocking connection to the server.
#[derive(Debug)]
struct Connection {
    socket: BufReader<TcpStream>,
    /// The id of the process that opened it.
    process: u32,
}

impl Connection {
    fn open(
        credentials: &Credentials,
        address: SocketAddr,
        first_reply_timeout: Duration,
        reply_timeout: Duration,
    ) -> io::Result<Self> {
        let mut socket = TcpStream::connect_timeout(&address, CONNECT_TIMEOUT)?;
        // If nothing listens on a local port, the kernel may pick that port as the source, and the
        // socket then connects to itself.
        if socket.local_addr()? == address {
            return Err(ErrorKind::ConnectionRefused.into());
        }
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(first_reply_timeout))?;
        socket.set_write_timeout(Some(reply_timeout))?;
        credentials.greet(&mut socket).map_err(|cause| match cause.kind() {
            ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => io::Error::new(
                ErrorKind::ConnectionAborted,
                "it closed the connection, as a proxy with no server behind it does, or the private \
                 store of another user",
            ),
            ErrorKind::WouldBlock => io::Error::other("it accepts connections but does not reply"),
            _ => cause,
        })?;
        socket.set_read_timeout(Some(reply_timeout))?;
        Ok(Self { socket: BufReader::with_capacity(1 << 10, socket), process: std::process::id() })
    }

    fn send(&mut self, requests: &[Request<'_>]) -> io::Result<()> {
        let mut out = Writer::default();
        for request in requests {
            request.write(&mut out);
        }
        self.socket.get_mut().write_all(&out.bytes)
    }

    /// Returns when `key` exists or `timeout` has passed.
    fn wait(&mut self, key: &[u8], timeout: Duration) -> io::Result<()> {
        self.send(&[Request::Wait { keys: vec![key] }])?;
        if self.poll_for_reply(timeout)? {
            self.read_byte()?;
            return Ok(());
        }
        self.send(&[Request::CancelWait {}])?;
        let first_reply = self.read_byte()?;
        if first_reply != WAIT_CANCELLED {
            // The wait completed just before the server saw the cancellation, whose reply follows.
            self.read_byte()?;
        }
        Ok(())
    }

    /// Returns whether a reply arrives within `timeout`.
    fn poll_for_reply(&self, timeout: Duration) -> io::Result<bool> {
        let start = Instant::now();
        loop {
            // A timeout that is too long for a `Timespec` becomes no timeout.
            let remaining = Timespec::try_from(timeout.saturating_sub(start.elapsed())).ok();
            // Every earlier reply was read whole, so the `BufReader` holds nothing that `poll` misses.
            let mut fds = [PollFd::new(self.socket.get_ref(), PollFlags::IN)];
            match rustix::event::poll(&mut fds, remaining.as_ref()) {
                Ok(ready) => return Ok(ready > 0),
                Err(rustix::io::Errno::INTR) => {}
                Err(error) => return Err(error.into()),
            }
        }
    }

    fn read_array<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.socket.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    fn read_byte(&mut self) -> io::Result<u8> {
        self.read_array().map(u8::from_ne_bytes)
    }

    fn read_i64(&mut self) -> io::Result<i64> {
        self.read_array().map(i64::from_ne_bytes)
    }

    fn read_blob(&mut self) -> io::Result<Vec<u8>> {
        let len = match usize::try_from(self.read_i64()?) {
            Ok(len) if len <= MAX_VALUE_BYTES => len,
            _ => return Err(io::Error::other("its reply is not a store's; is the port right?")),
        };
        let mut blob = vec![0; len];
        self.socket.read_exact(&mut blob)?;
        Ok(blob)
    }
}
