//! Where a repaired file and its original go. No file is ever written over or deleted.

use std::fs::{self, Metadata};
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use sgxprof_os::sudo::{Folder, IfMissing, InvokingUser};
use sgxprof_profile::perf_data::UNFINISHED;
use tempfile::NamedTempFile;

const MAX_ORIGINALS: u32 = 1000;

pub struct Destination<'a> {
    original: &'a Path,
    pub new: PathBuf,
    /// The folder of the new file.
    folder: Folder,
    /// Whether the original gets another name.
    renames_original: bool,
}

impl<'a> Destination<'a> {
    pub fn new(original: &'a Path, output: Option<&Path>, user: &InvokingUser) -> Result<Self> {
        let new: PathBuf = match output {
            Some(output) => output.into(),
            None if original.extension() == Some(UNFINISHED.as_ref()) => {
                original.with_extension("")
            }
            None => original.into(),
        };
        let folder = user.folder(new.parent().unwrap_or(&new), IfMissing::Refuse);
        let folder = folder.with_context(|| format!("cannot create {}", new.display()))?;
        Ok(Self { original, new, folder, renames_original: output.is_none() })
    }

    /// Returns the file of that name in the open folder, even if the folder's path has changed.
    fn within_folder(&self, path: &Path) -> PathBuf {
        self.folder.path_of(path.file_name().unwrap_or_default())
    }

    fn is_taken(&self, path: &Path) -> bool {
        self.within_folder(path).symlink_metadata().is_ok()
    }

    /// Whether the new file would have the original's name.
    pub fn replaces_original(&self) -> bool {
        self.renames_original && self.new == self.original
    }

    /// Creates an empty, private file of the original's owner. It is deleted unless it is persisted.
    pub fn draft(&self, original: &Metadata) -> Result<NamedTempFile> {
        ensure!(
            self.replaces_original() || !self.is_taken(&self.new),
            "{} exists; give -o a new name",
            self.new.display()
        );
        ensure!(
            !(self.renames_original && self.original.is_symlink()),
            "it is a symbolic link; name the file itself, or use -o"
        );
        let draft = NamedTempFile::with_prefix_in(".sgxprof-repair-", self.folder.path_of(""))
            .context("cannot create the repaired copy; use -o to put it elsewhere")?;
        // Only root can give a file away, and anyone else is the right owner.
        let _ = fchown(draft.as_file(), Some(original.uid()), Some(original.gid()));
        Ok(draft)
    }

    /// Gives the draft its name, and returns the original's.
    pub fn persist(&self, draft: NamedTempFile) -> Result<PathBuf> {
        draft.as_file().sync_all().context("cannot flush the repaired copy to disk")?;
        let kept = if self.renames_original { self.move_original()? } else { self.original.into() };
        let persisted = draft.persist_noclobber(self.within_folder(&self.new));
        persisted.map_err(|failure| failure.error).with_context(|| {
            format!("cannot create {}, and the original is {}", self.new.display(), kept.display())
        })?;
        Ok(kept)
    }

    /// Renames the original to FILE.orig. FILE.old is taken by the previous recording.
    fn move_original(&self) -> Result<PathBuf> {
        let ending = |number| if number == 1 { "orig".into() } else { format!("{number}.orig") };
        let mut names =
            (1..=MAX_ORIGINALS).map(|number| self.new.with_added_extension(ending(number)));
        let kept = names
            .find(|name| !self.is_taken(name))
            .context("too many .orig files exist; remove some, or use -o")?;
        fs::rename(self.within_folder(self.original), self.within_folder(&kept))
            .context("cannot rename the original; use -o to leave it in place")?;
        Ok(kept)
    }
}
