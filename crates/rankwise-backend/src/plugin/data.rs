//! The ABI's basic forms of data: byte strings, arrays, size-prefixed structs and callbacks.

use std::ffi::c_void;
use std::mem::{MaybeUninit, offset_of};

use super::abi::RankwiseBytes;

/// An opaque pointer: a backend, a communicator, a device's context, a stream or an event.
pub(super) type Handle = *mut c_void;

impl RankwiseBytes {
    /// Points to `bytes` without copying them, so they must outlive the result's use.
    #[inline]
    pub(super) fn borrowed(bytes: &(impl AsRef<[u8]> + ?Sized)) -> Self {
        let bytes = bytes.as_ref();
        Self { ptr: bytes.as_ptr(), len: bytes.len() }
    }

    /// # Safety
    /// `ptr` is null, or points to `len` bytes that stay valid and unchanged during `'a`.
    pub(super) unsafe fn as_slice<'a>(self) -> &'a [u8] {
        // SAFETY: the caller promises that `ptr` is null or valid for `len` bytes during `'a`.
        unsafe { slice_or_empty(self.ptr, self.len) }
    }

    pub(super) const NULL: Self = Self { ptr: std::ptr::null(), len: 0 };

    /// The bytes as text, which is empty if they are not UTF-8.
    ///
    /// # Safety
    /// As for [`as_slice`](Self::as_slice).
    #[inline]
    pub(super) unsafe fn as_str<'a>(self) -> &'a str {
        // SAFETY: the caller meets the conditions of `as_slice`.
        str::from_utf8(unsafe { self.as_slice() }).unwrap_or_default()
    }

    /// Copies the bytes as text, replacing any that are not UTF-8.
    ///
    /// # Safety
    /// `ptr` is null, or points to `len` valid bytes.
    pub(super) unsafe fn to_string_lossy(self) -> String {
        // SAFETY: the caller promises that the bytes are valid, and they are copied at once.
        String::from_utf8_lossy(unsafe { self.as_slice() }).into_owned()
    }
}

/// Like `slice::from_raw_parts`, except that it accepts the null that C passes for an empty array.
///
/// # Safety
/// `ptr` is null, or points to `len` elements that stay valid and unchanged during `'a`.
#[inline]
pub(super) unsafe fn slice_or_empty<'a, T>(ptr: *const T, len: usize) -> &'a [T] {
    if ptr.is_null() {
        return &[];
    }
    // SAFETY: `ptr` is not null, so the caller promises `len` valid elements during `'a`.
    unsafe { std::slice::from_raw_parts(ptr, len) }
}

/// Copies a struct that starts with its size. The other side may be older or newer than this one, so
/// fields that it lacks become zeros, and fields that this side lacks are ignored.
///
/// # Safety
/// `ptr` points to a struct whose first field is its size in bytes. Zeros are valid for every field
/// of `T`.
#[inline]
pub(super) unsafe fn read_sized<T: Copy>(ptr: *const T) -> T {
    let source = ptr.cast::<usize>();
    // SAFETY: the caller promises that the struct starts with a `usize`.
    let their_size = unsafe { source.read() };
    if their_size >= size_of::<T>() {
        // SAFETY: the struct has all of this side's fields (size rule).
        return unsafe { ptr.read() };
    }
    // Only whole words are copied, so that an odd size cannot leave half of a pointer.
    let words = their_size / size_of::<usize>();
    let mut copy = MaybeUninit::<T>::zeroed();
    // SAFETY: `words` fits within both the source (size rule) and the copy. The rest of the copy is
    // zeros, which the caller promises are valid.
    unsafe {
        copy.as_mut_ptr().cast::<usize>().copy_from_nonoverlapping(source, words);
        copy.assume_init()
    }
}

/// Reads one field of a struct that starts with its size, or gives `None` if the other side's struct is
/// too old to have it. This is for structs of callbacks, which must not be copied (callback rule).
///
/// # Safety
/// `ptr` points to a struct whose first field is its size in bytes, and whose field at `offset`, if it
/// has one, is an `F`.
pub(super) unsafe fn read_newer_field<T, F: Copy>(ptr: *const T, offset: usize) -> Option<F> {
    // SAFETY: the caller promises that the struct starts with a `usize`.
    let their_size = unsafe { ptr.cast::<usize>().read() };
    if their_size < offset + size_of::<F>() {
        return None;
    }
    // SAFETY: the field lies within the struct (size rule), and the caller promises its type.
    Some(unsafe { ptr.byte_add(offset).cast::<F>().read() })
}

/// A C struct of callbacks, followed by the Rust state that they work on.
///
/// The ABI's callbacks take no context pointer. Each is given a pointer to its own struct, and finds
/// its state at a fixed offset from there. The other side sees only `table`.
#[repr(C)]
pub(super) struct WithState<Table, State> {
    pub table: Table,
    pub state: State,
}

impl<Table, State> WithState<Table, State> {
    /// The pointer to give to the other side. It is derived from all of `self`, and not from the
    /// field, so that a callback may reach the state through it.
    #[inline]
    pub fn as_ptr(&self) -> *const Table {
        std::ptr::from_ref(self).cast()
    }

    /// Like [`as_ptr`](Self::as_ptr), for callbacks that change the state.
    #[inline]
    pub fn as_mut_ptr(&mut self) -> *mut Table {
        std::ptr::from_mut(self).cast()
    }

    /// Finds the state from a pointer that `as_ptr` or `as_mut_ptr` returned.
    #[inline]
    pub fn state_of(table: *const Table) -> *mut State {
        table.wrapping_byte_add(offset_of!(Self, state)).cast_mut().cast()
    }
}
