//! The driver calls that a [`DeviceRuntime`] lacks: CUDA IPC, stream memory operations, and the
//! kernels of `reduce.cu`.

use std::collections::HashMap;
use std::ffi::{CStr, CString};

use cudarc::driver::sys;
use rankwise_backend::{
    DType, DeviceRuntime, Error, ErrorKind, RawBuffer, ReduceOp, Result, Stream,
};
use rankwise_cuda::kernel::{Arg, Kernel, Module, PerGpu};
use rankwise_cuda::{Cuda, failed};

use crate::free_guard::FreeGuard;
use crate::layout::MAX_RANKS;

/// The block size that `reduce.cu` assumes.
const THREADS_PER_BLOCK: usize = 256;
/// The size of `Vector` in `reduce.cu`: what a thread reduces at a time.
pub const VECTOR_BYTES: usize = 16;
/// The element types for which `reduce.cu` has a kernel.
pub const KERNEL_TYPES: [DType; 14] = {
    use DType::*;
    [I8, U8, I16, U16, I32, U32, I64, U64, F8E4M3, F8E5M2, F16, BF16, F32, F64]
};
/// The reductions that those kernels have.
pub const KERNEL_REDUCTIONS: [ReduceOp; 9] = {
    use ReduceOp::*;
    [Sum, Prod, Min, Max, Avg, BitAnd, BitOr, BitXor, PreMulSum]
};
/// `SCALE` in `enum Op` of `reduce.cu`.
const SCALE_OP_CODE: i32 = 8;
/// The largest grid. For a longer buffer, each thread reduces several vectors.
const MAX_BLOCKS: usize = 2048;
/// The length of `Copies` in `reduce.cu`. A kernel's parameters may take 4 KiB.
const COPIES_PER_KERNEL: usize = 128;
/// One block makes each of those copies, so the driver's own is faster for a longer one.
const MAX_KERNEL_COPY_BYTES: usize = 64 << 10;
/// CUDA 12, the first whose stream memory operations need no option of the kernel module.
const MIN_DRIVER_VERSION: i32 = 12_000;
/// Volta.
const MIN_COMPUTE_CAPABILITY: i32 = 7;

/// The bytes of a `CUipcMemHandle`.
pub type IpcHandle = [u8; 64];

/// `Copy` in `reduce.cu`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct DeviceCopy {
    pub to: *mut u8,
    pub from: *mut u8,
    pub bytes: usize,
}

/// A GPU with the kernels loaded, which all of this process's communicators on it share.
pub struct Gpu {
    pub runtime: Cuda,
    pub free_guard: FreeGuard,
    kernels: Kernels,
}

struct Kernels {
    reduce: HashMap<DType, Kernel>,
    copy_all: Kernel,
    copy_unless: Kernel,
}

