//! The arithmetic that buckets and hooks need. Each function queues its work in the stream of `device`,
//! or runs it at once on the host.

#[cfg(feature = "cuda")]
mod cuda;
mod host;
mod kernel;

use std::ops::Range;

use rankwise::{
    Buffer, BufferMut, DType, Device, DeviceBuffer, Error, ErrorKind, RawBuffer, Result,
};

use self::kernel::KernelCall;
pub(crate) use self::kernel::{MatmulShape, noise};
use crate::error::invalid_argument;

/// A range of an `f32` buffer, for reading.
pub(crate) struct Slice<'a> {
    buffer: &'a DeviceBuffer,
    range: Range<usize>,
}

impl<'a> Slice<'a> {
    pub fn new(buffer: &'a DeviceBuffer, range: &Range<usize>) -> Self {
        Self { buffer, range: range.clone() }
    }

    /// Passes the range to `enqueue`, for work in the stream of `device`. It fails unless the buffer
    /// holds `f32` and contains the whole range.
    fn use_on(self, device: &Device, enqueue: impl FnOnce(RawBuffer) -> Result<()>) -> Result<()> {
        let Self { buffer, range } = self;
        buffer.use_on(device, |raw| {
            let slice = raw.slice(range.clone());
            check_f32(slice, range.len())?;
            enqueue(slice)
        })
    }
}

/// A range of an `f32` buffer, for writing. The borrow keeps it from overlapping any [`Slice`].
pub(crate) struct SliceMut<'a> {
    buffer: &'a mut DeviceBuffer,
    range: Range<usize>,
}

impl<'a> SliceMut<'a> {
    pub fn new(buffer: &'a mut DeviceBuffer, range: &Range<usize>) -> Self {
        Self { buffer, range: range.clone() }
    }

    pub fn whole(buffer: &'a mut DeviceBuffer) -> Self {
        Self { range: 0..buffer.len(), buffer }
    }

    /// Like [`Slice::use_on`], but the work may write.
    fn use_on(self, device: &Device, enqueue: impl FnOnce(RawBuffer) -> Result<()>) -> Result<()> {
        Slice { buffer: self.buffer, range: self.range }.use_on(device, enqueue)
    }
}

/// Loads the kernels for `device`. Call it before the first collective, because CUDA's loading waits
/// for all streams, and so could wait for a collective that is under way.
pub(crate) fn load_kernels(device: &Device) -> Result<()> {
    match device.id().kind() {
        "host" => Ok(()),
        #[cfg(feature = "cuda")]
        rankwise_cuda::KIND => cuda::Kernels::for_device(device).map(drop),
        kind => Err(unsupported_device(kind)),
    }
}

/// `to = 0`.
pub(crate) fn zero(device: &Device, to: SliceMut<'_>) -> Result<()> {
    scale(device, to, 0.0)
}

/// `to = factor * to`.
pub(crate) fn scale(device: &Device, to: SliceMut<'_>, factor: f32) -> Result<()> {
    // SAFETY: `use_on` lends `to` for writing. With `add` at 0, `from` is not read.
    to.use_on(device, |to| unsafe { blend(device, to, factor, 0.0, to) })
}

/// `to = from`.
pub(crate) fn copy(device: &Device, to: SliceMut<'_>, from: Slice<'_>) -> Result<()> {
    to.use_on(device, |to| {
        // SAFETY: `use_on` lends both, and a `SliceMut` overlaps no `Slice`.
        from.use_on(device, |from| unsafe { blend(device, to, 0.0, 1.0, from) })
    })
}

/// `to += factor * from`.
pub(crate) fn add_scaled(
    device: &Device,
    to: SliceMut<'_>,
    factor: f32,
    from: Slice<'_>,
) -> Result<()> {
    to.use_on(device, |to| {
        // SAFETY: `use_on` lends both, and a `SliceMut` overlaps no `Slice`.
        from.use_on(device, |from| unsafe { blend(device, to, 1.0, factor, from) })
    })
}

/// Replaces infinities and NaNs with 0.
pub(crate) fn zero_non_finite(device: &Device, to: SliceMut<'_>) -> Result<()> {
    // SAFETY: `use_on` lends `to` for writing, and has checked that it holds `f32`.
    to.use_on(device, |to| unsafe { launch(device, to, KernelCall::ZeroNonFinite) })
}

/// Copies one of the application's buffers to `to`, or adds it if `adds` is set. It may hold 16-bit floats.
pub(crate) fn import(
    device: &Device,
    to: SliceMut<'_>,
    from: &(impl Buffer + ?Sized),
    adds: bool,
) -> Result<()> {
    let keep = if adds { 1.0 } else { 0.0 };
    device.reading(from, |from| {
        to.use_on(device, |to| {
            check_gradient(from, to.len())?;
            let call = match from.dtype() {
                DType::F32 => KernelCall::Blend { keep, add: 1.0, from },
                _ => KernelCall::Widen { from, adds },
            };
            // SAFETY: `reading` lends `from`, and `use_on` lends `to`, whose exclusive borrow keeps the
            // two from overlapping. `to` holds `f32`, and `from` was just checked against it.
            unsafe { launch(device, to, call) }
        })
    })
}

