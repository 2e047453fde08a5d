//! Completes, packs and deletes the files of a series, on a thread that holds up no sample.

use std::collections::VecDeque;
use std::fs::File;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use sgxprof_core::text::{counted, printable, size};
use sgxprof_os::sudo::InvokingUser;
use sgxprof_os::terminal;
use sgxprof_profile::pack;
use sgxprof_profile::pack::Pack;
use sgxprof_profile::perf_data::{Finished, Machine, Stored, Writer};

use super::folder::{Folder, Made};
use super::{FileFacts, Files};

/// The most files that are remembered for the summary, if none is to be deleted.
const MAX_LISTED: usize = 10_000;

/// A file that has all its samples.
pub struct Full {
    pub writer: Writer,
    pub file: File,
    pub made: Made,
    /// Of the names that it needs.
    pub stored: Option<Stored>,
}

struct Kept {
    made: Made,
    /// Its path, if somebody moved or deleted it while it was open. Then it is not ours to delete.
    displaced: Option<PathBuf>,
    pack: Option<Made>,
    bytes: u64,
    samples: u64,
}

pub struct Closer {
    folder: Arc<Folder>,
    machine: Machine,
    most: Option<NonZeroUsize>,
    /// For whom to pack.
    packs_for: Option<InvokingUser>,
    kept: VecDeque<Kept>,
    files: Files,
}

impl Closer {
    pub fn new(
        folder: Arc<Folder>,
        machine: Machine,
        most: Option<NonZeroUsize>,
        packs_for: Option<InvokingUser>,
    ) -> Self {
        Self { folder, machine, most, packs_for, kept: VecDeque::new(), files: Files::default() }
    }

    pub fn run(mut self, full: impl IntoIterator<Item = Full>) -> Result<Files> {
        full.into_iter().try_for_each(|it| self.close(it))?;
        let Self { folder, kept, files, .. } = self;
        let path = |made: &Made| folder.path_of(&made.name).to_string_lossy().into_owned();
        let facts = |kept: &Kept| FileFacts {
            path: kept
                .displaced
                .as_ref()
                .map_or_else(|| path(&kept.made), |it| it.display().to_string()),
            bytes: kept.bytes,
            samples: kept.samples,
            pack: kept.pack.as_ref().filter(|it| folder.holds(it)).map(path),
        };
        let is_there = |kept: &&Kept| {
            kept.displaced.as_ref().map_or_else(|| folder.holds(&kept.made), |it| it.exists())
        };
        let kept = kept.iter().filter(is_there).map(facts).collect();
        Ok(Files { kept, ..files })
    }

    fn close(&mut self, Full { writer, mut file, mut made, stored }: Full) -> Result<()> {
        let (samples, path) = (writer.samples(), self.folder.path_of(&made.name));
        let before = self.files.bytes;
        let finished = self.files.count(writer, &self.machine);
        let finished = finished.with_context(|| path.display().to_string())?;
        let bytes = self.files.bytes - before;
        stored.into_iter().for_each(Stored::wait);
        finished.iter().for_each(Finished::trim);
        let mut displaced = None;
        if !self.folder.holds(&made) {
            made.name.set_extension("");
            let path = self.folder.path_of(&made.name);
            let now = self.folder.user.find_again(&file, &path)?;
            now.iter().for_each(|it| self.files.note(it.notice.clone()));
            displaced = Some(now.map_or(path, |it| it.path));
        } else if finished.is_some() {
            let named = self.folder.finish(&mut made);
            self.note(named.with_context(|| format!("Cannot rename {}", path.display())));
        }

        let path = displaced.clone().unwrap_or_else(|| self.folder.path_of(&made.name));
        let pack = self.pack(&mut file, &made);
        let pack = self.note(pack.with_context(|| format!("Cannot pack {}", path.display())));
        self.kept.push_back(Kept { made, displaced, pack: pack.flatten(), bytes, samples });
        self.drop_oldest();
        let (samples, path) = (counted(samples, "sample"), printable(&path.to_string_lossy()));
        terminal::say(format!("Closed {path}: {samples} ({})", size(bytes)));
        Ok(())
    }

    fn pack(&mut self, recording: &mut File, of: &Made) -> Result<Option<Made>> {
        let Some(user) = &self.packs_for else { return Ok(None) };
        let name = pack::default_path(&of.name);
        let (file, mut made) = self.folder.create(&name)?;
        let pack = Pack::of_open(recording, &file, &self.folder.path_of(&name), user)
            .and_then(|pack| self.folder.finish(&mut made).map(|()| pack))
            // The error that led here is the one to report.
            .inspect_err(|_| drop(self.folder.remove(&made)))?;
        self.files.last_pack = Some(pack.text());
        Ok(Some(made))
    }

    fn drop_oldest(&mut self) {
        let is_over = self.kept.len() > self.most.map_or(MAX_LISTED, NonZeroUsize::get);
        let oldest = self.kept.pop_front_if(|_| is_over).filter(|_| self.most.is_some());
        let oldest = oldest.filter(|it| it.displaced.is_none());
        for made in oldest.into_iter().flat_map(|it| it.pack.into_iter().chain([it.made])) {
            let (removed, path) = (self.folder.remove(&made), self.folder.path_of(&made.name));
            self.note(removed.with_context(|| format!("Cannot delete {}", path.display())));
        }
    }

    /// Reports a failure that is no reason to end a long recording.
    fn note<T>(&mut self, result: Result<T>) -> Option<T> {
        result.map_err(|error| self.files.note(format!("{error:#}."))).ok()
    }
}
