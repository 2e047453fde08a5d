//! The time that Gramine spends hashing, encrypting and moving each file.
//!
//! The recorder names a sample's file. What was being done to it follows from the stack.

#[cfg(test)]
mod tests;
mod work;

use std::collections::BTreeMap;

use sgxprof_core::event::Event;

pub use self::work::{FileKind, FileWork};
use self::work::{Role, role_of, work_of};
use crate::model::{FileName, Profile, StackId, Weight};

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

/// Samples that are known to be about no file are left out.
pub fn file_samples(profile: &Profile, event: Event) -> Vec<FileSamples> {
    let Some(recorded) = profile.events.get(&event) else { return Vec::new() };
    let roles: Vec<Role> = profile.stacks.functions().iter().map(role_of).collect();
    let (mut all, mut named) = (Vec::new(), recorded.files.iter().peekable());
    for cells in recorded.cells.chunk_by(|a, b| a.stack == b.stack) {
        let stack = cells[0].stack;
        let shown = work_of(profile.stacks.calls(stack).map(|function| roles[function.index()]));
        let mut rest: Weight = cells.iter().map(|cell| cell.weight).sum();
        while let Some(cell) = named.next_if(|cell| cell.stack == stack) {
            rest.samples = rest.samples.saturating_sub(cell.weight.samples);
            rest.value = rest.value.saturating_sub(cell.weight.value);
            let work = shown.and_then(Result::ok);
            all.push(FileSamples { stack, file: cell.file.clone(), work, weight: cell.weight });
        }
        if let Some(shown) = shown.filter(|_| rest.samples > 0) {
            let why = shown.err().unwrap_or(sgxprof_core::file::MissingFile::NotRecorded);
            all.push(FileSamples { stack, file: Err(why), work: shown.ok(), weight: rest });
        }
    }
    all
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
