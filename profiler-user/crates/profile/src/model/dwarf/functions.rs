//! The functions of one compilation unit, and those that were inlined into them.

use std::ops::Range;

use gimli::{Abbreviation, UnitOffset};
use sgxprof_core::addr::ElfAddr;

use super::ranges::{LiveCode, RangeMap};
use super::{MAX_ENTRIES, UnitRef};

/// Rust's iterators reach some tens.
const MAX_INLINED: usize = 256;

/// Each function that has code, by the place of its entry in the unit.
pub fn functions(unit: UnitRef, code: &LiveCode) -> RangeMap<UnitOffset> {
    let mut found = Vec::new();
    walk(unit, None, |entry, _, kind| {
        if kind.tag() == gimli::DW_TAG_subprogram && has_addresses(kind) {
            found.extend(ranges(unit, entry, code).map(|range| (range, entry)));
        }
        found.len() < MAX_ENTRIES
    });
    RangeMap::new(found)
}

/// The inlined calls in one function, each with the depth of its entry.
pub type InlinedCalls = RangeMap<(isize, UnitOffset)>;

pub fn inlined_calls(unit: UnitRef, function: UnitOffset, code: &LiveCode) -> InlinedCalls {
    // The depth of a function that is defined within this one, while the walk is in it.
    let (mut found, mut nested) = (Vec::new(), None);
    walk(unit, Some(function), |entry, depth, kind| {
        nested = nested.filter(|nested| depth > *nested);
        match kind.tag() {
            _ if entry == function || nested.is_some() => {}
            _ if depth <= 0 => return false,
            gimli::DW_TAG_subprogram => nested = Some(depth),
            gimli::DW_TAG_inlined_subroutine => {
                found.extend(ranges(unit, entry, code).map(|range| (range, (depth, entry))));
            }
            _ => {}
        }
        found.len() < MAX_ENTRIES
    });
    RangeMap::new(found)
}

/// Returns the calls from the innermost on, or `None` if they are too many to be real.
pub fn calls_at(calls: &InlinedCalls, at: ElfAddr) -> Option<Vec<UnitOffset>> {
    let mut calls = Vec::from_iter(calls.at(at).map(|(_, call)| *call));
    calls.sort_unstable();
    calls.dedup_by_key(|(depth, _)| *depth);
    (calls.len() < MAX_INLINED).then(|| calls.into_iter().rev().map(|call| call.1).collect())
}

/// The ranges of an entry that hold code which exists.
pub fn ranges(
    unit: UnitRef,
    entry: UnitOffset,
    code: &LiveCode,
) -> impl Iterator<Item = Range<ElfAddr>> {
    let mut all = unit.entry(entry).and_then(|entry| unit.die_ranges(&entry)).ok();
    let all = std::iter::from_fn(move || all.as_mut()?.next().ok()?);
    all.take(MAX_ENTRIES).filter_map(|range| code.live(range.begin, range.end))
}

fn has_addresses(kind: &Abbreviation) -> bool {
    let names = [gimli::DW_AT_low_pc, gimli::DW_AT_ranges];
    kind.attributes().iter().any(|attribute| names.contains(&attribute.name()))
}

/// Visits the entries from `first` on with their depth below it, until `visit` says no or one is damaged.
fn walk(
    unit: UnitRef,
    first: Option<UnitOffset>,
    mut visit: impl FnMut(UnitOffset, isize, &Abbreviation) -> bool,
) {
    let Ok(mut entries) = unit.entries_raw(first) else { return };
    while !entries.is_empty() {
        let (entry, depth) = (entries.next_offset(), entries.next_depth());
        let Ok(kind) = entries.read_abbreviation() else { return };
        if let Some(kind) = kind
            && !(visit(entry, depth, kind) && entries.skip_attributes(kind.attributes()).is_ok())
        {
            return;
        }
    }
}
