//! The Intel SGX SDK. Its host library, the uRTS, keeps a list of its enclaves for debuggers.

mod list;
mod routines;
#[cfg(test)]
pub mod tests;

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

pub use list::listed;
pub use routines::of_host;

use super::{Corrections, Hints, Host, Runtime};
use crate::image::Image;
use crate::process::{Backing, Mapping};

const SIMULATOR: &str = "libsgx_urts_sim.so";

/// The last is the one that the AESM service uses.
const LIBRARIES: [&str; 3] = ["libsgx_urts.so", SIMULATOR, "liburts_internal.so"];

pub struct IntelSdk;

impl Runtime for IntelSdk {
    fn inspect(&self, host: &Host) -> Option<Hints> {
        let is_urts = |path: &Path| LIBRARIES.iter().any(|name| is_library(path, name));
        host.mapped_file(is_urts)?;
        let simulated = host.mapped_file(|path| is_library(path, SIMULATOR)).is_some();
        Some(Hints { runtime: "intel-sgx-sdk", simulated, ..listed(host, is_urts) })
    }

    fn suggests_simulation(&self, mapping: &Mapping) -> bool {
        matches!(&mapping.backing, Backing::File { path, .. } if is_library(path, SIMULATOR))
    }

    fn corrections(&self, image: &Image) -> Corrections {
        // Both are exported, so stripping leaves them.
        if image.symbol("g_global_data").is_some() || image.excerpt().is_some() {
            routines::of_enclave(image)
        } else if image.symbol("sgx_create_enclave").is_some() {
            of_host(image)
        } else {
            Corrections::new()
        }
    }
}

/// Whether the file is called `name`, with or without a version after it.
pub fn is_library(path: &Path, name: &str) -> bool {
    path.file_name().is_some_and(|file| file.as_bytes().starts_with(name.as_bytes()))
}
