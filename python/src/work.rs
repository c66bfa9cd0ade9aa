//! Started work that can be waited for many times, and from several threads.

use std::time::Duration;

use parking_lot::Mutex;
use pyo3::prelude::*;
use rankwise::__private::Completion;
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
    /// A stream waits for it, and its buffers have been let go.
    Queued(Completion),
    Ended(Result<()>),
}

impl Work {
    pub fn new(work: rankwise::Work<()>, device: &Device) -> Self {
        Self { state: Mutex::new(State::Pending(work)), device: device.clone() }
    }
}

#[pymethods]
impl Work {
    fn wait(&self, py: Python<'_>) -> PyResult<()> {
        without_gil(py, || {
            let mut state = self.state.lock();
            let result = match std::mem::replace(&mut *state, State::Ended(Ok(()))) {
                State::Pending(work) => work.wait(),
                State::Queued(completion) => completion.wait_for(Duration::MAX).map(drop),
                State::Ended(result) => result,
            };
            *state = State::Ended(result.clone());
            result
        })
    }

    fn stream_wait(&self, py: Python<'_>, stream: usize) -> PyResult<()> {
        let device = with_stream(&self.device, stream);
        without_gil(py, || {
            let mut state = self.state.lock();
            *state = match std::mem::replace(&mut *state, State::Ended(Ok(()))) {
                State::Pending(work) => match work.__into_completion(&device) {
                    Ok(completion) => State::Queued(completion),
                    Err(error) => State::Ended(Err(error)),
                },
                State::Queued(completion) => match completion.stream_wait(&device) {
                    Ok(()) => State::Queued(completion),
                    Err(error) => State::Ended(Err(error)),
                },
                ended @ State::Ended(_) => ended,
            };
            match &*state {
                State::Ended(result) => result.clone(),
                _ => Ok(()),
            }
        })
    }

    fn wait_for(&self, py: Python<'_>, timeout: Duration) -> PyResult<bool> {
        without_gil(py, || {
            let Some(mut state) = self.state.try_lock_for(timeout) else { return Ok(false) };
            match &mut *state {
                State::Pending(work) => work.wait_for(timeout),
                State::Queued(completion) => completion.wait_for(timeout),
                State::Ended(result) => result.clone().map(|()| true),
            }
        })
    }
}
