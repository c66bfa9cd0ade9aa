//! What only some backends have: calls of their own, and a native handle.

use std::cell::Cell;
use std::ffi::c_void;

use rankwise_backend::{CommBackend, Error, ErrorKind, ExtensionCall, NativeCall, Result, Stream};

use super::{GroupHandle, ProcessGroup, Start};
use crate::memory::{Buffer, BufferMut};
use crate::op::{Collective, InPlace, Native, OutOfPlace, OwnedExtensionCall};
use crate::util::panic::catch_panic;
use crate::work::{Rejected, Work, restore_type};

/// A vendor's safe wrapper around the calls that their backend adds; from [`ProcessGroup::extension`].
///
/// Its methods check their arguments, and then use [`call_extension`](ProcessGroup::call_extension). Mark
/// them `#[track_caller]`, so that errors name the application's line.
pub trait Extension {
    /// The name under which the backend offers it.
    const NAME: &'static str;
    /// The lowest version that has all the calls of this wrapper.
    const VERSION: u32;

    /// Wraps a group whose backend is known to offer it.
    fn new(group: ProcessGroup) -> Self;
}

fn collective(call: ExtensionCall<'_>) -> Collective<'static> {
    Collective::Extension(OwnedExtensionCall::new(call))
}

/// # A backend's own calls
///
/// Each is a collective like any other: it has its place in the group's order, is recorded and compared
/// between the ranks, and is held to the timeout.
impl<B: CommBackend> ProcessGroup<B> {
    /// The wrapper `E` around this handle. Fails if the backend lacks that extension, or has an older one.
    pub fn extension<E: Extension>(&self) -> Result<E> {
        self.backend_info().check_extension(E::NAME, E::VERSION)?;
        Ok(E::new(ProcessGroup::new(self.handle.clone())))
    }

    /// Makes a call of an extension, in place on `buffer`. This is for the author of an [`Extension`].
    ///
    /// # Safety
    /// The call's arguments and buffers are those that the extension asks for.
    #[track_caller]
    pub unsafe fn call_extension(
        &self,
        call: ExtensionCall<'_>,
        buffer: &mut (impl BufferMut + ?Sized),
    ) -> Result<()> {
        self.handle.run(&mut InPlace::new(collective(call), buffer))
    }

    /// Like [`call_extension`](Self::call_extension), with two buffers of any types and lengths.
    ///
    /// # Safety
    /// As for `call_extension`.
    #[track_caller]
    pub unsafe fn call_extension_into(
        &self,
        call: ExtensionCall<'_>,
        input: &(impl Buffer + ?Sized),
        output: &mut (impl BufferMut + ?Sized),
    ) -> Result<()> {
        self.handle.run(&mut OutOfPlace::new(collective(call), input, output))
    }

    /// Lends the backend's own communicator to `use_handle`, together with the stream to queue work on. All
    /// ranks call this. It fails unless the handle's C type is `type_name`, such as `"ncclComm_t"`.
    ///
    /// # Safety
    /// `use_handle` must:
    ///
    /// - pass the handle only to the library that the [backend has loaded](crate::BackendInfo::library),
    ///   and keep that library's rules;
    /// - neither keep the handle, nor destroy or abort it;
    /// - queue work on no other stream, and on buffers that stay valid until that work is done;
    /// - make no call on a group or link of this job, which could deadlock.
    #[track_caller]
    #[doc(alias = "ncclComm_t", alias = "_comm_ptr")]
    pub unsafe fn call_native<R>(
        &self,
        type_name: &str,
        use_handle: impl FnOnce(*mut c_void, Stream) -> R,
    ) -> Result<R> {
        let use_handle = Cell::new(Some(use_handle));
        let result = Cell::new(None);
        self.handle.call_native(type_name, &|handle, stream| {
            if let Some(use_handle) = use_handle.take() {
                result.set(Some(use_handle(handle, stream)));
            }
        })?;
        let message = "the backend reported success, but did not lend its handle";
        result.take().ok_or_else(|| Error::new(ErrorKind::Backend, message))
    }
}

impl<B: CommBackend> Start<'_, B> {
    /// Starts [`ProcessGroup::call_extension`].
    ///
    /// # Safety
    /// As for that method. Whatever the arguments point to stays valid until the work is complete.
    #[track_caller]
    pub unsafe fn call_extension<T: BufferMut + Send + 'static>(
        self,
        call: ExtensionCall<'_>,
        buffer: T,
    ) -> Result<Work<T>, Rejected<T>> {
        restore_type(self.0.handle.start(Box::new(InPlace::new(collective(call), buffer))))
    }

    /// Starts [`ProcessGroup::call_extension_into`].
    ///
    /// # Safety
    /// As for [`call_extension`](Self::call_extension).
    #[track_caller]
    #[allow(clippy::type_complexity, reason = "the other started operations return the same")]
    pub unsafe fn call_extension_into<I: Buffer + Send + 'static, O: BufferMut + Send + 'static>(
        self,
        call: ExtensionCall<'_>,
        input: I,
        output: O,
    ) -> Result<Work<(I, O)>, Rejected<(I, O)>> {
        restore_type(self.0.handle.start(Box::new(OutOfPlace::new(
            collective(call),
            input,
            output,
        ))))
    }
}

impl GroupHandle {
    #[track_caller]
    fn call_native(&self, type_name: &str, use_handle: &dyn Fn(*mut c_void, Stream)) -> Result<()> {
        let info = &self.comm.context.backend_info;
        if info.native_handle.as_deref() != Some(type_name) {
            let offered = info.native_handle.as_deref().unwrap_or("no handle");
            let message = format!(
                "{} lends {offered}, not {type_name}; select a backend that has one",
                info.name
            );
            let error = Error::new(ErrorKind::Unsupported, message);
            return Err(self.options.call().add_context("call_native", error));
        }
        // The panic is caught here, since a plugin's frames may lie between this and the caller.
        let run = |handle, stream| catch_panic("the closure", || use_handle(handle, stream));
        self.run(&mut Native(NativeCall::new(&run)))
    }
}
