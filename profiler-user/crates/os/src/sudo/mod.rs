//! The user who asked for the recording, and the files that we make for them.

mod account;
mod displaced;
mod folder;

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::ErrorKind;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};
use std::thread;

use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::unistd::{Gid, Uid, geteuid, setfsgid, setfsuid};

use self::account::Account;
pub use self::displaced::present_path;
pub use self::folder::{Folder, IfMissing};
use crate::target_fs::open_regular;

#[derive(Clone, Debug)]
pub struct InvokingUser {
    /// This is set if we run as root for somebody else.
    sudo: Option<(Uid, Gid)>,
    pub home: PathBuf,
}

/// What becomes of a file that is in the way.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum IfExists {
    KeepAsOld,
    Replace,
    Refuse,
}

/// Whether an sgxprof that has created the file still has it open. On a file system without locks,
/// none seems to.
pub fn is_being_written(file: &File) -> bool {
    matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock))
}

/// Fails if creating `path` would replace or rename a file that another sgxprof is writing.
pub fn ensure_not_in_use(path: &Path, existing: IfExists) -> Result<()> {
    const REMEDY: &str = "name another file, or wait until that sgxprof ends";
    let is_in_use = |path: &Path| {
        !path.is_symlink() && open_regular(path).is_ok_and(|file| is_being_written(&file))
    };
    ensure!(!is_in_use(path), "a running sgxprof is still writing it; {REMEDY}");
    let old = path.with_added_extension("old");
    ensure!(
        !(existing == IfExists::KeepAsOld && path.is_file() && is_in_use(&old)),
        "a running sgxprof is still writing {}, which it would replace; {REMEDY}",
        old.file_name().unwrap_or_default().display()
    );
    Ok(())
}

impl InvokingUser {
    pub fn detect() -> Self {
        let id = |name| std::env::var(name).ok()?.parse().ok();
        let sudo = (id("SUDO_UID").map(Uid::from_raw).zip(id("SUDO_GID").map(Gid::from_raw)))
            .filter(|(uid, _)| geteuid().is_root() && !uid.is_root());
        // sudo usually sets HOME to root's.
        let home_of = |uid| Account::of(uid).map(|account| account.home);
        let named = || std::env::var_os("HOME").filter(|home| !home.is_empty()).map(PathBuf::from);
        let home = sudo.and_then(|(uid, _)| home_of(uid)).or_else(named);
        Self { sudo, home: home.or_else(|| home_of(geteuid())).unwrap_or_default() }
    }

    pub fn is_under_sudo(&self) -> bool {
        self.sudo.is_some()
    }

    /// Under sudo, this returns the user in the form that `sudo -u` takes.
    pub fn sudo_user(&self) -> Option<String> {
        let (uid, _) = self.sudo?;
        Some(Account::of(uid).map_or(format!("#{uid}"), |user| user.name))
    }

    /// From now on the calling thread has only this user's rights to files, and makes files that
    /// are theirs. So no link in their home can lead root astray.
    pub fn act_on_files(&self) {
        if let Some((uid, gid)) = self.sudo {
            // SAFETY: an empty list is not read. libc's wrapper would change every thread.
            unsafe { libc::syscall(libc::SYS_setgroups, 0, 0) };
            setfsgid(gid);
            setfsuid(uid);
        }
    }

    /// Does the work with only this user's rights to files. The calling thread keeps its own.
    pub fn with_own_rights<T: Send>(&self, work: impl FnOnce() -> T + Send) -> Result<T> {
        if self.sudo.is_none() {
            return Ok(work());
        }
        let work = || {
            self.act_on_files();
            work()
        };
        thread::scope(|scope| {
            let done = thread::Builder::new().spawn_scoped(scope, work)?.join();
            done.map_err(|_| anyhow!("a thread has crashed"))
        })
    }

    /// Opens a folder for output. A symbolic link on the way must be this user's or root's.
    pub fn folder(&self, path: &Path, missing: IfMissing) -> Result<Folder> {
        Folder::open(path, missing, &self.trusted())
    }

    /// Whether the id is that of root or of this user.
    pub fn trusts(&self, uid: u32) -> bool {
        self.trusted().contains(&uid)
    }

    fn trusted(&self) -> [u32; 3] {
        // In a user namespace, the machine's root has another number.
        [0, fs::metadata("/").map_or(0, |root| root.uid()), self.uid().as_raw()]
    }

    fn uid(&self) -> Uid {
        self.sudo.map_or_else(geteuid, |(uid, _)| uid)
    }

    /// Creates a new file that only this user can read. It never writes through a link, and
    /// displaces no file that is still being written.
    pub fn create(&self, path: &Path, existing: IfExists) -> Result<File> {
        self.try_create(path, existing).with_context(|| format!("cannot create {}", path.display()))
    }

    fn try_create(&self, given: &Path, existing: IfExists) -> Result<File> {
        let is_folder = given.as_os_str().as_encoded_bytes().ends_with(b"/");
        let (Some(folder), Some(name), false) = (given.parent(), given.file_name(), is_folder)
        else {
            bail!("it is a folder; name a file in it")
        };
        let folder = self.folder(folder, IfMissing::Refuse)?;
        let path = &folder.path_of(name);
        let mut options = OpenOptions::new();
        options.read(true).write(true).mode(0o600).custom_flags(libc::O_NOFOLLOW);
        ensure_not_in_use(path, existing)?;
        match fs::symlink_metadata(path).map(|found| found.file_type()) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => return Err(error.into()),
            Ok(kind) if kind.is_char_device() && given == Path::new("/dev/null") => {
                return Ok(options.open(path)?);
            }
            Ok(kind) if kind.is_dir() => bail!("it is a folder; name a file in it"),
            Ok(kind) if kind.is_symlink() => bail!("it is a symbolic link; name the file itself"),
            Ok(kind) if !kind.is_file() => bail!("it is a pipe or a device; name a regular file"),
            Ok(_) if existing == IfExists::Refuse => bail!("it exists"),
            Ok(_) if existing == IfExists::KeepAsOld => {
                fs::rename(path, path.with_added_extension("old"))?;
            }
            Ok(_) => fs::remove_file(path)?,
        }
        let file = options.create_new(true).open(path)?;
        // Not every file system has locks, and the file is worth having without one.
        let _ = file.try_lock();
        self.give(&file);
        Ok(file)
    }

    /// Makes a file that we have just created theirs.
    pub fn give(&self, file: &File) {
        if let Some((uid, gid)) = self.sudo {
            // Some file systems have no owners. The recording is worth having there too.
            let _ = fchown(file, Some(uid.as_raw()), Some(gid.as_raw()));
        }
    }
}
