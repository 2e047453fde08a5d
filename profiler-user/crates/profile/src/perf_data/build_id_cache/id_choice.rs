//! Chooses the id under which a file is recorded. perf goes by the id alone, so no id may ever
//! stand for two files.

use std::fs::File;
use std::os::unix::fs::MetadataExt;

use sgxprof_core::image::{BuildId, Digests, Image};
use sgxprof_os::image_file;
use sgxprof_os::sudo::{Folder, IfMissing, InvokingUser};
use sgxprof_os::target_fs::open_regular;

use super::folder::{DEBUG_FILE, ELF_FILE, KERNEL_FILE, VDSO_FILE, is_copy, is_ours, link_to};
use super::id_registry::IdRegistry;

/// A derived id is taken only if it is very short, or if somebody has forged it.
const MAX_TRIES: u8 = 8;

/// Returns the image's own build id, if that is free or stands for the same files, or else an id
/// that follows from their content. `root` is absent if the cache cannot be written.
pub fn choose(
    root: Option<&Folder>,
    image: &Image,
    digests: &Digests,
    may_claim: bool,
) -> Option<BuildId> {
    let registry = root.and_then(|root| IdRegistry::open(root).ok());
    let is_usable = |id: &BuildId| {
        let claim = registry.as_ref().and_then(|registry| registry.is_for(id, digests));
        let entry = root.and_then(|root| root.beneath(&link_to(id), IfMissing::Refuse).ok());
        claim != Some(false) && entry.is_none_or(|entry| agrees(&entry, digests, claim.is_some()))
    };
    let own = image.build_id.clone().filter(|id| {
        may_claim
            && is_usable(id)
            && registry.as_ref().is_none_or(|registry| registry.claim(id, digests))
    });
    // In the copy it takes the place of the image's own, and so has its length.
    let len = image.build_id.as_ref().map_or(BuildId::MAX_LEN, |id| id.bytes().len());
    let derived = |salt| BuildId::derived(&[digests.joined().bytes(), &[salt]]);
    let mut others = (0..MAX_TRIES).map(|salt| BuildId::new(&derived(salt).bytes()[..len]));
    own.or_else(|| others.find(is_usable))
}

/// Whether only root and the invoking user can have written the image's files. Anybody else could
/// take the id of a library, and so give their names to the recordings that perf makes later.
pub fn is_trusted(image: &Image, user: &InvokingUser) -> bool {
    let is_safe = |file: &File| {
        file.metadata()
            .is_ok_and(|metadata| user.trusts(metadata.uid()) && metadata.mode() & 0o002 == 0)
    };
    image.files().all(|file| image_file::on_disk(file).is_some_and(is_safe))
}

/// Whether the entry holds nothing but these files, and storing them would add no symbol to it.
fn agrees(entry: &Folder, digests: &Digests, is_claimed: bool) -> bool {
    if is_claimed && is_ours(&entry.path_of("")) {
        return true;
    }
    let open = |name| open_regular(&entry.path_of(name)).ok();
    let has_symbols = |file: &File| {
        image_file::sections(file).is_ok_and(|sections| sections.named(".symtab").is_some())
    };
    let (elf, wanted) = (open(ELF_FILE), digests.debug.as_ref());
    let debug_agrees = match open(DEBUG_FILE) {
        Some(debug) => {
            (wanted.is_none() && elf.as_ref().is_some_and(has_symbols)) || is_copy(&debug, wanted)
        }
        None => wanted.is_none() || is_claimed || elf.as_ref().is_none_or(has_symbols),
    };
    open(VDSO_FILE).or_else(|| open(KERNEL_FILE)).is_none()
        && debug_agrees
        && elf.is_none_or(|elf| is_copy(&elf, Some(&digests.file)))
}
