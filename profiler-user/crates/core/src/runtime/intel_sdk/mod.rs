//! The Intel SGX SDK builds an enclave as one signed library, which its host library, the uRTS,
//! loads and enters.
//!
//! The uRTS keeps a list of its enclaves for debuggers, with the address, the path, the threads and
//! the table of OCALLs of each. Inside the enclave, a thread's record at its GS base leads to the
//! context of its OCALL. `libsgx_urts_sim.so` simulates enclaves in ordinary memory.

mod assembly;
#[cfg(test)]
pub mod call_tests;
mod layout;
mod list;
mod names;
mod ocall;
pub mod sites;
#[cfg(test)]
pub mod tests;
mod usage;

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

pub use assembly::of_host;
pub use list::listed;
pub use names::call_names;
pub use ocall::suspended;

use super::boundary::{BoundarySites, CallNames, SuspendedThread};
use super::gauge::GaugedEnclave;
use super::{Corrections, Hints, HostProcess, Runtime, edl};
use crate::addr::Addr;
use crate::image::Image;
use crate::mapping::Mapping;
use crate::memory::Memory;

const NAME: &str = "intel-sgx-sdk";

const SIMULATOR: &str = "libsgx_urts_sim.so";

/// The last is the one that the AESM service uses.
const LIBRARIES: [&str; 3] = ["libsgx_urts.so", SIMULATOR, "liburts_internal.so"];

pub struct IntelSdk;

impl Runtime for IntelSdk {
    fn inspect(&self, host: &HostProcess) -> Option<Hints> {
        host.mapped_file(is_urts)?;
        Some(Hints { runtime: NAME, simulated: is_simulated(host), ..listed(host, is_urts) })
    }

    fn suggests_simulation(&self, mapping: &Mapping) -> bool {
        mapping.backing.path().is_some_and(|path| is_library(path, SIMULATOR))
    }

    fn corrections(&self, image: &Image) -> Corrections {
        // Both symbols are exported, so stripping leaves them.
        if image.symbol("g_global_data").is_some() || image.excerpt().is_some() {
            assembly::of_enclave(image)
        } else if image.symbol("sgx_create_enclave").is_some() {
            of_host(image)
        } else {
            Corrections::new()
        }
    }

    fn gauges(&self, host: &HostProcess) -> Option<Vec<GaugedEnclave>> {
        host.mapped_file(is_urts)?;
        Some(usage::gauges(host, is_urts, is_simulated(host)))
    }

    fn names(&self) -> &'static [&'static str] {
        &[NAME]
    }

    fn boundary_sites(&self, host: &HostProcess) -> Option<BoundarySites> {
        let urts =
            host.image(|path| is_library(path, SIMULATOR)).or_else(|| host.image(is_urts))?;
        sites::boundary_sites(host, &urts, is_urts)
    }

    fn call_names(&self, host: &HostProcess) -> Vec<CallNames> {
        call_names(host, &edl::users_of(host, "sgx_ecall", is_urts), is_urts)
    }

    fn suspended(&self, tcs: Addr, memory: &dyn Memory) -> Option<SuspendedThread> {
        suspended(tcs, &memory)
    }
}

fn is_simulated(host: &HostProcess) -> bool {
    host.mapped_file(|path| is_library(path, SIMULATOR)).is_some()
}

fn is_urts(path: &Path) -> bool {
    LIBRARIES.iter().any(|name| is_library(path, name))
}

/// Whether the file is called `name`, with or without a version after it.
pub fn is_library(path: &Path, name: &str) -> bool {
    path.file_name().is_some_and(|file| file.as_bytes().starts_with(name.as_bytes()))
}
