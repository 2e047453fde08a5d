//! The user who asked for the recording, and the files that we make for them.

use std::fs::{self, File, OpenOptions};
use std::io::ErrorKind;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use nix::unistd::{Gid, Uid, User, geteuid, setfsgid, setfsuid};

#[derive(Clone, Debug)]
pub struct Invoker {
    /// Set if we run as root for somebody else.
    sudo: Option<(Uid, Gid)>,
    pub home: PathBuf,
}

/// What becomes of a file that is in the way.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Existing {
    KeepAsOld,
    Replace,
}

impl Invoker {
    pub fn detect() -> Self {
        let id = |name| std::env::var(name).ok()?.parse().ok();
        let sudo = (id("SUDO_UID").map(Uid::from_raw).zip(id("SUDO_GID").map(Gid::from_raw)))
            .filter(|(uid, _)| geteuid().is_root() && !uid.is_root());
        // sudo usually sets HOME to root's.
        let of_account = sudo.and_then(|(uid, _)| User::from_uid(uid).ok()?).map(|user| user.dir);
        Self { sudo, home: of_account.or_else(std::env::home_dir).unwrap_or_default() }
    }

    pub fn is_under_sudo(&self) -> bool {
        self.sudo.is_some()
    }

    /// From now on the calling thread has only this user's rights to files, and makes files that
    /// are theirs. So no link in their home can lead root astray.
    pub fn act_on_files(&self) {
        if let Some((uid, gid)) = self.sudo {
            setfsgid(gid);
            setfsuid(uid);
        }
    }

    /// Creates a new file that only this user can read. It never writes through a link.
    pub fn create(&self, path: &Path, existing: Existing) -> Result<File> {
        self.try_create(path, existing).with_context(|| format!("cannot create {}", path.display()))
    }

    fn try_create(&self, path: &Path, existing: Existing) -> Result<File> {
        let mut options = OpenOptions::new();
        options.write(true).mode(0o600).custom_flags(libc::O_NOFOLLOW);
        match fs::symlink_metadata(path).map(|found| found.file_type()) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => return Err(error.into()),
            Ok(kind) if kind.is_char_device() && path == Path::new("/dev/null") => {
                return Ok(options.open(path)?);
            }
            Ok(kind) if kind.is_dir() => bail!("it is a folder; name a file in it"),
            Ok(kind) if kind.is_symlink() => bail!("it is a symbolic link; name the file itself"),
            Ok(kind) if !kind.is_file() => bail!("it is a pipe or a device; name a regular file"),
            Ok(_) if existing == Existing::KeepAsOld => {
                fs::rename(path, path.with_added_extension("old"))?;
            }
            Ok(_) => fs::remove_file(path)?,
        }
        let file = options.create_new(true).open(path).map_err(|error| match error.kind() {
            ErrorKind::NotFound => anyhow::anyhow!("its folder does not exist"),
            _ => error.into(),
        })?;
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
