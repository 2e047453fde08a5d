//! Writes entries. The names that an entry gives are never replaced by others.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, Result};
use nix::sys::statvfs::statvfs;
use sgxprof_core::image::{BuildId, Content, Digest, Digests, FileVersion, Image, VDSO, stub};
use sgxprof_os::image_file;
use sgxprof_os::image_file::DiskFile;
use sgxprof_os::kernel::Kernel;
use sgxprof_os::sudo::{Folder, IfMissing, InvokingUser};
use sgxprof_os::target_fs::{len_unless_sparse, open_regular};
use tempfile::NamedTempFile;

use super::GeneratedFile;
use super::budget::{Budget, CacheLimits, FileOwner};
use super::folder::{
    DEBUG_FILE, ELF_FILE, KERNEL_FILE, VDSO_FILE, entry, has_only_names, is_ours, link_to,
};
use super::id_registry::{EntryLocks, IdRegistry};
use super::part_finder::PartFinder;
use crate::debug_info::Part;

/// What a folder or a small file takes on most file systems.
const BLOCK_BYTES: u64 = 4096;

/// Copies leave a twentieth of the disk free, or this much of a large one.
const MAX_KEPT_FREE_BYTES: u64 = 1 << 30;

/// An image, and how it is to be stored.
pub struct StoreRequest {
    pub image: Arc<Image>,
    pub id: BuildId,
    /// The digests that the recording has for the image's files.
    pub digests: Option<Digests>,
    /// Whether mappings name the copy, which then needs the image's own file name.
    pub is_mapped: bool,
}

pub struct EntryWriter {
    user: InvokingUser,
    pub budget: Budget,
    locks: Option<EntryLocks>,
    finder: PartFinder,
    /// The parts of DWARF that have been copied, with their places in the cache. The programs of one
    /// package share one.
    parts: HashMap<FileVersion, PathBuf>,
}

impl EntryWriter {
    pub fn new(user: InvokingUser, limits: CacheLimits, finder: PartFinder) -> Self {
        Self { user, budget: Budget::new(limits), locks: None, finder, parts: HashMap::new() }
    }

    /// `symbols` are the running kernel's, if they have been read already.
    pub fn add_kernel(
        &mut self,
        root: &Folder,
        id: &BuildId,
        symbols: Option<String>,
    ) -> Result<()> {
        let folder = self.open_entry(root, Kernel::NAME.as_ref(), id)?;
        let text = || symbols.unwrap_or_else(|| Kernel::symbols().0);
        let path = folder.path_of(KERNEL_FILE);
        create_if_absent(&path, |mut to| Ok(to.write_all(text().as_bytes())?))
    }

    pub fn add_image(&mut self, root: &Folder, request: &StoreRequest) -> Result<()> {
        let StoreRequest { image, id, .. } = request;
        let (place, owner) = (entry(&image.name, id), self.owner(image));
        let is_there = |path: &Path| root.beneath(path, IfMissing::Refuse).is_ok();
        let is_new = !is_there(&link_to(id)) || (request.is_mapped && !is_there(&place));
        let folder_bytes = BLOCK_BYTES * (place.iter().count() as u64 + 2);
        let cost = match &image.content {
            Content::NoFile(None) => return Ok(()),
            // These are our own, and there are only so many.
            Content::Generated(_) => None,
            Content::NoFile(Some(names)) => Some(folder_bytes + names.len() as u64),
            Content::File(_) => Some(folder_bytes),
        };
        if is_new && cost.is_some_and(|bytes| !self.budget.names.take(owner, bytes)) {
            self.budget.left_out.add(&image.name);
            return Ok(());
        }
        let folder = self.open_entry(root, &image.name, id)?;
        let main = folder.path_of(if image.name == Path::new(VDSO) { VDSO_FILE } else { ELF_FILE });
        match &image.content {
            Content::File(file) => {
                self.copy_files(&folder, &image_file::duplicate(&**file)?, request)?
            }
            Content::Generated(bytes) | Content::NoFile(Some(bytes)) => {
                create_if_absent(&main, |mut to| Ok(to.write_all(bytes)?))?
            }
            Content::NoFile(None) => {}
        }
        if request.is_mapped && main.exists() {
            let folder = root.beneath(&place, IfMissing::Make)?;
            let named = folder.path_of(image.name.file_name().unwrap_or_default());
            if fs::hard_link(&main, &named).is_err() {
                create_if_absent(&named, |mut to| {
                    Ok(io::copy(&mut open_regular(&main)?, &mut to).map(drop)?)
                })?;
            }
        }
        let is_whole = || open_regular(&main).is_ok_and(|file| !has_only_names(&file));
        if image.origin.is_some() && is_whole() {
            self.copy_parts(root, &folder, request)?;
        }
        Ok(())
    }

