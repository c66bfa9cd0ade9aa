//! Calls into MPI: turns return codes into errors, and keeps calls from racing with `MPI_Finalize`.
//!
//! MPI ends the process if it is called after `MPI_Finalize`, and other threads may still be running
//! when the process exits. So every call goes through [`mpi_call`], which holds a lock that
//! [`finalize`] must take.

use std::ffi::c_int;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use mpi::ffi;
use parking_lot::RwLock;
use rankwise_backend::{Error, ErrorKind, Result};

use crate::timeouts::FINALIZE_TIMEOUT;

/// Held for reading during each call into MPI. [`finalize`] takes it for writing, to wait for them.
static CALL_LOCK: RwLock<()> = RwLock::new(());
/// Set when [`finalize`] begins. Every later call fails without reaching MPI.
static IS_EXITING: AtomicBool = AtomicBool::new(false);

/// Runs `function`, which calls the MPI function `name`, unless the process is exiting.
#[inline]
pub fn mpi_call(name: &str, function: impl FnOnce() -> c_int) -> Result<()> {
    let _lock = CALL_LOCK.read();
    if IS_EXITING.load(SeqCst) {
        return Err(Error::new(ErrorKind::Aborted, "the process is exiting"));
    }
    match function() {
        0 => Ok(()),
        code => Err(error_for_code(name, code)),
    }
}

/// Stops all further calls, and then calls `MPI_Finalize`. If another thread stays in MPI for too long,
/// MPI is left as it is. Only the thread that initialised MPI may call this.
pub fn finalize() {
    IS_EXITING.store(true, SeqCst);
    let Some(exclusive) = CALL_LOCK.try_write_for(FINALIZE_TIMEOUT) else { return };
    // The lock is not needed any further, and would block other threads while `MPI_Finalize` waits.
    drop(exclusive);
    if !mpi::environment::is_finalized() {
        // SAFETY: getting the write lock showed that no call is under way, and `IS_EXITING` stops any
        // new one.
        unsafe { ffi::MPI_Finalize() };
    }
}

/// Fails if the application has finalized MPI itself, since any other call would then end the process.
#[inline]
pub fn check_not_finalized() -> Result<()> {
    let mut is_finalized = 0;
    // SAFETY: the standard allows `MPI_Finalized` at any time, and it writes one int.
    mpi_call("MPI_Finalized", || unsafe { ffi::MPI_Finalized(&mut is_finalized) })?;
    if is_finalized != 0 {
        let message = "the program has called MPI_Finalize; destroy its groups before that";
        return Err(Error::new(ErrorKind::Backend, message));
    }
    Ok(())
}

/// Makes calls on `comm` return their errors. By default, an error ends the whole job.
///
/// # Safety
/// MPI is initialised, and `comm` is a live communicator.
pub unsafe fn set_errors_return(comm: ffi::MPI_Comm) -> Result<()> {
    // SAFETY: the caller promises that `comm` is live, and the handler is one that MPI predefines.
    mpi_call("MPI_Comm_set_errhandler", || unsafe {
        ffi::MPI_Comm_set_errhandler(comm, ffi::RSMPI_ERRORS_RETURN)
    })
}

#[cold]
fn error_for_code(name: &str, code: c_int) -> Error {
    let mut text = [0_u8; ffi::MPI_MAX_ERROR_STRING as usize];
    let mut text_len = 0;
    let mut class = 0;
    // SAFETY: `text` has the `MPI_MAX_ERROR_STRING` bytes that the standard asks for, and the other
    // pointers are to local ints.
    unsafe {
        ffi::MPI_Error_string(code, text.as_mut_ptr().cast(), &mut text_len);
        ffi::MPI_Error_class(code, &mut class);
    }
    // A truncated message means that the ranks disagree about a length.
    let is_mismatch = class == ffi::MPI_ERR_TRUNCATE as c_int;
    let kind = if is_mismatch { ErrorKind::Mismatch } else { ErrorKind::Backend };
    Error::new(kind, format!("{name}: {}", first_line(&text))).with_vendor_code(code.into())
}

/// The first line of a text from MPI, with each run of white space reduced to one space.
pub fn first_line(text: &[u8]) -> String {
    let line = text.split(|byte| matches!(byte, 0 | b'\n')).next().unwrap_or_default();
    String::from_utf8_lossy(line).split_whitespace().collect::<Vec<_>>().join(" ")
}
