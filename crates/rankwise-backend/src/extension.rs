//! The operations that only some backends have: calls of their own, and lending a native handle.

use std::ffi::c_void;
use std::fmt;
use std::panic::{RefUnwindSafe, UnwindSafe};

use crate::{Result, Stream};

/// A set of calls that a backend offers besides the standard operations.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ExtensionInfo {
    /// The name by which its wrapper asks for it.
    pub name: String,
    /// Each version has all the calls of those before it, unchanged.
    pub version: u32,
}

/// One call of an extension, apart from its buffers. It displays as `extension.name`.
///
/// The ranks are compared on both names, on `arguments`, and on the buffers' types and lengths.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ExtensionCall<'a> {
    /// The extension's name.
    pub extension: &'a str,
    /// The call's name within it.
    pub name: &'a str,
    /// The arguments that are the same on all ranks, in any encoding. They need not be aligned.
    pub arguments: &'a [u8],
    /// The arguments that differ between ranks, such as uneven counts.
    pub local_arguments: &'a [u8],
    /// Whether the buffers' lengths may differ between ranks.
    pub is_uneven: bool,
}

impl<'a> ExtensionCall<'a> {
    /// A call with no arguments.
    pub fn new(extension: &'a str, name: &'a str) -> Self {
        Self { extension, name, arguments: &[], local_arguments: &[], is_uneven: false }
    }

    /// Sets [`arguments`](Self::arguments).
    #[must_use]
    pub fn with_arguments(self, arguments: &'a [u8]) -> Self {
        Self { arguments, ..self }
    }

    /// Sets [`local_arguments`](Self::local_arguments).
    #[must_use]
    pub fn with_local_arguments(self, local_arguments: &'a [u8]) -> Self {
        Self { local_arguments, ..self }
    }

    /// Sets [`is_uneven`](Self::is_uneven).
    #[must_use]
    pub fn with_uneven(self, is_uneven: bool) -> Self {
        Self { is_uneven, ..self }
    }
}

impl fmt::Display for ExtensionCall<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.extension, self.name)
    }
}

/// The application's code that wants a communicator's native handle.
#[derive(Clone, Copy)]
pub struct NativeCall<'a>(&'a dyn Fn(*mut c_void, Stream) -> Result<()>);

// Backends rely on `Op` having both. The group catches a panic of the closure, and then fails.
impl UnwindSafe for NativeCall<'_> {}
impl RefUnwindSafe for NativeCall<'_> {}

impl<'a> NativeCall<'a> {
    #[doc(hidden)]
    pub fn new(use_handle: &'a dyn Fn(*mut c_void, Stream) -> Result<()>) -> Self {
        Self(use_handle)
    }

    /// Runs the application's code. Call this once, from `launch`, and return its error.
    ///
    /// # Safety
    /// `handle` has the type that the backend's info names. Until this returns, it stays valid even
    /// after an abort, and no other thread makes a call that may not overlap with one on it.
    pub unsafe fn run(self, handle: *mut c_void, stream: Stream) -> Result<()> {
        (self.0)(handle, stream)
    }
}

impl fmt::Debug for NativeCall<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NativeCall").finish_non_exhaustive()
    }
}
