//! Puts back what the build-id cache lacks of a recording's names.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, ensure};
use sgxprof_core::image::{BuildId, Image};
use sgxprof_core::text::{counted, printable};
use sgxprof_os::kernel::Kernel;
use sgxprof_os::sudo::InvokingUser;
use sgxprof_os::{terminal, vdso};
use sgxprof_profile::model::Notes;
use sgxprof_profile::perf_data::markers::{self, MAX_EVENT_MARKERS, NamedFrames};
use sgxprof_profile::perf_data::names::{StoredNames, is_names_id};
use sgxprof_profile::perf_data::{
    BuildIdCache, CacheFolder, Descriptions, MAX_IMAGES, Record, files_of_modules,
};

use super::search::ImageSearch;

const MAX_NOTES: usize = 10;

#[derive(Default)]
pub struct RequiredImages {
    images: BTreeMap<BuildId, PathBuf>,
    descriptions: Descriptions,
    names: StoredNames,
    modules: BTreeSet<BuildId>,
    markers: BTreeSet<String>,
    has_kernel_time: bool,
}

impl RequiredImages {
    pub fn add(&mut self, record: &Record) -> Result<()> {
        match record {
            Record::Mapping(mapping) => {
                self.descriptions.add(mapping)?;
                self.names.add(mapping)?;
                // The images of named markers follow from the samples.
                let is_named = markers::is_event_marker(mapping.range.start);
                if let Some(id) =
                    mapping.build_id.as_ref().filter(|id| !is_named && !is_names_id(id))
                {
                    self.modules.extend(
                        (mapping.is_kernels() && !Kernel::is_named(mapping.path))
                            .then(|| id.clone()),
                    );
                    self.images.entry(id.clone()).or_insert_with(|| mapping.path.into());
                }
                ensure!(self.images.len() <= MAX_IMAGES, "it names over {MAX_IMAGES} images");
            }
            Record::Sample(sample) => {
                self.has_kernel_time |= sample.is_in_kernel();
                if !sample.notes.is_empty()
                    && self.markers.len() < MAX_EVENT_MARKERS
                    && let Ok(notes) = serde_json::from_slice::<Notes>(sample.notes)
                {
                    self.markers.extend(notes.markers(sample.event));
                }
            }
            Record::Name(..) | Record::Other => {}
        }
        Ok(())
    }

    pub fn restore(
        mut self,
        search: &ImageSearch,
        folder: &CacheFolder,
        user: &InvokingUser,
    ) -> Result<()> {
        let generated = self.generated();
        self.images.retain(|id, path| {
            !folder.has(id) && (self.has_kernel_time || !Kernel::is_named(path))
        });
        let cache = BuildIdCache::open(folder, user)?;
        let mut modules = Vec::new();
        // The recording names files, and must not get at any that its owner cannot.
        let find_all = || {
            for (id, path) in &self.images {
                let description = self.descriptions.get(id);
                let on_disk = || search.find((id, path), description).map(Arc::new);
                if Kernel::is_named(path) {
                    let running = Kernel::running().and_then(|kernel| kernel.build_id);
                    if running.as_ref() == Some(id) {
                        cache.keep_kernel(id.clone(), None);
                    }
                } else if self.modules.contains(id) {
                    modules.push((id, &**path));
                } else if let Some(image) = generated.get(id).cloned().or_else(on_disk) {
                    cache.restore(image, (id, path), description);
                }
            }
        };
        user.with_own_rights(find_all)?;
        // After a kill the cache lacks the latest names. After damage it has more than the recording.
        let mut files = self.names.files();
        files.retain(|file| {
            let kept = folder.root.join(file.place()).metadata();
            kept.map_or(0, |kept| kept.len()) < file.bytes.len() as u64
        });
        let renewed = files.len();
        files.extend(files_of_modules(modules, None));
        cache.keep_names(|| files);
        if let Some(notice) = cache.close()? {
            terminal::say(format!("Note: {}", printable(&notice)));
        }

        let (found, missing): (Vec<_>, Vec<_>) =
            self.images.iter().partition(|image| folder.has(image.0));
        if let count @ 1.. = found.len() + renewed {
            let images = counted(count as u64, "image");
            terminal::say(format!("Put the names of {images} into perf's build-id cache."));
        }
        for (id, path) in missing.iter().take(MAX_NOTES) {
            terminal::say(match self.descriptions.get(id) {
                Some(file) => note(file.fingerprint.build_id.as_ref().unwrap_or(id), &file.path),
                None if self.modules.contains(id) => format!(
                    "Note: The frames of the kernel module {} have no names. Repair with sudo, while that module is loaded.",
                    printable(&path.file_name().unwrap_or_default().to_string_lossy())
                ),
                None => note(id, path),
            });
        }
        if let more @ 1.. = missing.len().saturating_sub(MAX_NOTES) {
            let more = counted(more as u64, "more image");
            terminal::say(format!("Note: The same is true of {more}."));
        }
        Ok(())
    }

    /// Returns the images that never had a file, by their ids.
    fn generated(&mut self) -> BTreeMap<BuildId, Arc<Image>> {
        let by_id = |image: Arc<Image>| Some((image.perf_id.clone()?, image));
        let mut named = NamedFrames::default();
        let image_of = |name: &String| by_id(Arc::clone(&named.get(name).image.image));
        let mut all = BTreeMap::from_iter(self.markers.iter().filter_map(image_of));
        self.images.extend(all.iter().map(|(id, image)| (id.clone(), image.name.clone())));
        let markers = markers::marker_images_of_all_versions().map(|marker| marker.image);
        all.extend(vdso::own_vdso().into_iter().chain(markers).filter_map(by_id));
        all
    }
}

fn note(id: &BuildId, path: &Path) -> String {
    if Kernel::is_named(path) {
        return "Note: Kernel frames have no names. Repair with sudo, under the kernel that was recorded.".into();
    }
    let path = printable(&path.to_string_lossy());
    format!(
        "Note: {path} (build id {id}) was not found exactly as it was recorded, so its frames have no names. Pass that file with --image."
    )
}
