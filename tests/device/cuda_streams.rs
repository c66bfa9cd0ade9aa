//! The order of kernels around operations, on real NCCL ranks.

use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::{
    CudaContext, CudaFunction, CudaSlice, CudaStream, LaunchConfig, PushKernelArg,
};
use rankwise::ReduceOp::Sum;
use rankwise::{
    CommBackend, Device, DeviceId, Env, Nccl, ProcessGroup, RecvFrom, Result, SendTo, Stream, Work,
};
use rankwise_backend::{DeviceRuntime, Event};
use rankwise_tests::{Ranks, block_on};

const LEN: usize = 8;
const SLOW: Duration = Duration::from_millis(12);

/// A kernel that spins for `delay` nanoseconds, and then does `to[thread] = from[thread]`.
const COPY_PTX: &str = "
.version 6.0
.target sm_60
.address_size 64
.visible .entry copy(.param .u64 to, .param .u64 from, .param .u64 delay) {
  .reg .u64 target, source, end, now, at; .reg .u32 word; .reg .pred is_early;
  ld.param.u64 target, [to]; ld.param.u64 source, [from]; ld.param.u64 end, [delay];
  mov.u64 now, %globaltimer; add.u64 end, end, now;
spin:
  mov.u64 now, %globaltimer; setp.lt.u64 is_early, now, end; @is_early bra spin;
  mov.u32 word, %tid.x; mul.wide.u32 at, word, 4;
  add.u64 target, target, at; add.u64 source, source, at;
  ld.volatile.u32 word, [source]; st.u32 [target], word;
}";

type Slice = CudaSlice<u32>;

/// The loaded kernel of [`COPY_PTX`].
#[derive(Clone)]
pub struct Copier(CudaFunction);

impl Copier {
    pub fn new(context: &Arc<CudaContext>) -> Self {
        let module = context.load_module(cudarc::nvrtc::Ptx::from_src(COPY_PTX)).unwrap();
        Self(module.load_function("copy").unwrap())
    }

    pub fn copy(&self, stream: &CudaStream, to: &mut Slice, from: &Slice, delay: Duration) {
        let config = LaunchConfig {
            grid_dim: (1, 1, 1),
            block_dim: (to.len().min(from.len()) as u32, 1, 1),
            shared_mem_bytes: 0,
        };
        // SAFETY: the kernel takes two pointers and a `u64`, in this order. Each thread accesses one
        // element of each slice, and there are no more threads than the shorter slice has elements.
        unsafe {
            stream
                .launch_builder(&self.0)
                .arg(to)
                .arg(from)
                .arg(&(delay.as_nanos() as u64))
                .launch(config)
        }
        .unwrap();
    }
}

/// An operation's buffers, once it has given them back.
struct Buffers {
    /// The buffer that holds the result.
    written: Slice,
    _other: Slice,
}

/// One operation under test.
#[derive(Clone, Copy)]
struct Operation {
    /// The source text of the call.
    name: &'static str,
    /// Starts the operation on an input and a spare buffer.
    start: fn(&ProcessGroup, Slice, Slice) -> Result<Work<Buffers>>,
}

impl Operation {
    /// A gather of two ranks has an input of half the length.
    fn input_len(&self) -> usize {
        if self.is_out_of_place("gather") { LEN / 2 } else { LEN }
    }

    /// A scatter to two ranks has an output of half the length.
    fn spare_len(&self) -> usize {
        if self.is_out_of_place("scatter") { LEN / 2 } else { LEN }
    }

    fn is_out_of_place(&self, family: &str) -> bool {
        self.name.contains(family) && !self.name.contains("in_place")
    }
}

