//! The files that a recording's samples name.

use std::hash::RandomState;
use std::sync::Arc;

use indexmap::IndexSet;
use sgxprof_core::file::MissingFile;

/// The path by which the program knows a file, or the reason why a sample has none.
pub type FileName = Result<Arc<str>, MissingFile>;

/// Stands for one of an event's [`FileNames`]. The default stands for none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FileId(u32);

/// The target chooses the names, so they get the standard hasher.
#[derive(Debug, Default)]
pub struct FileNames(IndexSet<FileName, RandomState>);

impl FileNames {
    pub fn add(&mut self, name: FileName) -> FileId {
        FileId(self.0.insert_full(name).0 as u32 + 1)
    }

    pub fn get(&self, id: FileId) -> Option<&FileName> {
        self.0.get_index((id.0 as usize).checked_sub(1)?)
    }
}
