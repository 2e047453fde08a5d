//! Where the cache is, how it is laid out, and how a reader finds an image's files in it.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use anyhow::Result;
use sgxprof_core::image::{BuildId, Content, Digest};
use sgxprof_os::image_file;
use sgxprof_os::image_file::DiskFile;
use sgxprof_os::kernel::{Kernel, KernelSymbols};
use sgxprof_os::sudo::InvokingUser;
use sgxprof_os::target_fs::{debug_file, open_regular};

use super::id_registry;
use crate::perf_data::Description;

/// The files of an entry.
pub const ELF_FILE: &str = "elf";
pub const VDSO_FILE: &str = "vdso";
pub const DEBUG_FILE: &str = "debug";
pub const KERNEL_FILE: &str = "kallsyms";

/// The folder of the links to all entries.
pub const LINKS: &str = ".build-id";

#[derive(Clone)]
pub struct CacheFolder {
    pub root: PathBuf,
    /// perf finds only the default folder without being told.
    is_default: bool,
}

/// A file that has names of a recorded image.
pub struct NamesFile {
    /// Its path within a cache without links, which perf accepts too.
    pub place: PathBuf,
    pub content: Content,
}

impl NamesFile {
    pub fn is_debug_file(&self) -> bool {
        self.place.ends_with(DEBUG_FILE)
    }
}

impl CacheFolder {
    pub const ELF_FILE: &str = ELF_FILE;
    pub const DEBUG_FILE: &str = DEBUG_FILE;
    pub const FETCHED_FILE: &str = "executable";

    pub fn of(user: &InvokingUser) -> Result<Self> {
        let named = std::env::var_os("PERF_BUILDID_DIR").filter(|value| !value.is_empty());
        let default = user.home.join(".debug");
        let root = std::path::absolute(named.as_deref().unwrap_or(default.as_ref()))?;
        Ok(Self { is_default: root == default, root })
    }

    pub fn at(root: PathBuf) -> Self {
        Self { root, is_default: false }
    }

    /// Returns the value for perf's `--buildid-dir`, if it needs one.
    pub fn unless_default(&self) -> Option<&Path> {
        (!self.is_default).then_some(&self.root)
    }

    /// The folder with the files of the image whose mappings have `id`.
    pub fn entry_of(&self, id: &BuildId) -> PathBuf {
        self.root.join(link_to(id))
    }

    /// The debug file in a pack, which may have come from a server in place of the recorded one.
    pub fn fetched_debug_file(&self, id: &BuildId) -> Option<File> {
        let file = open_regular(&self.entry_of(id).join(DEBUG_FILE)).ok()?;
        (image_file::build_id(&file).ok()?.as_ref() == Some(id)).then_some(file)
    }

    /// An image's file that a pack has from a server, since the recorded one was missing.
    pub fn fetched_executable(&self, id: &BuildId) -> Option<File> {
        open_regular(&self.entry_of(id).join(Self::FETCHED_FILE)).ok()
    }

    /// Whether perf finds names for the id here.
    pub fn has(&self, id: &BuildId) -> bool {
        let entry = self.entry_of(id);
        [ELF_FILE, VDSO_FILE, KERNEL_FILE].iter().any(|name| entry.join(name).is_file())
    }

    /// Returns the image's own path, if a mapping names our copy of it.
    pub fn origin(&self, id: &BuildId, recorded: &Path) -> Option<PathBuf> {
        let entry = recorded.parent().filter(|folder| folder.ends_with(id.to_string()))?;
        Some(Path::new("/").join(entry.parent()?.strip_prefix(&self.root).ok()?))
    }

