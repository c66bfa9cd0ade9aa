//! What a link costs in GPU memory, and its bandwidth, between two ranks that share GPU 0.
//!
//! The arguments are hints, as `NAME=VALUE`. Under a launcher this is one of two processes; otherwise
//! the ranks are threads, which do not take turns on the GPU.

mod median;

use std::error::Error;
use std::sync::Arc;
use std::time::Instant;

use cudarc::driver::CudaContext;
use rankwise::{Builder, DType, Device, DeviceBuffer, Env, Link, MemoryStore, ProcessGroup};

use crate::median::median;

type Outcome<T> = Result<T, Box<dyn Error + Send + Sync>>;

const SIZES_MIB: [usize; 2] = [1, 256];
const SAMPLES: usize = 9;
const TRANSFERS_PER_SAMPLE: usize = 4;

fn main() -> Outcome<()> {
    let env = Env::read()?;
    if env.size() > 1 {
        return run_rank(builder()?.env(env));
    }
    let store = Arc::new(MemoryStore::new());
    let [sender, receiver] = [builder()?.rank(0, 2, store.clone()), builder()?.rank(1, 2, store)];
    let receiver = std::thread::spawn(|| run_rank(receiver));
    run_rank(sender)?;
    receiver.join().map_err(|_| "rank 1 panicked")?
}

fn builder() -> Outcome<Builder> {
    let mut builder = ProcessGroup::builder(Device::cuda(0)?.with_new_stream()?);
    for hint in std::env::args().skip(1) {
        let (name, value) = hint.split_once('=').ok_or("usage: gpu-link [NAME=VALUE]...")?;
        builder = builder.hint(name, value);
    }
    Ok(builder)
}

fn run_rank(builder: Builder) -> Outcome<()> {
    let group = builder.build()?;
    let zeros = |bytes| DeviceBuffer::zeroed(group.device(), DType::U8, bytes);
    let buffers = SIZES_MIB.map(|mib| zeros(mib << 20));
    let [first, mut second] = [zeros(1024)?, zeros(1024)?];
    let context = CudaContext::new(0)?;
    let free_bytes = || -> Outcome<usize> {
        group.barrier()?;
        let free_bytes = context.mem_get_info()?.0;
        group.barrier()?;
        Ok(free_bytes)
    };

    let free_before = free_bytes()?;
    let link = group.link(1 - group.rank())?;
    link.send(&first)?;
    link.recv(&mut second)?;
    link.synchronize()?;
    let cost_mib = (free_before.saturating_sub(free_bytes()?) >> 20) / 2;

    let mut line = format!("{cost_mib} MiB for each rank");
    for (mib, buffer) in SIZES_MIB.into_iter().zip(buffers) {
        let seconds = time_transfer(&group, &link, buffer?)?;
        line += &format!("; {:.1} GB/s at {mib} MiB", (mib << 20) as f64 / seconds / 1e9);
    }
    // The receiver is the one that knows when the data has arrived.
    if group.rank() == 1 {
        println!("{line}");
    }
    Ok(group.destroy()?)
}

/// The median seconds for one transfer from rank 0 to rank 1.
fn time_transfer(group: &ProcessGroup, link: &Link, mut buffer: DeviceBuffer) -> Outcome<f64> {
    let mut times = Vec::new();
    for _ in 0..SAMPLES {
        group.barrier()?;
        let start = Instant::now();
        for _ in 0..TRANSFERS_PER_SAMPLE {
            let start = link.start();
            let work = if group.rank() == 0 { start.send(buffer)? } else { start.recv(buffer)? };
            buffer = work.wait()?;
        }
        times.push(start.elapsed().as_secs_f64() / TRANSFERS_PER_SAMPLE as f64);
    }
    Ok(median(times))
}
