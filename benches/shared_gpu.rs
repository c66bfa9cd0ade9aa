//! The time to complete an all-reduce, by the method in `shared_gpu.py`, which runs it as one rank.

mod median;

use std::error::Error;
use std::time::Instant;

use rankwise::{Device, DeviceBuffer, ProcessGroup, ReduceOp};

use crate::median::median;

const PAIRS: usize = 21;

fn main() -> Result<(), Box<dyn Error>> {
    let group = ProcessGroup::from_env(Device::cuda(0)?.with_new_stream()?)?;
    for bytes in [1 << 10, 1 << 20, 1 << 26] {
        let mine = vec![(group.rank() + 1) as f32; bytes / size_of::<f32>()];
        let mut values = DeviceBuffer::from_slice(group.device(), &mine)?;
        let mut times = Vec::with_capacity(PAIRS);
        for _ in 0..PAIRS {
            let start = Instant::now();
            for _ in 0..2 {
                group.all_reduce(&mut values, ReduceOp::Sum)?;
                group.synchronize()?;
            }
            times.push(start.elapsed().as_secs_f64() * 1e6 / 2.0);
        }
        let ranks = group.size() as f32;
        let expected = (ranks + 1.0) / 2.0 * ranks.powi(2 * PAIRS as i32);
        if values.to_vec::<f32>()?.iter().any(|&sum| sum != expected) {
            return Err("the sum is wrong".into());
        }
        if group.rank() == 0 {
            println!("{}", serde_json::json!({ "bytes": bytes, "median_us": median(times) }));
        }
    }
    Ok(group.destroy()?)
}
