//! The host's time to queue one 1 KiB all-reduce: rankwise, bare NCCL and cudarc's wrapper, taking
//! turns in one process. `gpu.py` runs it.

use std::error::Error;
use std::mem::MaybeUninit;
use std::time::Instant;

use cudarc::driver::{CudaContext, DevicePtrMut};
use cudarc::nccl::{self, Comm, Id, result, sys};
use rankwise::{Device, ProcessGroup, RawSlice, ReduceOp};

const LEN: usize = 256;
/// Few enough that NCCL's own queue never fills.
const CALLS: u32 = 10;
const ROUNDS: usize = 60;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// One way to enqueue the all-reduce.
struct Contender<'a> {
    name: &'static str,
    enqueue: &'a mut dyn FnMut() -> Result<()>,
}

fn describe(error: result::NcclError) -> String {
    format!("{error:?}")
}

/// A new `ncclUniqueId` of rank 0's, on every rank.
fn shared_id(group: &ProcessGroup) -> Result<Id> {
    let own = Id::new().map_err(describe)?.internal().map(|byte| byte as u8);
    let bytes = group.broadcast_bytes(&own, 0)?;
    Ok(Id::uninit(std::array::from_fn(|index| bytes[index] as _)))
}

fn main() -> Result<()> {
    let stream = CudaContext::new(0)?.new_stream()?;
    let group = ProcessGroup::from_env(Device::cuda_stream(&stream)?)?;
    let rank = group.rank();
    let size = group.size();
    let wrapper =
        Comm::from_rank(stream.clone(), rank, size, shared_id(&group)?).map_err(describe)?;
    let id = sys::ncclUniqueId { internal: *shared_id(&group)?.internal() };
    let mut bare = MaybeUninit::uninit();
    // SAFETY: `bare` is valid for the write of a handle, and is read only if the init has succeeded,
    // which means that it has written one.
    let bare = unsafe {
        result::comm_init_rank(bare.as_mut_ptr(), size as i32, id, rank as i32)
            .map_err(describe)?;
        bare.assume_init()
    };

    let input = stream.clone_htod(&[rank as f32 + 1.0; LEN])?;
    let zeros = || stream.alloc_zeros::<f32>(LEN);
    let mut outputs = [zeros()?, zeros()?, zeros()?, zeros()?];
    let mut owned = Some((input.clone(), zeros()?));
    let [for_bare, for_raw, for_wrapper, for_slices] = &mut outputs;
    let mut raw_input = input.clone();
    let [from, to_bare, to_raw] = [&mut raw_input, for_bare, for_raw]
        .map(|slice| slice.device_ptr_mut(&stream).0 as *mut f32);
    // SAFETY: each pointer is to `LEN` initialised floats on this GPU. The slices live until after the
    // last synchronisation, and every access to them is on `stream`.
    let [raw_from, mut raw_to] =
        [from, to_raw].map(|ptr| unsafe { RawSlice::new(ptr, LEN, group.device().id()) });

    let float = sys::ncclDataType_t::ncclFloat32;
    let sum = sys::ncclRedOp_t::ncclSum;
    let contenders: [Contender<'_>; 5] = [
        Contender {
            name: "bare_nccl",
            enqueue: &mut || {
                // SAFETY: `bare` is a live communicator. Both pointers are to `LEN` floats that outlive the
                // work, and every access to them is on `stream`.
                let status = unsafe {
                    result::all_reduce(
                        from.cast(),
                        to_bare.cast(),
                        LEN,
                        float,
                        sum,
                        bare,
                        stream.cu_stream().cast(),
                    )
                };
                Ok(status.map(drop).map_err(describe)?)
            },
        },
        Contender {
            name: "rankwise_pointers",
            enqueue: &mut || Ok(group.all_reduce_into(&raw_from, &mut raw_to, ReduceOp::Sum)?),
        },
        Contender {
            name: "cudarc_wrapper",
            enqueue: &mut || {
                Ok(wrapper
                    .all_reduce(&input, for_wrapper, &nccl::ReduceOp::Sum)
                    .map(drop)
                    .map_err(describe)?)
            },
        },
        Contender {
            name: "rankwise_slices",
            enqueue: &mut || Ok(group.all_reduce_into(&input, for_slices, ReduceOp::Sum)?),
        },
        Contender {
            name: "rankwise_then",
            enqueue: &mut || {
                let (input, output) = owned.take().ok_or("the buffers are lost")?;
                let work = group.start().all_reduce_into(input, output, ReduceOp::Sum)?;
                owned = Some(work.then(|buffers, _| Ok(buffers)).stream_wait(group.device())?);
                Ok(())
            },
        },
    ];
    let mut samples = [const { Vec::new() }; 5];
    for round in 0..ROUNDS {
        // The start and the stride change, so that no contender always follows the same other one.
        let stride = 1 + round / 5 % 4;
        for position in 0..5 {
            let index = (round + position * stride) % 5;
            stream.synchronize()?;
            let start = Instant::now();
            for _ in 0..CALLS {
                (contenders[index].enqueue)()?;
            }
            samples[index].push((start.elapsed() / CALLS).as_secs_f64() * 1e6);
        }
    }
    let names = contenders.map(|contender| contender.name);

    let expected = [(size * (size + 1) / 2) as f32; LEN];
    let (_, owned_output) = owned.as_ref().ok_or("the buffers are lost")?;
    for (index, output) in outputs.iter().chain([owned_output]).enumerate() {
        let name = names[index];
        let times = &mut samples[index];
        if stream.clone_dtoh(output)? != expected {
            return Err(format!("{name} gave a wrong sum").into());
        }
        times.sort_by(f64::total_cmp);
        if rank == 0 {
            println!("{}", serde_json::json!({ "name": name, "enqueue_us": times[ROUNDS / 2] }));
        }
    }
    Ok(group.destroy()?)
}
