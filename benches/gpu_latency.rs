//! The time until all-reduces have completed, for rankwise and for bare NCCL, which take turns.
//!
//! The two ranks are threads on GPU 0, so no socket and no switch of contexts hides the latency. That needs
//! NCCL 2.30 or newer, and the variables that `just bench-gpu` sets.

mod median;

use std::error::Error;
use std::process::ExitCode;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Instant;

use cudarc::driver::{CudaContext, CudaStream};
use nccl_sys::{Nccl, ncclComm_t, ncclDataType_t, ncclRedOp_t, ncclResult_t, ncclUniqueId};
use rankwise::{Device, DeviceBuffer, MemoryStore, ProcessGroup, RawBuffer, ReduceOp};

use crate::median::median;

type Outcome<T> = Result<T, Box<dyn Error + Send + Sync>>;

/// Enough that the median is not among the first calls, during which the group's log of calls still grows.
const SAMPLES: usize = 1001;

struct Case {
    name: &'static str,
    bytes: usize,
    tensors: usize,
    is_coalesced: bool,
    /// Only rankwise's buffers are then registered.
    is_registered: bool,
    /// The most that rankwise may take, as a multiple of bare NCCL's time.
    max_ratio: Option<f64>,
}

const ONE: Case = Case {
    name: "1 KiB",
    bytes: 1 << 10,
    tensors: 1,
    is_coalesced: false,
    is_registered: false,
    max_ratio: None,
};
const MANY: Case = Case { name: "100 of 4 KiB, apart", bytes: 4 << 10, tensors: 100, ..ONE };
const CASES: [Case; 6] = [
    Case { max_ratio: Some(1.05), ..ONE },
    Case { name: "1 MiB", bytes: 1 << 20, ..ONE },
    Case { name: "64 MiB", bytes: 64 << 20, ..ONE },
    Case { name: "64 MiB, registered", bytes: 64 << 20, is_registered: true, ..ONE },
    MANY,
    Case { name: "100 of 4 KiB, coalesced", is_coalesced: true, max_ratio: Some(1.2), ..MANY },
];

fn check(status: ncclResult_t) -> Outcome<()> {
    if status == ncclResult_t::ncclSuccess {
        Ok(())
    } else {
        Err(format!("NCCL gave {status:?}").into())
    }
}

/// A communicator of its own, on the library that the group has loaded.
struct Bare {
    api: Nccl,
    comm: ncclComm_t,
    stream: Arc<CudaStream>,
}

impl Bare {
    fn new(group: &ProcessGroup, stream: Arc<CudaStream>) -> Outcome<Self> {
        let path = group.backend_info().library.as_ref().ok_or("the backend has no library")?;
        let mut id = ncclUniqueId { internal: [0; 128] };
        let mut comm = ptr::null_mut();
        // SAFETY: the group has loaded this file as NCCL already. Both calls write only to local variables.
        let api = unsafe {
            let api = Nccl::new(path)?;
            if group.rank() == 0 {
                check(api.ncclGetUniqueId(&mut id))?;
            }
            let bytes = group.broadcast_bytes(&id.internal.map(|byte| byte as u8), 0)?;
            id.internal = std::array::from_fn(|index| bytes[index] as _);
            check(api.ncclCommInitRank(&mut comm, 2, id, group.rank() as i32))?;
            api
        };
        Ok(Self { api, comm, stream })
    }

    /// # Safety
    /// The tensors are `f32` on this GPU, and nothing else uses them until this returns.
    unsafe fn all_reduce(&self, tensors: &[RawBuffer], is_coalesced: bool) -> Outcome<()> {
        let stream = self.stream.cu_stream().cast();
        // SAFETY: the communicator and the stream are live, and the caller vouches for the tensors.
        unsafe {
            if is_coalesced {
                check(self.api.ncclGroupStart())?;
            }
            for tensor in tensors {
                let data = tensor.ptr().cast();
                let (float, max) = (ncclDataType_t::ncclFloat32, ncclRedOp_t::ncclMax);
                check(self.api.ncclAllReduce(
                    data,
                    data,
                    tensor.len(),
                    float,
                    max,
                    self.comm,
                    stream,
                ))?;
            }
            if is_coalesced {
                check(self.api.ncclGroupEnd())?;
            }
        }
        Ok(self.stream.synchronize()?)
    }
}

fn all_reduce(
    group: &ProcessGroup,
    tensors: &mut [DeviceBuffer],
    is_coalesced: bool,
) -> Outcome<()> {
    let tensors = tensors.iter_mut();
    if is_coalesced {
        group
            .coalesce(|calls| tensors.for_each(|tensor| calls.all_reduce(tensor, ReduceOp::Max)))?;
    } else {
        for tensor in tensors {
            group.all_reduce(tensor, ReduceOp::Max)?;
        }
    }
    Ok(group.synchronize()?)
}

