//! The flight recorder: a ring of a group's latest operations, which is always on.
//!
//! Only the holder of the group's launch lock writes to it, and any thread may read. Each slot is a
//! seqlock, because a mutex would cost a tenth of a small all-reduce: a reader checks the slot's
//! sequence number before and after it copies the other fields.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};
use std::time::Duration;

use parking_lot::Mutex;

use super::{Channel, Position};
use crate::op::{AtomicSourceLine, Call, PackedSummary, SourceLine, Summary};
use crate::util::clock::{Calibration, Clock};

const CAPACITY: usize = 256;
const NO_TIMEOUT: u64 = u64::MAX;
/// Sequence numbers start at 1, so this marks a slot that is empty or being written.
const NO_SEQUENCE: u64 = 0;
const NOT_RETURNED: u64 = 0;

/// An operation that is about to be launched.
pub(crate) struct NewRecord<'a> {
    pub summary: PackedSummary,
    pub fingerprint: u64,
    /// See [`Record::number_in_channel`].
    pub number_in_channel: u64,
    pub call: &'a Call<'a>,
}

/// A recorded operation. It displays as the call and its source line.
#[derive(Clone, Debug)]
pub(crate) struct Record {
    /// Its number among all of this rank's operations in the group, from 1.
    pub sequence: u64,
    /// Its number among the collectives, or among the transfers with its peer in its direction.
    pub number_in_channel: u64,
    pub summary: Summary,
    /// For a lone transfer, it is the one that both ends have.
    pub fingerprint: u64,
    pub started_ticks: u64,
    pub returned_ticks: Option<u64>,
    pub location: SourceLine,
    pub label: Option<Arc<str>>,
    pub timeout: Option<Duration>,
}

impl Record {
    /// Its channel and its number there, unless it is a batch or a destroy.
    pub fn position(&self) -> Option<Position> {
        let channel = match self.summary {
            Summary::Transfer { direction, peer, .. } => Channel::transfers(direction, peer),
            summary if summary.is_collective() => Channel::Collectives,
            _ => return None,
        };
        Some(Position { channel, number: self.number_in_channel })
    }
}

impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.summary)?;
        if let Some(label) = &self.label {
            write!(f, " {label:?}")?;
        }
        write!(f, " at {}", self.location)
    }
}

#[derive(Debug, Default)]
struct Slot {
    sequence: AtomicU64,
    summary_fields: AtomicU64,
    summary_count: AtomicU64,
    number_in_channel: AtomicU64,
    fingerprint: AtomicU64,
    started_ticks: AtomicU64,
    returned_ticks: AtomicU64,
    timeout_ns: AtomicU64,
    location: AtomicSourceLine,
}

#[derive(Debug)]
struct Label {
    sequence: u64,
    text: Arc<str>,
}

/// An operation goes through three steps: it *begins*, the backend *returns* from launching it, and
/// it is known to have *completed*. On the host the last two coincide. Operations take each step in
/// order, so one counter for each step says how far every operation has got.
#[derive(Debug)]
pub(crate) struct FlightRecorder {
    slots: Box<[Slot; CAPACITY]>,
    /// A slot cannot hold a reference count, so labels are kept here, oldest first.
    labels: Mutex<VecDeque<Label>>,
    clock: Clock,
    collective_count: AtomicU64,
    last_begun: AtomicU64,
    last_returned: AtomicU64,
    last_completed: AtomicU64,
}

impl FlightRecorder {
    pub fn new() -> Self {
        Self {
            slots: Box::new(std::array::from_fn(|_| Slot::default())),
            labels: Mutex::default(),
            clock: Clock::new(),
            collective_count: AtomicU64::new(0),
            last_begun: AtomicU64::new(0),
            last_returned: AtomicU64::new(0),
            last_completed: AtomicU64::new(0),
        }
    }

    #[inline]
    fn slot(&self, sequence: u64) -> &Slot {
        &self.slots[sequence as usize % CAPACITY]
    }

    /// Counts collectives, and returns the number of the first. The caller holds the launch lock.
    #[inline]
    pub fn count_collectives(&self, count: u64) -> u64 {
        let before = self.collective_count.load(Relaxed);
        self.collective_count.store(before + count, Release);
        before + 1
    }

    /// Records an operation, and returns its sequence number. The caller holds the launch lock.
    #[inline]
    pub fn begin(&self, new: NewRecord<'_>) -> u64 {
        let sequence = self.last_begun.load(Relaxed) + 1;
        let options = new.call.options;
        if let Some(label) = new.call.label_text() {
            self.add_label(sequence, label);
        }
        let timeout_ns = options.timeout.and_then(|timeout| timeout.as_nanos().try_into().ok());
        let slot = self.slot(sequence);
        slot.sequence.store(NO_SEQUENCE, Relaxed);
        fence(Release);
        slot.summary_fields.store(new.summary.fields, Relaxed);
        slot.summary_count.store(new.summary.count, Relaxed);
        slot.number_in_channel.store(new.number_in_channel, Relaxed);
        slot.fingerprint.store(new.fingerprint, Relaxed);
        slot.started_ticks.store(self.clock.ticks(), Relaxed);
        slot.returned_ticks.store(NOT_RETURNED, Relaxed);
        slot.timeout_ns.store(timeout_ns.unwrap_or(NO_TIMEOUT), Relaxed);
        slot.location.store(new.call.location);
        slot.sequence.store(sequence, Release);
        self.last_begun.store(sequence, Release);
        sequence
    }

