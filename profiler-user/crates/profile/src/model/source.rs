//! Finds the files of a recording's images.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use anyhow::Result;
use itertools::Itertools;
use sgxprof_core::image::{
    BuildId, Content, DebugFileQuery, Digest, Fingerprint, Headers, Image, VDSO,
};
use sgxprof_core::runtime;
use sgxprof_os::image_file::DiskFile;
use sgxprof_os::kernel::Kernel;
use sgxprof_os::sudo::InvokingUser;
use sgxprof_os::target_fs::{Open, Origin, View, debug_file, open_regular};
use sgxprof_os::{image_file, target_fs};

use super::recording::{PackedSymbols, Recording};
use super::unpack::Wanted;
use crate::debug_info::{Debuginfod, PartSearch};
use crate::perf_data::{CacheFolder, Description, NamesFile, files_of_modules};

/// Where a recording's names are.
pub struct Files {
    caches: Vec<CacheFolder>,
    /// It opens the paths that the recording names.
    open: Open,
    given: Arc<[PathBuf]>,
    given_by_id: HashMap<BuildId, Vec<PathBuf>>,
    /// A pack's symbols, which go before the caches.
    packed: OnceLock<Option<PackedSymbols>>,
    pack_beside: Option<PathBuf>,
    servers: Option<Debuginfod>,
}

impl Files {
    /// `images` are those of `--image`.
    pub(super) fn of_user(images: &[PathBuf]) -> Result<Self> {
        let user = InvokingUser::detect();
        let files = Self::new(Vec::from_iter(CacheFolder::of(&user)), open_regular, images)?;
        Ok(Self { servers: Debuginfod::from_environment(&user), ..files })
    }

    /// `symbols` are those of the pack that is being read, and `beside` is a pack of the recording that is.
    pub(super) fn use_pack(&mut self, symbols: Option<PackedSymbols>, beside: Option<PathBuf>) {
        self.packed = symbols.map_or_else(OnceLock::new, |symbols| Some(symbols).into());
        self.pack_beside = beside;
    }

    /// A pack beside its recording is unpacked only once an image is needed.
    fn packed(&self) -> Option<&CacheFolder> {
        let unpack = || Recording::open(self.pack_beside.as_ref()?, Wanted::All).ok()?.symbols;
        Some(&self.packed.get_or_init(unpack).as_ref()?.folder)
    }

    fn caches(&self) -> impl Iterator<Item = &CacheFolder> {
        self.packed().into_iter().chain(&self.caches)
    }

    /// These files are never asked of a debuginfod server.
    pub fn new(caches: Vec<CacheFolder>, open: Open, images: &[PathBuf]) -> Result<Self> {
        let given = target_fs::given_files(images)?;
        let id_of = |path: &Path| image_file::build_id(&open_regular(path).ok()?).ok()?;
        let with_ids = given.iter().filter_map(|path| Some((id_of(path)?, path.clone())));
        let given_by_id = with_ids.into_group_map();
        let (given, (packed, servers, pack_beside)) = (given.into(), Default::default());
        Ok(Self { caches, open, given, given_by_id, packed, servers, pack_beside })
    }

    pub fn has_given(&self) -> bool {
        !self.given.is_empty()
    }

