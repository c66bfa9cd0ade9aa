//! Bad arguments and settings: a typed error that names the cause, and a group that still works.

use std::sync::Arc;

use rankwise::ErrorKind::{InvalidArgument, InvalidConfig, Unavailable};
use rankwise::ReduceOp::{Avg, Sum};
use rankwise::{
    DType, Device, DeviceBuffer, DeviceId, MemoryStore, ProcessGroup, RawSlice, RecvFrom, SendTo,
    Shm,
};
use rankwise_tests::{Ranks, assert_error, threads};

/// Only rank 0 makes the bad calls, so if one of them launched anything, the all-reduce would fail.
fn on_rank_zero(bad_calls: fn(&ProcessGroup<Shm>)) {
    threads(Shm::default(), 2, move |group| {
        if group.rank() == 0 {
            bad_calls(&group);
        }
        let mut value = [1];
        group.all_reduce(&mut value, Sum).unwrap();
        assert_eq!(value, [2]);
        assert_eq!(group.dump().operations.len(), 1);
    });
}

#[track_caller]
fn assert_refused<T, E: Into<rankwise::Error>>(result: Result<T, E>, cause: &str) {
    let error = assert_error(result, InvalidArgument, cause);
    assert!(error.message().contains("bad_input.rs:"), "{error}");
}

#[test]
fn wrong_lengths_are_refused() {
    on_rank_zero(|group| {
        let two = [0; 2];
        let three = [0; 3];
        assert_refused(
            group.all_reduce_into(&two, &mut [0; 3], Sum),
            "3 elements, but the input has 2",
        );
        assert_refused(
            group.reduce_into(&two, &mut [0; 0], Sum, 0),
            "0 elements, but the input has 2",
        );
        assert_refused(group.all_gather(&two, &mut [0; 3]), "input's 2 for each of 2 ranks");
        assert_refused(group.gather(&two, &mut [0; 2], 0), "input's 2 for each of 2 ranks");
        assert_refused(
            group.reduce_scatter(&three, &mut [0], Sum),
            "output's 1 for each of 2 ranks",
        );
        assert_refused(group.scatter(&three, &mut [0], 0), "output's 1 for each of 2 ranks");
        assert_refused(group.all_to_all(&three, &mut [0; 3]), "do not divide among 2 ranks");
        assert_refused(group.all_to_all(&two, &mut [0; 4]), "4 elements, but the input has 2");
        assert_refused(group.all_gather_in_place(&mut [0; 3]), "do not divide");
    });
}

#[test]
fn wrong_counts_are_refused() {
    on_rank_zero(|group| {
        let two = [0; 2];
        assert_refused(group.all_gather_uneven(&two, &mut [0; 2], &[2]), "1 counts");
        assert_refused(group.all_gather_uneven(&two, &mut [0; 3], &[2, 2]), "add up to 4");
        assert_refused(
            group.all_gather_uneven(&two, &mut [0; 3], &[1, 2]),
            "this rank's count is 1",
        );
        assert_refused(group.scatter_uneven(&two, &mut [0; 3], &[3, usize::MAX], 0), "add up to");
        assert_refused(group.all_to_all_uneven(&two, &[2, 0], &mut [0; 2], &[1, 1]), "own part");
    });
}

#[test]
fn wrong_types_and_ranks_are_refused() {
    on_rank_zero(|group| {
        assert_refused(
            group.all_reduce(&mut [1_u8], Avg),
            "avg needs a floating-point type, not u8",
        );
        assert_refused(
            group.all_reduce_into(&[1.0_f32], &mut [0_i32], Sum),
            "f32 but the output is i32",
        );
        assert_refused(group.broadcast(&mut [0], 2), "root 2 is out of range");
        assert_refused(group.broadcast_bytes(b"", usize::MAX), "out of range");
        assert_refused(group.recv(&mut [0], 2), "peer 2 is out of range");
        assert_refused(group.send(&[0], 0), "sends to itself");
        assert_refused(
            group.batch((SendTo([0; 2], 0), RecvFrom([0; 3], 0))),
            "same type and length",
        );
        assert_refused(group.send_bytes(b"", 0), "only in a batch");
        assert_refused(group.link(0), "only in a batch");
        assert_refused(group.subgroup(&[0, 0]), "listed twice");
        assert_refused(group.subgroup(&[1]), "rank 0 is not listed");
        assert_refused(group.subgroup(&[0, 7]), "rank 7 is out of range");
    });
}

