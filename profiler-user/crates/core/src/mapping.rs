//! A mapping, as `/proc/pid/maps` or a perf record describes it.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use crate::addr::{Addr, FileOffset};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Inode {
    pub device: Option<libc::dev_t>,
    pub number: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Backing {
    /// `zero` is the address at which offset 0 would lie, so a split changes nothing.
    File {
        path: Arc<Path>,
        inode: Inode,
        zero: Addr,
    },
    Vdso,
    Enclave,
    Anonymous,
    /// Anonymous memory that was mapped with `MAP_SHARED`.
    SharedAnonymous,
    /// Anonymous memory in which a runtime's simulation has put an image.
    Simulated,
}

impl Backing {
    pub fn path(&self) -> Option<&Path> {
        if let Self::File { path, .. } = self { Some(path) } else { None }
    }

    pub fn is_anonymous(&self) -> bool {
        matches!(self, Self::Anonymous | Self::SharedAnonymous)
    }

    pub fn is_enclave(&self) -> bool {
        matches!(self, Self::Enclave | Self::Simulated)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Permissions {
    pub readable: bool,
    pub writable: bool,
    pub executable: bool,
    pub shared: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mapping {
    pub range: Range<Addr>,
    pub backing: Backing,
}

/// A mapping as the kernel describes it, before anybody has asked whether it is of the SGX device.
#[derive(Clone, Debug)]
pub struct RawMapping<'a> {
    pub range: Range<Addr>,
    pub permissions: Permissions,
    pub offset: FileOffset,
    pub inode: Inode,
    pub name: &'a OsStr,
}

impl<'a> RawMapping<'a> {
    /// Parses a line of `/proc/pid/maps`.
    pub fn parse(line: &'a [u8]) -> Option<Self> {
        let mut fields = line.splitn(6, |byte| *byte == b' ');
        let mut text = || std::str::from_utf8(fields.next()?).ok();
        let hex = |text| u64::from_str_radix(text, 16).ok();
        let (start, end) = text()?.split_once('-')?;
        let (letters, offset, device, inode) = (text()?, text()?, text()?, text()?);
        let [readable, writable, executable, shared] =
            [b'r', b'w', b'x', b's'].map(|letter| letters.as_bytes().contains(&letter));
        let (major, minor) = device.split_once(':')?;
        let device = libc::makedev(hex(major)? as u32, hex(minor)? as u32);
        Some(Self {
            range: Addr(hex(start)?)..Addr(hex(end)?),
            permissions: Permissions { readable, writable, executable, shared },
            offset: FileOffset(hex(offset)?),
            inode: Inode { device: Some(device), number: inode.parse().ok()? },
            name: OsStr::from_bytes(fields.next().unwrap_or_default().trim_ascii_start()),
        })
    }

    /// Whether it only keeps addresses free, with no file and no access.
    pub fn is_reservation(&self) -> bool {
        let Permissions { readable, writable, executable, shared } = self.permissions;
        self.inode.number == 0 && !(readable || writable || executable || shared)
    }

    pub fn into_mapping(self, is_enclave: bool) -> Mapping {
        let Self { range, offset, inode, name, .. } = self;
        let name = former_path(name.as_ref());
        let backing = match name.as_os_str().as_bytes() {
            _ if is_enclave => Backing::Enclave,
            b"[vdso]" => Backing::Vdso,
            b"/dev/zero" => Backing::SharedAnonymous,
            [b'/', b'/', ..] => Backing::Anonymous,
            [b'/', ..] => {
                Backing::File { path: name.into(), inode, zero: range.start.minus(offset.0) }
            }
            _ => Backing::Anonymous,
        };
        Mapping { range, backing }
    }
}

#[cfg(any(test, feature = "testing"))]
impl Mapping {
    /// Parses a line of `/proc/pid/maps` on a machine whose SGX device has its usual path.
    pub fn parse(line: &[u8]) -> Option<(Self, Permissions)> {
        let raw = RawMapping::parse(line)?;
        let (permissions, is_enclave) = (raw.permissions, raw.name == "/dev/sgx_enclave");
        Some((raw.into_mapping(is_enclave), permissions))
    }
}

/// A file's path without the mark that the kernel adds once it is deleted.
pub fn former_path(shown: &Path) -> &Path {
    let bytes = shown.as_os_str().as_bytes();
    OsStr::from_bytes(bytes.strip_suffix(b" (deleted)").unwrap_or(bytes)).as_ref()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn backing(name: &[u8]) -> Backing {
        let line = [b"7000-9000 r-xp 00002000 fe:00 42                ", name].concat();
        let (mapping, permissions) = Mapping::parse(&line).unwrap();
        let expected =
            Permissions { readable: true, writable: false, executable: true, shared: false };
        assert_eq!(permissions, expected);
        assert_eq!(mapping.range, Addr(0x7000)..Addr(0x9000));
        mapping.backing
    }

    #[test]
    fn a_path_keeps_its_spaces_and_bytes() {
        let path = Path::new(OsStr::from_bytes(b"/opt/my app/\xff.so")).into();
        let inode = Inode { device: Some(libc::makedev(0xfe, 0)), number: 42 };
        let file = Backing::File { path, inode, zero: Addr(0x5000) };
        assert_eq!(backing(b"/opt/my app/\xff.so"), file);
        assert_eq!(backing(b"/opt/my app/\xff.so (deleted)"), file);
    }

    #[test]
    fn special_names_are_no_files() {
        assert_eq!(backing(b"[vdso]"), Backing::Vdso);
        assert_eq!(backing(b"/dev/zero (deleted)"), Backing::SharedAnonymous);
        for name in ["", "//anon", "[heap]"] {
            assert_eq!(backing(name.as_bytes()), Backing::Anonymous, "{name}");
        }
    }

    #[test]
    fn a_damaged_line_never_panics() {
        let mut random = fastrand::Rng::with_seed(2);
        let parsed = (0..20_000).filter(|_| {
            let mut line = b"7000-9000 r-xp 00002000 fe:00 42   /lib/x.so".to_vec();
            let at = random.usize(..line.len());
            line[at] = random.u8(..);
            Mapping::parse(&line[..random.usize(at..=line.len())]).is_some()
        });
        assert!((1..20_000).contains(&parsed.count()));
    }
}
