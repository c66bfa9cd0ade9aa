//! The ranks that share a segment: how to wait for them, wake them, and tell them of a failure.
//!
//! A waiting rank first spins, then yields its core, and at last sleeps on a futex. It checks for a
//! failure, a peer that has left and its deadline only in the last phase, to keep short waits cheap.
//!
//! A killed rank sets no flag. Its peers wait until the group's monitor finds it and fails the group.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;
use std::time::Instant;

use rankwise_backend::{Deadline, Error, ErrorKind, Result};
use rustix::thread::{CpuSet, futex};

use crate::layout::Control;
use crate::segment::Segment;
use crate::timeouts::{MAX_SLEEP, MIN_SLEEP, YIELD_TIMEOUT};

/// How often a waiting rank polls before it first reads the clock. This takes a few microseconds.
const SPINS: u32 = 400;

/// The errors that ranks can report to each other. The last one stands for any other kind too.
///
/// [`Control::failure`] holds an index into this table, plus 1, in its upper 32 bits. Its lower 32
/// bits are the rank at fault.
const FAILURES: [(ErrorKind, &str); 2] = [
    (ErrorKind::Mismatch, "another rank found that the ranks disagree about an operation"),
    (ErrorKind::Aborted, "the group was aborted"),
];

/// This rank's connection to the other ranks of its communicator. Dropping it [leaves](Self::leave).
#[derive(Debug)]
pub struct Peers {
    segment: Segment,
    rank: usize,
    is_oversubscribed: bool,
}

impl Peers {
    /// Waits until every rank has mapped the segment.
    pub fn join(segment: Segment, rank: usize, deadline: &Deadline<'_>) -> Result<Self> {
        // The number of cores is known only once all ranks have joined, so this wait does not spin.
        let mut peers = Self { segment, rank, is_oversubscribed: true };
        let control = peers.segment.control();
        add_own_cpus(control);
        control.joined[rank].store(1, Release);
        for peer in peers.iter() {
            peers.wake(peer);
        }
        let missing = || peers.iter().filter(|&peer| control.joined[peer].load(Acquire) == 0);
        peers.wait(deadline, || missing().next().is_none(), missing)?;

        let cores: u32 = control.cpu_mask.iter().map(|word| word.load(Relaxed).count_ones()).sum();
        peers.is_oversubscribed = peers.size() > cores as usize;
        Ok(peers)
    }

    #[inline]
    pub fn segment(&self) -> &Segment {
        &self.segment
    }

    /// This rank.
    #[inline]
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks, including this one.
    #[inline]
    pub fn size(&self) -> usize {
        self.segment.layout().ranks
    }

