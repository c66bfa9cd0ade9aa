//! What a hook with a continuation adds to a step that does nothing but average 8 MiB of gradients.
//! It is one rank of a job; `--gpu` puts it on the GPU.

mod median;

use std::process::ExitCode;
use std::time::Instant;

use rankwise::{Chain, DType, Device, DeviceBuffer, ProcessGroup, ReduceOp, Result};
use rankwise_ddp::{Bucket, DataParallel};

use crate::median::median;

const TARGET: f64 = 1.01;
const PARAMETERS: usize = 8;
const LEN: usize = 1 << 18;
const ROUNDS_PER_ALLOCATION: usize = 10;

fn with_then(group: &ProcessGroup, bucket: Bucket) -> Result<Chain<Bucket>> {
    Ok(group.start().all_reduce(bucket, ReduceOp::Avg)?.then(|bucket, _| Ok(bucket)).into())
}

fn main() -> Result<ExitCode> {
    let on_gpu = std::env::args().any(|arg| arg == "--gpu");
    let group =
        ProcessGroup::from_env(if on_gpu { Device::cuda_for_rank()? } else { Device::host() })?;
    let builder = || DataParallel::builder(&group).bucket_bytes(2 * LEN * size_of::<f32>());
    let shapes = [[LEN]; PARAMETERS];
    // In `contenders` and `times`, index 0 has no hook and index 1 has one.
    let mut contenders: Vec<DataParallel> = Vec::new();
    let gradient = DeviceBuffer::zeroed(group.device(), DType::F32, LEN)?;

    let mut times = [Vec::new(), Vec::new()];
    let rounds = if on_gpu { 200 } else { 2000 };
    for round in 0..rounds {
        // Where the buckets lie in memory matters more than the hook. So they are allocated again
        // and again, and the two contenders alternate in being allocated first.
        if round % ROUNDS_PER_ALLOCATION == 0 {
            let mut builders = [builder(), builder().hook(with_then)];
            let shift = round / ROUNDS_PER_ALLOCATION % 2;
            builders.rotate_left(shift);
            contenders =
                builders.into_iter().map(|builder| builder.build(shapes)).collect::<Result<_>>()?;
            contenders.rotate_left(shift);
        }
        for index in [round % 2, 1 - round % 2] {
            group.barrier()?;
            let start = Instant::now();
            for parameter in (0..PARAMETERS).rev() {
                contenders[index].ready(parameter, &gradient)?;
            }
            contenders[index].finish()?;
            group.synchronize()?;
            times[index].push(start.elapsed().as_secs_f64() * 1e3);
        }
    }
    // A ratio spans two rounds, so that each contender has gone first once.
    let pairs = times[1].chunks(2).zip(times[0].chunks(2));
    let ratio =
        median(pairs.map(|(hooked, plain)| hooked.iter().sum::<f64>() / plain.iter().sum::<f64>()));
    let [plain, hooked] = times.map(median);
    group.destroy()?;
    if group.rank() != 0 {
        return Ok(ExitCode::SUCCESS);
    }
    let outcome = if ratio <= TARGET { "met" } else { "MISSED" };
    println!(
        "no hook {plain:.3} ms, hook and then {hooked:.3} ms; ratio {ratio:.4}, at most {TARGET}: {outcome}"
    );
    Ok(if ratio > TARGET { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
