//! Real NCCL ranks that share one GPU. `just test-gpu` runs these.

use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::time::Duration;

use rankwise::cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtrMut, sys};
use rankwise::{
    AnyBackend, CommBackend, Device, DeviceBuffer, Env, ErrorKind, Nccl, ProcessGroup, RawSlice,
    ReduceOp,
};
use rankwise_conformance::Suite;
use rankwise_tests::{DEADLINE, Ranks, announce, assert_error, await_news, buffer};

fn world(stream: &Arc<CudaStream>) -> ProcessGroup {
    ProcessGroup::from_env(Device::cuda_stream(stream).unwrap()).unwrap()
}

/// Runs the conformance suite as one rank, on the backend in `RANKWISE_BACKEND` or else on `nccl`.
pub fn conforms() {
    let selection = std::env::var_os("RANKWISE_BACKEND").unwrap_or_else(|| "nccl".into());
    let env = Env::read().unwrap();
    let backend = AnyBackend::open(Some(&selection)).unwrap();
    let store = env.store(DEADLINE).unwrap();
    let device = Device::for_backend(&backend, 0).unwrap();
    let suite = Suite::new(backend).timeout(Duration::from_secs(60));
    let report = suite.run_rank(env.rank(), env.size(), store, device, |_| {}).unwrap();
    assert!(report.is_success(), "{report}");
}

#[test]
#[ignore = "needs a GPU"]
fn nccl_conforms() {
    Ranks::sharing_a_gpu(&[1, 2, 3, 4]).run(conforms);
}

#[test]
#[ignore = "needs a GPU"]
fn nccl_conforms_when_the_environment_makes_it_nonblocking() {
    Ranks::sharing_a_gpu(&[2]).env("NCCL_COMM_BLOCKING", "0").run(conforms);
}

#[test]
#[ignore = "needs a GPU"]
fn the_ncclx_plugin_conforms_over_a_stand_in_that_forwards_to_nccl() {
    let folder = tempfile::tempdir().unwrap();
    let nccl = Nccl::open(None).unwrap().info().library.unwrap();
    let selection = match std::env::var("RANKWISE_BACKEND") {
        Ok(in_a_rank) if in_a_rank.starts_with("ncclx:") => in_a_rank,
        _ => {
            format!("ncclx:{}", crate::ncclx::stand_in_over(&nccl, folder.path(), "-O1").display())
        }
    };
    Ranks::sharing_a_gpu(&[2, 4]).env("RANKWISE_BACKEND", &selection).run(|| {
        conforms();
        let builder = ProcessGroup::builder(Device::cuda(0).unwrap()).env(Env::read().unwrap());
        let group = builder.hint("max_ctas", "4").build().unwrap();
        group.barrier().unwrap();
        assert!(group.dump().backend_state.unwrap().contains_key("CT_pastColls"));
        group.destroy().unwrap();
    });
}

#[test]
#[ignore = "needs a GPU"]
fn slices_views_and_raw_pointers_are_buffers() {
    Ranks::sharing_a_gpu(&[2]).run(|| {
        let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
        let builder = ProcessGroup::builder(Device::cuda_stream(&stream).unwrap());
        let group = builder.env(Env::read().unwrap()).hint("min_ctas", "2").build().unwrap();
        let own = group.rank() as f32 + 1.0;
        let mut data = stream.clone_htod(&[own; 6]).unwrap();

        group.all_reduce(&mut data.slice_mut(1..3), ReduceOp::Sum).unwrap();
        let mut gathered = stream.alloc_zeros::<f32>(4).unwrap();
        group.all_gather(&data.slice(0..2), &mut gathered).unwrap();
        let ptr = data.device_ptr_mut(&stream).0 as *mut f32;
        // SAFETY: these are the last two elements of `data`. They are initialised, and every later use
        // of `data`, and its release, is ordered after the all-reduce by the group's stream.
        let mut raw = unsafe { RawSlice::new(ptr.wrapping_add(4), 2, group.device().id()) };
        group.all_reduce(&mut raw, ReduceOp::Max).unwrap();
        assert_error(
            group.all_reduce(&mut [1.0], ReduceOp::Sum),
            ErrorKind::InvalidArgument,
            "host memory",
        );

        let data = group.start().reduce(data, ReduceOp::Prod, 0).unwrap().wait().unwrap();
        let expected = [[2.0, 9.0, 9.0, 2.0, 4.0, 4.0], [2.0, 3.0, 3.0, 2.0, 2.0, 2.0]];
        assert_eq!(stream.clone_dtoh(&data).unwrap(), expected[group.rank()]);
        assert_eq!(stream.clone_dtoh(&gathered).unwrap(), [1.0, 3.0, 2.0, 3.0]);
        group.destroy().unwrap();
    });
}

