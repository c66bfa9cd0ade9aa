//! Reads a crate's source files into a [`ModuleTree`], following its `mod` lines as rustc does.

use std::path::{Path, PathBuf};

use syn::visit::Visit;
use syn::{Attribute, Expr, ExprLit, Item, ItemMacro, ItemMod, Lit};

use crate::references::{is_test_attribute, is_test_only};
use crate::tree::{Import, Module, ModuleId, ModuleTree, ROOT};

/// Parses the crate whose `lib.rs` or `main.rs` is `root_file`.
pub fn parse_crate(root_file: &Path) -> ModuleTree {
    let mut tree = ModuleTree::default();
    tree.modules.push(Module { file: root_file.to_owned(), ..Module::default() });
    add_file(&mut tree, ROOT, &folder_of(root_file));
    tree
}

/// Parses the file of module `id`, whose child modules are in `folder`.
fn add_file(tree: &mut ModuleTree, id: ModuleId, folder: &Path) {
    let file = &tree.modules[id].file;
    let text = std::fs::read_to_string(file)
        .unwrap_or_else(|error| panic!("cannot read {}: {error}", file.display()));
    let syntax = syn::parse_file(&text)
        .unwrap_or_else(|error| panic!("cannot parse {}: {error}", file.display()));
    if !syntax.attrs.iter().any(is_test_attribute) {
        add_items(tree, id, &syntax.items, folder);
    }
}

fn add_items(tree: &mut ModuleTree, id: ModuleId, items: &[Item], folder: &Path) {
    for item in items {
        if is_test_only(item) {
            continue;
        }
        if let Item::Mod(child) = item {
            add_child(tree, id, child, folder);
            continue;
        }
        if let Item::Macro(definition) = item {
            add_macro(tree, id, definition);
        }
        let module = &mut tree.modules[id];
        if let Some(name) = defined_name(item) {
            module.items.insert(name.to_string());
        }
        module.references.visit_item(item);
    }
}

fn add_child(tree: &mut ModuleTree, parent: ModuleId, item: &ItemMod, folder: &Path) {
    let name = item.ident.to_string();
    let id = tree.modules.len();
    tree.modules[parent].children.insert(name.clone(), id);
    let mut child = Module {
        parent: Some(parent),
        file: tree.modules[parent].file.clone(),
        file_module: tree.modules[parent].file_module.clone(),
        ..Module::default()
    };
    let mut child_folder = folder.join(&name);
    if let Some((_, items)) = &item.content {
        tree.modules.push(child);
        add_items(tree, id, items, &child_folder);
        return;
    }

    if let Some(path) = path_attribute(&item.attrs) {
        child.file = folder_of(&child.file).join(path);
        child_folder = folder_of(&child.file);
    } else if child_folder.join("mod.rs").exists() {
        child.file = child_folder.join("mod.rs");
    } else {
        child.file = folder.join(format!("{name}.rs"));
    }
    child.file_module.push(name);
    tree.modules.push(child);
    add_file(tree, id, &child_folder);
}

fn add_macro(tree: &mut ModuleTree, id: ModuleId, item: &ItemMacro) {
    let Some(name) = item.ident.as_ref().map(ToString::to_string) else { return };
    tree.macros.entry(name.clone()).or_default().push(id);
    // `#[macro_export]` acts like a re-export from the crate's root.
    if item.attrs.iter().any(|attribute| attribute.path().is_ident("macro_export")) {
        let mut path = vec!["crate".to_owned()];
        path.extend(tree.modules[id].file_module.iter().cloned());
        path.push(name.clone());
        tree.modules[ROOT].references.imports.push(Import { name, path });
    }
}

fn defined_name(item: &Item) -> Option<&syn::Ident> {
    match item {
        Item::Const(item) => Some(&item.ident),
        Item::Enum(item) => Some(&item.ident),
        Item::Fn(item) => Some(&item.sig.ident),
        Item::Macro(item) => item.ident.as_ref(),
        Item::Static(item) => Some(&item.ident),
        Item::Struct(item) => Some(&item.ident),
        Item::Trait(item) => Some(&item.ident),
        Item::Type(item) => Some(&item.ident),
        Item::Union(item) => Some(&item.ident),
        _ => None,
    }
}

/// The value of `#[path = ".."]`.
fn path_attribute(attributes: &[Attribute]) -> Option<String> {
    let attribute = attributes.iter().find(|attribute| attribute.path().is_ident("path"))?;
    match &attribute.meta.require_name_value().ok()?.value {
        Expr::Lit(ExprLit { lit: Lit::Str(path), .. }) => Some(path.value()),
        _ => None,
    }
}

fn folder_of(file: &Path) -> PathBuf {
    file.parent().expect("a file is in a folder").to_owned()
}
