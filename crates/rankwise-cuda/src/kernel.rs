//! Loading and launching the PTX kernels of rankwise's own crates. This is no part of the API.
//!
//! The functions return the driver's error, so that each caller can say what it was trying to do.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_void};
use std::marker::PhantomData;
use std::sync::{Mutex, PoisonError};

use cudarc::driver::{DriverError, result, sys};
use rankwise_backend::{Result, Stream};

use crate::Cuda;

/// One value for each GPU, which is made on first use and never dropped.
///
/// Kernels are kept in one of these because loading a module waits for all the streams of the GPU. A
/// second load could therefore wait for a collective that is under way.
#[derive(Debug, Default)]
pub struct PerGpu<T: 'static> {
    by_ordinal: Mutex<BTreeMap<usize, &'static T>>,
}

impl<T> PerGpu<T> {
    /// An empty map, for a `static`.
    pub const fn new() -> Self {
        Self { by_ordinal: Mutex::new(BTreeMap::new()) }
    }

    /// The value for GPU number `ordinal`. If there is none, this opens the GPU and calls `load`.
    /// After an error, the next call tries again.
    pub fn get_or_load(
        &self,
        ordinal: usize,
        load: impl FnOnce(Cuda) -> Result<T>,
    ) -> Result<&'static T> {
        let mut by_ordinal = self.by_ordinal.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(value) = by_ordinal.get(&ordinal) {
            return Ok(value);
        }
        let value = Box::leak(Box::new(load(Cuda::open(ordinal)?)?));
        by_ordinal.insert(ordinal, value);
        Ok(value)
    }
}

/// A loaded PTX module. It is never unloaded, so its kernels last as long as the GPU's context.
#[derive(Debug)]
pub struct Module<'a> {
    handle: sys::CUmodule,
    _context: &'a Cuda,
}

impl<'a> Module<'a> {
    /// Loads `ptx`, which must end with a NUL, into the context of `gpu`.
    pub fn load(gpu: &'a Cuda, ptx: &str) -> Result<Self, DriverError> {
        assert!(ptx.ends_with('\0'), "the driver needs PTX as a C string");
        gpu.context().bind_to_thread()?;
        // SAFETY: the driver reads up to the first NUL, and `ptx` has one.
        let handle = unsafe { result::module::load_data(ptx.as_ptr().cast()) }?;
        Ok(Self { handle, _context: gpu })
    }

    /// Finds the `extern "C"` kernel called `name`.
    pub fn kernel(&self, name: &CStr) -> Result<Kernel, DriverError> {
        // SAFETY: the module is never unloaded, and `self` borrows the context that it is in.
        unsafe { result::module::get_function(self.handle, name.into()) }.map(Kernel)
    }
}

/// A kernel from a [`Module`].
#[derive(Clone, Copy, Debug)]
pub struct Kernel(sys::CUfunction);

// SAFETY: a `CUfunction` is an immutable handle, and the driver lets any thread launch it.
unsafe impl Send for Kernel {}
// SAFETY: the driver also lets several threads launch one `CUfunction` at the same time.
unsafe impl Sync for Kernel {}

impl Kernel {
    /// Queues the kernel in `stream`, on a one-dimensional grid and without dynamic shared memory.
    ///
    /// # Safety
    /// The kernel's context is alive and current, and `stream` is a live stream in it. `args` match the
    /// kernel's parameters, and the memory that they point to lasts until the kernel has run.
    #[inline]
    pub unsafe fn launch(
        self,
        stream: Stream,
        blocks: u32,
        threads_per_block: u32,
        args: &mut [Arg<'_>],
    ) -> Result<(), DriverError> {
        // SAFETY: `Arg` is a transparent wrapper of `*mut c_void`, so both slices have one layout.
        let args = unsafe { std::slice::from_raw_parts_mut(args.as_mut_ptr().cast(), args.len()) };
        let grid = (blocks, 1, 1);
        let block = (threads_per_block, 1, 1);
        // SAFETY: the handles are live and the arguments match the kernel, as this function requires.
        // The driver copies the arguments before it returns, while they are still borrowed.
        unsafe { result::launch_kernel(self.0, grid, block, 0, stream.0.cast(), args) }
    }
}

/// One argument of a kernel, as `cuLaunchKernel` takes it: a pointer to the value.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Arg<'a> {
    value: *mut c_void,
    _borrow: PhantomData<&'a ()>,
}

impl<'a> Arg<'a> {
    /// Passes the bytes of `value`.
    #[inline]
    pub fn new<T>(value: &'a T) -> Self {
        Self { value: std::ptr::from_ref(value).cast_mut().cast(), _borrow: PhantomData }
    }
}
