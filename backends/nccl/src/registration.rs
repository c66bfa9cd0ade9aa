//! NCCL's two ways to register memory with a communicator.

use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::atomic::AtomicPtr;

use nccl_sys::{NCCL_WIN_COLL_SYMMETRIC, Nccl, ncclComm_t, ncclResult_t};

#[derive(Clone, Copy, Debug)]
pub enum Method {
    /// From 2.27. All ranks register together, and collectives may then use symmetric kernels.
    Window,
    /// From 2.19. Each rank registers by itself, which lets the transports skip their own buffers.
    Local,
}

impl Method {
    /// The best one that the library has, if it has any and also the allocator.
    pub fn of(api: &Nccl) -> Option<Self> {
        if api.ncclMemAlloc.is_err() || api.ncclMemFree.is_err() {
            None
        } else if api.ncclCommWindowRegister.is_ok() && api.ncclCommWindowDeregister.is_ok() {
            Some(Self::Window)
        } else if api.ncclCommRegister.is_ok() && api.ncclCommDeregister.is_ok() {
            Some(Self::Local)
        } else {
            None
        }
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

    /// # Safety
    /// It was registered with `comm`, and that call has finished. The caller holds the call lock of `comm`, which is
    /// open, and no operation uses the memory any more.
    pub unsafe fn deregister(self, api: &Nccl, comm: ncclComm_t) -> ncclResult_t {
        let handle = ManuallyDrop::into_inner(self.handle).into_inner();
        // SAFETY: the caller meets NCCL's conditions, and the library has the method's second function.
        unsafe {
            match self.method {
                // A communicator that cannot use the memory reports success, and gives no handle.
                _ if handle.is_null() => ncclResult_t::ncclSuccess,
                Method::Window => api.ncclCommWindowDeregister(comm, handle.cast()),
                Method::Local => api.ncclCommDeregister(comm, handle),
            }
        }
    }
}
