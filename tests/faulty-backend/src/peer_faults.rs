//! The bugs that show only when a peer aborts, dies or freezes.

use rankwise_backend::{Error, ErrorKind, Init, Result};

/// The process ids of a communicator's members.
pub struct Processes(Vec<String>);

impl Processes {
    /// Exchanges the ids only if `bug` needs them.
    pub fn exchange(bug: &str, init: &Init<'_>) -> Result<Self> {
        let mut ids = Vec::new();
        if watched_state(bug).is_some() {
            let key = |rank| format!("process/{rank}");
            init.store.set(&key(init.rank), std::process::id().to_string().as_bytes())?;
            for rank in 0..init.size() {
                ids.push(String::from_utf8_lossy(&init.store.wait(&key(rank))?).into());
            }
        }
        Ok(Self(ids))
    }

    /// Fails if a member's process is in the state that `bug` is about, as a socket would.
    pub fn check(&self, bug: &str) -> Result<()> {
        let Some(state) = watched_state(bug) else { return Ok(()) };
        for id in &self.0 {
            let stat = std::fs::read_to_string(format!("/proc/{id}/stat")).unwrap_or(ZOMBIE.into());
            if stat.contains(state) {
                return Err(Error::new(ErrorKind::PeerLost, "the peer is gone"));
            }
        }
        Ok(())
    }
}

/// How `/proc/PID/stat` shows a process that has died, and one that is stopped.
const ZOMBIE: &str = ") Z ";
const STOPPED: &str = ") T ";

fn watched_state(bug: &str) -> Option<&'static str> {
    match bug {
        "ignores-a-dead-peer" | "crashes-at-a-dead-peer" => Some(ZOMBIE),
        "ignores-a-frozen-peer" | "hangs-at-a-frozen-peer" => Some(STOPPED),
        _ => None,
    }
}

/// What a backend with `bug` returns in place of `error`.
pub fn mishandle(bug: &str, error: Error) -> Result<()> {
    match (bug, error.kind()) {
        ("ignores-a-dead-peer" | "ignores-a-frozen-peer", ErrorKind::PeerLost)
        | ("succeeds-when-aborted", ErrorKind::Aborted)
        | ("succeeds-at-the-deadline", ErrorKind::Timeout) => Ok(()),
        ("crashes-at-a-dead-peer", ErrorKind::PeerLost) => std::process::exit(3),
        ("hangs-at-a-frozen-peer", ErrorKind::PeerLost) => loop {
            std::thread::park();
        },
        _ => Err(error),
    }
}
