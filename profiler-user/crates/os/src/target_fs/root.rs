//! A process's own view of the file system.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::fcntl::{OFlag, OpenHow, ResolveFlag, open, openat, openat2};
use nix::sys::stat::Mode;
use sgxprof_core::ids::Pid;

use super::FileRights;
use super::regular::{PATH_ONLY, descriptor_path, reopen_regular};
use crate::procfs;

/// Opens paths as one process would: in its mount namespace, and with its rights. Neither `..` nor
/// a symbolic link leads out of its root.
pub struct Root {
    handle: File,
    /// This is the root's path as we see it: `/`, unless the process has used `chroot`.
    prefix: PathBuf,
    working_folder: PathBuf,
    /// A process may work in a folder that it could not reach from its root.
    working_handle: Option<File>,
    rights: FileRights,
}

impl Root {
    pub fn of(pid: Pid) -> io::Result<Self> {
        let (root, cwd) = (procfs::live_entry(pid, "root"), procfs::live_entry(pid, "cwd"));
        let mut root = Self::at(&root, FileRights::of(pid).ok_or(io::ErrorKind::NotFound)?)?;
        let working = open(&cwd, PATH_ONLY, Mode::empty())?;
        root.working_folder = root.inside(&fs::read_link(descriptor_path(&working))?);
        root.working_handle = Some(working.into());
        Ok(root)
    }

    /// Opens our own root for somebody with these rights.
    pub fn own(rights: FileRights) -> io::Result<Self> {
        Self::at("/".as_ref(), rights)
    }

    /// The folder at `path` as a root, for somebody with these rights.
    pub fn at(path: &Path, rights: FileRights) -> io::Result<Self> {
        let handle = File::from(open(path, PATH_ONLY, Mode::empty())?);
        let prefix = fs::read_link(descriptor_path(&handle))?;
        Ok(Self { handle, prefix, working_folder: "/".into(), working_handle: None, rights })
    }

    pub fn try_clone(&self) -> io::Result<Self> {
        Ok(Self {
            handle: self.handle.try_clone()?,
            prefix: self.prefix.clone(),
            working_folder: self.working_folder.clone(),
            working_handle: self.working_handle.as_ref().map(File::try_clone).transpose()?,
            rights: self.rights.clone(),
        })
    }

    /// Returns the process's rights, if its root is ours.
    pub fn rights_in_ours(self) -> Option<FileRights> {
        is_same(&self.handle.metadata().ok()?, &fs::metadata("/").ok()?).then_some(self.rights)
    }

    /// Turns a path from `/proc` into the one that the process would write.
    pub fn inside(&self, path: &Path) -> PathBuf {
        Path::new("/").join(path.strip_prefix(&self.prefix).unwrap_or(path))
    }

    pub fn absolute(&self, path: &Path) -> PathBuf {
        self.working_folder.join(path).components().collect()
    }

    fn handle(&self, path: &Path) -> io::Result<OwnedFd> {
        let resolve = ResolveFlag::RESOLVE_IN_ROOT | ResolveFlag::RESOLVE_NO_MAGICLINKS;
        let how = OpenHow::new().flags(PATH_ONLY).resolve(resolve);
        Ok(openat2(&self.handle, &self.absolute(path), how)?)
    }

