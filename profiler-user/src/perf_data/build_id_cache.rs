//! perf's build-id cache, from which it takes names when a path has gone or never existed.
//!
//! An entry is `<cache>/<name>/<id>/<file>`, found through the link `<cache>/.build-id/ab/cdef…`.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Seek, Write};
use std::os::unix::fs::symlink;
use std::path::{Component, Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, anyhow};

use super::Kernel;
use crate::image::{BuildId, Content, Image, VDSO};
use crate::invoker::Invoker;

enum Job {
    Image(Arc<Image>, BuildId),
    Kernel(String, BuildId),
}

/// Stores on a thread of its own, with the invoking user's rights.
pub struct BuildIdCache {
    root: PathBuf,
    queued: HashSet<BuildId>,
    jobs: mpsc::Sender<Job>,
    worker: JoinHandle<Result<()>>,
}

impl BuildIdCache {
    pub fn open(invoker: &Invoker) -> Result<Self> {
        let named = std::env::var_os("PERF_BUILDID_DIR").filter(|it| !it.is_empty());
        let root = named.map(PathBuf::from).unwrap_or_else(|| invoker.home.join(".debug"));
        let root = std::path::absolute(root)?;
        let (jobs, todo) = mpsc::channel();
        let (folder, invoker) = (root.clone(), invoker.clone());
        let worker = thread::Builder::new().name("sgxprof-cache".into()).spawn(move || {
            invoker.act_on_files();
            // Every job is tried, and the first failure reported.
            todo.into_iter().map(|job: Job| job.run(&folder)).fold(Ok(()), Result::and)
        })?;
        Ok(Self { root, queued: HashSet::new(), jobs, worker })
    }

    /// Stores an image if it has a build id, and returns the path that a mapping should name.
    pub fn keep(&mut self, image: &Arc<Image>) -> PathBuf {
        let Some(id) = image.build_id.as_ref().filter(|_| image.content.source().is_some()) else {
            return image.name.clone();
        };
        if self.queued.insert(id.clone()) {
            // If the worker is gone, `close` says so.
            let _ = self.jobs.send(Job::Image(Arc::clone(image), id.clone()));
        }
        match image.content {
            Content::Generated(_) => self.root.join(entry(&image.name, id)).join(&image.name),
            _ => image.name.clone(),
        }
    }

    pub fn keep_kernel(&self, id: BuildId, kallsyms: String) {
        let _ = self.jobs.send(Job::Kernel(kallsyms, id));
    }

    /// Waits until all is stored.
    pub fn close(self) -> Result<()> {
        drop(self.jobs);
        let stored = self.worker.join().unwrap_or_else(|_| Err(anyhow!("its thread has crashed")));
        stored
            .with_context(|| format!("cannot write perf's build-id cache {}", self.root.display()))
    }
}

/// An entry's folder within the cache.
fn entry(name: &Path, id: &BuildId) -> PathBuf {
    let inside = name.components().filter(|it| matches!(it, Component::Normal(_)));
    inside.collect::<PathBuf>().join(id.to_string())
}

impl Job {
    fn run(self, root: &Path) -> Result<()> {
        match self {
            Self::Kernel(text, id) => {
                let folder = link(root, Kernel::NAME.as_ref(), &id)?;
                store(&folder.join("kallsyms"), |to| to.write_all(text.as_bytes()))
            }
            Self::Image(image, id) => match &image.content {
                Content::Missing => Ok(()),
                Content::File(file) => store(&link(root, &image.name, &id)?.join("elf"), |to| {
                    let mut from: &File = file;
                    from.rewind()?;
                    io::copy(&mut from, to).map(drop)
                }),
                // perf looks for the first name by build id, and other readers follow the path.
                Content::Generated(bytes) => {
                    let by_id = if image.name == Path::new(VDSO) { "vdso" } else { "elf" };
                    let linked = link(root, &image.name, &id)?.join(by_id);
                    let named = root.join(entry(&image.name, &id)).join(&image.name);
                    [linked, named]
                        .iter()
                        .try_for_each(|path| store(path, |to| to.write_all(bytes)))
                }
            },
        }
    }
}

/// The folder that the cache has for `id`, made under `name` if there is none.
fn link(root: &Path, name: &Path, id: &BuildId) -> Result<PathBuf> {
    let hex = id.to_string();
    let (prefix, rest) = hex.split_at(2);
    let links = root.join(".build-id").join(prefix);
    let link = links.join(rest);
    if !link.is_dir() {
        fs::create_dir_all(root.join(entry(name, id)))?;
        fs::create_dir_all(&links)?;
        // One whose folder was deleted.
        let _ = fs::remove_file(&link);
        symlink(Path::new("../..").join(entry(name, id)), &link)
            .or_else(|error| if link.is_dir() { Ok(()) } else { Err(error) })?;
    }
    Ok(link)
}

/// Creates the file whole or not at all, unless it exists. Only its owner can read it, since
/// it may hold kernel addresses, or a program that others cannot read.
fn store(path: &Path, write: impl FnOnce(&mut File) -> io::Result<()>) -> Result<()> {
    if !path.exists() {
        let folder = path.parent().context("no folder")?;
        fs::create_dir_all(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        write(file.as_file_mut())?;
        file.persist(path)?;
    }
    Ok(())
}
