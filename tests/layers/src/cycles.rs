//! Finds cycles of imports, between files and between folders.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use crate::graph::{Edge, ImportGraph};

/// For each node, the nodes that it imports, each with one import as an example.
type Adjacency<'a> = BTreeMap<String, BTreeMap<String, &'a Edge>>;

/// Describes the cycles between files. Each starts with a line such as `a.rs -> b.rs -> a.rs`, and
/// goes on with one import for each step.
pub fn file_cycles(graph: &ImportGraph) -> Vec<String> {
    let mut adjacency = Adjacency::new();
    for edge in &graph.edges {
        adjacency.entry(edge.from.name.clone()).or_default().insert(edge.to.name.clone(), edge);
    }
    describe_cycles(&adjacency)
}

/// Describes the cycles between sibling modules, each taken together with all of its descendants.
pub fn folder_cycles(graph: &ImportGraph) -> Vec<String> {
    let mut adjacency = Adjacency::new();
    for edge in &graph.edges {
        let from = &edge.from.module;
        let to = &edge.to.module;
        // The siblings are where the two paths part. They never do if one module contains the other.
        if let Some(depth) = from.iter().zip(to).position(|(left, right)| left != right) {
            let imported = adjacency.entry(from[..=depth].join("::")).or_default();
            imported.insert(to[..=depth].join("::"), edge);
        }
    }
    describe_cycles(&adjacency)
}

/// Describes enough cycles that every node which is on a cycle appears in one.
fn describe_cycles(adjacency: &Adjacency<'_>) -> Vec<String> {
    let mut descriptions = Vec::new();
    let mut reported = BTreeSet::new();
    for start in adjacency.keys() {
        if reported.contains(start.as_str()) {
            continue;
        }
        let Some(cycle) = shortest_cycle(adjacency, start) else { continue };
        let mut description = cycle.join(" -> ");
        for step in cycle.windows(2) {
            description += &format!("\n    {}", adjacency[step[0]][step[1]]);
        }
        descriptions.push(description);
        reported.extend(cycle);
    }
    descriptions
}

/// Searches breadth first for a route that starts and ends at `start`.
fn shortest_cycle<'a>(adjacency: &'a Adjacency<'_>, start: &'a str) -> Option<Vec<&'a str>> {
    let mut visited = BTreeSet::new();
    let mut routes = VecDeque::from([vec![start]]);
    while let Some(route) = routes.pop_front() {
        let Some(imported) = adjacency.get(route[route.len() - 1]) else { continue };
        for next in imported.keys() {
            let mut longer = route.clone();
            longer.push(next);
            if next == start {
                return Some(longer);
            }
            if !visited.contains(next) {
                visited.insert(next);
                routes.push_back(longer);
            }
        }
    }
    None
}
