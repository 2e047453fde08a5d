//! Reads from a crate's sources which module names which. Code that only tests compile is left out.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use proc_macro2::{TokenStream, TokenTree};
use syn::visit::{self, Visit};
use syn::{Attribute, Meta, UseTree};

/// A path such as `a::b`, by its parts. One within our crate begins with `crate`.
type ItemPath = Vec<String>;

/// For each name, the others that it imports.
pub type Graph = BTreeMap<String, BTreeSet<String>>;

#[derive(Default)]
pub struct Imports {
    /// The paths that each module names.
    named: BTreeMap<ItemPath, BTreeSet<ItemPath>>,
    /// The target of each `use`, by the path under which it makes that target known.
    aliases: BTreeMap<ItemPath, ItemPath>,
}

impl Imports {
    /// `root` is a `lib.rs` or a `main.rs`.
    pub fn of(root: &Path) -> Self {
        let (module, folder) = (vec!["crate".into()], root.parent().unwrap().into());
        let mut reader = Reader { imports: Self::default(), module, folder };
        reader.read(root);
        reader.imports
    }

    /// How the modules directly within `parent` import each other.
    pub fn within(&self, parent: &[&str]) -> Graph {
        let child = |path: &ItemPath| {
            let name = path.get(parent.len()).filter(|_| path[..parent.len()] == *parent)?;
            Some((path[..=parent.len()].to_vec(), name.clone()))
        };
        let mut graph = Graph::new();
        for (module, paths) in &self.named {
            let Some((_, name)) = child(module) else { continue };
            let imported = graph.entry(name.clone()).or_default();
            for (path, other) in paths.iter().filter_map(child) {
                // The parent may have imported the item from one of its modules.
                let (path, other) =
                    self.aliases.get(&path).and_then(child).unwrap_or((path, other));
                if other != name && self.named.contains_key(&path) {
                    imported.insert(other);
                }
            }
        }
        graph
    }

    /// The other crates of sgxprof that this one names.
    pub fn crates(&self) -> BTreeSet<String> {
        let roots =
            self.named.values().flatten().filter(|path| path.len() > 1).map(|path| &path[0]);
        roots
            .filter(|root| root.starts_with("sgxprof_"))
            .map(|root| root.replace('_', "-"))
            .collect()
    }
}

struct Reader {
    imports: Imports,
    module: ItemPath,
    /// Where the files of this module's own modules are.
    folder: PathBuf,
}

impl Reader {
    fn read(&mut self, file: &Path) {
        let text = fs::read_to_string(file).unwrap_or_else(|error| panic!("{file:?}: {error}"));
        self.visit_file(
            &syn::parse_file(&text).unwrap_or_else(|error| panic!("{file:?}: {error}")),
        );
    }

    /// Notes that this module names `path`, and returns it without `self` and `super`.
    fn note(&mut self, path: &[String]) -> ItemPath {
        let is_relative = |part: &&String| *part == "self" || *part == "super";
        let relative = path.iter().take_while(is_relative).count();
        let up = path[..relative].iter().filter(|part| *part == "super").count();
        let start = if relative > 0 { &self.module[..self.module.len() - up] } else { &[] };
        let path = [start, &path[relative..]].concat();
        self.imports.named.entry(self.module.clone()).or_default().insert(path.clone());
        path
    }

    fn note_use(&mut self, tree: &UseTree, prefix: &[String]) {
        let with = |part: &syn::Ident| [prefix, &[part.to_string()]].concat();
        let (path, alias) = match tree {
            UseTree::Path(tree) => return self.note_use(&tree.tree, &with(&tree.ident)),
            UseTree::Group(group) => {
                for tree in &group.items {
                    self.note_use(tree, prefix);
                }
                return;
            }
            UseTree::Glob(_) => {
                let path = self.note(prefix);
                let hides = path == ["crate"] || path == ["crate", "commands"];
                return assert!(!hides, "a glob hides the imports of {}", self.module.join("::"));
            }
            UseTree::Name(tree) => (with(&tree.ident), &tree.ident),
            UseTree::Rename(tree) => (with(&tree.ident), &tree.rename),
        };
        let mut target = self.note(&path);
        if target[0] != "crate" {
            // It may begin with one of this module's own modules.
            target = [&self.module[..], &target].concat();
        }
        self.imports.aliases.insert([&self.module[..], &[alias.to_string()]].concat(), target);
    }
}

fn is_for_tests(attributes: &[Attribute]) -> bool {
    let conditions = [r#"any (test , feature = "testing")"#, r#"feature = "testing""#, "test"];
    attributes.iter().any(|attribute| {
        matches!(&attribute.meta, Meta::List(list)
            if list.path.is_ident("cfg") && conditions.contains(&&*list.tokens.to_string()))
    })
}

/// Visits these kinds of items unless only tests have them.
macro_rules! unless_for_tests {
    ($($method:ident $item:ident)+) => {$(
        fn $method(&mut self, item: &syn::$item) {
            if !is_for_tests(&item.attrs) {
                visit::$method(self, item);
            }
        }
    )+};
}

impl Visit<'_> for Reader {
    unless_for_tests! {
        visit_impl_item_fn ImplItemFn
        visit_item_const ItemConst
        visit_item_enum ItemEnum
        visit_item_fn ItemFn
        visit_item_impl ItemImpl
        visit_item_struct ItemStruct
        visit_item_type ItemType
    }

    fn visit_item_mod(&mut self, item: &syn::ItemMod) {
        if is_for_tests(&item.attrs) {
            return;
        }
        let name = item.ident.to_string();
        self.folder.push(&name);
        self.module.push(name);
        self.imports.named.entry(self.module.clone()).or_default();
        match (&item.content, self.folder.with_extension("rs")) {
            (Some(_), _) => visit::visit_item_mod(self, item),
            (None, file) if file.exists() => self.read(&file),
            (None, _) => self.read(&self.folder.join("mod.rs")),
        }
        self.module.pop();
        self.folder.pop();
    }

    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        if !is_for_tests(&item.attrs) {
            self.note_use(&item.tree, &[]);
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.note(&Vec::from_iter(path.segments.iter().map(|part| part.ident.to_string())));
        visit::visit_path(self, path);
    }

    /// The arguments of macros and attributes are not parsed, so paths are looked for in them.
    fn visit_token_stream(&mut self, tokens: &TokenStream) {
        let (mut path, mut colons) = (ItemPath::new(), 0);
        for token in tokens.clone() {
            match token {
                TokenTree::Punct(mark) if mark.as_char() == ':' => {
                    colons += 1;
                    continue;
                }
                TokenTree::Ident(part) => {
                    if colons != 2 {
                        path.clear();
                    }
                    path.push(part.to_string());
                    self.note(&path);
                }
                TokenTree::Group(group) => self.visit_token_stream(&group.stream()),
                TokenTree::Punct(_) | TokenTree::Literal(_) => path.clear(),
            }
            colons = 0;
        }
    }
}