/// Makes an [`Operation`] of each call. The three lists differ in what their work gives back: the one
/// buffer, the input and the output, or [`Buffers`].
macro_rules! operations {
    (
        |$group:ident, $input:ident, $spare:ident|
        in_place: $($in_place:expr),*;
        out_of_place: $($out_of_place:expr),*;
        other: $($other:expr),*
    ) => {
        vec![
            $(Operation {
                name: stringify!($in_place),
                start: |$group, $input, $spare| {
                    Ok($in_place?.map(|written| Buffers { written, _other: $spare }))
                },
            },)*
            $(Operation {
                name: stringify!($out_of_place),
                start: |$group, $input, $spare| {
                    Ok($out_of_place?.map(|(input, written)| Buffers { written, _other: input }))
                },
            },)*
            $(Operation { name: stringify!($other), start: |$group, $input, $spare| Ok($other) },)*
        ]
    };
}

fn operations() -> Vec<Operation> {
    operations! { |group, input, spare|
        in_place:
            group.start().all_reduce(input, Sum),
            group.start().reduce(input, Sum, 1),
            group.start().broadcast(input, 1),
            group.start().all_gather_in_place(input),
            group.start().reduce_scatter_in_place(input, Sum);
        out_of_place:
            group.start().all_reduce_into(input, spare, Sum),
            group.start().reduce_into(input, spare, Sum, 0),
            group.start().all_gather(input, spare),
            group.start().all_gather_uneven(input, spare, &[4, 4]),
            group.start().reduce_scatter(input, spare, Sum),
            group.start().reduce_scatter_uneven(input, spare, &[4, 4], Sum),
            group.start().all_to_all(input, spare),
            group.start().all_to_all_uneven(input, &[4, 4], spare, &[4, 4]),
            group.start().gather(input, spare, 0),
            group.start().gather_uneven(input, spare, &[4, 4], 1),
            group.start().scatter(input, spare, 0),
            group.start().scatter_uneven(input, spare, &[4, 4], 1);
        other:
            group
                .start()
                .batch((SendTo(input, 1 - group.rank()), RecvFrom(spare, 1 - group.rank())))?
                .map(|(sent, received)| Buffers { written: received.0, _other: sent.0 }),
            match group.rank() {
                0 => group.start().send(input, 1)?.map(|sent| Buffers { written: spare, _other: sent }),
                _ => group.start().recv(spare, 0)?.map(|written| Buffers { written, _other: input }),
            },
            group.start().barrier()?.map(|()| Buffers { written: input, _other: spare })
    }
}

/// How the kernel that reads an operation's result is ordered after that operation.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Consumer {
    /// The host waits for the producer and then for the operation. This needs no event, so it gives
    /// the reference result.
    AfterHostWait,
    /// The kernel is enqueued by a continuation.
    InThen,
    /// The kernel is enqueued on a second stream, after `stream_wait`.
    AfterStreamWait,
}

/// Which threads start an operation and consume its result.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Threads {
    Same,
    /// One new thread starts the operation, and another consumes it.
    Separate,
}

impl Threads {
    fn run<T: Send + 'static, R: Send>(
        self,
        start: impl FnOnce() -> T + Send,
        finish: impl FnOnce(T) -> R + Send,
    ) -> R {
        if self == Self::Same {
            return finish(start());
        }
        std::thread::scope(|scope| {
            // The starting thread stays until the end, because the driver blocks a thread that exits
            // while its per-thread stream is in use.
            let starting_thread = scope.spawn(move || {
                let started = start();
                scope.spawn(|| finish(started)).join()
            });
            starting_thread.join().flatten().unwrap()
        })
    }
}

/// Runs an operation between a slow kernel that produces its input and a kernel that reads its result.
struct Fixture {
    group: ProcessGroup,
    copier: Copier,
    consumer_stream: Arc<CudaStream>,
    producer_delay: Duration,
}

impl Fixture {
    fn own_values(&self) -> Vec<u32> {
        (0..LEN).map(|at| (1 + at + 100 * self.group.rank()) as u32).collect()
    }

    /// What the consumer must see.
    fn reference(&self, stream: &Arc<CudaStream>, operation: Operation) -> Vec<u32> {
        self.run(stream, operation, Consumer::AfterHostWait, Threads::Same)
    }

