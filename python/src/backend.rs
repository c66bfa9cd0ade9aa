//! Backends, and the devices that they work on.

use std::ffi::OsString;

use pyo3::prelude::*;
use rankwise::{AnyBackend, CommBackend};

use crate::blocking::without_gil;

#[pyclass(frozen, module = "rankwise._native")]
pub(crate) struct Backend(pub AnyBackend);

#[pymethods]
impl Backend {
    #[new]
    fn open(py: Python<'_>, selection: OsString) -> PyResult<Self> {
        without_gil(py, || AnyBackend::open(Some(&selection))).map(Self)
    }

    #[staticmethod]
    fn host_default(py: Python<'_>) -> PyResult<Self> {
        without_gil(py, AnyBackend::open_unnamed_default).map(Self)
    }

    #[getter]
    fn name(&self) -> String {
        self.0.info().name
    }

    #[getter]
    fn device_kind(&self) -> String {
        self.0.info().device_kind
    }
}

#[pyclass(frozen, module = "rankwise._native")]
pub(crate) struct Device {
    pub device: rankwise::Device,
    pub backend: AnyBackend,
}

#[pymethods]
impl Device {
    #[new]
    fn open(py: Python<'_>, backend: &Backend, ordinal: usize) -> PyResult<Self> {
        let backend = backend.0.clone();
        let device = without_gil(py, || rankwise::Device::for_backend(&backend, ordinal))?;
        Ok(Self { device, backend })
    }
}
