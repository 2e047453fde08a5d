//! What a pack holds beyond the recorded files: the other parts of their DWARF, and what debuginfod
//! servers have of an image that lacks its file or its DWARF.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use sgxprof_core::image::{BuildId, DebugFileQuery, Fingerprint, Image, VDSO};
use sgxprof_os::image_file;
use sgxprof_os::kernel::Kernel;
use sgxprof_os::target_fs::{Origin, View, debug_file};

use super::open_recorded;
use crate::debug_info::{Debuginfod, Part, PartSearch};
use crate::perf_data::{CacheFolder, Description, NamesFile};

/// The longest search for the parts of one image.
const MAX_SEARCH_TIME: Duration = Duration::from_secs(300);

/// Where a pack's files come from.
pub struct Sources {
    pub cache: CacheFolder,
    pub servers: Option<Debuginfod>,
}

#[derive(Default)]
pub struct Additions {
    /// It takes the place of the recorded debug file.
    pub debug: Option<File>,
    executable: Option<File>,
    /// It is loaded only if it may have other parts, or a server may add to it.
    image: Option<Image>,
}

impl Sources {
    /// `recorded` are the files that were found for the image whose mappings have `id` and `path`.
    pub fn additions(
        &self,
        recorded: &[NamesFile],
        (id, path): (&BuildId, &Path),
        description: Option<&Description>,
    ) -> Additions {
        let by_id_alone = Fingerprint { build_id: Some(id.clone()), ..Fingerprint::default() };
        let (fingerprint, path) =
            description.map_or((&by_id_alone, path), |known| (&known.fingerprint, &known.path));
        if Kernel::is_named(path) || path.ends_with(VDSO) {
            return Additions::default();
        }
        let [own, kept] = [false, true].map(|is_debug| {
            let found = recorded.iter().find(|file| file.is_debug_file() == is_debug)?;
            image_file::on_disk(found.content.file()?)
        });
        if self.servers.is_none() && ![own, kept].into_iter().flatten().any(Origin::is_needed_by) {
            return Additions::default();
        }
        let own = own.filter(|file| !debug_file::has_only_names(file));
        let servers = self.servers.as_ref();
        let executable = servers.filter(|_| own.is_none());
        let executable = executable.and_then(|servers| servers.executable(fingerprint, path));
        let mut debug = None;
        let find = |wanted: DebugFileQuery| {
            // Our copy may have another id than its original.
            let mut wanted = wanted;
            wanted.build_id = fingerprint.build_id.as_ref();
            let served = servers.into_iter().filter_map(|it| it.debug_file(&wanted, path));
            let served = served.inspect(|file| debug = file.try_clone().ok());
            let kept = kept.into_iter().flat_map(File::try_clone);
            debug_file::best(kept.chain(served)).map(image_file::boxed)
        };
        let file = own.or(executable.as_ref()).and_then(|file| file.try_clone().ok());
        let image =
            file.and_then(|file| Image::load(path.into(), image_file::content(file), find).ok());
        let origin = || Some(Origin { view: View::Own(open_recorded), given: Arc::default() });
        Additions { debug, executable, image: image.map(|image| Origin::attach(image, origin)) }
    }
}

impl Additions {
    /// Passes all but the debug file to `take`, until that says no.
    pub fn others(self, sources: &Sources, id: &BuildId, mut take: impl FnMut(Part) -> bool) {
        let name = CacheFolder::FETCHED_FILE.into();
        let entries = [sources.cache.entry_of(id)];
        if self.executable.is_none_or(|file| take(Part { name, file }))
            && let Some(image) = &self.image
            && let Some(search) = PartSearch::new(image, entries, sources.servers.as_ref())
        {
            search.collect(|_| false, MAX_SEARCH_TIME, take);
        }
    }
}
