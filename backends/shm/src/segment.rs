//! One rank's mapping of the shared segment, with typed access to its parts.

use std::fs::File;

use rankwise_backend::{Error, Result};
use rankwise_util::memfd::{self, MmapRaw};

use crate::layout::{Control, Header, Layout, ReceiverState};

/// Creates the memfd behind a segment.
pub fn allocate(bytes: usize) -> Result<File> {
    memfd::create("rankwise", bytes)
        .map_err(|cause| Error::system(format!("allocate {bytes} shared bytes"), cause))
}

/// A mapping of the segment.
///
/// Other ranks write to it at any time. So it gives references only to structs of atomics, and raw
/// pointers to the payloads, which those atomics guard.
#[derive(Debug)]
pub struct Segment {
    mapping: MmapRaw,
    layout: Layout,
}

impl Segment {
    /// Maps `file`, which rank 0 made with [`allocate`] for this layout.
    pub fn map(file: &File, layout: Layout) -> Result<Self> {
        let mapping = memfd::map(file, layout.segment_bytes)
            .map_err(|cause| Error::system("map the shared segment", cause))?;
        Ok(Self { mapping, layout })
    }

    #[inline]
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    #[inline]
    pub fn control(&self) -> &Control {
        // SAFETY: the mapping is page-aligned, starts with a `Control`, and lives as long as `self`.
        // A `Control` is all atomics, so other ranks may write to it while it is borrowed.
        unsafe { &*self.mapping.as_mut_ptr().cast() }
    }

    /// The header of the slot at `offset`.
    ///
    /// # Safety
    /// `offset` is that of a lane or a pipe slot in this segment's layout.
    #[inline]
    pub unsafe fn header(&self, offset: usize) -> &Header {
        // SAFETY: `offset` is that of a slot, and every slot is aligned and starts with a `Header`.
        // A `Header` is all atomics, so other ranks may write to it while it is borrowed.
        unsafe { &*self.ptr_at(offset).cast() }
    }

    /// The receiver's state in the pipe from rank `from` to rank `to`.
    ///
    /// # Safety
    /// `from` and `to` are two different ranks of this segment.
    #[inline]
    pub unsafe fn receiver_state(&self, from: usize, to: usize) -> &ReceiverState {
        // SAFETY: two different ranks have a pipe, which is aligned and starts with a
        // `ReceiverState`. That is all atomics, so the peer may write to it while it is borrowed.
        unsafe { &*self.ptr_at(self.layout.pipe(from, to)).cast() }
    }

    #[inline]
    pub fn ptr_at(&self, offset: usize) -> *mut u8 {
        self.mapping.as_mut_ptr().wrapping_add(offset)
    }
}
