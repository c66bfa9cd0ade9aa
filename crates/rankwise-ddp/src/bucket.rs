//! A bucket, which holds the gradients of several parameters, and how parameters are put in buckets.

use std::any::Any;
use std::ops::Range;

use rankwise::{
    Buffer, BufferMut, CommBackend, Device, DeviceBuffer, Memory, ProcessGroup, Result,
};

use crate::error::invalid_argument;
use crate::math::{self, SliceMut};

/// The gradients of several parameters, back to back. Collectives take it as a buffer of `f32`.
#[derive(Debug)]
#[doc(alias = "GradBucket")]
pub struct Bucket {
    pub(crate) index: usize,
    pub(crate) step: u64,
    pub(crate) parts: Vec<Part>,
    pub(crate) values: DeviceBuffer,
    /// What a built-in hook keeps from step to step. It is here and not in the hook, so that the
    /// hook's continuations, which own the bucket, can reach it.
    hook_state: Option<Box<dyn Any + Send>>,
}

/// One parameter's place in a bucket.
#[derive(Debug)]
pub(crate) struct Part {
    /// The parameter's index, in the order of the forward pass.
    pub parameter: usize,
    pub shape: Vec<usize>,
    /// The elements of the bucket that hold its gradient.
    pub range: Range<usize>,
}

impl Bucket {
    /// The bucket's place in the order in which buckets start, from 0.
    pub fn index(&self) -> usize {
        self.index
    }

    /// How many steps have finished before this one.
    pub fn step(&self) -> u64 {
        self.step
    }

    /// Each parameter's index and shape, and the range of its gradient in [`values`](Self::values).
    pub fn parameters(&self) -> impl Iterator<Item = (usize, &[usize], Range<usize>)> {
        self.parts.iter().map(|part| (part.parameter, &*part.shape, part.range.clone()))
    }

    /// The gradients.
    pub fn values(&self) -> &DeviceBuffer {
        &self.values
    }

    /// The gradients, for writing. To pass them to a kernel, use [`DeviceBuffer::use_on`].
    pub fn values_mut(&mut self) -> &mut DeviceBuffer {
        &mut self.values
    }

    /// Multiplies the gradients by `factor`, in the stream of `device`.
    pub fn scale(&mut self, factor: f32, device: &Device) -> Result<()> {
        math::scale(device, SliceMut::whole(&mut self.values), factor)
    }

    /// Takes the hook's state out. State of another type, which another hook has left, is dropped.
    pub(crate) fn take_hook_state<T: Any>(&mut self) -> Option<T> {
        let state = self.hook_state.take()?;
        state.downcast().ok().map(|state| *state)
    }

    pub(crate) fn with_hook_state(self, state: impl Any + Send) -> Self {
        Self { hook_state: Some(Box::new(state)), ..self }
    }
}

/// Allocates buckets in registered memory, for parameters with these shapes, which are in the order of the forward pass.
///
/// The buckets are filled from the last parameter, whose gradient is ready first. Each is closed once
/// it holds at least `bucket_bytes`.
#[track_caller]
pub(crate) fn allocate_buckets(
    group: &ProcessGroup<impl CommBackend>,
    shapes: Vec<Vec<usize>>,
    bucket_bytes: usize,
) -> Result<Vec<Bucket>> {
    let mut buckets = Vec::new();
    let mut parts = Vec::new();
    let mut len = 0_usize;
    for (parameter, shape) in shapes.into_iter().enumerate().rev() {
        let Some(end) = element_count(&shape).and_then(|count| len.checked_add(count)) else {
            return Err(invalid_argument(format!("parameter {parameter} is too large: {shape:?}")));
        };
        parts.push(Part { parameter, shape, range: len..end });
        len = end;

        let is_full = len >= bucket_bytes / size_of::<f32>();
        if is_full || parameter == 0 {
            buckets.push(Bucket {
                index: buckets.len(),
                step: 0,
                parts: std::mem::take(&mut parts),
                values: group.alloc::<f32>(len)?,
                hook_state: None,
            });
            len = 0;
        }
    }
    Ok(buckets)
}

/// The number of elements in a tensor of `shape`, or `None` if that overflows.
fn element_count(shape: &[usize]) -> Option<usize> {
    shape.iter().try_fold(1_usize, |count, &dimension| count.checked_mul(dimension))
}

// SAFETY: both methods forward to `values`, a `DeviceBuffer` that lives as long as the bucket. It is
// initialised, and is freed in the order of its stream, as `Buffer` requires.
unsafe impl Buffer for Bucket {
    fn with_raw<R>(&self, access: impl FnOnce(Memory) -> Result<R>) -> Result<R> {
        self.values.with_raw(access)
    }

    fn follow(&self, device: &Device) -> Result<bool> {
        self.values.follow(device)
    }
}

// SAFETY: both methods forward to `values`, and `&mut self` gives the exclusive access that
// `BufferMut` requires.
unsafe impl BufferMut for Bucket {
    fn with_raw_mut<R>(&mut self, access: impl FnOnce(Memory) -> Result<R>) -> Result<R> {
        self.values.with_raw_mut(access)
    }

    fn follow_mut(&mut self, device: &Device) -> Result<bool> {
        self.values.follow_mut(device)
    }
}