#[test]
#[ignore = "needs a GPU"]
fn an_application_can_call_nccl_on_the_lent_communicator() {
    type AllReduce =
        unsafe extern "C" fn(u64, u64, usize, c_int, c_int, *mut c_void, *mut c_void) -> c_int;
    const NCCL_INT32: c_int = 2;
    const NCCL_SUM: c_int = 0;
    Ranks::sharing_a_gpu(&[2]).run(|| {
        let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
        let group = world(&stream);
        let mut data = stream.clone_htod(&[group.rank() as i32 + 1; 5]).unwrap();
        let address = data.device_ptr_mut(&stream).0;
        group.all_reduce(&mut data, ReduceOp::Sum).unwrap();
        // SAFETY: this is the library that the backend has loaded, and `AllReduce` is the function's type.
        // The call uses the lent stream, and `data` outlives its work.
        let status = unsafe {
            let path = group.backend_info().library.as_ref().unwrap();
            let library = rankwise_backend::open_library(path).unwrap();
            let all_reduce = *library.get::<AllReduce>("ncclAllReduce").unwrap();
            group.call_native("ncclComm_t", |comm, stream| {
                all_reduce(address, address, 5, NCCL_INT32, NCCL_SUM, comm, stream.0)
            })
        };
        assert_eq!(status, Ok(0));
        group.all_reduce(&mut data, ReduceOp::Sum).unwrap();
        assert_eq!(stream.clone_dtoh(&data).unwrap(), [12; 5]);
        group.destroy().unwrap();
    });
}

/// With these lengths, the one-rank kernel of an NCCL before 2.29.7 skips the last element.
#[test]
#[ignore = "needs a GPU"]
fn a_premultiplied_sum_of_one_rank_scales_every_element() {
    Ranks::sharing_a_gpu(&[1]).run(|| {
        let group = ProcessGroup::from_env(Device::cuda(0).unwrap()).unwrap();
        for len in [4097, 131_073, 1_000_065] {
            let mut values = buffer(&group, &vec![3.0_f32; len]);
            group.with_premul_factor(0.5).all_reduce(&mut values, ReduceOp::PreMulSum).unwrap();
            assert!(values.to_vec::<f32>().unwrap() == vec![1.5; len], "{len}");
        }
    });
}

/// A slice that holds `value` only once `stream` has got through a long delay.
fn produce_slowly(stream: &Arc<CudaStream>, value: u32) -> CudaSlice<u32> {
    extern "C" fn sleep_100_ms(_: *mut c_void) {
        std::thread::sleep(Duration::from_millis(100));
    }
    let source = stream.clone_htod(&[value; 64]).unwrap();
    let mut slice = stream.alloc_zeros(64).unwrap();
    stream.synchronize().unwrap();
    // SAFETY: `stream` keeps the handle valid. A host function must not call CUDA, and this one only
    // sleeps and ignores its null argument.
    unsafe { sys::cuLaunchHostFunc(stream.cu_stream(), Some(sleep_100_ms), std::ptr::null_mut()) }
        .result()
        .unwrap();
    stream.memcpy_dtod(&source, &mut slice).unwrap();
    slice
}

