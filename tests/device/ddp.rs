//! Buckets and hooks, on the host and on real NCCL ranks.

use std::fmt::Debug;

use rankwise::ErrorKind::{Aborted, InvalidArgument, Mismatch, System};
use rankwise::ReduceOp::{Avg, Sum};
use rankwise::{
    Chain, DType, Device, DeviceBuffer, Element, Error, ProcessGroup, Result, bf16, f16,
};
use rankwise_ddp::{Bucket, CommHook, DataParallel, hooks};
use rankwise_tests::{Ranks, assert_error};

const SHAPES: [&[usize]; 5] = [&[300, 20], &[20], &[0], &[10, 4, 9], &[]];

fn all_cases(device: Device) {
    let group = &ProcessGroup::from_env(device).unwrap();
    each_hook_gives_its_expected_average(group);
    power_sgd_finds_a_low_rank_and_feeds_back_the_rest(group);
    gradients_accumulate_and_may_be_missing(group);
    gradients_may_have_16_bits(group, bf16::from_f32);
    gradients_may_have_16_bits(group, f16::from_f32);
    bad_calls_change_nothing_and_a_failed_hook_fails_all(group);
}

#[test]
fn on_the_host() {
    Ranks::processes(&[2, 3]).run(|| all_cases(Device::host()));
}

#[test]
#[ignore = "needs a GPU"]
fn on_nccl() {
    Ranks::sharing_a_gpu(&[2]).run(|| all_cases(Device::cuda(0).unwrap()));
}

type Gradients = [Vec<f32>; 5];

/// Gradients of [`SHAPES`], each seen as a matrix whose elements are `value(row, column)`.
fn gradients(value: impl Fn(usize, usize) -> f32) -> Gradients {
    SHAPES.map(|shape| {
        let len = shape.iter().product::<usize>();
        let rows = shape.first().map_or(1, |&rows| rows.max(1));
        (0..len).map(|at| value(at / (len / rows), at % (len / rows))).collect()
    })
}

fn noisy(rank: usize) -> Gradients {
    gradients(|row, column| {
        ((row * 31 + column * column * 7 + row * column + rank * 13) as f32).sin()
    })
}

fn upload(group: &ProcessGroup, values: &[f32]) -> DeviceBuffer {
    DeviceBuffer::from_slice(group.device(), values).unwrap()
}

fn build(group: &ProcessGroup, hook: impl CommHook + 'static) -> DataParallel {
    DataParallel::builder(group).bucket_bytes(1000).hook(hook).build(SHAPES).unwrap()
}

fn finish(group: &ProcessGroup, parallel: &mut DataParallel) -> Gradients {
    parallel.finish().unwrap();
    std::array::from_fn(|index| {
        let mut average =
            DeviceBuffer::zeroed(group.device(), DType::F32, SHAPES[index].iter().product())
                .unwrap();
        parallel.read(index, &mut average).unwrap();
        average.to_vec().unwrap()
    })
}

/// Each rank reports its gradients in another order.
fn step(group: &ProcessGroup, parallel: &mut DataParallel, own: &Gradients) -> Gradients {
    for index in (0..5).map(|position| position * (group.rank() + 1) % 5) {
        parallel.ready(index, &upload(group, &own[index])).unwrap();
    }
    finish(group, parallel)
}

fn plain_average(group: &ProcessGroup, own: &Gradients) -> Gradients {
    own.each_ref().map(|values| {
        let mut buffer = upload(group, values);
        group.all_reduce(&mut buffer, Avg).unwrap();
        buffer.to_vec().unwrap()
    })
}

/// The largest difference between two elements, or NaN if any difference is NaN.
fn max_difference(a: &Gradients, b: &Gradients) -> f32 {
    let mut largest = 0.0;
    for (a, b) in a.concat().iter().zip(b.concat()) {
        let difference = (a - b).abs();
        if difference > largest || difference.is_nan() {
            largest = difference;
        }
    }
    largest
}

