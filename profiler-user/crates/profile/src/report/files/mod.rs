//! The time that Gramine spends hashing, encrypting and moving each file.
//!
//! The recorder names a sample's file. What was being done to it follows from the stack.

#[cfg(test)]
mod tests;
mod work;

use std::collections::BTreeMap;

use sgxprof_core::event::Event;
use sgxprof_core::file::MissingFile;

pub use self::work::{FileKind, FileWork};
use self::work::{Role, role_of, work_of};
use crate::model::{Cell, FileName, Profile, StackId, Weight};

/// The samples of one stack that worked on one file, or may have.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FileSamples {
    pub stack: StackId,
    pub file: FileName,
    /// It is absent if the stack does not show whether they worked on a file at all.
    pub work: Option<(FileKind, FileWork)>,
    pub weight: Weight,
}

/// All samples of one file, or all that lack a name for one reason.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FileTime {
    pub file: FileName,
    /// It is absent if no stack has shown work on a file.
    pub kind: Option<FileKind>,
    pub total: Weight,
    pub hashing: Weight,
    pub encrypting: Weight,
    pub moving: Weight,
}

/// Tells which file a profile's cells are about.
pub struct Files<'a> {
    profile: &'a Profile,
    /// That of each function.
    roles: Vec<Role>,
}

impl<'a> Files<'a> {
    pub fn new(profile: &'a Profile) -> Self {
        Self { profile, roles: profile.stacks.functions().iter().map(role_of).collect() }
    }

    /// Returns `None` if the cell, which is one of `event`, is known to be about no file.
    pub fn of(&self, event: Event, cell: &Cell) -> Option<FileSamples> {
        let Cell { stack, weight, .. } = *cell;
        let shown = work_of(self.profile.stacks.calls(stack).map(|it| self.roles[it.index()]));
        let concluded = || Some(Err(shown?.err().unwrap_or(MissingFile::NotRecorded)));
        let file =
            self.profile.events.get(&event)?.files.get(cell.file).cloned().or_else(concluded)?;
        Some(FileSamples { stack, file, work: shown.and_then(Result::ok), weight })
    }
}

/// The name of a file's row in a table.
pub fn row_name(file: &FileName) -> &str {
    file.as_deref().unwrap_or_else(|why| why.row_name())
}

/// Samples that are known to be about no file are left out.
pub fn file_samples(profile: &Profile, event: Event) -> Vec<FileSamples> {
    let (files, recorded) = (Files::new(profile), profile.events.get(&event));
    recorded.iter().flat_map(|it| &it.cells).filter_map(|cell| files.of(event, cell)).collect()
}

/// Adds the samples up by file. The largest comes first.
pub fn file_times(samples: impl IntoIterator<Item = FileSamples>) -> Vec<FileTime> {
    let mut files = BTreeMap::new();
    for FileSamples { file, work, weight, .. } in samples {
        let time = files.entry(file).or_insert_with_key(|file| {
            let (kind, total, hashing, encrypting, moving) = Default::default();
            FileTime { file: file.clone(), kind, total, hashing, encrypting, moving }
        });
        time.total += weight;
        time.kind = time.kind.max(work.map(|(kind, _)| kind));
        match work {
            Some((_, FileWork::Hashing)) => time.hashing += weight,
            Some((_, FileWork::Encrypting)) => time.encrypting += weight,
            Some((_, FileWork::Moving)) => time.moving += weight,
            None => {}
        }
    }
    let mut times = Vec::from_iter(files.into_values());
    times.sort_by_key(|time| std::cmp::Reverse(time.total.value));
    times
}
