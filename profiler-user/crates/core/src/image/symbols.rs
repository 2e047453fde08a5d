//! An image's functions by address.

use std::cmp::Reverse;
use std::ops::Range;

use anyhow::{Context, Result};
use goblin::elf::section_header::{SHT_DYNSYM, SHT_SYMTAB};
use goblin::elf::sym::{
    STB_GLOBAL, STB_LOCAL, STT_FILE, STT_FUNC, STT_GNU_IFUNC, STT_NOTYPE, STV_DEFAULT, Sym,
};

use super::Source;
use super::demangle::{demangle, is_rust};
use super::elf::{Extent, Headers, is_string_at, string_at, symbol_table};
use super::identity::Identity;
use super::statics::{SourceUnits, TableSymbol, whole_of};
use crate::addr::{ElfAddr, find_in_ranges};
use crate::unwind::EhFrame;

/// Chromium has about a million functions.
const MAX_FUNCTIONS: usize = 1 << 22;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Symbol {
    pub start: ElfAddr,
    pub(super) len: u32,
    name: u32,
}

impl Symbol {
    pub fn range(&self) -> Range<ElfAddr> {
        self.start..self.start.plus(self.len.into())
    }
}

#[derive(Debug, Default, PartialEq)]
pub struct Symbols {
    /// They are sorted, and have no aliases.
    functions: Vec<Symbol>,
    units: SourceUnits,
    pub(super) names: Vec<u8>,
    table: Option<(Extent, goblin::container::Ctx)>,
}

impl Symbols {
    /// Reads `.symtab`, or failing that `.dynsym`.
    pub fn read(source: &dyn Source, eh_frame: &EhFrame) -> Result<Self> {
        let headers = Headers::read(source)?;
        let (sections, ctx) = (headers.sections(source)?, headers.ctx);
        let of_type = |kind| sections.headers.iter().find(|header| header.sh_type == kind);
        let Some(table) = of_type(SHT_SYMTAB).or_else(|| of_type(SHT_DYNSYM)) else {
            return Ok(Self::default());
        };
        let names = sections.headers.get(table.sh_link as usize).context("no symbol names")?;
        let names = Extent::of_section(names).read(source)?;
        let bytes = Extent::of_section(table).read(source)?;
        let symbols = symbol_table(&bytes, ctx)?;

        let code_end = |symbol: &Sym| {
            let section =
                sections.headers.get(symbol.st_shndx).filter(|section| section.is_executable())?;
            Some(Extent::of_section(section).addresses().end)
        };
        // A hidden function is local too, but the linker has taken it away from its file's symbol.
        let with_file = |file: &mut usize, (index, symbol): (u32, Sym)| {
            *file = if symbol.st_type() == STT_FILE { symbol.st_name } else { *file };
            let is_static = symbol.st_bind() == STB_LOCAL && symbol.st_visibility() == STV_DEFAULT;
            let has_name = names.get(*file).is_some_and(|byte| *byte != 0);
            Some((symbol, (if is_static && has_name { *file as u32 } else { 0 }, index)))
        };
        let mut found: Vec<_> = ((0..).zip(symbols.iter()).scan(0, with_file))
            .filter(|(symbol, _)| {
                matches!(symbol.st_type(), STT_FUNC | STT_GNU_IFUNC | STT_NOTYPE)
                    && symbol.st_name != 0
                    // On arm64, `$x` and `$d` mark where code and data begin.
                    && (headers.is_x86() || names.get(symbol.st_name) != Some(&b'$'))
            })
            .filter_map(|(symbol, origin)| Some((symbol, code_end(&symbol)?, origin)))
            .take(MAX_FUNCTIONS)
            .collect();
        // Among aliases, prefer one with a size, an indirect function to its resolver, a global one,
        // and `read` to `__read`.
        found.sort_unstable_by_key(|(symbol, ..)| {
            let is_internal = names.get(symbol.st_name) == Some(&b'_');
            (
                symbol.st_value,
                Reverse(symbol.st_size),
                symbol.st_type() != STT_GNU_IFUNC,
                symbol.st_bind() != STB_GLOBAL,
                is_internal,
                symbol.st_name,
            )
        });

        let (mut functions, mut listed) = (Vec::<Symbol>::new(), Vec::new());
        for (index, (symbol, section_end, origin)) in found.iter().enumerate() {
            let start = ElfAddr(symbol.st_value);
            if functions.last().is_some_and(|last| start < last.range().end) {
                continue;
            }
            // Assembly often states no size. Such a function ends where anything else begins.
            let end = if symbol.st_size > 0 {
                start.plus(symbol.st_size).min(*section_end)
            } else {
                let rest = &found[index..];
                let next = rest.get(rest.partition_point(|(alias, ..)| alias.st_value == start.0));
                let rules = eh_frame.function_at(start).unwrap_or_else(|| eh_frame.gap_at(start));
                next.map_or(*section_end, |(next, ..)| ElfAddr(next.st_value))
                    .min(*section_end)
                    .min(rules.end)
            };
            if let (Some(Ok(len @ 1..)), Ok(name)) =
                (end.above(start).map(u32::try_from), symbol.st_name.try_into())
            {
                functions.push(Symbol { start, len, name });
                listed.push(TableSymbol { start, name, file: origin.0, index: origin.1 });
            }
        }
        let units = SourceUnits::new(&listed, &names);
        Ok(Self { functions, units, names, table: Some((Extent::of_section(table), ctx)) })
    }

