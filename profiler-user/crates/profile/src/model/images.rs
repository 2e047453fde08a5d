//! The images that a recording maps, loaded when a sample first needs them.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, ensure};
use sgxprof_core::addr::{Addr, Bias, FileOffset};
use sgxprof_core::image::{BuildId, Extent, Image, MappedImage};
use sgxprof_os::kernel::Kernel;

use super::source::{Files, most_names};
use crate::model::UNKNOWN;
use crate::perf_data::{Description, Descriptions, MAX_IMAGES, MappingRecord, Producer};
use crate::schema::{ListedImage, Totals};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ImageId(u32);

/// How the recorder's notice on an enclave image without a file begins.
const NO_FILE_NOTICE: &str = "No file matches the enclave image";

/// What a recording says of a file.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Recorded {
    path: PathBuf,
    build_id: Option<BuildId>,
    /// The offset and length of the code, where the recording has no description of it.
    code: Option<(u64, u64)>,
    /// Version 0.1.0 tells only in its totals that it has found no file for an enclave's image.
    without_file: Option<ListedImage>,
}

struct Entry {
    recorded: Recorded,
    name: Arc<str>,
    /// That of its first mapping.
    start: Addr,
    image: OnceCell<Option<Arc<Image>>>,
}

impl Entry {
    /// Whether more than a file of exported names was found. That has the mappings' id, and no code.
    fn has_file(&self) -> bool {
        let image = self.image.get().and_then(Option::as_ref);
        image.is_some_and(|it| {
            it.build_id != self.recorded.build_id || !it.rules.eh_frame.is_empty()
        })
    }
}

pub struct Images {
    files: Files,
    producer: Producer,
    pub descriptions: Descriptions,
    entries: Vec<Entry>,
    ids: HashMap<Recorded, ImageId>,
}

impl Images {
    pub fn new(files: Files, producer: Producer) -> Self {
        let (descriptions, entries, ids) = Default::default();
        Self { files, producer, descriptions, entries, ids }
    }

    pub fn add(&mut self, mapping: &MappingRecord, totals: Option<&Totals>) -> Result<ImageId> {
        let (start, build_id) = (mapping.range.start, mapping.build_id.clone());
        let is_described = build_id.as_ref().is_some_and(|it| self.descriptions.get(it).is_some());
        let is_code_of_none = ["//anon", "[unknown-code]"].map(Path::new).contains(&mapping.path);
        let without_file = totals
            .filter(|it| mapping.in_enclave && !is_described && !is_code_of_none && it.version == 1)
            .and_then(|it| it.image_at(mapping.pid, start))
            .filter(|it| it.path.is_none())
            .cloned();
        let code = (self.producer == Producer::Gramine || without_file.is_some())
            .then_some((mapping.offset.0, mapping.range.end.0 - start.0));
        let recorded = Recorded { path: mapping.path.into(), build_id, code, without_file };
        let id = *self.ids.entry(recorded).or_insert_with_key(|recorded| {
            let (recorded, name) = (recorded.clone(), short_name(mapping.path));
            self.entries.push(Entry { recorded, name, start, image: OnceCell::new() });
            ImageId(self.entries.len() as u32 - 1)
        });
        ensure!(self.entries.len() <= MAX_IMAGES, "it names over {MAX_IMAGES} images");
        Ok(id)
    }

    pub fn name(&self, id: ImageId) -> &str {
        &self.entries[id.0 as usize].name
    }

    fn description(&self, recorded: &Recorded) -> Option<&Description> {
        self.descriptions.get(recorded.build_id.as_ref()?)
    }

    fn image(&self, id: ImageId) -> Option<&Arc<Image>> {
        let Entry { recorded, image, .. } = &self.entries[id.0 as usize];
        image.get_or_init(|| self.load(recorded).map(Arc::new)).as_ref()
    }