    /// Finds the files that the DWARF of `image` refers to. Its mappings have `id`.
    pub(super) fn part_search<'a>(
        &'a self,
        image: &'a Image,
        id: Option<&BuildId>,
    ) -> Option<PartSearch<'a>> {
        let entries = self.caches().filter_map(|cache| Some(cache.entry_of(id?)));
        PartSearch::new(image, entries, self.servers.as_ref())
    }

    /// What the debuginfod servers have been asked for in vain.
    pub(super) fn notes(&self) -> Vec<String> {
        self.servers.iter().flat_map(Debuginfod::notes).collect()
    }

    /// The image whose mappings have this id and path.
    pub fn by_id(
        &self,
        (id, path): (&BuildId, &Path),
        description: Option<&Description>,
    ) -> Option<Image> {
        let kept =
            self.caches().flat_map(|cache| cache.files_of((id, path), description, self.open));
        let (debug, own): (Vec<_>, Vec<_>) = kept.partition(NamesFile::is_debug_file);
        let mut own = own.into_iter().map(|file| file.content);
        if Kernel::is_named(path) {
            let running = || Kernel::running_as_elf(id).map(Content::Generated);
            return Image::load(path.into(), own.next_back().or_else(running)?, |_| None).ok();
        }
        // The cache gets a module's names only when its recording ends.
        if own.len() == 0
            && let Some(module) = files_of_modules([(id, path)], None).pop()
        {
            return Image::load(path.into(), Content::Generated(module.bytes), |_| None).ok();
        }
        let by_id_alone = Fingerprint { build_id: Some(id.clone()), ..Fingerprint::default() };
        let (fingerprint, path) =
            description.map_or((&by_id_alone, path), |known| (&known.fingerprint, &known.path));
        let debug = debug.iter().find_map(|file| file.content.file().and_then(image_file::on_disk));
        let fetched = self.packed().and_then(|pack| pack.fetched_debug_file(id));
        let load = |content| self.load(path, content, Some(fingerprint), [debug, fetched.as_ref()]);
        let digest = fingerprint.digests.as_ref().map(|digests| &digests.file);
        let is_recorded = |file: &File| digest.is_some_and(|digest| digest.is_of(&DiskFile(file)));
        let (same, similar): (Vec<_>, Vec<_>) =
            self.given_with_code(fingerprint).partition(is_recorded);
        let recorded = same.into_iter().map(image_file::content).chain(own).find_map(load);
        // Another file of the same program is of use only if it adds names. What the recorder made
        // from an enclave's memory has the exported ones alone.
        let is_whole = |image: &Image| {
            image.debug_file.is_some()
                || (!image.is_stripped && (digest.is_some() || description.is_none()))
        };
        if recorded.as_ref().is_some_and(is_whole) {
            return recorded;
        }
        let similar = similar.into_iter().map(image_file::content).filter_map(load);
        let found = most_names(recorded.into_iter().chain(similar));
        if found.as_ref().is_some_and(has_code) {
            return found;
        }
        let packed = self.packed().and_then(|pack| pack.fetched_executable(id));
        let served = || self.servers.as_ref()?.executable(fingerprint, path);
        let served = packed.filter(|file| fingerprint.has_code_of(&DiskFile(file))).or_else(served);
        most_names(served.map(image_file::content).and_then(load).into_iter().chain(found))
    }

    /// The images of `--image` that have this build id.
    pub fn given_with_id(&self, id: &BuildId, path: &Path) -> Vec<Image> {
        let fingerprint = Fingerprint { build_id: Some(id.clone()), ..Fingerprint::default() };
        let files = self.given_with_code(&fingerprint).map(image_file::content);
        files.filter_map(|content| self.load(path, content, None, [None; 2])).collect()
    }

    /// The files of `--image` that hold this program. A separate debug file has no code.
    fn given_with_code(&self, fingerprint: &Fingerprint) -> impl Iterator<Item = File> {
        let paths = match &fingerprint.build_id {
            Some(id) => self.given_by_id.get(id).map_or(&[][..], Vec::as_slice),
            None if fingerprint.code.is_some() => &self.given,
            None => &[],
        };
        let is_loadable = |file: &File| {
            Headers::read(&DiskFile(file))
                .is_ok_and(|headers| headers.code().any(|segment| segment.len > 0))
        };
        let files = paths.iter().filter_map(|path| open_regular(path).ok());
        files.filter(move |file| is_loadable(file) && fingerprint.has_code_of(&DiskFile(file)))
    }

    /// The files that may be the one that was recorded as `path`, without an id.
    pub fn by_name<'a>(&'a self, path: &'a Path) -> impl Iterator<Item = Image> {
        let own = std::iter::once_with(move || self.of_file(path, (self.open)(path).ok()?));
        self.given_by_name(path).chain(own.flatten())
    }

    /// The files of `--image` that have the name of `path`.
    pub(super) fn given_by_name<'a>(&'a self, path: &'a Path) -> impl Iterator<Item = Image> {
        let given = self.given.iter().filter(move |given| given.file_name() == path.file_name());
        given.filter_map(|given| self.of_file(given, open_regular(given).ok()?))
    }

    pub(super) fn of_file(&self, path: &Path, file: File) -> Option<Image> {
        self.load(path, image_file::content(file), None, [None; 2])
    }

    /// The files that may be a kernel module with this id. The caller must check that.
    pub(super) fn candidates(&self, id: &BuildId, path: &Path) -> impl Iterator<Item = File> {
        let kept = self.caches().map(|cache| cache.entry_of(id).join(CacheFolder::ELF_FILE));
        let stem = path.file_prefix();
        let given = self.given.iter().filter(move |given| given.file_prefix() == stem).cloned();
        given.chain(kept).chain([path.into()]).filter_map(|path| (self.open)(&path).ok())
    }

    /// `kept` is the debug file that was recorded, and `fetched` one that a pack got from a server.
    fn load(
        &self,
        path: &Path,
        content: Content,
        fingerprint: Option<&Fingerprint>,
        [kept, fetched]: [Option<&File>; 2],
    ) -> Option<Image> {
        let find = |wanted: DebugFileQuery| {
            // Our copy may have another id than its original.
            let mut wanted = wanted;
            let digests = fingerprint.and_then(|fingerprint| fingerprint.digests.as_ref());
            if digests.is_some() {
                wanted.build_id = fingerprint?.build_id.as_ref();
            }
            let recorded: Option<&Digest> = digests.and_then(|digests| digests.debug.as_ref());
            // What was recorded may be just the file that we made of its MiniDebugInfo.
            let recorded = recorded.filter(|_| !wanted.has_mini_debug_info());
            let is_recorded =
                |file: &File| recorded.is_none_or(|digest| digest.is_of(&DiskFile(file)));
            let given = || debug_file::among(&wanted, &self.given);
            let fetched = fetched.filter(|file| debug_file::has_code_of(&wanted, file));
            let servers = self.servers.as_ref().filter(|_| !path.ends_with(VDSO));
            let all = (kept.into_iter().flat_map(File::try_clone))
                .chain(debug_file::in_usual_places(&wanted, path, None).filter(is_recorded))
                .chain(given().filter(is_recorded))
                .chain(given())
                .chain(fetched.into_iter().flat_map(File::try_clone))
                .chain(servers.into_iter().filter_map(|servers| servers.debug_file(&wanted, path)));
            debug_file::best(all).map(image_file::boxed)
        };
        let image = Image::load(path.into(), content, find).ok()?.corrected(runtime::corrections);
        let (view, given) = (View::Own(self.open), Arc::clone(&self.given));
        Some(Origin::attach(image, || Some(Origin { view, given })))
    }
}

/// Whether more was found than a file of names.
pub fn has_code(image: &Image) -> bool {
    let file = image.content.file().and_then(image_file::on_disk);
    file.is_none_or(|file| !debug_file::has_only_names(file))
}

/// The first of those that name the most functions.
pub fn most_names(images: impl Iterator<Item = Image>) -> Option<Image> {
    images.min_by_key(|image| Reverse(image.symbols.iter().count()))
}
