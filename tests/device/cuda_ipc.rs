//! The `cuda-ipc` plugin, on a stand-in for the driver and on a real GPU.

use rankwise::ErrorKind::{Aborted, InvalidConfig, Unavailable};
use rankwise::{
    AnyBackend, Builder, CommBackend, DType, Device, DeviceBuffer, Element, Env, F8E4M3, F8E5M2,
    ProcessGroup, RecvFrom, ReduceOp, Shm, bf16, f16,
};
use rankwise_conformance::Suite;
use rankwise_tests::{
    Ranks, announce, assert_error, await_news, buffer, plugin, threads, wait_until,
};

/// Makes two tests of each function: one on the stand-in driver, and one on a GPU. The function is
/// the body of a rank, and the list after it gives the sizes of the jobs.
macro_rules! on_both_drivers {
    ($($name:ident $sizes:expr),* $(,)?) => {$(
        mod $name {
            #[test]
            fn on_the_stand_in() {
                super::ranks(&$sizes).on_the_stand_in_driver().run(super::$name);
            }
            #[test]
            #[ignore = "needs a GPU"]
            fn on_a_gpu() {
                super::ranks(&$sizes).run(super::$name);
            }
        }
    )*};
}

pub(crate) use on_both_drivers;

on_both_drivers! {
    processes_conform [3],
    threads_conform [1],
    messages_pass_through_staging_that_is_far_smaller [2, 8],
    reductions_match_the_hosts_bit_for_bit [3],
    a_batch_matches_sends_that_come_in_any_order [3],
    a_launch_returns_without_its_peer_and_an_abort_releases_it [2],
    threads_on_the_default_stream_are_refused [1],
    a_peers_abort_fails_the_later_work_of_another_group [3],
    a_group_can_be_dropped_while_another_waits [2],
}

pub fn ranks(sizes: &[usize]) -> Ranks {
    let ranks = Ranks::processes(sizes).env("RANKWISE_BACKEND", &plugin("cuda-ipc"));
    // A job of one process runs its ranks as threads, whose streams each need a hardware queue.
    let has_threads = sizes == [1];
    if has_threads { ranks.env("CUDA_DEVICE_MAX_CONNECTIONS", "32") } else { ranks }
}

fn backend() -> AnyBackend {
    AnyBackend::open(Some(plugin("cuda-ipc").as_ref())).unwrap()
}

pub fn builder() -> Builder {
    ProcessGroup::builder(Device::cuda(0).unwrap()).env(Env::read().unwrap())
}

fn with_little_staging() -> ProcessGroup {
    builder().hint("staging_mib", " 1").build().unwrap()
}

#[track_caller]
fn assert_holds(group: &ProcessGroup, buffer: &DeviceBuffer, expected: impl Iterator<Item = u32>) {
    group.synchronize().unwrap();
    assert!(buffer.to_vec::<u32>().unwrap().into_iter().eq(expected));
}

fn processes_conform() {
    crate::cuda::conforms();
}

fn threads_conform() {
    let report = Suite::new(backend()).run_threads(2).unwrap();
    assert!(report.is_success(), "{report}");
}

fn messages_pass_through_staging_that_is_far_smaller() {
    const PART: u32 = 70_001;
    let group = with_little_staging();
    let rank = group.rank() as u32;
    let size = group.size() as u32;
    let value = |rank, at| at * 8 + rank;
    let whole = 0..size * PART;
    let own = rank * PART..(rank + 1) * PART;
    let sum = |at| (0..size).map(|rank| value(rank, at)).sum();
    let mut input = buffer(&group, &Vec::from_iter(whole.clone().map(|at| value(rank, at))));
    let zeros = |len| DeviceBuffer::zeroed(group.device(), DType::U32, len as usize).unwrap();
    let mut output = zeros(size * PART);
    let mut part = zeros(PART);

    group.all_to_all(&input, &mut output).unwrap();
    assert_holds(&group, &output, whole.clone().map(|at| value(at / PART, own.start + at % PART)));
    group.reduce_scatter(&input, &mut part, ReduceOp::Sum).unwrap();
    assert_holds(&group, &part, own.map(sum));
    group.all_gather(&part, &mut output).unwrap();
    assert_holds(&group, &output, whole.clone().map(sum));
    group.all_reduce(&mut input, ReduceOp::Max).unwrap();
    assert_holds(&group, &input, whole.clone().map(|at| value(size - 1, at)));
    // The root is done before the others have read its last pieces.
    group.broadcast(if rank == 1 { &mut output } else { &mut input }, 1).unwrap();
    if rank != 1 {
        assert_holds(&group, &input, whole.map(sum));
    }
    group.destroy().unwrap();
}

