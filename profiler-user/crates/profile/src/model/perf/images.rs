//! Loads the images that a file of perf names, and says why some cannot be.

use std::fs::Metadata;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::Result;
use sgxprof_core::addr::{Addr, ElfAddr, FileOffset};
use sgxprof_core::image::{BuildId, Content, Extent, Image, VDSO, stub};
use sgxprof_core::place::Place;
use sgxprof_os::kernel::Kernel;
use sgxprof_os::target_fs::open_regular;
use sgxprof_os::vdso;

use super::modules;
use crate::model::UNKNOWN;
use crate::model::images::{Images, has_code_at};
use crate::model::source::Files;
use crate::model::space::Region;

/// How an image's names are found.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum PerfImage {
    ById,
    /// It is the file at its path, for as long as that has this inode and time of change.
    Unchanged {
        inode: u64,
        at: SystemTime,
    },
    /// Only the user can say which file it is. `code` is the mapping's offset and length.
    ByName {
        code: (u64, u64),
        why: Unproven,
    },
    /// Its region starts at the symbol `anchor`.
    Kernel {
        anchor: String,
        in_guest: bool,
    },
    /// `loaded_at` is known if it was recorded since this machine's latest boot.
    Module {
        name: String,
        kernel: Option<BuildId>,
        loaded_at: Option<Addr>,
    },
    /// One function of this length, whose name is the path.
    Function(u64),
    Nameless,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Unproven {
    NoId,
    Replaced,
}

pub fn changed_at(file: &Metadata) -> SystemTime {
    UNIX_EPOCH + Duration::new(file.ctime().max(0) as u64, file.ctime_nsec() as u32)
}

pub fn of_kernel_code(range: &Range<Addr>, name: &[u8], images: &mut Images) -> Result<Region> {
    let (name, function) =
        (String::from_utf8_lossy(name), PerfImage::Function(range.end.0 - range.start.0));
    let image = images.add_perf(Path::new(&*name), None, function, range.start)?;
    Ok(Region::new(range.start, FileOffset(0), image, Place::Kernel))
}

impl PerfImage {
    /// What reports call it, unless that is the name of its file.
    pub fn name(&self) -> Option<&str> {
        match self {
            Self::Kernel { in_guest: true, .. } => Some("[guest kernel]"),
            Self::Module { name, .. } => Some(name),
            _ => None,
        }
    }

    pub fn load(&self, path: &Path, id: Option<&BuildId>, files: &Files) -> Option<Image> {
        let generated = |bytes| Image::load(path.into(), Content::Generated(bytes), |_| None).ok();
        match self {
            Self::ById => files.by_id((id?, path), None).or_else(|| {
                let own = (path == Path::new(VDSO)).then(vdso::own_vdso)??;
                Arc::into_inner(own).filter(|own| own.build_id.as_ref() == id)
            }),
            Self::Unchanged { inode, at } => {
                let is_same = |now: Metadata| (now.ino(), changed_at(&now)) == (*inode, *at);
                let file =
                    open_regular(path).ok().filter(|file| file.metadata().is_ok_and(is_same));
                files.of_file(path, file?)
            }
            Self::ByName { code, .. } => {
                files.given_by_name(path).find(|it| has_code_at(it, *code))
            }
            Self::Kernel { .. } => {
                let (id, name) = (id?, Path::new(Kernel::NAME));
                // The list of a kernel that hid its addresses has no functions.
                let kept = || files.by_id((id, name), None).filter(|it| !it.symbols.is_empty());
                let given = files.given_with_id(id, name).into_iter().find(|it| !it.is_stripped);
                given.or_else(kept).or_else(|| generated(Kernel::running_as_elf(id)?))
            }
            Self::Module { name, kernel, loaded_at } => {
                let from_file = || modules::names_in_file(id?, path, files);
                generated(
                    modules::names_of_loaded(name, id, kernel.as_ref(), *loaded_at)
                        .or_else(from_file)?,
                )
            }
            Self::Function(len) => {
                let (name, address) = (path.as_os_str().as_encoded_bytes(), ElfAddr(0));
                let code = Extent { offset: FileOffset(0), address, len: *len };
                generated(stub::names_only(
                    &BuildId::derived(&[name]),
                    code,
                    &[(name, address, *len)],
                ))
            }
            Self::Nameless => None,
        }
    }

    /// The note on the images of this kind that were not found, with `{}` for their names.
    pub fn absence(&self, has_id: bool) -> Option<String> {
        let (why, remedy) = match self {
            Self::ById => (
                "no file with the recorded build id was found",
                "Name the files with --image, or unpack what `perf archive` makes into ~/.debug.",
            ),
            Self::Unchanged { .. } => {
                ("the file cannot be read, or has just changed", "Record again.")
            }
            Self::ByName { why: Unproven::NoId, .. } => (
                "the recording has no build id, and nothing shows that a file here is the one that ran",
                "Name the files with --image, or record with `perf record --buildid-mmap`.",
            ),
            Self::ByName { why: Unproven::Replaced, .. } => (
                "the file was replaced while perf recorded, so the build id is that of another",
                "Name the file with --image, or record with `perf record --buildid-mmap`.",
            ),
            Self::Kernel { .. } if has_id => (
                "that kernel is neither running here nor in the build-id cache",
                "Name its vmlinux with --image.",
            ),
            Self::Kernel { .. } => (
                "the recording lacks the kernel's build id or address, and is not known to be of this boot",
                "Record as root, with `perf record --buildid-mmap`.",
            ),
            Self::Module { .. } => (
                "the recorded module is neither loaded here nor in the build-id cache",
                "Name its .ko file with --image.",
            ),
            Self::Function(_) | Self::Nameless => return None,
        };
        Some(format!("The frames in {{}} are {UNKNOWN}: {why}. {remedy}"))
    }
}
