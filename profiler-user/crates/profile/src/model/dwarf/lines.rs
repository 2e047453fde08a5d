//! The line table of one compilation unit.

use std::cmp::Reverse;
use std::path::PathBuf;
use std::sync::Arc;

use gimli::Reader;
use sgxprof_core::addr::ElfAddr;

use super::ranges::{LiveCode, RangeMap};
use super::{MAX_ENTRIES, UnitRef};

#[derive(Clone, Copy)]
pub struct LineRow {
    address: ElfAddr,
    pub file: u64,
    pub line: u64,
}

/// Runs of rows for contiguous code, without those of discarded code.
pub struct Lines {
    pub sequences: RangeMap<Box<[LineRow]>>,
    pub rows: usize,
}

impl Lines {
    /// A damaged table gives the sequences before the damage.
    pub fn read(unit: UnitRef, code: &LiveCode) -> Self {
        let (mut sequences, mut open, mut kept) = (Vec::new(), Vec::<LineRow>::new(), 0);
        let mut program = unit.line_program.clone().map(|program| program.rows());
        while let Some((_, row)) = program.as_mut().and_then(|rows| rows.next_row().ok()?)
            && kept + open.len() < MAX_ENTRIES
        {
            let address = ElfAddr(row.address());
            if row.end_sequence() {
                let rows = std::mem::take(&mut open);
                let live = rows.first().and_then(|first| code.live(first.address.0, address.0));
                if let Some(range) = live {
                    kept += rows.len();
                    sequences.push((range, rows.into()));
                }
                continue;
            }
            // Of several rows for one address, the last describes its instruction.
            open.pop_if(|last| last.address == address);
            let line = row.line().map_or(0, u64::from);
            open.push(LineRow { address, file: row.file_index(), line });
        }
        Self { sequences: RangeMap::new(sequences), rows: kept }
    }

    /// Where sequences overlap, the one counts that has a row at the `start` of the function.
    pub fn at(&self, at: ElfAddr, start: Option<ElfAddr>) -> Option<LineRow> {
        let fits =
            |rows: &[LineRow]| rows.binary_search_by_key(&start, |row| Some(row.address)).is_ok();
        let (_, rows) = self.sequences.at(at).min_by_key(|(_, rows)| Reverse(fits(rows)))?;
        rows[..rows.partition_point(|row| row.address <= at)].last().copied()
    }
}

/// The path of the file with this number in the unit's table.
pub fn file_path(unit: UnitRef, number: u64) -> Option<Arc<str>> {
    let header = unit.line_program.as_ref()?.header();
    let file = header.file(number).filter(|_| number > 0 || header.version() >= 5)?;
    // Folder 0 is that of the compilation, to which the others may be relative.
    let folder = file.directory(header).filter(|_| file.directory_index() > 0);
    let folder = folder.map(|name| unit.attr_string(name)).transpose().ok()?;
    let name = unit.attr_string(file.path_name()).ok()?;
    let mut path = PathBuf::new();
    // A unit that `dwz` has made may have it only in its table.
    let in_table = || unit.attr_string(header.directory(0)?).ok();
    for part in [unit.comp_dir.clone().or_else(in_table), folder, Some(name)].into_iter().flatten()
    {
        path.push(&*part.to_string_lossy().ok()?);
    }
    Some(path.to_string_lossy().into())
}