#[test]
#[ignore = "needs a GPU"]
fn an_operation_is_ordered_with_its_buffers_own_stream() {
    Ranks::sharing_a_gpu(&[2]).run(|| {
        let context = CudaContext::new(0).unwrap();
        let streams =
            [context.default_stream(), context.per_thread_stream(), context.new_stream().unwrap()];
        let group = world(&context.new_stream().unwrap());
        group.barrier().unwrap();
        for is_tracked in [true, false] {
            if !is_tracked {
                // SAFETY: without tracking, the caller must order a slice's uses across streams. Each
                // slice is used only on its own stream and by the group, which orders its own work.
                unsafe { context.disable_event_tracking() };
            }
            for stream in &streams {
                let mut slice = produce_slowly(stream, 3);
                group.all_reduce(&mut slice, ReduceOp::Sum).unwrap();
                assert_eq!(stream.clone_dtoh(&slice).unwrap(), [6; 64]);

                let work =
                    group.start().all_reduce(produce_slowly(stream, 4), ReduceOp::Sum).unwrap();
                let slice = work.stream_wait(group.device()).unwrap();
                assert_eq!(stream.clone_dtoh(&slice).unwrap(), [8; 64]);
            }
        }
        group.destroy().unwrap();
    });
}

#[test]
#[ignore = "needs a GPU"]
fn pinned_memory_has_been_read_when_a_write_returns() {
    // The buffer is large because the driver may read a small one at once, which would hide the bug.
    const LEN: usize = 1 << 20;
    let context = CudaContext::new(0).unwrap();
    let stream = context.new_stream().unwrap();
    let device = Device::cuda_stream(&stream).unwrap();
    let mut buffer = DeviceBuffer::from_slice(&device, &vec![0_u8; LEN]).unwrap();
    // SAFETY: the memory is uninitialised, and `fill` writes all of it before anything reads it.
    let mut pinned = unsafe { context.alloc_pinned::<u8>(LEN) }.unwrap();
    let bytes = pinned.as_mut_slice().unwrap();
    bytes.fill(1);
    let _ahead_in_the_stream = produce_slowly(&stream, 0);
    buffer.write_bytes(bytes).unwrap();
    bytes.fill(2);
    assert!(buffer.to_vec::<u8>().unwrap() == vec![1; LEN]);
}

