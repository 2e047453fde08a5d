//! Finds and loads the file that an image came from.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::Read;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use nix::fcntl::open;
use nix::sys::stat::Mode;
use parking_lot::Mutex;
use sgxprof_core::addr::Addr;
use sgxprof_core::ids::Time;
use sgxprof_core::image::{Headers, Image, ImageInMemory};
use sgxprof_core::mapping::{Backing, Inode, former_path};
use sgxprof_core::memory::Memory;
use sgxprof_core::runtime::{self, ProcessFiles};
use sgxprof_os::image_file::{self, DiskFile};
use sgxprof_os::target_fs::{
    FileRights, MAX_FOLDER_ENTRIES, Origin, PATH_ONLY, Root, View, debug_file, given_files,
    has_inode, len_unless_sparse, open_descriptor, open_regular,
};

use super::cache::ImageCache;
use super::process::ProcessCode;
use crate::tuning::LAYOUT_INDEX_LIFE;

/// How many of a process's open files are tried.
const MAX_OPEN_FILES: usize = 4096;

/// The layouts of many candidate files, so that each image does not open them all again.
#[derive(Debug, Default)]
pub(super) struct LayoutIndex(Mutex<(Time, HashMap<PathBuf, Option<u64>>)>);

impl LayoutIndex {
    /// Opens those of `paths` that have `layout`. It holds no lock while it reads a file.
    fn select(
        &self,
        paths: impl Iterator<Item = PathBuf>,
        (layout, now): (u64, Time),
        open: impl Fn(&Path) -> Option<File>,
    ) -> impl Iterator<Item = (PathBuf, File)> {
        let mut index = self.0.lock();
        if now.since(index.0) > LAYOUT_INDEX_LIFE {
            *index = (now, HashMap::new());
        }
        paths.filter_map(move |path| {
            let known = self.0.lock().1.get(&path).copied();
            let own = known.unwrap_or_else(|| {
                let own = open(&path)
                    .and_then(|file| Some(Headers::read(&DiskFile(file)).ok()?.layout()));
                self.0.lock().1.insert(path.clone(), own);
                own
            });
            let file = (own == Some(layout)).then(|| open(&path))??;
            Some((path, file))
        })
    }
}

/// The files that all processes share: those of `--image`, and those already loaded.
#[derive(Default)]
pub(super) struct ImageFiles {
    cache: ImageCache,
    given: Arc<[PathBuf]>,
    given_layouts: LayoutIndex,
}

impl ImageFiles {
    pub fn new(given: &[PathBuf]) -> Result<Self> {
        Ok(Self { given: given_files(given)?.into(), ..Self::default() })
    }

    /// `root` is that of the process to which `path` means this file, unless it is our own path.
    fn load(&self, path: &Path, file: File, root: Option<&Root>) -> Result<Arc<Image>> {
        self.cache.get_or_load(file, |file| {
            len_unless_sparse(&file)?;
            let image = Image::load(path.to_owned(), image_file::content(file), |wanted| {
                debug_file::find(&wanted, path, root, &self.given)
            });
            Ok(Origin::attach(image?.corrected(runtime::corrections), || {
                let root = root.map(Root::try_clone).transpose().ok()?;
                let view = root.map_or(View::Own(open_regular), View::Target);
                Some(Origin { view, given: Arc::clone(&self.given) })
            }))
        })
    }

    /// The image of the file at `path`, if that has this `inode` and is loaded already. The file is
    /// not opened, which on a network's file system would wait for the server.
    fn loaded(&self, path: &Path, inode: Inode) -> Option<Arc<Image>> {
        let handle = open(path, PATH_ONLY, Mode::empty()).ok().map(File::from)?;
        self.cache.get(image_file::version(&handle).ok().filter(|_| has_inode(&handle, inode))?)
    }

    /// The image of a host's mapping. The mapping's own link works for a deleted file and in any
    /// namespace, but only while the process lives.
    pub fn of_mapping(
        &self,
        process: &ProcessCode,
        range: &Range<Addr>,
        path: &Path,
        inode: Inode,
    ) -> Result<Arc<Image>> {
        let link = process.machine.mapped_file(process.pid, range);
        if let Some(image) = self.loaded(&link, inode) {
            return Ok(image);
        }
        let root = process.machine.root(process.pid).ok();
        let is_mapped = |file: &File| has_inode(file, inode);
        // The kernel's reports have the path as the process sees it, and /proc as we do.
        let open = |root: &Root| {
            [path, &root.inside(path)]
                .iter()
                .find_map(|path| root.open(path).ok().filter(is_mapped))
        };
        let file = (open_regular(&link).ok().filter(is_mapped))
            .or_else(|| open(root.as_ref()?))
            .or_else(|| open(&Root::own(process.rights_here.clone()?).ok()?))
            .context("the file that was mapped is gone")?;
        // A process that has ended may have given its rights up since we saw them.
        let root = root.map_or_else(|| Root::own(FileRights::default()), Ok)?;
        self.load(path, file, Some(&root))
    }

