//! Registered memory. A *window* is one shared mapping, with a part for each rank's buffer.
//!
//! Each rank unmaps the window when its own buffer is dropped, and the kernel frees it after the last.

use std::fs::File;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rankwise_backend::{Error, RawBuffer, RegisteredMemory, Result};
use rankwise_util::memfd::{self, MmapMut, MmapRaw};
use rustix::mm::{MremapFlags, mremap_fixed};

use crate::bootstrap::{self, Server, SocketName};
use crate::lanes::Exchange;

/// The windows of one communicator.
#[derive(Debug, Default)]
pub struct Windows {
    /// How many there have been. It is the same on all ranks.
    count: AtomicU64,
    list: Mutex<Vec<Weak<Window>>>,
}

#[derive(Debug)]
pub struct Window {
    /// Windows count from 1.
    pub number: u64,
    mapping: MmapRaw,
    rank: usize,
    /// The size of each rank's buffer.
    bytes: usize,
    /// That size in whole pages.
    stride: usize,
    /// Untouched private pages for [`detach`](Self::detach), which has no way to report a lack of memory.
    spare: Mutex<Option<MmapMut>>,
}

impl Windows {
    #[inline]
    pub fn has_had_any(&self) -> bool {
        self.count.load(Relaxed) > 0
    }

    /// Makes a window with a buffer of `bytes` for each rank, and returns this rank's.
    ///
    /// # Safety
    /// All ranks call this with the same `bytes`, and no launch runs on this communicator meanwhile.
    pub unsafe fn create(&self, exchange: &Exchange<'_>, bytes: usize) -> Result<RegisteredMemory> {
        let failed = |cause| Error::system(format!("allocate {bytes} shared bytes"), cause);
        let rank = exchange.peers.rank();
        // This comes first since the kernel refuses an absurd size here, and not for a memfd.
        let spare = MmapMut::map_anon(bytes).map_err(failed)?;
        let stride = bytes.next_multiple_of(rustix::param::page_size());
        let total_bytes = stride.saturating_mul(exchange.peers.size());
        // SAFETY: the caller rules out a concurrent launch.
        let file = unsafe { share_file(exchange, total_bytes) }?;
        // Each rank allocates its own pages, so that they are on its NUMA node.
        memfd::allocate_pages(&file, rank * stride, stride).map_err(failed)?;
        let mapping = memfd::map(&file, total_bytes).map_err(failed)?;

        let number = self.count.fetch_add(1, Relaxed) + 1;
        let spare = Mutex::new(Some(spare));
        let window = Arc::new(Window { number, mapping, rank, bytes, stride, spare });
        let mut list = self.list.lock();
        list.retain(|window| window.strong_count() > 0);
        list.push(Arc::downgrade(&window));
        // SAFETY: the part is aligned to a page, and stays mapped while the window lives. Peers write it only
        // in `direct::try_run`, which detaches it if it returns before they have finished.
        Ok(unsafe { RegisteredMemory::new(window.address(rank, 0), bytes, window) })
    }

    /// The window whose part for this rank holds all of `buffer`, and which the peers still share.
    pub fn find(&self, buffer: RawBuffer) -> Option<Arc<Window>> {
        let list = self.list.lock();
        let window = list.iter().filter_map(Weak::upgrade).find(|window| window.holds(buffer))?;
        let is_shared = window.spare.lock().is_some();
        is_shared.then_some(window)
    }
}

/// Gives every rank a descriptor of the same new memfd, which has no pages yet.
///
/// # Safety
/// No launch runs on this communicator meanwhile.
unsafe fn share_file(exchange: &Exchange<'_>, bytes: usize) -> Result<File> {
    if exchange.peers.rank() != 0 {
        exchange.swap()?;
        // SAFETY: since the swap, this rank holds the lane in which rank 0 wrote a `SocketName`.
        let name = unsafe { exchange.message_in_lane::<SocketName>(0).read() };
        let file = bootstrap::receive(&name.to_string(), exchange.deadline)?;
        return bootstrap::check_size(&file, bytes).map(|()| file);
    }
    let file = memfd::create_without_pages("rankwise-window", bytes)
        .map_err(|cause| Error::system(format!("allocate {bytes} shared bytes"), cause))?;
    let server = Server::new()?;
    for peer in exchange.peers.iter() {
        // SAFETY: this rank holds the lane, whose payload is aligned and has room for the message.
        unsafe { exchange.message_in_lane::<SocketName>(peer).write(server.name) };
    }
    exchange.swap()?;
    server.serve(&file, exchange.peers.size() - 1, exchange.deadline)?;
    Ok(file)
}

impl Window {
    /// Where byte `offset` of the buffer of `rank` is mapped.
    #[inline]
    pub fn address(&self, rank: usize, offset: usize) -> *mut u8 {
        self.mapping.as_mut_ptr().wrapping_add(rank * self.stride + offset)
    }

    /// Where `buffer` starts within this rank's part. It is huge for a buffer before that part.
    pub fn offset_of(&self, buffer: RawBuffer) -> usize {
        buffer.ptr().addr().wrapping_sub(self.address(self.rank, 0).addr())
    }

    fn holds(&self, buffer: RawBuffer) -> bool {
        let offset = self.offset_of(buffer);
        offset < self.bytes && buffer.byte_len() <= self.bytes - offset
    }

    /// Whether `buffer` is all of this rank's part.
    pub fn is_whole(&self, buffer: RawBuffer) -> bool {
        self.offset_of(buffer) == 0 && buffer.byte_len() == self.bytes
    }

    /// Puts private zeros in the place of this rank's part. What peers write later goes to the old pages.
    ///
    /// # Safety
    /// The caller may write all of that part.
    pub unsafe fn detach(&self) {
        let Some(mut spare) = self.spare.lock().take() else { return };
        let target = self.address(self.rank, 0).cast();
        // SAFETY: this moves the spare's pages over the part, which is as many pages and which the caller may
        // overwrite. `mapping` unmaps them in the end.
        let moved = unsafe {
            mremap_fixed(
                spare.as_mut_ptr().cast(),
                self.stride,
                self.stride,
                MremapFlags::MAYMOVE,
                target,
            )
        };
        match moved {
            // Its old address may be another mapping's by now.
            Ok(_) => std::mem::forget(spare),
            Err(cause) => {
                tracing::error!("a failed peer may still write a registered buffer: {cause}")
            }
        }
    }
}
