//! A process group on one device.

use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;
use rankwise::{Coalesced, Link, ProcessGroup, Result};

use crate::backend::{Backend, Device};
use crate::blocking::{failure_count, is_interrupted, without_gil};
use crate::buffer::Buffer;
use crate::call::Call;
use crate::op::{Op, PlacedOp, without_buffers};
use crate::store::Store;
use crate::work::Work;

#[pyclass(frozen, module = "rankwise._native")]
pub(crate) struct Group {
    group: ProcessGroup,
    /// The [`failure_count`] when the group was made.
    earlier_failures: u64,
    /// It is declared last, since a rank that hosts the store must keep it up while its groups close.
    store: Py<Store>,
}

#[pymethods]
impl Group {
    #[new]
    fn join(
        py: Python<'_>,
        store: Py<Store>,
        rank: usize,
        size: usize,
        backend: &Backend,
        timeout: Option<Duration>,
    ) -> PyResult<Self> {
        let builder = ProcessGroup::builder(rankwise::Device::host()).interrupt(is_interrupted);
        let mut builder = match store.get() {
            Store { env: Some(env), .. } => builder.env(env.clone()),
            Store { client, .. } => builder.rank(rank, size, Arc::clone(client)),
        };
        if let Some(timeout) = timeout {
            builder = builder.timeout(timeout);
        }
        let group = without_gil(py, || builder.build_with(backend.0.clone()))?;
        Ok(Self::new(group, store))
    }

    #[getter]
    fn name(&self) -> &str {
        self.group.name()
    }

    #[getter]
    fn rank(&self) -> usize {
        self.group.rank()
    }

    #[getter]
    fn members(&self) -> Vec<usize> {
        self.group.members().to_vec()
    }

    #[getter]
    fn backend_name(&self) -> &str {
        &self.group.backend_info().name
    }

    fn subgroup(&self, py: Python<'_>, call: &Call, ranks: Vec<usize>) -> PyResult<Self> {
        let group = without_gil(py, || call.apply(&self.group)?.subgroup(&ranks))?;
        Ok(Self::new(group, self.store.clone_ref(py)))
    }

    fn on_device(&self, py: Python<'_>, call: &Call, device: &Device) -> PyResult<Self> {
        let Device { device, backend } = device;
        let group = without_gil(py, || call.apply(&self.group)?.on_device(device, backend))?;
        Ok(Self::new(group, self.store.clone_ref(py)))
    }

    fn run(&self, py: Python<'_>, call: &Call, ops: Vec<Op>) -> PyResult<()> {
        without_gil(py, || {
            let group = call.apply(&self.group)?;
            match <[_; 1]>::try_from(self.place(&ops)) {
                Ok([op]) => op.run(&group),
                Err(mut ops) => group.coalesce(|calls| add_all(&mut ops, calls)),
            }
        })
    }

    fn start(&self, py: Python<'_>, call: &Call, ops: Vec<Op>) -> PyResult<Work> {
        without_gil(py, || {
            let group = call.apply(&self.group)?;
            let work = match <[_; 1]>::try_from(self.place(&ops)) {
                Ok([op]) => op.start(&group)?,
                Err(ops) => {
                    without_buffers(group.start().coalesce(ops, |ops, calls| add_all(ops, calls)))?
                }
            };
            Ok(Work::new(work, group.device()))
        })
    }

    fn barrier(&self, py: Python<'_>, call: &Call) -> PyResult<()> {
        without_gil(py, || call.apply(&self.group)?.barrier())
    }

    fn start_barrier(&self, py: Python<'_>, call: &Call) -> PyResult<Work> {
        without_gil(py, || {
            Ok(Work::new(call.apply(&self.group)?.start().barrier()?, self.group.device()))
        })
    }

    fn start_send(
        &self,
        py: Python<'_>,
        call: &Call,
        buffer: &Buffer,
        peer: usize,
        device: Option<&Device>,
    ) -> PyResult<Work> {
        without_gil(py, || {
            let device_of_link = self.device_of_link(device);
            let link = self.link(call, peer, device)?;
            let work = without_buffers(link.start().send(buffer.on(device_of_link.id())))?;
            Ok(Work::new(work, device_of_link))
        })
    }

    fn start_recv(
        &self,
        py: Python<'_>,
        call: &Call,
        buffer: &Buffer,
        peer: usize,
        device: Option<&Device>,
    ) -> PyResult<Work> {
        without_gil(py, || {
            let device_of_link = self.device_of_link(device);
            let link = self.link(call, peer, device)?;
            let work = without_buffers(link.start().recv(buffer.on(device_of_link.id())))?;
            Ok(Work::new(work, device_of_link))
        })
    }

    fn check(&self, py: Python<'_>) -> PyResult<()> {
        without_gil(py, || self.group.check())
    }

    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        without_gil(py, || self.group.synchronize())
    }

    fn abort(&self, py: Python<'_>, call: &Call, reason: &str) -> PyResult<()> {
        without_gil(py, || {
            call.apply(&self.group)?.abort(reason);
            Ok(())
        })
    }

    fn destroy(&self, py: Python<'_>, call: &Call, reason: Option<&str>) -> PyResult<()> {
        // PyTorch cannot start again after its `destroy_process_group` has raised an exception.
        let is_failure_news = reason.is_none() && failure_count() == self.earlier_failures;
        without_gil(py, || {
            let group = call.apply(&self.group)?;
            let result = match reason {
                Some(reason) => group.destroy_with_reason(reason),
                None => group.destroy(),
            };
            if is_failure_news { result } else { Ok(()) }
        })
    }
}

impl Group {
    fn new(group: ProcessGroup, store: Py<Store>) -> Self {
        Self { group, earlier_failures: failure_count(), store }
    }

    fn place(&self, ops: &[Op]) -> Vec<PlacedOp> {
        ops.iter().map(|op| op.on(self.group.device().id())).collect()
    }

    fn device_of_link<'a>(&'a self, device: Option<&'a Device>) -> &'a rankwise::Device {
        device.map_or(self.group.device(), |other| &other.device)
    }

    fn link(&self, call: &Call, peer: usize, device: Option<&Device>) -> Result<Link> {
        let group = call.apply(&self.group)?;
        match device {
            Some(Device { device, backend }) => {
                group.link_on_device(peer, &call.stream_on(device), backend)
            }
            None => group.link(peer),
        }
    }
}

fn add_all<'a>(ops: &'a mut [PlacedOp], calls: &mut Coalesced<'a>) {
    for op in ops {
        op.add_to(calls);
    }
}
