//! Finds out what a region of code holds, when the first sample lands in it.

mod allowance;
mod files;
mod library;
mod replacement;
mod search;
mod store;

use std::collections::HashSet;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

pub use allowance::Allowance;
use anyhow::{Context, Result, ensure};
use library::Library;
pub use replacement::{Witness, is_still_loaded};
use search::Searches;
use sgxprof_core::addr::{Addr, FileOffset, PAGE};
use sgxprof_core::ids::{Pid, Time};
use sgxprof_core::image::{Image, InMemory, MappedImage};
use sgxprof_core::mapping::{Backing, Inode};
use sgxprof_core::memory::Memory;
use sgxprof_core::runtime;
use sgxprof_core::runtime::{Hints, Host};
use sgxprof_core::sampler::Generation;
use sgxprof_os::target_fs::{Rights, Root, has_inode, open_regular};
use sgxprof_os::vdso::own_vdso;
use sgxprof_os::{clock, procfs};

use crate::enclave_memory::ProcessMemory;
use crate::processes::{Process, Ready, Region};

/// How far below a mapping of code its header is looked for, before a sample shows that it matters.
const PRELOAD_SEARCH_BYTES: u64 = 4 << 20;

/// A process whose vDSO lies below this is a 32-bit one. All others have the same code as ours.
const NARROW_ADDRESSES: Addr = Addr(1 << 32);

/// A process whose images have tables of this size gets no more.
const MAX_PROCESS_TABLE_BYTES: usize = 1 << 30;

/// What is remembered of one process between two discoveries.
#[derive(Debug, Default)]
pub struct Findings {
    /// The runtime's latest answer.
    pub hints: Option<Hints>,
    /// When a region of the process last became ready.
    pub latest: Generation,
    asked: Option<Time>,
    searches: Searches,
    index: files::Index,
    /// For the code in its enclaves, which it can change as often as it likes.
    allowance: Allowance,
}

impl Findings {
    /// New code has been mapped at `range`.
    pub fn forget_searches(&mut self, range: &Range<Addr>) {
        self.searches.forget(range);
    }

    /// A forked child has its parent's simulation, and may be sampled in it before it is inspected.
    pub fn inherited(&self) -> Self {
        let hints = self.hints.clone().filter(|hints| hints.simulated);
        Self { hints, allowance: self.allowance, ..Self::default() }
    }

    pub fn is_simulated(&self) -> bool {
        self.hints.as_ref().is_some_and(|hints| hints.simulated)
    }
}

pub struct Discovery {
    library: Library,
    vdso: Option<Arc<Image>>,
}

/// An image in an enclave, the pages of its code, and the path that the runtime gave for it.
type Found<'a> = (InMemory<'a, ProcessMemory>, Range<Addr>, Option<PathBuf>);

impl Discovery {
    /// `given` are the paths of `--image`.
    pub fn new(given: &[PathBuf]) -> Result<Self> {
        Ok(Self { library: Library::new(given)?, vdso: own_vdso() })
    }

    /// Asks the process's runtime, if it has one that we know.
    pub fn inspect(&self, process: &mut Process) {
        process.findings.asked = Some(clock::now());
        let hints = self.ask(process, runtime::inspect).flatten();
        process.findings.hints = hints.or(process.findings.hints.take());
    }

    /// Shows the process as a runtime sees it, unless it is gone.
    pub fn ask<T>(&self, process: &Process, question: impl FnOnce(&Host) -> T) -> Option<T> {
        let (pid, root) = (process.pid, Root::of(process.pid).ok()?);
        Some(question(&Host {
            memory: process.memory.as_deref()?,
            files: &self.library.seen_from(&root),
            program: std::fs::read_link(procfs::live_entry(pid, "exe")).ok(),
            arguments: procfs::command_line(pid),
            mappings: procfs::mappings(pid),
        }))
    }