    fn load(&self, recorded: &Recorded) -> Option<Image> {
        let Recorded { path, build_id, code, without_file } = recorded;
        let has_code = |image: &Image| image.headers.code().any(|it| Some(pages(it)) == *code);
        if self.producer == Producer::Gramine {
            return self.files.by_name(path).find(has_code);
        }
        let by_id = |id| self.files.by_id((id, path), self.description(recorded));
        let kept = build_id.as_ref().and_then(by_id);
        let Some(id) = without_file.as_ref().and_then(|it| it.build_id.as_ref()) else {
            return kept;
        };
        let has_exports = |image: &Image| {
            let mut exported = kept.iter().flat_map(|it| it.symbols.iter());
            exported.all(|it| image.symbols.at(it.start).is_some_and(|own| own.start == it.start))
        };
        let given = self.files.given_with_id(id, path).into_iter();
        most_names(given.filter(|it| has_code(it) && has_exports(it))).or(kept)
    }

    /// The image of a mapping that has the file's `offset` at `start`.
    pub fn place(&self, id: ImageId, start: Addr, offset: FileOffset) -> Option<MappedImage> {
        let image = self.image(id)?;
        let bias = match Kernel::is_named(&image.name) {
            true => Bias::between(image.symbol("_text")?.start, start),
            false => image.bias_of_mapping(start, offset)?,
        };
        Some(MappedImage::new(Arc::clone(image), bias))
    }

    /// Drops the recorder's advice to name a file once files are named. [`Self::notes`] then says
    /// what is still missing.
    pub fn drop_followed_advice(&self, totals: &mut Totals) {
        let mut lacking = self.entries.iter().filter(|it| self.had_no_file(it)).peekable();
        let is_followed =
            self.files.has_given() || (lacking.peek().is_some() && lacking.all(Entry::has_file));
        totals.notices.retain(|it| !(is_followed && it.starts_with(NO_FILE_NOTICE)));
    }

    /// Whether the recorder found it only in an enclave's memory.
    fn had_no_file(&self, entry: &Entry) -> bool {
        let description = self.description(&entry.recorded);
        entry.recorded.without_file.is_some()
            || description.is_some_and(|it| it.fingerprint.digests.is_none())
    }

    /// What keeps the images that samples have needed from having all their names.
    pub fn notes(&self, totals: Option<&Totals>) -> Vec<String> {
        let mut notices = totals.iter().flat_map(|it| &it.notices);
        let advice = notices.find(|it| it.starts_with(NO_FILE_NOTICE));
        let note = |entry| match self.had_no_file(entry) {
            true => self.note_on_enclave_image(entry, advice),
            false => self.note_on_file(entry),
        };
        self.entries.iter().filter_map(note).collect()
    }

    fn own_build_id(&self, recorded: &Recorded) -> Option<&BuildId> {
        self.description(recorded)?.fingerprint.build_id.as_ref()
    }

    /// `advice` is the recorder's notice.
    fn note_on_enclave_image(&self, entry: &Entry, advice: Option<&String>) -> Option<String> {
        let (image, listed) = (entry.image.get()?, entry.recorded.without_file.as_ref());
        let id = self.own_build_id(&entry.recorded).or(listed.and_then(|it| it.build_id.as_ref()));
        // A library OS's vDSO has no file either, and exports all its functions.
        let is_meant =
            |it: &ListedImage| advice.is_some_and(|text| text.contains(&it.address.to_string()));
        let needs_none = image.is_some() && listed.is_some_and(|it| !is_meant(it));
        let subject = format!("the enclave image with code at {}", entry.start)
            + &id.map_or(String::new(), |id| format!(" (build id {id})"));
        match self.files.has_given() {
            _ if entry.has_file() || needs_none => None,
            true if listed.is_some() && id.is_none() => Some(format!(
                "This recording holds nothing by which to match {subject} with a file. Record \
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

    fn note_on_file(&self, Entry { recorded, name, image, .. }: &Entry) -> Option<String> {
        let (image, own_id) = (image.get()?, self.own_build_id(recorded));
        match recorded {
            _ if image.is_some() => None,
            Recorded { path, .. } if Kernel::is_named(path) => Some(
                "Kernel frames have no names, since its symbols are not in the build-id cache.".into(),
            ),
            Recorded { build_id: Some(id), .. } => Some(format!(
                "{name} (build id {}) was not found as it was recorded, so its frames are {UNKNOWN}. \
                 Name it with --image, or run `sgxprof pack` where it was recorded.",
                own_id.unwrap_or(id)
            )),
            Recorded { path, code, .. } => code.map(|_| {
                let path = path.display();
                format!("{path} is gone or has changed, so its frames are {UNKNOWN}. Name it with --image.")
            }),
        }
    }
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
