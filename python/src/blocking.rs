//! Calls into rankwise without the GIL, ends them on Ctrl-C, and turns their errors into exceptions.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use rankwise::{Error, ErrorKind};

/// A waiting call takes the GIL this often to look for Ctrl-C. A shorter wait never takes it.
const SIGNAL_CHECK_PERIOD: Duration = Duration::from_millis(50);

static FAILURE_COUNT: AtomicU64 = AtomicU64::new(0);

mod exception {
    pyo3::import_exception!(rankwise._error, Error);
}

#[derive(Clone, Copy)]
enum ThreadState {
    /// As on rankwise's own threads. They must never need the GIL, which the application may hold for long.
    NotInCall,
    InCall,
    WaitingSince(Instant),
}

thread_local! {
    static STATE: Cell<ThreadState> = const { Cell::new(ThreadState::NotInCall) };
}

/// Runs `call`, which may block, while other Python threads run.
pub fn without_gil<T: Send>(
    py: Python<'_>,
    call: impl FnOnce() -> rankwise::Result<T> + Send,
) -> PyResult<T> {
    STATE.set(ThreadState::InCall);
    let result = py.detach(call);
    STATE.set(ThreadState::NotInCall);
    result.or_else(|error| {
        if !matches!(error.kind(), ErrorKind::InvalidArgument | ErrorKind::Unsupported) {
            FAILURE_COUNT.fetch_add(1, Ordering::Relaxed);
        }
        // After Ctrl-C this raises `KeyboardInterrupt` in place of the group's error.
        py.check_signals()?;
        Err(to_exception(error))
    })
}

/// How many errors this process has raised, apart from those that only refuse a call.
pub fn failure_count() -> u64 {
    FAILURE_COUNT.load(Ordering::Relaxed)
}

pub fn to_exception(error: Error) -> PyErr {
    let kind = format!("{:?}", error.kind());
    exception::Error::new_err((error.to_string(), kind, error.ranks().to_vec()))
}

/// The check for [`rankwise::Builder::interrupt`].
pub fn is_interrupted() -> bool {
    match STATE.get() {
        ThreadState::NotInCall => false,
        ThreadState::WaitingSince(since) if since.elapsed() < SIGNAL_CHECK_PERIOD => false,
        ThreadState::InCall => {
            STATE.set(ThreadState::WaitingSince(Instant::now()));
            false
        }
        ThreadState::WaitingSince(_) => {
            STATE.set(ThreadState::WaitingSince(Instant::now()));
            // Python handles signals only on the main thread.
            rustix::thread::gettid() == rustix::process::getpid()
                && Python::try_attach(is_keyboard_interrupt_due)
                    .is_some_and(|due| due.unwrap_or(false))
        }
    }
}

/// Whether a SIGINT is pending that will raise `KeyboardInterrupt`.
///
/// No handler runs here. The application's own might call the group, whose launch lock this thread holds, or
/// might only ask the job to stop after this step.
fn is_keyboard_interrupt_due(py: Python<'_>) -> PyResult<bool> {
    // SAFETY: the thread must be attached, which `py` proves.
    if unsafe { pyo3::ffi::PyOS_InterruptOccurred() } == 0 {
        return Ok(false);
    }
    // `signal.getsignal` is written in Python, so it would run the pending handlers.
    let is_default = py.import("_signal").and_then(|signal| {
        let handler = signal.call_method1("getsignal", (signal.getattr("SIGINT")?,))?;
        Ok(handler.is(signal.getattr("default_int_handler")?))
    });
    // Asking for the signal has cleared it, so it is made pending again.
    // SAFETY: any thread may call this.
    unsafe { pyo3::ffi::PyErr_SetInterrupt() };
    is_default
}
