//! Follows a path, through imports and re-exports, to the module that defines what it names.

use crate::tree::{ModuleId, ModuleTree, ROOT};

/// What a path names. A name can have several: `local` may be both a module and a function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Module(ModuleId),
    /// An item that this module defines, or a part of one, such as a variant or a method.
    ItemIn(ModuleId),
    /// An item of another crate.
    External,
}

#[derive(Debug)]
pub struct Resolver<'a> {
    tree: &'a ModuleTree,
    /// The imports that are being followed. Imports can refer to one another, and a search that
    /// comes back to one of these must stop.
    in_progress: Vec<Search>,
}

#[derive(Debug, PartialEq, Eq)]
struct Search {
    module: ModuleId,
    name: String,
}

impl<'a> Resolver<'a> {
    pub fn new(tree: &'a ModuleTree) -> Self {
        Self { tree, in_progress: Vec::new() }
    }

    /// What `path` names when it is written in module `from`. A local variable names nothing.
    pub fn resolve(&mut self, from: ModuleId, path: &[String]) -> Vec<Target> {
        let Some((first, rest)) = path.split_first() else { return Vec::new() };
        let mut targets = self.lookup(from, first);
        for segment in rest {
            targets = self.descend(&targets, segment);
        }
        targets
    }

    /// What `targets::segment` names.
    fn descend(&mut self, targets: &[Target], segment: &str) -> Vec<Target> {
        // Where a module and a function share a name, only the module can have more segments.
        for &target in targets {
            if let Target::Module(module) = target {
                let found = self.lookup(module, segment);
                if found.is_empty() {
                    // The crate compiles, so a macro in that module must define the item.
                    return vec![Target::ItemIn(module)];
                }
                return found;
            }
        }
        targets.to_vec()
    }

    /// What `name` means inside module `id`.
    fn lookup(&mut self, id: ModuleId, name: &str) -> Vec<Target> {
        let module = &self.tree.modules[id];
        match name {
            "crate" => return vec![Target::Module(ROOT)],
            "self" => return vec![Target::Module(id)],
            "super" => return vec![Target::Module(module.parent.unwrap_or(ROOT))],
            _ => {}
        }
        let mut found = Vec::new();
        if let Some(&child) = module.children.get(name) {
            found.push(Target::Module(child));
        }
        if module.items.contains(name) {
            found.push(Target::ItemIn(id));
        }

        let search = Search { module: id, name: name.to_owned() };
        if self.in_progress.contains(&search) {
            return found;
        }
        self.in_progress.push(search);
        found.extend(self.lookup_in_imports(id, name));
        // Any other meaning of a name hides the one that a glob brings.
        if found.is_empty() {
            found = self.lookup_in_globs(id, name);
        }
        self.in_progress.pop();
        found
    }

    fn lookup_in_imports(&mut self, id: ModuleId, name: &str) -> Vec<Target> {
        let mut found = Vec::new();
        for import in &self.tree.modules[id].references.imports {
            if import.name == name {
                let targets = self.resolve(id, &import.path);
                if targets.is_empty() {
                    found.push(Target::External);
                }
                found.extend(targets);
            }
        }
        found
    }

    fn lookup_in_globs(&mut self, id: ModuleId, name: &str) -> Vec<Target> {
        let mut found = Vec::new();
        for glob in &self.tree.modules[id].references.globs {
            for target in self.resolve(id, &glob.path) {
                if let Target::Module(source) = target {
                    found.extend(self.lookup(source, name));
                }
            }
        }
        found
    }
}
