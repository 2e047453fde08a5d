//! The files that a recording's samples name.

use std::collections::HashMap;
use std::sync::Arc;

use sgxprof_core::file::MissingFile;

use super::{StackId, Weight};

/// The path by which the program knows a file, or the reason why a sample has none.
pub type FileName = Result<Arc<str>, MissingFile>;

/// The samples of one stack that worked on one file. They are a part of that stack's cells.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FileCell {
    pub stack: StackId,
    pub file: FileName,
    pub weight: Weight,
}

/// The target chooses the names, so they get the standard hasher.
#[derive(Default)]
pub(super) struct FileSums(HashMap<(StackId, FileName), Weight>);

impl FileSums {
    pub fn add(&mut self, stack: StackId, file: FileName, weight: Weight) {
        *self.0.entry((stack, file)).or_default() += weight;
    }

    /// The cells are sorted by stack and file.
    pub fn finish(self) -> Vec<FileCell> {
        let cell = |((stack, file), weight)| FileCell { stack, file, weight };
        let mut cells = Vec::from_iter(self.0.into_iter().map(cell));
        cells.sort_unstable_by(|a, b| (a.stack, &a.file).cmp(&(b.stack, &b.file)));
        cells
    }
}