/// The inputs are random bits, so they include NaNs, infinities and subnormal numbers.
fn reductions_match_the_hosts_bit_for_bit() {
    fn compare<T: Element>(group: &ProcessGroup) {
        const LEN: usize = 20_003;
        let operand = |rank: usize| {
            let step = |seed: &u64| Some(seed.wrapping_mul(6_364_136_223_846_793_005) + 1);
            let noise = std::iter::successors(Some(rank as u64 + 1), step).map(|x| (x >> 56) as u8);
            let bytes = Vec::from_iter(noise.take(LEN * size_of::<T>()));
            Vec::from_iter(bytes.chunks(size_of::<T>()).map(bytemuck::pod_read_unaligned::<T>))
        };
        for &op in ReduceOp::ALL.iter().filter(|op| op.supports(T::DTYPE)) {
            // The factor is inexact, so that its rounding and that of the products are compared too.
            let factor = |rank: usize| 0.3 + rank as f64;
            let on_host = threads(Shm::default(), group.size(), move |host| {
                let mut values = operand(host.rank());
                host.with_premul_factor(factor(host.rank())).all_reduce(&mut values, op).unwrap();
                values
            });
            let mut got = buffer(group, &operand(group.rank()));
            group.with_premul_factor(factor(group.rank())).all_reduce(&mut got, op).unwrap();
            group.synchronize().unwrap();
            let bits = |values: &[T]| bytemuck::cast_slice::<T, u8>(values).to_vec();
            assert!(bits(&got.to_vec().unwrap()) == bits(&on_host[0]), "{op} of {}", T::DTYPE);
        }
    }
    let group = builder().build().unwrap();
    let integers = [compare::<i8>, compare::<u8>, compare::<i32>, compare::<u32>, compare::<i64>];
    let others = [compare::<u64>, compare::<f16>, compare::<bf16>, compare::<f32>, compare::<f64>];
    let newer = [compare::<i16>, compare::<u16>, compare::<F8E4M3>, compare::<F8E5M2>];
    for compare in integers.iter().chain(&others).chain(&newer) {
        compare(&group);
    }
}

/// With one stream for the batch, rank 0 would wait for rank 1, which waits for rank 2.
fn a_batch_matches_sends_that_come_in_any_order() {
    const LEN: usize = 300_000;
    let group = with_little_staging();
    let [mut first, mut second] = [0; 2].map(|_| buffer(&group, &[group.rank() as u32; LEN]));
    match group.rank() {
        0 => group.batch((RecvFrom(&mut first, 1), RecvFrom(&mut second, 2))).unwrap(),
        1 => {
            group.recv(&mut second, 2).unwrap();
            group.send(&first, 0).unwrap();
        }
        _ => {
            group.send(&first, 0).unwrap();
            group.send(&first, 1).unwrap();
        }
    }
    assert_holds(&group, &first, std::iter::repeat_n(group.rank().max(1) as u32, LEN));
    assert_holds(&group, &second, std::iter::repeat_n(2, LEN));
}

fn a_launch_returns_without_its_peer_and_an_abort_releases_it() {
    let group = builder().build().unwrap();
    let mut values = buffer(&group, &[1_u32; 1000]);
    if group.rank() == 0 {
        for _ in 0..5 {
            group.all_reduce(&mut values, ReduceOp::Sum).unwrap();
        }
        announce("queued");
    } else {
        await_news("queued", [0]);
        group.abort("enough");
    }
    let error = assert_error(group.synchronize(), Aborted, "enough");
    assert_eq!(error.ranks(), [1]);
    // This copy waits for the stream, so it shows that the abort has released it.
    assert_eq!(buffer(&group, &[7_u32]).to_vec::<u32>().unwrap(), [7]);
    let group = group.shrink().unwrap();
    let mut one = buffer(&group, &[1_u32]);
    group.all_reduce(&mut one, ReduceOp::Sum).unwrap();
    assert_holds(&group, &one, [2].into_iter());
}

fn a_peers_abort_fails_the_later_work_of_another_group() {
    let world = builder().build().unwrap();
    let first = (world.rank() != 2).then(|| world.subgroup(&[0, 1]).unwrap());
    let second = (world.rank() != 1).then(|| world.subgroup(&[0, 2]).unwrap());
    let mut values = buffer(&world, &[1_u32]);
    if world.rank() == 1 {
        await_news("queued", [0, 2]);
        first.unwrap().abort("enough");
        await_news("got the error", [0]);
        return;
    }
    for group in first.iter().chain(&second) {
        group.all_reduce(&mut values, ReduceOp::Sum).unwrap();
    }
    announce("queued");
    if world.rank() == 0 {
        assert_error(second.unwrap().synchronize(), Aborted, "enough");
        announce("got the error");
    }
    await_news("got the error", [0]);
}

