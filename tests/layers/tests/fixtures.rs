//! The checker itself, on small crates whose imports are known.

use rankwise_layers::{ImportGraph, Layers, file_cycles, folder_cycles};

/// Writes a crate from pairs of a file's name and its text, and reads its graph.
fn graph_of(files: &[(&str, &str)]) -> ImportGraph {
    let src = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = src.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }
    ImportGraph::of_crate(&src.path().join("lib.rs"))
}

fn first_lines(cycles: &[String]) -> Vec<&str> {
    cycles.iter().map(|cycle| cycle.lines().next().unwrap()).collect()
}

fn edges(graph: &ImportGraph) -> Vec<String> {
    let mut edges: Vec<_> =
        graph.edges.iter().map(|edge| format!("{} -> {}", edge.from.name, edge.to.name)).collect();
    edges.dedup();
    edges
}

/// The edges of a crate in which `a.rs` holds `code`, and `b.rs` defines what it might use.
fn edges_from(code: &str) -> Vec<String> {
    let root = "#[macro_use] mod b; mod a; pub use b::B as Renamed; pub use std::io::Error;";
    let definitions = "
        pub struct B;
        pub const MAX: usize = 1;
        pub trait Extension {}
        define!(MadeByMacro);
        macro_rules! textual { () => {} }
        #[macro_export] macro_rules! exported { () => {} }";
    edges(&graph_of(&[("lib.rs", root), ("a.rs", code), ("b.rs", definitions)]))
}

#[test]
fn a_direct_cycle_is_named_in_order() {
    let graph = graph_of(&[
        ("lib.rs", "mod a; mod b; mod c;"),
        ("a.rs", "use crate::c::C; pub struct A(C);"),
        ("b.rs", "pub struct B(Box<crate::a::A>);"),
        ("c.rs", "use crate::b::{self}; pub struct C(b::B);"),
    ]);
    let expected = "a.rs -> c.rs -> b.rs -> a.rs
    a.rs uses `crate::c::C` from c.rs
    c.rs uses `b::B` from b.rs
    b.rs uses `crate::a::A` from a.rs";
    assert_eq!(file_cycles(&graph), [expected]);
}

#[test]
fn a_cycle_through_reexports_is_found() {
    let graph = graph_of(&[
        ("lib.rs", "mod a; mod b; pub use a::A; pub use crate::b::*;"),
        ("a.rs", "use crate::B; pub struct A(B);"),
        ("b.rs", "use crate::A; pub struct B(Box<A>);"),
    ]);
    assert_eq!(first_lines(&file_cycles(&graph)), ["a.rs -> b.rs -> a.rs"]);
}

#[test]
fn a_cycle_between_a_parent_and_its_child_is_found() {
    let graph = graph_of(&[
        ("lib.rs", "mod a;"),
        ("a/mod.rs", "mod child; pub use child::Child; pub struct Parent(Child);"),
        ("a/child.rs", "pub struct Child(Box<super::Parent>);"),
    ]);
    assert_eq!(first_lines(&file_cycles(&graph)), ["a/child.rs -> a/mod.rs -> a/child.rs"]);
}

#[test]
fn a_cycle_between_folders_is_found_where_the_files_have_none() {
    let graph = graph_of(&[
        ("lib.rs", "mod top;"),
        ("top.rs", "mod a; mod b;"),
        ("top/a/mod.rs", "pub mod high; pub mod low;"),
        ("top/a/high.rs", "use super::super::b::B;"),
        ("top/a/low.rs", "pub struct Low;"),
        ("top/b.rs", "pub struct B(super::a::low::Low);"),
    ]);
    assert!(file_cycles(&graph).is_empty());
    assert_eq!(first_lines(&folder_cycles(&graph)), ["top::a -> top::b -> top::a"]);
}

#[test]
fn a_clean_crate_has_edges_and_no_cycle() {
    let graph = graph_of(&[
        ("lib.rs", "mod a; mod run; pub use a::Low; pub use run::run;"),
        ("a/mod.rs", "mod high; mod low; pub use self::{high::High, low::Low};"),
        ("a/high.rs", "use crate::Low; pub struct High(Low);"),
        ("a/low.rs", "pub struct Low; #[cfg(test)] mod tests;"),
        ("run.rs", "pub fn run(_: crate::a::High) {}"),
    ]);
    assert_eq!(edges(&graph), ["a/high.rs -> a/low.rs", "run.rs -> a/high.rs"]);
    assert!(file_cycles(&graph).is_empty());
    assert!(folder_cycles(&graph).is_empty());
}

#[test]
fn every_way_of_using_an_item_is_an_edge() {
    for code in [
        "use crate::Renamed;",
        "use crate::b::Extension as _;",
        "use crate::b::*;",
        "use crate::b::MadeByMacro;",
        "fn f() { use super::b::B; }",
        "fn f() -> Vec<crate::b::B> {}",
        "fn f() { <u8 as crate::b::Extension>::method(); }",
        "mod inline { fn f() { super::super::b::B::new(); } }",
        "fn f() { assert!(matches!(x, 0..crate::b::MAX)); }",
        "use crate::b; fn f() { vec![0..b::MAX]; }",
        "macro_rules! m { () => { $crate::Renamed } }",
        "macro_rules! m { () => { use $crate::{Error, b::{B}}; } }",
        "fn f() { textual!(); }",
        "fn f() { crate::exported!(); }",
        "struct S { #[arg(default_value_t = crate::b::MAX)] field: usize }",
        "#[cfg(any(test, unix))] use crate::b::B;",
        "#[cfg(not(test))] use crate::b::B;",
    ] {
        assert_eq!(edges_from(code), ["a.rs -> b.rs"], "{code}");
    }
    assert_eq!(edges_from("use super::*; fn f(_: Renamed) {}"), ["a.rs -> b.rs", "a.rs -> lib.rs"]);
}

#[test]
fn reexports_doc_links_and_test_code_are_no_edges() {
    for code in [
        "pub use crate::b::B;",
        "pub(crate) use crate::b::*;",
        "use crate::Error;",
        "/// See [`crate::b::B`].\nfn f() {}",
        "pub use crate::b::MAX; fn f() { assert!(x.MAX); }",
        "#[cfg(test)] mod tests { use crate::b::B; }",
        "#[cfg(all(test, unix))] use crate::b::B;",
        "#[test] fn f() { crate::b::B; }",
        "impl A { #[cfg(test)] fn f(_: crate::b::B) {} }",
        "fn f() { #[cfg(test)] crate::b::B::new(); }",
    ] {
        assert!(edges_from(code).is_empty(), "{code}");
    }
}

#[test]
fn layers_refuse_later_independent_and_unlisted_modules() {
    let graph = graph_of(&[
        ("lib.rs", "mod low; mod left; mod right; mod extra; pub struct Root(right::Right);"),
        ("low.rs", "pub struct Low; use crate::left::Left;"),
        ("left.rs", "pub struct Left; use crate::Root;"),
        ("right.rs", "pub struct Right; use crate::{left::Left, low::Low};"),
        ("extra.rs", ""),
    ]);
    let layers = Layers { order: &["low", "left", "right"], independent: &["left", "right"] };
    assert_eq!(
        layers.violations(&graph),
        [
            "module `extra` is not in the list of layers",
            "left.rs uses `crate::Root` from lib.rs, which is in a later layer",
            "low.rs uses `crate::left::Left` from left.rs, which is in a later layer",
            "right.rs uses `crate::left::Left` from left.rs, but their modules must be independent",
        ]
    );
}