#[test]
fn invalid_or_overlapping_memory_is_refused() {
    on_rank_zero(|group| {
        let mut words = [0_u32; 8];
        let base = words.as_mut_ptr();
        // SAFETY: these slices are invalid on purpose. `RawSlice` needs valid memory only for an
        // operation that runs, and validation refuses each call below before it touches any.
        let raw = |ptr: *mut u32, len, device| unsafe { RawSlice::new(ptr, len, device) };
        let at = |index, len| raw(base.wrapping_add(index), len, DeviceId::HOST);
        assert_refused(group.all_reduce_into(&at(0, 4), &mut at(3, 4), Sum), "overlap");
        assert_refused(group.batch((SendTo(at(2, 1), 1), RecvFrom(at(0, 4), 1))), "overlaps");
        assert_refused(group.batch([RecvFrom(at(0, 2), 1), RecvFrom(at(1, 2), 1)]), "overlaps");
        assert_refused(group.send(&raw(std::ptr::null_mut(), 1, DeviceId::HOST), 1), "null");
        assert_refused(
            group.send(&raw(base.wrapping_byte_add(1), 1, DeviceId::HOST), 1),
            "misaligned",
        );
        assert_refused(group.send(&at(0, usize::MAX), 1), "too long");
        assert_refused(group.send(&raw(base, 1, DeviceId::new("cuda", 1)), 1), "in cuda:1 memory");
        assert_error(
            DeviceBuffer::zeroed(group.device(), DType::F64, usize::MAX),
            InvalidArgument,
            "too long",
        );
    });
}

#[test]
fn refused_work_hands_its_buffers_back() {
    on_rank_zero(|group| {
        let rejected = group.start().all_gather(vec![1, 2], vec![3]).unwrap_err();
        assert_eq!(rejected.error().kind(), InvalidArgument);
        assert_eq!(rejected.into_buffers(), (vec![1, 2], vec![3]));
    });
}

#[test]
fn a_huge_batch_is_refused_before_it_overflows_the_stack() {
    threads(Shm::default(), 1, |group| {
        let batch = |len: u32| -> Vec<_> {
            (0..len).map(|n| (SendTo(vec![n], 0), RecvFrom(vec![0_u32], 0))).collect()
        };
        let done = group.start().batch(batch(2048)).unwrap().wait().unwrap();
        assert!(done.iter().all(|(send, recv)| send.0 == recv.0));
        assert_refused(group.batch(batch(100_000)), "up to 4096");
    });
}

#[test]
fn a_batch_of_many_empty_batches_does_not_overflow_the_stack() {
    threads(Shm::default(), 1, |group| {
        let mut sends: Vec<Vec<SendTo<[u32; 1]>>> = vec![Vec::new(); 1_000_000];
        sends.push(vec![SendTo([7], 0)]);
        let mut received = [0_u32];
        group.batch((sends, RecvFrom(&mut received, 0))).unwrap();
        assert_eq!(received, [7]);
    });
}

#[test]
fn wrong_builder_options_are_refused() {
    let builder = || ProcessGroup::builder(Device::host());
    assert_error(builder().backend("gloo").build(), Unavailable, "choose from nccl, shm");
    assert_error(builder().backend("shm:/x.so").build(), InvalidConfig, "loads no library");
    assert_error(builder().backend("nccl:").build(), InvalidConfig, "no library after its colon");
    assert_error(builder().hint("speed", "1").build(), InvalidConfig, "no hint \"speed\"");
    assert_error(
        builder().rank(2, 2, Arc::new(MemoryStore::new())).build(),
        InvalidConfig,
        "no rank 2 of 2",
    );
    assert_error(
        builder().build_with(rankwise_sim_accelerator::Sim),
        InvalidConfig,
        "works on sim memory",
    );
    assert_error(rankwise::local(0, |_| Ok(Device::host()), |_| Ok(())), InvalidArgument, "not 0");
    assert_eq!(builder().backend(" SHM ").build().unwrap().backend_info().name, "shm");
}

fn assert_variable_is_refused(name: &str, value: &str) {
    Ranks::processes(&[1]).env(name, value).run(|| {
        let error = ProcessGroup::from_env(Device::host()).unwrap_err();
        assert!(error.message().contains(name) && error.message().contains(value), "{error}");
    });
}

#[test]
fn a_wrong_timeout_variable_is_refused() {
    assert_variable_is_refused("RANKWISE_TIMEOUT", "soon");
}

#[test]
fn a_wrong_backend_variable_is_refused() {
    assert_variable_is_refused("RANKWISE_BACKEND", "gloo");
}

#[test]
fn a_wrong_log_variable_is_refused() {
    assert_variable_is_refused("RANKWISE_LOG", "loud");
}