    /// Runs the producer and the operation on `stream`, and returns what the consumer saw.
    fn run(
        &self,
        stream: &Arc<CudaStream>,
        operation: Operation,
        consumer: Consumer,
        threads: Threads,
    ) -> Vec<u32> {
        let values = self.own_values();
        let source = stream.clone_htod(&values).unwrap();
        let mut seen = stream.alloc_zeros(LEN).unwrap();
        let mut input = stream.alloc_zeros(operation.input_len()).unwrap();
        let spare = stream.alloc_zeros(operation.spare_len()).unwrap();
        stream.synchronize().unwrap();

        let produce_and_start = || {
            if consumer == Consumer::AfterHostWait {
                self.copier.copy(stream, &mut input, &source, Duration::ZERO);
                stream.synchronize().unwrap();
            } else {
                self.copier.copy(stream, &mut input, &source, self.producer_delay);
            }
            let group = self.group.with_stream(&Device::cuda_stream(stream).unwrap()).unwrap();
            (operation.start)(&group, input, spare).unwrap()
        };
        let copier = self.copier.clone();
        // This gives the buffers back, so that they live until the GPU is idle.
        let consume = move |buffers: Buffers, stream: &CudaStream| {
            copier.copy(stream, &mut seen, &buffers.written, Duration::ZERO);
            (seen, buffers)
        };
        threads.run(produce_and_start, |work| {
            let (seen, _buffers) = match consumer {
                Consumer::AfterHostWait => consume(work.wait().unwrap(), &self.consumer_stream),
                Consumer::InThen => {
                    let work = work.then(|buffers, device| {
                        Ok(consume(buffers, device.as_cuda_stream().unwrap()))
                    });
                    block_on(work).unwrap()
                }
                Consumer::AfterStreamWait => {
                    let device = Device::cuda_stream(&self.consumer_stream).unwrap();
                    consume(work.stream_wait(&device).unwrap(), &self.consumer_stream)
                }
            };
            let seen = self.consumer_stream.clone_dtoh(&seen).unwrap();
            self.consumer_stream.context().synchronize().unwrap();
            seen
        })
    }
}

fn world(device: Device) -> ProcessGroup {
    ProcessGroup::builder(device).env(Env::read().unwrap()).build().unwrap()
}

#[test]
#[ignore = "needs a GPU"]
fn every_operation_comes_between_a_slow_producer_and_its_consumers() {
    Ranks::sharing_a_gpu(&[2]).run(|| {
        let context = CudaContext::new(0).unwrap();
        let streams =
            [context.default_stream(), context.per_thread_stream(), context.new_stream().unwrap()];
        let fixture = Fixture {
            group: world(Device::cuda(0).unwrap()),
            producer_delay: SLOW,
            copier: Copier::new(&context),
            consumer_stream: context.new_stream().unwrap(),
        };
        let mut references = Vec::new();
        for operation in operations() {
            references.push(fixture.reference(&streams[2], operation));
        }
        for is_tracked in [true, false] {
            if !is_tracked {
                // SAFETY: without tracking, something else must order a slice's uses across streams.
                // The group's own events do, which is what this test checks.
                unsafe { context.disable_event_tracking() };
            }
            for stream in &streams {
                for (operation, expected) in operations().into_iter().zip(&references) {
                    for threads in [Threads::Same, Threads::Separate] {
                        for consumer in [Consumer::InThen, Consumer::AfterStreamWait] {
                            let seen = fixture.run(stream, operation, consumer, threads);
                            let name = operation.name;
                            assert_eq!(
                                &seen, expected,
                                "{name} {consumer:?} {threads:?} {is_tracked} {stream:?}"
                            );
                        }
                    }
                }
            }
        }
        fixture.group.destroy().unwrap();
    });
}

/// CUDA, except that no stream ever waits for an event.
#[derive(Debug)]
struct WithoutWaits(Arc<dyn DeviceRuntime>);

