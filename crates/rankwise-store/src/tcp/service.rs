//! Executes the server's requests. It holds the keys, the queues and the pending waits, but no sockets.

use std::collections::{BTreeSet, HashMap, VecDeque};

use super::wire::{MAX_VALUE_BYTES, NOT_READY, READY, Request, WAIT_CANCELLED, Writer};
use crate::table::{Table, entry_size};

const MAX_REPLY_BYTES: usize = 8 * MAX_VALUE_BYTES;
/// The length of the longest `i64` in decimal, with its sign.
const MAX_COUNTER_BYTES: usize = 20;

/// Identifies a connection.
pub type ClientId = usize;

/// What a blocked client waits for.
#[derive(Debug)]
enum Condition {
    /// Each of these keys must appear. They are checked from the back, and removed once seen.
    Keys(Vec<Vec<u8>>),
    /// The counter at `key` must reach `target`.
    Counter { key: Vec<u8>, target: i64 },
}

impl Condition {
    /// The key that has to change before the condition can hold.
    fn watched_key(&self) -> Option<&Vec<u8>> {
        match self {
            Self::Keys(keys) => keys.last(),
            Self::Counter { key, .. } => Some(key),
        }
    }
}

#[derive(Debug)]
struct PendingWait {
    condition: Condition,
    /// What the wait added to `queue_and_wait_bytes` when it began.
    charged_bytes: usize,
}

/// The memory that a wait for `keys` takes. Each key counts twice, since `watchers` may hold a copy.
fn wait_size(keys: &[impl AsRef<[u8]>]) -> usize {
    keys.iter().map(|key| 2 * entry_size(key.as_ref(), 0)).sum()
}

#[derive(Debug, Default)]
pub struct Service {
    table: Table,
    /// PyTorch's queues. A queue is removed when it becomes empty.
    queues: HashMap<Vec<u8>, VecDeque<Vec<u8>>>,
    /// Each client has at most one pending wait.
    waits: HashMap<ClientId, PendingWait>,
    /// The blocked clients by the key that they need next, so that a change looks only at those.
    watchers: HashMap<Vec<u8>, BTreeSet<ClientId>>,
    /// The memory that `queues` and `waits` take.
    queue_and_wait_bytes: usize,
    /// The limit on [`stored_bytes`](Self::stored_bytes).
    max_stored_bytes: usize,
    /// The clients whose waits have completed, and that have not been sent their [`READY`] yet.
    completed_waits: Vec<ClientId>,
}

impl Service {
    pub fn new(max_stored_bytes: usize) -> Self {
        Self { max_stored_bytes, ..Self::default() }
    }

    pub fn stored_bytes(&self) -> usize {
        self.table.bytes() + self.queue_and_wait_bytes
    }

    /// Returns the clients whose waits have completed. The caller must send each a [`READY`].
    pub fn take_completed_waits(&mut self) -> Vec<ClientId> {
        std::mem::take(&mut self.completed_waits)
    }

    /// Executes `request`, and appends up to `reply_budget` bytes to `reply`.
    ///
    /// After an error nothing has changed, and the connection must be closed. The error's text
    /// describes what the client sent.
    pub fn execute(
        &mut self,
        client: ClientId,
        request: Request<'_>,
        reply: &mut Writer,
        reply_budget: usize,
    ) -> Result<(), &'static str> {
        const NOT_A_COUNTER: &str = "an addition to something that is no counter";
        let free_bytes = self.max_stored_bytes.saturating_sub(self.stored_bytes());
        if self.max_growth(&request) > free_bytes {
            return Err("more than the store has room for");
        }
        let reply_len = self.max_reply_len(&request);
        if reply_len > MAX_REPLY_BYTES {
            return Err("a request for over 64 MiB at once");
        }
        if reply_len > reply_budget {
            return Err("a request whose reply the server has no room for now");
        }
        reply.bytes.reserve_exact(reply_len);

