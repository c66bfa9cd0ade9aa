//! Measures a wait, leaving out the time in which the process was stopped.

use std::time::{Duration, Instant};

/// Waiters read their stopwatch at least every 100 ms, so a gap of this length is still a real wait.
const SHORTEST_MAX_GAP: Duration = Duration::from_millis(250);
/// A job of a hundred thousand ranks polls as rarely as this.
const LONGEST_MAX_GAP: Duration = Duration::from_secs(10);

/// A stopwatch for a thread that reads it again and again while it waits.
///
/// The system's clock runs on while a job is stopped, as by Ctrl-Z or a scheduler. Nothing tells the
/// process of that afterwards, except for a long gap between two readings. So only the start of each
/// gap counts.
#[derive(Clone, Debug)]
pub struct Stopwatch {
    elapsed: Duration,
    last_reading: Option<Instant>,
    max_gap: Duration,
}

impl Stopwatch {
    /// At most `max_gap` of the time between two readings counts. It starts at its first reading.
    pub fn new(max_gap: Duration) -> Self {
        Self { elapsed: Duration::ZERO, last_reading: None, max_gap }
    }

    /// A stopwatch for which a stop uses up only a small part of `timeout`.
    pub fn for_timeout(timeout: Duration) -> Self {
        Self::new((timeout / 10).clamp(SHORTEST_MAX_GAP, LONGEST_MAX_GAP))
    }

    /// The time so far.
    pub fn read(&mut self) -> Duration {
        self.read_at(Instant::now())
    }

    /// The time until `now`.
    pub fn read_at(&mut self, now: Instant) -> Duration {
        if let Some(last_reading) = self.last_reading {
            self.elapsed += (now - last_reading).min(self.max_gap);
        }
        self.last_reading = Some(now);
        self.elapsed
    }

    /// Starts again from zero, at the next reading.
    pub fn reset(&mut self) {
        *self = Self::new(self.max_gap);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steady_readings_count_in_full_and_a_stop_hardly_at_all() {
        let start = Instant::now();
        let mut stopwatch = Stopwatch::for_timeout(Duration::from_secs(600));
        let mut read = |seconds| stopwatch.read_at(start + Duration::from_secs(seconds)).as_secs();
        assert_eq!([read(0), read(1), read(2), read(3600), read(3601)], [0, 1, 2, 12, 13]);
    }
}
