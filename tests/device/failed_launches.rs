//! A launch that fails may have queued work already. Its buffers must outlive that work.

use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use rankwise::cudarc::driver::CudaContext;
use rankwise::{
    Buffer, BufferMut, CommBackend, Device, DeviceBuffer, DeviceId, Error, ErrorKind, Memory, Nccl,
    ProcessGroup, ReduceOp, Result, Stream,
};
use rankwise_sim_accelerator::{Sim, SimDevice};
use rankwise_tests::{Ranks, assert_error, within_deadline};

use crate::cuda_streams::Copier;
use crate::hooked::Hooked;

/// Long enough for the failure to reach the caller while the kernel is still running.
const KERNEL_TIME: Duration = Duration::from_millis(300);

#[derive(Debug, PartialEq)]
enum Happened {
    KernelEnded,
    BufferFreed,
}

#[derive(Clone, Copy)]
enum Failure {
    /// The backend queues its kernel, and then returns an error.
    OfTheLaunch,
    /// The launch succeeds, but the event after it cannot be recorded.
    OfTheEvent,
}

fn injected() -> Error {
    Error::new(ErrorKind::Device, "an injected failure")
}

fn queue_slow_kernel(stream: Stream, log: &Sender<Happened>) -> Result<()> {
    let log = log.clone();
    SimDevice(DeviceId::new("sim", 0)).enqueue(stream, move || {
        std::thread::sleep(KERNEL_TIME);
        // The test may be over by now.
        let _ = log.send(Happened::KernelEnded);
    })
}

fn failing_group(failure: Failure, log: &Sender<Happened>) -> ProcessGroup<Hooked<Sim>> {
    let log = log.clone();
    let backend = Hooked::new(Sim).after_launch(move |stream| {
        queue_slow_kernel(stream, &log)?;
        match failure {
            Failure::OfTheLaunch => return Err(injected()),
            Failure::OfTheEvent => SimDevice::before_next_record(|| Err(injected())),
        }
        Ok(())
    });
    backend.into_group()
}

/// A buffer on a stream of its own, which logs its free in the order of that stream.
struct LoggingBuffer {
    buffer: DeviceBuffer,
    owner: Device,
    log: Sender<Happened>,
}

impl LoggingBuffer {
    fn new(device: &Device, log: &Sender<Happened>) -> Self {
        let owner = device.with_new_stream().unwrap();
        let buffer = DeviceBuffer::from_slice(&owner, &[1_u32; 4]).unwrap();
        Self { buffer, owner, log: log.clone() }
    }
}

impl Drop for LoggingBuffer {
    fn drop(&mut self) {
        let log = self.log.clone();
        let free = move || drop(log.send(Happened::BufferFreed));
        SimDevice(self.owner.id()).enqueue(self.owner.stream(), free).unwrap();
    }
}

// SAFETY: the memory is that of the `DeviceBuffer`, which this type owns and never touches.
unsafe impl Buffer for LoggingBuffer {
    fn with_raw<R>(&self, access: impl FnOnce(Memory) -> Result<R>) -> Result<R> {
        self.buffer.with_raw(access)
    }
}

// SAFETY: the `DeviceBuffer` is borrowed exclusively, so nothing else reads it.
unsafe impl BufferMut for LoggingBuffer {
    fn with_raw_mut<R>(&mut self, access: impl FnOnce(Memory) -> Result<R>) -> Result<R> {
        self.buffer.with_raw_mut(access)
    }
}

fn assert_kernel_ends_first(
    failure: Failure,
    call: fn(&ProcessGroup<Hooked<Sim>>, LoggingBuffer) -> Result<()>,
) {
    within_deadline(move || {
        let (log, happened) = mpsc::channel();
        let group = failing_group(failure, &log);
        let result = call(&group, LoggingBuffer::new(group.device(), &log));
        assert_error(result, ErrorKind::Device, "an injected failure");
        drop(group);
        assert_eq!(happened.recv(), Ok(Happened::KernelEnded));
    });
}

fn borrowing(group: &ProcessGroup<Hooked<Sim>>, mut buffer: LoggingBuffer) -> Result<()> {
    group.all_reduce(&mut buffer, ReduceOp::Sum)
}

