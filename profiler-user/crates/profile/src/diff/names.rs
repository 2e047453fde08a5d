//! The names by which the functions of two builds are paired.

use rustc_hash::FxHashMap;
use sgxprof_core::image::FunctionToName;

use crate::aggregate::shown_names;
use crate::model::{Function, Profile};

/// What GCC and LLVM put after the name of a copy or a piece of a function, before a number.
const NUMBERED: [&str; 9] = [
    "llvm",
    "constprop",
    "isra",
    "part",
    "cold",
    "lto_priv",
    "specialized",
    "__uniq",
    "localalias",
];
const BARE: [&str; 5] = [".cold", ".localalias", ".constprop", ".isra", ".argprom"];

/// Returns, for each recording, the name that each of its functions has in the comparison.
pub fn paired(profiles: [&Profile; 2]) -> [FxHashMap<&Function, String>; 2] {
    let functions = profiles.map(|profile| profile.stacks.functions());
    let shown = [0, 1].into_iter().flat_map(|side| {
        functions[side].iter().map(move |function| FunctionToName {
            name: stable_name(function),
            ..function.shown(side)
        })
    });
    let mut names = shown_names(&Vec::from_iter(shown)).into_iter();
    functions.map(|all| all.iter().zip(&mut names).collect())
}

pub fn stable_name(function: &Function) -> &str {
    match function.is_application {
        true => &function.identity.name,
        false => stable(&function.identity.name),
    }
}

/// Returns the part of a name that a rebuild leaves alone.
fn stable(mut name: &str) -> &str {
    while let Some(shorter) = without_suffix(name).filter(|rest| !rest.is_empty()) {
        name = shorter;
    }
    name
}

/// A number alone is no suffix: Go's `main.run.func1.2` is a function of its own.
fn without_suffix(name: &str) -> Option<&str> {
    let clone = || Some(name.strip_suffix(']')?.rsplit_once(" [clone .")?.0);
    let bare = || BARE.iter().find_map(|suffix| name.strip_suffix(suffix));
    let numbered = || {
        let (rest, number) = name.rsplit_once('.')?;
        let (rest, word) = rest.rsplit_once('.')?;
        let is_number = !number.is_empty() && number.bytes().all(|byte| byte.is_ascii_hexdigit());
        (is_number && NUMBERED.contains(&word)).then_some(rest)
    };
    let version = || Some(name.split_once("@@")?.0);
    clone().or_else(version).or_else(bare).or_else(numbered)
}

#[cfg(test)]
mod tests {
    use super::stable;

    #[test]
    fn a_compilers_suffixes_go_and_other_endings_stay() {
        let copies = [
            "f.llvm.123",
            "f@@GLIBC_2.34",
            "f.constprop.0.isra.0",
            "f.part.1.cold",
            "f [clone .isra.0] [clone .cold]",
        ];
        assert_eq!(copies.map(stable), ["f"; 5]);
        let others =
            ["main.run.func1.2", "pkg.init.0", "text.part", "sha256", ".cold", "[ocall #3]"];
        assert_eq!(others.map(stable), others);
    }
}