    fn add_label(&self, sequence: u64, text: &Arc<str>) {
        let mut labels = self.labels.lock();
        if labels.len() == CAPACITY {
            labels.pop_front();
        }
        labels.push_back(Label { sequence, text: Arc::clone(text) });
    }

    /// Notes that the backend has returned. Unless `read_clock` is set, the start time stands in for
    /// the present. The caller holds the launch lock.
    #[inline]
    pub fn mark_returned(&self, sequence: u64, read_clock: bool) {
        let slot = self.slot(sequence);
        let now = if read_clock { self.clock.ticks() } else { slot.started_ticks.load(Relaxed) };
        slot.returned_ticks.store(now, Relaxed);
        self.last_returned.store(sequence, Release);
    }

    /// Notes that all operations up to `sequence` have succeeded. Any thread may call it.
    pub fn mark_completed(&self, sequence: u64) {
        self.last_completed.fetch_max(sequence, Release);
    }

    /// A cheaper [`mark_completed`](Self::mark_completed) for a host group, where only the holder of
    /// the launch lock completes operations.
    #[inline]
    pub fn mark_completed_on_host(&self, sequence: u64) {
        self.last_completed.store(sequence, Release);
    }

    pub fn collective_count(&self) -> u64 {
        self.collective_count.load(Acquire)
    }

    pub fn last_begun(&self) -> u64 {
        self.last_begun.load(Acquire)
    }

    pub fn last_returned(&self) -> u64 {
        self.last_returned.load(Acquire)
    }

    pub fn last_completed(&self) -> u64 {
        self.last_completed.load(Acquire)
    }

    /// For turning a record's ticks into real times.
    pub fn calibrate(&self) -> Calibration {
        self.clock.calibrate()
    }

    /// The latest operation other than a destroy.
    pub fn last_call(&self) -> Option<Record> {
        let last_two = self.records_from(self.last_begun().saturating_sub(1));
        last_two.into_iter().rfind(|record| record.summary != Summary::Destroy)
    }

    /// When that operation began, or else when the recorder was made.
    pub fn last_used_ticks(&self) -> u64 {
        self.last_call().map_or(self.created_ticks(), |record| record.started_ticks)
    }

    pub fn created_ticks(&self) -> u64 {
        self.clock.start_ticks()
    }

    /// Returns `None` if that operation has not begun, or its slot has been used again.
    pub fn get(&self, sequence: u64) -> Option<Record> {
        let slot = self.slot(sequence);
        if sequence == NO_SEQUENCE || slot.sequence.load(Acquire) != sequence {
            return None;
        }
        let summary = PackedSummary {
            fields: slot.summary_fields.load(Relaxed),
            count: slot.summary_count.load(Relaxed),
        };
        let number_in_channel = slot.number_in_channel.load(Relaxed);
        let fingerprint = slot.fingerprint.load(Relaxed);
        let started_ticks = slot.started_ticks.load(Relaxed);
        let returned_ticks = slot.returned_ticks.load(Relaxed);
        let timeout_ns = slot.timeout_ns.load(Relaxed);
        let location = slot.location.load();
        fence(Acquire);
        if slot.sequence.load(Relaxed) != sequence {
            return None;
        }
        Some(Record {
            sequence,
            number_in_channel,
            summary: summary.unpack()?,
            fingerprint,
            started_ticks,
            returned_ticks: (returned_ticks != NOT_RETURNED).then_some(returned_ticks),
            location: location?,
            label: self.label(sequence),
            timeout: (timeout_ns != NO_TIMEOUT).then(|| Duration::from_nanos(timeout_ns)),
        })
    }

    fn label(&self, sequence: u64) -> Option<Arc<str>> {
        let labels = self.labels.lock();
        let index = labels.binary_search_by_key(&sequence, |label| label.sequence).ok()?;
        Some(Arc::clone(&labels[index].text))
    }

    /// The operation that is inside the backend now.
    pub fn running(&self) -> Option<Record> {
        self.get(self.last_returned() + 1)
    }

    /// The operations from `sequence` on that are still in the ring, oldest first.
    pub fn records_from(&self, sequence: u64) -> Vec<Record> {
        let newest = self.last_begun();
        let oldest = sequence.max(newest.saturating_sub(CAPACITY as u64) + 1);
        (oldest..=newest).filter_map(|sequence| self.get(sequence)).collect()
    }
}
