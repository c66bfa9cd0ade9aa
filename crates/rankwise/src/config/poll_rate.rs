//! How often ranks poll the store. A large job polls less often, so the store's load stops growing.

use std::time::Duration;

use rankwise_util::Stopwatch;

use super::timeouts::{
    HEARTBEATS_PER_TIMEOUT, MAX_WATCHDOG_GAP, STORE_POLL_PERIOD, STORE_READ_ALLOWANCE,
};

/// Up to this size a job polls at the full rate, which takes about half a core of its store.
const MAX_RANKS_AT_FULL_RATE: f64 = 1024.0;

/// It must be the same on all ranks of a job, since their timeouts wait for each other's polls.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PollRate {
    ranks: usize,
    slowdown: f64,
}

impl PollRate {
    pub fn new(ranks: usize, heartbeat_timeout: Duration) -> Self {
        let wanted = ranks as f64 / MAX_RANKS_AT_FULL_RATE;
        // A monitor sends at most one heartbeat in each tick, which limits how slow ticks may get.
        let longest_period = heartbeat_timeout / HEARTBEATS_PER_TIMEOUT;
        let allowed = longest_period.div_duration_f64(STORE_POLL_PERIOD);
        Self { ranks, slowdown: wanted.min(allowed).max(1.0) }
    }

    /// The time between two polls.
    pub fn period(self) -> Duration {
        self.scale(STORE_POLL_PERIOD)
    }

    /// A stopwatch for a thread that reads it at each poll.
    pub fn stopwatch(self) -> Stopwatch {
        Stopwatch::new(self.scale(MAX_WATCHDOG_GAP))
    }

    /// Lengthens a timeout by as much as polling has slowed down.
    pub fn scale(self, timeout: Duration) -> Duration {
        timeout.mul_f64(self.slowdown)
    }

    /// Scales a timeout within which one rank also has to read a key of every other.
    pub fn scale_with_reads(self, timeout: Duration) -> Duration {
        self.scale(timeout) + time_to_read_all(self.ranks)
    }
}

/// The time allowed for one rank to read a key of each of `ranks` ranks.
pub(crate) fn time_to_read_all(ranks: usize) -> Duration {
    STORE_READ_ALLOWANCE * ranks as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    fn period_ms(ranks: usize, heartbeat_seconds: u64) -> u128 {
        PollRate::new(ranks, Duration::from_secs(heartbeat_seconds)).period().as_millis()
    }

    #[test]
    fn a_large_job_slows_down_as_far_as_its_heartbeats_allow() {
        assert_eq!([period_ms(2, 1), period_ms(1024, 60), period_ms(16_384, 60)], [100, 100, 1600]);
        assert_eq!([period_ms(16_384, 6), period_ms(16_384, 1)], [500, 100]);
        assert_eq!(period_ms(1 << 24, u64::MAX), 1_638_400);
    }
}