    pub fn open(&self, path: &Path) -> io::Result<File> {
        let handle = self.handle(path)?;
        if !self.rights.are_unlimited() && !self.could_read(&handle)? {
            log::info!("{} is skipped, because the process may not read it", path.display());
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        reopen_regular(handle)
    }

    fn could_read(&self, file: &OwnedFd) -> io::Result<bool> {
        let link = descriptor_path(file);
        let (path, file) = (self.inside(&fs::read_link(&link)?), fs::metadata(&link)?);
        let working = self.working_handle.as_ref().map(|handle| (handle, &*self.working_folder));
        Ok([(&self.handle, Path::new("/"))].into_iter().chain(working).any(|(start, its_path)| {
            let reached =
                path.strip_prefix(its_path).ok().and_then(|rest| self.descend(start, rest));
            reached.is_some_and(|reached| is_same(&reached, &file))
        }))
    }

    /// Takes the steps of a path that has no links, for as long as the rights allow.
    fn descend(&self, start: &File, path: &Path) -> Option<Metadata> {
        let allowed = |entry: &File| entry.metadata().ok().filter(|entry| self.rights.allow(entry));
        let last = path.iter().try_fold(start.try_clone().ok()?, |folder, name| {
            allowed(&folder)?;
            openat(&folder, name, PATH_ONLY | OFlag::O_NOFOLLOW, Mode::empty()).ok().map(File::from)
        })?;
        allowed(&last)
    }

    /// Returns `path` itself, or if it is a folder the files below it. Each entry is taken from `budget`.
    pub fn expand(&self, path: &Path, budget: &mut usize) -> Vec<PathBuf> {
        let Ok(handle) = self.handle(path) else { return Vec::new() };
        let ours = descriptor_path(&handle);
        if !ours.is_dir() {
            return vec![path.to_owned()];
        }
        let entries = walkdir::WalkDir::new(&ours).into_iter().take(*budget);
        let files = entries.inspect(|_| *budget -= 1).flatten();
        let files = files.filter(|entry| entry.file_type().is_file());
        files.filter_map(|file| Some(path.join(file.path().strip_prefix(&ours).ok()?))).collect()
    }
}

fn is_same(a: &Metadata, b: &Metadata) -> bool {
    (a.dev(), a.ino()) == (b.dev(), b.ino())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    #[test]
    fn nothing_leads_out_of_a_root_or_into_a_fifo() {
        let folder = tempfile::tempdir().unwrap();
        let (outside, inside) = (folder.path().join("secret"), folder.path().join("root"));
        fs::create_dir_all(inside.join("app/lib")).unwrap();
        fs::write(&outside, "").unwrap();
        fs::write(inside.join("app/lib/a.so"), "").unwrap();
        symlink(&outside, inside.join("escape")).unwrap();
        symlink("/app/lib/a.so", inside.join("absolute")).unwrap();
        nix::unistd::mkfifo(&inside.join("fifo"), Mode::S_IRWXU).unwrap();
        let root = Root::at(&inside, FileRights::of(procfs::own_pid()).unwrap()).unwrap();
        let root = Root { working_folder: "/app".into(), ..root };

        assert!(["lib/a.so", "/absolute"].iter().all(|path| root.open(path.as_ref()).is_ok()));
        assert!(
            ["/escape", "../../secret", "/fifo"]
                .iter()
                .all(|path| root.open(path.as_ref()).is_err())
        );
        let mut budget = 5;
        assert_eq!(root.expand(".".as_ref(), &mut budget), [Path::new("./lib/a.so")]);
        assert!(budget == 2 && root.expand(".".as_ref(), &mut budget).is_empty());
    }

    #[test]
    fn a_file_is_opened_only_if_the_process_could_get_to_it() {
        let folder = tempfile::tempdir().unwrap();
        let path = |name: &str| folder.path().join(name);
        let set_mode =
            |name, mode| fs::set_permissions(path(name), PermissionsExt::from_mode(mode));
        fs::create_dir_all(path("closed/open")).unwrap();
        for (name, mode) in [("public", 0o644), ("private", 0o600), ("closed/open/file", 0o644)] {
            fs::write(path(name), "").and_then(|()| set_mode(name, mode)).unwrap();
        }
        for (name, mode) in [("", 0o755), ("closed", 0o700), ("closed/open", 0o755)] {
            set_mode(name, mode).unwrap();
        }
        symlink("closed/open/file", path("link")).unwrap();
        let opened = |root: &Root| {
            ["/public", "/private", "/closed/open/file", "/link"]
                .map(|path| root.open(path.as_ref()).is_ok())
        };
        let mut root = Root::at(folder.path(), FileRights::default()).unwrap();
        assert_eq!(opened(&root), [true, false, false, false]);
        root.working_folder = "/closed/open".into();
        root.working_handle = File::open(path("closed/open")).ok();
        assert_eq!(opened(&root), [true, false, true, true]);
    }
}
