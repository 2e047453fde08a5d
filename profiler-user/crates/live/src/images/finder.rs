//! Resolves a region of code to the image that it holds.

use std::collections::HashSet;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use sgxprof_core::addr::{Addr, FileOffset};
use sgxprof_core::ids::{Pid, Time};
use sgxprof_core::image::{Image, ImageInMemory, MappedImage};
use sgxprof_core::mapping::Backing;
use sgxprof_core::memory::Memory;
use sgxprof_core::runtime::{self, Hints, HostProcess, suggests_simulation};
use sgxprof_core::sample::{Code, CodeLocation};

use super::files::{ImageFiles, SeenFrom};
use super::moved::CodeIndexes;
use super::process::ProcessCode;
use super::regions::Region;
use super::replaced::Watch;
use super::search::Wanted;
use crate::enclave_memory::ProcessMemory;
use crate::machine::Machine;

/// How far below a mapping of code its header is looked for, before a sample shows that it matters.
const PRELOAD_SEARCH_BYTES: u64 = 4 << 20;
/// A process whose vDSO lies below this is a 32-bit one. All others have the same code as ours.
const END_OF_32_BITS: Addr = Addr(1 << 32);
/// A process whose images have tables of this size gets no more.
const MAX_PROCESS_TABLE_BYTES: usize = 1 << 30;

/// All workers share one.
pub struct ImageFinder {
    pub(crate) machine: Arc<dyn Machine>,
    pub(super) files: ImageFiles,
    pub(super) indexes: CodeIndexes,
    vdso: Option<Arc<Image>>,
}

/// An image in an enclave, the pages of its code, and the path that the runtime gave for it.
type Found<'a> = (ImageInMemory<'a, ProcessMemory>, Range<Addr>, Option<PathBuf>);

impl ImageFinder {
    /// `given` are the paths of `--image`.
    pub fn new(machine: Arc<dyn Machine>, given: &[PathBuf]) -> Result<Self> {
        let (files, indexes) = (ImageFiles::new(given)?, CodeIndexes::default());
        Ok(Self { files, indexes, vdso: machine.vdso(), machine })
    }

    /// Whether the process has an enclave now, real or simulated.
    pub fn has_enclave(&self, pid: Pid) -> bool {
        let mappings = self.machine.mappings(pid);
        if mappings.iter().any(|(mapping, _)| mapping.backing == Backing::Enclave) {
            return !self.machine.is_mirror(pid);
        }
        let mut code = mappings.iter().filter(|(_, permissions)| permissions.executable);
        code.any(|(mapping, _)| suggests_simulation(mapping)) && {
            let mut process = ProcessCode::running(&self.machine, pid);
            self.ask_runtime(&mut process);
            process.is_simulated()
        }
    }

    /// Renews the process's hints, if it has a runtime that we know.
    pub(crate) fn ask_runtime(&self, process: &mut ProcessCode) {
        process.runtime_asked = Some(self.machine.now());
        if let Some(hints) = self.with_host(process, runtime::inspect).flatten() {
            if process.runtime() != Some(hints.runtime) {
                process.generation.advance();
            }
            process.hints = Some(hints);
        }
    }

    /// Shows the process as a runtime's module sees it, unless it is gone.
    pub(crate) fn with_host<T>(
        &self,
        process: &ProcessCode,
        question: impl FnOnce(&HostProcess) -> T,
    ) -> Option<T> {
        let (pid, machine) = (process.pid, &self.machine);
        let root = machine.root(pid).ok()?;
        Some(question(&HostProcess {
            memory: process.memory.as_deref()?,
            files: &SeenFrom(&self.files, &root),
            program: machine.program(pid),
            arguments: machine.command_line(pid),
            mappings: machine.mappings(pid),
        }))
    }

    /// Loads a running process's images before a sample needs them, until `deadline`: first those
    /// of its enclaves, then the host's.
    pub(crate) fn preload(&self, process: &mut ProcessCode, deadline: Time) {
        self.preload_enclaves(process, deadline);
        for start in starts(process, |backing| !backing.is_enclave() && !backing.is_anonymous()) {
            if self.machine.now() < deadline {
                self.resolve(process, start, start, Time::default());
            }
        }
    }

