//! Turns the names in a symbol table into those of the source.

mod cpp;

use std::fmt::{self, Write};

use self::cpp::Detail;
use super::plt;

/// Back-references let a short mangled name stand for gigabytes.
const MAX_DEMANGLED_BYTES: usize = 16 << 10;

/// Older compilers name the functions that set up and tear down a unit's variables in this way.
const KEYED: [(&str, &str); 2] = [("_GLOBAL__I_", "constructors"), ("_GLOBAL__D_", "destructors")];

pub fn is_rust(raw_name: &str) -> bool {
    rustc_demangle::try_demangle(raw_name).is_ok()
}

/// A C++ function's name with its parameters. All pieces and versions of a function have the same
/// one.
pub fn signature(raw_name: &str) -> Option<String> {
    let stub = if raw_name.ends_with(plt::SUFFIX) { plt::SUFFIX } else { "" };
    let raw_name = Some(raw_name).filter(|name| !is_rust(name))?;
    Some(cpp::demangle(raw_name, Detail::Signature, MAX_DEMANGLED_BYTES)? + stub)
}

/// A symbol's usual version is left out. An older one stays, and so does `@plt`.
pub fn demangle(name: &str) -> String {
    let name = name.split_once("@@").map_or(name, |(unversioned, _)| unversioned);
    let (name, suffix) = name.split_at(name.find('@').unwrap_or(name.len()));
    let keyed = KEYED.iter().find_map(|(start, what)| Some((name.strip_prefix(start)?, what)));
    match keyed {
        Some((key, what)) => format!("global {what} keyed to {}{suffix}", from_any(key)),
        None => from_any(name) + suffix,
    }
}

fn from_any(name: &str) -> String {
    if let Ok(rust) = rustc_demangle::try_demangle(name) {
        let mut text = BoundedText::default();
        return if write!(text, "{rust:#}").is_ok() { text.0 } else { name.into() };
    }
    cpp::demangle(name, Detail::Name, MAX_DEMANGLED_BYTES).unwrap_or_else(|| from_go(name))
}

#[derive(Default)]
struct BoundedText(String);

impl Write for BoundedText {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0.push_str(text);
        if self.0.len() <= MAX_DEMANGLED_BYTES { Ok(()) } else { Err(fmt::Error) }
    }
}

/// Go writes the dots in the last part of a package's path as `%2e`, and marks functions in
/// assembly.
fn from_go(name: &str) -> String {
    name.strip_suffix(".abi0").unwrap_or(name).replace("%2e", ".")
}

#[cfg(test)]
mod tests {
    use super::{demangle, signature};

    #[test]
    fn names_are_demangled_and_others_left_alone() {
        assert_eq!(demangle("_ZN4core3fmt5write17h0123456789abcdefE"), "core::fmt::write");
        assert_eq!(demangle("_ZN3sgx5enterEPKci"), "sgx::enter");
        assert_eq!(
            demangle("gopkg.in/yaml%2ev3.(*parser).node"),
            "gopkg.in/yaml.v3.(*parser).node"
        );
        assert_eq!(demangle("runtime.goexit.abi0"), "runtime.goexit");
        assert_eq!(demangle("f"), "f");
        assert_eq!(demangle("_Z!"), "_Z!");
    }

    #[test]
    fn pieces_versions_and_stubs_are_called_after_their_function() {
        for (suffix, kept) in [
            (".cold", ""),
            (".isra.0.part.3", ""),
            (".__uniq.1234.llvm.5678", ""),
            ("@@GLIBCXX_3.4", ""),
            ("@GLIBCXX_3.4", "@GLIBCXX_3.4"),
        ] {
            let name = format!("_ZNK1a1fEi{suffix}");
            assert_eq!(demangle(&name), format!("a::f{kept}"));
            assert_eq!(signature(&name).unwrap(), "a::f(int) const");
        }
        assert_eq!(signature("_Z1fi@plt").unwrap(), "f(int)@plt");
        assert_eq!(demangle("_GLOBAL__I__Z1fi"), "global constructors keyed to f");
    }

    #[test]
    fn a_name_that_doubles_at_each_step_stays_mangled() {
        let doubling = |steps| {
            let digits = "123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ".chars().take(steps);
            format!(
                "_Z1fI1pIiiE{}Evv",
                String::from_iter(digits.map(|digit| format!("S0_IS{digit}_S{digit}_E")))
            )
        };
        assert_eq!(demangle(&doubling(1)), "f<p<int, int>, p<p<int, int>, p<int, int> > >");
        assert_eq!(demangle(&doubling(35)), doubling(35));
    }
}
