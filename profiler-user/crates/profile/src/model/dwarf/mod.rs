//! Source lines and inlined functions.
//!
//! DWARF describes an image in compilation units. Each has a line table, and a tree of entries in
//! which a function holds the calls that were inlined into it. Only the units that samples fall
//! into are read, and only what describes code that the linker has kept.

mod functions;
mod lines;
mod ranges;
mod section;

use std::cmp::Reverse;
use std::fs::File;
use std::ops::Range;
use std::rc::Rc;

use anyhow::{Context, Result};
use gimli::{AttributeValue, DebugInfoOffset, Reader, UnitOffset};
use rustc_hash::FxHashMap;
use sgxprof_core::addr::ElfAddr;
use sgxprof_core::image::Headers;
use sgxprof_os::image_file::DiskFile;

use self::functions::{InlinedCalls, calls_at, inlined_calls};
use self::lines::{Lines, file_path};
use self::ranges::{LiveCode, RangeMap};
use self::section::{DebugFile, DwarfSection};
use super::SourceLine;

/// The most rows or ranges in one table, and in all that are kept of an image. Each takes about 32 bytes.
const MAX_ENTRIES: usize = 1 << 23;
/// What a unit's header and abbreviations count as, in such entries.
const UNIT_ENTRIES: usize = 2000;
/// An inlined call refers to its function, and that may refer to a declaration.
const MAX_REFERENCES: usize = 16;
/// Several units claim an address where the linker has kept one of their copies of a function.
const MAX_CLAIMS: usize = 8;

type DwarfUnit = gimli::Unit<DwarfSection>;
type UnitRef<'a> = gimli::UnitRef<'a, DwarfSection>;

/// One of the functions that an address lies in.
#[derive(Debug, Default)]
pub struct Scope {
    pub function: Option<Declaration>,
    /// Where the address is in that function.
    pub source: Option<SourceLine>,
}

#[derive(Debug, Default)]
pub struct Declaration {
    pub name: Option<String>,
    /// The mangled name. C has none, and GCC gives a C++ function none unless it is external.
    pub linkage_name: Option<String>,
    pub source: Option<SourceLine>,
    /// Whether other units can call it.
    pub is_external: bool,
}

pub struct Dwarf {
    file: Rc<DebugFile>,
    sections: gimli::Dwarf<DwarfSection>,
    code: LiveCode,
    /// Where each unit starts, in rising order.
    starts: Vec<DebugInfoOffset>,
    by_address: RangeMap<DebugInfoOffset>,
    cache: UnitCache,
}

/// What has been read of the units. It is dropped when it has grown too large.
#[derive(Default)]
struct UnitCache {
    units: FxHashMap<DebugInfoOffset, Rc<DwarfUnit>>,
    tables: FxHashMap<DebugInfoOffset, (RangeMap<UnitOffset>, Lines)>,
    calls: FxHashMap<(DebugInfoOffset, UnitOffset), InlinedCalls>,
    entries: usize,
}

impl Dwarf {
    /// Returns `None` if the file has no DWARF.
    pub fn read(file: &File) -> Result<Option<Self>> {
        let debug_file = Rc::new(DebugFile::new(file)?);
        let headers = Headers::read(&DiskFile(file))?;
        let table = headers.sections(&DiskFile(file)).unwrap_or_default();
        if table.header(".debug_info").is_none() {
            return Ok(None);
        }
        let sections = gimli::Dwarf::load(|id| {
            use gimli::SectionId::*;
            let tables = [DebugAbbrev, DebugAddr, DebugInfo, DebugLine, DebugRanges, DebugRngLists];
            let strings = [DebugLineStr, DebugStr, DebugStrOffsets];
            let is_needed = tables.contains(&id) || strings.contains(&id);
            let header = table.header(id.name()).filter(|_| is_needed);
            DwarfSection::new(&debug_file, header, headers.ctx).context(id.name())
        })?;
        let (code, mut starts, mut claims) = (LiveCode::of(&table), Vec::new(), Vec::new());
        let mut units = sections.units();
        while let Some(header) = units.next()?.filter(|_| starts.len() + claims.len() < MAX_ENTRIES)
        {
            let Some(start) = header.debug_info_offset() else { continue };
            starts.push(start);
            if let Ok(unit) = sections.unit(header) {
                let ranges = unit_ranges(unit.unit_ref(&sections), &code);
                claims.extend(ranges.into_iter().map(|range| (range, start)));
            }
        }
        let (by_address, cache) = (RangeMap::new(claims), UnitCache::default());
        Ok(Some(Self { file: debug_file, sections, code, starts, by_address, cache }))
    }

