//! One rank's communicator: how it is created, destroyed and aborted.

use std::ffi::c_int;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use rankwise_backend::{Deadline, Dump, Error, ErrorKind, Init, Result};
use rankwise_util::thread::{Task, Unfinished};

use crate::call::check_not_finalized;
use crate::handle::CommHandle;
use crate::rendezvous::{Membership, exchange_membership};
use crate::staging::Slot;
use crate::timeouts::CREATE_POLL_INTERVAL;
use crate::world::{UNFINISHED_COMMS, ensure_initialized};

pub struct Comm {
    rank: usize,
    /// Each member's rank in `MPI_COMM_WORLD`.
    world_ranks: Vec<c_int>,
    /// This is locked for the whole of a launch, and is `None` after a destroy.
    resources: Mutex<Option<Resources>>,
    is_aborted: AtomicBool,
}

/// What a launch has to itself.
pub struct Resources {
    pub handle: CommHandle,
    /// Staging memory that no request is using. It is kept so that later launches need not allocate.
    pub free_slots: Vec<Slot>,
}

impl Comm {
    pub fn create(init: &Init<'_>) -> Result<Self> {
        static HAS_EVER_SUCCEEDED: AtomicBool = AtomicBool::new(false);
        UNFINISHED_COMMS.fetch_add(1, SeqCst);
        let result = Self::connect(init);
        if result.is_ok() {
            HAS_EVER_SUCCEEDED.store(true, SeqCst);
        } else if HAS_EVER_SUCCEEDED.load(SeqCst) {
            // This is not the job's first communicator, so it may be a link whose creation was
            // cancelled in a healthy job. A real failure also fails its parent, which stays counted.
            UNFINISHED_COMMS.fetch_sub(1, SeqCst);
        }
        result
    }

    fn connect(init: &Init<'_>) -> Result<Self> {
        let world = ensure_initialized(init.deadline)?;
        let membership = exchange_membership(init, world)?;
        let handle = create_handle(membership.clone(), init.deadline)?;
        Ok(Self {
            rank: init.rank,
            world_ranks: membership.world_ranks,
            resources: Mutex::new(Some(Resources { handle, free_slots: Vec::new() })),
            is_aborted: AtomicBool::new(false),
        })
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    pub fn size(&self) -> usize {
        self.world_ranks.len()
    }

    pub fn destroy(&self) -> Result<()> {
        let mut resources = self.resources.lock();
        self.check_not_aborted()?;
        let Some(Resources { handle, .. }) = resources.take() else { return Ok(()) };
        check_not_finalized()?;
        // SAFETY: MPI was just found not finalized. Only a failed launch leaves a request outstanding,
        // and after one the group aborts the communicator, which was ruled out above.
        unsafe { handle.free() }?;
        UNFINISHED_COMMS.fetch_sub(1, SeqCst);
        Ok(())
    }

    /// Makes a launch stop waiting. MPI cannot abort one communicator, so it is not told, and the
    /// `MPI_Comm` is leaked.
    pub fn abort(&self) {
        self.is_aborted.store(true, SeqCst);
    }

    pub fn dump(&self) -> Dump {
        Dump::from([
            ("ranks in MPI_COMM_WORLD".into(), format!("{:?}", self.world_ranks)),
            ("aborted".into(), self.is_aborted.load(SeqCst).to_string()),
        ])
    }

    pub fn check_not_aborted(&self) -> Result<()> {
        if self.is_aborted.load(SeqCst) {
            return Err(Error::new(ErrorKind::Aborted, "the communicator was aborted"));
        }
        Ok(())
    }

    /// Locks the communicator for a launch. Fails if it, or MPI, can no longer be used.
    pub fn lock(&self) -> Result<MappedMutexGuard<'_, Resources>> {
        self.check_not_aborted()?;
        check_not_finalized()?;
        MutexGuard::try_map(self.resources.lock(), Option::as_mut)
            .map_err(|_| Error::new(ErrorKind::Destroyed, "the communicator was destroyed"))
    }
}

/// Creating the handle blocks until all members arrive, so it runs on a thread that can be left behind.
fn create_handle(membership: Membership, deadline: &Deadline<'_>) -> Result<CommHandle> {
    let task = Task::spawn("mpi", move || CommHandle::create(&membership))
        .map_err(|cause| Error::system("start a thread", cause))?;
    loop {
        match task.wait(CREATE_POLL_INTERVAL) {
            Ok(result) => return result,
            Err(Unfinished::StillRunning) => deadline.check()?,
            Err(Unfinished::Panicked) => {
                return Err(Error::system("make an MPI communicator", "its thread panicked"));
            }
        }
    }
}