        match request {
            // The connection has already checked the handshake.
            Request::Validate { .. } => {}
            Request::Ping { nonce } => reply.uint32(&nonce),
            Request::Get { key } => reply.blob(self.value(key)),
            Request::MultiGet { keys } => {
                for key in keys {
                    reply.blob(self.value(key));
                }
            }
            Request::Check { keys } => {
                reply.byte(if keys.iter().all(|key| self.exists(key)) { READY } else { NOT_READY });
            }
            Request::CountKeys {} => reply.count(self.table.keys().len()),
            Request::ListKeys {} => {
                reply.count(self.table.keys().len());
                for key in self.table.keys() {
                    reply.blob(key);
                }
            }
            Request::Delete { key } => {
                let existed = self.table.delete(key);
                reply.count(existed.into());
            }
            Request::Set { key, value } => self.update(key, |table| table.set(key, value)),
            Request::MultiSet { pairs } => {
                for (key, value) in pairs {
                    self.update(key, |table| table.set(key, value));
                }
            }
            Request::Append { key, value } => {
                if self.value(key).len() + value.len() > MAX_VALUE_BYTES {
                    return Err("an append that makes a value of over 8 MiB");
                }
                self.update(key, |table| table.append(key, value));
            }
            // Our client reads a key like this. It changes nothing, and rechecking the key's waiters for
            // each of their reads would take quadratic time.
            Request::CompareSet { key, expected, desired } if is_read(expected, desired) => {
                reply.blob(self.table.get(key).unwrap_or(expected));
            }
            Request::CompareSet { key, expected, desired } => {
                let value = self.update(key, |table| table.compare_set(key, expected, desired));
                reply.blob(&value);
            }
            Request::Add { key, amount } => {
                let total =
                    self.update(key, |table| table.add(key, amount)).or(Err(NOT_A_COUNTER))?;
                reply.int64(&total);
            }
            Request::Barrier { key, size } => {
                let arrived = self.table.add(key, 1).or(Err(NOT_A_COUNTER))?;
                // Only the first arrival, which creates the key, and the last can end a wait.
                // Rechecking every waiter on every arrival would take quadratic time.
                if arrived == 1 || arrived >= size {
                    self.recheck_waits(key);
                }
                self.begin_wait(client, Condition::Counter { key: key.to_vec(), target: size });
            }
            Request::Wait { keys } => {
                let keys = keys.into_iter().map(<[u8]>::to_vec).collect();
                self.begin_wait(client, Condition::Keys(keys));
            }
            Request::CancelWait {} => {
                self.cancel_wait(client);
                reply.byte(WAIT_CANCELLED);
            }
            Request::QueuePush { key, value } => {
                self.queue_and_wait_bytes += entry_size(key, value.len());
                self.queues.entry(key.to_vec()).or_default().push_back(value.to_vec());
                self.recheck_waits(key);
            }
            Request::QueueLen { key } => reply.count(self.queues.get(key).map_or(0, VecDeque::len)),
            Request::QueuePop { key } => self.pop_queue(key, reply),
        }
        Ok(())
    }

    /// An upper bound on what `request` would add to [`stored_bytes`](Self::stored_bytes).
    fn max_growth(&self, request: &Request<'_>) -> usize {
        let table = &self.table;
        match request {
            Request::CompareSet { expected, desired, .. } if is_read(expected, desired) => 0,
            Request::Set { key, value } | Request::CompareSet { key, desired: value, .. } => {
                table.growth(key, value.len())
            }
            Request::MultiSet { pairs } => {
                pairs.iter().map(|(key, value)| table.growth(key, value.len())).sum()
            }
            Request::Append { key, value } => {
                table.growth(key, self.value(key).len() + value.len())
            }
            Request::Add { key, .. } => table.growth(key, MAX_COUNTER_BYTES),
            Request::Barrier { key, .. } => {
                table.growth(key, MAX_COUNTER_BYTES) + wait_size(&[key])
            }
            Request::Wait { keys } => wait_size(keys),
            Request::QueuePush { key, value } => entry_size(key, value.len()),
            _ => 0,
        }
    }

    /// An upper bound on the length of the reply to `request`: one integer, plus any blobs.
    fn max_reply_len(&self, request: &Request<'_>) -> usize {
        let blob = |bytes: &[u8]| size_of::<u64>() + bytes.len();
        let blobs = match request {
            Request::Get { key } => blob(self.value(key)),
            Request::MultiGet { keys } => keys.iter().map(|key| blob(self.value(key))).sum(),
            Request::ListKeys {} => self.table.keys().map(blob).sum(),
            Request::CompareSet { key, expected, desired } => {
                blob(self.value(key)).max(blob(expected)).max(blob(desired))
            }
            Request::QueuePop { key } => {
                self.queues.get(*key).and_then(VecDeque::front).map_or(0, |value| blob(value))
            }
            _ => 0,
        };
        size_of::<u64>() + blobs
    }

    /// The protocol has no reply for a missing key, so such a key reads as empty.
    fn value(&self, key: &[u8]) -> &[u8] {
        self.table.get(key).unwrap_or_default()
    }

    /// Drops the pending wait of `client`, if it has one.
    pub fn cancel_wait(&mut self, client: ClientId) {
        let Some(wait) = self.waits.remove(&client) else { return };
        self.queue_and_wait_bytes -= wait.charged_bytes;
        let Some(key) = wait.condition.watched_key() else { return };
        let Some(watchers) = self.watchers.get_mut(key) else { return };
        watchers.remove(&client);
        if watchers.is_empty() {
            self.watchers.remove(key);
        }
    }

    fn exists(&self, key: &[u8]) -> bool {
        self.table.get(key).is_some() || self.queues.contains_key(key)
    }

    /// The reply is the queue's length before the pop, and then the value if there was one.
    fn pop_queue(&mut self, key: &[u8], reply: &mut Writer) {
        let Some(queue) = self.queues.get_mut(key) else {
            reply.count(0);
            return;
        };
        reply.count(queue.len());
        let value = queue.pop_front().unwrap_or_default();
        reply.blob(&value);
        self.queue_and_wait_bytes -= entry_size(key, value.len());
        if queue.is_empty() {
            self.queues.remove(key);
        }
    }

    /// Applies an `edit` of `key`, and rechecks the waits for that key.
    fn update<R>(&mut self, key: &[u8], edit: impl FnOnce(&mut Table) -> R) -> R {
        let result = edit(&mut self.table);
        self.recheck_waits(key);
        result
    }

    fn recheck_waits(&mut self, key: &[u8]) {
        for client in self.watchers.remove(key).unwrap_or_default() {
            if let Some(wait) = self.waits.remove(&client) {
                self.complete_or_block(client, wait);
            }
        }
    }

    fn begin_wait(&mut self, client: ClientId, condition: Condition) {
        self.cancel_wait(client);
        let charged_bytes = match &condition {
            Condition::Keys(keys) => wait_size(keys),
            Condition::Counter { key, .. } => wait_size(&[key]),
        };
        self.queue_and_wait_bytes += charged_bytes;
        self.complete_or_block(client, PendingWait { condition, charged_bytes });
    }

    /// Completes `wait` if its condition holds, and otherwise registers it under the key it needs next.
    fn complete_or_block(&mut self, client: ClientId, mut wait: PendingWait) {
        let is_complete = match &mut wait.condition {
            Condition::Keys(keys) => {
                while keys.last().is_some_and(|key| self.exists(key)) {
                    keys.pop();
                }
                keys.is_empty()
            }
            Condition::Counter { key, target } => {
                self.table.counter(key).is_some_and(|count| count >= *target)
            }
        };
        if is_complete {
            self.queue_and_wait_bytes -= wait.charged_bytes;
            self.completed_waits.push(client);
        } else if let Some(key) = wait.condition.watched_key() {
            self.watchers.entry(key.clone()).or_default().insert(client);
            self.waits.insert(client, wait);
        }
    }
}

/// Whether a `CompareSet` with these values cannot change anything.
fn is_read(expected: &[u8], desired: &[u8]) -> bool {
    expected == desired && !desired.is_empty()
}
