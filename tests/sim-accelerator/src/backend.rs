//! A minimal device backend. It has only reductions and transfers, which `shm` runs on the stream.

use std::ffi::OsStr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use rankwise_backend::{
    BackendInfo, CommBackend, Deadline, DeviceId, DeviceRuntime, Error, ErrorKind, Init, Launch,
    Op, OpKind, RegisteredMemory, Result, Stream, Transfer,
};
use rankwise_shm::{Shm, ShmComm};

use crate::SimDevice;

const KIND: &str = "sim";

/// The backend of the simulated accelerator.
#[derive(Clone, Copy, Debug)]
pub struct Sim;

/// Opening the backend with the library name `abort-blocks` sets this for the rest of the process.
static ABORT_BLOCKS: AtomicBool = AtomicBool::new(false);

/// Its communicator.
#[derive(Debug)]
pub struct SimComm(Arc<State>);

#[derive(Debug)]
struct State {
    shm: ShmComm,
    device: SimDevice,
    running: Mutex<()>,
    failure: OnceLock<Error>,
    is_aborted: AtomicBool,
}

#[derive(Clone)]
#[repr(C, align(64))]
struct CacheLine([u8; 64]);

/// An operation that outlives its launch.
enum Kernel {
    Reduction(Op<'static>),
    Transfers(Vec<Transfer>),
}

// SAFETY: its pointers are to device memory, which any stream may use.
unsafe impl Send for Kernel {}

impl State {
    fn check(&self) -> Result<()> {
        match self.failure.get() {
            Some(error) => Err(error.clone()),
            None => Ok(()),
        }
    }

    /// # Safety
    /// The kernel's buffers are valid until this returns.
    unsafe fn run(&self, kernel: &Kernel, sequence: u64, fingerprint: u64) -> Result<()> {
        let overlap = || Error::new(ErrorKind::Backend, "two operations of one group overlapped");
        let _running = self.running.try_lock().ok_or_else(overlap)?;
        self.check()?;
        let op = match kernel {
            Kernel::Reduction(op) => *op,
            Kernel::Transfers(transfers) => Op::Transfers(transfers),
        };
        let deadline = Deadline::new(None);
        let launch = Launch::new(&op, sequence, fingerprint, &deadline, Stream::DEFAULT);
        // SAFETY: the buffers must be valid host memory, and launches must not overlap. The caller
        // promises the first, since this device's memory is host memory, and `running` ensures the second.
        unsafe { Shm::default().launch(&self.shm, &launch) }
    }
}

impl CommBackend for Sim {
    type Comm = SimComm;

    fn open(bug: Option<&OsStr>) -> Result<Self> {
        ABORT_BLOCKS.fetch_or(bug.is_some_and(|bug| bug == "abort-blocks"), Ordering::Relaxed);
        Ok(Self)
    }

    fn info(&self) -> BackendInfo {
        BackendInfo::new("sim-accelerator", "1")
            .with_device_kind(KIND)
            .with_ops([OpKind::AllReduce, OpKind::Reduce])
    }

    fn device(&self, ordinal: usize) -> Result<Option<Arc<dyn DeviceRuntime>>> {
        Ok(Some(Arc::new(SimDevice(DeviceId::new(KIND, ordinal)))))
    }

    fn create(&self, init: &Init<'_>) -> Result<SimComm> {
        let device = SimDevice(init.device.ok_or_else(|| Error::unsupported("the host"))?.id());
        Ok(SimComm(Arc::new(State {
            shm: Shm::default().create(init)?,
            device,
            running: Mutex::default(),
            failure: OnceLock::new(),
            is_aborted: AtomicBool::new(false),
        })))
    }

    fn destroy(&self, comm: &SimComm) -> Result<()> {
        Shm::default().destroy(&comm.0.shm)
    }

    fn abort(&self, comm: &SimComm) {
        while ABORT_BLOCKS.load(Ordering::Relaxed) {
            std::thread::park();
        }
        comm.0.is_aborted.store(true, Ordering::Release);
        Shm::default().abort(&comm.0.shm);
    }

    fn health(&self, comm: &SimComm) -> Result<()> {
        comm.0.check()
    }

    unsafe fn alloc(
        &self,
        _: &SimComm,
        bytes: usize,
        _: &Deadline<'_>,
    ) -> Result<Option<RegisteredMemory>> {
        let mut lines = vec![CacheLine([0x9a; 64]); bytes.div_ceil(64)];
        // SAFETY: this device's memory is host memory. The vector is aligned and long enough, and does not move
        // its elements.
        Ok(Some(unsafe { RegisteredMemory::new(lines.as_mut_ptr().cast(), bytes, lines) }))
    }

    unsafe fn launch(&self, comm: &SimComm, launch: &Launch<'_>) -> Result<()> {
        let kernel = match *launch.op {
            Op::AllReduce { input, output, op } => {
                Kernel::Reduction(Op::AllReduce { input, output, op })
            }
            Op::Reduce { input, output, op, root } => {
                Kernel::Reduction(Op::Reduce { input, output, op, root })
            }
            Op::Transfers(transfers) => Kernel::Transfers(transfers.to_vec()),
            _ => return Err(Error::unsupported(launch.op.kind())),
        };
        let state = Arc::clone(&comm.0);
        let Launch { sequence, fingerprint, stream, .. } = *launch;
        comm.0.device.enqueue(stream, move || {
            // SAFETY: the caller keeps the buffers valid until the stream has got past this.
            if let Err(error) = unsafe { state.run(&kernel, sequence, fingerprint) } {
                state.failure.get_or_init(|| error);
                // Like a real device, it is stuck until the abort, and then goes on as if all were well.
                while !state.is_aborted.load(Ordering::Acquire) {
                    std::thread::sleep(Duration::from_millis(1));
                }
            }
        })
    }
}
