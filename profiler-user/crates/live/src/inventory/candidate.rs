//! Finds out which enclaves a process has, from its mappings, the driver and its runtime.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::Result;
use sgxprof_core::addr::{Addr, PAGE, find_in_ranges};
use sgxprof_core::enclave::is_tcs;
use sgxprof_core::ids::{Pid, ProgramName, Task};
use sgxprof_core::image::ImageFacts;
use sgxprof_core::mapping::{Backing, Permissions};
use sgxprof_core::memory::Memory;
use sgxprof_core::runtime::{program_name, suggests_simulation};
use sgxprof_os::cgroup::container_of;
use sgxprof_os::procfs;

use super::listed;
use super::listed::{Listed, Owner};
use crate::bpf::{Driver, DriverEnclave};
use crate::enclave_memory::ProcessMemory;
use crate::images::{ImageFinder, ProcessCode};
use crate::tuning::LIST_IMAGE_TIME;

/// The most pages that are tried for a TCS, at one EDBGRD each. An evicted one has to be paged in.
const MAX_RESIDENT_PAGES_TRIED: u64 = 1 << 18;
const MAX_OTHER_PAGES_TRIED: u64 = 1 << 12;

/// How many mappings are tried for a readable word, where nothing says whether an enclave has any.
const MAX_MAPPINGS_TRIED: usize = 64;

/// A process that may have enclaves, real or simulated.
pub struct Candidate {
    /// Its mappings of the SGX device, in order.
    mappings: Vec<(Range<Addr>, Permissions)>,
    from_driver: BTreeMap<Addr, DriverEnclave>,
    /// A process that has ended has no mappings, even before it is reaped.
    is_alive: bool,
    pub(super) may_simulate: bool,
}

pub fn ask_driver(driver: &mut Driver, candidates: &mut BTreeMap<Pid, Candidate>) -> Result<()> {
    driver.for_each_mapped_enclave(|pid, at, enclave| {
        if let Some(candidate) = candidates.get_mut(&pid)
            && find_in_ranges(&candidate.mappings, at, |(range, _)| range.clone()).is_some()
        {
            candidate.from_driver.insert(enclave.base, enclave);
        }
    })
}

impl Candidate {
    pub fn new(pid: Pid) -> Self {
        let all = procfs::mappings(pid);
        let is_alive = !all.is_empty();
        let may_simulate = all
            .iter()
            .any(|(mapping, permissions)| permissions.executable && suggests_simulation(mapping));
        let mappings = all.into_iter().filter(|(mapping, _)| mapping.backing == Backing::Enclave);
        let mappings =
            mappings.map(|(mapping, permissions)| (mapping.range, permissions)).collect();
        Self { mappings, from_driver: BTreeMap::new(), is_alive, may_simulate }
    }

    pub fn maps_the_device(&self) -> bool {
        !self.mappings.is_empty()
    }

    /// Its runtime must have been asked, as for [`Self::enclaves`].
    pub(super) fn has_enclave(&self, process: &ProcessCode) -> bool {
        self.maps_the_device() || (self.is_alive && process.is_simulated())
    }

    /// The bases of the enclaves that the driver has reported.
    pub(super) fn bases(&self) -> impl Iterator<Item = Addr> {
        self.from_driver.keys().copied()
    }

    /// What can be said of its enclaves with hardly a read. It is empty if the process has ended.
    /// `program` is what a library OS runs in it.
    pub(super) fn enclaves(
        &self,
        process: &ProcessCode,
        program: Option<ProgramName>,
    ) -> Vec<Listed> {
        let (pid, hints) = (process.pid, process.hints.as_ref());
        let Some(name) = procfs::thread_name(Task { pid, tid: pid.main_thread() }) else {
            return Vec::new();
        };
        let name = program.as_ref().map_or(name.bytes(), ProgramName::bytes);
        let owner = Owner {
            pid,
            process: String::from_utf8_lossy(name).into_owned(),
            container: container_of(pid),
            runtime: hints.map(|hints| hints.runtime),
        };
        let mut enclaves = listed::merge(&owner, self.from_driver.values(), hints);
        if let Some(memory) = &process.memory {
            for enclave in &mut enclaves {
                self.try_reading(enclave, memory);
            }
        }
        enclaves
    }

    /// Lists its enclaves with their images and threads.
    pub fn describe(&self, pid: Pid, finder: &ImageFinder) -> Vec<Listed> {
        let mut process = ProcessCode::running(&finder.machine, pid);
        if let Some(memory) = &process.memory {
            memory.await_mirror();
        }
        let deadline = finder.machine.now().plus(LIST_IMAGE_TIME);
        finder.preload_enclaves(&mut process, deadline);
        let mut enclaves =
            self.enclaves(&process, finder.with_host(&process, program_name).flatten());
        let images = process.regions.enclave_images();
        listed::share_out(&mut enclaves, images.map(ImageFacts::of));
        if let Some(memory) = &process.memory {
            for enclave in &mut enclaves {
                self.count_threads(enclave, memory);
            }
        }
        enclaves
    }

    fn mappings_in(
        &self,
        extent: Range<Addr>,
    ) -> impl Iterator<Item = &(Range<Addr>, Permissions)> + Clone {
        self.mappings.iter().filter(move |(range, _)| extent.contains(&range.start))
    }

    /// Where nothing else tells, an enclave is a debug one if it can be read.
    fn try_reading(&self, enclave: &mut Listed, memory: &ProcessMemory) {
        let own = self.mappings_in(enclave.extent());
        if enclave.debug.is_none() && own.clone().next().is_some() {
            let mut starts = own.take(MAX_MAPPINGS_TRIED).map(|(range, _)| range.start);
            let skipped = memory.skipped_reads();
            let is_readable = starts.any(|start| memory.word(start).is_ok());
            enclave.debug =
                (is_readable || memory.skipped_reads() == skipped).then_some(is_readable);
        }
    }

    fn count_threads(&self, enclave: &mut Listed, memory: &ProcessMemory) {
        let own = self.mappings_in(enclave.extent());
        // The driver maps a TCS writable, and never executable.
        let pages = (own.filter(|(_, may)| may.writable && !may.executable))
            .flat_map(|(range, _)| (range.start.0..range.end.0).step_by(PAGE as usize).map(Addr));
        let is_resident = enclave.resident.is_some() && enclave.resident == enclave.committed;
        let most = if is_resident { MAX_RESIDENT_PAGES_TRIED } else { MAX_OTHER_PAGES_TRIED };
        if enclave.threads.is_none()
            && enclave.debug == Some(true)
            && pages.clone().nth(most as usize).is_none()
        {
            let skipped = memory.skipped_reads();
            let count = pages.filter(|page| is_tcs(*page, memory)).count();
            enclave.threads =
                (count > 0 && memory.skipped_reads() == skipped).then_some(count as u32);
        }
    }
}
