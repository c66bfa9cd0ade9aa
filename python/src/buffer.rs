//! Memory that a Python object owns.

use std::sync::Arc;

use pyo3::prelude::*;
use rankwise::{BufferMut, DType, DeviceId, Memory, RawBuffer, Result};

use crate::blocking::to_exception;

/// A clone keeps the owner alive too, so started work may outlive every reference in Python.
#[pyclass(frozen, from_py_object, module = "rankwise._native")]
#[derive(Clone)]
pub(crate) struct Buffer {
    _owner: Arc<Py<PyAny>>,
    address: usize,
    len: usize,
    dtype: DType,
}

#[pymethods]
impl Buffer {
    #[new]
    fn new(owner: Py<PyAny>, address: usize, len: usize, dtype: &str) -> PyResult<Self> {
        let dtype = dtype.parse().map_err(to_exception)?;
        Ok(Self { _owner: Arc::new(owner), address, len, dtype })
    }
}

impl Buffer {
    pub fn on(&self, device: DeviceId) -> PlacedBuffer {
        PlacedBuffer { buffer: self.clone(), device }
    }
}

/// A buffer that the package has found to be on `device`.
pub(crate) struct PlacedBuffer {
    buffer: Buffer,
    device: DeviceId,
}

impl PlacedBuffer {
    fn memory(&self) -> Memory {
        let Buffer { address, len, dtype, .. } = self.buffer;
        let start = std::ptr::with_exposed_provenance_mut(address);
        Memory::new(RawBuffer::new(start, len, dtype), self.device)
    }
}

// SAFETY: the package gives the address and length of a contiguous tensor on this device, and the buffer keeps
// its storage alive. PyTorch frees device memory in the order of the current stream, which is the call's. As with
// every backend of PyTorch, the application must leave a tensor alone until its work has been waited for.
unsafe impl rankwise::Buffer for PlacedBuffer {
    fn with_raw<R>(&self, access: impl FnOnce(Memory) -> Result<R>) -> Result<R> {
        access(self.memory())
    }
}

// SAFETY: as above.
unsafe impl BufferMut for PlacedBuffer {
    fn with_raw_mut<R>(&mut self, access: impl FnOnce(Memory) -> Result<R>) -> Result<R> {
        access(self.memory())
    }
}
