//! What one call from Python has besides its operations.

use std::time::Duration;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use rankwise::{Device, ProcessGroup, Result, Stream};

#[pyclass(frozen, module = "rankwise._native")]
pub(crate) struct Call {
    file: PyBackedStr,
    line: u32,
    label: Option<PyBackedStr>,
    stream: usize,
    premul_factor: Option<f64>,
    timeout: Option<Duration>,
}

#[pymethods]
impl Call {
    #[new]
    #[pyo3(signature = (file, line, label=None, stream=0, premul_factor=None, timeout=None))]
    fn new(
        file: PyBackedStr,
        line: u32,
        label: Option<PyBackedStr>,
        stream: usize,
        premul_factor: Option<f64>,
        timeout: Option<Duration>,
    ) -> Self {
        Self { file, line, label, stream, premul_factor, timeout }
    }
}

impl Call {
    /// A handle to `group` with all of this call's options.
    pub fn apply(&self, group: &ProcessGroup) -> Result<ProcessGroup> {
        let mut handle = group.with_call_site(&self.file, self.line);
        if let Some(label) = &self.label {
            handle = handle.with_checked_label(&**label);
        }
        if let Some(factor) = self.premul_factor {
            handle = handle.with_premul_factor(factor);
        }
        if let Some(timeout) = self.timeout {
            handle = handle.with_timeout(timeout);
        }
        if self.stream != 0 && !group.device().is_host() {
            handle = handle.with_stream(&self.stream_on(group.device()))?;
        }
        Ok(handle)
    }

    pub fn stream_on(&self, device: &Device) -> Device {
        with_stream(device, self.stream)
    }
}

/// `stream` is the handle of one of PyTorch's streams on `device`.
pub fn with_stream(device: &Device, stream: usize) -> Device {
    // SAFETY: the stream must outlive the groups. PyTorch's come from a pool, and are never destroyed.
    unsafe { device.with_raw_stream(Stream(std::ptr::with_exposed_provenance_mut(stream))) }
}
