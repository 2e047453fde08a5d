//! Finds or saves a file of ours that somebody has moved or deleted while we were writing it.

use std::fs::{self, File};
use std::io::{self, Seek};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::{IfExists, InvokingUser};
use crate::target_fs::descriptor_path;

const MAX_SAVED_NAMES: u32 = 100;

/// Where the file is now.
pub struct Displaced {
    pub path: PathBuf,
    /// The new file, if the one that we wrote had no name left.
    pub copy: Option<File>,
    /// A sentence that tells the user.
    pub notice: String,
}

impl InvokingUser {
    /// Returns `None` if `path` still leads to the open `file`. A deleted file is copied back, under
    /// the next free name if its own is taken, and into the working folder or TMPDIR if its folder is gone.
    pub fn find_again(&self, file: &File, path: &Path) -> Result<Option<Displaced>> {
        let now = present_path(file, path);
        if now.as_deref() == Some(path) {
            return Ok(None);
        }
        let name = path.display();
        if let Some(path) = now {
            let notice =
                format!("{name} was moved while it was written. It is now {}.", path.display());
            return Ok(Some(Displaced { path, copy: None, notice }));
        }
        let gone = || format!("{name} was deleted meanwhile, and cannot be saved");
        let (path, copy) = self.save(file, path).with_context(gone)?;
        let new = path.display();
        let notice =
            format!("{name} was deleted while it was written. It has been saved as {new}.");
        Ok(Some(Displaced { path, copy: Some(copy), notice }))
    }

    fn save(&self, mut file: &File, path: &Path) -> Result<(PathBuf, File)> {
        let name = Path::new(path.file_name().unwrap_or_default());
        let numbered = |place: PathBuf| {
            (0..MAX_SAVED_NAMES).map(move |number| match number {
                0 => place.clone(),
                1 => place.with_added_extension("saved"),
                _ => place.with_added_extension(format!("{number}.saved")),
            })
        };
        let places = [path.into(), name.into(), std::env::temp_dir().join(name)];
        let create = |place: PathBuf| Some((self.create(&place, IfExists::Refuse).ok()?, place));
        let created = places.into_iter().flat_map(numbered).find_map(create);
        let (mut copy, new) = created.context("no file can be created")?;
        file.rewind()?;
        io::copy(&mut file, &mut copy)?;
        Ok((new, copy))
    }
}

/// Returns a path to the open file or folder, which is `path` if that still leads to it.
pub fn present_path(file: &File, path: &Path) -> Option<PathBuf> {
    let ours = file.metadata().ok()?;
    let leads_to_it = |path: &PathBuf| {
        // An empty path is the working folder.
        let found = fs::metadata(Path::new(".").join(path));
        found.is_ok_and(|found| (found.dev(), found.ino()) == (ours.dev(), ours.ino()))
    };
    [path.into()].into_iter().chain(fs::read_link(descriptor_path(file))).find(leads_to_it)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_file_that_is_being_written_is_neither_replaced_nor_pushed_out() {
        let (place, user) = (tempfile::tempdir().unwrap(), InvokingUser::detect());
        let [path, old] = ["p", "p.old"].map(|name| place.path().join(name));
        let refusal = |existing| format!("{:#}", user.create(&path, existing).unwrap_err());
        let live = user.create(&path, IfExists::KeepAsOld).unwrap();
        for existing in [IfExists::KeepAsOld, IfExists::Replace] {
            assert!(refusal(existing).contains("still writing it"));
        }
        fs::rename(&path, &old).and_then(|()| fs::write(&path, "later")).unwrap();
        assert!(refusal(IfExists::KeepAsOld).contains("still writing p.old"));
        live.unlock().unwrap();
        user.create(&path, IfExists::KeepAsOld).unwrap();
        assert_eq!(fs::read(old).unwrap(), b"later");
    }

    #[test]
    fn a_moved_file_is_found_and_a_deleted_one_is_saved_over_no_other() {
        let (place, user) = (tempfile::tempdir().unwrap(), InvokingUser::detect());
        let [path, moved, saved] =
            ["p", "moved", "p.saved"].map(|name| place.path().canonicalize().unwrap().join(name));
        let mut file = user.create(&path, IfExists::Replace).unwrap();
        file.write_all(b"samples").unwrap();
        let found = || user.find_again(&file, &path).unwrap().map(|displaced| displaced.path);
        assert_eq!(found(), None);
        fs::rename(&path, &moved).unwrap();
        assert_eq!(found(), Some(moved.clone()));
        fs::remove_file(moved).and_then(|()| fs::write(&path, "theirs")).unwrap();
        assert_eq!(found(), Some(saved.clone()));
        assert_eq!(
            [path, saved].map(|path| fs::read_to_string(path).unwrap()),
            ["theirs", "samples"]
        );
    }
}