macro_rules! delegate {
    ([$($safety:tt)?] $name:ident($($arg:ident: $ty:ty),*) -> $returns:ty) => {
        $($safety)? fn $name(&self $(, $arg: $ty)*) -> $returns {
            // SAFETY: the inner runtime made every handle and pointer that the caller has, and its
            // method has the same preconditions as this one.
            $($safety)? { self.0.$name($($arg),*) }
        }
    };
}

// SAFETY: every method but `wait` is the real runtime's. `wait` breaks the trait's promise of order on
// purpose. That gives only wrong integers, since the test frees no buffer until the GPU is idle.
unsafe impl DeviceRuntime for WithoutWaits {
    delegate!([] id() -> DeviceId);
    delegate!([] uuid() -> Result<String>);
    delegate!([] bind() -> Result<()>);
    delegate!([] create_stream() -> Result<Stream>);
    delegate!([] create_event() -> Result<Event>);
    delegate!([unsafe] allocate(bytes: usize, stream: Stream) -> Result<*mut u8>);
    delegate!([unsafe] free(ptr: *mut u8, stream: Stream) -> Result<()>);
    delegate!([unsafe] upload(to: *mut u8, from: &[u8], stream: Stream) -> Result<()>);
    delegate!([unsafe] download(to: &mut [u8], from: *const u8, stream: Stream) -> Result<()>);
    delegate!([unsafe] copy(to: *mut u8, from: *const u8, bytes: usize, stream: Stream) -> Result<()>);
    delegate!([unsafe] destroy_stream(stream: Stream) -> ());
    delegate!([unsafe] destroy_event(event: Event) -> ());
    delegate!([unsafe] record(event: Event, stream: Stream) -> Result<()>);
    delegate!([unsafe] is_done(event: Event) -> Result<bool>);

    unsafe fn wait(&self, _: Stream, _: Event) -> Result<()> {
        Ok(())
    }
}