fn a_group_can_be_dropped_while_another_waits() {
    let [leaving, waiting, needed] = [0; 3].map(|_| {
        let device = Device::cuda(0).unwrap().with_new_stream().unwrap();
        ProcessGroup::builder(device).env(Env::read().unwrap()).build().unwrap()
    });
    let mut values = buffer(&waiting, &[1_u32]);
    if waiting.rank() == 0 {
        waiting.all_reduce(&mut values, ReduceOp::Sum).unwrap();
    }
    // Rank 0's all-reduce cannot complete until after the barrier, so this drop must not wait for it.
    drop(leaving);
    needed.barrier().unwrap();
    if waiting.rank() == 1 {
        waiting.all_reduce(&mut values, ReduceOp::Sum).unwrap();
    }
    assert_holds(&waiting, &values, [2].into_iter());
}

fn threads_on_the_default_stream_are_refused() {
    threads(backend(), 2, |group| {
        let group = group.with_stream(&Device::cuda(0).unwrap()).unwrap();
        let error = assert_error(group.barrier(), InvalidConfig, "with_new_stream");
        assert_eq!(error.ranks(), [0, 1]);
    });
}

#[test]
fn a_bad_staging_size_is_refused() {
    ranks(&[2]).on_the_stand_in_driver().run(|| {
        let rank = Env::read().unwrap().rank();
        let build = |mib: &str| builder().hint("staging_mib", mib).build();
        assert_error(build("64M"), InvalidConfig, "a number of MiB");
        let result = builder().hint("link_staging_mib", "0").build();
        assert_error(result, InvalidConfig, "the hint link_staging_mib is \"0\"");
        assert_error(build(&(rank + 1).to_string()), InvalidConfig, "the same on all ranks");
    });
}

#[test]
fn ranks_on_two_gpus_are_told_to_use_nccl() {
    ranks(&[3]).on_the_stand_in_driver().env("STAND_IN_OTHER_GPU", "2").run(|| {
        let error = assert_error(builder().build(), InvalidConfig, "use nccl");
        assert_eq!(error.ranks(), [2]);
    });
}

#[test]
fn ranks_on_a_driver_without_ipc_are_told_to_use_nccl() {
    let ranks = ranks(&[2]).on_the_stand_in_driver().env("STAND_IN_NO_IPC", "1");
    ranks.run(|| {
        assert_error(builder().build(), Unavailable, "use nccl");
    });
}

#[test]
fn more_than_eight_ranks_are_refused() {
    ranks(&[9]).on_the_stand_in_driver().run(|| {
        assert_error(builder().build(), InvalidConfig, "up to 8 ranks");
    });
}

#[test]
fn staging_memory_is_given_back_after_a_destroy_and_after_an_abort() {
    ranks(&[2]).on_the_stand_in_driver().run(|| {
        let mapped =
            || std::fs::read_to_string("/proc/self/maps").unwrap().matches("stand-in-gpu").count();
        for is_aborted in [false, true] {
            let group = builder().build().unwrap();
            group.barrier().unwrap();
            assert_eq!(mapped(), 2);
            announce(&is_aborted.to_string());
            if is_aborted && group.rank() == 0 {
                await_news("true", [1]);
                group.abort("enough");
            }
            assert_eq!(group.barrier().is_err(), is_aborted);
            drop(group);
            wait_until(|| mapped() == 0);
        }
    });
}

#[test]
fn only_the_sender_of_a_direction_in_use_has_staging_memory() {
    ranks(&[2]).on_the_stand_in_driver().run(|| {
        let mapped_mib = || {
            let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
            let mib_of = |line: &str| {
                let (start, end) = line.split(' ').next().unwrap().split_once('-').unwrap();
                let address = |hex| usize::from_str_radix(hex, 16).unwrap();
                (address(end) - address(start)) >> 20
            };
            maps.lines().filter(|line| line.contains("stand-in-gpu")).map(mib_of).sum::<usize>()
        };
        let with_hint = builder().hint("link_staging_mib", "3").build().unwrap();
        let with_default = builder().build().unwrap();
        for (group, expected_mib) in [(&with_hint, 3), (&with_default, 64)] {
            let before = mapped_mib();
            let link = group.link(1 - group.rank()).unwrap();
            let sent = 0..1_000_003;
            let mut values = buffer(group, &Vec::from_iter(sent.clone()));
            if group.rank() == 0 {
                link.send(&values).unwrap();
            } else {
                values = DeviceBuffer::zeroed(group.device(), DType::U32, sent.len()).unwrap();
                link.recv(&mut values).unwrap();
            }
            link.synchronize().unwrap();
            assert_holds(group, &values, sent);
            assert_eq!(mapped_mib() - before, expected_mib);
            group.barrier().unwrap();
        }
    });
}