/// Copies `from` to one of the application's buffers, which may hold 16-bit floats.
pub(crate) fn export(
    device: &Device,
    to: &mut (impl BufferMut + ?Sized),
    from: Slice<'_>,
) -> Result<()> {
    device.writing(to, |to| {
        from.use_on(device, |from| {
            check_gradient(to, from.len())?;
            let call = match to.dtype() {
                DType::F32 => KernelCall::Blend { keep: 0.0, add: 1.0, from },
                _ => KernelCall::Narrow { from },
            };
            // SAFETY: `use_on` lends `from`, and `writing` lends `to`, whose exclusive borrow keeps
            // the two from overlapping. `from` holds `f32`, and `to` was just checked against it.
            unsafe { launch(device, to, call) }
        })
    })
}

/// Converts from `f32` to `f16` or `bf16`, or back.
pub(crate) fn convert(device: &Device, to: &mut DeviceBuffer, from: &DeviceBuffer) -> Result<()> {
    use DType::{BF16, F16, F32};
    let has_kernel = matches!((to.dtype(), from.dtype()), (F32, F16 | BF16) | (F16 | BF16, F32));
    if to.len() != from.len() || !has_kernel {
        return Err(invalid_argument("the hook's buffers do not fit the bucket"));
    }
    to.use_on(device, |to| {
        from.use_on(device, |from| {
            let call = match to.dtype() {
                F32 => KernelCall::Widen { from, adds: false },
                _ => KernelCall::Narrow { from },
            };
            // SAFETY: `use_on` lends both, and `to` is borrowed exclusively. Their types and lengths
            // were checked above.
            unsafe { launch(device, to, call) }
        })
    })
}

/// `to = left × right`.
pub(crate) fn matmul(
    device: &Device,
    to: SliceMut<'_>,
    left: Slice<'_>,
    right: Slice<'_>,
    shape: MatmulShape,
) -> Result<()> {
    let enqueue = |to, left, right| {
        check_f32(left, shape.rows * shape.inner)?;
        check_f32(right, shape.inner * shape.columns)?;
        check_f32(to, shape.rows * shape.columns)?;
        // SAFETY: `use_on` lends all three, and a `SliceMut` overlaps no `Slice`. Their types and
        // lengths were just checked against `shape`.
        unsafe { launch(device, to, KernelCall::Matmul { left, right, shape }) }
    };
    to.use_on(device, |to| {
        left.use_on(device, |left| right.use_on(device, |right| enqueue(to, left, right)))
    })
}

/// Makes the rows of a row-major matrix orthonormal.
pub(crate) fn orthonormalize(device: &Device, matrix: SliceMut<'_>, row_len: usize) -> Result<()> {
    let call = KernelCall::Orthonormalize { row_len: row_len.max(1) };
    // SAFETY: `use_on` lends the matrix for writing, and has checked that it holds `f32`. The kernel
    // touches only whole rows, so any length will do.
    matrix.use_on(device, |matrix| unsafe { launch(device, matrix, call) })
}

/// `to = keep * to + add * from`. It fails unless both hold `f32` and are equally long.
///
/// # Safety
/// Both buffers are lent for work in the stream of `device`, and `to` may be written. They do not
/// overlap, unless `add` is 0.
unsafe fn blend(
    device: &Device,
    to: RawBuffer,
    keep: f32,
    add: f32,
    from: RawBuffer,
) -> Result<()> {
    check_f32(to, to.len())?;
    check_f32(from, to.len())?;
    // SAFETY: the buffers are lent as `launch` requires, and their types and lengths were just checked.
    unsafe { launch(device, to, KernelCall::Blend { keep, add, from }) }
}

/// Runs a kernel with the implementation for `device`.
///
/// # Safety
/// All the buffers are on `device` and are lent for work in its stream, and `to` may be written. They
/// have the types, the lengths and the lack of overlap that [`KernelCall`] describes.
unsafe fn launch(device: &Device, to: RawBuffer, call: KernelCall) -> Result<()> {
    if to.is_empty() {
        return Ok(());
    }
    match device.id().kind() {
        "host" => {
            // SAFETY: the buffers are on `device`, so they are host memory, and they fit `call`.
            unsafe { host::run(to, call) };
            Ok(())
        }
        #[cfg(feature = "cuda")]
        rankwise_cuda::KIND => {
            let kernels = cuda::Kernels::for_device(device)?;
            // SAFETY: the kernels are those of `device`. The buffers are lent for its stream, and they
            // fit `call`.
            unsafe { kernels.launch(device, to, call) }
        }
        kind => Err(unsupported_device(kind)),
    }
}

fn check_f32(buffer: RawBuffer, len: usize) -> Result<()> {
    if buffer.dtype() == DType::F32 && buffer.len() == len {
        return Ok(());
    }
    let message = format!("it is {}[{}], but must be f32[{len}]", buffer.dtype(), buffer.len());
    Err(invalid_argument(message))
}

fn check_gradient(buffer: RawBuffer, len: usize) -> Result<()> {
    let dtype = buffer.dtype();
    if matches!(dtype, DType::F32 | DType::BF16 | DType::F16) && buffer.len() == len {
        return Ok(());
    }
    let message =
        format!("it is {dtype}[{}], but must be f32[{len}], or as many bf16 or f16", buffer.len());
    Err(invalid_argument(message))
}

fn unsupported_device(kind: &str) -> Error {
    let message = format!(
        "rankwise-ddp has no kernels for {kind} devices; it runs on the host, and with its cuda \
         feature on CUDA"
    );
    Error::new(ErrorKind::Unsupported, message)
}
