//! Lends the storage of candle's tensors to rankwise, as a [`Buffer`] or a [`BufferMut`].

use candle_core::backend::{BackendDevice, BackendStorage};
use candle_core::cpu_backend::CpuDevice;
#[cfg(feature = "cuda")]
use candle_core::cuda_backend::CudaStorageSlice;
use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, DType, Device, Shape, Storage, Tensor};
use rankwise::{Buffer, BufferMut, Memory};

use crate::error::{Result, invalid_argument, unsupported_device};
use crate::packed;

/// Evaluates `$then` with `$values` bound to the typed vector or slice inside `$storage`, which is an
/// enum `$kind` with a variant for each element type.
macro_rules! typed {
    ($kind:ident, $storage:expr, $values:ident => $then:expr) => {
        typed!($kind, $storage, $values => $then, U8 U32 I16 I32 I64 F8E4M3 BF16 F16 F32 F64)
    };
    ($kind:ident, $storage:expr, $values:ident => $then:expr, $($variant:ident)*) => {
        match $storage {
            $($kind::$variant($values) => $then,)*
            _ => Err(invalid_argument("rankwise-candle does not know the tensor's element type; convert it")),
        }
    };
}

/// Lends `len` elements of `storage`, from `start`, to `access`.
fn with_elements<R>(
    storage: &Storage,
    start: usize,
    len: usize,
    access: impl FnOnce(Memory) -> rankwise::Result<R>,
) -> rankwise::Result<R> {
    // An empty view can start past the end.
    let range = if len == 0 { 0..0 } else { start..start + len };
    match storage {
        Storage::Cpu(cpu) => typed!(CpuStorage, cpu, values => values[range].with_raw(access)),
        #[cfg(feature = "cuda")]
        Storage::Cuda(cuda) => {
            typed!(CudaStorageSlice, &cuda.slice, values => values.slice(range).with_raw(access))
        }
        _ => Err(unsupported_device()),
    }
}

/// candle has no CUDA kernels to copy these types with strides.
fn can_copy_strided(tensor: &Tensor) -> bool {
    !(tensor.device().is_cuda()
        && matches!(tensor.dtype(), DType::I16 | DType::I32 | DType::F8E4M3))
}

/// `Tensor::contiguous`, which goes through the host where candle has no kernel for it.
pub(crate) fn contiguous(tensor: &Tensor) -> candle_core::Result<Tensor> {
    if tensor.is_contiguous() || can_copy_strided(tensor) {
        return tensor.contiguous();
    }
    tensor.to_device(&Device::Cpu)?.contiguous()?.to_device(tensor.device())
}

/// A tensor's elements, for a call that only borrows them.
///
/// Work that goes on in the background needs a [`copy`](Self::copy) instead, because the tensor's clones
/// share its storage and could write to it meanwhile.
pub(crate) struct Input(Tensor);

impl Input {
    /// This copies the tensor only if it is not contiguous, or of an MX type.
    pub fn new(tensor: &Tensor) -> Result<Self> {
        if packed::is_packed(tensor.dtype()) {
            return Ok(Self(packed::to_bytes(tensor)?));
        }
        Ok(Self(contiguous(&tensor.detach())?))
    }

    pub fn copy(&self) -> Result<Output> {
        Output::copy_of(&self.0)
    }
}

// SAFETY: the memory is lent by the `Buffer` implementation of the tensor's own vector or CUDA slice.
// `Buffer` forbids writes during `access`, and candle's read lock on the storage is held for that time.
unsafe impl Buffer for Input {
    fn with_raw<R>(
        &self,
        access: impl FnOnce(Memory) -> rankwise::Result<R>,
    ) -> rankwise::Result<R> {
        let (storage, layout) = self.0.storage_and_layout();
        with_elements(&storage, layout.start_offset(), self.0.elem_count(), access)
    }
}

/// Storage for a result. No tensor shares it until [`into_tensor`](Self::into_tensor).
pub(crate) struct Output {
    /// For an MX type it holds `u8`.
    storage: Storage,
    /// The number of elements in `storage`.
    len: usize,
    shape: Shape,
    dtype: DType,
}

