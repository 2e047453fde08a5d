//! Checks the rules for imports between the product's crates and modules, and their picture in
//! docs/architecture.md. `UPDATE_DOCS=1 cargo test -p xtask --test architecture` redraws it.

mod imports;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use imports::{Graph, Imports};

const BINARY: &str = "sgxprof";

fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// The binary and its libraries, by their names.
fn product() -> BTreeMap<String, Imports> {
    let folder = repository().join("profiler-user");
    let mut crates = BTreeMap::from([(BINARY.into(), Imports::of(&folder.join("src/main.rs")))]);
    for library in fs::read_dir(folder.join("crates")).unwrap().map(Result::unwrap) {
        let name = format!("{BINARY}-{}", library.file_name().display());
        crates.insert(name, Imports::of(&library.path().join("src/lib.rs")));
    }
    crates
}

fn crate_graph(product: &BTreeMap<String, Imports>) -> Graph {
    product.iter().map(|(name, imports)| (name.clone(), imports.crates())).collect()
}

/// All that `start` imports, directly or through others.
fn reachable<'a>(graph: &'a Graph, start: &str) -> BTreeSet<&'a str> {
    let (mut found, mut pending) = (BTreeSet::new(), Vec::from_iter(&graph[start]));
    while let Some(name) = pending.pop() {
        if found.insert(&**name) {
            pending.extend(graph.get(name).into_iter().flatten());
        }
    }
    found
}

/// The imports that are part of a circle.
fn circular_imports(graph: &Graph) -> Vec<String> {
    let mut found = Vec::new();
    for (from, imported) in graph {
        let leading_back = imported.iter().filter(|to| reachable(graph, to).contains(&**from));
        found.extend(leading_back.map(|to| format!("{from} -> {to}")));
    }
    found
}

/// A line for each name, ordered so that every import points down.
fn lines(graph: &Graph) -> Vec<(&str, String)> {
    let mut names = Vec::from_iter(graph.keys());
    names.sort_by_cached_key(|name| Reverse(reachable(graph, name).len()));
    let line = |name: &String| match Vec::from_iter(graph[name].iter().cloned()).join(", ") {
        imported if imported.is_empty() => name.clone(),
        imported => format!("{name} -> {imported}"),
    };
    names.into_iter().map(|name| (&**name, line(name))).collect()
}

#[test]
fn no_modules_of_a_crate_import_each_other_in_a_circle() {
    let mut circles = Vec::new();
    for (name, imports) in product() {
        let found = circular_imports(&imports.within(&["crate"]));
        circles.extend(found.iter().map(|import| format!("{name}: {import}")));
    }
    assert!(circles.is_empty(), "these imports form circles:\n{}", circles.join("\n"));
}

#[test]
fn no_command_imports_another() {
    let commands = product()[BINARY].within(&["crate", "commands"]);
    assert!(commands.contains_key("record"), "the commands have moved");
    for (command, others) in commands {
        assert!(others.is_empty(), "{command} imports {others:?}; move what they share down");
    }
}

#[test]
fn live_and_profile_do_not_know_each_other() {
    let graph = crate_graph(&product());
    let [live, profile] = ["sgxprof-live", "sgxprof-profile"];
    assert!(reachable(&graph, BINARY).is_superset(&[live, profile].into()));
    for (one, other) in [(live, profile), (profile, live)] {
        assert!(!reachable(&graph, one).contains(other), "{one} imports {other}");
    }
}

#[test]
fn the_manual_shows_the_real_imports() {
    let (product, mut picture) = (product(), Vec::new());
    for (name, line) in lines(&crate_graph(&product)) {
        picture.push(line);
        let modules = product[name].within(&["crate"]);
        picture.extend(lines(&modules).iter().map(|(_, line)| format!("  {line}")));
    }
    let picture = picture.join("\n");

    let page = repository().join("docs/architecture.md");
    let text = fs::read_to_string(&page).unwrap();
    let start = text.find(&format!("\n{BINARY} -> ")).expect("the page has no picture") + 1;
    let end = start + text[start..].find("\n```").expect("the picture has no end");
    if std::env::var_os("UPDATE_DOCS").is_some() {
        return fs::write(page, [&text[..start], &picture, &text[end..]].concat()).unwrap();
    }
    assert!(
        text[start..end] == picture,
        "the picture in docs/architecture.md is out of date. Redraw it with \
         `UPDATE_DOCS=1 cargo test -p xtask --test architecture`, which gives:\n{picture}"
    );
}

#[test]
fn every_way_to_name_a_module_counts_and_test_code_does_not() {
    let folder = tempfile::tempdir().unwrap();
    let root = folder.path().join("lib.rs");
    let source = r#"
        mod a;
        pub use c::Shared;
        mod b { fn f() { println!("{}", crate::c::NAME) } }
        mod c { mod inner { type T = Vec<super::super::a::T>; } }
        mod d {
            use crate::Shared;
            #[derive(Args)] struct S { #[arg(parser = crate::e::parse)] field: sgxprof_os::T }
            #[cfg(test)] mod tests;
            #[cfg(any(test, feature = "testing"))] use crate::a;
            impl S { #[cfg(test)] fn f() { crate::b::f(sgxprof_live::T) } }
        }
        mod e {}
    "#;
    fs::write(&root, source).unwrap();
    fs::write(folder.path().join("a.rs"), "use crate::{b::f as g, e};").unwrap();
    let imports = Imports::of(&root);
    let graph = imports.within(&["crate"]);
    let lines = Vec::from_iter(lines(&graph).into_iter().map(|(_, line)| line));
    assert_eq!(lines, ["a -> b, e", "b -> c", "c -> a", "d -> c, e", "e"]);
    assert_eq!(circular_imports(&graph), ["a -> b", "b -> c", "c -> a"]);
    assert_eq!(imports.crates(), ["sgxprof-os".into()].into());
}
