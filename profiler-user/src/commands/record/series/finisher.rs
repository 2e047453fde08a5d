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
use sgxprof_profile::perf_data::{Machine, PendingStores, Writer};
use sgxprof_profile::schema::{Totals, WrittenFile};

use super::WrittenFiles;
use super::disk::is_out_of_space;
use super::folder::{CreatedFile, SeriesFolder};

/// The most files that are remembered for the summary, if none is to be deleted.
const MAX_LISTED: usize = 10_000;

/// A file that has all its samples.
pub struct EndedFile {
    pub writer: Writer,
    pub file: File,
    pub created: CreatedFile,
    /// It tells when the cache has the names that the file needs.
    pub names: Option<PendingStores>,
}

struct KeptFile {
    created: CreatedFile,
    /// It has a path here if somebody moved or deleted it while it was open. Then it is not ours to delete.
    displaced: Option<PathBuf>,
    pack: Option<CreatedFile>,
    bytes: u64,
    samples: u64,
}

pub struct FileFinisher {
    folder: Arc<SeriesFolder>,
    machine: Machine,
    most: Option<NonZeroUsize>,
    /// With `--pack`, this is the user who gets the packs.
    packs_for: Option<InvokingUser>,
    kept: VecDeque<KeptFile>,
    files: WrittenFiles,
}

impl FileFinisher {
    pub fn new(
        folder: Arc<SeriesFolder>,
        machine: Machine,
        most: Option<NonZeroUsize>,
        packs_for: Option<InvokingUser>,
    ) -> Self {
        Self {
            folder,
            machine,
            most,
            packs_for,
            kept: VecDeque::new(),
            files: WrittenFiles::default(),
        }
    }

    pub fn run(
        mut self,
        ended: impl IntoIterator<Item = (EndedFile, Totals)>,
    ) -> Result<WrittenFiles> {
        for (file, totals) in ended {
            self.close(file, &totals)?;
        }
        let Self { folder, kept, files, .. } = self;
        let path =
            |created: &CreatedFile| folder.path_of(&created.name).to_string_lossy().into_owned();
        let facts = |kept: &KeptFile| WrittenFile {
            path: kept
                .displaced
                .as_ref()
                .map_or_else(|| path(&kept.created), |path| path.display().to_string()),
            bytes: kept.bytes,
            samples: kept.samples,
            pack: kept.pack.as_ref().filter(|pack| folder.holds(pack)).map(path),
        };
        let is_there = |kept: &&KeptFile| {
            kept.displaced
                .as_ref()
                .map_or_else(|| folder.holds(&kept.created), |path| path.exists())
        };
        let kept = kept.iter().filter(is_there).map(facts).collect();
        Ok(WrittenFiles { kept, ..files })
    }

    fn close(&mut self, ended: EndedFile, totals: &Totals) -> Result<()> {
        let EndedFile { writer, mut file, mut created, names } = ended;
        let (samples, path) = (writer.samples(), self.folder.path_of(&created.name));
        let before = self.files.bytes;
        let finished = self.files.finish_file(writer, &self.machine);
        let mut finished = finished.with_context(|| path.display().to_string())?;
        match finished.as_mut().map(|finished| self.files.add_totals(finished, totals)) {
            Some(Err(error)) if is_out_of_space(&error) => self.files.disk_full = Some(error),
            added => added.unwrap_or(Ok(())).with_context(|| path.display().to_string())?,
        }
        let bytes = self.files.bytes - before;
        if let Some(names) = names {
            names.wait();
        }
        if let Some(finished) = &finished {
            finished.trim();
        }
        let mut displaced = None;
        if !self.folder.holds(&created) {
            created.name.set_extension("");
            let path = self.folder.path_of(&created.name);
            let now = self.folder.user.find_again(&file, &path)?;
            if let Some(now) = &now {
                self.files.note(now.notice.clone());
            }
            displaced = Some(now.map_or(path, |now| now.path));
        } else if finished.is_some() {
            let named = self.folder.finish(&mut created);
            self.note(named.with_context(|| format!("Cannot rename {}", path.display())));
        }

        let path = displaced.clone().unwrap_or_else(|| self.folder.path_of(&created.name));
        let pack = self.pack(&mut file, &created);
        let pack = self.note(pack.with_context(|| format!("Cannot pack {}", path.display())));
        self.kept.push_back(KeptFile { created, displaced, pack: pack.flatten(), bytes, samples });
        self.drop_oldest();
        let (samples, path) = (counted(samples, "sample"), printable(&path.to_string_lossy()));
        terminal::say(format!("Closed {path}: {samples} ({})", size(bytes)));
        Ok(())
    }

    fn pack(&mut self, recording: &mut File, of: &CreatedFile) -> Result<Option<CreatedFile>> {
        let Some(user) = &self.packs_for else { return Ok(None) };
        let name = pack::default_path(&of.name);
        let (file, mut created) = self.folder.create(&name)?;
        let pack = Pack::of_open(recording, &file, &self.folder.path_of(&name), user)
            .and_then(|pack| self.folder.finish(&mut created).map(|()| pack))
            // The error that led here is the one to report.
            .inspect_err(|_| drop(self.folder.remove(&created)))?;
        self.files.last_pack = Some(pack.text());
        Ok(Some(created))
    }

    fn drop_oldest(&mut self) {
        let is_over = self.kept.len() > self.most.map_or(MAX_LISTED, NonZeroUsize::get);
        let oldest = self.kept.pop_front_if(|_| is_over).filter(|_| self.most.is_some());
        let oldest = oldest.filter(|kept| kept.displaced.is_none());
        for created in
            oldest.into_iter().flat_map(|kept| kept.pack.into_iter().chain([kept.created]))
        {
            let (removed, path) =
                (self.folder.remove(&created), self.folder.path_of(&created.name));
            self.note(removed.with_context(|| format!("Cannot delete {}", path.display())));
        }
    }

    /// Reports a failure that is no reason to end a long recording.
    fn note<T>(&mut self, result: Result<T>) -> Option<T> {
        result.map_err(|error| self.files.note(format!("{error:#}."))).ok()
    }
}
