//! The flags through which the ranks' streams synchronise.
//!
//! Each slot of staging memory has a flag for each reader. The writer's stream waits for *empty*, fills
//! the slot and sets *full*. The reader's stream waits for *full*, reads the slot and sets *empty*. The
//! flags hold a state and not a counter, so a captured CUDA graph can be replayed. A rank's registered
//! buffer has such a flag too, which says what other rank may reduce it.
//!
//! # Aborting
//!
//! The flags are in shared host memory, so an abort is a plain store and needs no stream, which might
//! itself be stuck. A flag is 64 bits wide. Streams write the lower half, an abort sets a bit in the
//! upper half, and a wait ends on either.
//!
//! An abort ends the waits of all ranks, whose operations then finish with invalid results. To keep
//! the application's later kernels from using those, each operation ends with a wait on its rank's
//! *exit gate*. The gates are normally open. An abort closes all but that of the aborting rank, and
//! every other rank opens its own when it has learnt of the failure and aborts too.

use std::fs::File;
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};

use rankwise_backend::{Error, Result, Stream};
use rankwise_util::memfd::{self, MmapRaw};

use crate::directory::{Directory, Entry, MAX_ALLOCATIONS};
use crate::driver::Gpu;
use crate::layout::{MAX_RANKS, Slot};

const MEMFD_NAME: &str = "rankwise-cuda-ipc";
const SHARED_BYTES: usize = size_of::<Shared>();

/// [`Flag::is_released`], as a bit of the whole 64-bit flag.
const RELEASED_BIT: u64 = 1 << 32;
/// The two states of an exit gate.
const GATE_OPEN: u32 = 1;
const GATE_CLOSED: u32 = 0;

#[derive(Clone, Copy, Debug)]
pub enum SlotState {
    /// The reader has no more use for the slot.
    Empty,
    /// The slot has data that the reader has yet to read.
    Full,
    /// That rank may reduce the registered buffer. The next call's reducer may look before this one has marked
    /// it empty, and must not take it for its own.
    LentTo(usize),
}

impl SlotState {
    /// Each state is a bit of its own, since a stream waits for any bit of a mask.
    fn bit(self) -> u32 {
        match self {
            Self::Empty => 1,
            Self::Full => 2,
            Self::LentTo(rank) => 4 << rank,
        }
    }
}

/// What a flag guards.
#[derive(Clone, Copy, Debug)]
pub enum Guarded {
    Slot(Slot),
    RegisteredBuffer(Entry),
}

impl From<Slot> for Guarded {
    fn from(slot: Slot) -> Self {
        Self::Slot(slot)
    }
}

#[repr(C, align(8))]
struct Flag {
    /// A [`SlotState`], or the state of an exit gate.
    state: AtomicU32,
    /// 1 once an abort has ended all present and future waits on this flag.
    is_released: AtomicU32,
}

/// The contents of the shared memory.
#[repr(C, align(4096))]
struct Shared {
    /// Indexed by the slot's writer, reader, kind and parity.
    slot_flags: [[[[Flag; 2]; 2]; MAX_RANKS]; MAX_RANKS],
    /// Indexed by a registered buffer's [`Entry`]. So ranks that pass different allocations never meet.
    buffer_flags: [[Flag; MAX_ALLOCATIONS]; MAX_RANKS],
    /// Indexed by rank.
    exit_gates: [Flag; MAX_RANKS],
    /// The rank that aborted first, plus 1; or 0.
    aborted_by: AtomicU64,
    /// 1 once an abort has closed the exit gates. Kernels then leave the peers' registered buffers alone.
    is_cancelled: AtomicU64,
    /// A bit for each rank that has unmapped its peers' staging memory.
    detached: AtomicU32,
    /// A bit for each rank that has launched on its process's default stream.
    on_default_stream: AtomicU32,
    directory: Directory,
}

/// A set of ranks, with a bit for each.
#[derive(Clone, Copy)]
pub struct RankSet(u32);

impl RankSet {
    pub fn contains(self, rank: usize) -> bool {
        self.0 & (1 << rank) != 0
    }
}

