//! The job's store. It is never PyTorch's own object, since a rank's heartbeats must not need the GIL.

use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;
use rankwise::{Env, TcpServer, TcpStore};
use rankwise_store::__private::bind_for;

use crate::blocking::without_gil;

#[pyclass(frozen, module = "rankwise._native")]
pub(crate) struct Store {
    pub client: Arc<dyn rankwise::Store>,
    /// Set if a launcher hosts the store.
    pub env: Option<Env>,
    /// Set on the rank that hosts the store.
    server: Option<TcpServer>,
}

#[pymethods]
impl Store {
    #[staticmethod]
    fn of_launcher(py: Python<'_>, timeout: Duration) -> PyResult<Self> {
        without_gil(py, || {
            let env = Env::read()?;
            Ok(Self { client: env.store(timeout)?, env: Some(env), server: None })
        })
    }

    #[staticmethod]
    fn host(py: Python<'_>, host: &str, timeout: Duration) -> PyResult<Self> {
        without_gil(py, || {
            let server = bind_for(host, 0)?;
            let client = Arc::new(TcpStore::connect((host, server.address().port()), timeout)?);
            Ok(Self { client, env: None, server: Some(server) })
        })
    }

    #[staticmethod]
    fn connect(py: Python<'_>, host: &str, port: u16, timeout: Duration) -> PyResult<Self> {
        let client = without_gil(py, || TcpStore::connect((host, port), timeout))?;
        Ok(Self { client: Arc::new(client), env: None, server: None })
    }

    #[getter]
    fn hosted_port(&self) -> Option<u16> {
        Some(self.server.as_ref()?.address().port())
    }

    fn set(&self, py: Python<'_>, key: &str, value: &[u8]) -> PyResult<()> {
        without_gil(py, || self.client.set(key, value))
    }

    fn wait(&self, py: Python<'_>, key: &str, timeout: Duration) -> PyResult<Option<Vec<u8>>> {
        without_gil(py, || self.client.wait(key, timeout))
    }
}
