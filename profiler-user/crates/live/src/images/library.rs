//! The image files that all processes share: those of `--image`, and those already loaded.

use std::cell::RefCell;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use nix::fcntl::open;
use nix::sys::stat::Mode;
use sgxprof_core::image::Image;
use sgxprof_core::mapping::Inode;
use sgxprof_core::runtime;
use sgxprof_core::runtime::Files;
use sgxprof_os::image_file;
use sgxprof_os::target_fs::{HANDLE, Root, debug_file, given_files, has_inode, solid_len};

use super::files;
use super::store::Store;

#[derive(Default)]
pub struct Library {
    pub store: RefCell<Store>,
    /// Absolute paths of ours.
    pub given: Vec<PathBuf>,
    pub given_index: files::Index,
}

impl Library {
    pub fn new(given: &[PathBuf]) -> Result<Self> {
        Ok(Self { given: given_files(given)?, ..Self::default() })
    }

    /// `root` is that of the process to which `path` means this file, unless it is our own path.
    pub fn load(&self, path: &Path, file: File, root: Option<&Root>) -> Result<Arc<Image>> {
        self.store.borrow_mut().get_or_load(file, |file| {
            solid_len(&file)?;
            let image = Image::load(path.to_owned(), image_file::content(file), |wanted| {
                debug_file::find(&wanted, path, root, &self.given)
            });
            Ok(image?.corrected(runtime::corrections))
        })
    }

    /// The image of the file at `path`, if that has this `inode` and is loaded already. The file is
    /// not opened, which on a network's file system would wait for the server.
    pub fn loaded(&self, path: &Path, inode: Inode) -> Option<Arc<Image>> {
        let handle = open(path, HANDLE, Mode::empty()).ok().map(File::from)?;
        let version = image_file::version(&handle).ok().filter(|_| has_inode(&handle, inode))?;
        self.store.borrow_mut().get(version)
    }

    pub fn seen_from<'a>(&'a self, root: &'a Root) -> impl Files + 'a {
        SeenFrom(self, root)
    }
}

struct SeenFrom<'a>(&'a Library, &'a Root);

impl Files for SeenFrom<'_> {
    fn read(&self, path: &Path, most: u64) -> Option<Vec<u8>> {
        let mut bytes = Vec::new();
        self.1.open(path).ok()?.take(most).read_to_end(&mut bytes).ok().map(|_| bytes)
    }

    fn image(&self, path: &Path) -> Option<Arc<Image>> {
        let Self(library, root) = self;
        let load = |path: &Path| {
            library.load(&root.absolute(path), root.open(path).ok()?, Some(root)).ok()
        };
        // That of a mapping is from /proc.
        load(path)
            .or_else(|| load(&Some(root.inside(path)).filter(|it| path.has_root() && it != path)?))
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::unix::fs::MetadataExt;

    use sgxprof_core::image::example::small_elf;

    use super::*;

    #[test]
    fn a_loaded_image_stands_only_for_the_same_version_of_the_same_file() {
        let (library, mut file) = (Library::default(), tempfile::NamedTempFile::new().unwrap());
        file.write_all(&small_elf()).unwrap();
        let (path, number) = (file.path().to_owned(), file.as_file().metadata().unwrap().ino());
        let loaded = |number| library.loaded(&path, Inode { number, device: None });
        assert!(loaded(number).is_none());
        let image = library.load(&path, file.reopen().unwrap(), None).unwrap();
        assert!(loaded(number).is_some_and(|it| Arc::ptr_eq(&it, &image)));
        assert!(loaded(number + 1).is_none());
        file.write_all(b"more").unwrap();
        assert!(loaded(number).is_none());
    }
}
