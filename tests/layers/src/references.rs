//! Collects the imports and paths from the syntax of one module.

use proc_macro2::{Spacing, TokenStream, TokenTree};
use quote::ToTokens;
use syn::parse::{ParseStream, Parser};
use syn::punctuated::Punctuated;
use syn::visit::{self, Visit};
use syn::{Attribute, Meta, Token, UseTree, Visibility};

use crate::tree::{Glob, Import, ItemPath, References};

/// Whether the attributes in front of `node` leave it out of every build but a test's.
pub fn is_test_only(node: &impl ToTokens) -> bool {
    let leading_attributes = |input: ParseStream<'_>| {
        let attributes = Attribute::parse_outer(input)?;
        input.parse::<TokenStream>()?;
        Ok(attributes)
    };
    let attributes = leading_attributes.parse2(node.to_token_stream()).unwrap_or_default();
    attributes.iter().any(is_test_attribute)
}

/// Whether this is `#[test]`, or a `#[cfg]` that holds only in a test.
pub fn is_test_attribute(attribute: &Attribute) -> bool {
    if attribute.path().is_ident("cfg") {
        return attribute.parse_args().is_ok_and(|condition| requires_test(&condition));
    }
    attribute.path().is_ident("test")
}

fn requires_test(condition: &Meta) -> bool {
    let Meta::List(list) = condition else {
        return condition.path().is_ident("test") || condition.path().is_ident("doctest");
    };
    let Ok(operands) = list.parse_args_with(Punctuated::<Meta, Token![,]>::parse_terminated) else {
        return false;
    };
    if list.path.is_ident("all") {
        return operands.iter().any(requires_test);
    }
    list.path.is_ident("any") && operands.iter().all(requires_test)
}

impl References {
    /// Records each leaf of a `use` item. `prefix` is the path that leads to `tree`.
    fn add_use(&mut self, mut prefix: ItemPath, tree: &UseTree, is_reexport: bool) {
        match tree {
            UseTree::Path(step) => {
                prefix.push(step.ident.to_string());
                self.add_use(prefix, &step.tree, is_reexport);
            }
            UseTree::Group(group) => {
                for branch in &group.items {
                    self.add_use(prefix.clone(), branch, is_reexport);
                }
            }
            UseTree::Glob(_) => self.globs.push(Glob { path: prefix, is_reexport }),
            UseTree::Name(leaf) => {
                let path = with_leaf(prefix, &leaf.ident);
                let name = path.last().cloned().unwrap_or_default();
                self.add_import(Import { name, path }, is_reexport);
            }
            UseTree::Rename(leaf) => {
                let path = with_leaf(prefix, &leaf.ident);
                self.add_import(Import { name: leaf.rename.to_string(), path }, is_reexport);
            }
        }
    }

    fn add_import(&mut self, import: Import, is_reexport: bool) {
        if !is_reexport {
            self.paths.insert(import.path.clone());
        }
        self.imports.push(import);
    }

    /// Records each run of `a::b::c` in tokens that have no fixed grammar, such as a macro's.
    fn scan_tokens(&mut self, stream: TokenStream) {
        let tokens: Vec<TokenTree> = stream.into_iter().collect();
        self.scan_below(&[], &tokens);
    }

    /// `prefix` is empty except inside the braces of `prefix::{..}`.
    fn scan_below(&mut self, prefix: &[String], tokens: &[TokenTree]) {
        let mut at = 0;
        while at < tokens.len() {
            match &tokens[at] {
                TokenTree::Ident(name) if name == "crate" || starts_a_path(&tokens[..at]) => {
                    at += self.scan_path(prefix, &tokens[at..]);
                    continue;
                }
                TokenTree::Group(group) => self.scan_tokens(group.stream()),
                _ => {}
            }
            at += 1;
        }
    }

