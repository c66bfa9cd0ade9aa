//! Chooses between cached and non-temporal (streaming) stores for the root of a long broadcast.
//!
//! In a broadcast the data flows one way. Before the root can refill a lane, it has to fetch each
//! cache line back from the reader's cache. That is cheap between cores that share a cache. Between
//! other cores, streaming stores, which skip the fetch, are up to twice as fast.
//!
//! A virtual machine does not say which physical cores it has, and moves between them. So the root
//! times both kinds of store and uses the faster. The readers need not know which it chose.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// For a shorter message, streaming stores never pay.
const MIN_TUNED_BYTES: usize = 512 << 10;
/// One message in this many uses the slower kind of store, to see whether it still is slower.
const PROBE_PERIOD: u64 = 32;

/// One tuner for each doubling of the message size, since the speed of either kind depends on that.
#[derive(Debug, Default)]
pub struct CopyTuners([CopyTuner; 8]);

impl CopyTuners {
    /// The tuner for messages of `bytes`, or `None` if they are too short to tune.
    #[inline]
    pub fn for_size(&self, bytes: usize) -> Option<&CopyTuner> {
        let doublings = (bytes / MIN_TUNED_BYTES).checked_ilog2()? as usize;
        Some(&self.0[doublings.min(self.0.len() - 1)])
    }
}

/// The measured costs for one range of message sizes.
///
/// A cost is 0 until it has been measured, so an untried kind of store counts as the faster one. The
/// fields are atomic only because launches come from different threads; launches never overlap.
#[derive(Debug, Default)]
pub struct CopyTuner {
    messages: AtomicU64,
    cached_nanos_per_mib: AtomicU64,
    streaming_nanos_per_mib: AtomicU64,
}

impl CopyTuner {
    /// Counts a message, and returns whether it should use streaming stores.
    pub fn next_uses_streaming(&self) -> bool {
        let cached_cost = self.cached_nanos_per_mib.load(Relaxed);
        let streaming_cost = self.streaming_nanos_per_mib.load(Relaxed);
        let streaming_is_faster = streaming_cost < cached_cost;
        let index = self.messages.fetch_add(1, Relaxed);
        let is_probe = index % PROBE_PERIOD == PROBE_PERIOD - 1;
        if is_probe { !streaming_is_faster } else { streaming_is_faster }
    }

    /// Records that sending `bytes` took `time`.
    pub fn record(&self, used_streaming: bool, bytes: usize, time: Duration) {
        let cost =
            if used_streaming { &self.streaming_nanos_per_mib } else { &self.cached_nanos_per_mib };
        let previous = cost.load(Relaxed);
        let measured = ((time.as_nanos() << 20) / bytes.max(1) as u128) as u64;
        // A cost rises by at most an eighth, since one slow message may only have been interrupted.
        let updated = if previous == 0 { measured } else { measured.min(previous + previous / 8) };
        cost.store(updated, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sends 64 messages that take the given times, and returns how many used streaming stores.
    fn count_streamed(tuner: &CopyTuner, cached_micros: u64, streaming_micros: u64) -> usize {
        let mut streamed = 0;
        for _ in 0..64 {
            let uses_streaming = tuner.next_uses_streaming();
            let micros = if uses_streaming { streaming_micros } else { cached_micros };
            tuner.record(uses_streaming, 1 << 20, Duration::from_micros(micros));
            streamed += usize::from(uses_streaming);
        }
        streamed
    }

    #[test]
    fn the_faster_kind_of_store_is_found_and_followed() {
        let tuners = CopyTuners::default();
        assert!(tuners.for_size(MIN_TUNED_BYTES - 1).is_none());
        assert!(tuners.for_size(usize::MAX).is_some());

        // Streaming is tried once, and after that only by the two probes.
        let tuner = tuners.for_size(1 << 20).unwrap();
        assert_eq!(count_streamed(tuner, 70, 100), 3);

        // One interrupted message does not change the choice.
        tuner.record(false, 1 << 20, Duration::from_secs(1));
        assert_eq!(count_streamed(tuner, 70, 100), 2);

        // A lasting change does, in both directions.
        assert!(count_streamed(tuner, 200, 100) > 55);
        count_streamed(tuner, 70, 100);
        assert_eq!(count_streamed(tuner, 70, 100), 2);
    }
}