    /// Finds the files with the symbols of an image whose mappings have `id` and `path`. `open`
    /// opens the image's own path. A recording of version 0.1.0 has no description, so there the id
    /// alone decides.
    pub fn files_of(
        &self,
        (id, path): (&BuildId, &Path),
        description: Option<&Description>,
        open: impl Fn(&Path) -> io::Result<File>,
    ) -> Vec<NamesFile> {
        let kept = |name| open_regular(&self.root.join(link_to(id)).join(name)).ok();
        let placed = |name, content| NamesFile { place: link_to(id).join(name), content };
        if Kernel::is_named(path) {
            let list = kept(KERNEL_FILE).and_then(|file| io::read_to_string(file).ok());
            // perf's own copy goes on with the modules of one boot.
            let list = list.map(|list| KernelSymbols(list).without_modules());
            let elf = list.and_then(|list| list.as_elf(id)).map(Content::Generated);
            let elf = elf.or_else(|| kept(ELF_FILE).map(image_file::content));
            return Vec::from_iter(elf.map(|elf| placed(ELF_FILE, elf)));
        }
        // perf itself fills the cache with hard links, whose content can change.
        let has_id =
            |file: &File| image_file::build_id(file).is_ok_and(|own| own.as_ref() == Some(id));
        let files = match description.and_then(|known| Some((known.digests()?, &known.path))) {
            Some((digests, path)) => {
                let copy = |name, of| kept(name).filter(|file| is_copy(file, Some(of)));
                let original =
                    || open(path).ok().filter(|file| digests.file.is_of(&DiskFile(file)));
                let elf = match copy(ELF_FILE, &digests.file) {
                    Some(names) if has_only_names(&names) => original().or(Some(names)),
                    whole => whole.or_else(original),
                };
                let debug = digests.debug.as_ref().and_then(|digest| copy(DEBUG_FILE, digest));
                vec![(DEBUG_FILE, debug), (ELF_FILE, elf)]
            }
            None => {
                let is_recorded = |file: &File| {
                    has_id(file) && !id_registry::is_for_another(&self.root, id, file)
                };
                let elf =
                    kept(ELF_FILE).filter(has_id).or_else(|| open(path).ok().filter(is_recorded));
                let others = [VDSO_FILE, DEBUG_FILE].map(|name| (name, kept(name).filter(has_id)));
                others.into_iter().chain([(ELF_FILE, elf)]).collect()
            }
        };
        let found =
            |(name, file): (_, Option<File>)| Some(placed(name, image_file::content(file?)));
        files.into_iter().filter_map(found).collect()
    }
}

/// Whether the file is the one that has `digest`, or was made from it.
pub fn is_copy(file: &File, digest: Option<&Digest>) -> bool {
    Digest::of_original(&DiskFile(file)).as_ref() == digest
}

/// Whether we wrote the file in place of a copy, with the names of functions and no code.
pub fn has_only_names(file: &File) -> bool {
    Digest::stated_in(&DiskFile(file)).is_some() && debug_file::has_only_names(file)
}

/// Whether sgxprof made all that an entry holds. Our files are private, which perf's copies are not,
/// and perf puts a file `probes` beside its hard links.
pub fn is_ours(entry: &Path) -> bool {
    let is_private = |file: io::Result<fs::DirEntry>| {
        file.and_then(|file| file.metadata())
            .is_ok_and(|metadata| metadata.is_dir() || metadata.mode() & 0o777 == 0o600)
    };
    let is_perfs = entry.join("probes").symlink_metadata().is_ok();
    !is_perfs && fs::read_dir(entry).is_ok_and(|mut files| files.all(is_private))
}

/// Returns the link to an entry, within the cache.
pub fn link_to(id: &BuildId) -> PathBuf {
    let hex = id.to_string();
    let (prefix, rest) = hex.split_at(2);
    [LINKS, prefix, rest].iter().collect()
}

/// Returns an entry's folder within the cache. A target chooses `name`, which must lead neither
/// into the folders of links and claims nor into another entry.
pub fn entry(name: &Path, id: &BuildId) -> PathBuf {
    let parts = name.components().filter(|part| matches!(part, Component::Normal(_)));
    let harmless = |(index, part): (usize, Component)| {
        let text = part.as_os_str().as_encoded_bytes();
        let could_be_id = text.len() >= 16 && text.iter().all(u8::is_ascii_hexdigit);
        match could_be_id || (index == 0 && text.starts_with(b".")) {
            true => ["_".as_ref(), part.as_os_str()].into_iter().collect(),
            false => part.as_os_str().to_owned(),
        }
    };
    parts.enumerate().map(harmless).collect::<PathBuf>().join(id.to_string())
}
