//! Measures for how long a rank or the store has shown no sign of life.

use std::time::{Duration, Instant};

use rankwise_util::Stopwatch;

use crate::config::Settings;
use crate::config::timeouts::MAX_HEARTBEAT_PERIOD;

/// It counts only the time in which the observer itself runs. So a busy machine, or a job that was
/// stopped and continued as a whole, raises no alarm.
#[derive(Debug)]
pub(super) struct Silence {
    stopwatch: Stopwatch,
    /// A little under the heartbeat timeout, which leaves time to tell the other ranks within it.
    limit: Duration,
}

impl Silence {
    pub fn new(settings: &Settings) -> Self {
        let timeout = settings.heartbeat_timeout;
        let margin = MAX_HEARTBEAT_PERIOD.max(3 * settings.poll_rate.period());
        Self {
            stopwatch: Stopwatch::new(margin.min(timeout / 4)),
            limit: timeout - margin.min(timeout / 5),
        }
    }

    pub fn reset(&mut self) {
        self.stopwatch.reset();
    }

    pub fn duration(&mut self) -> Duration {
        self.stopwatch.read()
    }

    /// Adds the time since the last check, and returns whether the silence has lasted too long.
    pub fn check(&mut self, now: Instant) -> bool {
        self.stopwatch.read_at(now) >= self.limit
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Overrides;

    fn silence_with_timeout(seconds: u64) -> Silence {
        let heartbeat_timeout = Some(Duration::from_secs(seconds));
        Silence::new(&Overrides { heartbeat_timeout, ..Overrides::default() }.resolve(2).unwrap())
    }

    #[test]
    fn the_alarm_comes_just_before_the_timeout() {
        let mut silence = silence_with_timeout(60);
        let start = Instant::now();
        let alarm = (0..100).find(|&second| silence.check(start + Duration::from_secs(second)));
        assert_eq!(alarm, Some(59));
    }

    #[test]
    fn time_in_which_the_observer_was_stopped_raises_no_alarm() {
        let mut silence = silence_with_timeout(60);
        let start = Instant::now();
        assert!(!silence.check(start));
        assert!(!silence.check(start + Duration::from_secs(3600)));
    }
}