fn each_hook_gives_its_expected_average(group: &ProcessGroup) {
    fn tenfold(group: &ProcessGroup, bucket: Bucket) -> Result<Chain<Bucket>> {
        let work = group.start().all_reduce(bucket, Avg)?;
        Ok(work.then(|mut bucket, device| bucket.scale(10.0, device).map(|()| bucket)).into())
    }
    fn two_stages(group: &ProcessGroup, bucket: Bucket) -> Result<Chain<Bucket>> {
        let first = group.start().all_reduce(bucket, Avg)?;
        let group = group.clone();
        Ok(first.and_then(move |mut bucket, device| {
            bucket.scale(4.0, device)?;
            Ok(group.start().all_reduce(bucket, Sum)?)
        }))
    }
    let own = &noisy(group.rank());
    let exact = plain_average(group, own);
    let map_exact = |change: &dyn Fn(f32) -> f32| -> Gradients {
        exact.each_ref().map(|values| values.iter().map(|&x| change(x)).collect())
    };
    assert_eq!(step(group, &mut build(group, hooks::AllReduce), own), exact);
    assert_eq!(step(group, &mut build(group, tenfold), own), map_exact(&|x| 10.0 * x));
    assert_eq!(
        step(group, &mut build(group, two_stages), own),
        map_exact(&|x| (4 * group.size()) as f32 * x)
    );

    let mut with_f16 = build(group, hooks::F16);
    let mut with_bf16 = build(group, hooks::BF16);
    for _ in 0..2 {
        let f16_average = step(group, &mut with_f16, own);
        let bf16_average = step(group, &mut with_bf16, own);
        assert!(max_difference(&f16_average, &exact) < 1e-3);
        assert!(f16_average.concat().iter().all(|&x| f16::from_f32(x).to_f32() == x));
        assert!(max_difference(&bf16_average, &exact) < 8e-3);
        assert!(bf16_average.concat().iter().all(|&x| bf16::from_f32(x).to_f32() == x));
    }
}

fn power_sgd_finds_a_low_rank_and_feeds_back_the_rest(group: &ProcessGroup) {
    let mut parallel = build(group, hooks::PowerSgd::new(2).unwrap().after(1));
    let own = &noisy(group.rank());
    let exact = plain_average(group, own);
    assert_eq!(step(group, &mut parallel, own), exact);

    let overflowed = step(group, &mut parallel, &gradients(|_, _| f32::INFINITY));
    assert!(overflowed.concat().iter().all(|value| !value.is_finite()));
    let zeros = gradients(|_, _| 0.0);
    assert_eq!(step(group, &mut parallel, &zeros), zeros);
    let low_rank =
        &gradients(|row, column| (row as f32).cos() * (column + group.rank()) as f32 / 20.0);
    let total = [(); 2].map(|()| step(group, &mut parallel, low_rank));
    let twice =
        plain_average(group, low_rank).map(|values| values.iter().map(|x| 2.0 * x).collect());
    let add = |a: &Gradients, b: &Gradients, weight: f32| {
        std::array::from_fn(|at| a[at].iter().zip(&b[at]).map(|(a, b)| a + weight * b).collect())
    };
    assert!(max_difference(&add(&total[0], &total[1], 1.0), &twice) < 1e-4);

    // One step misses most of a matrix of full rank, but nothing is lost in the long run.
    let steps: Vec<_> = (0..300).map(|_| step(group, &mut parallel, own)).collect();
    let mean = steps.iter().fold(zeros, |mean, step| add(&mean, step, 1.0 / 300.0));
    let [first, long_run] = [&steps[0], &mean].map(|estimate| max_difference(estimate, &exact));
    assert!(first > 0.5 && long_run < 0.1, "{first}, {long_run}");
    let last = bytes_of(&steps[299]);
    assert_eq!(group.broadcast_bytes(&last, 0).unwrap(), last);
}

fn bytes_of(gradients: &Gradients) -> Vec<u8> {
    gradients.concat().iter().flat_map(|value| value.to_le_bytes()).collect()
}