impl Gpu {
    pub fn open(ordinal: usize) -> Result<&'static Self> {
        static OPENED: PerGpu<Gpu> = PerGpu::new();
        OPENED.get_or_load(ordinal, |runtime| {
            check_supported(&runtime).map_err(as_unavailable)?;
            let kernels = load_kernels(&runtime).map_err(as_unavailable)?;
            Ok(Self { runtime, free_guard: FreeGuard::default(), kernels })
        })
    }

    fn call(&self, action: &str, call: impl FnOnce() -> sys::CUresult) -> Result<()> {
        self.runtime.call(action, call)
    }

    /// Makes a driver call that waits for all streams, once the [`FreeGuard`] allows that.
    fn call_when_idle(&self, action: &str, call: impl FnOnce() -> sys::CUresult) -> Result<()> {
        let _no_launches = self.free_guard.wait_until_idle(&self.runtime);
        self.call(action, call)
    }

    /// Lets this thread free memory while another thread captures a graph.
    pub fn relax_capture_mode(&self) {
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the driver only exchanges the thread's mode with the local variable.
        let _ = self.call("relax", || unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) });
    }

    /// Allocates with `cuMemAlloc`, since `cuIpcGetMemHandle` cannot export memory from a pool.
    pub fn allocate(&self, bytes: usize, purpose: &str) -> Result<u64> {
        let mut address = 0;
        let action = format!("allocate {} MiB ({purpose})", bytes >> 20);
        // SAFETY: the driver writes one address, to a local variable.
        self.call(&action, || unsafe { sys::cuMemAlloc_v2(&mut address, bytes) })?;
        Ok(address)
    }

    /// # Safety
    /// `address` is from [`allocate`](Self::allocate), and no rank uses it or has it mapped any more.
    pub unsafe fn free(&self, address: u64) -> Result<()> {
        // SAFETY: `address` is a live allocation that nothing uses any more.
        self.call_when_idle("free memory", || unsafe { sys::cuMemFree_v2(address) })
    }

    /// The handle with which another process can map an allocation.
    ///
    /// # Safety
    /// `address` is from [`allocate`](Self::allocate), and has not been freed.
    pub unsafe fn get_ipc_handle(&self, address: u64) -> Result<IpcHandle> {
        let mut handle = sys::CUipcMemHandle { reserved: [0; 64] };
        // SAFETY: `address` is a live allocation, and the driver writes to a local variable.
        self.call("share memory", || unsafe { sys::cuIpcGetMemHandle(&mut handle, address) })
            .map_err(as_unavailable)?;
        Ok(handle.reserved.map(|byte| byte as u8))
    }

    /// Maps another process's allocation, and returns its address in this process.
    pub fn open_ipc_handle(&self, handle: IpcHandle) -> Result<u64> {
        let handle = sys::CUipcMemHandle { reserved: handle.map(|byte| byte as _) };
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        let mut address = 0;
        // SAFETY: the driver checks the handle, and writes one address to a local variable.
        self.call("map another rank's memory", || unsafe {
            sys::cuIpcOpenMemHandle_v2(&mut address, handle, flags)
        })
        .map_err(as_unavailable)?;
        Ok(address)
    }

    /// # Safety
    /// `address` is from [`open_ipc_handle`](Self::open_ipc_handle), and no stream uses it any more.
    pub unsafe fn close_ipc_handle(&self, address: u64) -> Result<()> {
        // SAFETY: `address` is a live IPC mapping that nothing uses any more.
        self.call_when_idle("unmap memory", || unsafe { sys::cuIpcCloseMemHandle(address) })
    }

    /// Pins host memory and maps it for the GPU. Returns the address that it has there.
    ///
    /// # Safety
    /// `host` is valid for `bytes`. After a success, it stays mapped until it is unregistered.
    pub unsafe fn register_host_memory(&self, host: *mut u8, bytes: usize) -> Result<u64> {
        let action = "map host memory";
        let flags = sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: `host` is valid for `bytes`, and stays mapped while it is registered.
        self.call(action, || unsafe { sys::cuMemHostRegister_v2(host.cast(), bytes, flags) })
            .map_err(as_unavailable)?;
        let mut address = 0;
        // SAFETY: `host` was just registered, and the driver writes one address to a local variable.
        self.call(action, || unsafe {
            sys::cuMemHostGetDevicePointer_v2(&mut address, host.cast(), 0)
        })
        .map_err(as_unavailable)?;
        Ok(address)
    }

    /// # Safety
    /// `host` is [registered](Self::register_host_memory), and no stream uses it any more.
    pub unsafe fn unregister_host_memory(&self, host: *mut u8) -> Result<()> {
        // SAFETY: `host` is the start of a registered range that nothing uses any more.
        self.call_when_idle("unmap host memory", || unsafe {
            sys::cuMemHostUnregister(host.cast())
        })
    }

    /// Makes later work in `stream` wait until the 64-bit word at `address` has any of `bits`.
    ///
    /// # Safety
    /// `stream` is live. `address` is an aligned device address that lasts until the wait is over.
    pub unsafe fn stream_wait_any_bit(
        &self,
        stream: Stream,
        address: u64,
        bits: u64,
    ) -> Result<()> {
        let any_bit = sys::CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_AND as u32;
        // SAFETY: the stream is live, and the word is aligned and lasts until the wait is over.
        self.call("make a stream wait for a rank", || unsafe {
            sys::cuStreamWaitValue64_v2(stream.0.cast(), address, bits, any_bit)
        })
    }

    /// Queues a write of `value`. The stream's earlier writes become visible before this one.
    ///
    /// # Safety
    /// `stream` is live. `address` is an aligned device address that lasts until the write is done.
    pub unsafe fn stream_write(&self, stream: Stream, address: u64, value: u32) -> Result<()> {
        // SAFETY: the stream is live, and the word is aligned and lasts until the write is done.
        self.call("signal a rank", || unsafe {
            sys::cuStreamWriteValue32_v2(stream.0.cast(), address, value, 0)
        })
    }

    /// Queues a copy within the GPU, unless it is empty.
    ///
    /// # Safety
    /// `stream` is live. Both sides are disjoint device memory that lasts until the copy is done.
    pub unsafe fn copy(
        &self,
        stream: Stream,
        to: *mut u8,
        from: *mut u8,
        bytes: usize,
    ) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        // SAFETY: the stream is live, and both sides are disjoint and last until the copy is done.
        unsafe { self.runtime.copy(to, from, bytes, stream) }
    }

    /// Queues copies within the GPU, in any order.
    ///
    /// # Safety
    /// Each meets the conditions of [`copy`](Self::copy), and no target overlaps a side of another.
    pub unsafe fn copy_all(&self, stream: Stream, copies: &[DeviceCopy]) -> Result<()> {
        let (short, long): (Vec<DeviceCopy>, Vec<DeviceCopy>) =
            copies.iter().partition(|copy| copy.bytes <= MAX_KERNEL_COPY_BYTES);
        for DeviceCopy { to, from, bytes } in long {
            // SAFETY: the caller meets the conditions for each copy.
            unsafe { self.copy(stream, to, from, bytes) }?;
        }
        self.runtime.bind()?;
        for some in short.chunks(COPIES_PER_KERNEL) {
            let mut array = [some[0]; COPIES_PER_KERNEL];
            array[..some.len()].copy_from_slice(some);
            let blocks = some.len() as u32;
            // SAFETY: the context was just bound, and the array is the parameter of `copy_all` in `reduce.cu`, which
            // makes one copy for each block. The caller meets the conditions for each of those.
            unsafe {
                self.kernels.copy_all.launch(
                    stream,
                    blocks,
                    THREADS_PER_BLOCK as u32,
                    &mut [Arg::new(&array)],
                )
            }
            .map_err(failed("run copies"))?;
        }
        Ok(())
    }

    /// Queues a copy that is left out if the 64-bit word at `is_cancelled` is not 0 by then.
    ///
    /// # Safety
    /// It meets the conditions of [`copy`](Self::copy). The word is aligned, and lasts as long.
    pub unsafe fn copy_unless(
        &self,
        stream: Stream,
        copy: DeviceCopy,
        is_cancelled: *mut u8,
    ) -> Result<()> {
        let blocks = blocks_for(copy.bytes);
        let mut args = [Arg::new(&copy), Arg::new(&is_cancelled)];
        self.runtime.bind()?;
        // SAFETY: the context was just bound, and `args` are the parameters of `copy_unless` in `reduce.cu`. This
        // function requires a live stream and memory that lasts.
        unsafe {
            self.kernels.copy_unless.launch(stream, blocks, THREADS_PER_BLOCK as u32, &mut args)
        }
        .map_err(failed("run a copy"))
    }

    /// Queues a reduction of `sources`, in their order, into `to`. Those of a pre-multiplied sum have been
    /// [scaled](Self::scale) already.
    ///
    /// # Safety
    /// `stream` is live, and all the memory lasts until the kernel has run. Unless `to` is empty, there
    /// is at least one source. Each is as long as `to`, and is aligned and padded to [`VECTOR_BYTES`].
    pub unsafe fn reduce(
        &self,
        stream: Stream,
        to: RawBuffer,
        sources: impl Iterator<Item = *mut u8>,
        op: ReduceOp,
    ) -> Result<()> {
        // SAFETY: the caller meets the same conditions.
        unsafe { self.run_kernel(stream, to, sources, kernel_op_code(op)?, [0; 8]) }
    }

    /// Queues the multiplication of `buffer` by `factor`, in place.
    ///
    /// # Safety
    /// As for [`reduce`](Self::reduce), with `buffer` as both the target and the one source.
    pub unsafe fn scale(&self, stream: Stream, buffer: RawBuffer, factor: f64) -> Result<()> {
        let factor = buffer.dtype().encode_float(factor)?;
        // SAFETY: the caller meets the conditions, and each thread reads its elements before it writes them.
        unsafe {
            self.run_kernel(stream, buffer, [buffer.ptr()].into_iter(), SCALE_OP_CODE, factor)
        }
    }

    /// # Safety
    /// As for [`reduce`](Self::reduce).
    unsafe fn run_kernel(
        &self,
        stream: Stream,
        to: RawBuffer,
        sources: impl Iterator<Item = *mut u8>,
        op_code: i32,
        factor: [u8; 8],
    ) -> Result<()> {
        let factor = u64::from_ne_bytes(factor);
        let Some(kernel) = self.kernels.reduce.get(&to.dtype()) else {
            return Err(Error::unsupported(to.dtype()));
        };
        if to.is_empty() {
            return Ok(());
        }

        let mut source_array = [std::ptr::null_mut(); MAX_RANKS];
        let mut source_count = 0_i32;
        for (entry, source) in source_array.iter_mut().zip(sources) {
            *entry = source;
            source_count += 1;
        }
        let target = to.ptr();
        let len = to.len();
        let mut args = [
            Arg::new(&target),
            Arg::new(&len),
            Arg::new(&source_array),
            Arg::new(&source_count),
            Arg::new(&op_code),
            Arg::new(&factor),
        ];
        let blocks = blocks_for(to.byte_len());

        self.runtime.bind()?;
        // SAFETY: the context was just bound, and `args` are the parameters of `REDUCE` in
        // `reduce.cu`. This function requires a live stream and memory that lasts.
        unsafe { kernel.launch(stream, blocks, THREADS_PER_BLOCK as u32, &mut args) }
            .map_err(failed("run a reduction"))
    }
}

