//! The units of an image's DWARF, in whichever file each of them lies.

use std::collections::hash_map::Entry;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::Result;
use gimli::{AttributeValue, DebugInfoOffset, UnitOffset};
use rustc_hash::FxHashMap;

use super::{MAX_ENTRIES, UnitRef};
use crate::debug_info::{DwarfSection, DwarfSections, DwarfUnit, SplitUnit};

/// Units that refer to each other's entries by their offsets in one section.
pub struct UnitGroup {
    pub sections: Arc<DwarfSections>,
    /// Where each unit starts, in rising order.
    pub starts: Vec<DebugInfoOffset>,
}

impl UnitGroup {
    pub fn new(sections: DwarfSections) -> Result<Rc<Self>> {
        let (mut headers, mut starts) = (sections.units(), Vec::new());
        while let Some(header) = headers.next()?.filter(|_| starts.len() < MAX_ENTRIES) {
            starts.extend(header.debug_info_offset());
        }
        Ok(Rc::new(Self { sections: sections.into(), starts }))
    }

    pub fn read(&self, start: DebugInfoOffset) -> Option<DwarfUnit> {
        self.sections.unit(self.sections.unit_header(start).ok()?).ok()
    }
}

pub struct Unit {
    group: Rc<UnitGroup>,
    unit: DwarfUnit,
    /// The unit that a split one has left in the image, which has its lines and its files.
    skeleton: Option<Rc<Unit>>,
}

impl Unit {
    pub fn split(skeleton: &Rc<Self>, found: SplitUnit) -> Result<Rc<Self>> {
        let SplitUnit { sections, mut unit, .. } = found;
        unit.copy_relocated_attributes(&skeleton.unit);
        let (group, skeleton) = (UnitGroup::new(sections)?, Some(Rc::clone(skeleton)));
        Ok(Rc::new(Self { group, unit, skeleton }))
    }

    pub fn entries(&self) -> UnitRef<'_> {
        self.unit.unit_ref(&self.group.sections)
    }

    /// The unit with the line table to which its entries refer.
    pub fn lines(&self) -> UnitRef<'_> {
        self.skeleton.as_deref().unwrap_or(self).entries()
    }
}

/// The units that have been read, by their group and their start. Each keeps its group alive, so
/// the group's address is its own.
#[derive(Default)]
pub struct Units(FxHashMap<(*const UnitGroup, DebugInfoOffset), Rc<Unit>>);

impl Units {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn get(&mut self, group: &Rc<UnitGroup>, start: DebugInfoOffset) -> Option<Rc<Unit>> {
        Some(Rc::clone(match self.0.entry((Rc::as_ptr(group), start)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                let (group, unit) = (Rc::clone(group), group.read(start)?);
                place.insert(Unit { group, unit, skeleton: None }.into())
            }
        }))
    }

    /// The entry to which one in `from` refers. `shared` are the units of the file that `dwz` made.
    pub fn follow(
        &mut self,
        from: &Rc<Unit>,
        reference: &AttributeValue<DwarfSection>,
        shared: Option<&Rc<UnitGroup>>,
    ) -> Option<(Rc<Unit>, UnitOffset)> {
        let (group, at) = match *reference {
            AttributeValue::UnitRef(at) => return Some((Rc::clone(from), at)),
            AttributeValue::DebugInfoRef(at) => (&from.group, at),
            AttributeValue::DebugInfoRefSup(at) => (shared?, at),
            _ => return None,
        };
        let start = *group.starts[..group.starts.partition_point(|start| *start <= at)].last()?;
        let is_own =
            Rc::ptr_eq(group, &from.group) && from.unit.header.debug_info_offset() == Some(start);
        let unit = if is_own { Rc::clone(from) } else { self.get(group, start)? };
        let at = at.to_unit_offset(&unit.unit.header)?;
        Some((unit, at))
    }
}
