//! perf's build-id cache, from which it takes names when a path has gone or never existed.
//!
//! An entry is `<cache>/<name>/<id>/<file>`, found through the link `<cache>/.build-id/ab/cdef…`.
//! perf keeps its own entries in the same folder. docs/formats.md describes the rules.

mod budget;
mod folder;
mod id_choice;
mod id_registry;
mod listing;
mod part_finder;
mod store;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use sgxprof_core::image::{BuildId, Digests, Image};
use sgxprof_os::stuck::Progress;
use sgxprof_os::sudo::{IfMissing, InvokingUser};
use sgxprof_os::target_fs::debug_file;
use sgxprof_os::{image_file, stuck};

use self::budget::CacheLimits;
pub use self::folder::{CacheFolder, NamesFile, is_copy};
use self::id_registry::IdRegistry;
pub use self::listing::{CacheEntry, CacheListing};
use self::part_finder::PartFinder;
pub use self::store::copy_with_id;
use self::store::{EntryWriter, StoreRequest};
use super::Description;

/// How long a copy that makes no progress is waited for at the end. A busy disk can take seconds.
const COPY_TIMEOUT: Duration = Duration::from_secs(15);

/// Each claim takes an inode. A large machine runs some thousands of different images.
const MAX_CLAIMS: usize = 20_000;

enum Job {
    Image(StoreRequest),
    /// The kernel's symbols come with it, if they have been read already.
    Kernel(Option<String>, BuildId),
    Names(Box<dyn FnOnce() -> Vec<GeneratedFile> + Send>),
    RemoveNames(Vec<(PathBuf, BuildId)>),
    /// The sender is dropped when its turn comes.
    Mark(#[expect(dead_code, reason = "its end is the signal")] mpsc::Sender<()>),
}

/// An ELF file that is made from the names in a recording.
pub struct GeneratedFile {
    pub name: PathBuf,
    pub id: BuildId,
    pub bytes: Vec<u8>,
}

impl GeneratedFile {
    /// Its path within a cache without links.
    pub fn place(&self) -> PathBuf {
        folder::link_to(&self.id).join(folder::ELF_FILE)
    }
}

/// Tells when all that was queued before it is in the cache.
pub struct PendingStores {
    mark: mpsc::Receiver<()>,
    cache: Weak<()>,
}

impl PendingStores {
    /// It also returns if the cache has given up on a copy.
    pub fn wait(self) {
        while self.mark.recv_timeout(stuck::PATIENCE) == Err(mpsc::RecvTimeoutError::Timeout)
            && self.cache.strong_count() > 0
        {}
    }
}

/// How the mappings of an image name it.
pub struct StoredImage {
    pub path: PathBuf,
    pub id: Option<BuildId>,
    /// It is given once for each file of the recording, and must be written before the mappings.
    pub description: Option<Description>,
}

/// Stores images on a thread of its own, with the invoking user's rights.
pub struct BuildIdCache {
    root: PathBuf,
    user: InvokingUser,
    chosen: HashMap<Digests, Option<BuildId>>,
    /// The images of the current file of the recording, and the ids that it has described.
    queued: HashSet<(BuildId, PathBuf)>,
    described: HashSet<BuildId>,
    jobs: mpsc::Sender<Job>,
    worker: JoinHandle<Result<Option<String>>>,
    /// This lives until the cache is closed, which is how waiters learn of that.
    is_open: Arc<()>,
}

impl BuildIdCache {
    pub fn open(folder: &CacheFolder, user: &InvokingUser) -> Result<Self> {
        Self::with_limits(folder, user, CacheLimits::DEFAULT)
    }

    fn with_limits(folder: &CacheFolder, user: &InvokingUser, limits: CacheLimits) -> Result<Self> {
        let (jobs, todo) = mpsc::channel();
        let (root, owner, finder) = (folder.root.clone(), user.clone(), PartFinder::start()?);
        let worker = thread::Builder::new().name("sgxprof-cache".into()).spawn(move || {
            owner.act_on_files();
            let mut store = EntryWriter::new(owner.clone(), limits, finder);
            let root = || owner.folder(&root, IfMissing::Make);
            let run = |job| match job {
                Job::Image(request) => store.add_image(&root()?, &request),
                Job::Kernel(symbols, id) => store.add_kernel(&root()?, &id, symbols),
                Job::Names(make) => {
                    make().iter().try_for_each(|file| store.replace(&root()?, file))
                }
                Job::RemoveNames(all) => root().map(|root| {
                    for (name, id) in all {
                        store.remove(&root, &name, &id);
                    }
                }),
                Job::Mark(_) => Ok(()),
            };
            // Every job is tried, and the first failure reported.
            todo.into_iter().map(run).fold(Ok(()), Result::and).map(|()| store.budget.notice())
        })?;
        let (chosen, queued, described) = Default::default();
        let (root, user) = (folder.root.clone(), user.clone());
        Ok(Self { root, user, chosen, queued, described, jobs, worker, is_open: Arc::new(()) })
    }