    /// Records the path at the start of `tokens`, and returns how many tokens it takes up.
    fn scan_path(&mut self, prefix: &[String], tokens: &[TokenTree]) -> usize {
        let mut path = prefix.to_vec();
        path.push(tokens[0].to_string());
        let mut length = 1;
        while is_path_separator(&tokens[length..]) {
            match tokens.get(length + 2) {
                Some(TokenTree::Ident(segment)) => path.push(segment.to_string()),
                Some(TokenTree::Group(branches)) => {
                    let branches: Vec<TokenTree> = branches.stream().into_iter().collect();
                    self.scan_below(&path, &branches);
                    return length + 3;
                }
                Some(star) if is_punct(star, '*') => {
                    self.globs.push(Glob { path, is_reexport: false });
                    return length + 3;
                }
                _ => break,
            }
            length += 3;
        }
        if let ([name], [bang, TokenTree::Group(_), ..]) = (&path[..], &tokens[length..])
            && is_punct(bang, '!')
        {
            self.macro_calls.insert(name.clone());
        }
        self.paths.insert(path);
        length
    }
}

/// Appends the leaf of a `use` item. `a::{self}` names `a` itself.
fn with_leaf(mut prefix: ItemPath, leaf: &syn::Ident) -> ItemPath {
    if leaf != "self" {
        prefix.push(leaf.to_string());
    }
    prefix
}

fn is_punct(token: &TokenTree, expected: char) -> bool {
    matches!(token, TokenTree::Punct(punct) if punct.as_char() == expected)
}

/// Whether `tokens` start with `::`.
fn is_path_separator(tokens: &[TokenTree]) -> bool {
    let [TokenTree::Punct(first), second, ..] = tokens else { return false };
    first.as_char() == ':' && first.spacing() == Spacing::Joint && is_punct(second, ':')
}

/// Whether an identifier that follows `before` can be the first segment of a local path.
fn starts_a_path(before: &[TokenTree]) -> bool {
    match before {
        // The end of a range, as in `0..MAX`.
        [.., first, second] if is_punct(first, '.') && is_punct(second, '.') => true,
        // `::other_crate` or `<T>::method`.
        [.., _, _] if is_path_separator(&before[before.len() - 2..]) => false,
        // A field, a method, a macro's variable or a lifetime.
        [.., last] => !['.', '$', '\''].iter().any(|&sign| is_punct(last, sign)),
        [] => true,
    }
}

/// Overrides each of these visitor methods to skip a node that is compiled only for tests.
macro_rules! skip_test_code {
    ($($method:ident: $node:ty,)*) => {$(
        fn $method(&mut self, node: &$node) {
            if !is_test_only(node) {
                visit::$method(self, node);
            }
        }
    )*};
}

impl Visit<'_> for References {
    skip_test_code! {
        visit_impl_item: syn::ImplItem,
        visit_trait_item: syn::TraitItem,
        visit_stmt: syn::Stmt,
        visit_arm: syn::Arm,
        visit_field: syn::Field,
        visit_field_value: syn::FieldValue,
        visit_variant: syn::Variant,
    }

    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        let is_reexport = !matches!(item.vis, Visibility::Inherited);
        if item.leading_colon.is_none() {
            self.add_use(Vec::new(), &item.tree, is_reexport);
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.leading_colon.is_none() {
            self.paths.insert(path.segments.iter().map(|step| step.ident.to_string()).collect());
        }
        visit::visit_path(self, path);
    }

    fn visit_item_macro(&mut self, item: &syn::ItemMacro) {
        if let Some(name) = &item.ident {
            self.macro_definitions.insert(name.to_string());
        }
        self.visit_macro(&item.mac);
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        if let Some(name) = call.path.get_ident() {
            self.macro_calls.insert(name.to_string());
        }
        self.visit_path(&call.path);
        self.scan_tokens(call.tokens.clone());
    }

    fn visit_attribute(&mut self, attribute: &Attribute) {
        // Arguments can name items, as in `#[arg(value_parser = parse_size)]`.
        if let Meta::List(list) = &attribute.meta {
            self.scan_tokens(list.tokens.clone());
        }
    }
}