    /// Loads a running process's images before a sample needs them, until `deadline`: first those
    /// of its enclaves, then the host's.
    pub fn preload(
        &mut self,
        process: &mut Process,
        deadline: Instant,
        generation: &mut Generation,
    ) {
        self.preload_enclaves(process, deadline, generation);
        let in_host = |it: &Backing| !it.is_enclave() && !it.is_anonymous();
        for start in starts(process, in_host).into_iter().take_while(|_| Instant::now() < deadline)
        {
            self.resolve(process, start, start, Time::default(), generation);
        }
    }

    /// Loads the images that the runtime lists, and those that begin an enclave's mappings of code.
    pub fn preload_enclaves(
        &mut self,
        process: &mut Process,
        deadline: Instant,
        generation: &mut Generation,
    ) {
        self.preload_listed(process, deadline, generation);
        let Some(memory) = process.memory.clone() else { return };
        let mapped = starts(process, |backing| *backing == Backing::Enclave);
        for start in mapped.into_iter().take_while(|_| Instant::now() < deadline) {
            let floor = Addr(start.0.saturating_sub(PRELOAD_SEARCH_BYTES));
            // Code that has no header nearby is left for a sample, which knows the base.
            let has_header = || InMemory::find(start, floor, &*memory).is_some();
            if process.space.image_at(start).is_none() && has_header() {
                self.resolve(process, start, floor, Time::default(), generation);
            }
        }
    }

    /// Asks the runtime, and loads the images that it lists.
    pub fn preload_listed(
        &mut self,
        process: &mut Process,
        deadline: Instant,
        generation: &mut Generation,
    ) {
        self.inspect(process);
        let Some(memory) = process.memory.clone().filter(|_| Instant::now() < deadline) else {
            return;
        };
        let listed = process.findings.hints.iter().flat_map(|hints| &hints.images);
        let listed: Vec<_> = listed.map(|image| image.header).collect();
        // Only a load ends it, so that each call gets further in a long list.
        let starts = listed
            .into_iter()
            .filter_map(|header| Some((InMemory::at(header, &*memory)?.first_code()?, header)));
        for (start, header) in starts {
            if process.space.at(start).is_some_and(|it| it.ready.is_none()) {
                self.resolve(process, start, header, Time::default(), generation);
                if Instant::now() >= deadline {
                    break;
                }
            }
        }
    }

    /// Makes the region at `address` ready, if there is one, for a sample of `time`. No image
    /// begins below `floor`. It stays as it is while the process has had more than its share of time,
    /// or its enclave cannot be read.
    pub fn resolve(
        &mut self,
        process: &mut Process,
        address: Addr,
        floor: Addr,
        time: Time,
        generation: &mut Generation,
    ) {
        let Some(mut region) = process.space.at(address).filter(|it| it.ready.is_none()).cloned()
        else {
            return;
        };
        let (pid, start) = (process.pid, region.range.start);
        let image = match &region.backing {
            Backing::Vdso => {
                let vdso = self.vdso.clone().filter(|_| start >= NARROW_ADDRESSES);
                vdso.and_then(|vdso| place(vdso, start, FileOffset(0)))
            }
            Backing::File { path, inode, zero } => {
                let image =
                    self.host_image(process, &region.range, path, *inode).inspect_err(|error| {
                        log::info!("process {pid}: no image for {}: {error:#}", path.display());
                    });
                image
                    .ok()
                    .and_then(|image| place(image, start, FileOffset(start.0.wrapping_sub(zero.0))))
            }
            _ => {
                let Some(began) = process.findings.allowance.begin() else { return };
                let is_in_enclave = region.backing == Backing::Enclave;
                // That no image is found in an enclave that has ended does not show that it had none.
                let is_gone = |process: &Process| {
                    is_in_enclave && process.memory.as_deref().read(address, &mut [0]).is_err()
                };
                let barred_reads = |it: &Process| it.memory.as_ref().map(|it| it.barred_reads());
                let barred_before = barred_reads(process);
                let image = (!is_gone(process))
                    .then(|| self.copied_image(process, &mut region, address, floor, time))
                    .flatten();
                process.findings.allowance.end(began);
                if barred_reads(process) != barred_before || (image.is_none() && is_gone(process)) {
                    return;
                }
                image
            }
        };
        if let Some(placed) = &image {
            log::info!("process {pid}: {} at {}", placed.image.name.display(), region.range.start);
        }
        let witness = Witness::of(image.as_ref(), &region.backing, process.memory.as_deref());
        let ready = Some(Ready { image, since: generation.advance(), announced: false, witness });
        process.findings.latest = *generation;
        process.space.insert(Region { ready, ..region });
    }

