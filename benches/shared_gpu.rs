//! The time to complete all-reduces, by the method in `shared_gpu.py`, which runs it as one rank.

mod median;

use std::error::Error;
use std::time::Instant;

use cudarc::driver::sys::cuMemsetD32Async;
use rankwise::{DType, Device, DeviceBuffer, ProcessGroup, ReduceOp};
use serde_json::json;

use crate::median::median;

type Outcome<T> = Result<T, Box<dyn Error>>;

const PAIRS: usize = 21;
const MANY_TENSORS: usize = 100;
const REGISTERED_LEN: usize = (64 << 20) / size_of::<f32>();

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

/// The median microseconds to write the whole of `buffer` and then sum it.
fn time_with_write(group: &ProcessGroup, mut buffer: DeviceBuffer) -> Outcome<f64> {
    let own = (group.rank() + 1) as f32;
    let stream = group.device().stream().0.cast();
    let mut times = Vec::with_capacity(PAIRS);
    for _ in 0..PAIRS {
        let start = Instant::now();
        for _ in 0..2 {
            let written = buffer.use_on(group.device(), |raw| {
                // SAFETY: the buffer holds that many words, and `use_on` orders its uses with this stream.
                Ok(unsafe { cuMemsetD32Async(raw.ptr() as u64, own.to_bits(), raw.len(), stream) })
            });
            written?.result()?;
            group.all_reduce(&mut buffer, ReduceOp::Sum)?;
            group.synchronize()?;
        }
        times.push(start.elapsed().as_secs_f64() * 1e6 / 2.0);
    }
    let expected = (1..=group.size()).sum::<usize>() as f32;
    if buffer.to_vec::<f32>()?.iter().any(|&sum| sum != expected) {
        return Err("the sum is wrong".into());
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
    } else if std::env::args().any(|argument| argument == "--registered") {
        let ordinary = DeviceBuffer::zeroed(group.device(), DType::F32, REGISTERED_LEN)?;
        let ordinary_us = time_with_write(&group, ordinary)?;
        let registered_us = time_with_write(&group, group.alloc::<f32>(REGISTERED_LEN)?)?;
        rows.push(json!({ "ordinary_us": ordinary_us, "registered_us": registered_us }));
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
