//! Checks that the modules of a crate import one way. `tests/workspace.rs` applies it to rankwise.
//!
//! The import graph has one node for each source file. An edge is a `use` or a path, followed through
//! any re-exports to the file that defines the item. Paths inside macro calls, `macro_rules!` bodies
//! and attributes count too. A glob import is an edge to the file that it names, and to the file of
//! each item that is used through it.
//!
//! These are no edges: `mod x;` lines, re-exports that the file's own code does not use, links in doc
//! comments, and code that is compiled only for tests.
//!
//! The check reads syntax and knows no types. So it does not see a call of a method that another file
//! defines in an `impl` block, and it treats a `use` inside a function as if it were at module level.

mod cycles;
mod graph;
mod order;
mod parse;
mod references;
mod resolve;
mod tree;

pub use cycles::{file_cycles, folder_cycles};
pub use graph::{Edge, ImportGraph, SourceFile};
pub use order::Layers;
