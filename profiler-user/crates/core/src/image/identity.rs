//! Tells functions of one name apart: overloads, static functions and closures.
//!
//! A function keeps its plain name unless another that is shown with it has the same name. Then
//! both get the shortest addition that separates them, as in `encode(int)` or `compare (keys.c)`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::demangle::{demangle, signature};

/// The most folders of a path that go into a name.
const MAX_FOLDERS: usize = 8;

/// Which function is meant. Nothing in it depends on an address, so it lasts through a rebuild. An
/// absent field is not known.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Identity {
    /// The demangled name, without parameters.
    pub name: Arc<str>,
    /// The name with its parameters. It is empty in a language that has no overloads.
    pub signature: Option<Arc<str>>,
    /// The file that defines it. It is absent if the name is unique in the whole image.
    pub file: Option<Arc<str>>,
    pub line: Option<u32>,
    /// Which of several compilations of one definition it is, such as `a.c` or `util.c #2`.
    pub copy: Option<Arc<str>>,
}

impl Identity {
    pub fn named(name: &str) -> Self {
        Self { name: name.into(), ..Self::default() }
    }

    pub fn of_symbol(raw_name: &str) -> Self {
        let signature = Some(signature(raw_name).unwrap_or_default().into());
        Self { signature, ..Self::named(&demangle(raw_name)) }
    }

    pub fn is_cpp(&self) -> bool {
        self.signature.as_ref().is_some_and(|signature| !signature.is_empty())
    }

    /// Takes from `other`, which is the same function, what it does not know itself.
    pub fn complete(&mut self, other: &Self) {
        self.name = Arc::clone(&other.name);
        self.signature = self.signature.take().or_else(|| other.signature.clone());
        self.file = self.file.take().or_else(|| other.file.clone());
        self.line = self.line.or(other.line);
        self.copy = self.copy.take().or_else(|| other.copy.clone());
    }
}

/// A function that is to be shown beside others.
#[derive(Clone, Copy)]
pub struct FunctionToName<'a, P> {
    /// What it is called if it has no namesake.
    pub name: &'a str,
    /// Functions in different places need no other distinction.
    pub place: P,
    pub image: &'a str,
    /// Functions of different recordings get the same name unless one recording has both.
    pub recording: usize,
    pub identity: &'a Identity,
}

impl<'a, P> FunctionToName<'a, P> {
    /// Describes a function in a list that has one recording and says nothing of images.
    pub fn alone(identity: &'a Identity, place: P) -> Self {
        Self { name: &identity.name, place, image: "", recording: 0, identity }
    }
}

/// The facts that can tell namesakes apart, in the order in which they are tried.
#[derive(Clone, Copy)]
enum Distinction {
    Signature,
    /// The file's name, with this many of its folders.
    File(usize),
    Line,
    Copy,
}

impl Distinction {
    fn of(self, identity: &Identity) -> Option<String> {
        match (self, identity.file.as_deref()) {
            (Self::Signature, _) => identity.signature.as_deref().map(String::from),
            (Self::File(0), None) => Some(String::new()),
            (Self::File(folders), path) => last_parts(path?, folders + 1),
            (Self::Line, _) => identity.line.map(|line| line.to_string()),
            (Self::Copy, _) => identity.copy.as_deref().map(String::from),
        }
    }

    /// Two images may have been built from one source in different folders or with different units.
    fn holds_across_images(self) -> bool {
        matches!(self, Self::Signature | Self::File(0))
    }
}

/// One unit may know a header as `src/../util.h`, and another as `util.h`.
fn last_parts(path: &str, count: usize) -> Option<String> {
    let mut parts = Vec::new();
    for part in path.split('/').filter(|part| !matches!(*part, "" | ".")) {
        if part != ".." || parts.pop().is_none() {
            parts.push(part);
        }
    }
    Some(parts[parts.len().checked_sub(count)?..].join("/"))
}

/// What has told a function from its namesakes so far.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Qualifiers {
    signature: String,
    file: String,
    copy: String,
}

impl Qualifiers {
    fn add(&mut self, fact: Distinction, value: String, identity: &Identity) {
        match fact {
            Distinction::Signature => self.signature = value,
            Distinction::File(_) => self.file = value,
            Distinction::Line if self.file.is_empty() => {
                self.file =
                    format!("{}:{value}", Distinction::File(0).of(identity).unwrap_or_default());
            }
            Distinction::Line => self.file = format!("{}:{value}", self.file),
            Distinction::Copy if value.starts_with(&self.file) => {
                (self.file, self.copy) = (value, "".into())
            }
            Distinction::Copy => self.copy = format!(" in {value}"),
        }
    }

    fn name(&self, plain: &str) -> String {
        let name = if self.signature.is_empty() { plain } else { &self.signature };
        match self.file.is_empty() {
            true => name.into(),
            false => format!("{name} ({}{})", self.file, self.copy),
        }
    }
}

