//! Memory from NCCL's allocator, registered with one communicator.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use rankwise_backend::{Deadline, RegisteredMemory, Result};

use crate::exit::{TeardownGuard, is_exiting};
use crate::handle::{CommHandle, Entered};
use crate::helper_thread::run_on_helper_thread;
use crate::registration::{Method, Registration};

/// Gives `None` if the library is too old, or if there is no peer to gain from the registration.
///
/// # Safety
/// The caller meets the conditions of `CommBackend::alloc`.
pub unsafe fn alloc(
    comm: &Arc<CommHandle>,
    bytes: usize,
    deadline: &Deadline<'_>,
) -> Result<Option<RegisteredMemory>> {
    let Some(method) = Method::of(&comm.context.library).filter(|_| comm.size > 1) else {
        return Ok(None);
    };
    let check = || {
        comm.check_open()?;
        deadline.check()
    };
    let own_comm = Arc::clone(comm);
    // Registering a window waits for the other ranks.
    let allocation = run_on_helper_thread(&comm.context.device, &check, move |_is_abandoned| {
        allocate_and_register(own_comm, method, bytes)
    })?;
    let address = ptr::with_exposed_provenance_mut(allocation.address);
    // SAFETY: NCCL has allocated that much on the communicator's device, at a page's alignment or more, and only
    // the allocation's drop frees it. NCCL uses it only as a buffer of an operation.
    Ok(Some(unsafe { RegisteredMemory::new(address, bytes, allocation) }))
}

fn allocate_and_register(
    comm: Arc<CommHandle>,
    method: Method,
    bytes: usize,
) -> Result<Allocation> {
    let library = &comm.context.library;
    let mut memory = ptr::null_mut();
    // SAFETY: `Method::of` has found the function, which writes one address to a local variable.
    library.check("ncclMemAlloc", unsafe { library.api.ncclMemAlloc(&mut memory, bytes) })?;
    let allocation = Allocation { comm, address: memory.expose_provenance() };

    let registered = allocation.comm.enter().and_then(|entered| {
        // SAFETY: `Method::of` has found the functions, and the memory is new.
        let mut registration = unsafe { register(&entered, method, memory, bytes) }?;
        if method == Method::Window && registration.was_declined() {
            // SAFETY: `Method::of` requires this method too, and the memory is still not registered.
            registration = unsafe { register(&entered, Method::Local, memory, bytes) }?;
        }
        allocation.comm.registrations.lock().push(registration);
        Ok(())
    });
    if let Err(error) = registered {
        // NCCL may have registered it in part, and the communicator has yet to be aborted.
        std::mem::forget(allocation);
        return Err(error);
    }
    Ok(allocation)
}

/// # Safety
/// The library has the method. The memory is `bytes` from `ncclMemAlloc`, and is not registered yet.
unsafe fn register(
    comm: &Entered<'_>,
    method: Method,
    memory: *mut c_void,
    bytes: usize,
) -> Result<Registration> {
    let registration = Registration::new(method, memory);
    // SAFETY: `comm` holds the call lock of an open communicator, and the caller meets the other conditions.
    let status = unsafe { registration.register(comm.api(), comm.handle(), bytes) };
    comm.confirm(method.call_name(), status)?;
    Ok(registration)
}

struct Allocation {
    comm: Arc<CommHandle>,
    address: usize,
}

impl Allocation {
    /// Returns false if NCCL may still use the memory.
    fn deregister(&self) -> bool {
        let Ok(entered) = self.comm.enter() else {
            self.comm.wait_until_freed();
            return self.comm.is_freed.load(SeqCst);
        };
        let mut registrations = self.comm.registrations.lock();
        // A destroy deregisters all memory before it closes the communicator.
        let Some(index) = registrations.iter().position(|one| one.address == self.address) else {
            return true;
        };
        let registration = registrations.remove(index);
        drop(registrations);
        // SAFETY: `entered` holds the call lock of the open communicator that it is registered with. The memory is
        // being dropped, so no operation uses it.
        let status = unsafe { registration.deregister(entered.api(), entered.handle()) };
        let result = entered.settle("deregistering memory", status);
        result.inspect_err(|error| tracing::warn!("{error}")).is_ok()
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // A finalize that goes on in the background holds the call lock, and has deregistered all memory.
        let is_unused = self.comm.is_finalizing.load(SeqCst) || self.deregister();
        if !is_unused {
            return;
        }
        // An exit waits for the guard, unless it has begun already.
        let _teardown = TeardownGuard::begin();
        if is_exiting() {
            return;
        }
        let library = &self.comm.context.library;
        // SAFETY: the memory is from this library's `ncclMemAlloc`, and nothing uses it any more.
        let status =
            unsafe { library.api.ncclMemFree(ptr::with_exposed_provenance_mut(self.address)) };
        if let Err(error) = library.check("ncclMemFree", status) {
            tracing::warn!("{error}");
        }
    }
}
