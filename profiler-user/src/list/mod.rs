//! `sgxprof list`: the enclaves that exist now. docs/list.md describes the output.

mod listed;
mod table;

use std::collections::BTreeMap;
use std::ops::Range;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::unistd::geteuid;
use serde::Serialize;

use self::listed::{Listed, Owner};
use crate::addr::{Addr, PAGE, find_in_ranges};
use crate::capture::Generation;
use crate::cli::ListOptions;
use crate::discovery::Discovery;
use crate::enclave::is_tcs;
use crate::ids::{Pid, Task};
use crate::image::ImageFacts;
use crate::memory::Memory;
use crate::probes::{DriverEnclave, Limits, for_each_mapped_enclave};
use crate::process::{Backing, Permissions, Process, container_of, has_enclave, procfs};
use crate::terminal;

const FORMAT_VERSION: u32 = 1;

/// How long one process's images are looked for.
const IMAGE_TIME: Duration = Duration::from_secs(10);

/// The most pages that are tried for a TCS, at one EDBGRD each. An evicted one has to be paged in.
const MAX_RESIDENT_PAGES_TRIED: u64 = 1 << 18;
const MAX_OTHER_PAGES_TRIED: u64 = 1 << 12;

/// How many mappings are tried for a readable word, where nothing says whether an enclave has any.
const MAX_MAPPINGS_TRIED: usize = 64;

#[derive(Serialize)]
struct Listing {
    version: u32,
    enclaves: Vec<Listed>,
    notices: Vec<String>,
}

/// A process that has enclaves, real or simulated.
struct Candidate {
    /// Its mappings of the SGX device, in order.
    mappings: Vec<(Range<Addr>, Permissions)>,
    from_driver: BTreeMap<Addr, DriverEnclave>,
}

pub fn run(options: &ListOptions) -> Result<ExitCode> {
    Limits::raise();
    let mut discovery = Discovery::new(&options.image)?;
    let pids = procfs::all_processes().filter(|pid| has_enclave(*pid));
    let mut candidates: BTreeMap<_, _> = pids.map(|pid| (pid, Candidate::new(pid))).collect();
    let mut notices = Vec::new();
    if !geteuid().is_root() {
        notices.push("Without root, this shows only your own processes, and less of them.".into());
    } else if candidates.values().any(|it| !it.mappings.is_empty())
        && let Err(error) = ask_driver(&mut candidates)
    {
        notices.push(format!(
            "The SGX driver's figures cannot be read: {error:#}. So a process's enclaves may show \
             as one."
        ));
    }
    let enclaves = candidates.iter().flat_map(|(pid, it)| it.describe(*pid, &mut discovery));
    let listing = Listing { version: FORMAT_VERSION, enclaves: enclaves.collect(), notices };

    if options.json {
        terminal::print(&(serde_json::to_string_pretty(&listing)? + "\n"))?;
    } else if listing.enclaves.is_empty() {
        terminal::say("No enclave is running.");
    } else {
        terminal::print(&table::text(&listing.enclaves))?;
    }
    listing.notices.iter().for_each(|it| terminal::say(format!("Note: {it}")));
    Ok(ExitCode::SUCCESS)
}

fn ask_driver(candidates: &mut BTreeMap<Pid, Candidate>) -> Result<()> {
    for_each_mapped_enclave(|pid, at, enclave| {
        if let Some(candidate) = candidates.get_mut(&pid)
            && find_in_ranges(&candidate.mappings, at, |(range, _)| range.clone()).is_some()
        {
            candidate.from_driver.insert(enclave.base, enclave);
        }
    })
}

impl Candidate {
    fn new(pid: Pid) -> Self {
        let mappings = procfs::mappings(pid).filter(|(it, _)| it.backing == Backing::Enclave);
        let mappings = mappings.map(|(it, permissions)| (it.range, permissions)).collect();
        Self { mappings, from_driver: BTreeMap::new() }
    }

    /// Empty if the process has ended.
    fn describe(&self, pid: Pid, discovery: &mut Discovery) -> Vec<Listed> {
        let mut process = Process::running(pid);
        let deadline = Instant::now() + IMAGE_TIME;
        discovery.preload_enclaves(&mut process, deadline, &mut Generation::default());
        let Some(name) = procfs::thread_name(Task { pid, tid: pid.main_thread() }) else {
            return Vec::new();
        };
        let hints = process.findings.hints.as_ref();
        let owner = Owner {
            pid,
            process: String::from_utf8_lossy(name.bytes()).into_owned(),
            container: container_of(pid),
            runtime: hints.map(|hints| hints.runtime),
        };
        let mut enclaves = listed::merge(&owner, self.from_driver.values(), hints);
        let regions = process.space.regions().filter(|it| it.backing.is_enclave());
        let images = regions.filter_map(|it| it.ready.as_ref()?.image.as_ref());
        listed::share_out(&mut enclaves, images.map(ImageFacts::of));
        if let Some(memory) = &process.memory {
            enclaves.iter_mut().for_each(|enclave| self.read_the_rest(enclave, memory));
        }
        enclaves
    }

    /// Fills in what only the enclave's pages can tell.
    fn read_the_rest(&self, enclave: &mut Listed, memory: &impl Memory) {
        let extent = enclave.extent();
        let own = self.mappings.iter().filter(|(range, _)| extent.contains(&range.start));
        if enclave.debug.is_none() && own.clone().next().is_some() {
            let mut starts = own.clone().take(MAX_MAPPINGS_TRIED).map(|(range, _)| range.start);
            enclave.debug = Some(starts.any(|start| memory.word(start).is_ok()));
        }
        // The driver maps a TCS writable, and never executable.
        let pages = (own.filter(|(_, it)| it.writable && !it.executable))
            .flat_map(|(range, _)| (range.start.0..range.end.0).step_by(PAGE as usize).map(Addr));
        let is_resident = enclave.resident.is_some() && enclave.resident == enclave.committed;
        let most = if is_resident { MAX_RESIDENT_PAGES_TRIED } else { MAX_OTHER_PAGES_TRIED };
        if enclave.threads.is_none()
            && enclave.debug == Some(true)
            && pages.clone().nth(most as usize).is_none()
        {
            let count = pages.filter(|page| is_tcs(*page, memory)).count();
            enclave.threads = (count > 0).then_some(count as u32);
        }
    }
}
