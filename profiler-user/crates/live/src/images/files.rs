//! Finds the file that an image in memory was loaded from.

use std::collections::HashMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use sgxprof_core::ids::Time;
use sgxprof_core::image::{Headers, Image, InMemory};
use sgxprof_core::mapping::{Backing, former_path};
use sgxprof_core::memory::Memory;
use sgxprof_os::image_file::DiskFile;
use sgxprof_os::target_fs::{MAX_FOLDER_ENTRIES, Root, open_held, open_regular};
use sgxprof_os::{clock, procfs};

use super::library::Library;
use crate::processes::Process;

/// How long an [`Index`] trusts that a file has not been rebuilt.
const INDEX_LIFETIME: Duration = Duration::from_secs(10);

/// How many of a process's open files are tried.
const MAX_OPEN_FILES: usize = 4096;

/// The layouts of many candidates, so that each image does not open them all again.
#[derive(Debug, Default)]
pub struct Index {
    layouts: HashMap<PathBuf, Option<u64>>,
    since: Time,
}

impl Index {
    /// Those of `paths` that have `layout`.
    fn select(
        &mut self,
        paths: impl Iterator<Item = PathBuf>,
        layout: u64,
        open: impl Fn(&Path) -> Option<File>,
    ) -> impl Iterator<Item = (PathBuf, File)> {
        if clock::now().since(self.since) > INDEX_LIFETIME {
            *self = Self { layouts: HashMap::new(), since: clock::now() };
        }
        paths.filter_map(move |path| {
            let read = || Some(Headers::read(&DiskFile(open(&path)?)).ok()?.layout());
            let known = *self.layouts.entry(path.clone()).or_insert_with(read);
            let file = (known == Some(layout)).then(|| open(&path))??;
            Some((path, file))
        })
    }
}

/// Tries `--image`, the runtime's path for it, the command line, the process's open and mapped
/// files, the runtime's other files, and last those that other processes had.
pub fn find(
    library: &mut Library,
    process: &mut Process,
    found: &InMemory<impl Memory>,
    listed: Option<&Path>,
) -> Option<Arc<Image>> {
    let (pid, layout) = (process.pid, found.headers.layout());
    let matches = |(_, file): &(PathBuf, File)| found.came_from(&DiskFile(file));
    let given = library.given.iter().cloned();
    let given =
        library.given_index.select(given, layout, |path| open_regular(path).ok()).find(matches);
    if let Some((path, file)) = given {
        return library.load(&path, file, None).ok();
    }

    let of_process = Root::of(pid).ok().and_then(|root| {
        let open = |path: &Path| root.open(path).ok();
        let arguments = procfs::command_line(pid).into_iter().flat_map(with_value);
        let mapped = process.space.regions().filter_map(|region| match &region.backing {
            Backing::File { path, .. } => Some(root.inside(path)),
            _ => None,
        });
        let named = listed.map(PathBuf::from).into_iter().chain(arguments).chain(mapped);
        let named =
            named.filter_map(|path| Some((open(&path)?, path))).map(|(file, path)| (path, file));
        let held = procfs::open_files(pid, MAX_OPEN_FILES).filter_map(|link| {
            Some((root.inside(former_path(&fs::read_link(&link).ok()?)), open_held(&link)?))
        });
        let hinted = process.findings.hints.iter().flat_map(|hints| &hints.files);
        let mut budget = MAX_FOLDER_ENTRIES;
        let hinted = hinted.flat_map(|path| root.expand(path, &mut budget));
        let hinted = process.findings.index.select(hinted, layout, open);
        let (path, file) = named.chain(held).chain(hinted).find(matches)?;
        library.load(&root.absolute(&path), file, Some(&root)).ok()
    });

    // This process may have no right to those, and anybody can claim a build id.
    of_process.or_else(|| {
        let is_it = |image: &&Arc<Image>| {
            image.headers.layout() == layout
                && (image.content.source())
                    .is_some_and(|it| found.came_from(it) && found.has_code_of(it))
        };
        library.store.borrow().images().find(is_it).cloned()
    })
}

/// An argument, and the value of `--option=value`.
fn with_value(argument: PathBuf) -> impl Iterator<Item = PathBuf> {
    let value = argument.to_str().and_then(|text| Some(text.split_once('=')?.1.into()));
    [Some(argument), value].into_iter().flatten()
}
