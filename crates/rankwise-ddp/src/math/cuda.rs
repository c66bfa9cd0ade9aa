//! Loads and launches the kernels of `kernels.cu`.

use rankwise::cudarc::driver::DriverError;
use rankwise::{DType, Device, Error, RawBuffer, Result};
use rankwise_cuda::Cuda;
use rankwise_cuda::kernel::{Arg, Kernel, Module, PerGpu};

use super::kernel::KernelCall;

/// The block size that `kernels.cu` assumes.
const THREADS_PER_BLOCK: usize = 256;
/// The largest grid. For a longer buffer, each thread handles several elements.
const MAX_BLOCKS: usize = 4096;

/// The kernels on one GPU, under their names in `kernels.cu`.
pub(super) struct Kernels {
    gpu: Cuda,
    blend: Kernel,
    finite: Kernel,
    narrow: Kernel,
    widen: Kernel,
    multiply: Kernel,
    orthonormalize: Kernel,
}

impl Kernels {
    /// The kernels for the GPU of `device`, which the first call loads.
    pub fn for_device(device: &Device) -> Result<&'static Self> {
        static LOADED: PerGpu<Kernels> = PerGpu::new();
        LOADED.get_or_load(device.id().ordinal(), |gpu| Self::load(gpu).map_err(kernel_error))
    }

    fn load(gpu: Cuda) -> Result<Self, DriverError> {
        let module = Module::load(&gpu, concat!(include_str!("kernels.ptx"), "\0"))?;
        Ok(Self {
            blend: module.kernel(c"blend")?,
            finite: module.kernel(c"finite")?,
            narrow: module.kernel(c"narrow")?,
            widen: module.kernel(c"widen")?,
            multiply: module.kernel(c"multiply")?,
            orthonormalize: module.kernel(c"orthonormalize")?,
            gpu,
        })
    }

    /// Queues a kernel in the stream of `device`.
    ///
    /// # Safety
    /// `device` is on the GPU of these kernels. All the buffers are lent for work in its stream, and
    /// `to` may be written. They have the types and the lengths that [`KernelCall`] describes.
    pub unsafe fn launch(&self, device: &Device, to: RawBuffer, call: KernelCall) -> Result<()> {
        self.gpu.context().bind_to_thread().map_err(kernel_error)?;
        let target = to.ptr();
        let len = to.len();
        let run = |kernel: Kernel, blocks: usize, more_args: &[Arg<'_>]| {
            // Every kernel's first two parameters are the buffer that it writes and its length.
            let mut args = [&[Arg::new(&target), Arg::new(&len)], more_args].concat();
            // SAFETY: the context was just bound, and `device` keeps its stream alive. Each call below
            // passes the parameters that its kernel has in `kernels.cu`, and the buffers are lent.
            unsafe {
                kernel.launch(device.stream(), blocks as u32, THREADS_PER_BLOCK as u32, &mut args)
            }
            .map_err(kernel_error)
        };

        let blocks = len.div_ceil(THREADS_PER_BLOCK).min(MAX_BLOCKS);
        match call {
            KernelCall::Blend { keep, add, from } => {
                run(self.blend, blocks, &[Arg::new(&keep), Arg::new(&add), Arg::new(&from.ptr())])
            }
            KernelCall::ZeroNonFinite => run(self.finite, blocks, &[]),
            KernelCall::Narrow { from } => {
                let is_bf16 = u32::from(to.dtype() == DType::BF16);
                run(self.narrow, blocks, &[Arg::new(&from.ptr()), Arg::new(&is_bf16)])
            }
            KernelCall::Widen { from, adds } => {
                let is_bf16 = u32::from(from.dtype() == DType::BF16);
                let adds = u32::from(adds);
                run(
                    self.widen,
                    blocks,
                    &[Arg::new(&from.ptr()), Arg::new(&is_bf16), Arg::new(&adds)],
                )
            }
            KernelCall::Matmul { left, right, shape } => run(
                self.multiply,
                blocks,
                &[Arg::new(&left.ptr()), Arg::new(&right.ptr()), Arg::new(&shape)],
            ),
            // This kernel synchronises all of its threads, so it must be a single block.
            KernelCall::Orthonormalize { row_len } => {
                run(self.orthonormalize, 1, &[Arg::new(&row_len)])
            }
        }
    }
}

fn kernel_error(cause: DriverError) -> Error {
    rankwise_cuda::failed("run a kernel of rankwise-ddp")(cause)
}
