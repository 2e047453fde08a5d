//! Finds out what a region of code holds, when the first sample lands in it.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use crate::addr::{Addr, FileOffset, PAGE};
use crate::capture::Generation;
use crate::ids::Pid;
use crate::image::{Content, Headers, Image, InMemory, Placed, Store, VDSO, open_regular};
use crate::memory::Memory;
use crate::process::{Backing, Process, ProcessMemory, Ready, Region, procfs};

/// The most entries of one `--image` folder, with its subfolders.
const MAX_FOLDER_ENTRIES: usize = 100_000;

const PRELOAD_SEARCH_BYTES: u64 = 4 << 20;

/// Our own vDSO has the same code as that of every other 64-bit process.
const NARROW_ADDRESSES: Addr = Addr(1 << 32);

pub struct Images {
    store: Store,
    given: Vec<PathBuf>,
    vdso: Option<Arc<Image>>,
}

impl Images {
    /// `given` are the paths of `--image`.
    pub fn new(given: &[PathBuf]) -> Result<Self> {
        let mut files = Vec::new();
        for path in given {
            list(path, &mut files)
                .with_context(|| format!("cannot use --image {}", path.display()))?;
        }
        Ok(Self { store: Store::default(), given: files, vdso: own_vdso() })
    }

    /// Loads a running process's images before its first sample needs them, until `deadline`.
    pub fn preload(
        &mut self,
        process: &mut Process,
        deadline: Instant,
        generation: &mut Generation,
    ) {
        let mut starts: Vec<_> = process
            .space
            .regions()
            .map(|it| (it.backing != Backing::Enclave, it.range.start))
            .collect();
        starts.sort();
        for (is_host, start) in starts.into_iter().take_while(|_| Instant::now() < deadline) {
            // Enclave code that has no header nearby is left for a sample, which knows the base.
            let floor = Addr(start.0.saturating_sub(PRELOAD_SEARCH_BYTES));
            if is_host || InMemory::find(start, floor, &process.memory.as_deref()).is_some() {
                self.resolve(process, start, floor, generation);
            }
        }
    }

    /// Makes the region at `address` ready, if there is one. `enclave_base` bounds a search.
    pub fn resolve(
        &mut self,
        process: &mut Process,
        address: Addr,
        enclave_base: Addr,
        generation: &mut Generation,
    ) {
        let Some(Region { range, backing, ready: None }) = process.space.at(address).cloned()
        else {
            return;
        };
        let (range, image) = match &backing {
            Backing::Anonymous => (range, None),
            Backing::Vdso => {
                let vdso = self.vdso.clone().filter(|_| range.start >= NARROW_ADDRESSES);
                let image = vdso.and_then(|vdso| place(vdso, range.start, FileOffset(0)));
                (range, image)
            }
            Backing::File { path, inode, zero } => {
                let image =
                    self.host_image(process.pid, &range, path, *inode).inspect_err(|error| {
                        log::info!(
                            "process {}: no image for {}: {error:#}",
                            process.pid,
                            path.display()
                        );
                    });
                let offset = FileOffset(range.start.0.wrapping_sub(zero.0));
                let image = image.ok().and_then(|image| place(image, range.start, offset));
                (range, image)
            }
            Backing::Enclave => {
                match InMemory::find(address, enclave_base, &process.memory.as_deref()) {
                    Some((found, range)) => {
                        let bias = found.bias;
                        (range, Some(Placed::new(self.enclave_image(process, found), bias)))
                    }
                    None => (address.page_start()..address.page_start().plus(PAGE), None),
                }
            }
        };
        if let Some(placed) = &image {
            log::info!(
                "process {}: {} at {}",
                process.pid,
                placed.image.name.display(),
                range.start
            );
        }
        let ready = Some(Ready { image, since: generation.advance(), announced: false });
        process.space.insert(Region { range, backing, ready });
    }

    /// The mapping's own link works for a deleted file and in any namespace, but only while the
    /// process lives.
    fn host_image(
        &mut self,
        pid: Pid,
        range: &std::ops::Range<Addr>,
        path: &Path,
        inode: u64,
    ) -> Result<Arc<Image>> {
        let link = procfs::entry(pid, &format!("map_files/{:x}-{:x}", range.start.0, range.end.0));
        let file = [link, procfs::as_seen_by(pid, path), path.to_owned()]
            .iter()
            .filter_map(|path| open_regular(path).ok())
            .find(|file| file.metadata().is_ok_and(|file| file.ino() == inode))
            .context("the file that was mapped is gone")?;
        self.store.load(path, file)
    }

    fn enclave_image(&mut self, process: &Process, found: InMemory<impl Memory>) -> Arc<Image> {
        let pid = process.pid;
        let arguments = procfs::command_line(pid).into_iter().flat_map(spellings);
        let mapped = process.space.regions().filter_map(|region| match &region.backing {
            Backing::File { path, .. } => Some(path.to_path_buf()),
            _ => None,
        });
        let named = arguments.chain(mapped).map(|path| procfs::as_seen_by(pid, &path));
        let candidates = self.given.iter().cloned().chain(named).chain(procfs::open_files(pid));
        let mut files =
            candidates.filter_map(|path| open_regular(&path).ok()).filter(|it| found.came_from(it));
        let from_file = files.find_map(|file| self.store.load(&path_of(&file)?, file).ok());
        from_file.unwrap_or_else(|| Arc::new(found.into_image()))
    }
}

fn place(image: Arc<Image>, start: Addr, offset: FileOffset) -> Option<Placed> {
    let bias = image.bias_of_mapping(start, offset)?;
    Some(Placed::new(image, bias))
}

/// The files that an argument may stand for: itself, the value of `--option=value`, and the ELF
/// file that a converted one such as `app.sgxs` was made from.
fn spellings(argument: PathBuf) -> impl Iterator<Item = PathBuf> {
    let value = argument.to_str().and_then(|text| Some(text.split_once('=')?.1.into()));
    let stem = argument.extension().map(|_| argument.with_extension(""));
    [Some(argument), value, stem].into_iter().flatten()
}

fn path_of(file: &File) -> Option<PathBuf> {
    fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())).ok()
}

fn list(path: &Path, files: &mut Vec<PathBuf>) -> Result<()> {
    if !path.is_dir() {
        Headers::read(&open_regular(path)?).context("give the enclave's ELF file")?;
        files.push(path.to_owned());
        return Ok(());
    }
    for (count, entry) in walkdir::WalkDir::new(path).sort_by_file_name().into_iter().enumerate() {
        ensure!(
            count < MAX_FOLDER_ENTRIES,
            "it has over {MAX_FOLDER_ENTRIES} entries; name a smaller folder"
        );
        files.extend(entry.ok().filter(|it| !it.file_type().is_dir()).map(|it| it.into_path()));
    }
    Ok(())
}

fn own_vdso() -> Option<Arc<Image>> {
    let (mapping, _) = procfs::mappings(Pid::own()).find(|(it, _)| it.backing == Backing::Vdso)?;
    let mut bytes = vec![0; mapping.range.end.above(mapping.range.start)? as usize];
    ProcessMemory::open(Pid::own()).ok()?.read(mapping.range.start, &mut bytes).ok()?;
    Image::from_content(VDSO.into(), Content::Generated(bytes)).ok().map(Arc::new)
}
