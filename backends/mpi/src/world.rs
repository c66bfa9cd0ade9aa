//! Initialises MPI for the first group, and finalizes it when the process exits.
//!
//! The standard requires `MPI_Finalize` to come from the thread that called `MPI_Init_thread`, and
//! both can block for ever. So one thread of ours, MPI's *main thread*, does both:
//!
//! 1. The first group starts it. It initialises MPI, and publishes this process's [`World`].
//! 2. It sleeps until the exit handler sends it a [`FinalizeRequest`].
//! 3. It finalizes MPI, while the exit handler waits.
//!
//! If the application has initialised MPI itself, the thread ends after the first step, and finalizing
//! is left to the application.

use std::ffi::c_int;
use std::ptr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Once, OnceLock, mpsc};
use std::time::Duration;

use mpi::ffi;
use rankwise_backend::{Deadline, Error, ErrorKind, Result};

use crate::call::{check_not_finalized, finalize, mpi_call, set_errors_return};
use crate::timeouts::{FINALIZE_TIMEOUT, INIT_POLL_INTERVAL};

/// The smallest `MPI_TAG_UB` that the standard allows.
const MIN_TAG_UPPER_BOUND: c_int = 32767;

/// The number of communicators whose creation has begun, and that have not been destroyed normally. If
/// it is not 0 at exit, something has failed, and other ranks may never reach `MPI_Finalize`.
pub static UNFINISHED_COMMS: AtomicUsize = AtomicUsize::new(0);

/// The outcome of the first step.
static WORLD: OnceLock<Result<World>> = OnceLock::new();
/// Set only if it was this plugin that initialised MPI.
static MAIN_THREAD: OnceLock<MainThread> = OnceLock::new();

/// This process's place in `MPI_COMM_WORLD`.
#[derive(Clone, Copy)]
pub struct World {
    pub rank: c_int,
    pub size: c_int,
    /// `MPI_TAG_UB`.
    pub tag_upper_bound: c_int,
}

/// How the exit handler reaches MPI's main thread.
struct MainThread {
    /// A forked child inherits the exit handler, but not the thread.
    process_id: u32,
    requests: mpsc::Sender<FinalizeRequest>,
}

/// Asks the main thread to finalize MPI.
struct FinalizeRequest {
    /// The main thread sends on this when it has finished.
    done: mpsc::Sender<()>,
}

/// Initialises MPI unless that has been done. The first call waits for all of the launcher's processes.
pub fn ensure_initialized(deadline: &Deadline<'_>) -> Result<World> {
    static START_MAIN_THREAD: Once = Once::new();
    START_MAIN_THREAD.call_once(|| {
        if let Err(cause) = rankwise_util::thread::spawn("mpi", run_main_thread) {
            let _ = WORLD.set(Err(Error::system("start a thread", cause)));
        }
    });
    loop {
        if let Some(world) = WORLD.get() {
            check_not_finalized()?;
            return world.clone();
        }
        deadline.check().map_err(|error| error.context("MPI_Init"))?;
        std::thread::sleep(INIT_POLL_INTERVAL);
    }
}

fn run_main_thread() {
    let (sender, requests) = mpsc::channel();
    let _ = WORLD.set(initialize(sender));
    // If `initialize` did not keep the sender, MPI is not ours to finalize, and this fails at once.
    if let Ok(request) = requests.recv() {
        finalize();
        let _ = request.done.send(());
    }
}

/// Initialises MPI unless the application has. Only in the first case is `requests` kept.
fn initialize(requests: mpsc::Sender<FinalizeRequest>) -> Result<World> {
    check_not_finalized()?;
    if !mpi::environment::is_initialized() {
        let mut provided = 0;
        // SAFETY: MPI is neither initialised nor finalized, and it accepts null for `argc` and `argv`.
        mpi_call("MPI_Init_thread", || unsafe {
            let required = ffi::RSMPI_THREAD_MULTIPLE;
            ffi::MPI_Init_thread(ptr::null_mut(), ptr::null_mut(), required, &mut provided)
        })?;
        let _ = MAIN_THREAD.set(MainThread { process_id: std::process::id(), requests });
        // Exit handlers run in reverse order, so installing ours after the init makes it run before
        // MPI's own. One of MPICH's reports to the launcher, and needs MPI to be finalized by then.
        // SAFETY: the handler does not unwind, and a plugin is never unloaded.
        unsafe { libc::atexit(finalize_at_exit) };
        // SAFETY: MPI is now initialised, and these are its predefined communicators.
        unsafe {
            set_errors_return(ffi::RSMPI_COMM_WORLD)?;
            set_errors_return(ffi::RSMPI_COMM_SELF)?;
        }
    }
    // SAFETY: either the application or the code above has initialised MPI.
    unsafe { query_world() }
}

/// Checks MPI's thread level, and reads this process's place in the world.
///
/// # Safety
/// MPI is initialised.
unsafe fn query_world() -> Result<World> {
    let mut thread_level = 0;
    // SAFETY: MPI is initialised, and the call writes one int.
    mpi_call("MPI_Query_thread", || unsafe { ffi::MPI_Query_thread(&mut thread_level) })?;
    // SAFETY: this is a constant that rsmpi defines in C, and nothing writes to it.
    if thread_level < unsafe { ffi::RSMPI_THREAD_MULTIPLE } {
        let message = "the mpi backend needs MPI_THREAD_MULTIPLE; use an MPI that has it, and \
                       ask for it if the program starts MPI itself";
        return Err(Error::new(ErrorKind::Unsupported, message));
    }

    let mut world = World { rank: 0, size: 0, tag_upper_bound: MIN_TAG_UPPER_BOUND };
    let mut tag_bound = ptr::null::<c_int>();
    let mut has_tag_bound = 0;
    // SAFETY: MPI is initialised, and the calls write only to locals. The value of the attribute
    // `MPI_TAG_UB` is the address of an int that MPI owns.
    unsafe {
        let comm = ffi::RSMPI_COMM_WORLD;
        mpi_call("MPI_Comm_rank", || ffi::MPI_Comm_rank(comm, &mut world.rank))?;
        mpi_call("MPI_Comm_size", || ffi::MPI_Comm_size(comm, &mut world.size))?;
        mpi_call("MPI_Comm_get_attr", || {
            let key = ffi::MPI_TAG_UB as c_int;
            ffi::MPI_Comm_get_attr(comm, key, (&raw mut tag_bound).cast(), &mut has_tag_bound)
        })?;
        if has_tag_bound != 0 {
            world.tag_upper_bound = *tag_bound;
        }
    }
    Ok(world)
}

extern "C" fn finalize_at_exit() {
    let Some(main_thread) = MAIN_THREAD.get() else { return };
    if main_thread.process_id != std::process::id() {
        return;
    }
    // As in any MPI program, a rank that is done waits for the others. After a failure they may never
    // come, so the wait is bounded.
    let has_failed = UNFINISHED_COMMS.load(SeqCst) > 0;
    let timeout = if has_failed { FINALIZE_TIMEOUT } else { Duration::MAX };
    let (done, finished) = mpsc::channel();
    let _ = main_thread.requests.send(FinalizeRequest { done });
    let _ = finished.recv_timeout(timeout);
}
