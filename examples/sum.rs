//! An application that names no backend. It gets `nccl` on a GPU and `shm` on the host, or whatever
//! the operator puts in `RANKWISE_BACKEND`.
//!
//! ```text
//! cargo build --example sum
//! rankwise run --ranks 2 -- target/debug/examples/sum [--gpu]
//! ```

use rankwise::{Device, DeviceBuffer, ProcessGroup, ReduceOp};

fn main() -> rankwise::Result<()> {
    let on_gpu = std::env::args().any(|arg| arg == "--gpu");
    let device = if on_gpu { Device::cuda_for_rank()? } else { Device::host() };
    let group = ProcessGroup::from_env(device)?;
    let mut value = DeviceBuffer::from_slice(group.device(), &[group.rank() as u32 + 1])?;
    group.all_reduce(&mut value, ReduceOp::Sum)?;
    group.synchronize()?;
    println!(
        "rank {}: the sum is {} on {}",
        group.rank(),
        value.to_vec::<u32>()?[0],
        group.backend_info()
    );
    group.destroy()
}
