//! The machine code behind a profile's frames, which only `annotate` needs.

use std::fmt;
use std::fs::File;
use std::time::SystemTime;

use rustc_hash::FxHashMap;
use sgxprof_core::addr::ElfAddr;
use sgxprof_core::image::{Identity, Image};
use sgxprof_os::image_file::{DiskFile, on_disk};
use sgxprof_os::target_fs::open_regular;

use super::frames::{ImageDwarfs, functions_at};
use super::images::{ImageId, Images};
use super::source::has_code;
use super::{FrameId, SourceLine};

/// An address in one of a recording's images.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CodeAddress {
    pub image: ImageId,
    pub at: ElfAddr,
}

pub struct RecordedCode {
    pub(super) images: Images,
    pub(super) dwarfs: ImageDwarfs,
    pub(super) addresses: FxHashMap<FrameId, CodeAddress>,
}

impl fmt::Debug for RecordedCode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RecordedCode").finish_non_exhaustive()
    }
}

impl RecordedCode {
    /// Markers, interpreted frames and those of a missing image have none.
    pub fn address_of(&self, frame: FrameId) -> Option<CodeAddress> {
        self.addresses.get(&frame).copied()
    }

    pub fn image(&self, id: ImageId) -> Option<&Image> {
        self.images.image(id).map(|image| &**image)
    }

    /// The image, if its own bytes were found and not just its names.
    pub fn image_with_code(&self, id: ImageId) -> Option<&Image> {
        self.image(id).filter(|image| {
            image.content.source().is_some() && image.headers.is_x86() && has_code(image)
        })
    }

    /// The earliest time at which a file of the image is known to have existed. A copy in the
    /// cache or in a pack is younger than its original.
    pub fn built(&self, id: ImageId) -> Option<SystemTime> {
        let image = self.image(id)?;
        let is_same = |file: &File| {
            image.fingerprint().is_some_and(|known| known.has_code_of(&DiskFile(file)))
        };
        let original = open_regular(&image.name).ok().filter(is_same);
        let files = image.files().filter_map(on_disk).chain(&original);
        files.filter_map(|file| file.metadata().ok()?.modified().ok()).min()
    }

    /// Returns the functions from the innermost on, each with the line that the address has in it.
    pub fn functions_at(&mut self, address: CodeAddress) -> Vec<(Identity, Option<SourceLine>)> {
        let CodeAddress { image: id, at } = address;
        let Some(image) = self.images.image(id) else { return Vec::new() };
        let search = self.images.part_search(id);
        let dwarf = self.dwarfs.get_mut(&id).and_then(|dwarf| dwarf.as_mut().ok()?.as_mut());
        functions_at(image, self.images.name(id), dwarf.map(|it| (it, search.as_ref())), at)
    }
}