    /// Copies the files that the image's DWARF refers to.
    fn copy_parts(&mut self, root: &Folder, folder: &Folder, request: &StoreRequest) -> Result<()> {
        let StoreRequest { image, id, .. } = request;
        let known = fs::read_dir(folder.path_of(""))?.flatten();
        let known = known.filter_map(|entry| entry.file_name().into_string().ok()).collect();
        let owner = self.owner(image);
        for Part { name, mut file } in self.finder.find(image, known) {
            // Whoever runs a program must not decide what later recordings of it show.
            let uid = file.metadata()?.uid();
            if !self.user.trusts(uid) && owner != FileOwner::User(uid) {
                continue;
            }
            let (path, version) = (folder.path_of(&name), image_file::version(&file)?);
            let link = |place: &PathBuf| {
                let other = root.beneath(place.parent()?, IfMissing::Refuse).ok()?;
                fs::hard_link(other.path_of(place.file_name()?), &path).ok()
            };
            let mut fits = |bytes| has_room(folder, bytes) && self.budget.copies.take(owner, bytes);
            let has_name = fits(BLOCK_BYTES);
            if path.exists() || (has_name && self.parts.get(&version).and_then(link).is_some()) {
                continue;
            }
            if !(has_name && fits(version.size)) {
                self.budget.without_parts.add(&image.name);
                break;
            }
            file.rewind()?;
            let copy = draft(&path, |mut to| {
                Ok(io::copy(&mut (&file).take(version.size), &mut to).map(drop)?)
            })?;
            if image_file::version(&file)? == version {
                copy.persist(path)?;
                self.parts.insert(version, link_to(id).join(name));
            }
        }
        Ok(())
    }

    /// A file of a recording's own names grows with the recording.
    pub fn replace(&mut self, root: &Folder, file: &GeneratedFile) -> Result<()> {
        let folder = self.open_entry(root, &file.name, &file.id)?;
        let (main, named) = (folder.path_of(ELF_FILE), folder.path_of(&file.name));
        draft(&main, |mut to| Ok(to.write_all(&file.bytes)?))?.persist(&main)?;
        // Only readers that ignore the cache need the second name.
        let _ = fs::remove_file(&named);
        let _ = fs::hard_link(&main, &named);
        Ok(())
    }

    /// Removes what [`Self::replace`] has written. What is left can still be pruned.
    pub fn remove(&self, root: &Folder, name: &Path, id: &BuildId) {
        let (place, link) = (entry(name, id), link_to(id));
        let within = |path: &Path| {
            let folder = root.beneath(path.parent()?, IfMissing::Refuse).ok()?;
            let path = folder.path_of(path.file_name()?);
            fs::remove_file(&path).or_else(|_| fs::remove_dir(&path)).ok()
        };
        for path in [place.join(ELF_FILE), place.join(name), place, link] {
            within(&path);
        }
        if let Some(locks) = &self.locks {
            locks.release(id);
        }
    }

    fn owner(&self, image: &Image) -> FileOwner {
        let files = image.files().filter_map(image_file::on_disk);
        let mut owners = files.filter_map(|file| Some(file.metadata().ok()?.uid()));
        match owners.find(|uid| !self.user.trusts(*uid)) {
            Some(user) => FileOwner::User(user),
            None if image.content.file().is_some() => FileOwner::Trusted,
            None => FileOwner::Unknown,
        }
    }

    /// Copies the image's files, or else writes its names, unless the entry has that already.
    fn copy_files(&mut self, folder: &Folder, file: &File, request: &StoreRequest) -> Result<()> {
        let StoreRequest { image, id, digests, .. } = request;
        let (main, debug) = (folder.path_of(ELF_FILE), folder.path_of(DEBUG_FILE));
        let kept = open_regular(&main).ok();
        // A hard link of perf's would change with the file that it was made from.
        let can_change = |file: &File| {
            file.metadata().is_ok_and(|metadata| metadata.nlink() > 1)
                && !is_ours(&folder.path_of(""))
        };
        let needs_main = kept.as_ref().is_none_or(|file| has_only_names(file) || can_change(file));
        let digests = digests.as_ref();
        let debug_file = image.debug_file.as_deref().filter(|_| !debug.exists());
        let debug_file = debug_file.map(image_file::duplicate).transpose()?;
        // The main file comes last, since it is what marks an entry as complete.
        let mut copies = Vec::new();
        let debug_digest = digests.and_then(|digests| digests.debug.as_ref());
        copies.extend(debug_file.as_ref().map(|debug_file| (debug_file, &debug, debug_digest)));
        copies.extend(needs_main.then(|| (file, &main, digests.map(|digests| &digests.file))));
        // The target can make its file any length meanwhile.
        let lens = copies.iter().map(|(file, ..)| len_unless_sparse(file).unwrap_or(u64::MAX));
        let lens = Vec::from_iter(lens);
        let (bytes, owner) = (lens.iter().copied().fold(0, u64::saturating_add), self.owner(image));
        // An enclave image whose file is named afterwards has an id that may not fit into a copy.
        let id_fits =
            image.build_id.as_ref().is_none_or(|own| own.bytes().len() == id.bytes().len());
        let has_code = image.fingerprint().is_some_and(|fingerprint| fingerprint.code.is_some());
        let is_intact = has_code && image.is_unchanged() && id_fits;
        let fits = is_intact && has_room(folder, bytes) && self.budget.copies.take(owner, bytes);
        if fits {
            let is_recorded =
                image.fingerprint().and_then(|fingerprint| fingerprint.digests.as_ref()) == digests;
            let drafts = copies.iter().zip(lens).map(|((from, path, digest), len)| {
                draft(path, |to| copy_with_id(from, len, to, id, *digest, is_recorded))
            });
            let drafts: Result<Vec<_>> = drafts.collect();
            if image.is_unchanged() {
                for (draft, (_, path, _)) in drafts?.into_iter().zip(&copies) {
                    draft.persist(path)?;
                }
                return Ok(());
            }
        }
        if kept.is_some() {
            return Ok(());
        }
        // It is too large, or has been overwritten. The names from when it was loaded still hold.
        let names = stub::names_of(image, id);
        if !self.budget.names.take(owner, names.len() as u64) {
            self.budget.left_out.add(&image.name);
            return Ok(());
        }
        if is_intact && !fits {
            self.budget.with_names_only.add(&image.name);
        }
        create_if_absent(&main, |mut to| {
            to.write_all(&names)?;
            digests.map_or(Ok(()), |digests| image_file::state_digest(to, &digests.file))
        })
    }

