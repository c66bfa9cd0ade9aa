//! A borrowed call makes no heap allocation on its thread, once the group has warmed up.

use rankwise::ReduceOp::Sum;
use rankwise::{AnyBackend, CommBackend, Device, ProcessGroup, RecvFrom, Result, SendTo};
use rankwise_tests::{Ranks, buffer, compile_library};

use crate::allocator::allocations_of;

/// Makes every kind of call on `len` elements a rank, and counts the allocations in each round.
/// A round has more calls than the flight recorder holds.
fn allocations_per_round(group: &ProcessGroup, len: usize, rounds: usize) -> Vec<usize> {
    let rank = group.rank();
    let size = group.size();
    let group = group.with_label("counted");
    let next = (rank + 1) % size;
    let previous = (rank + size - 1) % size;
    let counts = &vec![len; size];
    let [one, other, all, others] =
        &mut [1, 1, size, size].map(|parts| buffer(&group, &vec![0_f32; parts * len]));
    let mut every_call = || -> Result<()> {
        group.all_reduce(one, Sum)?;
        group.all_reduce_into(one, other, Sum)?;
        group.reduce(one, Sum, 1)?;
        group.reduce_into(one, other, Sum, 1)?;
        group.broadcast(one, 1)?;
        group.all_gather(one, all)?;
        group.all_gather_in_place(all)?;
        group.all_gather_uneven(one, all, counts)?;
        group.reduce_scatter(all, one, Sum)?;
        group.reduce_scatter_in_place(all, Sum)?;
        group.reduce_scatter_uneven(all, one, counts, Sum)?;
        group.all_to_all(all, others)?;
        group.all_to_all_uneven(all, counts, others, counts)?;
        group.gather(one, all, 1)?;
        group.gather_uneven(one, all, counts, 1)?;
        group.scatter(all, one, 1)?;
        group.scatter_uneven(all, one, counts, 1)?;
        group.batch((SendTo(&*one, next), RecvFrom(&mut *other, previous)))?;
        group.batch((SendTo(&*one, rank), RecvFrom(&mut *other, rank)))?;
        match rank {
            0 => group.send(one, 1)?,
            1 => group.recv(one, 0)?,
            _ => {}
        }
        group.barrier()
    };
    let mut round = || {
        for _ in 0..15 {
            every_call().unwrap();
        }
    };
    (0..rounds).map(|_| allocations_of(&mut round)).collect()
}

#[test]
fn the_allocator_counts_an_allocation() {
    assert_eq!(allocations_of(|| drop(std::hint::black_box(vec![0_u8; 1]))), 1);
}

#[test]
fn on_shm() {
    Ranks::processes(&[2, 8]).run(|| {
        let group = ProcessGroup::from_env(Device::host()).unwrap();
        // These rounds only warm up: the log of each peer's latest 64 transfers has to fill.
        allocations_per_round(&group, 1, 5);
        for len in [1, 40_000] {
            assert_eq!(allocations_per_round(&group, len, 1), [0], "{len} elements");
        }
    });
}

/// The logs of calls that await the desync check double whenever the host gets further ahead of the monitor
/// than ever before. That happens a few times, whatever the number of calls.
fn assert_few_allocations_on_the_gpu(backend: &str) {
    let backend = AnyBackend::open(Some(backend.as_ref())).unwrap();
    let builder = ProcessGroup::builder(Device::cuda(0).unwrap());
    let group = builder.env(rankwise::Env::read().unwrap()).build_with(backend).unwrap();
    let rounds = allocations_per_round(&group, 1, 30);
    assert!(rounds.contains(&0) && rounds[1..].iter().sum::<usize>() < 100, "{rounds:?}");
    group.destroy().unwrap();
}

#[test]
fn on_nccl_and_cuda_that_are_stand_ins() {
    Ranks::sharing_a_gpu(&[2]).on_the_stand_in_driver().run(|| {
        let folder = tempfile::tempdir().unwrap();
        let source = include_str!("../device/nccl_stand_in.c");
        let library = compile_library(folder.path(), "libnccl.so.2", source, &[]);
        assert_few_allocations_on_the_gpu(&format!("nccl:{}", library.display()));
    });
}

#[test]
#[ignore = "needs a GPU"]
fn on_nccl() {
    Ranks::sharing_a_gpu(&[2]).run(|| assert_few_allocations_on_the_gpu("nccl"));
}
