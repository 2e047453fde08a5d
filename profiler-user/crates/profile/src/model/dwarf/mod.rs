//! Source lines and inlined functions.
//!
//! DWARF describes an image in compilation units. Each has a line table, and a tree of entries in
//! which a function holds the calls that were inlined into it. Only the units that samples fall
//! into are read, and only what describes code that the linker has kept.

mod declaration;
mod functions;
mod lines;
mod ranges;
mod units;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result};
use gimli::{DebugInfoOffset, UnitOffset};
use rustc_hash::FxHashMap;
use sgxprof_core::addr::ElfAddr;
use sgxprof_core::text::counted;

pub use self::declaration::Declaration;
use self::declaration::{Declarations, call_line};
use self::functions::{InlinedCalls, calls_at, inlined_calls};
use self::lines::{Lines, file_path};
use self::ranges::{LiveCode, RangeMap};
use self::units::{Unit, UnitGroup, Units};
use super::SourceLine;
use crate::debug_info::{DwarfFile, DwarfSection, PartSearch, SharedLink, SplitFiles, SplitLink};

/// The most rows or ranges in one table, and in all that are kept of an image.
const MAX_ENTRIES: usize = 1 << 23;
/// About what each of them takes.
const ENTRY_BYTES: usize = 32;
/// What a unit's header and abbreviations count as, in such entries.
const UNIT_ENTRIES: usize = 2000;
/// Several units claim an address where the linker has kept one of their copies of a function.
const MAX_CLAIMS: usize = 8;

type UnitRef<'a> = gimli::UnitRef<'a, DwarfSection>;

/// One of the functions that an address lies in.
#[derive(Debug, Default)]
pub struct Scope {
    pub function: Option<Declaration>,
    /// Where the address is in that function.
    pub source: Option<SourceLine>,
}

pub struct Dwarf {
    file: DwarfFile,
    main: Rc<UnitGroup>,
    /// The units that `dwz` has moved to another file, or a note on why they are missing.
    shared: Result<Option<Rc<UnitGroup>>, String>,
    split_files: SplitFiles,
    /// The `.dwo` files that samples have needed in vain, with the reason.
    missing: BTreeMap<PathBuf, String>,
    code: LiveCode,
    by_address: RangeMap<DebugInfoOffset>,
    cache: UnitCache,
}

/// What has been read of the units. It is dropped when it has grown too large.
#[derive(Default)]
struct UnitCache {
    units: Units,
    tables: FxHashMap<DebugInfoOffset, UnitTables>,
    calls: FxHashMap<(DebugInfoOffset, UnitOffset), InlinedCalls>,
    entries: usize,
}

struct UnitTables {
    /// It has the entries. That of a unit with split DWARF is in another file.
    unit: Rc<Unit>,
    functions: RangeMap<UnitOffset>,
    lines: Lines,
}

impl Dwarf {
    /// Returns `None` if the file has no DWARF. `search` finds the files that it refers to.
    pub fn read(file: &File, search: Option<&PartSearch>) -> Result<Option<Self>> {
        let file = DwarfFile::new(file)?;
        if !file.table.has_dwarf() {
            return Ok(None);
        }
        let mut sections = file.sections()?;
        let mut read_shared = |link: SharedLink| {
            let mut read = || {
                let found = search.context("was not found")?.shared(&link)?;
                let group = found.sections().and_then(UnitGroup::new).context("cannot be read")?;
                sections.sup = Some(Arc::clone(&group.sections));
                anyhow::Ok(group)
            };
            read().map_err(|why| format!("{} (build id {}) {why:#}", link.path.display(), link.id))
        };
        let shared = SharedLink::of(&file)?.map(&mut read_shared).transpose();
        let (main, code, mut claims) =
            (UnitGroup::new(sections)?, LiveCode::of(&file.table), Vec::new());
        for &start in &main.starts {
            if let Some(unit) = (claims.len() < MAX_ENTRIES).then(|| main.read(start)).flatten() {
                let ranges = unit_ranges(unit.unit_ref(&main.sections), &code);
                claims.extend(ranges.into_iter().map(|range| (range, start)));
            }
        }
        let (by_address, (split_files, missing, cache)) =
            (RangeMap::new(claims), Default::default());
        Ok(Some(Self { file, main, shared, split_files, missing, code, by_address, cache }))
    }

    /// Whether the file was written to after it was opened, so that later lookups gave nothing.
    pub fn has_changed(&self) -> bool {
        self.file.has_changed()
    }

    /// Says which other files the DWARF of `image` has needed in vain.
    pub fn notes(&self, image: &str) -> impl Iterator<Item = String> {
        let shared = self.shared.as_ref().err().map(|why| {
            format!(
                "{image} lacks inlined functions, since a part of its DWARF is in another file: \
                 {why}. Install the package with that file, or name it with --image."
            )
        });
        let split = self.missing.first_key_value().map(|(path, why)| {
            let others = match self.missing.len() - 1 {
                0 => String::new(),
                more => format!(", like {}", counted(more as u64, "other file")),
            };
            format!(
                "{image} lacks inlined functions, since it has split DWARF: {} {why}{others}. \
                 Name its .dwp file or the folder of its .dwo files with --image.",
                path.display()
            )
        });
        shared.into_iter().chain(split)
    }