    /// Loads the images that the runtime lists, and those that begin an enclave's mappings of code.
    pub(crate) fn preload_enclaves(&self, process: &mut ProcessCode, deadline: Time) {
        self.preload_listed(process, deadline);
        let Some(memory) = process.memory.clone() else { return };
        for start in starts(process, |backing| *backing == Backing::Enclave) {
            let floor = Addr(start.0.saturating_sub(PRELOAD_SEARCH_BYTES));
            // Code that has no header nearby is left for a sample, which knows the base.
            if self.machine.now() < deadline
                && process.regions.image_at(start).is_none()
                && ImageInMemory::find(start, floor, &*memory).is_some()
            {
                self.resolve(process, start, floor, Time::default());
            }
        }
    }

    /// Asks the runtime, and loads the images that it lists.
    pub(crate) fn preload_listed(&self, process: &mut ProcessCode, deadline: Time) {
        self.ask_runtime(process);
        let Some(memory) = process.memory.clone().filter(|_| self.machine.now() < deadline) else {
            return;
        };
        let listed = process.hints.iter().flat_map(|hints| &hints.images);
        for header in Vec::from_iter(listed.map(|image| image.header)) {
            if let Some(start) =
                ImageInMemory::at(header, &*memory).and_then(|image| image.first_code())
                && process.regions.at(start).is_some_and(|region| region.code.is_none())
            {
                self.resolve(process, start, header, Time::default());
                // Only a load ends it, so that each call gets further in a long list.
                if self.machine.now() >= deadline {
                    break;
                }
            }
        }
    }

    /// Resolves the region at `address`, if there is one, for a sample of `time`. No image begins
    /// below `floor`. The region stays as it is while the process has used up its budget, or its
    /// enclave cannot be read.
    pub(crate) fn resolve(
        &self,
        process: &mut ProcessCode,
        address: Addr,
        floor: Addr,
        time: Time,
    ) {
        let Some((range, region @ Region { code: None, .. })) = process.regions.get(address) else {
            return;
        };
        let (pid, mut range, mut region) = (process.pid, range.clone(), region.clone());
        let wanted = Wanted { address, floor, sampled: time };
        let image = match &region.backing {
            Backing::Vdso => {
                let vdso = self.vdso.clone().filter(|_| range.start >= END_OF_32_BITS);
                vdso.and_then(|vdso| map(vdso, range.start, FileOffset(0)))
            }
            Backing::File { path, inode, zero } => {
                let image = match has_room_for_tables(process) {
                    true => self.files.of_mapping(process, &range, path, *inode),
                    false => Err(anyhow!("its images have 1 GiB of tables already")),
                };
                let image = image.inspect_err(|error| {
                    log::info!("process {pid}: no image for {}: {error:#}", path.display());
                });
                let offset = FileOffset(range.start.0.wrapping_sub(zero.0));
                let is_no_image = image.is_err();
                let mapped = image.ok().and_then(|image| map(image, range.start, offset));
                // A memfd or a file of huge pages can hold a copy of code.
                match process.budget.begin(self.machine.now()).filter(|_| is_no_image) {
                    Some(began) => {
                        let moved = self.moved_image(process, (&mut range, &mut region), address);
                        process.budget.end(began, self.machine.now());
                        moved
                    }
                    None => mapped,
                }
            }
            _ => {
                let Some(began) = process.budget.begin(self.machine.now()) else { return };
                let (memory, is_real) =
                    (process.memory.clone(), region.backing == Backing::Enclave);
                let may_be_simulated = process.may_simulate && !region.was_generated;
                // That no image is found in an enclave that has ended does not show that it had none.
                let is_gone = || match is_real {
                    true => memory.as_deref().read(address, &mut [0]).is_err(),
                    false => may_be_simulated && memory.as_ref().is_none_or(|own| own.is_gone()),
                };
                let skipped_reads = || memory.as_ref().map(|memory| memory.skipped_reads());
                let skipped_before = skipped_reads();
                let place = (&mut range, &mut region);
                let image =
                    (!is_gone()).then(|| self.copied_image(process, place, wanted)).flatten();
                process.budget.end(began, self.machine.now());
                if skipped_reads() != skipped_before || (image.is_none() && is_gone()) {
                    process.searches = Default::default();
                    return;
                }
                image
            }
        };
        if let Some(mapped) = &image {
            log::info!("process {pid}: {} at {}", mapped.image.name.display(), range.start);
        }
        let location = match &region.backing {
            backing if backing.is_enclave() => CodeLocation::Enclave,
            backing if backing.is_anonymous() && image.is_none() => CodeLocation::Anonymous,
            _ => CodeLocation::File,
        };
        // Outside of enclaves, the kernel reports every change.
        if let (CodeLocation::Enclave, Some(image), Some(memory), Watch::Nothing) =
            (location, &image, &process.memory, region.watch)
        {
            let at = image.image.headers.distinctive_word().map(|at| image.bias().apply(at));
            region.watch = Watch::word(at, memory, self.machine.now());
        }
        let since = process.generation.advance();
        process.last_resolved = since;
        region.code = Some(Code { range: range.clone(), location, image, since });
        process.regions.insert(range, region);
    }

