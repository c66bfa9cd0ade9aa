//! Raw bindings to NCCL, loaded at run time.
//!
//! [`Nccl`] is the function table of one library, so several builds can serve one process. A field
//! is `Err` where that build lacks the symbol, and the method of the same name then panics: check
//! the field first.
//!
//! `bindings.rs` is bindgen's output, and `just bindings` regenerates it. Since it follows NCCL's
//! header, this crate is internal to rankwise, and any release may change it.

#[allow(
    missing_docs,
    missing_debug_implementations,
    non_camel_case_types,
    non_snake_case,
    non_upper_case_globals,
    clippy::all,
    clippy::undocumented_unsafe_blocks
)]
mod bindings;

pub use bindings::*;
