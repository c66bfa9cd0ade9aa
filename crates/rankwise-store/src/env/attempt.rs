//! Gives each attempt of a torchrun job a name, to be used as a prefix for its keys.
//!
//! torchrun's agent keeps its store when it restarts the ranks, so the keys of earlier attempts are
//! still there. `TORCHELASTIC_RESTART_COUNT` cannot tell the attempts apart, because each machine's
//! agent keeps a count of its own. The ranks therefore agree on a name through the store:
//!
//! 1. Rank 0 increments a counter, and names the attempt after its value.
//! 2. Every other rank takes a ticket from a second counter, and waits for the reply to that ticket.
//!    The ticket is new, so only a rank 0 that is alive now can have replied to it.
//! 3. A thread of rank 0 replies to each ticket with the name, until all ranks have acknowledged it.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rankwise_backend::{Error, ErrorKind, Result};
use rankwise_util::Stopwatch;

use super::launch_info::LaunchInfo;
use crate::store::Store;
use crate::timeouts::{ATTEMPT_POLL_INTERVAL, MAX_RETRY_INTERVAL};

const ATTEMPT_COUNTER: &str = "rankwise-attempts/count";
const TICKET_COUNTER: &str = "rankwise-attempts/tickets";

fn reply_key(ticket: i64) -> String {
    format!("rankwise-attempts/answer/{ticket}")
}

/// Counts the ranks that have received the name `attempt`.
fn ack_counter(attempt: &str) -> String {
    format!("rankwise-attempts/told/{attempt}")
}

/// The name of this attempt. All its ranks get the same name, which no earlier attempt had.
pub(super) fn current_name(
    store: Arc<dyn Store>,
    info: &LaunchInfo,
    timeout: Duration,
) -> Result<String> {
    // Rank 0 expects one acknowledgement from each process, however many groups that process builds.
    static CACHED: Mutex<Option<String>> = Mutex::new(None);
    let mut cached = CACHED.lock();
    if let Some(name) = &*cached {
        return Ok(name.clone());
    }
    let name = if info.rank == 0 {
        start_attempt(store, info.size - 1)?
    } else {
        request_name(&*store, timeout)?
    };
    *cached = Some(name.clone());
    Ok(name)
}

/// A number that nobody else gets. One that is lost with a broken connection is simply never used.
fn take_number(store: &dyn Store, counter: &str) -> Result<i64> {
    store.add(counter, 1).or_else(|_| store.add(counter, 1))
}

/// Names a new attempt, and starts the thread that tells `peers` other ranks of it.
fn start_attempt(store: Arc<dyn Store>, peers: usize) -> Result<String> {
    let name = format!("attempt {}", take_number(&*store, ATTEMPT_COUNTER)?);
    let thread_copy = name.clone();
    rankwise_util::thread::spawn("attempt", move || {
        // If the store fails, the peers get an error from it themselves.
        let _ = reply_to_tickets(&*store, &thread_copy, peers);
    })
    .map_err(|cause| Error::system("start a thread", cause))?;
    Ok(name)
}

fn reply_to_tickets(store: &dyn Store, name: &str, peers: usize) -> Result<()> {
    let mut last_replied = 0;
    loop {
        // The tickets are read before the acknowledgements. A ticket that is taken after the last
        // acknowledgement belongs to a later program of the same job, and must not get this name.
        let last_issued = store.add(TICKET_COUNTER, 0)?;
        let acks = store.add(&ack_counter(name), 0)?;
        if acks >= peers as i64 {
            return Ok(());
        }
        for ticket in last_replied + 1..=last_issued {
            store.set(&reply_key(ticket), name.as_bytes())?;
        }
        last_replied = last_issued;
        std::thread::sleep(ATTEMPT_POLL_INTERVAL);
    }
}

fn request_name(store: &dyn Store, timeout: Duration) -> Result<String> {
    let ticket = take_number(store, TICKET_COUNTER)?;
    let mut stopwatch = Stopwatch::for_timeout(timeout);
    let reply = loop {
        let is_overdue = stopwatch.read() >= timeout;
        if let Some(reply) = store.wait(&reply_key(ticket), MAX_RETRY_INTERVAL.min(timeout))? {
            break reply;
        }
        if is_overdue {
            let message = format!(
                "timed out after {timeout:?} waiting for a rank that never joined; if it runs \
                 PyTorch, use Builder::join_pytorch"
            );
            return Err(Error::new(ErrorKind::Timeout, message).with_ranks([0]));
        }
    };
    let name = String::from_utf8_lossy(&reply).into_owned();
    store.add(&ack_counter(&name), 1)?;
    Ok(name)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::MemoryStore;

    #[test]
    fn a_rank_that_comes_first_does_not_get_the_last_attempt() {
        let store = Arc::new(MemoryStore::new());
        let long = Duration::from_secs(60);
        let first = start_attempt(store.clone(), 1).unwrap();
        assert_eq!(request_name(&*store, long).unwrap(), first);
        assert_eq!(request_name(&*store, 5 * ATTEMPT_POLL_INTERVAL).unwrap_err().ranks(), [0]);
        std::thread::scope(|scope| {
            let early = scope.spawn(|| request_name(&*store, long).unwrap());
            let second = start_attempt(store.clone(), 1).unwrap();
            assert_eq!(early.join().unwrap(), second);
            assert_ne!(first, second);
        });
    }
}