    /// The image of the file that a loader has copied into memory. It tries `--image`, the
    /// process's own files, and last those that other processes had. `listed` is the runtime's path.
    pub fn of_copy(
        &self,
        process: &ProcessCode,
        found: &ImageInMemory<impl Memory>,
        listed: Option<&Path>,
    ) -> Option<Arc<Image>> {
        let (layout, now) = (found.headers.layout(), process.machine.now());
        let given = self.given.iter().cloned();
        let mut given =
            self.given_layouts.select(given, (layout, now), |path| open_regular(path).ok());
        if let Some((path, file)) = given.find(|(_, file)| found.came_from(&DiskFile(file))) {
            return self.load(&path, file, None).ok();
        }
        // This process may have no right to another's file, and anybody can claim a build id.
        let is_the_same = |image: &Arc<Image>| {
            image.headers.layout() == layout
                && (image.content.source())
                    .is_some_and(|source| found.came_from(source) && found.has_code_of(source))
        };
        self.among_own_files(process, found, listed)
            .or_else(|| self.cache.images().into_iter().find(is_the_same))
    }

    /// Tries the runtime's path, the command line, the mapped and the open files, and the
    /// runtime's other files.
    fn among_own_files(
        &self,
        process: &ProcessCode,
        found: &ImageInMemory<impl Memory>,
        listed: Option<&Path>,
    ) -> Option<Arc<Image>> {
        let ProcessCode { pid, machine, .. } = process;
        let root = machine.root(*pid).ok()?;
        let open = |path: &Path| root.open(path).ok();
        let arguments = machine.command_line(*pid).into_iter().flat_map(with_value);
        let mapped = process.regions.iter().filter_map(|(_, region)| match &region.backing {
            Backing::File { path, .. } => Some(root.inside(path)),
            _ => None,
        });
        let named = listed.map(PathBuf::from).into_iter().chain(arguments).chain(mapped);
        let named = named.filter_map(|path| open(&path).map(|file| (path, file)));
        let held = machine.open_files(*pid, MAX_OPEN_FILES).into_iter().filter_map(|link| {
            Some((root.inside(former_path(&fs::read_link(&link).ok()?)), open_descriptor(&link)?))
        });
        let mut entries_left = MAX_FOLDER_ENTRIES;
        let hinted = process.hints.iter().flat_map(|hints| &hints.files);
        let hinted = hinted.flat_map(|path| root.expand(path, &mut entries_left));
        let hinted = process.layouts.select(hinted, (found.headers.layout(), machine.now()), open);
        let (path, file) =
            named.chain(held).chain(hinted).find(|(_, file)| found.came_from(&DiskFile(file)))?;
        self.load(&root.absolute(&path), file, Some(&root)).ok()
    }
}

/// An argument, and the value of `--option=value`.
fn with_value(argument: PathBuf) -> impl Iterator<Item = PathBuf> {
    let value = argument.to_str().and_then(|text| Some(text.split_once('=')?.1.into()));
    [Some(argument), value].into_iter().flatten()
}

/// The files as one process sees them, for its runtime's module.
pub(super) struct SeenFrom<'a>(pub &'a ImageFiles, pub &'a Root);

impl ProcessFiles for SeenFrom<'_> {
    fn read(&self, path: &Path, most: u64) -> Option<Vec<u8>> {
        let mut bytes = Vec::new();
        self.1.open(path).ok()?.take(most).read_to_end(&mut bytes).ok().map(|_| bytes)
    }

    fn image(&self, path: &Path) -> Option<Arc<Image>> {
        let Self(files, root) = self;
        let load =
            |path: &Path| files.load(&root.absolute(path), root.open(path).ok()?, Some(root)).ok();
        // The path of a mapping comes from /proc, and so is as we see it.
        let inside = || Some(root.inside(path)).filter(|inside| path.has_root() && inside != path);
        load(path).or_else(|| load(&inside()?))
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
        let (files, mut file) = (ImageFiles::default(), tempfile::NamedTempFile::new().unwrap());
        file.write_all(&small_elf()).unwrap();
        let (path, number) = (file.path().to_owned(), file.as_file().metadata().unwrap().ino());
        let loaded = |number| files.loaded(&path, Inode { number, device: None });
        assert!(loaded(number).is_none());
        let image = files.load(&path, file.reopen().unwrap(), None).unwrap();
        assert!(loaded(number).is_some_and(|loaded| Arc::ptr_eq(&loaded, &image)));
        assert!(loaded(number + 1).is_none());
        file.write_all(b"more").unwrap();
        assert!(loaded(number).is_none());
    }
}