fn gradients_accumulate_and_may_be_missing(group: &ProcessGroup) {
    let mut parallel = build(group, hooks::AllReduce);
    let ones = gradients(|_, _| group.size() as f32);
    let mut weights =
        gradients(|_, _| group.rank() as f32 + 7.0).map(|values| upload(group, &values));
    assert_error(parallel.broadcast_parameters(&mut weights[1..]), InvalidArgument, "their shapes");
    parallel.broadcast_parameters(&mut weights).unwrap();
    assert_eq!(weights[4].to_vec::<f32>().unwrap(), [7.0]);

    let calls = || group.dump().operations.last().unwrap().sequence;
    let before = calls();
    for index in [0, 1, 2, 3, 4, 0] {
        parallel.accumulate(index, &upload(group, &ones[index])).unwrap();
    }
    assert_eq!(calls(), before);
    for index in [4, 3] {
        parallel.ready(index, &upload(group, &ones[index])).unwrap();
    }
    group.synchronize().unwrap();
    assert_eq!(calls(), before + 1, "a bucket starts as soon as it is full");
    let firsts =
        |averages: Gradients| averages.map(|values| values.first().map(|value| value.round()));
    let size = Some(group.size() as f32);
    let twice = size.map(|size| 2.0 * size);
    assert_eq!(firsts(finish(group, &mut parallel)), [twice, size, None, twice, twice]);

    if group.rank() == 1 {
        parallel.ready(3, &upload(group, &ones[3])).unwrap();
    }
    assert_eq!(
        firsts(finish(group, &mut parallel)),
        [Some(0.0), Some(0.0), None, Some(1.0), Some(0.0)]
    );
}

fn gradients_may_have_16_bits<T: Element + PartialEq + Debug>(
    group: &ProcessGroup,
    narrow: fn(f32) -> T,
) {
    const LEN: usize = 2500;
    let buffer = |value: &dyn Fn(usize) -> f32| {
        DeviceBuffer::from_slice(group.device(), &Vec::from_iter((0..LEN).map(value).map(narrow)))
            .unwrap()
    };
    let mut parallel = DataParallel::builder(group).build([[LEN]]).unwrap();
    // A sum in 16 bits would lose the second term.
    parallel.accumulate(0, &buffer(&|_| 8192.0)).unwrap();
    parallel.accumulate(0, &buffer(&|at| (at % 7 + 2 * group.rank()) as f32)).unwrap();
    parallel.ready(0, &buffer(&|_| -8192.0)).unwrap();
    parallel.finish().unwrap();
    let mut average = buffer(&|_| -1.0);
    parallel.read(0, &mut average).unwrap();
    let expected = buffer(&|at| (at % 7 + group.size() - 1) as f32);
    assert_eq!(average.to_vec::<T>().unwrap(), expected.to_vec::<T>().unwrap());
    let mut wide = DeviceBuffer::zeroed(group.device(), DType::F64, LEN).unwrap();
    assert_error(parallel.read(0, &mut wide), InvalidArgument, "or as many bf16 or f16");
}

fn bad_calls_change_nothing_and_a_failed_hook_fails_all(group: &ProcessGroup) {
    let shapes = if group.rank() == 1 { [[3, 2]] } else { [[2, 3]] };
    let error = assert_error(DataParallel::builder(group).build(shapes), Mismatch, "shapes");
    assert_eq!(error.ranks(), [1]);
    let mut parallel = build(group, hooks::AllReduce);
    let mut one = upload(group, &[3.0]);
    assert_error(parallel.ready(5, &one), InvalidArgument, "no parameter 5");
    assert_error(parallel.ready(1, &one), InvalidArgument, "it is f32[1], but must be f32[20]");
    assert_error(parallel.read(4, &mut one), InvalidArgument, "call finish");
    parallel.ready(4, &one).unwrap();
    assert_error(parallel.ready(4, &one), InvalidArgument, "ready already");
    assert_eq!(finish(group, &mut parallel)[4], [3.0]);

    let failing_hook = |group: &ProcessGroup, bucket| match group.rank() {
        1 => Err(Error::system("compress", "no")),
        _ => hooks::AllReduce.run(group, bucket),
    };
    let mut parallel = build(group, failing_hook);
    // No rank may fail the group while another is still building on it, so they wait in a second one.
    let independent = ProcessGroup::from_env(group.device().clone()).unwrap();
    independent.barrier().unwrap();
    let result = parallel.finish().and_then(|()| group.synchronize());
    assert_error(result, if group.rank() == 1 { System } else { Aborted }, "cannot compress");
}
