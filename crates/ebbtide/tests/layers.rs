//! The library's modules form layers, and none may name a layer above its own. The compiler allows
//! cycles within a crate, so this reads the sources.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

/// Lowest first.
const LAYERS: [&str; 5] = [
    "background comm_id device element error locks notices out_of_memory settings tag",
    "backend",
    "engine",
    "access buffer eviction fence growable host_buffer pool runtime stream swap transfer",
    "account comm graph interop metrics plug_in sim",
];
/// The last layer's modules stand alone, apart from these.
const BETWEEN_FEATURES: [(&str, &str); 1] = [("graph", "comm")];
/// Tests may drive their subject through the public handles.
const TEST_FILES: [&str; 2] = ["tests", "model_check"];

fn layer(module: &str) -> Option<usize> {
    LAYERS.iter().position(|layer| layer.split(' ').any(|known| known == module))
}

/// Words and single marks, without comments.
fn tokens(source: &str) -> Vec<&str> {
    let is_word = |c: char| c.is_alphanumeric() || c == '_';
    let mut tokens = Vec::new();
    for line in source.lines() {
        let mut rest = line.trim();
        while let Some(first) = rest.chars().next().filter(|_| !rest.starts_with("//")) {
            let word = rest.find(|c| !is_word(c)).unwrap_or(rest.len());
            let (token, after) = rest.split_at(word.max(first.len_utf8()));
            tokens.push(token);
            rest = after.trim_start();
        }
    }
    tokens
}

/// The first name of each path in the tree that `tokens` begins with.
fn first_names<'a>(tokens: &[&'a str]) -> Vec<&'a str> {
    if tokens[0] != "{" {
        return vec![tokens[0]];
    }
    let (mut names, mut depth) = (Vec::new(), 0);
    for pair in tokens.windows(2) {
        depth += i32::from(pair[0] == "{") - i32::from(pair[0] == "}");
        match pair {
            _ if depth == 0 => break,
            ["{" | ",", name] if depth == 1 && *name != "}" => names.push(*name),
            _ => {}
        }
    }
    names
}

/// For each name that the crate's root imports, where it comes from.
fn root_names(root: &str) -> HashMap<&str, &str> {
    let (tokens, mut names) = (tokens(root), HashMap::new());
    for start in (0..tokens.len()).filter(|&start| tokens[start] == "use") {
        let statement = tokens[start + 1..].split(|&token| token == ";").next().unwrap();
        let from = *statement.iter().find(|token| !["crate", "self", ":"].contains(token)).unwrap();
        for (place, &name) in statement.iter().enumerate() {
            if matches!(statement.get(place + 1), None | Some(&("," | "}"))) {
                names.insert(name, from);
            }
        }
        // The items of an inline module.
        if let [.., "mod", module, "{", "pub"] = tokens[..start] {
            names.insert(module, from);
        }
    }
    names
}

/// What the file at `path`, such as `engine/order`, names that it must not.
fn faults(root: &str, path: &str, source: &str) -> Vec<String> {
    let modules: Vec<_> = path.split('/').filter(|&part| part != "mod").collect();
    let Some(own) = layer(modules[0]) else { return vec![format!("{path} is in no layer")] };
    let source = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let (names, tokens) = (root_names(root), tokens(source));
    let to_root = ["super", ":", ":"].repeat(modules.len());
    let mut faults = Vec::new();
    for start in 0..tokens.len() {
        let rest = &tokens[start..];
        let tree = rest.strip_prefix(&["crate", ":", ":"]).or(rest.strip_prefix(&to_root[..]));
        for name in tree.map(first_names).unwrap_or_default() {
            let module = if layer(name).is_some() { name } else { names.get(name).unwrap_or(&"") };
            let is_other_feature = own == LAYERS.len() - 1
                && layer(module) == Some(own)
                && module != modules[0]
                && !BETWEEN_FEATURES.contains(&(modules[0], module));
            if name == "*" || layer(module) > Some(own) || is_other_feature {
                faults.push(format!("{path} names {name}"));
            }
        }
    }
    faults
}

fn sources(folder: &Path, prefix: &str) -> Vec<(String, String)> {
    let mut found = Vec::new();
    for file in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let name = file.file_stem().unwrap().to_str().unwrap();
        if TEST_FILES.contains(&name) {
            continue;
        } else if file.is_dir() {
            found.extend(sources(&file, &format!("{prefix}{name}/")));
        } else if name != "lib" && file.extension().is_some_and(|extension| extension == "rs") {
            found.push((format!("{prefix}{name}"), fs::read_to_string(&file).unwrap()));
        }
    }
    found
}

const ROOT: &str = include_str!("../src/lib.rs");

#[test]
fn no_layer_names_one_above_it() {
    let sources = sources(Path::new("src"), "");
    assert!(sources.iter().any(|(path, _)| path == "engine/mod"));
    let found: Vec<_> = sources.iter().flat_map(|(path, text)| faults(ROOT, path, text)).collect();
    assert!(found.is_empty(), "{found:#?}");
}

#[test]
fn each_way_of_naming_a_higher_layer_is_found() {
    for (path, source, name) in [
        ("engine/order", "use crate::stream::Stream;", "stream"),
        ("engine/order", "use crate::{backend::{A, B}, Error,\n Stream as S};", "Stream"),
        ("engine/order", "fn f(_: &crate::Runtime) {}", "Runtime"),
        ("engine/order", "use super::super::Pool;", "Pool"),
        ("engine/mod", "use super::Graph;", "Graph"),
        ("engine/order", "use crate::*;", "*"),
        ("backend/link", "use crate::engine::Engine;", "engine"),
        ("error", "use crate::host::Transport;", "host"),
        ("error", "use crate::cuda::Library;", "cuda"),
        ("stream", "use crate::sim::Sim;", "sim"),
        ("comm/group", "use crate::GraphPool;", "GraphPool"),
    ] {
        assert_eq!(faults(ROOT, path, source), [format!("{path} names {name}")]);
    }
    assert_eq!(faults(ROOT, "newcomer", ""), ["newcomer is in no layer"]);
    assert!(faults(ROOT, "graph", "use crate::{Communicator, Stats}; // crate::sim").is_empty());
}
