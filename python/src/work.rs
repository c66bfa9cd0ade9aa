//! Started work that can be waited for many times, and from several threads.

use std::time::Duration;

use parking_lot::Mutex;
use pyo3::prelude::*;
use rankwise::{Device, Result};

use crate::blocking::without_gil;
use crate::call::with_stream;

#[pyclass(frozen, module = "rankwise._native")]
pub(crate) struct Work {
    /// A thread holds this for the whole of its wait, and never with the GIL.
    state: Mutex<State>,
    device: Device,
}

enum State {
    Pending(rankwise::Work<()>),
    HandedBack(Result<()>),
}

impl Work {
    pub fn new(work: rankwise::Work<()>, device: &Device) -> Self {
        Self { state: Mutex::new(State::Pending(work)), device: device.clone() }
    }

    /// Only the first caller's `finish` runs. Later ones get its result.
    fn finish_with(&self, finish: impl FnOnce(rankwise::Work<()>) -> Result<()>) -> Result<()> {
        let mut state = self.state.lock();
        let result = match std::mem::replace(&mut *state, State::HandedBack(Ok(()))) {
            State::Pending(work) => finish(work),
            State::HandedBack(result) => result,
        };
        *state = State::HandedBack(result.clone());
        result
    }
}

#[pymethods]
impl Work {
    fn wait(&self, py: Python<'_>) -> PyResult<()> {
        without_gil(py, || self.finish_with(rankwise::Work::wait))
    }

    fn stream_wait(&self, py: Python<'_>, stream: usize) -> PyResult<()> {
        let device = with_stream(&self.device, stream);
        without_gil(py, || self.finish_with(|work| work.stream_wait(&device)))
    }

    fn wait_for(&self, py: Python<'_>, timeout: Duration) -> PyResult<bool> {
        without_gil(py, || {
            let Some(mut state) = self.state.try_lock_for(timeout) else { return Ok(false) };
            match &mut *state {
                State::Pending(work) => work.wait_for(timeout),
                State::HandedBack(result) => result.clone().map(|()| true),
            }
        })
    }
}
