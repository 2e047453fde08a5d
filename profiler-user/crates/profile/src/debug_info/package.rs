//! A `.dwp` file, in which each section joins those of many `.dwo` files. An index says which
//! stretch of it belongs to a unit.

use std::collections::HashMap;
use std::fs::File;

use anyhow::Result;
use gimli::{DebugCuIndex, DwoId, Reader, SectionId, UnitIndex};

use super::{DwarfFile, DwarfSection, DwarfSections};

pub struct Package {
    pub file: DwarfFile,
    index: UnitIndex<DwarfSection>,
    sections: HashMap<SectionId, DwarfSection>,
}

impl Package {
    pub fn read(file: &File) -> Result<Self> {
        let (file, mut sections) = (DwarfFile::new(file)?, HashMap::new());
        let index = DebugCuIndex::from(file.section(".debug_cu_index")?).index()?;
        gimli::Dwarf::load(|id| {
            file.split_section(id).map(|read| drop(sections.insert(id, read)))
        })?;
        Ok(Self { file, index, sections })
    }

    pub fn has(&self, id: DwoId) -> bool {
        self.index.find(id.0).is_some()
    }

    /// What the unit's `.dwo` file held. `main` is the DWARF of the image.
    pub fn sections_of(&self, id: DwoId, main: &DwarfSections) -> Option<DwarfSections> {
        let stretches = self.index.sections(self.index.find(id.0)?).ok()?;
        let part = |id: SectionId| {
            let mut section = self.sections.get(&id).ok_or(gimli::Error::Io)?.clone();
            let stretch = stretches.clone().find(|stretch| stretch.section.section_id() == id);
            // The sections that we do not need are empty.
            if let Some(stretch) = stretch.filter(|_| !section.is_empty()) {
                section.skip(stretch.offset as usize)?;
                section.truncate(stretch.size as usize)?;
            }
            gimli::Result::Ok(section)
        };
        let mut sections = gimli::Dwarf::load(part).ok()?;
        sections.make_dwo(main);
        Some(sections)
    }
}
