//! Checks a shared library's file before the dynamic loader sees it.
//!
//! The loader kills the process with `SIGBUS` if the file is truncated, and reports a file for
//! another processor as "not found". These checks turn both into errors that say what to do.

use std::fs::File;
use std::io::Read;
use std::mem::offset_of;
use std::os::unix::fs::FileExt;
use std::path::Path;

use libc::{Elf64_Ehdr, Elf64_Phdr};

const ELF_MAGIC: &[u8] = b"\x7fELF";

/// This processor's `e_machine`. On any other processor only the magic number is checked. Both of
/// these are 64-bit and little-endian, which the code below assumes.
const NATIVE_MACHINE: Option<u16> = if cfg!(target_arch = "x86_64") {
    Some(libc::EM_X86_64)
} else if cfg!(target_arch = "aarch64") {
    Some(libc::EM_AARCH64)
} else {
    None
};

/// Fails, with a reason for the user, unless `path` is a complete ELF file for this processor.
pub(crate) fn check_library_file(path: &Path) -> Result<(), String> {
    let metadata = path.metadata().map_err(|error| format!("{error}{}", hint_for_missing(path)))?;
    if !metadata.is_file() {
        let what = if metadata.is_dir() { "a directory" } else { "not a regular file" };
        return Err(format!("it is {what}; name the library's file"));
    }
    let file = File::open(path).map_err(|error| error.to_string())?;
    check_magic(&file)?;
    if let Some(native_machine) = NATIVE_MACHINE {
        check_machine(&file, native_machine)?;
        check_segments(&file, metadata.len())?;
    }
    Ok(())
}

/// A file that ends within the magic number passes, so that the next check calls it truncated.
fn check_magic(file: &File) -> Result<(), String> {
    let mut start = Vec::new();
    file.take(ELF_MAGIC.len() as u64).read_to_end(&mut start).map_err(|error| error.to_string())?;
    if !ELF_MAGIC.starts_with(&start) {
        return Err("it is not a shared library (no ELF header)".into());
    }
    Ok(())
}

fn check_machine(file: &File, native_machine: u16) -> Result<(), String> {
    let machine = u16::from_le_bytes(read_field(file, 0, offset_of!(Elf64_Ehdr, e_machine))?);
    let [class] = read_field(file, 0, libc::EI_CLASS)?;
    if machine != native_machine || class != libc::ELFCLASS64 {
        return Err(format!("it was built for another processor than {}", std::env::consts::ARCH));
    }
    Ok(())
}

/// Checks that every segment in the program header table lies within the file.
fn check_segments(file: &File, file_len: u64) -> Result<(), String> {
    let table = u64::from_le_bytes(read_field(file, 0, offset_of!(Elf64_Ehdr, e_phoff))?);
    let entry_len = u16::from_le_bytes(read_field(file, 0, offset_of!(Elf64_Ehdr, e_phentsize))?);
    let entry_count = u16::from_le_bytes(read_field(file, 0, offset_of!(Elf64_Ehdr, e_phnum))?);
    for index in 0..u64::from(entry_count) {
        // The `min` keeps a corrupt offset from overflowing. The reads below then fail.
        let entry = table.min(file_len) + index * u64::from(entry_len);
        let start = u64::from_le_bytes(read_field(file, entry, offset_of!(Elf64_Phdr, p_offset))?);
        let len = u64::from_le_bytes(read_field(file, entry, offset_of!(Elf64_Phdr, p_filesz))?);
        if start.saturating_add(len) > file_len {
            return Err(truncated());
        }
    }
    Ok(())
}

/// Reads the field at `field_offset` of the header that starts at `header_start` in the file.
fn read_field<const N: usize>(
    file: &File,
    header_start: u64,
    field_offset: usize,
) -> Result<[u8; N], String> {
    let mut bytes = [0; N];
    file.read_exact_at(&mut bytes, header_start + field_offset as u64).map_err(|_| truncated())?;
    Ok(bytes)
}

fn truncated() -> String {
    "the file is truncated; copy or install it again".to_owned()
}

/// The likely reason why `path` does not exist, to be appended to a message. It may be empty.
fn hint_for_missing(path: &Path) -> String {
    if path.starts_with("~") {
        return "; write $HOME in place of ~".into();
    }
    if let Ok(target) = path.read_link() {
        return format!("; it is a link to {}", target.display());
    }
    match versioned_file_name(path) {
        Some(name) => format!("; that folder has {name}"),
        None => String::new(),
    }
}

/// A file in the same folder whose name adds a version. NVIDIA's wheel, for example, has
/// `libnccl.so.2` and no `libnccl.so`.
fn versioned_file_name(path: &Path) -> Option<String> {
    let prefix = format!("{}.", path.file_name()?.to_str()?);
    let entries = path.parent()?.read_dir().ok()?.flatten();
    entries
        .filter_map(|entry| entry.file_name().into_string().ok())
        .filter(|name| name.starts_with(&prefix))
        .min()
}
