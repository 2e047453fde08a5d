//! What DWARF says of the files that hold its other parts.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use gimli::{DwoId, Reader};
use sgxprof_core::image::BuildId;

use super::{DwarfFile, DwarfSection};

const MAX_PATH_BYTES: usize = 4096;

/// Names the file into which `dwz` has moved what several programs have in common.
pub struct SharedLink {
    /// If it is relative, it starts at the folder of the file that has the link.
    pub path: PathBuf,
    /// The shared file's build id, or the checksum in its `.debug_sup`.
    pub id: BuildId,
}

impl SharedLink {
    pub fn of(file: &DwarfFile) -> Result<Option<Self>> {
        let mut link = file.section(".gnu_debugaltlink")?;
        if link.is_empty() {
            let link = Self::in_debug_sup(file)?;
            return Ok(link.filter(|(_, is_shared)| !is_shared).map(|(link, _)| link));
        }
        let mut read = || Self::new(path(&link.read_null_terminated_slice().ok()?)?, &link);
        read().context(".gnu_debugaltlink is damaged").map(Some)
    }

    /// DWARF 5 has the section in both files. The flag says that this one is the shared file.
    fn in_debug_sup(file: &DwarfFile) -> Result<Option<(Self, bool)>> {
        let mut link = file.section(".debug_sup")?;
        if link.is_empty() {
            return Ok(None);
        }
        let mut read = || {
            let (_version, is_shared) = (link.read_u16().ok()?, link.read_u8().ok()? != 0);
            let path = path(&link.read_null_terminated_slice().ok()?)?;
            let len = link.read_uleb128().ok()?;
            Some((Self::new(path, &link.split(len as usize).ok()?)?, is_shared))
        };
        read().context(".debug_sup is damaged, or has no checksum").map(Some)
    }

    fn new(path: PathBuf, id: &DwarfSection) -> Option<Self> {
        let id = id.to_slice().ok().filter(|id| id.len() >= 2)?;
        Some(Self { path, id: BuildId::new(&id) })
    }

    pub fn leads_to(&self, file: &DwarfFile) -> bool {
        let is_same = |(own, is_shared): (Self, bool)| is_shared && own.id == self.id;
        file.build_id().as_ref() == Some(&self.id)
            || Self::in_debug_sup(file).is_ok_and(|own| own.is_some_and(is_same))
    }
}

/// Names the `.dwo` file with the entries of one unit.
pub struct SplitLink {
    pub id: DwoId,
    pub name: PathBuf,
    /// The folder in which the compiler ran.
    pub folder: PathBuf,
}

impl SplitLink {
    pub fn of(unit: gimli::UnitRef<DwarfSection>) -> Option<Self> {
        let id = unit.dwo_id?;
        let name = unit.dwo_name().ok().flatten();
        let name = name.and_then(|name| path(&unit.attr_string(name).ok()?)).unwrap_or_default();
        Some(Self { id, name, folder: unit.comp_dir.as_ref().and_then(path).unwrap_or_default() })
    }

    /// Whether any unit of the file can have such a link. This reads only the abbreviations, which
    /// are a small part of its DWARF.
    pub fn occurs_in(file: &DwarfFile) -> bool {
        let names = [gimli::DW_AT_dwo_name, gimli::DW_AT_GNU_dwo_name].map(|name| name.0.into());
        let search = |mut table: DwarfSection| -> gimli::Result<()> {
            loop {
                while table.read_uleb128()? == 0 {}
                let (_tag, _has_children) = (table.read_uleb128()?, table.read_u8()?);
                while let (name @ 1.., form) = (table.read_uleb128()?, table.read_uleb128()?) {
                    if names.contains(&name) {
                        return Ok(());
                    }
                    if form == u64::from(gimli::DW_FORM_implicit_const.0) {
                        table.skip_leb128()?;
                    }
                }
            }
        };
        file.table.debug(".debug_addr").is_some()
            && file.section(".debug_abbrev").is_ok_and(|table| search(table).is_ok())
    }
}

fn path(text: &DwarfSection) -> Option<PathBuf> {
    let bytes = Some(text).filter(|text| text.len() <= MAX_PATH_BYTES)?.to_slice().ok()?;
    Some(OsString::from_vec(bytes.into_owned()).into())
}