    /// Whether the file was written to after it was opened, so that later lookups gave nothing.
    pub fn has_changed(&self) -> bool {
        self.file.has_changed()
    }

    /// Returns the functions from the innermost to the one that was not inlined. Damaged entries give nothing.
    /// `bounds` are those of the function at that address, by the image's symbols and unwind rules.
    pub fn scopes(&mut self, at: ElfAddr, bounds: &[Range<ElfAddr>]) -> Vec<Scope> {
        if self.cache.entries > MAX_ENTRIES {
            self.cache = UnitCache::default();
        }
        let claims = Vec::from_iter(self.by_address.at(at).take(MAX_CLAIMS).map(|claim| claim.1));
        let mut lines_only = None;
        for unit in claims {
            match self.scopes_in(unit, at, bounds).filter(|_| !self.has_changed()) {
                Some(scopes) if scopes.iter().any(|scope| scope.function.is_some()) => {
                    return scopes;
                }
                other => lines_only = lines_only.or(other),
            }
        }
        lines_only.unwrap_or_default()
    }

    fn scopes_in(
        &mut self,
        start: DebugInfoOffset,
        at: ElfAddr,
        bounds: &[Range<ElfAddr>],
    ) -> Option<Vec<Scope>> {
        let unit = self.unit(start)?;
        let (code, cache, reader) = (&self.code, &mut self.cache, unit.unit_ref(&self.sections));
        let (functions, lines) = cache.tables.entry(start).or_insert_with(|| {
            let tables = (functions::functions(reader, code), Lines::read(reader, code));
            cache.entries += tables.0.len() + tables.1.rows;
            tables
        });
        // An offset in a discarded section can pass for an address. But a function that exists
        // begins where the image's own tables say.
        let begins_right = |range: &Range<_>| {
            bounds.is_empty() || bounds.iter().any(|bound| bound.start == range.start)
        };
        let function = (functions.at(at).filter(|(range, _)| begins_right(range)))
            .min_by_key(|(range, _)| Reverse(bounds.contains(range)));
        let row = lines
            .at(at, function.map(|found| &found.0).or(bounds.first()).map(|range| range.start));
        let mut source =
            row.and_then(|row| SourceLine::new(file_path(reader, row.file)?, row.line));
        let Some(&(_, function)) = function else {
            let is_unclaimed = functions.at(at).next().is_none();
            return (is_unclaimed && source.is_some())
                .then(|| vec![Scope { function: None, source }]);
        };
        let calls = cache.calls.entry((start, function)).or_insert_with(|| {
            let calls = inlined_calls(reader, function, code);
            cache.entries += calls.len() + 1;
            calls
        });
        let mut scopes = Vec::new();
        for entry in calls_at(calls, at)?.into_iter().chain([function]) {
            scopes.push(Scope { function: self.declaration(Rc::clone(&unit), entry), source });
            source = call_line(unit.unit_ref(&self.sections), &unit.entry(entry).ok()?);
        }
        Some(scopes)
    }

