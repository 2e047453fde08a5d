//! A folder that we write to, held open so that nobody can put a link in its place.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use nix::errno::Errno;
use nix::fcntl::{OFlag, OpenHow, ResolveFlag, open, openat, openat2, readlinkat};
use nix::sys::stat::Mode;
use nix::sys::statfs::{PROC_SUPER_MAGIC, fstatfs};

use crate::target_fs::{PATH_ONLY, descriptor_path};

/// The kernel follows no more links than this either.
const MAX_LINKS: u32 = 40;

pub struct Folder(File);

/// What becomes of a folder that does not exist.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum IfMissing {
    Refuse,
    Make,
}

impl Folder {
    /// Follows only the symbolic links that belong to one of the `trusted` users.
    pub(super) fn open(path: &Path, missing: IfMissing, trusted: &[u32]) -> Result<Self> {
        let start = open(if path.has_root() { "/" } else { "." }, PATH_ONLY, Mode::empty());
        Self(start.map_err(io::Error::from)?.into()).follow(path, missing, trusted, &mut 0)
    }

    fn follow(
        self,
        path: &Path,
        missing: IfMissing,
        trusted: &[u32],
        links: &mut u32,
    ) -> Result<Self> {
        path.iter().try_fold(self, |folder, name| {
            let open_entry = |flags| -> io::Result<File> {
                Ok(openat(&folder.0, name, PATH_ONLY | flags, Mode::empty())?.into())
            };
            let next = match open_entry(OFlag::O_NOFOLLOW) {
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    ensure!(missing == IfMissing::Make, "its folder does not exist");
                    folder.make(name.as_ref())?;
                    open_entry(OFlag::O_NOFOLLOW)?
                }
                found => found?,
            };
            let metadata = next.metadata()?;
            if !metadata.is_symlink() {
                // Only a lookup that asks for a folder sets off an automount.
                return Ok(Self(open_entry(OFlag::O_NOFOLLOW | OFlag::O_DIRECTORY)?));
            }
            // The links of /proc are the kernel's, and their text may be no path of ours.
            if fstatfs(&next).is_ok_and(|mount| mount.filesystem_type() == PROC_SUPER_MAGIC) {
                return Ok(Self(open_entry(OFlag::O_DIRECTORY)?));
            }
            ensure!(
                trusted.contains(&metadata.uid()),
                "{} is a symbolic link of another user (uid {}); name the folder that it leads to",
                name.display(),
                metadata.uid()
            );
            *links += 1;
            ensure!(*links <= MAX_LINKS, "its symbolic links lead in a circle");
            folder.follow(readlinkat(&next, "")?.as_ref(), missing, trusted, links)
        })
    }

    /// Opens a folder within this one. No link leads out, whoever has made it.
    pub fn beneath(&self, path: &Path, missing: IfMissing) -> Result<Self> {
        let how = OpenHow::new().flags(PATH_ONLY | OFlag::O_DIRECTORY);
        let how = how.resolve(ResolveFlag::RESOLVE_BENEATH | ResolveFlag::RESOLVE_NO_MAGICLINKS);
        let path_from_here = Path::new(".").join(path);
        // The kernel asks for another try if anything was renamed while it followed a `..`.
        let mut tries = (0..MAX_LINKS).map(|_| openat2(&self.0, &path_from_here, how));
        let found = tries.find(|result| !matches!(result, Err(Errno::EAGAIN)));
        match (found.unwrap_or(Err(Errno::EAGAIN)), path.parent().zip(path.file_name())) {
            (Err(Errno::EXDEV), _) => {
                bail!("a symbolic link in {} leads out of it", path.display())
            }
            (Err(Errno::ENOENT), Some((parent, name))) if missing == IfMissing::Make => {
                self.beneath(parent, missing)?.make(name.as_ref())?;
                self.beneath(path, IfMissing::Refuse)
            }
            (found, _) => found
                .map(|handle| Self(handle.into()))
                .map_err(io::Error::from)
                .with_context(|| format!("cannot open {}", path.display())),
        }
    }

    fn make(&self, name: &Path) -> io::Result<()> {
        match fs::create_dir(self.path_of(name)) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            made => made,
        }
    }

    /// Returns a path to one of its entries, which is valid for as long as this lives.
    pub fn path_of(&self, name: impl AsRef<Path>) -> PathBuf {
        descriptor_path(&self.0).join(name)
    }
}

impl From<Folder> for File {
    fn from(folder: Folder) -> Self {
        folder.0
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn only_the_links_of_trusted_users_are_followed() {
        let place = tempfile::tempdir().unwrap();
        let path = |name| place.path().canonicalize().unwrap().join(name);
        fs::create_dir(path("real")).unwrap();
        for (link, to) in
            [("near", "./real".into()), ("far", path("near")), ("loop", "loop".into())]
        {
            symlink::<PathBuf, _>(to, path(link)).unwrap();
        }
        let us = [nix::unistd::geteuid().as_raw()];
        let made = Folder::open(&path("far/../far/new"), IfMissing::Make, &us).unwrap();
        assert_eq!(made.path_of("").canonicalize().unwrap(), path("real/new"));
        for (name, trusted, why) in
            [("far", &[][..], "another user"), ("loop", &us, "circle"), ("none", &us, "not exist")]
        {
            let error = Folder::open(&path(name), IfMissing::Refuse, trusted).err().unwrap();
            assert!(error.to_string().contains(why), "{error}");
        }
    }

    #[test]
    fn no_link_leads_out_of_a_folder() {
        let place = tempfile::tempdir().unwrap();
        let top = place.path().canonicalize().unwrap().join("top");
        let folder = Folder::open(&top, IfMissing::Make, &[]).unwrap();
        folder.beneath("a/b".as_ref(), IfMissing::Make).unwrap();
        for (link, to) in [("a/in", "../a/b"), ("a/up", "../.."), ("a/nowhere", "../../new")] {
            symlink(to, top.join(link)).unwrap();
        }
        let make = |path: &str| folder.beneath(path.as_ref(), IfMissing::Make).is_ok();
        assert_eq!(["a/in/c", "a/up/c", "a/nowhere/c"].map(make), [true, false, false]);
        assert!(top.join("a/b/c").is_dir() && fs::read_dir(&place).unwrap().count() == 1);
    }
}