    /// The mapping's own link works for a deleted file and in any namespace, but only while the
    /// process lives.
    fn host_image(
        &self,
        process: &Process,
        range: &Range<Addr>,
        path: &Path,
        inode: Inode,
    ) -> Result<Arc<Image>> {
        ensure!(has_room_for_tables(process), "its images have 1 GiB of tables already");
        let link = format!("map_files/{:x}-{:x}", range.start.0, range.end.0);
        let link = procfs::live_entry(process.pid, &link);
        if let Some(image) = self.library.loaded(&link, inode) {
            return Ok(image);
        }
        let root = Root::of(process.pid).ok();
        let is_it = |file: &std::fs::File| has_inode(file, inode);
        // The kernel's reports have the path as the process sees it, and /proc as we do.
        let open = |root: &Root| {
            [path, &root.inside(path)].iter().find_map(|it| root.open(it).ok().filter(is_it))
        };
        let file = (open_regular(&link).ok().filter(is_it))
            .or_else(|| open(root.as_ref()?))
            .or_else(|| open(&Root::own(process.rights_here.clone()?).ok()?))
            .context("the file that was mapped is gone")?;
        // One that has ended may have given its rights up since we saw them.
        let root = root.map_or_else(|| Root::own(Rights::default()), Ok)?;
        self.library.load(path, file, Some(&root))
    }

    /// The image that a loader has copied to `address`, in an enclave or in a simulation's
    /// anonymous memory. `region` shrinks or grows to what the answer covers.
    fn copied_image(
        &mut self,
        process: &mut Process,
        region: &mut Region,
        address: Addr,
        floor: Addr,
        time: Time,
    ) -> Option<MappedImage> {
        let memory = process.memory.clone();
        // Anonymous code is an ordinary JIT's, unless some mapping has suggested a simulation.
        let worth_asking = !region.backing.is_anonymous() || process.may_simulate;
        // An older list could name a header whose image has since been overwritten in part.
        if worth_asking && process.findings.asked.is_none_or(|asked| asked < time) {
            self.inspect(process);
        }
        if region.backing.is_anonymous() && !process.findings.is_simulated() {
            return None;
        }
        let found = memory.as_deref().and_then(|memory| {
            listed(&process.findings, address, memory).or_else(|| {
                let found = process.findings.searches.find(address, floor, clock::now(), memory);
                found.map(|(found, code)| (found, code, None))
            })
        });
        let Some((found, code, path)) = found else {
            region.range = address.page_start()..address.page_start().plus(PAGE);
            let is_inside = process.findings.hints.as_ref().is_some_and(|it| it.simulates(address));
            if region.backing.is_anonymous() && is_inside {
                region.backing = Backing::Simulated;
            }
            return None;
        };
        region.range = process.space.copied_part(code, address);
        if region.backing.is_anonymous() {
            region.backing = Backing::Simulated;
        }
        if !has_room_for_tables(process) {
            return None;
        }
        let bias = found.bias;
        let from_file = files::find(&mut self.library, process, &found, path.as_deref());
        let image = from_file.unwrap_or_else(|| {
            Arc::new(found.into_image(path.as_deref()).corrected(runtime::corrections))
        });
        Some(MappedImage::new(image, bias))
    }
}

