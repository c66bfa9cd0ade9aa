//! Turns panics in other people's code into errors.

use std::panic::{AssertUnwindSafe, catch_unwind};

use rankwise_backend::{Error, ErrorKind, Result};
use rankwise_util::panic_message;

/// For the application's code. `culprit` names that code in the message.
pub(crate) fn catch_panic<R>(culprit: &str, run: impl FnOnce() -> R) -> Result<R> {
    catch(ErrorKind::Panicked, culprit, run)
}

/// For a linked backend or device runtime. The plugin ABI does the same for a plugin.
#[inline]
pub(crate) fn catch_backend_panic<T, E: From<Error>>(
    call_backend: impl FnOnce() -> Result<T, E>,
) -> Result<T, E> {
    catch(ErrorKind::Backend, "the backend", call_backend)?
}

#[inline]
fn catch<R>(kind: ErrorKind, culprit: &str, run: impl FnOnce() -> R) -> Result<R> {
    catch_unwind(AssertUnwindSafe(run)).map_err(|panic| {
        Error::new(kind, format!("{culprit} panicked: {}", panic_message(&*panic)))
    })
}
