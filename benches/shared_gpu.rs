//! The time to complete all-reduces, by the method in `shared_gpu.py`, which runs it as one rank.

mod median;

use std::error::Error;
use std::time::Instant;

use rankwise::{Device, DeviceBuffer, ProcessGroup, ReduceOp};
use serde_json::json;

use crate::median::median;

type Outcome<T> = Result<T, Box<dyn Error>>;

const PAIRS: usize = 21;
const MANY_TENSORS: usize = 100;

/// The median microseconds until `count` tensors of `bytes` each are summed.
fn time(group: &ProcessGroup, count: usize, bytes: usize, is_coalesced: bool) -> Outcome<f64> {
    let own = vec![(group.rank() + 1) as f32; bytes / size_of::<f32>()];
    let tensors = (0..count).map(|_| DeviceBuffer::from_slice(group.device(), &own));
    let mut tensors = tensors.collect::<rankwise::Result<Vec<_>>>()?;
    let mut times = Vec::with_capacity(PAIRS);
    for _ in 0..PAIRS {
        let start = Instant::now();
        for _ in 0..2 {
            let mut each = tensors.iter_mut();
            if is_coalesced {
                group
                    .coalesce(|calls| each.for_each(|one| calls.all_reduce(one, ReduceOp::Sum)))?;
            } else {
                each.try_for_each(|one| group.all_reduce(one, ReduceOp::Sum))?;
            }
            group.synchronize()?;
        }
        times.push(start.elapsed().as_secs_f64() * 1e6 / 2.0);
    }
    let ranks = group.size() as f32;
    let expected = (ranks + 1.0) / 2.0 * ranks.powi(2 * PAIRS as i32);
    for tensor in &tensors {
        if tensor.to_vec::<f32>()?.iter().any(|&sum| sum != expected) {
            return Err("the sum is wrong".into());
        }
    }
    Ok(median(times))
}

fn main() -> Outcome<()> {
    let group = ProcessGroup::from_env(Device::cuda(0)?.with_new_stream()?)?;
    let mut rows = Vec::new();
    if std::env::args().any(|argument| argument == "--many") {
        let apart_us = time(&group, MANY_TENSORS, 4 << 10, false)?;
        let coalesced_us = time(&group, MANY_TENSORS, 4 << 10, true)?;
        rows.push(json!({ "apart_us": apart_us, "coalesced_us": coalesced_us }));
    } else {
        for bytes in [1 << 10, 1 << 20, 1 << 26] {
            rows.push(json!({ "bytes": bytes, "median_us": time(&group, 1, bytes, false)? }));
        }
    }
    if group.rank() == 0 {
        rows.iter().for_each(|row| println!("{row}"));
    }
    Ok(group.destroy()?)
}
