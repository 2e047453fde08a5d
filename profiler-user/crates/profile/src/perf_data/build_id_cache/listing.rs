//! Finds out what the cache holds, and removes entries from it.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};
use sgxprof_core::image::{BuildId, Digest, Digests};
use sgxprof_os::image_file::DiskFile;
use sgxprof_os::sudo::{Folder, IfMissing, InvokingUser};
use sgxprof_os::target_fs::open_regular;
use walkdir::WalkDir;

use super::CacheFolder;
use super::folder::{DEBUG_FILE, ELF_FILE, LINKS, is_ours, link_to};
use super::id_registry::{EntryLocks, IdRegistry};

/// All that the cache has for one id.
pub struct CacheEntry {
    pub id: BuildId,
    /// The path of the image, or its name in square brackets.
    pub name: PathBuf,
    pub bytes: u64,
    pub last_used: SystemTime,
    /// Whether only sgxprof stored and uses it. Otherwise it is perf's too.
    pub is_ours: bool,
    /// Its folders within the cache. An image that ran under several names has several.
    folders: Vec<PathBuf>,
}

pub struct CacheListing {
    /// It is absent if there is no cache yet.
    root: Option<Folder>,
    /// The least recently used entry comes first.
    pub entries: Vec<CacheEntry>,
}

impl CacheListing {
    /// Only a folder that has a link in `.build-id` counts, so nothing else is ever removed.
    pub fn of(cache: &CacheFolder, user: &InvokingUser) -> Result<Self> {
        if !cache.root.try_exists()? {
            return Ok(Self { root: None, entries: Vec::new() });
        }
        let root = user.folder(&cache.root, IfMissing::Refuse)?;
        let (top, mut folders) = (root.path_of(""), HashMap::<_, Vec<_>>::new());
        fs::read_dir(&top)?;
        let all = WalkDir::new(&top).min_depth(2).sort_by_file_name().into_iter();
        for found in all.filter_entry(|found| found.file_type().is_dir()).flatten() {
            let place = found.path().strip_prefix(&top)?;
            let id = found.file_name().to_str().and_then(|name| name.parse::<BuildId>().ok());
            if let Some(id) = id.filter(|id| top.join(link_to(id)).is_symlink())
                && !place.starts_with(LINKS)
            {
                folders.entry(id).or_default().push(place.to_owned());
            }
        }
        let mut entries =
            Vec::from_iter(folders.into_iter().map(|group| CacheEntry::read(&top, group)));
        entries.sort_by(|a, b| (a.last_used, &a.id).cmp(&(b.last_used, &b.id)));
        Ok(Self { root: Some(root), entries })
    }

    /// Removes an entry, and says whether it has. One that a running recording needs stays.
    pub fn remove(&self, entry: &CacheEntry) -> Result<bool> {
        let Some((root, registry, _locks)) = self.lock(entry)? else { return Ok(false) };
        let link = link_to(&entry.id);
        // Recordings with this id may outlast the entry, so no other file may get it.
        if let Some(digests) = entry.digests(root) {
            registry.claim(&entry.id, &digests);
        }
        for place in &entry.folders {
            let folder = root.beneath(place, IfMissing::Refuse)?;
            for (path, _) in files_in(&folder.path_of("")) {
                fs::remove_file(path)?;
            }
            remove_empty_folders(root, place);
        }
        let links = link.parent().context("no folder")?;
        let name = link.file_name().unwrap_or_default();
        fs::remove_file(root.beneath(links, IfMissing::Refuse)?.path_of(name))?;
        remove_empty_folders(root, links);
        Ok(true)
    }

    /// Whether [`Self::remove`] would remove it.
    pub fn can_remove(&self, entry: &CacheEntry) -> Result<bool> {
        Ok(self.lock(entry)?.is_some())
    }

    fn lock(&self, entry: &CacheEntry) -> Result<Option<(&Folder, IdRegistry, EntryLocks)>> {
        let root = self.root.as_ref().context("there is no cache")?;
        let registry = IdRegistry::open(root)?;
        let locks = registry.locks()?;
        Ok(locks.is_free(&entry.id).then_some((root, registry, locks)))
    }
}

impl CacheEntry {
    fn read(top: &Path, (id, folders): (BuildId, Vec<PathBuf>)) -> Self {
        let paths = || folders.iter().map(|folder| top.join(folder));
        let mut inodes = HashSet::new();
        let files = paths().flat_map(|path| files_in(&path)).map(|(_, file)| file);
        let bytes = files.filter(|file| inodes.insert(file.ino())).map(|file| file.len()).sum();
        let times = paths()
            .filter_map(|path| path.metadata().and_then(|metadata| metadata.modified()).ok());
        let name = folders[0].parent().unwrap_or(top);
        let is_path = !name.as_os_str().as_encoded_bytes().starts_with(b"[");
        Self {
            id,
            name: Path::new(if is_path { "/" } else { "" }).join(name),
            bytes,
            last_used: times.max().unwrap_or(SystemTime::UNIX_EPOCH),
            is_ours: paths().all(|path| is_ours(&path)),
            folders,
        }
    }

    /// Returns `None` unless the entry is a plain copy. The id of any other entry follows from its
    /// content, or is claimed already.
    fn digests(&self, root: &Folder) -> Option<Digests> {
        let folder = root.beneath(&link_to(&self.id), IfMissing::Refuse).ok()?;
        let open = |name| open_regular(&folder.path_of(name)).ok().map(DiskFile);
        let is_plain =
            |file: &DiskFile<_>| self.name.has_root() && Digest::stated_in(file).is_none();
        let file = Digest::of(&open(ELF_FILE).filter(is_plain)?).ok()?;
        Some(Digests { file, debug: open(DEBUG_FILE).and_then(|file| Digest::of(&file).ok()) })
    }
}

fn files_in(folder: &Path) -> impl Iterator<Item = (PathBuf, fs::Metadata)> + use<> {
    let all = fs::read_dir(folder).into_iter().flatten().flatten();
    all.filter_map(|entry| {
        Some((entry.path(), entry.metadata().ok().filter(|metadata| !metadata.is_dir())?))
    })
}

/// Removes `place` and the folders above it, as far as they are empty.
fn remove_empty_folders(root: &Folder, place: &Path) {
    let remove = |place: &Path| {
        let parent = root.beneath(place.parent()?, IfMissing::Refuse).ok()?;
        fs::remove_dir(parent.path_of(place.file_name()?)).ok()
    };
    place.ancestors().try_for_each(remove);
}
