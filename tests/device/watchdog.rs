//! One watchdog thread serves all of a process's groups, so nothing may hold it up.

use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;

use rankwise::{
    Buffer, BufferMut, Device, DeviceBuffer, DeviceId, ErrorKind, Memory, ProcessGroup, ReduceOp,
    Result, Work,
};
use rankwise_sim_accelerator::{Sim, SimDevice};
use rankwise_tests::{Ranks, assert_error, block_on, wait_until, within_deadline};
use rustix::process::{Pid, WaitOptions, waitpid};

use crate::hooked::Hooked;

const WATCHDOG_THREAD: &str = "rankwise-watch";
const SHORT_TIMEOUT: Duration = Duration::from_millis(100);

/// It is set once, and any thread can wait for that.
type Flag = Arc<OnceLock<()>>;

fn thread_name() -> String {
    std::thread::current().name().unwrap_or_default().to_owned()
}

/// A group whose operations stay on the device until it is aborted, which sets `is_aborted`.
fn group_that_gets_stuck(is_aborted: &Flag) -> ProcessGroup<Hooked<Sim>> {
    let for_kernels = Arc::clone(is_aborted);
    let for_abort = Arc::clone(is_aborted);
    let backend = Hooked::new(Sim)
        .after_launch(move |stream| {
            let is_aborted = Arc::clone(&for_kernels);
            SimDevice(DeviceId::new("sim", 0)).enqueue(stream, move || *is_aborted.wait())
        })
        .before_abort(move || *for_abort.get_or_init(|| ()));
    backend.into_group().with_timeout(SHORT_TIMEOUT)
}

fn start_sum(group: &ProcessGroup<Hooked<Sim>>) -> Work<DeviceBuffer> {
    let buffer = DeviceBuffer::from_slice(group.device(), &[1_u32]).unwrap();
    group.start().all_reduce(buffer, ReduceOp::Sum).unwrap()
}

#[test]
fn a_timeout_fires_while_a_continuation_is_blocked_in_the_driver() {
    // A watchdog that did get stuck would stall the other tests of this process.
    Ranks::processes(&[1]).run(|| {
        let is_aborted = Flag::default();
        let group = group_that_gets_stuck(&is_aborted);
        let work = start_sum(&group).then(move |_, _| {
            // A driver blocks like this when the stream is full, until the stuck kernel ends.
            SimDevice::before_next_record(move || {
                is_aborted.wait();
                Ok(())
            });
            Ok(())
        });
        assert_error(work.wait(), ErrorKind::Timeout, "all_reduce");
    });
}

#[test]
fn a_future_fails_when_its_continuation_is_stuck_in_a_failed_group() {
    within_deadline(|| {
        let group = Hooked::new(Sim).into_group();
        let is_released = Flag::default();
        let for_kernel = Arc::clone(&is_released);
        let work = start_sum(&group).then(|_, device| {
            SimDevice(device.id()).enqueue(device.stream(), move || *for_kernel.wait())
        });
        group.synchronize().unwrap();
        group.abort("on purpose");
        assert_error(block_on(work), ErrorKind::Aborted, "on purpose");
        is_released.set(()).unwrap();
    });
}

#[test]
fn a_forked_childs_own_groups_are_held_to_their_timeouts() {
    Ranks::processes(&[1]).run(|| {
        let parents_group = ProcessGroup::builder(Device::host()).build().unwrap();
        // The group's threads get to their idle waits, so that the child inherits no lock of theirs.
        std::thread::sleep(Duration::from_millis(500));
        // SAFETY: the child has only this thread, so it must not rely on what other threads held. It
        // uses only a group of its own, and leaves through `_exit`.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let times_out = std::panic::catch_unwind(|| {
                within_deadline(|| {
                    let group = group_that_gets_stuck(&Flag::default());
                    assert_error(start_sum(&group).wait(), ErrorKind::Timeout, "all_reduce");
                });
            });
            // SAFETY: `_exit` has no preconditions. It skips the handlers that belong to the parent.
            unsafe { libc::_exit(times_out.is_err().into()) };
        }
        let (_, status) = waitpid(Pid::from_raw(child), WaitOptions::empty()).unwrap().unwrap();
        assert_eq!(status.exit_status(), Some(0));
        parents_group.destroy().unwrap();
    });
}

/// A buffer that reports the thread on which it is dropped.
struct ReportingBuffer {
    buffer: DeviceBuffer,
    dropped_on: mpsc::Sender<String>,
}

impl Drop for ReportingBuffer {
    fn drop(&mut self) {
        self.dropped_on.send(thread_name()).unwrap();
    }
}

// SAFETY: the memory is that of the `DeviceBuffer`, which this type owns and never touches.
unsafe impl Buffer for ReportingBuffer {
    fn with_raw<R>(&self, access: impl FnOnce(Memory) -> Result<R>) -> Result<R> {
        self.buffer.with_raw(access)
    }
}

// SAFETY: the `DeviceBuffer` is borrowed exclusively, so nothing else reads it.
unsafe impl BufferMut for ReportingBuffer {
    fn with_raw_mut<R>(&mut self, access: impl FnOnce(Memory) -> Result<R>) -> Result<R> {
        self.buffer.with_raw_mut(access)
    }
}

#[test]
fn a_group_that_is_dropped_while_the_watchdog_checks_it_is_not_freed_there() {
    // The test holds the watchdog up, which would stall the other tests of this process.
    Ranks::processes(&[1]).run(|| {
        let is_checking = Flag::default();
        let for_watchdog = Arc::clone(&is_checking);
        let backend = Hooked::new(Sim).before_health(move || {
            if thread_name() == WATCHDOG_THREAD && for_watchdog.set(()).is_ok() {
                std::thread::sleep(Duration::from_secs(1));
            }
        });
        let group = backend.into_group();
        wait_until(|| is_checking.get().is_some());

        let (dropped_on, thread) = mpsc::channel();
        let buffer = DeviceBuffer::from_slice(group.device(), &[1_u32]).unwrap();
        let mut work = group
            .start()
            .all_reduce(ReportingBuffer { buffer, dropped_on }, ReduceOp::Sum)
            .unwrap();
        assert_eq!(work.wait_for(Duration::MAX), Ok(true));
        // A failed group keeps the buffers of dropped work until it is freed itself.
        group.abort("on purpose");
        drop(work);
        drop(group);
        assert_ne!(thread.recv().unwrap(), WATCHDOG_THREAD);
    });
}