fn started(group: &ProcessGroup<Hooked<Sim>>, buffer: LoggingBuffer) -> Result<()> {
    group.start().all_reduce(buffer, ReduceOp::Sum)?.wait().map(drop)
}

#[test]
fn a_borrowed_buffer_outlives_the_work_of_a_launch_that_failed() {
    assert_kernel_ends_first(Failure::OfTheLaunch, borrowing);
}

#[test]
fn a_borrowed_buffer_outlives_work_whose_event_could_not_be_recorded() {
    assert_kernel_ends_first(Failure::OfTheEvent, borrowing);
}

#[test]
fn an_owned_buffer_outlives_the_work_of_a_launch_that_failed() {
    assert_kernel_ends_first(Failure::OfTheLaunch, started);
}

#[test]
fn an_owned_buffer_outlives_work_whose_event_could_not_be_recorded() {
    assert_kernel_ends_first(Failure::OfTheEvent, started);
}

/// Queues a slow kernel in the stream of `device`, and makes the next record of an event fail.
fn queue_kernel_without_event(device: &Device, log: &Sender<Happened>) -> Result<()> {
    queue_slow_kernel(device.stream(), log)?;
    SimDevice::before_next_record(|| Err(injected()));
    Ok(())
}

#[test]
fn a_buffer_outlives_a_read_on_another_stream_whose_event_could_not_be_recorded() {
    let (log, happened) = mpsc::channel();
    let device = Device::for_backend(&Sim, 0).unwrap().with_new_stream().unwrap();
    let buffer = LoggingBuffer::new(&device, &log);
    let result = device.reading(&buffer, |_| queue_kernel_without_event(&device, &log));
    assert_error(result, ErrorKind::Device, "an injected failure");
    drop(buffer);
    assert_eq!(happened.recv(), Ok(Happened::KernelEnded));
}

#[test]
fn a_device_buffer_is_not_freed_after_a_use_whose_event_could_not_be_recorded() {
    let (log, _happened) = mpsc::channel();
    let owner = Device::for_backend(&Sim, 0).unwrap();
    let device = owner.with_new_stream().unwrap();
    let buffer = DeviceBuffer::from_slice(&owner, &[1_u32; 4]).unwrap();
    let mut address = 0;
    let result = buffer.use_on(&device, |raw| {
        address = raw.ptr().addr();
        queue_kernel_without_event(&device, &log)
    });
    assert_error(result, ErrorKind::Device, "an injected failure");
    drop(buffer);
    assert!(SimDevice::is_allocated(address));
}

#[test]
#[ignore = "needs a GPU"]
fn on_nccl_a_buffers_own_stream_waits_for_the_work_of_a_launch_that_failed() {
    Ranks::sharing_a_gpu(&[1]).run(|| {
        let context = CudaContext::new(0).unwrap();
        // SAFETY: without cudarc's events, the caller must order a slice's uses across streams. The
        // group does that for the operation, and the rest of the test synchronises.
        unsafe { context.disable_event_tracking() };
        let group_stream = context.new_stream().unwrap();
        let owner_stream = context.new_stream().unwrap();
        let backend =
            Hooked::new(Nccl::open(None).unwrap()).after_launch(|_: Stream| Err(injected()));
        let device = Device::cuda_stream(&group_stream).unwrap();
        let group = ProcessGroup::builder(device).build_with(backend).unwrap();

        let copier = Copier::new(&context);
        let input = owner_stream.clone_htod(&[7_u32; 8]).unwrap();
        let mut output = owner_stream.alloc_zeros::<u32>(8).unwrap();
        let mut unrelated = owner_stream.alloc_zeros::<u32>(8).unwrap();
        context.synchronize().unwrap();
        // NCCL's abort may wait for the stream, so the delay has to outlast that wait too.
        copier.copy(&group_stream, &mut unrelated, &input, 10 * KERNEL_TIME);

        let result = group.all_reduce_into(&input, &mut output, ReduceOp::Sum);
        assert_error(result, ErrorKind::Device, "an injected failure");
        // A free would be queued here. If this read can overtake the operation, so could that.
        assert_eq!(owner_stream.clone_dtoh(&output).unwrap(), [7; 8]);
    });
}
