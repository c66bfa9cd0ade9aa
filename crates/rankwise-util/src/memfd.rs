//! Anonymous shared memory for the processes of one machine.
//!
//! A memfd has no name in any file system. So the kernel frees it with its last descriptor or mapping,
//! however the processes end, and the size of `/dev/shm` does not limit it.

use std::fs::File;
use std::io;

use memmap2::MmapOptions;
pub use memmap2::{MmapMut, MmapRaw};
use rustix::fs::{self, FallocateFlags, MemfdFlags, Mode, SealFlags};

/// Creates a memfd of `bytes` zeros, which only this user can open. `/proc` shows it as `memfd:NAME`.
///
/// Its pages are allocated now and its length is sealed, so touching a mapping never raises SIGBUS.
pub fn create(name: &str, bytes: usize) -> io::Result<File> {
    let file = create_without_pages(name, bytes)?;
    allocate_pages(&file, 0, bytes)?;
    Ok(file)
}

/// Like [`create`], but leaves [`allocate_pages`] to the caller.
pub fn create_without_pages(name: &str, bytes: usize) -> io::Result<File> {
    let file = fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    fs::fchmod(&file, Mode::RUSR | Mode::WUSR)?;
    fs::ftruncate(&file, bytes as u64)?;
    fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(File::from(file))
}

/// Allocates the pages of `bytes` from `offset` on, so that touching them cannot fail.
pub fn allocate_pages(file: &File, offset: usize, bytes: usize) -> io::Result<()> {
    let allocate = || fs::fallocate(file, FallocateFlags::empty(), offset as u64, bytes as u64);
    Ok(rustix::io::retry_on_intr(allocate)?)
}

/// Whether the memfd `file` is exactly `bytes` long and cannot shrink. Check this before mapping one
/// that came from another process.
pub fn has_sealed_len(file: &File, bytes: usize) -> io::Result<bool> {
    let is_sealed = fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK);
    Ok(is_sealed && file.metadata()?.len() == bytes as u64)
}

/// Maps the first `bytes` of `file` as shared, readable and writable memory, aligned to a page.
pub fn map(file: &File, bytes: usize) -> io::Result<MmapRaw> {
    MmapOptions::new().len(bytes).map_raw(file)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_length_is_sealed() {
        let file = create("test", 4096).unwrap();
        assert!(has_sealed_len(&file, 4096).unwrap());
        assert!(!has_sealed_len(&file, 8192).unwrap());
        assert!(file.set_len(0).is_err());
    }

    #[test]
    fn mappings_share_their_memory() {
        let file = create("test", 4096).unwrap();
        let writer = map(&file, 4096).unwrap();
        let reader = map(&file, 4096).unwrap();
        // SAFETY: both mappings are live and 4096 bytes long, and only this thread uses them.
        unsafe {
            writer.as_mut_ptr().add(4095).write_volatile(7);
            assert_eq!(reader.as_ptr().add(4095).read_volatile(), 7);
        }
    }
}
