//! The group's use of streams and events, on the simulated accelerator.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Barrier, mpsc};
use std::time::Duration;

use rankwise::{
    Buffer, BufferMut, CommBackend, Device, DeviceBuffer, ErrorKind, Memory, ProcessGroup,
    ReduceOp, Result,
};
use rankwise_conformance::Suite;
use rankwise_sim_accelerator::{PER_THREAD, Sim, SimDevice};
use rankwise_tests::{assert_error, threads};

#[test]
fn a_device_backend_with_only_reductions_and_transfers_conforms() {
    for ranks in [1, 3] {
        let report = Suite::new(Sim).run_threads(ranks).unwrap();
        assert!(report.is_success(), "{report}");
    }
}

/// Keeps the stream of `device` busy for 50 ms.
pub fn delay(device: &Device) {
    let pause = || std::thread::sleep(Duration::from_millis(50));
    SimDevice(device.id()).enqueue(device.stream(), pause).unwrap();
}

/// A buffer that holds `value` only once the stream of `device` has got through a delay.
pub fn produce_slowly(device: &Device, value: u32) -> DeviceBuffer {
    delay(device);
    DeviceBuffer::from_slice(device, &[value; 4]).unwrap()
}

#[test]
fn an_operation_comes_between_its_buffers_producer_and_consumer() {
    threads(Sim, 2, |group| {
        let owner_stream = group.device().with_new_stream().unwrap();
        let mut buffer = produce_slowly(&owner_stream, 1);
        group.all_reduce(&mut buffer, ReduceOp::Sum).unwrap();
        assert_eq!(buffer.to_vec::<u32>().unwrap(), [2; 4]);

        delay(group.device());
        group.all_reduce(&mut buffer, ReduceOp::Sum).unwrap();
        assert_eq!(buffer.to_vec::<u32>().unwrap(), [4; 4]);

        let work =
            group.start().all_reduce(produce_slowly(&owner_stream, 3), ReduceOp::Sum).unwrap();
        assert_eq!(work.stream_wait(group.device()).unwrap().to_vec::<u32>().unwrap(), [6; 4]);

        delay(group.device());
        let work = group.start().all_reduce(buffer, ReduceOp::Sum).unwrap();
        assert_eq!(work.stream_wait(group.device()).unwrap().to_vec::<u32>().unwrap(), [8; 4]);
    });
}

#[test]
fn a_link_that_is_still_connecting_waits_for_the_producer() {
    threads(Sim, 2, |group| {
        let owner_stream = group.device().with_new_stream().unwrap();
        let link = group.link(1 - group.rank()).unwrap();
        drop(link.start().send(produce_slowly(&owner_stream, 7)).unwrap());
        link.send(&produce_slowly(&owner_stream, 8)).unwrap();
        for value in [7, 8] {
            let mut buffer = DeviceBuffer::from_slice(&owner_stream, &[0_u32; 4]).unwrap();
            link.recv(&mut buffer).unwrap();
            assert_eq!(buffer.to_vec::<u32>().unwrap(), [value; 4]);
        }
        group.destroy().unwrap();
    });
}

/// Rank 0's receive depends on its own send, which waits for rank 1 to make its end.
#[test]
fn a_receive_blocks_its_caller_while_a_send_waits_for_its_link() {
    let is_linking = AtomicBool::new(false);
    threads(Sim, 3, move |group| {
        let rank = group.rank();
        let mut token = DeviceBuffer::from_slice(group.device(), &[rank as u32; 4]).unwrap();
        if rank == 1 {
            std::thread::sleep(Duration::from_millis(300));
            is_linking.store(true, Ordering::SeqCst);
        }
        let [previous, next] = [2, 1].map(|step| group.link((rank + step) % 3).unwrap());
        if rank == 0 {
            next.send(&token).unwrap();
            previous.recv(&mut token).unwrap();
            assert!(is_linking.load(Ordering::SeqCst));
        } else {
            previous.recv(&mut token).unwrap();
            next.send(&token).unwrap();
        }
        assert_eq!(token.to_vec::<u32>().unwrap(), [0; 4]);
        group.destroy().unwrap();
    });
}

/// Makes two all-reduces, each from a thread of its own and on the stream that `stream_for_call` gives.
/// On rank 0 the first one's stream is delayed, so only the group keeps the second from overtaking it.
fn assert_calls_keep_their_order(stream_for_call: fn(&ProcessGroup<Sim>) -> Device) {
    threads(Sim, 2, move |group| {
        let call = |value: u32| {
            let device = stream_for_call(&group);
            let mut buffer = DeviceBuffer::from_slice(group.device(), &[value; 4]).unwrap();
            if group.rank() == 0 && value == 1 {
                delay(&device);
            }
            // This waits for the upload, since the group will not wait for the buffer's owner stream.
            buffer.to_vec::<u32>().unwrap();
            let mut on_stream = WithOwnerStream { buffer: &mut buffer, owner: &device };
            group.with_stream(&device).unwrap().all_reduce(&mut on_stream, ReduceOp::Sum).unwrap();
            buffer
        };
        let buffers = [1, 10]
            .map(|value| std::thread::scope(|scope| scope.spawn(|| call(value)).join().unwrap()));
        group.synchronize().unwrap();
        assert_eq!(buffers.map(|buffer| buffer.to_vec::<u32>().unwrap()[0]), [2, 20]);
    });
}

