//! Registered memory on `cuda-ipc`, which the ranks reduce without staging it.

use rankwise::ErrorKind::{Aborted, Mismatch};
use rankwise::{DeviceBuffer, ProcessGroup, ReduceOp};
use rankwise_tests::{announce, assert_error, await_news, buffer, wait_until};

use crate::cuda_ipc::{builder, on_both_drivers, ranks};

/// Long enough to be registered, and no whole number of vectors.
const LEN: usize = 100_003;

on_both_drivers! {
    each_reducer_gives_the_bits_of_a_staged_call [2, 3],
    an_abort_leaves_the_buffer_of_a_rank_that_made_no_call_alone [2],
    buffers_of_different_allocations_are_a_mismatch [2],
    an_allocation_does_not_wait_for_a_receive_on_a_link [2],
}

fn registered(group: &ProcessGroup, values: &[f32]) -> DeviceBuffer {
    let mut buffer = group.alloc::<f32>(values.len()).unwrap();
    buffer.write_bytes(bytemuck::cast_slice(values)).unwrap();
    buffer
}

fn each_reducer_gives_the_bits_of_a_staged_call() {
    let group = builder().build().unwrap();
    let group = group.with_premul_factor(0.3 + group.rank() as f64);
    // The sum of these depends on the order in which they are added.
    let values = Vec::from_iter((0..LEN).map(|at| ((at * 8 + group.rank()) as f32).sin()));
    let mut direct = registered(&group, &values);
    let mut staged = buffer(&group, &values);
    for op in [ReduceOp::Sum, ReduceOp::Avg, ReduceOp::PreMulSum, ReduceOp::Max] {
        for _ in 0..group.size() {
            for buffer in [&mut direct, &mut staged] {
                buffer.write_bytes(bytemuck::cast_slice(&values)).unwrap();
                group.all_reduce(buffer, op).unwrap();
            }
            assert!(direct.to_vec::<u8>().unwrap() == staged.to_vec::<u8>().unwrap(), "{op}");
        }
    }
    group.destroy().unwrap();
}

/// Rank 0 is the first to reduce, and the abort ends its wait for rank 1.
fn an_abort_leaves_the_buffer_of_a_rank_that_made_no_call_alone() {
    let group = builder().build().unwrap();
    let mut values = registered(&group, &vec![1.0; LEN]);
    values.to_vec::<f32>().unwrap();
    if group.rank() == 0 {
        group.all_reduce(&mut values, ReduceOp::Sum).unwrap();
        announce("queued");
        assert_error(group.synchronize(), Aborted, "enough");
        // The kernels have read the peer's buffer, of which no staged call could have known.
        assert_eq!(values.to_vec::<f32>().unwrap()[0], 2.0);
        announce("drained");
    } else {
        await_news("queued", [0]);
        group.abort("enough");
        await_news("drained", [0]);
        assert!(values.to_vec::<f32>().unwrap() == vec![1.0; LEN]);
    }
}

fn buffers_of_different_allocations_are_a_mismatch() {
    let group = builder().build().unwrap();
    let mut buffers = [0; 2].map(|_| registered(&group, &vec![1.0; LEN]));
    let queued = group.all_reduce(&mut buffers[group.rank()], ReduceOp::Sum);
    assert_error(queued.and_then(|()| group.destroy()), Mismatch, "alloc");
    // This waits for the stream, and so for whatever this rank writes.
    buffers[group.rank()].to_vec::<f32>().unwrap();
    announce("drained");
    await_news("drained", 0..2);
    assert!(buffers[1 - group.rank()].to_vec::<f32>().unwrap() == vec![1.0; LEN]);
}

fn an_allocation_does_not_wait_for_a_receive_on_a_link() {
    let group = builder().build().unwrap();
    let link = group.link(1 - group.rank()).unwrap();
    // In the second round the link has connected, so the receive waits on the GPU.
    for _ in 0..2 {
        let message = buffer(&group, &[group.rank() as u32]);
        if group.rank() == 0 {
            let receiving = link.start().recv(message).unwrap();
            group.alloc::<f32>(LEN).unwrap();
            assert_eq!(receiving.wait().unwrap().to_vec::<u32>().unwrap(), [1]);
        } else {
            group.alloc::<f32>(LEN).unwrap();
            link.send(&message).unwrap();
        }
    }
    group.destroy().unwrap();
}

#[test]
fn the_memory_is_given_back_when_all_ranks_have_dropped_it() {
    ranks(&[2]).on_the_stand_in_driver().run(|| {
        let mapped =
            || std::fs::read_to_string("/proc/self/maps").unwrap().matches("stand-in-gpu").count();
        let group = builder().build().unwrap();
        let with_staging = mapped();
        drop(group.alloc::<f32>(LEN).unwrap());
        assert_eq!(mapped(), with_staging + 2);
        group.barrier().unwrap();
        let kept = group.alloc::<f32>(LEN).unwrap();
        wait_until(|| mapped() == with_staging + 2);

        let rank = group.rank();
        group.destroy().unwrap();
        drop(group);
        // Rank 0 can unmap its peer's buffer, but must keep its own, which that peer has mapped.
        if rank == 0 {
            drop(kept);
            wait_until(|| mapped() == 1);
            announce("dropped");
        } else {
            await_news("dropped", [0]);
            assert_eq!(kept.to_vec::<f32>().unwrap()[0], 0.0);
            drop(kept);
        }
        wait_until(|| mapped() == 0);
    });
}
