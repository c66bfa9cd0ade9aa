//! Tests of `rankwise-candle`. They run on the CPU, and with the `cuda` feature also on NCCL.

use candle_core::{DType, Device, Tensor};
use rankwise::ProcessGroup;
use rankwise_candle::{Result, TensorGroup, group_device};

/// Makes a test on the CPU and a test on NCCL out of each function that is named. `$sizes` are the jobs' on
/// the CPU, and NCCL gets the first.
macro_rules! on_each_device {
    ($sizes:tt: $($name:ident)*) => {$(
        mod $name {
            use candle_core::Device;
            use rankwise_candle::TensorGroup;
            use rankwise_tests::Ranks;

            fn run_on(device: &Device) {
                super::$name(&TensorGroup::from_env(device).unwrap()).unwrap();
            }

            #[test]
            fn on_the_cpu() {
                Ranks::processes(&$sizes).run(|| run_on(&Device::Cpu));
            }

            #[test]
            #[ignore = "needs a GPU, and the cuda feature"]
            fn on_nccl() {
                Ranks::sharing_a_gpu(&$sizes[..1]).run(|| run_on(&Device::new_cuda(0).unwrap()));
            }
        }
    )*};
}

mod checkpoints;
mod collectives;
mod data_parallel;
mod mismatches;
mod sharding;
mod types;

/// A tensor whose values differ for each rank.
fn input_for_rank(rank: usize, shape: (usize, usize, usize), device: &Device) -> Result<Tensor> {
    let len = (shape.0 * shape.1 * shape.2) as f32;
    Ok((Tensor::arange(0.0, len, device)?.reshape(shape)? + (100 * rank) as f64)?)
}

#[track_caller]
fn assert_same(actual: &Tensor, expected: &Tensor) {
    let values = |tensor: &Tensor| tensor.flatten_all()?.to_dtype(DType::F32)?.to_vec1::<f32>();
    assert_eq!(
        (actual.dims(), values(actual).unwrap()),
        (expected.dims(), values(expected).unwrap())
    );
}

/// A matrix of values between -1 and 1, which differ for each `frequency`.
fn synthetic(rows: usize, columns: usize, frequency: f64, device: &Device) -> Result<Tensor> {
    let values = (0..rows * columns).map(|at| ((at * at) as f64 * frequency).sin() as f32);
    Ok(Tensor::from_vec(values.collect(), (rows, columns), device)?)
}

/// A group of this rank alone.
fn alone(device: &Device) -> Result<TensorGroup> {
    TensorGroup::new(ProcessGroup::builder(group_device(device)?).build()?, device)
}

/// The result as one of rankwise, whose error it must be if it is one.
#[track_caller]
fn group_result<T>(result: Result<T>) -> rankwise::Result<T> {
    match result {
        Ok(value) => Ok(value),
        Err(rankwise_candle::Error::Group(error)) => Err(error),
        Err(other) => panic!("this is no error of rankwise: {other}"),
    }
}
