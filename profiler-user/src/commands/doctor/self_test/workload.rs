//! What the profiled process does.

use std::time::Duration;

use anyhow::{Context, Result};
use memmap2::{Advice, MmapMut};
use sgxprof_core::ids::nanos;
use sgxprof_loader::PAGE;
use sgxprof_os::{clock, procfs, terminal};

use super::enclave::BuiltIn;

pub const WORK: Duration = Duration::from_secs(1);
pub const PAGE_FAULTS: u64 = 2000;

const ROUNDS_PER_ECALL: u64 = 500;

/// Works in the three leaves, and prints the CPU time of that in nanoseconds.
pub fn shares(wait_for_start: fn() -> Result<()>) -> Result<()> {
    let enclave = warm_enclave()?;
    wait_for_start()?;
    let start = cpu_time()?;
    while cpu_time()? < start + WORK {
        enclave.spin(ROUNDS_PER_ECALL, clock::now().0)?;
    }
    Ok(terminal::print(&format!("{}\n", nanos(cpu_time()? - start)))?)
}

/// Has the enclave touch new host pages, each of which takes one exit.
pub fn faults(wait_for_start: fn() -> Result<()>) -> Result<()> {
    let enclave = warm_enclave()?;
    let mut pages = MmapMut::map_anon((PAGE_FAULTS * PAGE) as usize)?;
    // Only a kernel without huge pages refuses this.
    let _ = pages.advise(Advice::NoHugePage);
    wait_for_start()?;
    enclave.touch(&mut pages)?;
    Ok(terminal::print("done\n")?)
}

/// Loads the enclave, and enters it once so that its own pages cause no faults later.
fn warm_enclave() -> Result<BuiltIn> {
    let enclave = BuiltIn::load()?;
    enclave.spin(1, 0).map(|()| enclave)
}

fn cpu_time() -> Result<Duration> {
    procfs::cpu_time(procfs::own_pid()).context("cannot read the CPU clock")
}
