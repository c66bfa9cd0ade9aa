//! Two builds of NCCL in one process, each serving a group of its own.
//!
//! ```text
//! cargo build --example two-nccls
//! rankwise run --ranks 2 -- target/debug/examples/two-nccls /opt/a/libnccl.so.2 /opt/b/libnccl.so.2
//! ```

use rankwise::{
    CommBackend, Device, DeviceBuffer, Env, Error, ErrorKind, Nccl, ProcessGroup, ReduceOp,
};

fn main() -> rankwise::Result<()> {
    let paths: Vec<_> = std::env::args_os().skip(1).collect();
    let [first, second] = &paths[..] else {
        return Err(Error::new(ErrorKind::InvalidArgument, "give the paths of two NCCL libraries"));
    };
    let backends = [("first", Nccl::open(Some(first))?), ("second", Nccl::open(Some(second))?)];
    let env = Env::read()?;
    let device = Device::cuda_for_rank()?;
    let mut groups = Vec::new();
    for (name, backend) in backends {
        groups.push(
            ProcessGroup::builder(device.clone())
                .env(env.clone())
                .name(name)
                .build_with(backend)?,
        );
    }

    // Both groups use the device's one stream, so their kernels never overlap.
    let mut value = DeviceBuffer::from_slice(&device, &[1_u32])?;
    for group in &groups {
        group.all_reduce(&mut value, ReduceOp::Sum)?;
        group.synchronize()?;
        println!(
            "rank {}: {} after {}",
            group.rank(),
            value.to_vec::<u32>()?[0],
            group.backend_info()
        );
    }
    groups.iter().try_for_each(ProcessGroup::destroy)
}
