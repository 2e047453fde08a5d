//! Loads each image file once, however many processes use it.

use std::collections::HashMap;
use std::fs::File;
use std::sync::Arc;

use anyhow::Result;
use sgxprof_core::image::{FileVersion, Image};
use sgxprof_os::image_file;

/// What the tables of all images may take before unused ones are dropped. Those that a running
/// process has sampled stay.
const BUDGET_BYTES: usize = 256 << 20;

/// Each holds a descriptor or two.
const BUDGET_IMAGES: usize = 512;

pub struct Store {
    /// Each with the number of its last use.
    files: HashMap<FileVersion, (Arc<Image>, u64)>,
    uses: u64,
    budget_bytes: usize,
}

impl Default for Store {
    fn default() -> Self {
        Self { files: HashMap::new(), uses: 0, budget_bytes: BUDGET_BYTES }
    }
}

impl Store {
    pub fn get(&mut self, version: FileVersion) -> Option<Arc<Image>> {
        self.uses += 1;
        let (image, used) = self.files.get_mut(&version)?;
        *used = self.uses;
        Some(Arc::clone(image))
    }

    pub fn get_or_load(
        &mut self,
        file: File,
        load: impl FnOnce(File) -> Result<Image>,
    ) -> Result<Arc<Image>> {
        let version = image_file::version(&file)?;
        if let Some(image) = self.get(version) {
            return Ok(image);
        }
        let image = Arc::new(load(file)?);
        self.files.insert(version, (Arc::clone(&image), self.uses));
        self.evict();
        Ok(image)
    }

    pub fn images(&self) -> impl Iterator<Item = &Arc<Image>> {
        self.files.values().map(|(image, _)| image)
    }

    fn evict(&mut self) {
        let mut bytes: usize = self.images().map(|image| image.heap_bytes()).sum();
        while bytes > self.budget_bytes || self.files.len() > BUDGET_IMAGES {
            let unused = self.files.iter().filter(|(_, (image, _))| Arc::strong_count(image) == 1);
            let Some((&oldest, (image, _))) = unused.min_by_key(|(_, (_, used))| *used) else {
                return;
            };
            bytes -= image.heap_bytes();
            self.files.remove(&oldest);
        }
    }
}

#[cfg(test)]
mod tests {

    use sgxprof_core::image::example::{file_with, small_elf};

    use super::*;

    #[test]
    fn a_file_is_loaded_once_and_only_unused_ones_are_evicted() {
        let files = [(); 3].map(|()| file_with(&small_elf()));
        let (mut store, mut loads) = (Store { budget_bytes: 1, ..Store::default() }, 0);
        let mut get = |index: usize| {
            let load = |file| {
                loads += 1;
                Image::load("x".into(), image_file::content(file), |_| None)
            };
            (store.get_or_load(files[index].try_clone().unwrap(), load).unwrap(), loads)
        };
        let in_use = get(0).0;
        assert_eq!([1, 1, 2, 0, 1].map(|index| get(index).1), [2, 2, 3, 3, 4]);
        assert!(Arc::ptr_eq(&in_use, &get(0).0));
    }
}
