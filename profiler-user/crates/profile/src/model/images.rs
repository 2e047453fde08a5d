//! The images that a recording maps, loaded when a sample first needs them.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, ensure};
use itertools::Itertools;
use sgxprof_core::addr::{Addr, Bias, FileOffset, PAGE};
use sgxprof_core::image::{BuildId, Extent, Image, MappedImage, UnreadableSection};
use sgxprof_os::kernel::Kernel;
use sgxprof_os::target_fs::debug_file;

use super::inputs::listed;
use super::perf::PerfImage;
use super::recording::PackedSymbols;
use super::source::{Files, most_names};
use crate::debug_info::PartSearch;
use crate::model::UNKNOWN;
use crate::perf_data::{Description, Descriptions, MAX_IMAGES, MappingRecord, Producer};
use crate::schema::{ListedImage, Totals};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ImageId(u32);

/// How the recorder's notice on an enclave image without a file begins.
const NO_FILE_NOTICE: &str = "No file matches the enclave image";

/// That of arm64.
const LARGEST_PAGE: u64 = 64 << 10;

/// What a recording says of a file.
#[derive(Clone, PartialEq, Eq, Hash)]
struct RecordedFile {
    path: PathBuf,
    build_id: Option<BuildId>,
    /// The offset and length of the code, where the recording has no description of it.
    code: Option<(u64, u64)>,
    /// Version 0.1.0 tells only in its totals that it has found no file for an enclave's image.
    without_file: Option<ListedImage>,
    /// It is present if perf has recorded the file.
    perf: Option<PerfImage>,
}

struct ImageEntry {
    recorded: RecordedFile,
    name: Arc<str>,
    /// Where its first mapping starts.
    start: Addr,
    /// The number of the first recording that has it.
    recording: usize,
    image: OnceCell<Option<Arc<Image>>>,
}

impl ImageEntry {
    fn notes_on_sections(&self) -> impl Iterator<Item = String> {
        let unreadable = self.image.get().into_iter().flatten().flat_map(|image| &image.unreadable);
        unreadable.map(|UnreadableSection { name, why }| {
            format!(
                "The section {name} of {} cannot be read: {why}. Rebuild or reinstall it, and \
                 record again.",
                self.name
            )
        })
    }

    /// Whether more than a file of exported names was found. Such a file has the mappings' id, and no code.
    fn has_file(&self) -> bool {
        let image = self.image.get().and_then(Option::as_ref);
        image.is_some_and(|image| {
            image.build_id != self.recorded.build_id || !image.rules.eh_frame.is_empty()
        })
    }
}

pub struct Images {
    files: Files,
    pub producer: Producer,
    pub descriptions: Descriptions,
    entries: Vec<ImageEntry>,
    ids: HashMap<RecordedFile, ImageId>,
    recordings: usize,
    /// The notes on images that an earlier recording lacked, and that are being looked for again.
    earlier_notes: BTreeSet<String>,
}

impl Images {
    pub fn new(files: Files) -> Self {
        let (producer, descriptions, entries, ids, recordings, earlier_notes) = Default::default();
        Self { files, producer, descriptions, entries, ids, recordings, earlier_notes }
    }

    /// The images of earlier recordings stay loaded. A pack may bring those that were missing.
    pub fn begin_file(
        &mut self,
        producer: Producer,
        symbols: Option<PackedSymbols>,
        pack: Option<PathBuf>,
    ) {
        let has_pack = symbols.is_some() || pack.is_some();
        for index in (0..self.entries.len()).filter(|_| has_pack) {
            let entry = &self.entries[index];
            if matches!(entry.image.get(), Some(None)) && entry.recorded.perf.is_none() {
                self.earlier_notes.extend(self.note_on_file(entry));
                self.entries[index].image.take();
            }
        }
        (self.producer, self.recordings) = (producer, self.recordings + 1);
        self.files.use_pack(symbols, pack);
    }

