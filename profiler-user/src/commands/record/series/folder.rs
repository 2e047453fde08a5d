//! The folder of a series, and the names of its files.
//!
//! Others may write to the folder while we work in it as root, for weeks. So it is held open
//! rather than found again by its path, and no name that is taken is ever written to or replaced.

use std::ffi::OsString;
use std::fs::{File, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use nix::errno::Errno;
use nix::fcntl::{AtFlags, OFlag, RenameFlags, openat, renameat2};
use nix::sys::stat::Mode;
use nix::unistd::{UnlinkatFlags, linkat, unlinkat};
use sgxprof_os::sudo::{IfMissing, InvokingUser, present_path};
use sgxprof_os::target_fs::PATH_ONLY;
use sgxprof_profile::perf_data::UNFINISHED;

const MAX_TRIES: u64 = 1000;

/// Hundredths of a second since 1970.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct NameTimestamp(u64);

impl NameTimestamp {
    /// `ago` before now, but after `self` whatever has been done to the clock.
    pub fn next(self, ago: Duration) -> Self {
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(ago);
        Self((time.as_millis() as u64 / 10).max(self.0 + 1))
    }

    /// The time is in UTC, so that the names sort by time all year.
    fn digits(self) -> String {
        let seconds = (self.0 / 100) as i64;
        // SAFETY: all zeros are a valid `tm`, and both pointers are good for the call.
        let libc::tm { tm_year, tm_mon, tm_mday, tm_hour, tm_min, tm_sec, .. } = unsafe {
            let mut parts = std::mem::zeroed();
            libc::gmtime_r(&seconds, &mut parts);
            parts
        };
        let (year, month, rest) = (tm_year + 1900, tm_mon + 1, self.0 % 100);
        format!("{year}{month:02}{tm_mday:02}{tm_hour:02}{tm_min:02}{tm_sec:02}{rest:02}")
    }
}

/// A file that we made. An inode's number may be given out again, but not with the same birth.
#[derive(Debug)]
pub struct CreatedFile {
    pub name: PathBuf,
    identity: (u64, u64, Option<SystemTime>),
}

fn identity(of: &Metadata) -> (u64, u64, Option<SystemTime>) {
    (of.dev(), of.ino(), of.created().ok())
}

pub struct SeriesFolder {
    handle: File,
    path: PathBuf,
    stem: OsString,
    pub user: InvokingUser,
}

impl SeriesFolder {
    /// The folder in which `-o` names a file.
    pub fn of(output: &Path, user: &InvokingUser) -> Result<Self> {
        let is_other = output.metadata().is_ok_and(|metadata| !metadata.is_file())
            || output.as_os_str().as_bytes().ends_with(b"/");
        let (Some(path), Some(stem), false) = (output.parent(), output.file_name(), is_other)
        else {
            bail!(
                "{} is a folder or a device; name a file, to which each file of the series adds its time",
                output.display()
            )
        };
        let handle = user
            .folder(path, IfMissing::Refuse)
            .with_context(|| format!("cannot open the folder of {}", output.display()))?;
        let user = user.clone();
        Ok(Self { handle: handle.into(), path: path.into(), stem: stem.into(), user })
    }

    /// The path is as the user would write it, unless the folder has been moved.
    pub fn path_of(&self, name: &Path) -> PathBuf {
        present_path(&self.handle, &self.path).as_ref().unwrap_or(&self.path).join(name)
    }

    /// Creates an unfinished file that is named with `time`, or with the first free time after it.
    pub fn create_at(&self, time: &mut NameTimestamp) -> Result<(File, CreatedFile)> {
        for _ in 0..MAX_TRIES {
            let mut name = self.stem.clone();
            name.push(format!(".{}", time.digits()));
            let name = Path::new(&name);
            let cannot_create = || format!("cannot create {}", self.path_of(name).display());
            match self.create(name) {
                // Only now can no other recording be about to give its file this name.
                Ok((_, created)) if self.look(name).is_ok() => self.remove(&created)?,
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                other => return other.with_context(cannot_create),
            }
            time.0 += 1;
        }
        bail!("the next {MAX_TRIES} names are taken; give -o another name")
    }

    /// Creates the file that [`Self::finish`] will call `name`.
    pub fn create(&self, name: &Path) -> io::Result<(File, CreatedFile)> {
        let name = name.with_added_extension(UNFINISHED);
        let flags = OFlag::O_RDWR | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC;
        let file = File::from(openat(&self.handle, &name, flags, Mode::S_IRUSR | Mode::S_IWUSR)?);
        self.user.give(&file);
        let identity = identity(&file.metadata()?);
        Ok((file, CreatedFile { name, identity }))
    }

    /// Gives the file its final name.
    pub fn finish(&self, created: &mut CreatedFile) -> Result<()> {
        ensure!(self.holds(created), "it has been moved or deleted");
        let (folder, from, to) = (&self.handle, &created.name, created.name.with_extension(""));
        match renameat2(folder, from, folder, &to, RenameFlags::RENAME_NOREPLACE) {
            // NFS has no such flag.
            Err(Errno::EINVAL) => linkat(folder, from, folder, &to, AtFlags::empty())
                .and_then(|()| unlinkat(folder, from, UnlinkatFlags::NoRemoveDir)),
            other => other,
        }?;
        created.name = to;
        Ok(())
    }

    /// Does nothing if the name has come to mean another file, or none.
    pub fn remove(&self, created: &CreatedFile) -> io::Result<()> {
        if self.holds(created) {
            unlinkat(&self.handle, &created.name, UnlinkatFlags::NoRemoveDir)?;
        }
        Ok(())
    }

    pub fn holds(&self, created: &CreatedFile) -> bool {
        self.look(&created.name).is_ok_and(|found| identity(&found) == created.identity)
    }

    fn look(&self, name: &Path) -> io::Result<Metadata> {
        let flags = PATH_ONLY | OFlag::O_NOFOLLOW;
        File::from(openat(&self.handle, name, flags, Mode::empty())?).metadata()
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    /// The last moment of 29 February 2024.
    const LEAP: NameTimestamp = NameTimestamp(170_925_119_999);

    fn folder(path: &Path) -> SeriesFolder {
        SeriesFolder::of(&path.join("p"), &InvokingUser::detect()).unwrap()
    }

    #[test]
    fn a_name_that_is_taken_is_passed_over() {
        let place = tempfile::tempdir().unwrap();
        let path = |name| place.path().join(name);
        symlink(path("aim"), path("p.2024022923595999.part")).unwrap();
        symlink(path("aim"), path("p.2024030100000000")).unwrap();
        let folder = folder(place.path());
        let (_, mut created) = folder.create_at(&mut { LEAP }).unwrap();
        folder.finish(&mut created).unwrap();
        assert_eq!(created.name, Path::new("p.2024030100000001"));
        assert_eq!(fs::read_dir(&place).unwrap().count(), 3);
    }

    #[test]
    fn another_file_is_neither_replaced_nor_deleted() {
        let place = tempfile::tempdir().unwrap();
        let folder = folder(place.path());
        let (_, mut created) = folder.create_at(&mut { LEAP }).unwrap();
        let other = place.path().join("p.2024022923595999");
        fs::write(&other, "theirs").unwrap();
        assert!(folder.finish(&mut created).is_err());
        fs::rename(&other, folder.path_of(&created.name)).unwrap();
        folder.remove(&created).unwrap();
        assert_eq!(fs::read(folder.path_of(&created.name)).unwrap(), b"theirs");
    }

    #[test]
    fn a_link_in_the_folders_place_is_not_followed() {
        let place = tempfile::tempdir().unwrap();
        let [first, moved, other] = ["first", "moved", "other"].map(|name| place.path().join(name));
        for folder in [&first, &other] {
            fs::create_dir(folder).unwrap();
        }
        let folder = folder(&first);
        fs::rename(&first, &moved).and_then(|()| symlink(&other, &first)).unwrap();
        folder.create_at(&mut { LEAP }).unwrap();
        assert_eq!([moved, other].map(|folder| fs::read_dir(folder).unwrap().count()), [1, 0]);
    }
}
