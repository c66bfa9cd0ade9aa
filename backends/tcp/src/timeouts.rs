//! Every duration in this crate. An operation's own timeout comes from its `Deadline`.

use std::time::Duration;

/// How long a waiting rank goes on trying its sockets before it sleeps. Sleeping sooner would slow down
/// short waits, since a wake-up costs tens of microseconds.
pub const SPIN_TIMEOUT: Duration = Duration::from_micros(200);

/// A waiting rank's longest sleep, which bounds how late it notices that its deadline has passed.
pub const MAX_SLEEP: Duration = Duration::from_millis(20);

/// The pause before a dial or an accept is tried again.
pub const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// How long an accepted connection has to prove itself. A member that was too slow dials again.
pub const HELLO_TIMEOUT: Duration = Duration::from_secs(10);

/// How long a rank whose data connection has ended waits for the control connection to say why.
pub const CLOSE_REASON_TIMEOUT: Duration = Duration::from_secs(1);

/// How often `destroy` looks whether the peers have all that was sent.
pub const LINGER_POLL_INTERVAL: Duration = Duration::from_millis(1);

/// This is the group's default, for a program that is too old to pass its own.
const DEFAULT_HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(60);

/// The limits that follow from the job's heartbeat timeout.
#[derive(Clone, Copy, Debug)]
pub struct Timeouts {
    /// A peer whose kernel does not answer for this long is cut off.
    pub silence: Duration,
    /// The time between two keepalive packets.
    pub keepalive_interval: Duration,
    /// How long the other members have to answer after a cut.
    pub probe: Duration,
}

impl Timeouts {
    pub fn new(heartbeat_timeout: Option<Duration>) -> Self {
        let half = heartbeat_timeout.unwrap_or(DEFAULT_HEARTBEAT_TIMEOUT) / 2;
        // The kernel counts keepalives in whole seconds. It needs one to send a packet and one to miss
        // the answer, and refuses intervals of many hours.
        let silence = Duration::from_secs(half.as_secs().clamp(2, 24 * 3600));
        Self {
            silence,
            keepalive_interval: Duration::from_secs((silence.as_secs() / 10).max(1)),
            // The longest probe outlasts the kernel's first repeat of a lost SYN, after one second.
            probe: (silence / 8).min(Duration::from_millis(1500)),
        }
    }

    /// How many keepalives in a row go unanswered within [`silence`](Self::silence).
    pub fn keepalive_count(self) -> u32 {
        (self.silence.as_secs() / self.keepalive_interval.as_secs() - 1) as u32
    }
}
