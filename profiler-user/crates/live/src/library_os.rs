//! Follows a Gramine process for its worker: what its program and threads are called, and which of
//! Gramine's functions its readers should know.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use sgxprof_core::addr::Addr;
use sgxprof_core::file::MissingFile;
use sgxprof_core::ids::{ProgramName, ThreadName, Tid};
use sgxprof_core::image::MappedImage;
use sgxprof_core::runtime::{GRAMINE_IMAGES, LibraryOs};
use sgxprof_core::sample::{Code, Frame};
use sgxprof_core::sampler::{Boundary, Capture, Generation};

use crate::images::{ImageFinder, ProcessCode};
use crate::processes::SampledThread;
use crate::readers::Views;

/// A process shows its command line only once `exec` has got far enough, and a child of Gramine has
/// its manifest a little later still.
const MAX_TRIES: u32 = 32;

/// Beyond this many, the threads of Gramine are known again only by their next whole stack.
const MAX_HELPERS: usize = 1024;

#[derive(Default)]
pub(crate) struct ProcessLibraryOs {
    found: Option<Found>,
    tries: u32,
    searched: Generation,
}

struct Found {
    os: Arc<LibraryOs>,
    name: ThreadName,
    /// The addresses of the images that `os` has been given.
    images: FxHashSet<Addr>,
    helpers: FxHashMap<Tid, ThreadName>,
}

fn is_gramines(name: &[u8]) -> bool {
    GRAMINE_IMAGES.iter().any(|own| own.as_bytes() == name)
}

/// `gramine-direct` starts itself once more, by way of `/proc/self/exe`.
fn may_be_loader(name: &ThreadName) -> bool {
    is_gramines(name.bytes()) || name.bytes() == b"exe"
}

fn has_gramines_name(path: &std::path::Path) -> bool {
    path.file_name().is_some_and(|name| is_gramines(name.as_encoded_bytes()))
}

impl ProcessLibraryOs {
    pub fn view(&self) -> Option<&Arc<LibraryOs>> {
        self.found.as_ref().map(|found| &found.os)
    }

    /// Looks at the process's code, if that has changed.
    #[inline]
    pub fn update(&mut self, process: &mut ProcessCode, finder: &ImageFinder, views: &Views) {
        if self.searched != process.generation {
            self.search(process, finder, views);
        }
    }

    #[cold]
    fn search(&mut self, process: &mut ProcessCode, finder: &ImageFinder, views: &Views) {
        let paths = || process.regions.iter().filter_map(|(_, region)| region.backing.path());
        if self.found.is_none() && paths().any(has_gramines_name) {
            self.recognise(process, finder, views);
        }
        if let Some(found) = &mut self.found {
            found.add_images(process);
        }
        self.searched = process.generation;
    }

    #[cold]
    fn recognise(&mut self, process: &mut ProcessCode, finder: &ImageFinder, views: &Views) {
        if self.tries >= MAX_TRIES {
            return;
        }
        self.tries += 1;
        let parent = process.machine.origin(process.pid).and_then(|it| views.get(it.parent));
        let inherited = parent.and_then(|view| Some(view.library_os.as_ref()?.name));
        if let Some(os) = finder.with_host(process, |host| LibraryOs::of(host, inherited)).flatten()
        {
            let (name, (images, helpers)) = (ThreadName::new(os.name.bytes()), Default::default());
            self.found = Some(Found { os: Arc::new(os), name, images, helpers });
            process.generation.advance();
        }
    }

    /// Takes note of what a capture tells, and replaces the loader's name with the program's.
    #[inline]
    pub fn note(
        &mut self,
        (capture, thread): (&Capture, &mut SampledThread),
        process: &mut ProcessCode,
        finder: &ImageFinder,
        views: &Views,
    ) {
        // Linux renames a process before it reports the new program's mappings.
        if self.found.is_none() && may_be_loader(&thread.process_name) {
            self.recognise(process, finder, views);
        }
        let Some(found) = &mut self.found else { return };
        if capture.header.boundary != Boundary::Outside && !found.os.has_enclave {
            found.change(process).has_enclave = true;
        }
        capture.header.program.into_iter().for_each(|name| found.rename(name, process));
        (thread.process_name, thread.name) = (found.name.clone(), Some(found.name.clone()));
    }

    /// The thread's name, if it is one of Gramine's own. `is_whole` says that no frame is missing.
    #[inline]
    pub fn helper(&mut self, tid: Tid, frames: &[Frame], is_whole: bool) -> Option<ThreadName> {
        let Found { os, name, helpers, .. } = self.found.as_mut()?;
        let is_programs = |root: &Frame| match root {
            Frame::Native { code: Some(Code { image: Some(mapped), .. }), .. } => {
                is_whole && !has_gramines_name(&mapped.image.name)
            }
            _ => false,
        };
        if frames.last().is_some_and(is_programs) {
            helpers.remove(&tid);
        } else if !helpers.contains_key(&tid)
            && let Some(helper) = addresses(frames).find_map(|at| os.helper_at(at))
        {
            if helpers.len() >= MAX_HELPERS {
                helpers.clear();
            }
            helpers.insert(
                tid,
                ThreadName::unbounded([name.bytes(), b":", helper.as_bytes()].concat()),
            );
        }
        helpers.get(&tid).cloned()
    }

    /// The file that the finished frames work on. The reader may not have got that far out, or may
    /// have gone by code that has turned out to be gone.
    #[inline]
    pub fn file<'a>(
        &self,
        capture: &'a Capture,
        frames: &[Frame],
    ) -> Option<Result<&'a [u8], MissingFile>> {
        let os = self.view()?;
        let read = capture.header.file.unwrap_or(Err(MissingFile::NotReady));
        let has_file = addresses(frames).any(|at| os.works_on_file(at));
        has_file.then(|| read.map(|()| &capture.file_path[..]))
    }
}

fn addresses(frames: &[Frame]) -> impl Iterator<Item = Addr> {
    frames.iter().filter_map(|frame| match frame {
        Frame::Native { at, .. } => Some(*at),
        _ => None,
    })
}

impl Found {
    /// The readers get the change with their next view.
    fn change(&mut self, process: &mut ProcessCode) -> &mut LibraryOs {
        process.generation.advance();
        Arc::make_mut(&mut self.os)
    }

    fn rename(&mut self, name: ProgramName, process: &mut ProcessCode) {
        if name != self.os.name {
            self.change(process).name = name;
            self.name = ThreadName::new(name.bytes());
            self.helpers.clear();
        }
    }

    fn add_images(&mut self, process: &mut ProcessCode) {
        let has_enclave = process.hints.as_ref().is_some_and(|hints| !hints.enclaves.is_empty());
        if has_enclave && !self.os.has_enclave {
            self.change(process).has_enclave = true;
        }
        // The PAL and the LibOS come once each, so a program cannot keep a worker busy with more.
        let is_new = |mapped: &&MappedImage| {
            has_gramines_name(&mapped.image.name)
                && self.images.len() < GRAMINE_IMAGES.len()
                && self.images.insert(mapped.start())
        };
        for mapped in Vec::from_iter(process.regions.enclave_images().filter(is_new).cloned()) {
            self.change(process).add_image(&mapped);
            // A process that was running already may have called `exec`, and may never be sampled.
            let memory = process.memory.as_deref();
            if let Some(name) =
                self.os.program(&memory).and_then(|it| LibraryOs::name_of(it, &memory))
            {
                self.rename(name, process);
            }
        }
    }
}
