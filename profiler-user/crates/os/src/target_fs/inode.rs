//! Tells whether an open file is the one that a mapping names.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;

use nix::sys::statfs::{BTRFS_SUPER_MAGIC, FsType, OVERLAYFS_SUPER_MAGIC, fstatfs};
use sgxprof_core::mapping::Inode;

/// File systems whose `stat` gives another device than a mapping does. The last is bcachefs.
const WITH_TWO_DEVICES: [FsType; 3] =
    [OVERLAYFS_SUPER_MAGIC, BTRFS_SUPER_MAGIC, FsType(0xca45_1a4e)];

/// The device counts too, since inode numbers repeat from one file system to the next, and
/// whoever mounts a tmpfs can choose them.
pub fn has_inode(file: &File, inode: Inode) -> bool {
    let has_two_devices =
        || fstatfs(file).is_ok_and(|fs| WITH_TWO_DEVICES.contains(&fs.filesystem_type()));
    file.metadata().is_ok_and(|metadata| {
        metadata.ino() == inode.number
            && (inode.device.is_none_or(|device| device == metadata.dev()) || has_two_devices())
    })
}

/// A file system counts how often it has given out an inode's number. Not all of them tell.
pub fn has_generation(file: &File, generation: u64) -> Option<bool> {
    let mut own: libc::c_long = 0;
    // SAFETY: the request writes at most one `long`, which outlives the call.
    let status = unsafe { libc::ioctl(file.as_raw_fd(), libc::FS_IOC_GETVERSION, &raw mut own) };
    (status == 0).then_some(own as u32 == generation as u32)
}
