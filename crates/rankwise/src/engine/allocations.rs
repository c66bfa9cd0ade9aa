//! The registered memory that a group has given out.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rankwise_backend::{DType, Error, ErrorKind, Op, OpKind, RawBuffer, RegisteredMemory, Result};

use crate::memory::{Device, DeviceBuffer, Registration};
use crate::record::BufferOrigins;

/// Only the holder of the group's launch lock adds to it or takes from it.
#[derive(Default)]
pub(crate) struct Allocations {
    /// How many there have been. It is the same on all ranks.
    count: AtomicU32,
    /// Oldest first. On a device, the list is the same on all ranks.
    entries: Mutex<Vec<Entry>>,
}

struct Entry {
    /// Allocations count from 1.
    number: u32,
    addresses: Range<usize>,
    registration: Weak<Registration>,
    /// On a device, this keeps the memory until all ranks free it together.
    kept: Option<Arc<Registration>>,
}

impl Allocations {
    /// Makes a buffer of zeros from what the backend has allocated.
    pub fn add(
        &self,
        device: &Device,
        memory: RegisteredMemory,
        dtype: DType,
        len: usize,
    ) -> Result<DeviceBuffer> {
        let bytes = memory.buffer();
        if bytes.len() < len * dtype.size() {
            let message = format!("the backend gave only {} bytes for {dtype}[{len}]", bytes.len());
            return Err(Error::new(ErrorKind::Backend, message));
        }
        let registration = Arc::new(Registration::new(memory, device));
        let mut entries = self.entries.lock();
        entries.retain(|entry| entry.registration.strong_count() > 0);
        entries.push(Entry {
            number: self.count.fetch_add(1, Relaxed) + 1,
            addresses: bytes.ptr().addr()..bytes.ptr().addr() + bytes.len(),
            registration: Arc::downgrade(&registration),
            kept: (!device.is_host()).then(|| Arc::clone(&registration)),
        });
        drop(entries);
        // SAFETY: the elements lie within the registration's memory, which is on the group's device and which
        // nothing else has been given.
        unsafe {
            DeviceBuffer::registered(device, RawBuffer::new(bytes.ptr(), len, dtype), registration)
        }
    }

    /// A bit for each allocation that the group keeps, which is set if this rank has finished with it.
    pub fn unused_bits(&self) -> Vec<u64> {
        let entries = self.entries.lock();
        let kept: Vec<_> = entries.iter().filter_map(|entry| entry.kept.as_ref()).collect();
        let mut bits = vec![0; kept.len().div_ceil(64)];
        for (index, registration) in kept.into_iter().enumerate() {
            let is_unused = Arc::strong_count(registration) == 1 && registration.is_unused();
            bits[index / 64] |= u64::from(is_unused) << (index % 64);
        }
        bits
    }

    /// Keeps the buffers on a device from being used in other groups.
    pub fn note_group_failure(&self) {
        for registration in self.entries.lock().iter().filter_map(|entry| entry.kept.as_ref()) {
            registration.note_group_failure();
        }
    }

    /// Takes out the allocations whose bits are set, which must be among those of [`unused_bits`](Self::unused_bits).
    pub fn take(&self, bits: &[u64]) -> Vec<Registration> {
        let mut released = Vec::new();
        let mut entries = self.entries.lock();
        for (index, entry) in entries.iter_mut().filter(|entry| entry.kept.is_some()).enumerate() {
            if bits[index / 64] >> (index % 64) & 1 != 0 {
                released.extend(entry.kept.take().and_then(Arc::into_inner));
            }
        }
        released
    }

    /// Which allocations those buffers of `op` lie in that every rank has.
    #[inline]
    pub fn origins_of(&self, op: &Op<'_>) -> BufferOrigins {
        if self.count.load(Relaxed) == 0 { BufferOrigins::ORDINARY } else { self.find_origins(op) }
    }

    fn find_origins(&self, op: &Op<'_>) -> BufferOrigins {
        let entries = self.entries.lock();
        let origin = |buffer: RawBuffer| {
            let holds_buffer = |entry: &&Entry| {
                entry.addresses.contains(&buffer.ptr().addr())
                    && !buffer.is_empty()
                    && entry.registration.strong_count() > 0
            };
            entries.iter().find(holds_buffer).map_or(0, |entry| entry.number)
        };
        match op.kind() {
            OpKind::AllReduce
            | OpKind::Broadcast
            | OpKind::AllGather
            | OpKind::ReduceScatter
            | OpKind::AllToAll => {
                BufferOrigins { input: origin(op.input()), output: origin(op.output()) }
            }
            OpKind::Reduce | OpKind::Gather => {
                BufferOrigins { input: origin(op.input()), output: 0 }
            }
            OpKind::Scatter => BufferOrigins { input: 0, output: origin(op.output()) },
            _ => BufferOrigins::ORDINARY,
        }
    }
}