/// A barrier of the two threads. It spins, since waking a thread takes as long as the call that is timed.
fn meet(arrivals: &AtomicUsize, group: &ProcessGroup) -> Outcome<()> {
    let target = (arrivals.fetch_add(1, SeqCst) + 1).next_multiple_of(2);
    let start = Instant::now();
    while arrivals.load(SeqCst) < target {
        if start.elapsed().as_secs() > 0 {
            group.check()?;
        }
    }
    Ok(())
}

fn make_tensors(
    group: &ProcessGroup,
    case: &Case,
    is_registered: bool,
) -> Outcome<Vec<DeviceBuffer>> {
    let values = vec![group.rank() as f32 + 1.0; case.bytes / size_of::<f32>()];
    let mut tensors = Vec::new();
    for _ in 0..case.tensors {
        if is_registered {
            let mut tensor = group.alloc::<f32>(values.len())?;
            tensor.write_bytes(&values[0].to_ne_bytes().repeat(values.len()))?;
            tensors.push(tensor);
        } else {
            tensors.push(DeviceBuffer::from_slice(group.device(), &values)?);
        }
    }
    Ok(tensors)
}

/// Returns whether the case has met its target, if it has one.
fn run_case(
    group: &ProcessGroup,
    bare: &Bare,
    arrivals: &AtomicUsize,
    case: &Case,
) -> Outcome<bool> {
    let mut ours = make_tensors(group, case, case.is_registered)?;
    let theirs = make_tensors(group, case, false)?;
    let raw = theirs.iter().map(|tensor| tensor.use_on(group.device(), Ok));
    let raw = raw.collect::<rankwise::Result<Vec<_>>>()?;
    bare.stream.synchronize()?;

    let mut our_times = Vec::new();
    let mut bare_times = Vec::new();
    for sample in 0..2 * SAMPLES {
        // The order is ABBA, so that neither always follows the other.
        let is_ours = matches!(sample % 4, 0 | 3);
        meet(arrivals, group)?;
        let start = Instant::now();
        if is_ours {
            all_reduce(group, &mut ours, case.is_coalesced)?;
        } else {
            // SAFETY: `theirs` owns the tensors, and is not used before the loop has ended.
            unsafe { bare.all_reduce(&raw, case.is_coalesced) }?;
        }
        let times = if is_ours { &mut our_times } else { &mut bare_times };
        times.push(start.elapsed().as_secs_f64() * 1e6);
    }
    for tensor in ours.iter().chain(&theirs) {
        if tensor.to_vec::<f32>()?.iter().any(|&largest| largest != 2.0) {
            return Err(format!("{}: a result is wrong", case.name).into());
        }
    }

    let [our_us, bare_us] = [our_times, bare_times].map(median);
    let ratio = our_us / bare_us;
    let is_met = case.max_ratio.is_none_or(|max_ratio| ratio <= max_ratio);
    if group.rank() == 0 {
        let outcome = if is_met { "met" } else { "MISSED" };
        let verdict =
            case.max_ratio.map_or(String::new(), |most| format!(" at most {most}: {outcome}"));
        println!("| {} | {our_us:.1} | {bare_us:.1} | {ratio:.3} |{verdict}", case.name);
    }
    Ok(is_met)
}

fn run_rank(rank: usize, store: Arc<MemoryStore>, arrivals: &AtomicUsize) -> Outcome<bool> {
    let stream = CudaContext::new(0)?.new_stream()?;
    let builder = ProcessGroup::builder(Device::cuda_stream(&stream)?).backend("nccl");
    let group = builder.rank(rank, 2, store).build()?;
    let run_cases = || -> Outcome<bool> {
        let bare = Bare::new(&group, stream)?;
        if rank == 0 {
            println!("{}\n| us | rankwise | bare NCCL | Times as long |", group.backend_info());
        }
        CASES
            .iter()
            .try_fold(true, |all_met, case| Ok(run_case(&group, &bare, arrivals, case)? && all_met))
    };
    let all_met = run_cases().inspect_err(|error| group.abort(error))?;
    group.destroy()?;
    Ok(all_met)
}

fn main() -> Outcome<ExitCode> {
    let store = Arc::new(MemoryStore::new());
    let arrivals = AtomicUsize::new(0);
    let all_met = std::thread::scope(|scope| {
        let peer = scope.spawn(|| run_rank(1, Arc::clone(&store), &arrivals));
        let all_met = run_rank(0, Arc::clone(&store), &arrivals)?;
        peer.join().map_err(|_| "rank 1 panicked")??;
        Outcome::Ok(all_met)
    })?;
    Ok(if all_met { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
