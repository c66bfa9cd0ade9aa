//! Ranks that finish at different times, over the backend in `RANKWISE_BACKEND` or else `nccl`.

use std::time::Duration;

use cudarc::driver::{CudaContext, sys};
use rankwise::{Device, Env, ProcessGroup};
use rankwise_tests::{Ranks, announce, await_news, buffer, capture_logs, uses_nccls_own_transport};

/// Small enough for the send to complete before the receive has begun.
const LEN: usize = 1 << 14;

/// Rank 1 sends, destroys the group and exits, while rank 0's receive is still behind a delay.
#[test]
#[ignore = "needs a GPU"]
fn a_rank_that_finishes_first_ends_without_a_warning_and_its_data_arrives() {
    extern "C" fn sleep_2_s(_: *mut std::ffi::c_void) {
        std::thread::sleep(Duration::from_secs(2));
    }
    Ranks::sharing_a_gpu(&[2, 3]).run(|| {
        let env = Env::read().unwrap();
        if uses_nccls_own_transport() && env.size() == 3 && env.rank() == 0 {
            // Rank 1 then has both a neighbour on its machine and a peer across a network.
            // SAFETY: the only other thread is the test harness's, which waits for this one.
            unsafe { std::env::set_var("NCCL_HOSTID", "another machine") };
        }
        let log = capture_logs();
        let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
        let group = ProcessGroup::from_env(Device::cuda_stream(&stream).unwrap()).unwrap();
        let group = group.with_timeout(Duration::from_secs(20));
        let [mut first, mut last] =
            [(); 2].map(|()| buffer(&group, &vec![group.rank() as u32; LEN]));
        match group.rank() {
            0 => {
                group.recv(&mut first, 1).unwrap();
                // SAFETY: `stream` keeps the handle valid. A host function must not call CUDA, and this
                // one only sleeps and ignores its null argument.
                let status = unsafe {
                    sys::cuLaunchHostFunc(stream.cu_stream(), Some(sleep_2_s), std::ptr::null_mut())
                };
                status.result().unwrap();
                group.recv(&mut last, 1).unwrap();
                group.synchronize().unwrap();
                assert!(last.to_vec::<u32>().unwrap() == vec![1; LEN]);
                announce("received");
            }
            1 => {
                group.send(&first, 0).unwrap();
                group.send(&last, 0).unwrap();
            }
            _ => await_news("received", [0]),
        }
        if group.rank() != 1 {
            await_news("ended", [1]);
        }
        group.destroy().unwrap();
        drop(group);
        announce("ended");
        assert!(!log().contains("WARN"), "{}", log());
    });
}