/// A buffer that reports another owner stream than its real one. The real one is the same for both
/// calls, and would order them by itself.
struct WithOwnerStream<'a> {
    buffer: &'a mut DeviceBuffer,
    owner: &'a Device,
}

// SAFETY: the memory is that of a live `DeviceBuffer`. Its real stream no longer protects it, so the
// test neither reads nor frees it until the group has been synchronised.
unsafe impl Buffer for WithOwnerStream<'_> {
    fn with_raw<R>(&self, access: impl FnOnce(Memory) -> Result<R>) -> Result<R> {
        self.buffer.with_raw(|memory| access(memory.with_stream(self.owner.stream())))
    }
}

// SAFETY: the `DeviceBuffer` is writable and borrowed exclusively, so nothing else accesses it.
unsafe impl BufferMut for WithOwnerStream<'_> {
    fn with_raw_mut<R>(&mut self, access: impl FnOnce(Memory) -> Result<R>) -> Result<R> {
        self.with_raw(access)
    }
}

#[test]
fn calls_on_different_streams_keep_their_order() {
    assert_calls_keep_their_order(|group| group.device().with_new_stream().unwrap());
}

#[test]
fn calls_on_per_thread_streams_keep_their_order() {
    assert_calls_keep_their_order(|group| {
        let runtime = Sim.device(group.rank()).unwrap().unwrap();
        // SAFETY: every simulated runtime has a per-thread stream that is never destroyed, so the
        // stream needs no owner.
        unsafe { Device::with_owned_stream(runtime, PER_THREAD, ()) }
    });
}

#[test]
fn a_buffer_on_a_per_thread_stream_can_change_threads() {
    let runtime = Sim.device(0).unwrap().unwrap();
    // SAFETY: every simulated runtime has a per-thread stream that is never destroyed, so the
    // stream needs no owner.
    let device = unsafe { Device::with_owned_stream(runtime, PER_THREAD, ()) };
    let buffer = std::thread::spawn(move || produce_slowly(&device, 9)).join().unwrap();
    assert_eq!(buffer.to_vec::<u32>().unwrap(), [9; 4]);
}

/// A buffer that disconnects a channel when it is dropped.
struct NotifyOnDrop {
    buffer: DeviceBuffer,
    _sender: mpsc::Sender<()>,
}

// SAFETY: the memory is that of the `DeviceBuffer`, which this type owns and never touches.
unsafe impl Buffer for NotifyOnDrop {
    fn with_raw<R>(&self, access: impl FnOnce(Memory) -> Result<R>) -> Result<R> {
        self.buffer.with_raw(access)
    }
}

#[test]
fn dropped_work_keeps_its_buffer_until_the_device_is_done() {
    let dropped = Arc::new(Barrier::new(2));
    threads(Sim, 2, move |group| {
        let mut buffer =
            DeviceBuffer::from_slice(group.device(), &[5 - group.rank() as u8]).unwrap();
        if group.rank() == 1 {
            dropped.wait();
            group.recv(&mut buffer, 0).unwrap();
            assert_eq!(buffer.to_vec::<u8>().unwrap(), [5]);
            return;
        }
        let (alive, freed) = mpsc::channel();
        drop(group.start().send(NotifyOnDrop { buffer, _sender: alive }, 1).unwrap());
        let while_stuck = freed.recv_timeout(Duration::from_millis(200));
        dropped.wait();
        assert_eq!(while_stuck, Err(mpsc::RecvTimeoutError::Timeout));
        group.synchronize().unwrap();
        assert_eq!(freed.try_recv(), Err(mpsc::TryRecvError::Disconnected));
    });
}

#[test]
fn queued_work_that_no_peer_matches_times_out_though_its_stream_drains() {
    let is_over = Arc::new(AtomicBool::new(false));
    threads(Sim, 2, move |group| {
        if group.rank() == 1 {
            while !is_over.load(Ordering::Relaxed) {
                std::thread::sleep(Duration::from_millis(10));
            }
            return;
        }
        let with_short_timeout = group.with_timeout(Duration::from_millis(100));
        let mut buffer = DeviceBuffer::from_slice(group.device(), &[1_u8]).unwrap();
        with_short_timeout.all_reduce(&mut buffer, ReduceOp::Max).unwrap();
        let work = with_short_timeout.start().barrier().unwrap();
        buffer.to_vec::<u8>().unwrap();
        is_over.store(true, Ordering::Relaxed);
        let error = assert_error(group.check(), ErrorKind::Timeout, "stream_order.rs");
        assert_eq!(work.wait(), Err(error));
    });
}
