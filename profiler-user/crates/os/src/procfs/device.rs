//! The SGX device, which is known by its number. Its node can have any path, as in a chroot, and
//! anybody can give an ordinary file the usual one.

use std::ffi::OsStr;
use std::io::Write;
use std::os::fd::{BorrowedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::LazyLock;
use std::{fmt, fs};

use rustix::fs::{AtFlags, CWD, FileType, Statx, StatxFlags, statx};
use sgxprof_core::ids::{Pid, Tid};
use sgxprof_core::mapping::{Inode, RawMapping};

use crate::procfs;

/// The major number of every device in `/proc/misc`.
const MISC_MAJOR: u32 = 10;

/// This is the name of Intel's first out-of-tree driver in `/proc/misc`.
const ISGX: &str = "isgx";

/// Each pair is a driver's name in `/proc/misc` and its usual node: Linux's own, DCAP's, and isgx.
const DRIVERS: [(&str, &str); 3] =
    [("sgx_enclave", "/dev/sgx_enclave"), ("enclave", "/dev/sgx/enclave"), (ISGX, "/dev/isgx")];

/// The most descriptors of one process that are looked at.
const MAX_DESCRIPTORS: usize = 1 << 20;

static DEVICES: LazyLock<Devices> = LazyLock::new(|| {
    let mut devices = Devices::listed_in(&fs::read_to_string("/proc/misc").unwrap_or_default());
    let nodes = DRIVERS.iter().filter_map(|(_, node)| status(node.as_ref()));
    devices.own_nodes =
        nodes.filter(|node| devices.has(node)).map(|node| inode_of(&node)).collect();
    devices
});

#[derive(Debug, Default, PartialEq, Eq)]
struct Devices {
    minors: Vec<u32>,
    has_isgx: bool,
    /// These are recognised even in a process that has ended.
    own_nodes: Vec<Inode>,
}

impl Devices {
    fn listed_in(misc: &str) -> Self {
        let mut devices = Self::default();
        for (minor, name) in misc.lines().filter_map(|line| line.trim().split_once(' ')) {
            if DRIVERS.iter().any(|(driver, _)| *driver == name) {
                devices.minors.extend(minor.parse::<u32>());
                devices.has_isgx |= name == ISGX;
            }
        }
        devices
    }

    fn has(&self, file: &Statx) -> bool {
        FileType::from_raw_mode(file.stx_mode.into()) == FileType::CharacterDevice
            && file.stx_rdev_major == MISC_MAJOR
            && self.minors.contains(&file.stx_rdev_minor)
    }
}

/// Describes a file. It asks no server, so a file system that has stopped answering does not hold it up.
fn status(path: &Path) -> Option<Statx> {
    let flags = AtFlags::STATX_DONT_SYNC | AtFlags::NO_AUTOMOUNT;
    statx(CWD, path, flags, StatxFlags::TYPE | StatxFlags::INO).ok()
}

fn inode_of(file: &Statx) -> Inode {
    let device = libc::makedev(file.stx_dev_major, file.stx_dev_minor);
    Inode { device: Some(device), number: file.stx_ino }
}

/// Calls `work` with a path of two parts, and allocates nothing. A long path gives `None`.
pub fn with_path<T>(
    start: fmt::Arguments,
    end: &OsStr,
    work: impl FnOnce(&Path) -> Option<T>,
) -> Option<T> {
    let mut buffer = [0; 250];
    let mut rest = &mut buffer[..];
    rest.write_fmt(start).and_then(|()| rest.write_all(end.as_bytes())).ok()?;
    let unused = rest.len();
    work(OsStr::from_bytes(&buffer[..buffer.len() - unused]).as_ref())
}

/// Whether the machine has an SGX driver.
pub fn has_driver() -> bool {
    !DEVICES.minors.is_empty()
}

/// Whether the driver is isgx, which ties an enclave to the address space that has made it.
pub fn is_isgx() -> bool {
    DEVICES.has_isgx
}

/// Whether one of our own descriptors is the device.
pub fn is_device(file: BorrowedFd) -> bool {
    let flags = AtFlags::STATX_DONT_SYNC | AtFlags::EMPTY_PATH;
    statx(file, "", flags, StatxFlags::TYPE).is_ok_and(|node| DEVICES.has(&node))
}

/// The descriptors by which a process has the device open. Each is one enclave.
pub fn descriptors(pid: Pid) -> Vec<RawFd> {
    let links = procfs::open_files(pid, MAX_DESCRIPTORS);
    let devices = links.filter(|link| status(link).is_some_and(|node| DEVICES.has(&node)));
    devices.filter_map(|link| link.file_name()?.to_str()?.parse().ok()).collect()
}

/// Tells which mappings of one thread are enclaves'. It allocates nothing.
pub struct EnclaveRecognizer {
    thread: Tid,
    latest: Option<(Inode, bool)>,
}

impl EnclaveRecognizer {
    pub fn new(thread: Tid) -> Self {
        Self { thread, latest: None }
    }

    pub fn is_enclave(&mut self, mapping: &RawMapping) -> bool {
        if !mapping.permissions.shared || !has_driver() {
            return false;
        }
        if let Some((_, answer)) = self.latest.filter(|(inode, _)| *inode == mapping.inode) {
            return answer;
        }
        let answer = DEVICES.own_nodes.contains(&mapping.inode)
            || self.node_of(mapping).is_some_and(|node| DEVICES.has(&node));
        self.latest = Some((mapping.inode, answer));
        answer
    }

    /// Finds the mapped file. The link in `map_files` works only with CAP_SYS_ADMIN or
    /// CAP_CHECKPOINT_RESTORE, and only while the range is unchanged, so the path is tried as well.
    fn node_of(&self, RawMapping { range, inode, name, .. }: &RawMapping) -> Option<Statx> {
        let (thread, start, end) = (self.thread, range.start.0, range.end.0);
        let link = format_args!("/proc/{thread}/map_files/{start:x}-{end:x}");
        let by_path = |path: &Path| status(path).filter(|node| inode_of(node) == *inode);
        with_path(link, OsStr::new(""), status)
            .filter(|node| node.stx_ino == inode.number)
            .or_else(|| with_path(format_args!("/proc/{thread}/root"), name, by_path))
            .or_else(|| with_path(format_args!(""), name, by_path))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_drivers_minor_number_is_found_and_no_other() {
        let misc = "125 sgx_provision\n126 sgx_enclave\n124 sgx_vepc\n229 fuse\n 58 enclave\n";
        let expected = Devices { minors: vec![126, 58], ..Devices::default() };
        assert_eq!(Devices::listed_in(misc), expected);
        assert!(Devices::listed_in(" 57 isgx\n").has_isgx);
    }

    #[test]
    fn neither_a_file_nor_another_device_with_that_minor_number_is_the_device() {
        let devices = Devices { minors: vec![0, 3], ..Devices::default() };
        for path in ["/dev/null", "/proc/self/exe"] {
            assert!(!devices.has(&status(path.as_ref()).unwrap()), "{path}");
        }
    }
}