    /// Adds the PLT's stubs, which are in rising order. They replace what mold calls them.
    pub(super) fn add_stubs(&mut self, stubs: &[(Vec<u8>, ElfAddr, u64)]) {
        self.functions.retain(|function| {
            let Range { start, end } = function.range();
            let before = &stubs[..stubs.partition_point(|(_, at, _)| *at < end)];
            before.last().is_none_or(|(_, at, len)| at.plus(*len) <= start)
        });
        self.names.reserve_exact(stubs.iter().map(|(name, ..)| name.len() + 1).sum::<usize>() + 1);
        self.names.extend(stubs.first().map(|_| 0));
        for (name, start, len) in stubs {
            // The limits on a table and on the stubs keep both numbers small.
            let stub = Symbol { start: *start, len: *len as u32, name: self.names.len() as u32 };
            self.functions.push(stub);
            self.names.extend(name.iter().chain(&[0]));
        }
        self.functions.sort_by_key(|function| function.start);
    }

    /// Looks any symbol up in the table of `source`, which is read again only if the name occurs.
    pub(super) fn find(&self, source: &dyn Source, name: &str) -> Option<Range<ElfAddr>> {
        memchr::memmem::find(&self.names, &[name.as_bytes(), b"\0"].concat())?;
        let is_wanted = |symbol: &Sym| is_string_at(&self.names, symbol.st_name, name);
        let found = self.defined(source).find(is_wanted)?;
        Some(ElfAddr(found.st_value)..ElfAddr(found.st_value).plus(found.st_size))
    }

    /// The symbols of any type that the table of `source` defines.
    pub(super) fn defined(&self, source: &dyn Source) -> impl Iterator<Item = Sym> + use<> {
        let (table, ctx) = self.table.unzip();
        let bytes = table.and_then(|table| table.read(source).ok()).unwrap_or_default();
        let all = (0..).map_while(move |index| symbol_table(&bytes, ctx?).ok()?.get(index));
        all.filter(|symbol| symbol.st_shndx != 0)
    }

    pub fn is_empty(&self) -> bool {
        self.functions.is_empty()
    }

    pub(super) fn heap_bytes(&self) -> usize {
        self.names.len() + size_of_val(&*self.functions) + self.units.heap_bytes()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Symbol> {
        self.functions.iter()
    }

    pub fn at(&self, address: ElfAddr) -> Option<&Symbol> {
        find_in_ranges(&self.functions, address, Symbol::range)
    }

    pub(super) fn raw_name(&self, symbol: &Symbol) -> &[u8] {
        string_at(&self.names, symbol.name as usize)
    }

    /// The demangled name. It may hold any character.
    pub fn name(&self, symbol: &Symbol) -> String {
        demangle(&String::from_utf8_lossy(self.raw_name(symbol)))
    }

    pub fn identity(&self, symbol: &Symbol) -> Identity {
        let (raw_name, unit) = (self.raw_name(symbol), self.units.of(symbol.start));
        let name = String::from_utf8_lossy(raw_name);
        let mut identity = Identity::of_symbol(&name);
        // Rust's units are the compiler's own, and change from build to build.
        if !is_rust(&name) {
            let file = (unit.file > 0).then(|| string_at(&self.names, unit.file as usize));
            identity.file = file.map(|file| String::from_utf8_lossy(file).into());
            identity.copy = match (&identity.file, unit.number) {
                (file, 0) => file.clone().filter(|_| whole_of(raw_name).is_none()),
                (Some(file), number) => Some(format!("{file} #{number}").into()),
                (None, number) => Some(format!("#{number}").into()),
            };
        }
        identity
    }
}