    /// Returns the folder that the cache has for `id`, or makes one under `name`. It counts as
    /// used now, and is not pruned while we run.
    fn open_entry(&mut self, root: &Folder, name: &Path, id: &BuildId) -> Result<Folder> {
        if self.locks.is_none() {
            self.locks = IdRegistry::open(root).and_then(|registry| registry.locks()).ok();
        }
        if let Some(locks) = &self.locks {
            locks.hold(id);
        }
        let link = link_to(id);
        let follow = || root.beneath(&link, IfMissing::Refuse);
        let folder = follow().or_else(|_| {
            root.beneath(&entry(name, id), IfMissing::Make)?;
            let links = root.beneath(link.parent().context("no folder")?, IfMissing::Make)?;
            let place = links.path_of(link.file_name().unwrap_or_default());
            // A link may be there whose folder was deleted, or which leads out of the cache.
            let _ = fs::remove_file(&place);
            let made = symlink(Path::new("../..").join(entry(name, id)), place);
            follow().or_else(|error| made.map_err(Into::into).and(Err(error)))
        })?;
        // An entry with an older time is only pruned sooner.
        let _ = File::open(folder.path_of(""))
            .and_then(|opened| opened.set_modified(SystemTime::now()));
        Ok(folder)
    }
}

fn has_room(folder: &Folder, bytes: u64) -> bool {
    statvfs(&folder.path_of("")).ok().filter(|disk| disk.blocks() > 0).is_none_or(|disk| {
        let [size, free] = [disk.blocks(), disk.blocks_available()]
            .map(|blocks| blocks.saturating_mul(disk.fragment_size()));
        bytes <= free.saturating_sub((size / 20).min(MAX_KEPT_FREE_BYTES))
    })
}

/// Copies `len` bytes of an ELF file, so that perf finds `id` in the copy. If the copy differs from
/// the file that was recorded, it states that one's `digest`. `is_recorded` says that `from` is that file.
pub fn copy_with_id(
    mut from: &File,
    len: u64,
    mut to: &File,
    id: &BuildId,
    digest: Option<&Digest>,
    is_recorded: bool,
) -> Result<()> {
    from.rewind()?;
    io::copy(&mut from.take(len), &mut to)?;
    let has_id = image_file::build_id(to)?.as_ref() == Some(id);
    if !has_id {
        image_file::set_build_id(to, id)?;
    }
    let is_known = |digest: &Digest| match Digest::stated_in(&DiskFile(to)) {
        Some(stated) => stated == *digest,
        None => has_id && is_recorded,
    };
    let unknown = digest.filter(|digest| !is_known(digest));
    unknown.map_or(Ok(()), |digest| image_file::state_digest(to, digest))
}

/// Writes a file that is to become `path`. Only its owner can read it, since it may hold kernel addresses,
/// or a program that others cannot read.
fn draft(path: &Path, write: impl FnOnce(&File) -> Result<()>) -> Result<NamedTempFile> {
    let file = NamedTempFile::new_in(path.parent().context("no folder")?)?;
    write(file.as_file()).map(|()| file)
}

/// Creates the file whole or not at all, unless it exists.
fn create_if_absent(path: &Path, write: impl FnOnce(&File) -> Result<()>) -> Result<()> {
    if !path.exists() {
        draft(path, write)?.persist(path)?;
    }
    Ok(())
}
