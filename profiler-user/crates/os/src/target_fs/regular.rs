//! Opens files that hold data, and nothing else: to open or read the rest can block or have effects.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::fcntl::{OFlag, open};
use nix::sys::stat::Mode;
use nix::sys::statfs::{self, FsType, fstatfs};

use crate::procfs::Status;

/// These flags give a descriptor that names a file without opening it.
pub const PATH_ONLY: OFlag = OFlag::O_PATH.union(OFlag::O_CLOEXEC);

/// File systems that may state no size, and still hold real files. The last two are ramfs and 9p.
const SIZELESS: [FsType; 6] = [
    statfs::TMPFS_MAGIC,
    statfs::HUGETLBFS_MAGIC,
    statfs::FUSE_SUPER_MAGIC,
    statfs::OVERLAYFS_SUPER_MAGIC,
    FsType(0x8584_58f6),
    FsType(0x0102_1997),
];

/// A descriptor's `fdinfo` lists each lock on its file, and there can be any number of those.
const MAX_INFO_BYTES: u64 = 64 << 10;

/// Returns a path to the file that our descriptor `fd` names.
pub fn descriptor_path(fd: &impl AsRawFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_raw_fd()).into()
}

/// Opens a regular file of ours for reading.
pub fn open_regular(path: &Path) -> io::Result<File> {
    reopen_regular(open(path, PATH_ONLY, Mode::empty())?)
}

pub(super) fn reopen_regular(handle: OwnedFd) -> io::Result<File> {
    let handle = File::from(handle);
    let metadata = handle.metadata()?;
    if !metadata.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    // A read of /proc/kmsg, for one, takes lines from the kernel's log and then waits for more.
    if metadata.blocks() == 0
        && fstatfs(&handle)
            .is_ok_and(|mount| mount.blocks() == 0 && !SIZELESS.contains(&mount.filesystem_type()))
    {
        return Err(io::Error::other("it is an interface of the kernel, not a stored file"));
    }
    // Without the flag, somebody's lease on the file would hold us up for 45 s.
    File::options().read(true).custom_flags(libc::O_NONBLOCK).open(descriptor_path(&handle))
}

/// Opens the file behind `/proc/PID/fd/N`, if that process has it open for reading. One on which it
/// has a lease is left alone, since the kernel would send it SIGIO.
pub fn open_descriptor(link: &Path) -> Option<File> {
    let handle = open(link, PATH_ONLY, Mode::empty()).ok()?;
    fs::metadata(descriptor_path(&handle)).ok().filter(fs::Metadata::is_file)?;
    let [theirs, ours] = [link, &descriptor_path(&handle)].map(descriptor_info);
    let (theirs, ours) = (theirs?, ours?);
    let has_lease = theirs.contains("LEASE");
    let [theirs, ours] = [theirs, ours].map(|info| Status::new(info.as_bytes()));
    let flags = i32::from_str_radix(theirs.field("flags")?, 8).ok()?;
    let is_readable = flags & libc::O_PATH == 0
        && matches!(flags & libc::O_ACCMODE, libc::O_RDONLY | libc::O_RDWR);
    // The number may have come to mean another file meanwhile.
    let is_same = ["mnt_id", "ino"].into_iter().all(|name| theirs.field(name) == ours.field(name));
    (is_readable && is_same && !has_lease).then(|| reopen_regular(handle).ok())?
}

fn descriptor_info(link: &Path) -> Option<String> {
    let path = link.parent()?.with_file_name("fdinfo").join(link.file_name()?);
    io::read_to_string(File::open(path).ok()?.take(MAX_INFO_BYTES)).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernels_own_files_are_not_opened() {
        for path in ["/proc/self/status", "/sys/devices/system/cpu/online", "/dev/zero"] {
            assert!(Path::new(path).exists() && open_regular(path.as_ref()).is_err(), "{path}");
        }
        let empty = tempfile::NamedTempFile::new().unwrap();
        assert!(open_regular(empty.path()).is_ok());
    }

    #[test]
    fn a_descriptor_gives_us_only_what_it_gives_its_holder() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let opens = |flags| {
            let held = open(file.path(), flags | OFlag::O_CLOEXEC, Mode::empty()).unwrap();
            open_descriptor(&descriptor_path(&held)).is_some()
        };
        let modes = [OFlag::O_RDONLY, OFlag::O_RDWR, OFlag::O_WRONLY, OFlag::O_PATH];
        assert_eq!(modes.map(opens), [true, true, false, false]);
    }
}
