//! Serves the ready connections round-robin, and enforces the limits that they share.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::io::{self, ErrorKind, Read, Write};

use rankwise_util::log_thread;
use rankwise_util::secret::Secret;

use super::admission::UnprovenConnection;
use super::connection::{Connection, Progress};
use super::limits::Limits;
use super::service::{ClientId, Service};

/// How many steps one client gets in a round, so that a busy client cannot starve the others.
const MAX_STEPS_PER_ROUND: usize = 32;
const READ_BUFFER_BYTES: usize = 64 << 10;

/// All connections of a server. `S` is a nonblocking socket, or the fuzzer's stand-in for one.
pub struct Scheduler<S> {
    limits: Limits,
    /// If this is `None`, every client is admitted.
    secret: Option<Secret>,
    /// The clients that have yet to prove the secret. Ids only grow, so the first is the oldest.
    unproven: BTreeMap<ClientId, UnprovenConnection<S>>,
    connections: HashMap<ClientId, Connection<S>>,
    service: Service,
    /// The sum of [`Connection::buffered_bytes`] over all connections.
    buffered_bytes: usize,
    /// The clients that may be able to make progress, in the order in which they will be served.
    ready_queue: VecDeque<ClientId>,
    /// The same clients as a set, so that none is queued twice.
    ready_set: HashSet<ClientId>,
    /// All connections read through this buffer, so that an idle one needs no memory of its own.
    read_buffer: Vec<u8>,
}

impl<S: Read + Write> Scheduler<S> {
    pub fn new(limits: Limits, secret: Option<Secret>) -> Self {
        Self {
            limits,
            secret,
            unproven: BTreeMap::new(),
            connections: HashMap::new(),
            service: Service::new(limits.max_stored_bytes),
            buffered_bytes: 0,
            ready_queue: VecDeque::new(),
            ready_set: HashSet::new(),
            read_buffer: vec![0; READ_BUFFER_BYTES],
        }
    }

    pub fn is_full(&self) -> bool {
        self.connections.len() >= self.limits.max_connections
    }

    pub fn add(&mut self, client: ClientId, socket: S) {
        if self.secret.is_none() {
            self.connections.insert(client, Connection::new(socket));
            return;
        }
        // Refusing the newest instead would let strangers who merely hold connections lock the ranks out.
        if self.unproven.len() >= self.limits.max_unproven {
            self.unproven.pop_first();
        }
        self.unproven.insert(client, UnprovenConnection::new(socket));
    }

    /// Queues `client` for the next round.
    pub fn mark_ready(&mut self, client: ClientId) {
        let is_new = self.ready_set.insert(client);
        if is_new {
            self.ready_queue.push_back(client);
        }
    }

    pub fn has_ready_clients(&self) -> bool {
        !self.ready_queue.is_empty()
    }

    /// Serves each client that is ready now.
    pub fn run_round(&mut self) {
        for _ in 0..self.ready_queue.len() {
            let Some(client) = self.ready_queue.pop_front() else { break };
            self.ready_set.remove(&client);
            self.serve(client);
        }
    }

    /// If `client` has yet to prove itself, takes it as far as its socket allows.
    fn try_to_admit(&mut self, client: ClientId) {
        let Some(secret) = &self.secret else { return };
        let Some(mut connection) = self.unproven.remove(&client) else { return };
        match connection.advance(secret) {
            Ok(true) => {
                self.connections.insert(client, Connection::admitted(connection.socket));
            }
            Ok(false) => {
                self.unproven.insert(client, connection);
            }
            Err(error) => log_rejection(error),
        }
    }

    fn serve(&mut self, client: ClientId) {
        self.try_to_admit(client);
        for _ in 0..MAX_STEPS_PER_ROUND {
            match self.step(client) {
                Progress::More => {}
                Progress::Blocked => return,
            }
        }
        // Polling is edge-triggered, so the socket will not be reported again until it has blocked.
        self.mark_ready(client);
    }

    /// Runs one step of `client`'s connection, and closes the connection if that fails.
    fn step(&mut self, client: ClientId) -> Progress {
        let budget = self.limits.max_buffered_bytes.saturating_sub(self.buffered_bytes);
        let Some(connection) = self.connections.get_mut(&client) else { return Progress::Blocked };
        self.buffered_bytes -= connection.buffered_bytes();
        let result = connection.step(client, &mut self.service, budget, &mut self.read_buffer);
        self.buffered_bytes += connection.buffered_bytes();
        self.reply_to_completed_waits();
        match result {
            Ok(progress) => progress,
            Err(error) => {
                log_rejection(error);
                self.remove(client);
                Progress::Blocked
            }
        }
    }

    /// This runs after every request. If it were deferred, a client could cancel a wait that has
    /// completed, and would then get the two replies in the wrong order.
    fn reply_to_completed_waits(&mut self) {
        for client in self.service.take_completed_waits() {
            let Some(connection) = self.connections.get_mut(&client) else { continue };
            self.buffered_bytes -= connection.buffered_bytes();
            connection.reply_to_wait();
            self.buffered_bytes += connection.buffered_bytes();
            self.mark_ready(client);
        }
    }

    /// Drops the clients that have been stuck for too long in their handshake, a request or a reply.
    pub fn drop_stalled_clients(&mut self) {
        self.unproven.retain(|_, connection| {
            connection.stall_checks += 1;
            connection.stall_checks <= self.limits.max_stall_checks
        });
        let mut stalled = Vec::new();
        for (&client, connection) in &mut self.connections {
            let stall_checks = connection.check_for_stall();
            if stall_checks > self.limits.max_stall_checks {
                stalled.push(client);
            }
        }
        for client in stalled {
            log_thread::submit(move || {
                tracing::warn!("the store dropped a client that had stalled")
            });
            self.remove(client);
        }
    }

    fn remove(&mut self, client: ClientId) {
        self.service.cancel_wait(client);
        if let Some(connection) = self.connections.remove(&client) {
            self.buffered_bytes -= connection.buffered_bytes();
        }
    }

    /// Panics if the accounting is wrong, or if more memory is in use than the limits allow.
    #[cfg(any(test, feature = "fuzzing"))]
    pub fn assert_within(&self, max_buffered_bytes: usize) {
        let buffered: usize = self.connections.values().map(Connection::buffered_bytes).sum();
        assert_eq!(self.buffered_bytes, buffered);
        assert!(buffered <= max_buffered_bytes, "{buffered} bytes are buffered");
        let stored = self.service.stored_bytes();
        assert!(stored <= self.limits.max_stored_bytes, "{stored} bytes are stored");
        assert!(self.unproven.len() <= self.limits.max_unproven);
    }

    #[cfg(any(test, feature = "fuzzing"))]
    pub fn admitted_count(&self) -> usize {
        self.connections.len()
    }
}

/// Logs `error` if the client broke the protocol or a limit, and did not merely go away.
fn log_rejection(error: io::Error) {
    if error.kind() == ErrorKind::InvalidData {
        log_thread::submit(move || tracing::warn!("the store dropped a client that sent {error}"));
    }
}
