//! The tables in a linked file. They are read from the file, since an enclave may be unreadable and
//! a host not yet relocated.

use std::collections::{BTreeMap, HashMap};
use std::ffi::CStr;
use std::ops::Range;

use goblin::elf::reloc::R_X86_64_RELATIVE;
use goblin::elf::sym::{STB_LOCAL, STT_FILE};

use super::{Calls, call};
use crate::addr::{Addr, Bias, ElfAddr};
use crate::image::{Headers, Image, Source, symbol_table};
use crate::runtime::boundary::{CallKind, Callee};

const MAX_TABLE_WORDS: u64 = 1 << 14;
const MAX_NAME_BYTES: usize = 512;

/// A symbol of any type.
pub struct DefinedSymbol<'a> {
    pub name: &'a str,
    pub range: Range<ElfAddr>,
    /// The source file of a local symbol, if the linker has kept it.
    pub source: Option<&'a str>,
}

/// A 64-bit image that has all of its symbols.
pub struct LinkedFile<'a> {
    pub image: &'a Image,
    symbols: Vec<u8>,
    names: Vec<u8>,
    relocations: Vec<u8>,
}

impl<'a> LinkedFile<'a> {
    pub fn read(image: &'a Image) -> Option<Self> {
        let section = |file: &dyn Source, name| {
            Headers::read(file).ok()?.sections(file).ok()?.named(name)?.read(file).ok()
        };
        let own = image.content.source().filter(|_| image.headers.ctx.is_big())?;
        let named = image.debug_file.as_deref().map_or(own, |file| file);
        Some(Self {
            image,
            symbols: section(named, ".symtab")?,
            names: section(named, ".strtab")?,
            relocations: section(own, ".rela.dyn").unwrap_or_default(),
        })
    }

    pub fn symbols(&self) -> impl Iterator<Item = DefinedSymbol<'_>> {
        let table = symbol_table(&self.symbols, self.image.headers.ctx);
        let mut source = None;
        table.unwrap_or_default().iter().filter_map(move |symbol| {
            let name = text(self.names.get(symbol.st_name..)?);
            if symbol.st_type() == STT_FILE {
                source = name;
                return None;
            }
            let (start, source) =
                (ElfAddr(symbol.st_value), source.filter(|_| symbol.st_bind() == STB_LOCAL));
            let name = name.filter(|_| symbol.st_shndx != 0)?;
            Some(DefinedSymbol { name, range: start..start.plus(symbol.st_size), source })
        })
    }

    /// Whether a source file whose name ends so was compiled by itself. If it was optimised
    /// together with its callers, any of those may hold a proxy's code.
    pub(crate) fn has_source(&self, ending: &str) -> bool {
        self.symbols().any(|symbol| symbol.source.is_some_and(|source| source.ends_with(ending)))
    }

    /// The words of a table, as they are once the image is loaded with no bias.
    pub fn words(&self, table: &Range<ElfAddr>) -> Vec<ElfAddr> {
        let count = (table.end.above(table.start).unwrap_or(0) / 8).min(MAX_TABLE_WORDS);
        let mut words = vec![[0; 8]; count as usize];
        if self.image.read(table.start, words.as_flattened_mut()).is_none() {
            return Vec::new();
        }
        for [place, kind, addend] in self.relocations.as_chunks::<8>().0.as_chunks().0 {
            let offset = ElfAddr(u64::from_le_bytes(*place)).above(table.start);
            if let Some(word) = offset.and_then(|offset| words.get_mut(offset as usize / 8)) {
                let is_relative = u64::from_le_bytes(*kind) == u64::from(R_X86_64_RELATIVE);
                *word = if is_relative { *addend } else { [0; 8] };
            }
        }
        words.into_iter().map(|word| ElfAddr(u64::from_le_bytes(word))).collect()
    }

    /// The C string at `at`.
    pub fn string(&self, at: ElfAddr) -> Option<String> {
        let len = self.image.headers.loaded_from(at)?.len.min(MAX_NAME_BYTES as u64);
        text(&self.image.bytes(at, len)?).map(String::from)
    }

    /// The calls that `bridges` serve, by their places there. A bridge that the linker has merged
    /// with another has only one of their names.
    pub(crate) fn served_by(&self, bridges: &[ElfAddr], prefix: &str) -> BTreeMap<u64, String> {
        let mut uses = HashMap::<_, u32>::new();
        for bridge in bridges {
            *uses.entry(bridge).or_default() += 1;
        }
        let name = |bridge: &ElfAddr| {
            served_call(self.image, *bridge, prefix).filter(|_| uses[bridge] == 1)
        };
        bridges.iter().zip(0..).filter_map(|(bridge, index)| Some((index, name(bridge)?))).collect()
    }

    /// The ECALLs that an enclave's `bridges` serve, numbered from `first`.
    pub fn ecalls(&self, bridges: &[ElfAddr], prefix: &str, first: u64) -> Calls {
        let names = self.served_by(bridges, prefix).into_iter();
        names.map(|(index, name)| call(CallKind::Ecall, first + index, name)).collect()
    }

    /// Names a host's OCALLs as [`Self::served_by`] does, each with the address of its bridge. A
    /// handler is the function of the call's name, or the bridge if that function is in another
    /// file.
    pub fn ocalls(
        &self,
        bridges: &[ElfAddr],
        prefix: &str,
        bias: Bias,
    ) -> Vec<(u64, Addr, Callee)> {
        let names = self.served_by(bridges, prefix);
        let mut functions: HashMap<_, _> = names.values().map(|name| (&**name, None)).collect();
        // Local symbols come first, so a global one wins.
        for symbol in self.symbols() {
            if let Some(function) = functions.get_mut(symbol.name) {
                *function = Some(symbol.range.start).filter(|_| symbol.source.is_none());
            }
        }
        let ocall = |(index, name): (&u64, &String)| {
            let bridge = bridges[*index as usize];
            let handler = Some(bias.apply(functions[&**name].unwrap_or(bridge)));
            (*index, bias.apply(bridge), Callee { name: name.clone(), handler })
        };
        names.iter().map(ocall).collect()
    }
}

/// The name of the call that a bridge serves, which the bridge's own name has after `prefix`.
pub fn served_call(image: &Image, bridge: ElfAddr, prefix: &str) -> Option<String> {
    let symbol = image.symbols.at(bridge).filter(|symbol| symbol.start == bridge)?;
    image.symbols.name(symbol).strip_prefix(prefix).map(unsuffixed)
}

fn text(bytes: &[u8]) -> Option<&str> {
    let text = CStr::from_bytes_until_nul(&bytes[..bytes.len().min(MAX_NAME_BYTES)]).ok()?;
    text.to_str().ok().filter(|text| !text.is_empty())
}

/// A function's name without what the compiler has added, such as `.part.0`.
pub fn unsuffixed(name: &str) -> String {
    name.split('.').next().unwrap_or(name).into()
}
