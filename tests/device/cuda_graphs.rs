//! Collectives in CUDA graphs, on real NCCL ranks.

use std::time::Duration;

use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, CudaGraph, CudaSlice};
use rankwise::ReduceOp::Sum;
use rankwise::{Device, DeviceBuffer, ErrorKind, ProcessGroup};
use rankwise_ddp::{DataParallel, hooks};
use rankwise_tests::{Ranks, announce, assert_error, await_news};

use crate::cuda_streams::Copier;

const FLAGS: CUgraphInstantiate_flags =
    CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;

/// What a captured graph uses. It must outlive the graph's replays.
struct GraphResources {
    _kernel: Copier,
    output: CudaSlice<u32>,
    _values: CudaSlice<u32>,
}

struct Captured {
    resources: GraphResources,
    graph: CudaGraph,
    group: ProcessGroup,
}

/// Captures a graph that multiplies some values by four, in two all-reduces, and copies them to
/// `output`.
fn capture() -> Captured {
    let context = CudaContext::new(0).unwrap();
    // cudarc's own events would invalidate the capture.
    // SAFETY: without tracking, the caller must order a slice's uses across streams. This test has
    // one stream of its own, and the group orders its work with that stream.
    unsafe { context.disable_event_tracking() };
    let stream = context.new_stream().unwrap();
    let copier = Copier::new(&context);
    let group = ProcessGroup::from_env(Device::cuda_stream(&stream).unwrap()).unwrap();
    let [mut values, mut copy] = [0, 1].map(|_| stream.clone_htod(&[1_u32; 8]).unwrap());
    group.all_reduce(&mut copy, Sum).unwrap();
    group.synchronize().unwrap();

    // This dropped work gives the watchdog an event to query and a buffer to free during the capture.
    // Neither may invalidate the capture.
    let mut other = stream.alloc_zeros(8).unwrap();
    copier.copy(&stream, &mut other, &values, Duration::from_millis(150));
    drop(group.start().all_reduce(other, Sum).unwrap());
    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
    group.all_reduce(&mut values, Sum).unwrap();
    std::thread::sleep(Duration::from_millis(600));
    let work = group.start().all_reduce(values, Sum).unwrap().then(move |values, device| {
        copier.copy(device.as_cuda_stream().unwrap(), &mut copy, &values, Duration::ZERO);
        Ok(GraphResources { _kernel: copier, output: copy, _values: values })
    });
    let resources = work.stream_wait(group.device()).unwrap();
    let graph = stream.end_capture(FLAGS);
    Captured { group, graph: graph.unwrap().unwrap(), resources }
}

#[test]
#[ignore = "needs a GPU"]
fn a_graph_replays_and_may_outlive_its_group() {
    Ranks::sharing_a_gpu(&[2]).run(|| {
        let Captured { group, graph, resources } = capture();
        let output = &resources.output;
        for expected in [4, 16, 64] {
            group.replay(|| graph.launch()).unwrap();
            group.synchronize().unwrap();
            assert_eq!(output.stream().clone_dtoh(output).unwrap(), [expected; 8]);
            group.barrier().unwrap();
        }
        drop(group);
        drop(graph);
        assert_eq!(output.stream().clone_dtoh(output).unwrap(), [64; 8]);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_replay_that_no_peer_matches_ends_at_the_deadline() {
    Ranks::sharing_a_gpu(&[2]).run(|| {
        let Captured { group, graph, resources } = capture();
        let output = &resources.output;
        group.barrier().unwrap();
        if group.rank() == 0 {
            group.with_timeout(Duration::from_millis(500)).replay(|| graph.launch()).unwrap();
        }
        while group.check().is_ok() {
            std::thread::sleep(Duration::from_millis(10));
        }
        let error = assert_error(
            group.check(),
            ErrorKind::Timeout,
            "replay at tests/device/cuda_graphs.rs:",
        );
        assert_eq!(error.ranks(), [1]);
        output.stream().synchronize().unwrap();
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_step_with_a_hook_can_be_captured() {
    Ranks::sharing_a_gpu(&[2]).run(|| {
        let device = Device::cuda(0).unwrap().with_new_stream().unwrap();
        let group = ProcessGroup::from_env(device.clone()).unwrap();
        let stream = device.as_cuda_stream().unwrap();
        let mut parallel = DataParallel::builder(&group).hook(hooks::BF16).build([[1]]).unwrap();
        let mut gradient = DeviceBuffer::from_slice(&device, &[0_f32]).unwrap();
        let mut step = || {
            parallel.ready(0, &gradient).unwrap();
            parallel.finish().unwrap();
            parallel.read(0, &mut gradient).unwrap();
        };
        step();
        stream.context().synchronize().unwrap();
        stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
        step();
        let graph = stream.end_capture(FLAGS).unwrap().unwrap();
        gradient.write_bytes(&(4.0 * group.rank() as f32).to_ne_bytes()).unwrap();
        group.replay(|| graph.launch()).unwrap();
        assert_eq!(gradient.to_vec::<f32>().unwrap(), [2.0]);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_link_that_its_peer_connects_during_a_capture_does_not_end_it() {
    Ranks::sharing_a_gpu(&[2]).run(|| {
        let context = CudaContext::new(0).unwrap();
        // SAFETY: this test has one stream of its own, and the group orders its work with that stream.
        unsafe { context.disable_event_tracking() };
        let stream = context.new_stream().unwrap();
        let group = ProcessGroup::from_env(Device::cuda_stream(&stream).unwrap()).unwrap();
        let backend = group.backend_info();
        // An old NCCL allocates on a thread of its own, which a global capture forbids.
        let mode = if backend.name == "nccl" && backend.version.as_str() < "2.28" {
            CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        } else {
            CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL
        };
        let link = group.link(1 - group.rank()).unwrap();
        let mut values = stream.clone_htod(&[group.rank() as u32; 8]).unwrap();
        group.barrier().unwrap();
        if group.rank() == 0 {
            stream.begin_capture(mode).unwrap();
            stream.memset_zeros(&mut values).unwrap();
            announce("capturing");
            await_news("sent", [1]);
            assert!(stream.end_capture(FLAGS).unwrap().is_some());
            link.recv(&mut values).unwrap();
            assert_eq!(stream.clone_dtoh(&values).unwrap(), [1; 8]);
        } else {
            await_news("capturing", [0]);
            link.send(&values).unwrap();
            // The send is small, so it completes once the two ends have connected.
            link.synchronize().unwrap();
            announce("sent");
        }
        group.destroy().unwrap();
    });
}
