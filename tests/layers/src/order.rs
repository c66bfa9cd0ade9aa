//! Checks a crate's top-level modules against a fixed order.

use std::collections::BTreeSet;

use crate::graph::{ImportGraph, SourceFile};

/// The order in which a crate's top-level modules may depend on one another.
///
/// The crate's root file comes last: it may use every module, and no module may use what it defines.
#[derive(Debug)]
pub struct Layers<'a> {
    /// Every top-level module that has a file of its own. Each may import only those before it.
    pub order: &'a [&'a str],
    /// Modules of which none may import another, whatever their order.
    pub independent: &'a [&'a str],
}

impl Layers<'_> {
    /// Describes each module that is not listed, and each import that is not allowed.
    pub fn violations(&self, graph: &ImportGraph) -> Vec<String> {
        let mut violations = Vec::new();
        let modules: BTreeSet<&str> = graph.files.iter().filter_map(top_level_module).collect();
        for module in modules {
            if !self.order.contains(&module) {
                violations.push(format!("module `{module}` is not in the list of layers"));
            }
        }
        for edge in &graph.edges {
            let (Some(from), Some(to)) = (self.position(&edge.from), self.position(&edge.to))
            else {
                continue;
            };
            if from < to {
                violations.push(format!("{edge}, which is in a later layer"));
            } else if from != to && self.is_independent(&edge.from) && self.is_independent(&edge.to)
            {
                violations.push(format!("{edge}, but their modules must be independent"));
            }
        }
        violations
    }

    /// The place of the file's layer in the order, or `None` if its module is not listed.
    fn position(&self, file: &SourceFile) -> Option<usize> {
        match top_level_module(file) {
            Some(module) => self.order.iter().position(|&layer| layer == module),
            None => Some(self.order.len()),
        }
    }

    fn is_independent(&self, file: &SourceFile) -> bool {
        top_level_module(file).is_some_and(|module| self.independent.contains(&module))
    }
}

fn top_level_module(file: &SourceFile) -> Option<&str> {
    file.module.first().map(String::as_str)
}