/// Rank 0 makes `call` alone and must time out. If `is_connected`, both ranks make it once before,
/// so that NCCL has connected them and it is the kernel that gets stuck.
fn assert_times_out(
    is_connected: bool,
    call: fn(&ProcessGroup, &mut DeviceBuffer) -> rankwise::Result<()>,
) {
    let group = ProcessGroup::from_env(Device::cuda(0).unwrap()).unwrap();
    let store = Env::read().unwrap().store(DEADLINE).unwrap();
    let mut buffer = DeviceBuffer::from_slice(group.device(), &[1_u8; 8]).unwrap();
    if is_connected {
        call(&group, &mut buffer).unwrap();
        group.synchronize().unwrap();
    }
    if group.rank() == 0 {
        let with_short_timeout = group.with_timeout(Duration::from_millis(500));
        let result = call(&with_short_timeout, &mut buffer).and_then(|()| group.synchronize());
        assert_error(result, ErrorKind::Timeout, "cuda.rs");
        assert_eq!(buffer.to_vec::<u8>().unwrap().len(), 8);
        store.set("done", b"1").unwrap();
    } else {
        assert!(store.wait("done", DEADLINE).unwrap().is_some());
        group.abort("on purpose");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_stuck_first_connection_ends_at_the_deadline() {
    Ranks::sharing_a_gpu(&[2]).run(|| {
        assert_times_out(false, |group, buffer| group.send(buffer, 1));
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_launch_that_waits_for_room_in_the_drivers_queue_ends_at_the_deadline() {
    extern "C" fn skip_other_exit_handlers() {
        // SAFETY: this takes no pointer, and only ends the process.
        unsafe { libc::_exit(0) };
    }
    Ranks::sharing_a_gpu(&[2]).run(|| {
        let group = ProcessGroup::from_env(Device::cuda(0).unwrap()).unwrap();
        let mut values = buffer(&group, &[1_u8; 8]);
        group.all_reduce(&mut values, ReduceOp::Max).unwrap();
        group.synchronize().unwrap();
        if group.rank() == 1 {
            return await_news("failed", [0]);
        }
        let group = group.with_timeout(Duration::from_secs(3));
        let error = loop {
            if let Err(error) = group.all_reduce(&mut values, ReduceOp::Max) {
                break error;
            }
        };
        assert_eq!((error.kind(), error.ranks()), (ErrorKind::Timeout, &[1][..]), "{error}");
        if group.backend_info().version.as_str() >= "2.28" {
            assert_eq!(values.to_vec::<u8>().unwrap().len(), 8);
        } else {
            // In an older NCCL each queued kernel spins for long before it reads the abort flag, and
            // CUDA's exit handler would wait for them all.
            // SAFETY: the handler is a C function without arguments that does not unwind.
            unsafe { libc::atexit(skip_other_exit_handlers) };
        }
        announce("failed");
    });
}

/// Rank 1 makes each call only once rank 0's has returned, so a call that had to connect would hang.
#[test]
#[ignore = "needs a GPU"]
fn after_preconnect_a_start_does_not_wait_for_its_peer() {
    Ranks::sharing_a_gpu(&[2]).run(|| {
        let builder = ProcessGroup::builder(Device::cuda(0).unwrap()).env(Env::read().unwrap());
        let builder = builder.timeout(Duration::from_secs(20)).hint("preconnect", "all");
        let world = builder.build().unwrap();
        let child = world.split(Some(0), 0).unwrap().unwrap();
        for (name, group) in [("world", &world), ("child", &child)] {
            for len in [3, 70_001, 5_000_000] {
                let flag = format!("started {len} on {name}");
                let [summed, moved] = [(); 2].map(|()| buffer(group, &vec![1_i32; len]));
                if group.rank() == 1 {
                    await_news(&flag, [0]);
                }
                let sum = group.start().all_reduce(summed, ReduceOp::Sum).unwrap();
                let transfer = match group.rank() {
                    0 => group.start().send(moved, 1).unwrap(),
                    _ => group.start().recv(moved, 0).unwrap(),
                };
                announce(&flag);
                assert!(sum.wait().unwrap().to_vec::<i32>().unwrap() == vec![2; len]);
                transfer.wait().unwrap();
            }
        }
        child.destroy().unwrap();
        world.destroy().unwrap();
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_stuck_kernel_ends_at_the_deadline() {
    Ranks::sharing_a_gpu(&[2])
        .run(|| assert_times_out(true, |group, buffer| group.all_reduce(buffer, ReduceOp::Sum)));
}

#[test]
#[ignore = "needs a GPU"]
fn too_few_gpus_are_an_error_that_suggests_sharing_one() {
    assert_error(Device::cuda(4096), ErrorKind::Unavailable, "--share-gpu");
    Ranks::processes(&[1]).env("NCCL_MULTI_RANK_GPU_ENABLE", "0").run(|| {
        let result = rankwise::local(2, |_| Device::cuda(0), |_| Ok(()));
        let error = assert_error(result, ErrorKind::InvalidConfig, "--share-gpu");
        assert_eq!(error.ranks(), [0, 1]);
    });
}

#[test]
fn without_a_visible_gpu_cuda_is_unavailable() {
    Ranks::processes(&[1]).env("CUDA_VISIBLE_DEVICES", "").run(|| {
        let message = assert_error(Device::cuda(0), ErrorKind::Unavailable, "no ").to_string();
        assert!(message.contains("NVIDIA driver") || message.contains("CUDA_VISIBLE_DEVICES"));
    });
}
