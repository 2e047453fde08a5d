//! Where an image's file was found, which decides how the paths within it are opened.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use sgxprof_core::image::Image;

use super::{Root, descriptor_path};
use crate::image_file;

/// Opens a path in our own root.
pub type Open = fn(&Path) -> io::Result<File>;

pub enum View {
    /// Paths mean what they do to a target, and are opened with its rights.
    Target(Root),
    Own(Open),
}

pub struct Origin {
    pub view: View,
    /// The files of `--image`.
    pub given: Arc<[PathBuf]>,
}

impl Origin {
    /// Leaves an origin with the image, if its DWARF may refer to other files. Others get none, since
    /// a target's root holds descriptors open.
    pub fn attach(mut image: Image, origin: impl FnOnce() -> Option<Self>) -> Image {
        if image.dwarf_file().and_then(image_file::on_disk).is_some_and(Self::is_needed_by) {
            image.origin = origin().map(|origin| Box::new(origin) as _);
        }
        image
    }

    /// Whether the file's DWARF may refer to other files.
    pub fn is_needed_by(file: &File) -> bool {
        let sections = image_file::sections(file).unwrap_or_default();
        let signs = [".gnu_debugaltlink", ".debug_sup", ".debug_addr"];
        signs.iter().any(|name| sections.debug(name).is_some())
    }

    pub fn of(image: &Image) -> Option<&Self> {
        image.origin.as_ref()?.downcast_ref()
    }

    pub fn open(&self, path: &Path) -> io::Result<File> {
        match &self.view {
            View::Target(root) => root.open(path),
            View::Own(open) => open(path),
        }
    }

    /// The path of an open file, without symbolic links.
    pub fn path_of(&self, file: &File) -> Option<PathBuf> {
        let path = fs::read_link(descriptor_path(file)).ok()?;
        Some(if let View::Target(root) = &self.view { root.inside(&path) } else { path })
    }
}