    /// An entry states only what differs from the one that it refers to.
    fn declaration(&mut self, mut unit: Rc<DwarfUnit>, mut at: UnitOffset) -> Option<Declaration> {
        let (mut declaration, mut file, mut line) = (Declaration::default(), None, None);
        for _ in 0..MAX_REFERENCES {
            let (entry, reader) = (unit.entry(at).ok()?, unit.unit_ref(&self.sections));
            let text = |name| {
                let text = reader.attr_string(entry.attr_value(name)?).ok()?;
                Some(text.to_string_lossy().ok()?.into_owned())
            };
            let linkage_names = [gimli::DW_AT_linkage_name, gimli::DW_AT_MIPS_linkage_name];
            declaration.name = declaration.name.or_else(|| text(gimli::DW_AT_name));
            declaration.linkage_name =
                declaration.linkage_name.or_else(|| linkage_names.into_iter().find_map(text));
            declaration.is_external |=
                matches!(entry.attr_value(gimli::DW_AT_external), Some(AttributeValue::Flag(true)));
            file = file.or_else(|| file_path(reader, number(&entry, gimli::DW_AT_decl_file)?));
            line = line.or_else(|| number(&entry, gimli::DW_AT_decl_line));
            let references = [gimli::DW_AT_abstract_origin, gimli::DW_AT_specification];
            match references.into_iter().find_map(|name| entry.attr_value(name)) {
                Some(AttributeValue::UnitRef(next)) => at = next,
                Some(AttributeValue::DebugInfoRef(next)) => {
                    let before =
                        &self.starts[..self.starts.partition_point(|start| *start <= next)];
                    unit = self.unit(*before.last()?)?;
                    at = next.to_unit_offset(&unit.header)?;
                }
                _ => {
                    declaration.source = class_line(reader, &entry);
                    break;
                }
            }
        }
        let stated = file.zip(line).and_then(|(file, line)| SourceLine::new(file, line));
        declaration.source = stated.or(declaration.source);
        Some(declaration)
    }

    fn unit(&mut self, start: DebugInfoOffset) -> Option<Rc<DwarfUnit>> {
        if !self.cache.units.contains_key(&start) {
            let unit = self.sections.unit(self.sections.unit_header(start).ok()?).ok()?;
            self.cache.units.insert(start, unit.into());
            self.cache.entries += UNIT_ENTRIES;
        }
        self.cache.units.get(&start).cloned()
    }
}

/// A unit that states none is taken to hold what its line table covers.
fn unit_ranges(unit: UnitRef, code: &LiveCode) -> Vec<Range<ElfAddr>> {
    let root = unit.header.root_offset();
    let is_silent = unit.entry(root).is_ok_and(|entry| {
        entry.tag() == gimli::DW_TAG_compile_unit
            && ![gimli::DW_AT_ranges, gimli::DW_AT_high_pc].iter().any(|name| entry.has_attr(*name))
    });
    match is_silent {
        true => Lines::read(unit, code).sequences.into_ranges().collect(),
        false => functions::ranges(unit, root, code).collect(),
    }
}

type DwarfEntry = gimli::DebuggingInformationEntry<DwarfSection>;

fn number(entry: &DwarfEntry, name: gimli::DwAt) -> Option<u64> {
    match entry.attr_value(name)? {
        AttributeValue::FileIndex(number) => Some(number),
        other => other.udata_value(),
    }
}

/// Where an inlined call stands in its caller.
fn call_line(unit: UnitRef, call: &DwarfEntry) -> Option<SourceLine> {
    let file = file_path(unit, number(call, gimli::DW_AT_call_file)?)?;
    SourceLine::new(file, number(call, gimli::DW_AT_call_line)?)
}

/// Where the class of a method is defined. GCC says no more of where a lambda is.
fn class_line(unit: UnitRef, method: &DwarfEntry) -> Option<SourceLine> {
    let follow = |entry: &DwarfEntry, name| match entry.attr_value(name)? {
        AttributeValue::UnitRef(next) => unit.entry(next).ok(),
        _ => None,
    };
    let this = follow(method, gimli::DW_AT_object_pointer);
    let mut types =
        std::iter::successors(this, |entry| follow(entry, gimli::DW_AT_type)).take(MAX_REFERENCES);
    let class = types.find(|entry| entry.has_attr(gimli::DW_AT_decl_line))?;
    let file = file_path(unit, number(&class, gimli::DW_AT_decl_file)?)?;
    SourceLine::new(file, number(&class, gimli::DW_AT_decl_line)?)
}