    /// Returns the functions from the innermost to the one that was not inlined. Damaged entries give nothing.
    /// `bounds` are those of the function at that address, by the image's symbols and unwind rules.
    pub fn scopes(
        &mut self,
        at: ElfAddr,
        bounds: &[Range<ElfAddr>],
        search: Option<&PartSearch>,
    ) -> Vec<Scope> {
        if self.cache.entries + self.cache.units.len() * UNIT_ENTRIES > MAX_ENTRIES {
            self.cache = UnitCache::default();
        }
        let claims = Vec::from_iter(self.by_address.at(at).take(MAX_CLAIMS).map(|claim| claim.1));
        let mut lines_only = None;
        for unit in claims {
            let scopes =
                self.read_tables(unit, search).and_then(|()| self.scopes_in(unit, at, bounds));
            match scopes.filter(|_| !self.has_changed()) {
                Some(scopes) if scopes.iter().any(|scope| scope.function.is_some()) => {
                    return scopes;
                }
                other => lines_only = lines_only.or(other),
            }
        }
        lines_only.unwrap_or_default()
    }

    fn read_tables(&mut self, start: DebugInfoOffset, search: Option<&PartSearch>) -> Option<()> {
        if !self.cache.tables.contains_key(&start) {
            let unit = self.cache.units.get(&self.main, start)?;
            let unit = self.split_unit(&unit, search).unwrap_or(unit);
            let functions = functions::functions(unit.entries(), &self.code);
            let lines = Lines::read(unit.lines(), &self.code);
            self.cache.entries += functions.len() + lines.rows;
            self.cache.tables.insert(start, UnitTables { unit, functions, lines });
        }
        Some(())
    }

    fn split_unit(&mut self, skeleton: &Rc<Unit>, search: Option<&PartSearch>) -> Option<Rc<Unit>> {
        let link = SplitLink::of(skeleton.entries())?;
        let mut read = || {
            let search = search.context("was not found")?;
            let found = search.split(&link, &self.main.sections, &self.split_files)?;
            let bytes = found.own_file.as_ref().map_or(0, DwarfFile::unpacked_bytes);
            self.cache.entries += UNIT_ENTRIES + bytes / ENTRY_BYTES;
            Unit::split(skeleton, found).context("cannot be read")
        };
        let path = link.folder.join(&link.name);
        read().map_err(|why| self.missing.insert(path, format!("{why:#}"))).ok()
    }

    fn scopes_in(
        &mut self,
        start: DebugInfoOffset,
        at: ElfAddr,
        bounds: &[Range<ElfAddr>],
    ) -> Option<Vec<Scope>> {
        let UnitCache { units, tables, calls, entries } = &mut self.cache;
        let UnitTables { unit, functions, lines } = tables.get(&start)?;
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
            row.and_then(|row| SourceLine::new(file_path(unit.lines(), row.file)?, row.line));
        let Some(&(_, function)) = function else {
            let is_unclaimed = functions.at(at).next().is_none();
            return (is_unclaimed && source.is_some())
                .then(|| vec![Scope { function: None, source }]);
        };
        let calls = calls.entry((start, function)).or_insert_with(|| {
            let calls = inlined_calls(unit.entries(), function, &self.code);
            *entries += calls.len() + 1;
            calls
        });
        let shared = self.shared.as_ref().ok().and_then(Option::as_ref);
        let (mut declarations, mut scopes) = (Declarations { units, shared }, Vec::new());
        for entry in calls_at(calls, at)?.into_iter().chain([function]) {
            let declared = declarations.of(Rc::clone(unit), entry);
            // Without its name, an inlined call's time is of more use in its caller.
            let has_name = |it: &Declaration| it.name.is_some() || it.linkage_name.is_some();
            if entry == function || self.shared.is_ok() || declared.as_ref().is_some_and(has_name) {
                scopes.push(Scope { function: declared, source });
            }
            source = call_line(unit, &unit.entries().entry(entry).ok()?);
        }
        Some(scopes)
    }
}

/// A unit that states none is taken to hold what its line table covers.
fn unit_ranges(unit: UnitRef, code: &LiveCode) -> Vec<Range<ElfAddr>> {
    let root = unit.header.root_offset();
    let is_silent = unit.entry(root).is_ok_and(|entry| {
        [gimli::DW_TAG_compile_unit, gimli::DW_TAG_skeleton_unit].contains(&entry.tag())
            && ![gimli::DW_AT_ranges, gimli::DW_AT_high_pc].iter().any(|name| entry.has_attr(*name))
    });
    match is_silent {
        true => Lines::read(unit, code).sequences.into_ranges().collect(),
        false => functions::ranges(unit, root, code).collect(),
    }
}