fn has_room_for_tables(process: &Process) -> bool {
    let mut seen = HashSet::new();
    let images = process.space.regions().filter_map(|it| it.ready.as_ref()?.image.as_ref());
    let distinct = images.filter(|it| seen.insert(Arc::as_ptr(&it.image)));
    distinct.map(|it| it.image.heap_bytes()).sum::<usize>() < MAX_PROCESS_TABLE_BYTES
}

fn starts(process: &Process, wanted: impl Fn(&Backing) -> bool) -> Vec<Addr> {
    process.space.regions().filter(|it| wanted(&it.backing)).map(|it| it.range.start).collect()
}

/// Whether a process that has mapped something suggestive really simulates an enclave.
pub fn is_simulation(pid: Pid) -> bool {
    let mut process = Process::running(pid);
    Discovery { library: Library::default(), vdso: None }.inspect(&mut process);
    process.findings.is_simulated()
}

/// The nearest image below `address` that the runtime has listed, if its code is there.
fn listed<'a>(findings: &Findings, address: Addr, memory: &'a ProcessMemory) -> Option<Found<'a>> {
    let images = &findings.hints.as_ref()?.images;
    let nearest =
        images.iter().filter(|image| image.header <= address).max_by_key(|image| image.header)?;
    let (found, code) = InMemory::holding(address, nearest.header, memory)?;
    Some((found, code, nearest.path.clone()))
}

fn place(image: Arc<Image>, start: Addr, offset: FileOffset) -> Option<MappedImage> {
    let bias = image.bias_of_mapping(start, offset)?;
    Some(MappedImage::new(image, bias))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_enclave_that_is_gone_is_not_taken_for_code_without_an_image() {
        let mut discovery = Discovery::new(&[]).unwrap();
        let present = vec![0u8; 2 * PAGE as usize];
        let pages = [Addr(present.as_ptr() as u64 + PAGE).page_start(), Addr(PAGE)];
        let are_ready = pages.map(|start| {
            let mut process = Process::running(procfs::own_pid());
            let (range, backing) = (start..start.plus(PAGE), Backing::Enclave);
            process.space.map(sgxprof_core::mapping::Mapping { range, backing });
            discovery.resolve(&mut process, start, start, clock::now(), &mut Generation::default());
            process.space.at(start).unwrap().ready.is_some()
        });
        assert_eq!(are_ready, [true, false]);
    }

    #[test]
    fn generated_code_is_a_simulations_only_within_its_enclave() {
        let memory = vec![0u8; 2 * PAGE as usize];
        let start = Addr(memory.as_ptr() as u64 + PAGE).page_start();
        let is_enclaves = |base, has_no_host| {
            let mut process = Process::running(procfs::own_pid());
            let enclaves =
                vec![runtime::ListedEnclave { base, size: Some(PAGE), ..Default::default() }];
            process.findings.hints =
                Some(Hints { simulated: true, has_no_host, enclaves, ..Hints::default() });
            let (range, backing) = (start..start.plus(PAGE), Backing::Anonymous);
            process.space.map(sgxprof_core::mapping::Mapping { range, backing });
            let mut discovery = Discovery::new(&[]).unwrap();
            discovery.resolve(&mut process, start, start, clock::now(), &mut Generation::default());
            process.space.at(start).unwrap().backing.is_enclave()
        };
        let below = start.minus(PAGE);
        assert!(
            is_enclaves(start, false) && is_enclaves(below, true) && !is_enclaves(below, false)
        );
    }

    #[test]
    fn a_child_inherits_a_simulation_and_no_other_hints() {
        let child = |simulated| {
            let hints = Some(Hints { simulated, ..Hints::default() });
            Findings { hints, asked: Some(clock::now()), ..Findings::default() }.inherited()
        };
        assert!(child(true).is_simulated() && child(true).asked.is_none());
        assert_eq!(child(false).hints, None);
    }
}