/// The size of the grid for a kernel whose threads share `bytes` among them.
fn blocks_for(bytes: usize) -> u32 {
    bytes.div_ceil(THREADS_PER_BLOCK * VECTOR_BYTES).clamp(1, MAX_BLOCKS) as u32
}

/// The value of `enum Op` in `reduce.cu`.
fn kernel_op_code(op: ReduceOp) -> Result<i32> {
    match op {
        ReduceOp::Sum | ReduceOp::PreMulSum => Ok(0),
        ReduceOp::Prod => Ok(1),
        ReduceOp::Min => Ok(2),
        ReduceOp::Max => Ok(3),
        ReduceOp::Avg => Ok(4),
        ReduceOp::BitAnd => Ok(5),
        ReduceOp::BitOr => Ok(6),
        ReduceOp::BitXor => Ok(7),
        _ => Err(Error::unsupported(op)),
    }
}

fn check_supported(runtime: &Cuda) -> Result<()> {
    if Cuda::driver_version_code()? < MIN_DRIVER_VERSION {
        return Err(Error::new(ErrorKind::Unavailable, "the driver is older than CUDA 12"));
    }
    let capability = runtime.context().compute_capability();
    if capability.is_ok_and(|(major, _)| major < MIN_COMPUTE_CAPABILITY) {
        return Err(Error::new(ErrorKind::Unavailable, "the GPU is older than Volta"));
    }
    Ok(())
}

fn load_kernels(runtime: &Cuda) -> Result<Kernels> {
    let ptx = concat!(include_str!("reduce.ptx"), "\0");
    let module = Module::load(runtime, ptx).map_err(failed("load kernels"))?;
    let find = |name: &CStr| module.kernel(name).map_err(failed("find a kernel"));
    let mut reduce = HashMap::new();
    for dtype in KERNEL_TYPES {
        let name = CString::new(format!("reduce_{dtype}")).unwrap_or_default();
        reduce.insert(dtype, find(&name)?);
    }
    Ok(Kernels { reduce, copy_all: find(c"copy_all")?, copy_unless: find(c"copy_unless")? })
}

/// Restates the failure of a feature that a driver, a container or a GPU may lack, with advice.
fn as_unavailable(error: Error) -> Error {
    let message = format!("{}; cuda-ipc cannot work here, so use nccl", error.message());
    let unavailable = Error::new(ErrorKind::Unavailable, message);
    match error.vendor_code() {
        Some(code) => unavailable.with_vendor_code(code),
        None => unavailable,
    }
}
