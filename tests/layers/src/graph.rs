//! The graph of imports between the source files of one crate.

use std::collections::BTreeSet;
use std::fmt;
use std::path::Path;

use crate::parse::parse_crate;
use crate::resolve::{Resolver, Target};
use crate::tree::{ModuleId, ModuleTree};

/// A node of the graph.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SourceFile {
    /// The path below `src`, such as `engine/queue.rs`.
    pub name: String,
    /// The path of its module, such as `["engine", "queue"]`. It is empty for the crate's root.
    pub module: Vec<String>,
}

/// One file's use of an item that another file defines.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Edge {
    /// The file that uses the item.
    pub from: SourceFile,
    /// The file that defines it.
    pub to: SourceFile,
    /// The item's path, as it is written in `from`.
    pub item: String,
}

impl fmt::Display for Edge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} uses `{}` from {}", self.from.name, self.item, self.to.name)
    }
}

/// A crate's source files and the imports between them.
#[derive(Debug)]
pub struct ImportGraph {
    /// Every file that is compiled outside tests.
    pub files: BTreeSet<SourceFile>,
    /// Every use of an item from another file.
    pub edges: BTreeSet<Edge>,
}

impl ImportGraph {
    /// Reads the crate whose `lib.rs` or `main.rs` is `root_file`.
    ///
    /// # Panics
    /// If one of its files cannot be read or parsed.
    pub fn of_crate(root_file: &Path) -> Self {
        let tree = parse_crate(root_file);
        let src = root_file.parent().expect("a file is in a folder");
        let mut file_of_module = Vec::new();
        for module in &tree.modules {
            let name = module.file.strip_prefix(src).unwrap_or(&module.file).display().to_string();
            file_of_module.push(SourceFile { name, module: module.file_module.clone() });
        }

        let mut edges = BTreeSet::new();
        for (id, from) in file_of_module.iter().enumerate() {
            for dependency in dependencies(&tree, id) {
                let to = &file_of_module[dependency.defined_in];
                if from != to {
                    edges.insert(Edge {
                        from: from.clone(),
                        to: to.clone(),
                        item: dependency.item,
                    });
                }
            }
        }
        Self { files: file_of_module.into_iter().collect(), edges }
    }
}

struct Dependency {
    item: String,
    defined_in: ModuleId,
}

/// The items of this crate that module `id` uses.
fn dependencies(tree: &ModuleTree, id: ModuleId) -> Vec<Dependency> {
    let references = &tree.modules[id].references;
    let mut resolver = Resolver::new(tree);
    let mut found = Vec::new();

    // Naming a module is no dependency in itself. The paths that go through it are.
    for path in &references.paths {
        for target in resolver.resolve(id, path) {
            if let Target::ItemIn(defined_in) = target {
                found.push(Dependency { item: path.join("::"), defined_in });
            }
        }
    }
    for glob in references.globs.iter().filter(|glob| !glob.is_reexport) {
        for target in resolver.resolve(id, &glob.path) {
            if let Target::Module(defined_in) | Target::ItemIn(defined_in) = target {
                found.push(Dependency { item: format!("{}::*", glob.path.join("::")), defined_in });
            }
        }
    }
    // A macro that is neither defined here nor imported is in scope through the order of the source.
    for name in references.macro_calls.difference(&references.macro_definitions) {
        let Some(definitions) = tree.macros.get(name) else { continue };
        if resolver.resolve(id, std::slice::from_ref(name)).is_empty() {
            for &defined_in in definitions {
                found.push(Dependency { item: format!("{name}!"), defined_in });
            }
        }
    }
    found
}