    /// Stores an image, and says how its mappings are to name it.
    pub fn keep(&mut self, image: &Arc<Image>) -> StoredImage {
        let fingerprint = image.fingerprint();
        let digests = fingerprint.and_then(|fingerprint| fingerprint.digests.as_ref());
        let id = image.perf_id.clone().and_then(|id| match digests {
            Some(digests) => self.id_for(image, digests),
            None => Some(id),
        });
        let Some(id) = id else {
            // With a path and no id, perf would take whatever file it finds there.
            let is_file = image.content.file().is_some() && image.build_id.is_some();
            let path = if is_file { "[unknown-code]".into() } else { image.name.clone() };
            return StoredImage { path, id: None, description: None };
        };
        let is_mapped = !has_own_path(image, &id);
        let path = match is_mapped {
            true => self.path_of_copy(&image.name, &id),
            false => image.name.clone(),
        };
        if self.queued.insert((id.clone(), path.clone())) {
            let (image, digests) = (Arc::clone(image), digests.cloned());
            self.queue(Job::Image(StoreRequest { image, id: id.clone(), digests, is_mapped }));
        }
        let fingerprint = fingerprint.filter(|_| self.described.insert(id.clone())).cloned();
        let describe =
            |fingerprint| Description { id: id.clone(), fingerprint, path: image.name.clone() };
        let description = fingerprint.map(describe);
        StoredImage { path, id: Some(id), description }
    }

    /// The path by which mappings name our copy of an image.
    pub fn path_of_copy(&self, name: &Path, id: &BuildId) -> PathBuf {
        self.root.join(folder::entry(name, id)).join(name.file_name().unwrap_or_default())
    }

    /// Stores the files of a recording's own names, in place of earlier ones with their ids.
    pub fn keep_names(&self, make: impl FnOnce() -> Vec<GeneratedFile> + Send + 'static) {
        self.queue(Job::Names(Box::new(make)));
    }

    /// Removes such files, whose recording is being deleted.
    pub fn remove_names(&self, names_and_ids: Vec<(PathBuf, BuildId)>) {
        self.queue(Job::RemoveNames(names_and_ids));
    }

    fn id_for(&mut self, image: &Image, digests: &Digests) -> Option<BuildId> {
        if let Some(id) = self.chosen.get(digests) {
            return id.clone();
        }
        let Self { root, user, .. } = &*self;
        let is_intact = image.fingerprint().is_some_and(|fingerprint| fingerprint.code.is_some());
        let may_claim =
            is_intact && self.chosen.len() < MAX_CLAIMS && id_choice::is_trusted(image, user);
        let id = user.with_own_rights(|| {
            let root = user.folder(root, IfMissing::Make).ok();
            id_choice::choose(root.as_ref(), image, digests, may_claim)
        });
        self.chosen.entry(digests.clone()).or_insert(id.ok().flatten()).clone()
    }

    /// Stores an image again, as a recording whose mappings have `id` and `path` needs it. If the
    /// recording has the image's digests, no other file is stored.
    pub fn restore(
        &self,
        image: Arc<Image>,
        (id, path): (&BuildId, &Path),
        description: Option<&Description>,
    ) {
        let digests = description.and_then(Description::digests).cloned();
        let image = match &digests {
            Some(digests) => as_recorded(image, digests),
            None => Some(image),
        };
        let Some(image) = image else { return };
        let is_refused = |digests| {
            let root = self.user.folder(&self.root, IfMissing::Make);
            root.and_then(|root| IdRegistry::open(&root))
                .is_ok_and(|registry| !registry.claim(id, digests))
        };
        if image.build_id.as_ref() == Some(id) && digests.as_ref().is_some_and(is_refused) {
            return;
        }
        let is_mapped = path.parent().is_some_and(|folder| folder.ends_with(id.to_string()));
        self.queue(Job::Image(StoreRequest { image, id: id.clone(), digests, is_mapped }));
    }

    pub fn keep_kernel(&self, id: BuildId, kallsyms: Option<String>) {
        self.queue(Job::Kernel(kallsyms, id));
    }

    fn queue(&self, job: Job) {
        // If the worker is gone, `close` says so.
        let _ = self.jobs.send(job);
    }

    /// Ends one file of several. The next one's images are stored again if they have been deleted.
    pub fn end_file(&mut self) -> PendingStores {
        self.queued.clear();
        self.described.clear();
        let (mark, stored) = mpsc::channel();
        self.queue(Job::Mark(mark));
        PendingStores { mark: stored, cache: Arc::downgrade(&self.is_open) }
    }

    /// Waits until all is stored. Returns a notice if a limit has kept something out.
    pub fn close(self) -> Result<Option<String>> {
        drop(self.jobs);
        let stored = match stuck::join(self.worker, Progress::CpuTime, COPY_TIMEOUT) {
            Some(result) => result.unwrap_or_else(|_| Err(anyhow!("its thread has crashed"))),
            None => Err(anyhow!("copying a file has made no progress for {COPY_TIMEOUT:?}")),
        };
        stored
            .with_context(|| format!("cannot write perf's build-id cache {}", self.root.display()))
    }
}

/// Returns `None` unless the image's file is the recorded one. A debug file that is not the recorded
/// one is left out.
fn as_recorded(image: Arc<Image>, recorded: &Digests) -> Option<Arc<Image>> {
    let found =
        image.fingerprint()?.digests.as_ref().filter(|found| found.file == recorded.file)?;
    if found.debug.is_none() || found.debug == recorded.debug {
        return Some(image);
    }
    let file = image_file::duplicate(image.content.file()?).ok()?;
    let alone = Image::load(image.name.clone(), image_file::content(file), |_| None).ok()?;
    Some(Arc::new(alone))
}

/// Whether mappings may name the image's own path, which readers without the cache follow. For a
/// stripped file perf would take symbols from whatever lies there or beside it later.
fn has_own_path(image: &Image, id: &BuildId) -> bool {
    image.content.file().is_some()
        && image.build_id.as_ref() == Some(id)
        && (!image.is_stripped || debug_file::is_from_package(&image.name))
}
