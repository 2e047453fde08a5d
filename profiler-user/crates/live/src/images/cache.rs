//! Loads each image file once, however many processes use it.

use std::collections::HashMap;
use std::fs::File;
use std::sync::{Arc, OnceLock};

use anyhow::{Result, anyhow};
use parking_lot::Mutex;
use sgxprof_core::image::{FileVersion, Image};
use sgxprof_os::image_file;

/// The tables of all images may take this much before unused ones are dropped. Those that a
/// running process has sampled stay.
const MAX_BYTES: usize = 256 << 20;
/// Each image holds a descriptor or two.
const MAX_IMAGES: usize = 512;

/// Whoever wants a file that is being loaded waits for that file alone.
type Slot = Arc<OnceLock<Result<Arc<Image>, String>>>;

pub struct ImageCache {
    files: Mutex<Files>,
    max_bytes: usize,
}

#[derive(Default)]
struct Files {
    /// Each has the number of its last use.
    slots: HashMap<FileVersion, (Slot, u64)>,
    uses: u64,
}

impl Default for ImageCache {
    fn default() -> Self {
        Self { files: Mutex::default(), max_bytes: MAX_BYTES }
    }
}

fn image_in(slot: &Slot) -> Option<&Arc<Image>> {
    slot.get()?.as_ref().ok()
}

impl ImageCache {
    pub fn get(&self, version: FileVersion) -> Option<Arc<Image>> {
        let Files { slots, uses } = &mut *self.files.lock();
        let (slot, used) = slots.get_mut(&version)?;
        *uses += 1;
        *used = *uses;
        image_in(slot).cloned()
    }

    pub fn get_or_load(
        &self,
        file: File,
        load: impl FnOnce(File) -> Result<Image>,
    ) -> Result<Arc<Image>> {
        let version = image_file::version(&file)?;
        if let Some(image) = self.get(version) {
            return Ok(image);
        }
        let slot = {
            let Files { slots, uses } = &mut *self.files.lock();
            Arc::clone(&slots.entry(version).or_insert_with(|| (Slot::default(), *uses)).0)
        };
        let load = || load(file).map(Arc::new).map_err(|error| format!("{error:#}"));
        let loaded = slot.get_or_init(load).clone();
        if loaded.is_err() {
            self.files.lock().slots.remove(&version);
        }
        // Closing a file can wait for its server, so the lock is free by then.
        drop(self.evict());
        loaded.map_err(|error| anyhow!(error))
    }

    pub fn images(&self) -> Vec<Arc<Image>> {
        self.files.lock().slots.values().filter_map(|(slot, _)| image_in(slot)).cloned().collect()
    }

    fn evict(&self) -> Vec<Slot> {
        let slots = &mut self.files.lock().slots;
        let size = |slot: &Slot| image_in(slot).map_or(0, |image| image.heap_bytes());
        let is_unused = |slot| image_in(slot).is_some_and(|image| Arc::strong_count(image) == 1);
        let mut bytes: usize = slots.values().map(|(slot, _)| size(slot)).sum();
        let unused = slots.iter().filter(|(_, (slot, _))| is_unused(slot));
        let mut unused = Vec::from_iter(unused.map(|(version, (_, used))| (*used, *version)));
        unused.sort_unstable_by_key(|(used, _)| *used);
        let mut evicted = Vec::new();
        for (_, version) in unused {
            if (bytes > self.max_bytes || slots.len() > MAX_IMAGES)
                && let Some((slot, _)) = slots.remove(&version)
            {
                bytes -= size(&slot);
                evicted.push(slot);
            }
        }
        evicted
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::thread;

    use sgxprof_core::image::example::{file_with, small_elf};

    use super::*;

    fn load(file: File) -> Result<Image> {
        Image::load("x".into(), image_file::content(file), |_| None)
    }

    #[test]
    fn a_file_is_loaded_once_and_only_unused_ones_are_evicted() {
        let files = [(); 3].map(|()| file_with(&small_elf()));
        let (cache, mut loads) = (ImageCache { max_bytes: 1, ..ImageCache::default() }, 0);
        let mut get = |index: usize| {
            let counted = |file| {
                loads += 1;
                load(file)
            };
            (cache.get_or_load(files[index].try_clone().unwrap(), counted).unwrap(), loads)
        };
        let in_use = get(0).0;
        assert_eq!([1, 1, 2, 0, 1].map(|index| get(index).1), [2, 2, 3, 3, 4]);
        assert!(Arc::ptr_eq(&in_use, &get(0).0));
    }

    #[test]
    fn a_slow_load_holds_up_only_those_who_want_the_same_file() {
        let [slow, other] = [(); 2].map(|()| file_with(&small_elf()));
        let (cache, same) = (&ImageCache::default(), slow.try_clone().unwrap());
        let ((began, has_begun), (go_on, may_go_on)) = (mpsc::channel(), mpsc::channel());
        thread::scope(|scope| {
            let first = scope.spawn(move || {
                cache.get_or_load(slow, |file| {
                    began.send(()).unwrap();
                    may_go_on.recv().map(|()| load(file))?
                })
            });
            has_begun.recv().unwrap();
            let second = scope.spawn(|| cache.get_or_load(same, |_| panic!("a second load")));
            cache.get_or_load(other, load).unwrap();
            go_on.send(()).unwrap();
            let [first, second] = [first, second].map(|thread| thread.join().unwrap().unwrap());
            assert!(Arc::ptr_eq(&first, &second));
        });
    }
}
