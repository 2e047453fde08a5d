//! Remembers which file each build id stands for, and which entries a running recording needs.
//!
//! A claim is a symbolic link named by the id, whose text is the digests of the files. Only one of
//! several recordings can make it. It outlasts a pruned entry, since recordings with the id may too.

use std::fs::{self, File};
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::Result;
use nix::fcntl::{FcntlArg, fcntl};
use sgxprof_core::image::{BuildId, Digest, Digests};
use sgxprof_os::image_file::DiskFile;
use sgxprof_os::sudo::{Folder, IfMissing};

const FOLDER: &str = ".sgxprof";
const LOCK_FILE: &str = "in-use";

pub struct IdRegistry(Folder);

impl IdRegistry {
    pub fn open(root: &Folder) -> Result<Self> {
        root.beneath(FOLDER.as_ref(), IfMissing::Make).map(Self)
    }

    /// Whether the id stands for these files, or `None` if nobody has claimed it.
    pub fn is_for(&self, id: &BuildId, digests: &Digests) -> Option<bool> {
        let text = fs::read_link(self.path(id)).ok()?;
        Some(text.as_os_str() == &*text_of(digests))
    }

    /// Claims the id unless that has been done, and says whether it stands for these files now.
    pub fn claim(&self, id: &BuildId, digests: &Digests) -> bool {
        // If there is no room for a claim, the entry's failure is reported.
        let _ = symlink(text_of(digests), self.path(id));
        self.is_for(id, digests).unwrap_or(true)
    }

    fn path(&self, id: &BuildId) -> PathBuf {
        self.0.path_of(id.to_string())
    }

    pub fn locks(&self) -> Result<EntryLocks> {
        let mut options = File::options();
        options.read(true).write(true).create(true).mode(0o600);
        let options = options.custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK);
        Ok(EntryLocks(options.open(self.0.path_of(LOCK_FILE))?))
    }
}

fn text_of(Digests { file, debug }: &Digests) -> String {
    debug.as_ref().map_or_else(|| file.to_string(), |debug| format!("{file}+{debug}"))
}

/// Whether the cache at `root` knows that the id stands for another file than this.
pub fn is_for_another(root: &Path, id: &BuildId, file: &File) -> bool {
    fs::read_link(root.join(FOLDER).join(id.to_string())).is_ok_and(|text| {
        !Digest::of(&DiskFile(file))
            .is_ok_and(|digest| text.to_string_lossy().starts_with(&digest.to_string()))
    })
}

/// Each id has one byte of an empty file to lock. The locks end when this is dropped.
pub struct EntryLocks(File);

impl EntryLocks {
    /// Keeps the entry from being pruned.
    pub fn hold(&self, id: &BuildId) {
        // An entry that is being pruned at this moment is stored again.
        let _ = self.lock(id, libc::F_RDLCK);
    }

    pub fn release(&self, id: &BuildId) {
        // It ends with the recording in any case.
        let _ = self.lock(id, libc::F_UNLCK);
    }

    /// Whether no recording holds the entry. On a file system without locks, none seems to.
    pub fn is_free(&self, id: &BuildId) -> bool {
        !matches!(self.lock(id, libc::F_WRLCK), Err(nix::Error::EAGAIN | nix::Error::EACCES))
    }

    fn lock(&self, id: &BuildId, kind: i32) -> nix::Result<i32> {
        let byte = libc::flock {
            l_type: kind as i16,
            l_whence: libc::SEEK_SET as i16,
            l_start: crc32fast::hash(id.bytes()).into(),
            l_len: 1,
            l_pid: 0,
        };
        fcntl(&self.0, FcntlArg::F_OFD_SETLK(&byte))
    }
}
