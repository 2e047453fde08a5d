//! Open Enclave is an SDK whose host library is linked into the program. EGo is built on it, and
//! runs Go programs.
//!
//! The host library keeps a list of its debug enclaves for debuggers, and another of all its
//! enclaves, which only a symbol leads to. EGo's Go program is a module in the first list. Inside
//! the enclave, a thread's record at its GS base leads to the state of its OCALL. A simulated
//! enclave lies in shared anonymous memory.

mod assembly;
#[cfg(test)]
mod call_tests;
mod list;
mod names;
mod ocall;
mod sites;
#[cfg(test)]
mod tests;
mod usage;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use sites::HostLibrary;

use super::boundary::{BoundarySites, CallNames, SuspendedThread};
use super::gauge::GaugedEnclave;
use super::{Corrections, Hints, HostProcess, Runtime};
use crate::addr::Addr;
use crate::image::Image;
use crate::mapping::{Backing, Mapping};
use crate::memory::Memory;

pub const NAME: &str = "open-enclave";
const EGO: &str = "ego";

/// How the names of EGo's main images begin.
const EGO_IMAGE: &[u8] = b"ego-enclave";

pub struct OpenEnclave;

impl Runtime for OpenEnclave {
    fn inspect(&self, host: &HostProcess) -> Option<Hints> {
        let code = host.mappings.iter().filter(|(_, permissions)| permissions.executable);
        let mut code = code.map(|(mapping, _)| mapping);
        let may_simulate = code.clone().any(|mapping| self.suggests_simulation(mapping));
        if !may_simulate && !code.any(|mapping| mapping.backing == Backing::Enclave) {
            return None;
        }
        // A stripped host shows no list until it has a debug enclave.
        let listed = list::read(host)
            .or_else(|| HostLibrary::program_with_it(host).map(|_| <_>::default()))?;
        let files = ego_files(host);
        let is_ego = !files.is_empty()
            || listed.images.iter().filter_map(|image| image.path.as_deref()).any(is_ego_image);
        Some(Hints {
            runtime: if is_ego { EGO } else { NAME },
            // An enclave is listed only once it is loaded, and then only if it is a debug one.
            simulated: listed.simulated || (may_simulate && listed.enclaves.is_empty()),
            files,
            ..listed
        })
    }

    fn suggests_simulation(&self, mapping: &Mapping) -> bool {
        mapping.backing == Backing::SharedAnonymous
    }

    fn corrections(&self, image: &Image) -> Corrections {
        assembly::corrections(image)
    }

    fn gauges(&self, host: &HostProcess) -> Option<Vec<GaugedEnclave>> {
        usage::gauges(host)
    }

    fn names(&self) -> &'static [&'static str] {
        &[NAME, EGO]
    }

    fn boundary_sites(&self, host: &HostProcess) -> Option<BoundarySites> {
        Some(HostLibrary::find(host)?.boundary_sites(host, !ego_files(host).is_empty()))
    }

    fn call_names(&self, host: &HostProcess) -> Vec<CallNames> {
        names::call_names(host)
    }

    fn suspended(&self, tcs: Addr, memory: &dyn Memory) -> Option<SuspendedThread> {
        ocall::suspended(tcs, &memory)
    }
}

fn is_ego_image(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_bytes().starts_with(EGO_IMAGE))
}

/// The first argument of EGo's host is `MAIN_IMAGE:GO_PROGRAM`.
fn ego_files(host: &HostProcess) -> Vec<PathBuf> {
    let argument =
        host.arguments.get(1).map_or(&[][..], |argument| argument.as_os_str().as_bytes());
    let parts = argument.splitn(2, |byte| *byte == b':');
    let files: Vec<PathBuf> = parts.map(|part| OsStr::from_bytes(part).into()).collect();
    if matches!(&files[..], [main, _] if is_ego_image(main)) { files } else { Vec::new() }
}
