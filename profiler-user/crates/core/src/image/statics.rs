//! The compilation unit that each static function came from, as far as the symbol table tells.
//!
//! A linker lists the local symbols of each object file after a symbol of type FILE with its name.
//! Stripping the debug information removes those, and then only their order tells namesakes apart.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;

use super::elf::string_at;
use crate::addr::ElfAddr;

/// Names that agree in this many bytes count as equal. That bounds the work on a string table
/// without NULs.
const COMPARED_BYTES: usize = 1024;

/// A compiler adds one of these, after a dot, to the name of a part or a special version of a
/// function.
const PIECES: [&[u8]; 7] =
    [b"cold", b"part", b"isra", b"constprop", b"specialized", b"argprom", b"localalias"];
/// A compiler adds one of these to keep the name of a static function unique when it optimises the
/// whole program.
const RENAMINGS: [&[u8]; 2] = [b".lto_priv.", b".llvm."];

/// A function's symbol. Names are offsets into the string table, in which 0 is the empty one.
#[derive(Clone, Copy)]
pub struct TableSymbol {
    pub start: ElfAddr,
    pub name: u32,
    pub file: u32,
    /// Its place in the table.
    pub index: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SourceUnit {
    start: ElfAddr,
    pub file: u32,
    /// It counts from 1 among the functions with the same name and file, and is 0 if there is no
    /// other.
    pub number: u32,
}

/// The units, sorted by the starts of their functions. A function of which nothing is known is left
/// out.
#[derive(Debug, Default, PartialEq)]
pub struct SourceUnits(Vec<SourceUnit>);

impl SourceUnits {
    pub fn new(functions: &[TableSymbol], names: &[u8]) -> Self {
        let text = |at: u32| {
            let rest = names.get(at as usize..).unwrap_or_default();
            string_at(&rest[..rest.len().min(COMPARED_BYTES)], 0)
        };
        let key = |file, name: &[u8]| FxBuildHasher.hash_one((text(file), original(name)));
        let mut keyed = Vec::from_iter(
            functions.iter().map(|symbol| (key(symbol.file, text(symbol.name)), symbol)),
        );
        keyed.sort_unstable_by_key(|(key, symbol)| (*key, symbol.index));
        let has =
            |file, name| keyed.binary_search_by_key(&key(file, name), |entry| entry.0).is_ok();

        let mut units = Vec::new();
        for same in keyed.chunk_by(|a, b| a.0 == b.0) {
            for (number, (_, symbol)) in (1..).zip(same) {
                // The pieces of a global function are local, but they are no namesakes of it.
                let is_global = whole_of(text(symbol.name))
                    .is_some_and(|whole| has(0, whole) && !has(symbol.file, whole));
                let file = if is_global { 0 } else { symbol.file };
                let number = if same.len() > 1 { number } else { 0 };
                if file > 0 || number > 0 {
                    units.push(SourceUnit { start: symbol.start, file, number });
                }
            }
        }
        units.sort_unstable_by_key(|unit| unit.start);
        Self(units)
    }

    pub fn of(&self, start: ElfAddr) -> SourceUnit {
        self.0
            .binary_search_by_key(&start, |unit| unit.start)
            .map(|at| self.0[at])
            .unwrap_or_default()
    }

    pub fn heap_bytes(&self) -> usize {
        size_of_val(&*self.0)
    }
}

/// The function that a symbol is a piece of, if it is one.
pub fn whole_of(name: &[u8]) -> Option<&[u8]> {
    let mut parts = name.split(|byte| *byte == b'.');
    parts.next().filter(|_| parts.any(|part| PIECES.contains(&part)))
}

fn original(name: &[u8]) -> &[u8] {
    let Some(dot) = memchr::memchr(b'.', name) else { return name };
    let is_renamed = RENAMINGS.iter().any(|suffix| name[dot..].starts_with(suffix));
    if is_renamed && whole_of(name).is_none() { &name[..dot] } else { name }
}
