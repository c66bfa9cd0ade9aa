//! A crate's modules, with the names that each defines, imports and mentions.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

/// An index into [`ModuleTree::modules`].
pub type ModuleId = usize;

/// The module in `lib.rs` or `main.rs`.
pub const ROOT: ModuleId = 0;

/// The segments of a path as it is written: `["crate", "store", "Key"]`.
pub type ItemPath = Vec<String>;

#[derive(Debug, Default)]
pub struct ModuleTree {
    pub modules: Vec<Module>,
    /// The modules that define each `macro_rules!` macro. Such a macro can be used with no import.
    pub macros: BTreeMap<String, Vec<ModuleId>>,
}

#[derive(Debug, Default)]
pub struct Module {
    pub parent: Option<ModuleId>,
    /// The file that holds this module's code.
    pub file: PathBuf,
    /// The path from the crate's root to that file's module. An inline module has its parent's.
    pub file_module: Vec<String>,
    pub children: BTreeMap<String, ModuleId>,
    /// The names of the items that are defined here, apart from modules.
    pub items: BTreeSet<String>,
    pub references: References,
}

/// What the code of one module imports and mentions.
#[derive(Debug, Default)]
pub struct References {
    /// Each `use` of a single name, re-exports included.
    pub imports: Vec<Import>,
    /// Each `use PATH::*`, re-exports included.
    pub globs: Vec<Glob>,
    /// The paths that the code depends on. A re-export is not among them.
    pub paths: BTreeSet<ItemPath>,
    /// The macros that are called by a bare name.
    pub macro_calls: BTreeSet<String>,
    /// The macros that are defined here, also inside functions.
    pub macro_definitions: BTreeSet<String>,
}

/// `use path as name`.
#[derive(Debug)]
pub struct Import {
    pub name: String,
    pub path: ItemPath,
}

/// `use path::*`.
#[derive(Debug)]
pub struct Glob {
    pub path: ItemPath,
    pub is_reexport: bool,
}