    /// The image that a loader has copied to `address`, in an enclave or in a simulation's
    /// anonymous memory. `range` shrinks or grows to what the answer covers.
    fn copied_image(
        &self,
        process: &mut ProcessCode,
        (range, region): (&mut Range<Addr>, &mut Region),
        wanted: Wanted,
    ) -> Option<MappedImage> {
        let Wanted { address, sampled: time, .. } = wanted;
        let is_anonymous = region.backing.is_anonymous();
        // Anonymous code is an ordinary JIT's, unless some mapping has suggested a simulation.
        let is_worth_asking = !is_anonymous || process.may_simulate;
        // An older list could name a header whose image has since been overwritten in part.
        if is_worth_asking && process.runtime_asked.is_none_or(|asked| asked < time) {
            self.ask_runtime(process);
        }
        if is_anonymous && !process.is_simulated() {
            return self.moved_image(process, (range, region), address);
        }
        let memory = process.memory.clone();
        let found = memory.as_deref().and_then(|memory| {
            listed(process.hints.as_ref(), address, memory).or_else(|| {
                let found = process.searches.find(wanted, self.machine.now(), memory);
                found.map(|(found, code)| (found, code, None))
            })
        });
        let is_listed = process.hints.as_ref().is_some_and(|hints| hints.simulates(address));
        if is_anonymous && (found.is_some() || is_listed) {
            region.backing = Backing::Simulated;
        }
        let Some((found, code, path)) = found else {
            return self.without_header(process, (range, region), wanted);
        };
        *range = process.regions.copied_part(code, address);
        if !has_room_for_tables(process) {
            return None;
        }
        let bias = found.bias;
        let image = self.files.of_copy(process, &found, path.as_deref()).unwrap_or_else(|| {
            Arc::new(found.into_image(path.as_deref()).corrected(runtime::corrections))
        });
        Some(MappedImage::new(image, bias))
    }
}

fn has_room_for_tables(process: &ProcessCode) -> bool {
    let mut seen = HashSet::new();
    let distinct =
        process.regions.images().filter(|mapped| seen.insert(Arc::as_ptr(&mapped.image)));
    distinct.map(|mapped| mapped.image.heap_bytes()).sum::<usize>() < MAX_PROCESS_TABLE_BYTES
}

fn starts(process: &ProcessCode, is_wanted: impl Fn(&Backing) -> bool) -> Vec<Addr> {
    let wanted = process.regions.iter().filter(|(_, region)| is_wanted(&region.backing));
    wanted.map(|(range, _)| range.start).collect()
}

