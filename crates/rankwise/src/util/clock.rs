//! A clock that is cheap enough to read in every call.
//!
//! It reads the processor's time-stamp counter. The counter's rate is worked out only when a dump
//! needs real times, so making a group spends no time on calibration.

use std::sync::LazyLock;
use std::time::{Duration, Instant, SystemTime};

/// Nanoseconds since 1970.
pub(crate) fn unix_ns() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_nanos() as u64)
}

/// The present, in the ticks that every [`Clock`] of this process counts. They never go back, as the time
/// of day may.
pub(crate) fn ticks() -> u64 {
    SOURCE.ticks()
}

#[derive(Debug)]
pub(crate) struct Clock {
    source: Source,
    start: Instant,
    start_ticks: u64,
}

#[derive(Clone, Copy, Debug)]
enum Source {
    #[cfg(target_arch = "x86_64")]
    TimeStampCounter,
    /// A tick is a nanosecond since this instant.
    System(Instant),
}

static SOURCE: LazyLock<Source> = LazyLock::new(|| {
    // Linux offers the counter as a clock source only if its rate is constant.
    #[cfg(target_arch = "x86_64")]
    if std::fs::read_to_string("/sys/devices/system/clocksource/clocksource0/available_clocksource")
        .is_ok_and(|names| names.split_whitespace().any(|name| name == "tsc"))
    {
        return Source::TimeStampCounter;
    }
    Source::System(Instant::now())
});

impl Source {
    #[inline]
    fn ticks(self) -> u64 {
        match self {
            // SAFETY: `rdtsc` touches no memory, and every x86-64 processor has it.
            #[cfg(target_arch = "x86_64")]
            Self::TimeStampCounter => unsafe { std::arch::x86_64::_rdtsc() },
            Self::System(epoch) => epoch.elapsed().as_nanos() as u64,
        }
    }
}

/// Turns a [`Clock`]'s ticks into real times.
pub(crate) struct Calibration {
    ticks: u64,
    unix_ns: u64,
    ns_per_tick: f64,
}

/// All clocks, read at about one moment.
struct Sample {
    ticks: u64,
    elapsed: Duration,
    unix_ns: u64,
    /// How many ticks the reading took.
    spread: u64,
}

impl Clock {
    pub fn new() -> Self {
        let source = *SOURCE;
        Self { source, start_ticks: source.ticks(), start: Instant::now() }
    }

    #[inline]
    pub fn ticks(&self) -> u64 {
        self.source.ticks()
    }

    /// The reading when this clock was made.
    pub fn start_ticks(&self) -> u64 {
        self.start_ticks
    }

    /// Measures the rate that the clock has had so far.
    pub fn calibrate(&self) -> Calibration {
        // The thread may be preempted in the middle of a sample, so take the quickest of three.
        let mut best = self.sample();
        for _ in 0..2 {
            let sample = self.sample();
            if sample.spread < best.spread {
                best = sample;
            }
        }
        let elapsed_ticks = best.ticks.saturating_sub(self.start_ticks).max(1);
        let ns_per_tick = best.elapsed.as_nanos() as f64 / elapsed_ticks as f64;
        Calibration { ticks: best.ticks, unix_ns: best.unix_ns, ns_per_tick }
    }

    fn sample(&self) -> Sample {
        let ticks = self.ticks();
        let elapsed = self.start.elapsed();
        let unix_ns = unix_ns();
        Sample { ticks, elapsed, unix_ns, spread: self.ticks().wrapping_sub(ticks) }
    }
}

impl Calibration {
    /// The time of a reading, in nanoseconds since 1970.
    pub fn unix_ns(&self, ticks: u64) -> u64 {
        let offset_ticks = ticks.wrapping_sub(self.ticks) as i64;
        self.unix_ns.saturating_add_signed((offset_ticks as f64 * self.ns_per_tick) as i64)
    }
}