    /// Every rank but this one, in ascending order.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = usize> + use<> {
        let rank = self.rank;
        (0..self.size() - 1).map(move |index| index + usize::from(index >= rank))
    }

    /// Whether there are more ranks than cores that they may run on.
    pub fn is_oversubscribed(&self) -> bool {
        self.is_oversubscribed
    }

    /// Waits until `is_ready` returns true.
    ///
    /// `missing` lists the ranks that the wait still depends on. The wait fails if one of those has
    /// left, and a timeout names them.
    #[inline]
    pub fn wait<I: Iterator<Item = usize>>(
        &self,
        deadline: &Deadline<'_>,
        is_ready: impl Fn() -> bool,
        missing: impl Fn() -> I,
    ) -> Result<()> {
        // With more ranks than cores, spinning only keeps the awaited rank from running.
        let spins = if self.is_oversubscribed { 1 } else { SPINS };
        for _ in 0..spins {
            if is_ready() {
                return Ok(());
            }
            std::hint::spin_loop();
        }
        self.wait_slow(deadline, &is_ready, &|peer| missing().any(|rank| rank == peer))
    }

    /// The yielding and sleeping phases of [`wait`](Self::wait).
    #[cold]
    fn wait_slow(
        &self,
        deadline: &Deadline<'_>,
        is_ready: &dyn Fn() -> bool,
        is_awaited: &dyn Fn(usize) -> bool,
    ) -> Result<()> {
        let start = Instant::now();
        while start.elapsed() < YIELD_TIMEOUT {
            std::thread::yield_now();
            if is_ready() {
                return Ok(());
            }
        }

        let asleep = &self.segment.control().asleep[self.rank];
        let mut sleep = MIN_SLEEP;
        let result = loop {
            asleep.store(1, SeqCst);
            // The failures are read before the data. Otherwise a peer could deliver and leave between
            // the two reads, and this rank would fail although its data has arrived.
            let status = self.check_for_failure(deadline, is_awaited);
            if is_ready() {
                break Ok(());
            }
            if status.is_err() {
                break status;
            }
            let timeout = futex::Timespec { tv_sec: 0, tv_nsec: sleep.subsec_nanos().into() };
            // The loop checks again whether the futex was woken, timed out or was interrupted.
            let _ = futex::wait(asleep, futex::Flags::empty(), 1, Some(&timeout));
            let was_woken = asleep.load(Relaxed) == 0;
            sleep = if was_woken { MIN_SLEEP } else { MAX_SLEEP.min(sleep * 4) };
        };
        asleep.store(0, Relaxed);
        result
    }

    /// Fails if a rank has reported a failure, an awaited peer has left, or the deadline has passed.
    fn check_for_failure(
        &self,
        deadline: &Deadline<'_>,
        is_awaited: &dyn Fn(usize) -> bool,
    ) -> Result<()> {
        let left = &self.segment.control().left;
        // `left` is read first, since a peer may have delivered its data just before it left.
        let has_left = |&peer: &usize| left[peer].load(Acquire) != 0 && is_awaited(peer);
        let departed: Vec<_> = self.iter().filter(has_left).collect();
        // A rank that fails reports why before it leaves, and that report is the better explanation.
        self.health()?;
        if !departed.is_empty() {
            let message = "a rank left the group without making the matching call";
            return Err(Error::new(ErrorKind::PeerLost, message).with_ranks(departed));
        }
        deadline.check().map_err(|error| match error.kind() {
            ErrorKind::Timeout => error.with_ranks(self.iter().filter(|&peer| is_awaited(peer))),
            _ => error,
        })
    }

    /// Wakes `peer` if it sleeps.
    ///
    /// There is no fence before the check, because that would cost a cache miss on every step. So
    /// this can miss a peer that is just falling asleep, which then wakes after [`MIN_SLEEP`].
    #[inline]
    pub fn wake(&self, peer: usize) {
        let asleep = &self.segment.control().asleep[peer];
        // The plain load keeps the cache line shared in the usual case, where the peer is awake.
        if asleep.load(Relaxed) != 0 {
            let was_asleep = asleep.swap(0, AcqRel) != 0;
            if was_asleep {
                let _ = futex::wake(asleep, futex::Flags::empty(), 1);
            }
        }
    }

    /// Fails if any rank has reported a failure.
    pub fn health(&self) -> Result<()> {
        let word = self.segment.control().failure.load(Acquire);
        let Some(index) = (word >> 32).checked_sub(1) else { return Ok(()) };
        // Another process wrote the word, so both of its halves are clamped to valid values.
        let (kind, message) = FAILURES[(index as usize).min(FAILURES.len() - 1)];
        let at_fault = (word as u32 as usize).min(self.size() - 1);
        Err(Error::new(kind, message).with_ranks([at_fault]))
    }

    /// Tells all ranks the kind of `error` and its first rank, unless a failure is known already.
    pub fn report_failure(&self, error: &Error) {
        let index = FAILURES.iter().position(|&(kind, _)| kind == error.kind());
        let index = index.unwrap_or(FAILURES.len() - 1);
        let at_fault = error.ranks().first().copied().unwrap_or(self.rank);
        let word = ((index as u64 + 1) << 32) | at_fault as u64;
        let _ = self.segment.control().failure.compare_exchange(0, word, SeqCst, Relaxed);
        // This rank is woken too, since `abort` is called from another thread than the one that waits.
        for rank in 0..self.size() {
            self.wake(rank);
        }
    }

    /// Makes the waits of all ranks fail with `Aborted`, naming this rank. The group replaces that error
    /// with the root cause.
    pub fn abort(&self) {
        self.report_failure(&Error::new(ErrorKind::Aborted, ""));
    }

    /// Announces that this rank's buffers may change although its peers have not finished with them.
    pub fn mark_abandoned(&self) {
        self.segment.control().abandoned_by.store(self.rank as u64 + 1, Relaxed);
        fence(SeqCst);
    }

    /// Fails if what this rank has read from its peers' buffers may have been changed too early.
    pub fn check_not_abandoned(&self, deadline: &Deadline<'_>) -> Result<()> {
        fence(Acquire);
        let word = self.segment.control().abandoned_by.load(Relaxed);
        let Some(peer) = word.checked_sub(1) else { return Ok(()) };
        // That peer is about to abort, and this rank then gets the same error as all others.
        self.wait(deadline, || false, || std::iter::once(peer as usize))
    }

    /// Announces that this rank will launch nothing more, so that a peer that waits for it fails.
    pub fn leave(&self) {
        self.segment.control().left[self.rank].store(1, SeqCst);
        for peer in self.iter() {
            self.wake(peer);
        }
    }
}

impl Drop for Peers {
    fn drop(&mut self) {
        self.leave();
    }
}

/// Adds the CPUs that this thread may run on to the shared mask, or all CPUs if that is unknown.
fn add_own_cpus(control: &Control) {
    let affinity = rustix::thread::sched_getaffinity(None).ok();
    let cpus = (control.cpu_mask.len() * 64).min(CpuSet::MAX_CPU);
    for cpu in 0..cpus {
        if affinity.as_ref().is_none_or(|affinity| affinity.is_set(cpu)) {
            control.cpu_mask[cpu / 64].fetch_or(1 << (cpu % 64), Relaxed);
        }
    }
}
