//! Backends in shared libraries.
//!
//! The *host* is the program that loads a plugin. Both sides run this same code, unless the plugin
//! is written in C. To *export* a value is to present a Rust value as a C struct, and to *import*
//! one is the reverse.
//!
//! ```text
//! host:   ProcessGroup -> Plugin (load.rs) -> RankwisePlugin, a table of C functions (abi.rs)
//! plugin:                                     -> the table's functions (export.rs) -> CommBackend
//! ```
//!
//! Most other modules carry one kind of value across, and hold both its export and its import.
//!
//! # Safety
//! Neither side can check the other, so each relies on these rules of `docs/abi.md`. The `SAFETY`
//! comments in these modules cite them by name.
//!
//! - **Borrow rule.** A pointer that is passed to a call, and everything that it points to, is valid
//!   until that call returns. An array is as long as its count says. Neither side frees what the other
//!   allocated. The few pointers that live longer say so in `abi.rs`.
//! - **Size rule.** A struct that starts with `size` is at least that many bytes long. It may be shorter
//!   than this side's, so no reference to the other side's struct is ever made.
//! - **Handle rule.** A backend, a communicator, a retained store or a device's context is passed only to
//!   the table that made it, and only until it is closed, freed or released.
//! - **Callback rule.** A callback in a struct is given the same pointer to that struct that its
//!   caller was given, never a copy of the struct.
//! - **Thread rule.** Any thread may make any call, except that `launch`, `split`, `shrink` and
//!   `destroy` never overlap on one communicator. A report is used by one thread at a time.
//! - **Trait rule.** Each function in a table has the contract of the Rust trait method of the same
//!   name, in [`CommBackend`](crate::CommBackend) or [`DeviceRuntime`](crate::DeviceRuntime).

#[allow(missing_docs, reason = "the comments are for the header, where names repeat the traits'")]
pub(crate) mod abi;
mod codes;
mod data;
mod deadline;
mod device_export;
mod device_import;
mod dump;
pub(crate) mod export;
mod extension;
mod find;
mod host;
mod info;
mod init;
mod launch;
mod load;
mod log;
mod memory;
mod report;
mod retained_store;
mod store;
mod table;

pub use find::{
    INSTALL_DIR, configured_plugin_folders, distinct_plugin_files, installed_plugins,
    plugin_folders, program_folder,
};
pub(crate) use find::{find_plugin_file, plugin_file_name};
pub(crate) use host::host_table;
pub use load::{Plugin, PluginComm};