/// Gives each function a name. Two get the same name only if nothing that is known of them differs.
pub fn distinct_names<P: Copy + Ord>(all: &[FunctionToName<P>]) -> Vec<String> {
    let mut names = Vec::from_iter(all.iter().map(|function| function.name.to_owned()));
    let mut order = Vec::from_iter(0..all.len());
    let key = |at: &usize| (all[*at].name, all[*at].place);
    order.sort_by_key(key);
    for group in order.chunk_by(|a, b| key(a) == key(b)).filter(|group| group.len() > 1) {
        let namesakes = Vec::from_iter(group.iter().map(|at| all[*at]));
        for (at, qualifiers) in group.iter().zip(qualify(&namesakes)) {
            names[*at] = qualifiers.name(all[*at].name);
        }
    }
    names
}

fn qualify<P>(namesakes: &[FunctionToName<P>]) -> Vec<Qualifiers> {
    let identities = with_signatures(namesakes);
    // A line moves with every edit above it, so it cannot pair the functions of two builds.
    let is_one_build =
        namesakes.iter().all(|function| function.recording == namesakes[0].recording);
    let facts =
        [Distinction::Signature].into_iter().chain((0..=MAX_FOLDERS).map(Distinction::File));
    let facts = facts.chain(is_one_build.then_some(Distinction::Line)).chain([Distinction::Copy]);
    let mut found = vec![Qualifiers::default(); namesakes.len()];
    for fact in facts {
        let values = Vec::from_iter(identities.iter().map(|identity| fact.of(identity)));
        // Functions that still share a name need this distinction if one recording has two values
        // for it.
        let (mut seen, mut needed) = (BTreeMap::new(), BTreeSet::new());
        for ((function, so_far), value) in namesakes.iter().zip(&found).zip(&values) {
            let scope = (
                so_far,
                function.recording,
                (!fact.holds_across_images()).then_some(function.image),
            );
            if value.as_ref().is_some_and(|value| *seen.entry(scope).or_insert(value) != value) {
                needed.insert(so_far.clone());
            }
        }
        for ((so_far, value), identity) in found.iter_mut().zip(values).zip(&identities) {
            if let Some(value) = value.filter(|_| needed.contains(so_far)) {
                so_far.add(fact, value, identity);
            }
        }
    }
    found
}

/// An inlined function may lack the signature that its symbol has. Its line leads to that.
fn with_signatures<P>(namesakes: &[FunctionToName<P>]) -> Vec<Identity> {
    let line = |function: &FunctionToName<P>| {
        let Identity { file, line, .. } = function.identity;
        Some((function.recording, file.clone()?, (*line)?))
    };
    let known = namesakes
        .iter()
        .filter_map(|function| line(function).zip(function.identity.signature.clone()));
    let known = BTreeMap::from_iter(known);
    let completed = |function: &FunctionToName<P>| {
        let signature =
            function.identity.signature.as_ref().or_else(|| known.get(&line(function)?));
        Identity { signature: signature.cloned(), ..function.identity.clone() }
    };
    namesakes.iter().map(completed).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A static function `f`, by its definition's file and line and by its unit.
    fn local(file: &str, line: u32, copy: Option<&str>) -> Identity {
        let (file, line) = (Some(file.into()), Some(line));
        Identity { file, line, copy: copy.map(Arc::from), ..Identity::named("f") }
    }

    fn names(recordings: &[&[Identity]]) -> Vec<String> {
        let all = recordings.iter().enumerate().flat_map(|(recording, all)| {
            all.iter().map(move |identity| FunctionToName {
                name: &identity.name,
                place: (),
                image: "app",
                recording,
                identity,
            })
        });
        distinct_names(&Vec::from_iter(all))
    }

    #[test]
    fn a_name_gets_no_more_than_it_takes() {
        let symbols =
            |all: &[&str]| Vec::from_iter(all.iter().map(|name| Identity::of_symbol(name)));
        let header = |unit| local("/src/a/../x.h", 3, unit);
        for (functions, expected) in [
            (symbols(&["_Z1fi", "_Z1fi.cold", "_Z1gi"]), &["f", "f", "g"][..]),
            (symbols(&["_Z1fi", "_Z1fPKc", "f"]), &["f(int)", "f(char const*)", "f"]),
            (vec![local("/a.c", 1, None), Identity::named("f")], &["f (a.c)", "f"]),
            (vec![local("/a/u.c", 1, None), local("/b/u.c", 1, None)], &["f (a/u.c)", "f (b/u.c)"]),
            (vec![local("/u.rs", 1, None), local("/u.rs", 9, None)], &["f (u.rs:1)", "f (u.rs:9)"]),
            (vec![header(Some("a.c")), local("/src/x.h", 3, None)], &["f", "f"]),
            (vec![header(Some("a.c")), header(Some("b.c"))], &["f (a.c)", "f (b.c)"]),
        ] {
            assert_eq!(names(&[&functions]), expected);
        }
    }

    #[test]
    fn two_builds_get_the_same_names() {
        let old = [local("/old/a/u.c", 1, None), local("/old/b/u.c", 1, None)];
        let new = [local("/new/b/u.c", 7, None)];
        assert_eq!(names(&[&old, &new]), ["f (a/u.c)", "f (b/u.c)", "f (b/u.c)"]);
        let [old, new] = ["_Z1fi", "_Z1fl"].map(|name| [Identity::of_symbol(name)]);
        assert_eq!(names(&[&old, &new]), ["f", "f"]);
    }
}