/// The control for the test above: it shows that the producer is slow enough to expose a missing wait.
#[test]
#[ignore = "needs a GPU"]
fn without_event_waits_every_operation_gives_a_wrong_result() {
    Ranks::sharing_a_gpu(&[2]).run(|| {
        let context = CudaContext::new(0).unwrap();
        // SAFETY: the streams race on purpose. Any bits are a valid `u32`, and `Fixture::run` frees no
        // buffer until the GPU is idle.
        unsafe { context.disable_event_tracking() };
        let stream = context.new_stream().unwrap();
        let cuda = Nccl::open(None).unwrap().device(0).unwrap().unwrap();
        // SAFETY: the stream and the runtime are both of GPU 0's primary context, and the `Arc` that is
        // passed as the owner keeps the stream alive.
        let device = unsafe {
            Device::with_owned_stream(
                Arc::new(WithoutWaits(cuda)),
                Stream(stream.cu_stream().cast()),
                Arc::clone(&stream),
            )
        };
        let fixture = Fixture {
            group: world(device),
            producer_delay: 12 * SLOW,
            copier: Copier::new(&context),
            consumer_stream: context.new_stream().unwrap(),
        };
        for operation in operations() {
            let expected = fixture.reference(&stream, operation);
            for consumer in [Consumer::InThen, Consumer::AfterStreamWait] {
                fixture.group.barrier().unwrap();
                let seen = fixture.run(&stream, operation, consumer, Threads::Same);
                // A rank that receives nothing has nothing to get wrong.
                assert!(
                    seen != expected || expected == [0; LEN] || expected == fixture.own_values(),
                    "{}",
                    operation.name
                );
            }
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_buffer_that_is_dropped_in_flight_does_not_corrupt_the_next_allocation() {
    Ranks::sharing_a_gpu(&[2]).run(|| {
        let context = CudaContext::new(0).unwrap();
        let stream = context.new_stream().unwrap();
        let group = world(Device::cuda_stream(&stream).unwrap());
        group.all_reduce(&mut stream.alloc_zeros::<u32>(LEN).unwrap(), Sum).unwrap();
        for (is_tracked, in_a_continuation) in
            [(true, false), (true, true), (false, false), (false, true)]
        {
            if !is_tracked {
                // SAFETY: without tracking, the caller must order a slice's uses across streams. Each
                // slice is used only on its own stream and by the group, which orders its own work.
                unsafe { context.disable_event_tracking() };
            }
            group.barrier().unwrap();
            std::thread::sleep(Duration::from_millis(100 * group.rank() as u64));
            let work =
                group.start().all_reduce(stream.clone_htod(&[5_u32; LEN]).unwrap(), Sum).unwrap();
            if in_a_continuation {
                drop(work.then(|_, _| Ok(())))
            } else {
                drop(work)
            }
            let next = [(); 4].map(|()| stream.alloc_zeros::<u32>(LEN).unwrap());
            group.synchronize().unwrap();
            for slice in &next {
                assert_eq!(stream.clone_dtoh(slice).unwrap(), [0; LEN]);
            }
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_further_collective_waits_for_the_kernels_of_its_continuation() {
    Ranks::sharing_a_gpu(&[2]).run(|| {
        let context = CudaContext::new(0).unwrap();
        // SAFETY: without tracking, something else must order a slice's uses across streams.
        // The group's own events do, which is what this test checks.
        unsafe { context.disable_event_tracking() };
        let copier = Copier::new(&context);
        let stream = context.new_stream().unwrap();
        let group = world(Device::cuda_stream(&stream).unwrap());
        let [mut sum, threes] = [0, 3].map(|value| stream.clone_htod(&[value; LEN]).unwrap());
        group.all_reduce(&mut sum, Sum).unwrap();
        let own_group = group.clone();
        let own_copier = copier.clone();
        let chain = group.start().barrier().unwrap().and_then(move |(), device| {
            own_copier.copy(device.as_cuda_stream().unwrap(), &mut sum, &threes, 10 * SLOW);
            Ok(own_group.start().all_reduce(sum, Sum)?.map(|sum| (sum, threes)))
        });
        assert_eq!(stream.clone_dtoh(&chain.wait().unwrap().0).unwrap(), [6; LEN]);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn collectives_of_two_groups_do_not_overlap_but_compute_overlaps_them() {
    Ranks::sharing_a_gpu(&[2]).run(|| {
        let context = CudaContext::new(0).unwrap();
        let copier = Copier::new(&context);
        let streams = [(); 2].map(|()| context.new_stream().unwrap());
        let first = world(Device::cuda_stream(&streams[0]).unwrap());
        let second = first
            .subgroup(&[0, 1])
            .unwrap()
            .with_stream(&Device::cuda_stream(&streams[1]).unwrap())
            .unwrap();
        let groups = [first, second];
        let store = Env::read().unwrap().store(rankwise_tests::DEADLINE).unwrap();
        let zeros = |index: usize| streams[index].alloc_zeros::<u32>(LEN).unwrap();
        let start = |index: usize, slice| groups[index].start().all_reduce(slice, Sum).unwrap();
        // NCCL connects each group in its first operation.
        for index in 0..2 {
            start(index, zeros(index)).wait().unwrap();
        }

        for (late, prompt) in [(0, 1), (1, 0), (0, 1)] {
            let mut input = zeros(late);
            copier.copy(&streams[late], &mut input, &zeros(late), 20 * SLOW);
            let mut late_work = start(late, input);
            start(prompt, zeros(prompt)).wait().unwrap();
            assert_eq!(late_work.is_complete(), Ok(true));
        }

        // Rank 1 starts only after a later kernel on rank 0 has run, so that kernel must not wait for
        // the operation or its continuation.
        if groups[0].rank() == 1 {
            store.wait("computed", rankwise_tests::DEADLINE).unwrap().unwrap();
        }
        let work = start(0, zeros(0)).then(|slice, _| Ok(slice));
        copier.copy(&streams[0], &mut zeros(0), &zeros(0), Duration::ZERO);
        streams[0].synchronize().unwrap();
        store.set("computed", b"1").unwrap();
        work.wait().unwrap();
    });
}