    pub fn add(&mut self, mapping: &MappingRecord, totals: Option<&Totals>) -> Result<ImageId> {
        let (start, build_id) = (mapping.range.start, mapping.build_id.clone());
        let is_described = build_id.as_ref().is_some_and(|id| self.descriptions.get(id).is_some());
        let is_code_of_none = ["//anon", "[unknown-code]"].map(Path::new).contains(&mapping.path);
        let may_lack_file = mapping.in_enclave && !is_described && !is_code_of_none;
        let totals = totals.filter(|totals| may_lack_file && totals.version == 1);
        let listed = totals.and_then(|totals| totals.image_at(mapping.pid, start));
        let without_file = listed.filter(|listed| listed.path.is_none()).cloned();
        let code = (self.producer == Producer::Gramine || without_file.is_some())
            .then_some((mapping.offset.0, mapping.range.end.0 - start.0));
        let path = mapping.path.into();
        self.id_of(RecordedFile { path, build_id, code, without_file, perf: None }, start)
    }

    pub fn add_perf(
        &mut self,
        path: &Path,
        build_id: Option<BuildId>,
        image: PerfImage,
        start: Addr,
    ) -> Result<ImageId> {
        let (path, perf) = (path.into(), Some(image));
        self.id_of(RecordedFile { path, build_id, code: None, without_file: None, perf }, start)
    }

    fn id_of(&mut self, recorded: RecordedFile, start: Addr) -> Result<ImageId> {
        let id = *self.ids.entry(recorded).or_insert_with_key(|recorded| {
            let name = recorded.perf.as_ref().and_then(PerfImage::name);
            let name = name.map_or_else(|| short_name(&recorded.path), Arc::from);
            let (recorded, recording) = (recorded.clone(), self.recordings);
            self.entries.push(ImageEntry {
                recorded,
                name,
                start,
                recording,
                image: OnceCell::new(),
            });
            ImageId(self.entries.len() as u32 - 1)
        });
        ensure!(self.entries.len() <= MAX_IMAGES, "it names over {MAX_IMAGES} images");
        Ok(id)
    }

    pub fn name(&self, id: ImageId) -> &str {
        &self.entries[id.0 as usize].name
    }

    fn description(&self, recorded: &RecordedFile) -> Option<&Description> {
        self.descriptions.get(recorded.build_id.as_ref()?)
    }

    pub fn image(&self, id: ImageId) -> Option<&Arc<Image>> {
        let ImageEntry { recorded, image, .. } = &self.entries[id.0 as usize];
        image.get_or_init(|| self.load(recorded).map(Arc::new)).as_ref()
    }

    fn load(&self, recorded: &RecordedFile) -> Option<Image> {
        let RecordedFile { path, build_id, code, without_file, perf } = recorded;
        if let Some(perf) = perf {
            return perf.load(path, build_id.as_ref(), &self.files);
        }
        let has_code = |image: &Image| code.is_some_and(|code| has_code_at(image, code));
        if self.producer == Producer::Gramine {
            return self.files.by_name(path).find(has_code);
        }
        let by_id = |id| self.files.by_id((id, path), self.description(recorded));
        let kept = build_id.as_ref().and_then(by_id);
        let Some(id) = without_file.as_ref().and_then(|listed| listed.build_id.as_ref()) else {
            return kept;
        };
        let has_exports = |image: &Image| {
            let mut exported = kept.iter().flat_map(|image| image.symbols.iter());
            exported.all(|symbol| {
                image.symbols.at(symbol.start).is_some_and(|own| own.start == symbol.start)
            })
        };
        let given = self.files.given_with_id(id, path).into_iter();
        most_names(given.filter(|image| has_code(image) && has_exports(image))).or(kept)
    }