impl Output {
    /// Storage for an operation that overwrites all of it. On a GPU it is not zeroed.
    pub fn new(shape: impl Into<Shape>, dtype: DType, device: &Device) -> Result<Self> {
        let shape = shape.into();
        let len = packed::stored_len(dtype, checked_element_count(&shape, dtype, device)?)?;
        let stored_dtype = if packed::is_packed(dtype) { DType::U8 } else { dtype };
        let flat = Shape::from(len);
        let storage = match device {
            Device::Cpu => Storage::Cpu(CpuDevice.zeros_impl(&flat, stored_dtype)?),
            // SAFETY: candle requires that the memory be written before it is read. Each caller has an
            // operation fill all of it before it becomes a tensor.
            Device::Cuda(cuda) => Storage::Cuda(unsafe { cuda.alloc_uninit(&flat, stored_dtype) }?),
            Device::Metal(_) => return Err(unsupported_device().into()),
        };
        Ok(Self { storage, len, shape, dtype })
    }

    pub fn like(tensor: &Tensor) -> Result<Self> {
        Self::new(tensor.shape(), tensor.dtype(), tensor.device())
    }

    pub fn copy_of(tensor: &Tensor) -> Result<Self> {
        let mut copy = Self::like(tensor)?;
        if tensor.elem_count() == 0 {
            return Ok(copy);
        }
        let source = match tensor.dtype() {
            dtype if packed::is_packed(dtype) => packed::to_bytes(tensor)?,
            _ if !can_copy_strided(tensor) => contiguous(tensor)?,
            _ => tensor.clone(),
        };
        let (storage, layout) = source.storage_and_layout();
        match (&*storage, &mut copy.storage) {
            (Storage::Cpu(from), Storage::Cpu(to)) => from.copy_strided_src(to, 0, layout)?,
            (Storage::Cuda(from), Storage::Cuda(to)) => from.copy_strided_src(to, 0, layout)?,
            _ => return Err(unsupported_device().into()),
        }
        Ok(copy)
    }

    /// The storage and its shape, as candle's custom ops return them.
    pub fn into_storage(self) -> (Storage, Shape) {
        (packed::restore_type(self.storage, self.dtype), self.shape)
    }

    pub fn into_tensor(self) -> Tensor {
        let (storage, shape) = self.into_storage();
        Tensor::from_storage(storage, shape, BackpropOp::none(), false)
    }
}

/// A shape can come from the application's counts, and on the CPU candle aborts if it gets no memory.
fn checked_element_count(shape: &Shape, dtype: DType, device: &Device) -> Result<usize> {
    /// Asking the allocator twice would slow a small call.
    const MAX_UNCHECKED_BYTES: usize = 1 << 30;
    let too_large = || invalid_argument(format!("a result of the shape {shape:?} is too large"));
    let count = shape
        .dims()
        .iter()
        .try_fold(1_usize, |count, &len| count.checked_mul(len))
        .ok_or_else(too_large)?;
    let bytes = count.checked_mul(dtype.size_in_bytes().max(1)).ok_or_else(too_large)?;
    if device.is_cpu() && bytes > MAX_UNCHECKED_BYTES {
        let mut trial = Vec::<u8>::new();
        trial.try_reserve_exact(bytes).map_err(|_| too_large())?;
        // The compiler may assume that an unused allocation succeeds.
        std::hint::black_box(trial);
    }
    Ok(count)
}

// SAFETY: the memory is lent by the `Buffer` implementation of the storage's own vector or CUDA slice.
// No tensor shares the storage, so nothing can write it while `self` is borrowed.
unsafe impl Buffer for Output {
    fn with_raw<R>(
        &self,
        access: impl FnOnce(Memory) -> rankwise::Result<R>,
    ) -> rankwise::Result<R> {
        with_elements(&self.storage, 0, self.len, access)
    }
}

// SAFETY: the memory is lent by the `BufferMut` implementation of the storage's own vector or CUDA
// slice. No tensor shares the storage, so `&mut self` gives the exclusive access that is required.
unsafe impl BufferMut for Output {
    fn with_raw_mut<R>(
        &mut self,
        access: impl FnOnce(Memory) -> rankwise::Result<R>,
    ) -> rankwise::Result<R> {
        match &mut self.storage {
            Storage::Cpu(cpu) => typed!(CpuStorage, cpu, values => values.with_raw_mut(access)),
            #[cfg(feature = "cuda")]
            Storage::Cuda(cuda) => {
                typed!(CudaStorageSlice, &mut cuda.slice, values => values.with_raw_mut(access))
            }
            _ => Err(unsupported_device()),
        }
    }
}
