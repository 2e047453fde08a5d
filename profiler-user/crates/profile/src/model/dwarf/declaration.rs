//! What the entries say of a function: its names, and where it is defined and called.

use std::rc::Rc;

use gimli::{AttributeValue, Reader, UnitOffset};

use super::lines::file_path;
use super::units::{Unit, UnitGroup, Units};
use crate::debug_info::DwarfSection;
use crate::model::SourceLine;

/// An inlined call refers to its function, and that may refer to a declaration.
const MAX_REFERENCES: usize = 16;

type DwarfEntry = gimli::DebuggingInformationEntry<DwarfSection>;

#[derive(Debug, Default)]
pub struct Declaration {
    pub name: Option<String>,
    /// The mangled name. C has none, and GCC gives a C++ function none unless it is external.
    pub linkage_name: Option<String>,
    pub source: Option<SourceLine>,
    /// Whether other units can call it.
    pub is_external: bool,
}

/// Follows references between entries, also into other units and files.
pub struct Declarations<'a> {
    pub units: &'a mut Units,
    pub shared: Option<&'a Rc<UnitGroup>>,
}

impl Declarations<'_> {
    /// An entry states only what differs from the one that it refers to.
    pub fn of(&mut self, mut unit: Rc<Unit>, mut at: UnitOffset) -> Option<Declaration> {
        let (mut declaration, mut file, mut line) = (Declaration::default(), None, None);
        for _ in 0..MAX_REFERENCES {
            let entry = unit.entries().entry(at).ok()?;
            let text = |name| {
                let text = unit.entries().attr_string(entry.attr_value(name)?).ok()?;
                Some(text.to_string_lossy().ok()?.into_owned())
            };
            let linkage_names = [gimli::DW_AT_linkage_name, gimli::DW_AT_MIPS_linkage_name];
            declaration.name = declaration.name.or_else(|| text(gimli::DW_AT_name));
            declaration.linkage_name =
                declaration.linkage_name.or_else(|| linkage_names.into_iter().find_map(text));
            declaration.is_external |=
                matches!(entry.attr_value(gimli::DW_AT_external), Some(AttributeValue::Flag(true)));
            file =
                file.or_else(|| file_path(unit.lines(), number(&entry, gimli::DW_AT_decl_file)?));
            line = line.or_else(|| number(&entry, gimli::DW_AT_decl_line));
            let references = [gimli::DW_AT_abstract_origin, gimli::DW_AT_specification];
            let Some(next) = references.into_iter().find_map(|name| entry.attr_value(name)) else {
                declaration.source = self.class_line(&unit, entry);
                break;
            };
            (unit, at) = self.units.follow(&unit, &next, self.shared)?;
        }
        let stated = file.zip(line).and_then(|(file, line)| SourceLine::new(file, line));
        declaration.source = stated.or(declaration.source);
        Some(declaration)
    }

    /// Where the class of a method is defined. GCC says no more of where a lambda is.
    fn class_line(&mut self, unit: &Rc<Unit>, method: DwarfEntry) -> Option<SourceLine> {
        let (mut unit, mut entry, mut link) =
            (Rc::clone(unit), method, gimli::DW_AT_object_pointer);
        for _ in 0..MAX_REFERENCES {
            let (next, at) = self.units.follow(&unit, &entry.attr_value(link)?, self.shared)?;
            (entry, link) = (next.entries().entry(at).ok()?, gimli::DW_AT_type);
            unit = next;
            if entry.has_attr(gimli::DW_AT_decl_line) {
                return place(&unit, &entry, [gimli::DW_AT_decl_file, gimli::DW_AT_decl_line]);
            }
        }
        None
    }
}

/// Where an inlined call stands in its caller.
pub fn call_line(unit: &Unit, call: &DwarfEntry) -> Option<SourceLine> {
    place(unit, call, [gimli::DW_AT_call_file, gimli::DW_AT_call_line])
}

fn place(unit: &Unit, entry: &DwarfEntry, [file, line]: [gimli::DwAt; 2]) -> Option<SourceLine> {
    SourceLine::new(file_path(unit.lines(), number(entry, file)?)?, number(entry, line)?)
}

fn number(entry: &DwarfEntry, name: gimli::DwAt) -> Option<u64> {
    match entry.attr_value(name)? {
        AttributeValue::FileIndex(number) => Some(number),
        other => other.udata_value(),
    }
}