    /// Finds the files that the image's DWARF refers to.
    pub fn part_search(&self, id: ImageId) -> Option<PartSearch<'_>> {
        let recorded = self.entries[id.0 as usize].recorded.build_id.as_ref();
        self.files.part_search(self.image(id)?, recorded)
    }

    /// The image of a mapping that has the file's `offset` at `start`.
    pub fn place(&self, id: ImageId, start: Addr, offset: FileOffset) -> Option<MappedImage> {
        let image = self.image(id)?;
        let bias = match &self.entries[id.0 as usize].recorded.perf {
            Some(PerfImage::Kernel { anchor, .. }) => {
                Bias::between(image.symbol(anchor)?.start, start)
            }
            _ if Kernel::is_named(&image.name) => {
                Bias::between(image.symbol("_text")?.start, start)
            }
            _ if image.headers.is_x86() => image.bias_of_mapping(start, offset)?,
            // With larger pages, the mapping can begin before the code.
            _ => (0..LARGEST_PAGE)
                .step_by(PAGE as usize)
                .find_map(|skip| image.bias_of_mapping(start.plus(skip), offset.plus(skip)))?,
        };
        Some(MappedImage::new(Arc::clone(image), bias))
    }

    /// Drops the recorder's advice to name a file once files are named. [`Self::notes`] then says
    /// what is still missing.
    pub fn drop_followed_advice(&self, totals: &mut Totals) {
        let mut lacking = self.entries.iter().filter(|entry| self.had_no_file(entry)).peekable();
        let is_followed = self.files.has_given()
            || (lacking.peek().is_some() && lacking.all(ImageEntry::has_file));
        totals.notices.retain(|notice| !(is_followed && notice.starts_with(NO_FILE_NOTICE)));
    }

    /// Whether the recorder found it only in an enclave's memory.
    fn had_no_file(&self, entry: &ImageEntry) -> bool {
        let description = self.description(&entry.recorded);
        entry.recorded.without_file.is_some()
            || description.is_some_and(|description| description.digests().is_none())
    }

    /// What keeps the images that samples have needed from having all their names.
    pub fn notes(&self, totals: Option<&Totals>) -> Vec<String> {
        let mut notices = totals.iter().flat_map(|totals| &totals.notices);
        let advice = notices.find(|notice| notice.starts_with(NO_FILE_NOTICE));
        let note = |entry| match self.had_no_file(entry) {
            true => self.note_on_enclave_image(entry, advice),
            false => self.note_on_file(entry),
        };
        let of_sections = self.entries.iter().flat_map(ImageEntry::notes_on_sections);
        let all = self.entries.iter().filter_map(note).chain(of_sections);
        let all = all.chain(self.earlier_notes.iter().cloned()).chain(self.notes_of_perf());
        all.chain(self.note_on_builds()).chain(self.files.notes()).unique().collect()
    }

    /// A file of another machine can lack hundreds of images, so there is one note for each reason.
    fn notes_of_perf(&self) -> impl Iterator<Item = String> {
        let mut by_reason = BTreeMap::<_, BTreeSet<_>>::new();
        for entry in self.entries.iter().filter(|entry| matches!(entry.image.get(), Some(None))) {
            let RecordedFile { perf, build_id, .. } = &entry.recorded;
            if let Some(note) = perf.as_ref().and_then(|perf| perf.absence(build_id.is_some())) {
                by_reason.entry(note).or_default().insert(&entry.name);
            }
        }
        by_reason.into_iter().map(|(note, names)| note.replace("{}", &listed(names.iter())))
    }

    /// The images that were first seen after a recording with another build of them, each with the
    /// number of its own recording.
    pub fn later_builds(&self) -> HashMap<ImageId, usize> {
        let mut first = HashMap::new();
        let later = (0..).zip(&self.entries).filter_map(|(id, entry)| {
            let build = &entry.image.get()?.as_ref()?.perf_id;
            let (recording, own) = *first.entry(&entry.name).or_insert((entry.recording, build));
            (recording != entry.recording && own != build).then_some((ImageId(id), entry.recording))
        });
        later.collect()
    }

    fn note_on_builds(&self) -> Option<String> {
        let names = BTreeSet::from_iter(self.later_builds().into_keys().map(|id| self.name(id)));
        (!names.is_empty()).then(|| {
            format!(
                "The recordings have different builds of {}. Each sample is named by its own, and \
                 functions are added up by name, so a line may be that of any build.",
                listed(names.iter())
            )
        })
    }

    /// Why an image that names a debug file has none. A distribution's files all name one, so for
    /// those its absence is no news.
    pub fn note_on_link(&self, id: ImageId) -> Option<String> {
        let image = self.image(id).filter(|image| image.debug_file.is_none())?;
        let file = image.content.source()?;
        let (link, name) = (image.headers.sections(file).ok()?.debug_link(file)?, self.name(id));
        let problem = match debug_file::mismatch(&link, &image.name) {
            Some(path) => format!("{} is damaged or from another build", path.display()),
            None if image.is_stripped || debug_file::is_from_package(&image.name) => return None,
            None => format!("{} was not found", link.name.display()),
        };
        Some(format!(
            "{name} lacks source lines and inlined functions, since its debug file {problem}. \
             Name the right one with --image."
        ))
    }

    fn own_build_id(&self, recorded: &RecordedFile) -> Option<&BuildId> {
        self.description(recorded)?.fingerprint.build_id.as_ref()
    }

    /// `advice` is the recorder's notice.
    fn note_on_enclave_image(&self, entry: &ImageEntry, advice: Option<&String>) -> Option<String> {
        let (image, listed) = (entry.image.get()?, entry.recorded.without_file.as_ref());
        let id = self.own_build_id(&entry.recorded).or_else(|| listed?.build_id.as_ref());
        // A library OS's vDSO has no file either, and exports all its functions.
        let is_meant = |listed: &ListedImage| {
            advice.is_some_and(|text| text.contains(&listed.address.to_string()))
        };
        let needs_none = image.is_some() && listed.is_some_and(|listed| !is_meant(listed));
        let subject = format!("the enclave image with code at {}", entry.start)
            + &id.map_or(String::new(), |id| format!(" (build id {id})"));
        match self.files.has_given() {
            _ if entry.has_file() || needs_none => None,
            true if listed.is_some() && id.is_none() => Some(format!(
                "This recording has no build id to match {subject} with a file. Record \
                 again, with --image."
            )),
            true => Some(format!(
                "None of the given files is {subject}, so only its exported functions have names."
            )),
            false => advice.is_none().then(|| {
                format!("No file was found for {subject}. Name its ELF file with --image.")
            }),
        }
    }

    fn note_on_file(&self, entry: &ImageEntry) -> Option<String> {
        let ImageEntry { recorded, name, image, .. } = entry;
        let (image, own_id) = (image.get()?, self.own_build_id(recorded));
        match recorded {
            _ if image.is_some() || recorded.perf.is_some() => None,
            RecordedFile { path, .. } if Kernel::is_named(path) => Some(
                "Kernel frames have no names, since the kernel's symbols are not in the build-id cache.".into(),
            ),
            RecordedFile { build_id: Some(id), .. } => Some(format!(
                "{name} (build id {}) was not found in the version that was recorded, so its frames are {UNKNOWN}. \
                 Name it with --image, or run `sgxprof pack` where it was recorded.",
                own_id.unwrap_or(id)
            )),
            RecordedFile { path, code, .. } => code.map(|_| {
                let path = path.display();
                format!("{path} is gone or has changed, so its frames are {UNKNOWN}. Name it with --image.")
            }),
        }
    }
}

/// Whether one of its segments of code is mapped with this offset and length.
pub fn has_code_at(image: &Image, mapping: (u64, u64)) -> bool {
    image.headers.code().any(|segment| pages(segment) == mapping)
}

/// The offset and length of a segment's mapping.
fn pages(Extent { offset, address, len }: Extent) -> (u64, u64) {
    let start = Addr(address.0);
    (offset.page_start().0, start.plus(len).page_end().0.wrapping_sub(start.page_start().0))
}

fn short_name(path: &Path) -> Arc<str> {
    match Kernel::is_named(path) {
        true => "[kernel]".into(),
        false => path.file_name().unwrap_or_default().to_string_lossy().into(),
    }
}
