//! A process's own view of the file system.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use nix::fcntl::{OFlag, OpenHow, ResolveFlag, open, openat2};
use nix::sys::stat::Mode;

use super::procfs;
use crate::ids::Pid;

const HANDLE: OFlag = OFlag::O_PATH.union(OFlag::O_CLOEXEC);

/// Opens paths as one process would, in its mount namespace. Neither `..` nor a symbolic link
/// leads out of its root.
pub struct Root {
    handle: OwnedFd,
    /// The root's path to us: `/`, unless the process has used `chroot`.
    prefix: PathBuf,
    working_folder: PathBuf,
}

impl Root {
    pub fn of(pid: Pid) -> io::Result<Self> {
        let (root, cwd) = (procfs::entry(pid, "root"), procfs::entry(pid, "cwd"));
        let (handle, prefix) = (open(&root, HANDLE, Mode::empty())?, fs::read_link(&root)?);
        let mut root = Self { handle, prefix, working_folder: "/".into() };
        root.working_folder = root.inside(&fs::read_link(cwd)?);
        Ok(root)
    }

    /// A path from `/proc`, as the process would write it.
    pub fn inside(&self, path: &Path) -> PathBuf {
        Path::new("/").join(path.strip_prefix(&self.prefix).unwrap_or(path))
    }

    pub fn absolute(&self, path: &Path) -> PathBuf {
        self.working_folder.join(path).components().collect()
    }

    fn handle(&self, path: &Path) -> io::Result<OwnedFd> {
        let how = OpenHow::new().flags(HANDLE).resolve(ResolveFlag::RESOLVE_IN_ROOT);
        Ok(openat2(&self.handle, &self.absolute(path), how)?)
    }

    pub fn open(&self, path: &Path) -> io::Result<File> {
        reopen_regular(self.handle(path)?)
    }

    /// `path` itself, or if it is a folder up to `most` of the entries below it.
    pub fn expand(&self, path: &Path, most: usize) -> Vec<PathBuf> {
        let Ok(handle) = self.handle(path) else { return Vec::new() };
        let ours = own_link(&handle);
        if !ours.is_dir() {
            return vec![path.to_owned()];
        }
        let entries = walkdir::WalkDir::new(&ours).into_iter().take(most).flatten();
        let files = entries.filter(|entry| entry.file_type().is_file());
        files.filter_map(|file| Some(path.join(file.path().strip_prefix(&ours).ok()?))).collect()
    }
}

fn own_link(fd: &impl AsRawFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_raw_fd()).into()
}

/// Opens a regular file of ours for reading.
pub fn open_regular(path: &Path) -> io::Result<File> {
    reopen_regular(open(path, HANDLE, Mode::empty())?)
}

/// A FIFO or a device is never opened, since that alone can block or have effects.
fn reopen_regular(handle: OwnedFd) -> io::Result<File> {
    let handle = File::from(handle);
    if !handle.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    File::open(own_link(&handle))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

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
        let handle = open(&inside, HANDLE, Mode::empty()).unwrap();
        let root = Root { handle, prefix: inside, working_folder: "/app".into() };

        assert!(["lib/a.so", "/absolute"].iter().all(|path| root.open(path.as_ref()).is_ok()));
        assert!(
            ["/escape", "../../secret", "/fifo"]
                .iter()
                .all(|path| root.open(path.as_ref()).is_err())
        );
        assert_eq!(root.expand(".".as_ref(), 100), [Path::new("./lib/a.so")]);
    }
}
