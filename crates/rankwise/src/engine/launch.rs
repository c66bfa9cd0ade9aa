//! Launches a group's operations, one at a time.
//!
//! An operation takes these steps:
//!
//! 1. [`Communicator::with_validated`] borrows its buffers and checks its arguments.
//! 2. [`Communicator::lock`] waits until earlier operations have been launched. It does not wait
//!    for the device.
//! 3. `recording.rs` enters it in the call log and the flight recorder.
//! 4. On a device, `LaunchGuard::enqueue` orders its stream, and records an event after the next step.
//! 5. `LaunchGuard::call_backend` hands it to the backend, through a [`Composer`].
//! 6. `LaunchGuard::finish` records the return. An error from step 4 on fails the group.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::RwLockReadGuard;
use rankwise_backend::__private::{Composer, check_can_run};
use rankwise_backend::{AnyComm, Deadline, Error, ErrorKind, Launch, Op, Result, Stream};

use super::{Communicator, LaunchOutcome, OperationEnd, nan};
use crate::config::timeouts::WATCHDOG_PERIOD;
use crate::op::{Call, Request, ValidatedOp};
use crate::state::{CallError, CallResult};
use crate::util::panic::catch_backend_panic;
use crate::util::sync::MutexGuard;

/// Proof that this thread holds a group's launch lock, and so may call its backend.
pub(crate) struct LaunchGuard<'a> {
    pub(super) comm: &'a Communicator,
    backend_comm: &'a AnyComm,
    _launch_lock: MutexGuard<'a, ()>,
    _replay_lock: Option<RwLockReadGuard<'a, ()>>,
}

/// An operation that has been recorded, and is on its way to the backend.
pub(super) struct RecordedOp<'a> {
    pub call: &'a Call<'a>,
    pub op: &'a Op<'a>,
    pub sequence: u64,
    pub fingerprint: u64,
    pub is_collective: bool,
    /// Whether to record when the backend returns. A second reading of the clock would cost a small call
    /// a tenth of its time, so a small call does that only if it has had to wait.
    pub needs_end_time: AtomicBool,
}

impl Communicator {
    /// Validates and launches an operation that borrows its buffers.
    pub fn run(&self, call: &Call<'_>, request: &mut dyn Request) -> CallResult<()> {
        self.with_validated(call, request, |op| {
            self.note_issued(op);
            self.lock()?.run_borrowed(call, op)
        })
    }

    /// Counts a collective that the application has called or started, and whose arguments are good.
    #[inline]
    pub fn note_issued(&self, validated: &ValidatedOp<'_>) {
        if !matches!(validated.op(), Op::Transfers(_)) {
            // An atomic addition would slow a small call, and threads that race here have no order anyway.
            let count = self.issued_collectives.load(Ordering::Relaxed);
            self.issued_collectives.store(count + 1, Ordering::Relaxed);
        }
    }

    /// Validates `request`, and calls `use_op` while its buffers are borrowed. Bad arguments, and
    /// what the backend cannot do, give an error with the call's name and line, and leave the group usable.
    #[inline]
    pub fn with_validated(
        &self,
        call: &Call<'_>,
        request: &mut dyn Request,
        mut use_op: impl FnMut(&ValidatedOp<'_>) -> CallResult<()>,
    ) -> CallResult<()> {
        // Even borrowing a buffer may call the driver, which a forked child must not.
        self.state.check_not_inherited()?;
        let mut was_used = false;
        let mut use_error = None;
        let borrow_result = request.with_validated(&self.rank_info, &mut |op| {
            check_can_run(&self.context.backend_info, op.op())?;
            was_used = true;
            let result = match call.label_hash() {
                None => use_op(op),
                Some(label_hash) => op.with_label_hash(label_hash, &mut use_op),
            };
            if let Err(error) = result {
                use_error = Some(error);
            }
            Ok(())
        });
        if let Some(error) = use_error {
            return Err(error);
        }
        match borrow_result {
            Ok(()) => Ok(()),
            // A buffer's `with_raw` can fail after `use_op`, as when it cannot record an event of its own.
            // That does not fail the group.
            Err(error) if was_used => Err(error.into()),
            Err(error) => {
                // The group's own failure is why its registered buffers are refused.
                self.state.check_not_ended()?;
                Err(call.add_context(request.method(), error).into())
            }
        }
    }

    /// Waits until all operations that were issued before have been launched, and takes the launch
    /// lock. Fails if the group is unusable.
    // Unless these are inlined, copying the guard costs a small call a twentieth of its time.
    #[inline(always)]
    pub fn lock(&self) -> CallResult<LaunchGuard<'_>> {
        self.state.check_not_ended()?;
        self.host_queue.drain(&self.state);
        self.lock_from_host_queue()
    }

