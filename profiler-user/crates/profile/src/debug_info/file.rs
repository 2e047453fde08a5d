//! An ELF file with DWARF, which need not be a program or a library.

use std::cell::Cell;
use std::fs::File;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use gimli::SectionId;
use sgxprof_core::image::{BuildId, DebugSection, Headers, Sections};
use sgxprof_os::image_file::DiskFile;
use sgxprof_os::target_fs::len_unless_sparse;

use super::section::{DwarfSection, WatchedFile};

pub type DwarfSections = gimli::Dwarf<DwarfSection>;
pub type DwarfUnit = gimli::Unit<DwarfSection>;

/// The sections that lines and inlined functions come from.
const NEEDED: [SectionId; 9] = [
    SectionId::DebugAbbrev,
    SectionId::DebugAddr,
    SectionId::DebugInfo,
    SectionId::DebugLine,
    SectionId::DebugLineStr,
    SectionId::DebugRanges,
    SectionId::DebugRngLists,
    SectionId::DebugStr,
    SectionId::DebugStrOffsets,
];

/// No file makes us unpack more, however many sections it has.
const MAX_UNPACKED_BYTES: usize = 4 << 30;

pub struct DwarfFile {
    watched: Rc<WatchedFile>,
    pub table: Sections,
    unpacked_bytes: Cell<usize>,
}

impl DwarfFile {
    pub fn new(file: &File) -> Result<Self> {
        let watched = Rc::new(WatchedFile::new(file)?);
        len_unless_sparse(file)?;
        let table = Headers::of_any_file(&DiskFile(file))?.sections(&DiskFile(file))?;
        Ok(Self { watched, table, unpacked_bytes: Cell::new(0) })
    }

    pub fn file(&self) -> &File {
        &self.watched.file
    }

    /// Whether the file was written to after it was opened, so that later reads gave nothing.
    pub fn has_changed(&self) -> bool {
        self.watched.has_changed()
    }

    /// The memory that its compressed sections have taken.
    pub fn unpacked_bytes(&self) -> usize {
        self.unpacked_bytes.get()
    }

    pub fn build_id(&self) -> Option<BuildId> {
        self.table.build_id(&DiskFile(self.file()))
    }

    /// An absent section is empty.
    pub fn section(&self, name: &'static str) -> Result<DwarfSection> {
        self.read(self.table.debug(name)).context(name)
    }

    pub(super) fn read(&self, section: Option<DebugSection>) -> Result<DwarfSection> {
        ensure!(self.unpacked_bytes() <= MAX_UNPACKED_BYTES, "it unpacks to over 4 GiB");
        let read = DwarfSection::new(&self.watched, section)?;
        if section.is_some_and(|section| section.is_compressed()) {
            self.unpacked_bytes.update(|bytes| bytes + gimli::Reader::len(&read));
        }
        Ok(read)
    }

    pub fn sections(&self) -> Result<DwarfSections> {
        gimli::Dwarf::load(|id| self.needed(id, Some(id.name())))
    }

    /// A section of a `.dwo` or `.dwp` file.
    pub(super) fn split_section(&self, id: SectionId) -> Result<DwarfSection> {
        self.needed(id, id.dwo_name())
    }

    fn needed(&self, id: SectionId, name: Option<&'static str>) -> Result<DwarfSection> {
        let name = name.filter(|_| NEEDED.contains(&id));
        name.map_or_else(|| self.read(None), |name| self.section(name))
    }
}