/// One rank's mapping of the flags. Drop it only once the work that uses the flags is done.
pub struct SyncFlags {
    gpu: &'static Gpu,
    /// This is leaked if the driver fails to unregister it.
    mapping: ManuallyDrop<MmapRaw>,
    /// The address that the mapping has on the GPU.
    device_address: u64,
}

impl SyncFlags {
    /// Creates the flags, on rank 0. The other ranks can open the file's [`path`](Self::path) for as
    /// long as the file stays open.
    pub fn create(gpu: &'static Gpu) -> Result<(Self, File)> {
        let file = memfd::create(MEMFD_NAME, SHARED_BYTES)
            .map_err(|cause| Error::system("make shared flags", cause))?;
        let flags = Self::map(gpu, &file)?;
        for flag in flags.all_memory_flags() {
            flag.state.store(SlotState::Empty.bit(), SeqCst);
        }
        for gate in &flags.shared().exit_gates {
            gate.state.store(GATE_OPEN, SeqCst);
        }
        Ok((flags, file))
    }

    /// The path at which other processes of this user can open `file`.
    pub fn path(file: &File) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd())
    }

    /// Opens the flags that rank 0 has created.
    pub fn open(gpu: &'static Gpu, path: &str) -> Result<Self> {
        let action = "open the flags of rank 0, which must be a process of this user";
        let file = open_memfd(path).map_err(|cause| Error::system(action, cause))?;
        Self::map(gpu, &file)
    }

    fn map(gpu: &'static Gpu, file: &File) -> Result<Self> {
        let mapping = memfd::map(file, SHARED_BYTES)
            .map_err(|cause| Error::system("map shared flags", cause))?;
        // SAFETY: the mapping is that long, and `drop` unmaps it only after it has been unregistered.
        let device_address =
            unsafe { gpu.register_host_memory(mapping.as_mut_ptr(), SHARED_BYTES) }?;
        Ok(Self { gpu, mapping: ManuallyDrop::new(mapping), device_address })
    }

    fn shared(&self) -> &Shared {
        // SAFETY: the mapping is page-aligned, as large as a `Shared`, and lives as long as `self`. A
        // `Shared` is all atomics, so other processes and the GPU may write to it while it is borrowed.
        unsafe { &*self.mapping.as_ptr().cast() }
    }

    fn all_memory_flags(&self) -> impl Iterator<Item = &Flag> {
        let Shared { slot_flags, buffer_flags, .. } = self.shared();
        let slot_flags = slot_flags.as_flattened().as_flattened().as_flattened();
        slot_flags.iter().chain(buffer_flags.as_flattened())
    }

    fn flag_of(&self, memory: Guarded) -> &Flag {
        let Shared { slot_flags, buffer_flags, .. } = self.shared();
        match memory {
            Guarded::Slot(slot) => &slot_flags[slot.from][slot.to][slot.kind as usize][slot.parity],
            Guarded::RegisteredBuffer(entry) => &buffer_flags[entry.owner][entry.index],
        }
    }

    fn device_address_of<T>(&self, field: &T) -> u64 {
        let offset = std::ptr::from_ref(field).addr() - self.mapping.as_ptr().addr();
        self.device_address + offset as u64
    }

    /// Makes later work in `stream` wait until `memory` is in `state`, or until an abort.
    ///
    /// # Safety
    /// `stream` is live, and `self` is not dropped before the stream has passed the wait.
    pub unsafe fn stream_wait(
        &self,
        stream: Stream,
        memory: impl Into<Guarded>,
        state: SlotState,
    ) -> Result<()> {
        let address = self.device_address_of(self.flag_of(memory.into()));
        // SAFETY: the stream is live, and the flag is 8 aligned bytes that stay registered until
        // `self` is dropped.
        unsafe {
            self.gpu.stream_wait_any_bit(stream, address, u64::from(state.bit()) | RELEASED_BIT)
        }
    }

    /// Puts `memory` in `state`, after the work that is now in `stream`.
    ///
    /// # Safety
    /// `stream` is live, and `self` is not dropped before the stream has made the write.
    pub unsafe fn stream_set(
        &self,
        stream: Stream,
        memory: impl Into<Guarded>,
        state: SlotState,
    ) -> Result<()> {
        let address = self.device_address_of(self.flag_of(memory.into()));
        // SAFETY: the stream is live, and the flag starts with its 4-byte state, which stays
        // registered until `self` is dropped.
        unsafe { self.gpu.stream_write(stream, address, state.bit()) }
    }

    /// Makes later work in `stream` wait while the exit gate of `rank` is closed.
    ///
    /// # Safety
    /// `stream` is live, and `self` is not dropped before the stream has passed the wait.
    pub unsafe fn stream_wait_at_exit(&self, stream: Stream, rank: usize) -> Result<()> {
        let address = self.device_address_of(&self.shared().exit_gates[rank]);
        // SAFETY: the stream is live, and the gate is 8 aligned bytes that stay registered until
        // `self` is dropped.
        unsafe {
            self.gpu.stream_wait_any_bit(stream, address, u64::from(GATE_OPEN) | RELEASED_BIT)
        }
    }

    /// The ranks that have yet to read something that `writer` has staged.
    pub fn pending_readers(&self, writer: usize) -> Vec<usize> {
        let is_full = |flag: &Flag| flag.state.load(SeqCst) == SlotState::Full.bit();
        let by_reader = &self.shared().slot_flags[writer];
        (0..MAX_RANKS).filter(|&to| by_reader[to].as_flattened().iter().any(is_full)).collect()
    }

    /// Lets the streams of `rank` drain, permanently. Other ranks' streams stop at their exit gates.
    pub fn abort(&self, rank: usize) {
        let shared = self.shared();
        // This comes first, so that whoever sees a stream drain also sees that its results are invalid.
        let _ = shared.aborted_by.compare_exchange(0, rank as u64 + 1, SeqCst, SeqCst);
        // The gates close before any copy is cancelled or wait is released, so no invalid result gets past them.
        for gate in &shared.exit_gates {
            gate.state.store(GATE_CLOSED, SeqCst);
        }
        shared.is_cancelled.store(1, SeqCst);
        for flag in self.all_memory_flags() {
            flag.is_released.store(1, SeqCst);
        }
        shared.exit_gates[rank].is_released.store(1, SeqCst);
    }

    /// The rank that aborted first, if any has.
    pub fn aborted_by(&self) -> Option<usize> {
        (self.shared().aborted_by.load(SeqCst) as usize).checked_sub(1)
    }

    /// The device address of a 64-bit word that is 0 until an abort, and is set before any wait is released.
    pub fn cancel_word_address(&self) -> *mut u8 {
        self.device_address_of(&self.shared().is_cancelled) as *mut u8
    }

    pub fn directory(&self) -> &Directory {
        &self.shared().directory
    }

    /// Announces that `rank` has unmapped its peers' staging memory.
    pub fn set_detached(&self, rank: usize) {
        self.shared().detached.fetch_or(1 << rank, SeqCst);
    }

    pub fn has_detached(&self, rank: usize) -> bool {
        RankSet(self.shared().detached.load(SeqCst)).contains(rank)
    }

    /// Announces that `rank` uses its default stream, and returns the ranks that did so before.
    pub fn add_default_stream_user(&self, rank: usize) -> RankSet {
        RankSet(self.shared().on_default_stream.fetch_or(1 << rank, SeqCst))
    }
}

impl Drop for SyncFlags {
    fn drop(&mut self) {
        // SAFETY: `map` registered this address, and the owner drops `self` only after the work that
        // uses the flags is done.
        let unregistered = unsafe { self.gpu.unregister_host_memory(self.mapping.as_mut_ptr()) };
        if unregistered.is_ok() {
            // SAFETY: the field is not used again, and the driver has let go of the memory.
            unsafe { ManuallyDrop::drop(&mut self.mapping) };
        }
    }
}

/// Opens rank 0's memfd through its path in `/proc`.
fn open_memfd(path: &str) -> io::Result<File> {
    let file = File::options().read(true).write(true).open(path)?;
    // If rank 0 has failed in the meantime, the descriptor's number may belong to another file by now.
    let target = std::fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
    let has_our_name = target.to_string_lossy().contains(&format!("memfd:{MEMFD_NAME}"));
    if !has_our_name || file.metadata()?.len() != SHARED_BYTES as u64 {
        return Err(io::Error::other("they have gone"));
    }
    Ok(file)
}
