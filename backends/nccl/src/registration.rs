//! NCCL's two ways to register memory with a communicator.

use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use nccl_sys::{NCCL_WIN_COLL_SYMMETRIC, Nccl, ncclComm_t, ncclResult_t};

use crate::library::{Library, Version};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Method {
    /// All ranks register together, and collectives may then use symmetric kernels.
    Window,
    /// Each rank registers by itself, which lets the transports skip their own buffers.
    Local,
}

impl Method {
    /// The best one that the library has. All came with the allocator or after it.
    pub fn of(library: &Library) -> Option<Self> {
        let api = &library.api;
        let has_local = api.ncclMemAlloc.is_ok()
            && api.ncclMemFree.is_ok()
            && api.ncclCommRegister.is_ok()
            && api.ncclCommDeregister.is_ok();
        // Windows exist from 2.27, but a kernel on them could then outlast an abort.
        let has_windows = library.version >= Version::ABORTABLE_WINDOWS
            && api.ncclCommWindowRegister.is_ok()
            && api.ncclCommWindowDeregister.is_ok();
        has_local.then_some(if has_windows { Self::Window } else { Self::Local })
    }

    pub fn call_name(self) -> &'static str {
        match self {
            Self::Window => "ncclCommWindowRegister",
            Self::Local => "ncclCommRegister",
        }
    }
}

#[derive(Debug)]
pub struct Registration {
    /// The address of the memory.
    pub address: usize,
    method: Method,
    /// In nonblocking mode NCCL writes the handle later, from a thread of its own, perhaps after an abort. So
    /// this word is leaked unless it is deregistered.
    handle: ManuallyDrop<Box<AtomicPtr<c_void>>>,
}

impl Registration {
    pub fn new(method: Method, memory: *mut c_void) -> Self {
        let handle = ManuallyDrop::new(Box::default());
        Self { address: memory.expose_provenance(), method, handle }
    }

    /// # Safety
    /// `api` has the method, and the caller holds the call lock of `comm`, which is open. The memory is `bytes` from
    /// `ncclMemAlloc`, and is not registered yet.
    pub unsafe fn register(&self, api: &Nccl, comm: ncclComm_t, bytes: usize) -> ncclResult_t {
        let memory = ptr::with_exposed_provenance_mut(self.address);
        let handle = self.handle.as_ptr();
        // SAFETY: the caller meets NCCL's conditions, and the handle's word outlives any write to it.
        unsafe {
            match self.method {
                Method::Window => {
                    let flags = NCCL_WIN_COLL_SYMMETRIC as c_int;
                    api.ncclCommWindowRegister(comm, memory, bytes, handle.cast(), flags)
                }
                Method::Local => api.ncclCommRegister(comm, memory, bytes, handle),
            }
        }
    }

    /// A communicator that cannot use the method reports success, and gives no handle.
    pub fn was_declined(&self) -> bool {
        self.handle.load(Relaxed).is_null()
    }

    /// # Safety
    /// It was registered with `comm`, and that call has finished. The caller holds the call lock of `comm`, which is
    /// open, and no operation uses the memory any more.
    pub unsafe fn deregister(self, api: &Nccl, comm: ncclComm_t) -> ncclResult_t {
        let handle = ManuallyDrop::into_inner(self.handle).into_inner();
        // SAFETY: the caller meets NCCL's conditions, and the library has the method's second function.
        unsafe {
            match self.method {
                _ if handle.is_null() => ncclResult_t::ncclSuccess,
                Method::Window => api.ncclCommWindowDeregister(comm, handle.cast()),
                Method::Local => api.ncclCommDeregister(comm, handle),
            }
        }
    }
}
