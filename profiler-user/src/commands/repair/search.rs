//! Finds the files of a recording's images, at their recorded paths and among those of `--image`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use sgxprof_core::image::{BuildId, Digest, Digests, Fingerprint, Image};
use sgxprof_os::image_file::{self, DiskFile};
use sgxprof_os::target_fs::{given_files, open_regular};
use sgxprof_profile::model::Files;
use sgxprof_profile::pack::open_recorded;
use sgxprof_profile::perf_data::{CacheFolder, Description};

pub struct ImageSearch {
    cache: CacheFolder,
    given: Vec<PathBuf>,
    /// This searches among all of the given files.
    files: Files,
}

impl ImageSearch {
    /// `images` are the values of `--image`.
    pub fn new(cache: &CacheFolder, images: &[PathBuf]) -> Result<Self> {
        let files = Files::new(vec![cache.clone()], open_recorded, images)?;
        Ok(Self { cache: cache.clone(), given: given_files(images)?, files })
    }

    /// Finds the image whose mappings have this id and path.
    pub fn find(
        &self,
        (id, path): (&BuildId, &Path),
        description: Option<&Description>,
    ) -> Option<Image> {
        // A report prefers a similar file with more symbols, but the cache takes only the recorded
        // one. So similar files are kept out of the search.
        if let Some(Fingerprint { build_id, digests: Some(digests), .. }) =
            description.map(|description| &description.fingerprint)
        {
            let given = self.given.iter().filter(|path| is_recorded(path, build_id, digests));
            let given = Vec::from_iter(given.cloned());
            let files = Files::new(vec![self.cache.clone()], open_recorded, &given).ok()?;
            return files.by_id((id, path), description);
        }
        // Version 0.1.0 gave a file without a build id one by its inode and time.
        let unchanged = || {
            let origin = self.cache.origin(id, path)?;
            self.files.by_name(&origin).find(|image| image.perf_id.as_ref() == Some(id))
        };
        self.files.by_id((id, path), description).or_else(unchanged)
    }
}

/// Whether the file is the recorded image or its debug file. The build id spares hashing most files.
fn is_recorded(path: &Path, build_id: &Option<BuildId>, digests: &Digests) -> bool {
    let Ok(file) = open_regular(path) else { return false };
    let is_known = |digest: Digest| digest == digests.file || Some(digest) == digests.debug;
    image_file::build_id(&file).is_ok_and(|own| own == *build_id)
        && Digest::of(&DiskFile(&file)).is_ok_and(is_known)
}