    /// Like [`lock`](Self::lock), for a task of the host queue, which is next in order already.
    #[inline(always)]
    pub fn lock_from_host_queue(&self) -> CallResult<LaunchGuard<'_>> {
        self.take_launch_lock(self.block_replays()?)
    }

    /// Takes the launch lock of a host group, unless that would block or fail.
    #[inline]
    pub(super) fn try_lock_on_host(&self) -> Option<LaunchGuard<'_>> {
        let launch_lock = self.launch_lock.try_lock()?;
        if !self.host_queue.is_idle() || self.state.has_ended() {
            return None;
        }
        let backend_comm = self.backend_comm.get()?;
        Some(LaunchGuard {
            comm: self,
            backend_comm,
            _launch_lock: launch_lock,
            _replay_lock: None,
        })
    }

    /// Waits for another thread's replay to end, and keeps new ones from starting. No guard is needed
    /// on the host, or inside a replay of this thread.
    #[inline(always)]
    fn block_replays(&self) -> CallResult<Option<RwLockReadGuard<'_, ()>>> {
        let Some(queue) = &self.device_queue else { return Ok(None) };
        let lock = &queue.order().replay_lock;
        if let Some(guard) = lock.try_read_recursive() {
            return Ok(Some(guard));
        }
        if queue.order().is_replaying_on_this_thread() {
            return Ok(None);
        }
        self.wait_for_replay_lock(|pause| lock.try_read_recursive_for(pause)).map(Some)
    }

    /// A replay runs the application's code, which the watchdog does not time. So this wait looks for
    /// an abort and enforces the job's timeout itself.
    #[cold]
    pub(super) fn wait_for_replay_lock<G>(
        &self,
        try_lock: impl Fn(Duration) -> Option<G>,
    ) -> CallResult<G> {
        let timeout = self.state.job.settings.timeout;
        let deadline = Deadline::new(Some(timeout));
        loop {
            self.check_usable()?;
            if let Some(guard) = try_lock(WATCHDOG_PERIOD) {
                return Ok(guard);
            }
            if let Err(error) = deadline.check() {
                let activity = "a wait for another thread's launch or replay";
                return Err(self.fail_during(activity, error));
            }
        }
    }

    #[inline(always)]
    fn take_launch_lock<'a>(
        &'a self,
        replay_lock: Option<RwLockReadGuard<'a, ()>>,
    ) -> CallResult<LaunchGuard<'a>> {
        let launch_lock = self.launch_lock.lock();
        self.check_usable()?;
        let Some(backend_comm) = self.backend_comm.get() else {
            return Err(Error::new(ErrorKind::Backend, "the group never connected").into());
        };
        Ok(LaunchGuard {
            comm: self,
            backend_comm,
            _launch_lock: launch_lock,
            _replay_lock: replay_lock,
        })
    }

    /// Waits until all operations that were issued before are complete. Other threads may go on
    /// launching meanwhile.
    pub fn synchronize(&self) -> CallResult<()> {
        self.state.check_not_ended()?;
        self.host_queue.drain(&self.state);
        // Nothing is launched here, so another thread's replay need not be waited for.
        let guard = self.take_launch_lock(None)?;
        let latest_end = self.latest_end();
        drop(guard);
        self.wait_for_latest(latest_end)
    }
}

