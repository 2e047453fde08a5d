//! `sgxprof list`: the enclaves that exist now. docs/commands.md describes the output.

mod table;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use serde::Serialize;
use sgxprof_live::bpf::{Driver, Privileges};
use sgxprof_live::enclave_memory::read_problem;
use sgxprof_live::images::ImageFinder;
use sgxprof_live::inventory::{Candidate, Listed, ask_driver};
use sgxprof_live::machine::Linux;
use sgxprof_os::limits::Limits;
use sgxprof_os::{procfs, terminal};

const FORMAT_VERSION: u32 = 1;

/// Show the enclaves that are running
#[derive(clap::Args, Debug)]
#[command(after_help = "\
Examples:
  sudo sgxprof list                      every enclave, with its size and runtime
  sudo sgxprof list --json               the same and its images, for a script
  sudo sgxprof list --image enclave.so   if sgxprof does not find the enclave's file")]
pub struct ListOptions {
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,

    /// Also look for an enclave's image in this ELF file, or in this folder of them. May be repeated
    #[arg(long, value_name = "PATH")]
    image: Vec<PathBuf>,
}

#[derive(Serialize)]
struct Listing {
    version: u32,
    enclaves: Vec<Listed>,
    notices: Vec<String>,
}

pub fn run(options: &ListOptions) -> Result<()> {
    procfs::check_proc_mount()?;
    Limits::raise();
    let finder = ImageFinder::new(Arc::new(Linux), &options.image)?;
    let pids = procfs::all_processes().filter(|pid| finder.has_enclave(*pid));
    let mut candidates: BTreeMap<_, _> = pids.map(|pid| (pid, Candidate::new(pid))).collect();
    let rights = Privileges::read();
    let mut notices = Vec::from_iter(rights.blind_spots());
    if candidates.values().any(Candidate::maps_the_device)
        && let Err(error) =
            Driver::load().and_then(|mut driver| ask_driver(&mut driver, &mut candidates))
    {
        notices.push(format!(
            "The SGX driver's figures cannot be read: {error:#}. Several enclaves of one process \
             may therefore be listed as one."
        ));
    }
    let enclaves = candidates.iter().flat_map(|(pid, candidate)| candidate.describe(*pid, &finder));
    let enclaves = enclaves.collect();
    notices.extend(read_problem::notice());
    let listing = Listing { version: FORMAT_VERSION, enclaves, notices };

    if options.json {
        terminal::print(&(serde_json::to_string_pretty(&listing)? + "\n"))?;
    } else if listing.enclaves.is_empty() {
        terminal::say("No enclave is running.");
    } else {
        terminal::print(&table::text(&listing.enclaves))?;
    }
    for notice in &listing.notices {
        terminal::say(format!("Note: {notice}"));
    }
    Ok(())
}