/// The nearest image below `address` that the runtime has listed, if its code is there.
fn listed<'a>(
    hints: Option<&Hints>,
    address: Addr,
    memory: &'a ProcessMemory,
) -> Option<Found<'a>> {
    let below = hints?.images.iter().filter(|image| image.header <= address);
    let nearest = below.max_by_key(|image| image.header)?;
    let (found, code) = ImageInMemory::holding(address, nearest.header, memory)?;
    Some((found, code, nearest.path.clone()))
}

fn map(image: Arc<Image>, start: Addr, offset: FileOffset) -> Option<MappedImage> {
    let bias = image.bias_of_mapping(start, offset)?;
    Some(MappedImage::new(image, bias))
}

#[cfg(test)]
mod tests {
    use sgxprof_core::addr::PAGE;
    use sgxprof_core::mapping::Mapping;

    use super::*;
    use crate::machine::Linux;
    use crate::machine::scripted::ScriptedMachine;

    /// Our own process, after one page of it has been taken for code and resolved.
    fn resolved(start: Addr, backing: Backing, hints: Option<Hints>) -> Region {
        let finder = ImageFinder::new(Arc::new(Linux), &[]).unwrap();
        let mut process = ProcessCode::running(&finder.machine, Linux.own_pid());
        process.hints = hints;
        process.map(Mapping { range: start..start.plus(PAGE), backing }, Time::default());
        finder.resolve(&mut process, start, start, Linux.now());
        process.regions.at(start).unwrap().clone()
    }

    #[test]
    fn an_enclave_that_is_gone_is_not_taken_for_code_without_an_image() {
        let present = vec![0u8; 2 * PAGE as usize];
        let pages = [Addr(present.as_ptr() as u64 + PAGE).page_start(), Addr(PAGE)];
        let is_resolved = |start| resolved(start, Backing::Enclave, None).code.is_some();
        assert_eq!(pages.map(is_resolved), [true, false]);
    }

    #[test]
    fn a_simulation_that_has_ended_is_not_taken_for_generated_code() {
        let is_generated = |may_simulate, has_ended| {
            let (machine, pid, start) = (ScriptedMachine::new(Pid(2)), Pid(10), Addr(0x40_0000));
            machine.start(pid, Pid(1), "loader");
            let finder = ImageFinder::new(machine.clone(), &[]).unwrap();
            let mut process = ProcessCode::running(&finder.machine, pid);
            process.may_simulate = may_simulate;
            let mapping = Mapping { range: start..start.plus(PAGE), backing: Backing::Anonymous };
            process.map(mapping, Time::default());
            if has_ended {
                machine.end(pid);
            }
            finder.resolve(&mut process, start, start, machine.now());
            process.regions.at(start).unwrap().code.is_some()
        };
        assert!(
            is_generated(true, false) && is_generated(false, true) && !is_generated(true, true)
        );
    }

    #[test]
    fn generated_code_is_a_simulations_only_within_its_enclave() {
        let memory = vec![0u8; 2 * PAGE as usize];
        let start = Addr(memory.as_ptr() as u64 + PAGE).page_start();
        let is_enclaves = |base, has_no_host| {
            let enclaves =
                vec![runtime::ListedEnclave { base, size: Some(PAGE), ..Default::default() }];
            let hints = Hints { simulated: true, has_no_host, enclaves, ..Hints::default() };
            resolved(start, Backing::Anonymous, Some(hints)).backing.is_enclave()
        };
        let below = start.minus(PAGE);
        assert!(
            is_enclaves(start, false) && is_enclaves(below, true) && !is_enclaves(below, false)
        );
    }

    #[test]
    fn a_child_inherits_a_simulation_and_no_other_hints() {
        let child = |simulated| {
            let mut parent = ProcessCode::new(&(Arc::new(Linux) as _), Pid(1), None);
            parent.hints = Some(Hints { simulated, ..Hints::default() });
            parent.runtime_asked = Some(Time(1));
            parent.for_child(Pid(2))
        };
        assert!(child(true).is_simulated() && child(true).runtime_asked.is_none());
        assert_eq!(child(false).hints, None);
    }
}
