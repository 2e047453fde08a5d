//! Completes, packs and deletes the files of a series, on a thread that holds up no sample.

use std::collections::VecDeque;
use std::fs::File;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::Receiver;

use anyhow::{Context, Result};
use sgxprof_core::text::{counted, printable, size};
use sgxprof_os::terminal;
use sgxprof_profile::pack;
use sgxprof_profile::pack::Pack;
use sgxprof_profile::perf_data::{Machine, PendingStores, Writer};
use sgxprof_profile::schema::{Totals, WrittenFile};

use super::disk::is_out_of_space;
use super::folder::{CreatedFile, SeriesFolder};
use super::{RecordOptions, WrittenFiles};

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
    has_packs: bool,
    kept: VecDeque<KeptFile>,
    files: WrittenFiles,
}

impl FileFinisher {
    pub fn new(folder: Arc<SeriesFolder>, machine: Machine, options: &RecordOptions) -> Self {
        let (most, has_packs) = (options.switch_max_files, options.pack);
        let (kept, files) = Default::default();
        Self { folder, machine, most, has_packs, kept, files }
    }

    pub fn run(mut self, ended: Receiver<(EndedFile, Totals)>) -> Result<WrittenFiles> {
        for (file, totals) in ended {
            self.close(file, &totals)?;
        }
        self.files.kept = self.kept.iter().filter_map(|kept| self.listed(kept)).collect();
        Ok(self.files)
    }

    /// Describes a file for the summary, unless it is gone.
    fn listed(&self, kept: &KeptFile) -> Option<WrittenFile> {
        let text = |path: &Path| path.to_string_lossy().into_owned();
        let in_folder = |file: &CreatedFile| {
            self.folder.holds(file).then(|| text(&self.folder.path_of(&file.name)))
        };
        let path = match &kept.displaced {
            Some(path) => path.exists().then(|| text(path))?,
            None => in_folder(&kept.created)?,
        };
        let pack = kept.pack.as_ref().and_then(in_folder);
        Some(WrittenFile { path, bytes: kept.bytes, samples: kept.samples, pack })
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
        let pack = self.has_packs.then(|| self.pack(&mut file, &created));
        let cannot_pack = || format!("Cannot pack {}", path.display());
        let pack = pack.and_then(|pack| self.note(pack.with_context(cannot_pack)));
        self.kept.push_back(KeptFile { created, displaced, pack, bytes, samples });
        self.drop_oldest();
        let (samples, path) = (counted(samples, "sample"), printable(&path.to_string_lossy()));
        terminal::say(format!("Closed {path}: {samples} ({})", size(bytes)));
        Ok(())
    }

    fn pack(&mut self, recording: &mut File, of: &CreatedFile) -> Result<CreatedFile> {
        let (name, user) = (pack::default_path(&of.name), &self.folder.user);
        let (file, mut created) = self.folder.create(&name)?;
        let pack = Pack::of_open(recording, &file, &self.folder.path_of(&name), user)
            .and_then(|pack| self.folder.finish(&mut created).map(|()| pack))
            // The error that led here is the one to report.
            .inspect_err(|_| drop(self.folder.remove(&created)))?;
        self.files.last_pack = Some(pack.text());
        Ok(created)
    }

    fn drop_oldest(&mut self) {
        let is_over = self.kept.len() > self.most.map_or(MAX_LISTED, NonZeroUsize::get);
        let oldest = self.kept.pop_front_if(|_| is_over).filter(|_| self.most.is_some());
        let Some(oldest) = oldest.filter(|kept| kept.displaced.is_none()) else { return };
        for created in oldest.pack.into_iter().chain([oldest.created]) {
            let removed = self.folder.remove(&created);
            let path = self.folder.path_of(&created.name);
            self.note(removed.with_context(|| format!("Cannot delete {}", path.display())));
        }
    }

    /// Reports a failure that is no reason to end a long recording.
    fn note<T>(&mut self, result: Result<T>) -> Option<T> {
        result.map_err(|error| self.files.note(format!("{error:#}."))).ok()
    }
}