impl<'a> LaunchGuard<'a> {
    /// For the backend's `split` and `shrink`, which may not overlap with a launch either.
    pub fn backend_comm(&self) -> &'a AnyComm {
        self.backend_comm
    }

    /// Waits until the device has completed all that was launched.
    pub fn synchronize(&self) -> CallResult<()> {
        self.comm.wait_for_latest(self.comm.latest_end())
    }

    /// Gives the group a launch order of its own.
    pub fn leave_shared_order(&self) {
        if let Some(queue) = &self.comm.device_queue {
            queue.leave_shared_order();
        }
    }

    /// Validates and launches one operation of a call that has several.
    pub fn run(&self, call: &Call<'_>, request: &mut dyn Request) -> CallResult<()> {
        self.comm.with_validated(call, request, |op| self.run_borrowed(call, op))
    }

    /// Launches an operation whose buffers go back to their owner when this returns.
    #[inline]
    pub fn run_borrowed(&self, call: &Call<'_>, validated: &ValidatedOp<'_>) -> CallResult<()> {
        let op = self.record_validated(call, validated);
        match &self.comm.device_queue {
            None => self.run_on_host(&op),
            Some(queue) if call.options.device.is_capturing() => {
                self.capture(queue, &op, validated)
            }
            Some(queue) => self.enqueue_borrowed(queue, &op, validated),
        }
    }

    /// Launches an operation that owns its buffers, after the work that is now in the `producers`. The
    /// caller must keep the buffers until the end that this returns, even if the launch failed.
    pub fn run_owned(
        &self,
        call: &Call<'_>,
        validated: &ValidatedOp<'_>,
        producers: &[Stream],
    ) -> LaunchOutcome<CallError> {
        let op = self.record_validated(call, validated);
        let Some(queue) = &self.comm.device_queue else {
            return LaunchOutcome { result: self.run_on_host(&op), end: OperationEnd::NotQueued };
        };
        let outcome = self.enqueue(queue, &op, producers, || self.call_backend(&op));
        LaunchOutcome { result: self.finish(&op, outcome.result), end: outcome.end }
    }

    #[inline]
    fn run_on_host(&self, op: &RecordedOp<'_>) -> CallResult<()> {
        let result = self.call_backend(op);
        if result.is_ok() {
            self.comm.state.recorder.mark_completed_on_host(op.sequence);
        }
        self.finish(op, result)
    }

    #[inline]
    pub(super) fn call_backend(&self, op: &RecordedOp<'_>) -> Result<()> {
        if self.comm.has_launch_checks { self.dispatch_with_checks(op) } else { self.dispatch(op) }
    }

    #[cold]
    fn dispatch_with_checks(&self, op: &RecordedOp<'_>) -> Result<()> {
        let settings = &self.comm.state.job.settings;
        let device = &op.call.options.device;
        if settings.check_nan && !device.is_capturing() {
            // SAFETY: the inputs must be valid, aligned and written. They come from a `ValidatedOp`,
            // and `enqueue` has ordered the stream after their producers.
            unsafe { nan::check(op.op, self.comm.rank_info.rank, device) }?;
        }
        if !settings.strict {
            return self.dispatch(op);
        }
        // A peer may match one transfer of a batch only after another has completed. So a batch is
        // compared after its launch, and everything else before.
        if matches!(op.op, Op::Transfers([_, _, ..])) {
            self.dispatch(op)?;
            self.wait_until_verified()
        } else {
            self.wait_until_verified()?;
            self.dispatch(op)
        }
    }

    fn wait_until_verified(&self) -> Result<()> {
        if self.comm.state.wait_until_verified()? {
            return Ok(());
        }
        let message = "strict mode needs the store, whose host has finished; keep rank 0 until the \
                       end, or use a launcher";
        Err(Error::new(ErrorKind::Store, message))
    }

    #[inline]
    fn dispatch(&self, op: &RecordedOp<'_>) -> Result<()> {
        let comm = self.comm;
        // A backend that waits on the host, such as `shm`, polls this and gives up once the group has
        // failed. So being polled also shows that the call has had to wait.
        let needs_end_time = &op.needs_end_time;
        let interrupt = || {
            needs_end_time.store(true, Ordering::Relaxed);
            comm.state.fail_if_interrupted();
            comm.state.check_not_ended_unexplained()
        };
        let options = op.call.options;
        let deadline = Deadline::new(options.timeout).or_when(&interrupt);
        let stream = options.device.stream();
        let mut launch = Launch::new(op.op, op.sequence, op.fingerprint, &deadline, stream);
        launch.premul_factor = Some(options.premul_factor);
        launch.site = op.call.site();
        let composer = Composer {
            backend: &comm.context.backend,
            info: &comm.context.backend_info,
            comm: self.backend_comm,
            rank: comm.rank_info.rank,
            size: comm.rank_info.size,
            device: options.device.runtime().map(Arc::as_ref),
            launch: &launch,
        };
        // SAFETY: the operation comes from a `ValidatedOp`, so it keeps the rules of `Op`. This guard
        // excludes other launches, and was given out only because the group was not destroyed. On a
        // device the callers have ordered the stream, and keep the buffers until the operation's end.
        catch_backend_panic(|| unsafe { composer.run() })
    }

    #[inline]
    pub(super) fn finish(&self, op: &RecordedOp<'_>, result: Result<()>) -> CallResult<()> {
        let state = &self.comm.state;
        state.recorder.mark_returned(op.sequence, op.needs_end_time.load(Ordering::Relaxed));
        let Err(error) = result else { return Ok(()) };
        // If another group's failure has made this one unusable, that is the better explanation.
        self.comm.check_usable()?;
        if error.kind() == ErrorKind::Mismatch && op.is_collective {
            state.wait_for_other_ranks_calls(op.op.kind());
        }
        Err(self.comm.fail_operation(op.sequence, error))
    }
}
