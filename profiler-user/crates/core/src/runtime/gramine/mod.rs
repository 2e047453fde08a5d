//! Gramine runs unchanged Linux programs in an enclave.
//!
//! It has a host loader, a platform layer (the PAL, `libpal.so`), and on that a library OS (the
//! LibOS, `libsysdb.so`), which maps the program and its libraries. `gramine-direct` has no
//! enclave, and there the PAL is the loader too.
//!
//! The loader's command line names the PAL and the manifest. At a fixed address it keeps the
//! enclave's base, size and TCSs for debuggers. The page at a thread's GS base leads to the PAL,
//! the PAL to the LibOS, and the LibOS to all other images. The layouts are those of v1.7 to v1.9.

mod assembly;
mod calls;
mod images;
mod library_os;
mod mounts;
mod paths;
mod program;
#[cfg(test)]
mod tests;
mod usage;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

pub use self::library_os::LibraryOs;
pub use self::mounts::Mounts;
pub use self::program::{IMAGES, program_name};
use super::boundary::{BoundarySites, CallNames, Convention, SuspendedThread};
use super::gauge::GaugedEnclave;
use super::{Corrections, Hints, HostProcess, ListedEnclave, ListedImage, Runtime};
use crate::addr::Addr;
use crate::image::Image;
use crate::mapping::Mapping;
use crate::memory::Memory;

pub const NAME: &str = "gramine";
const PAL: &str = "libpal.so";
/// How the name of a host file begins.
const FILE_URI: &[u8] = b"file:";

const NO_BOUNDARY: &str =
    "gramine-direct makes its system calls itself, and has no boundary to cross";

/// The address of `enclave_dbginfo`, which release builds keep too. It has a pid, the base, the
/// size, and later the TCSs.
const DBGINFO: Addr = Addr(1 << 40);
const DBGINFO_TCSS: u64 = 16432;
const MAX_TCSS: usize = 4096;

const TCS_OGSBASE: u64 = 56;
/// These are fields of a thread's page at its GS base. The PAL begins where the heap ends.
const GS_MANIFEST_SIZE: u64 = 416;
const GS_HEAP_END: u64 = 432;

const MAX_MANIFEST_BYTES: u64 = 8 << 20;
/// Each word in an enclave costs an EDBGRD. The mounts and the first trusted files fit.
const MAX_MANIFEST_BYTES_IN_ENCLAVE: u64 = 64 << 10;
const MAX_MANIFEST_FILES: usize = 4096;

pub struct Gramine;

impl Runtime for Gramine {
    fn inspect(&self, host: &HostProcess) -> Option<Hints> {
        let launch = Launch::of(host)?;
        let enclave = DebugInfo::of(host);
        let pal = launch.pal_address(host, enclave.as_ref());

        let (simulated, has_no_host) = (launch.is_direct, launch.is_direct);
        let mut hints = Hints { runtime: NAME, simulated, has_no_host, ..Hints::default() };
        hints.enclaves.extend(enclave.as_ref().map(|info| info.listed));
        // Without an enclave, the PAL is an ordinary mapped file.
        let copied_pal = pal.filter(|_| !launch.is_direct);
        let path = Some(launch.pal.to_owned());
        hints.images.extend(copied_pal.map(|header| ListedImage { header, path }));

        let libos = pal.and_then(|pal| images::libos(host, pal, launch.pal));
        let mut mapped = libos.as_ref().map_or_else(Vec::new, |libos| images::mapped(host, libos));
        hints.images.extend(libos);
        if mapped.iter().all(|image| image.path.is_none()) {
            // The program is not loaded yet, or the LibOS is stripped or of another version.
            mapped.extend(images::in_debug_map(host));
            hints.files = launch.likely_files(host, enclave.as_ref());
        }
        hints.images.extend(mapped);
        Some(hints)
    }

    fn suggests_simulation(&self, mapping: &Mapping) -> bool {
        mapping.backing.path().is_some_and(|path| path.ends_with(PAL))
    }

    fn corrections(&self, image: &Image) -> Corrections {
        assembly::corrections(image)
    }

    fn gauges(&self, host: &HostProcess) -> Option<Vec<GaugedEnclave>> {
        usage::gauges(host)
    }

    fn names(&self) -> &'static [&'static str] {
        &[NAME]
    }

    fn boundary_sites(&self, host: &HostProcess) -> Option<BoundarySites> {
        match Launch::of(host)?.is_direct {
            true => Some(BoundarySites::without_calls(Convention::UNKNOWN, NO_BOUNDARY)),
            false => calls::boundary_sites(&host.program_image()?),
        }
    }

    fn call_names(&self, host: &HostProcess) -> Vec<CallNames> {
        host.program_image().and_then(|loader| calls::names(host, &loader)).into_iter().collect()
    }

    fn suspended(&self, tcs: Addr, memory: &dyn Memory) -> Option<SuspendedThread> {
        calls::suspended(tcs, memory)
    }

    /// The enclave sets the host's rsp for each OCALL, by the size of its arguments.
    fn keeps_entry_frame(&self) -> bool {
        false
    }

    /// A child calls `exec` at once, and builds an enclave of its own.
    fn shares_enclave_with_children(&self) -> bool {
        false
    }
}

/// The command line is `LOADER PAL init APPLICATION ...`, or after a fork `LOADER PAL child ...`.
struct Launch<'a> {
    pal: &'a Path,
    application: Option<&'a Path>,
    is_direct: bool,
}

impl<'a> Launch<'a> {
    fn of(host: &'a HostProcess) -> Option<Self> {
        let [_, pal, role, next, ..] = &host.arguments[..] else { return None };
        let application = match role.to_str()? {
            "init" => Some(&**next),
            "child" => None,
            _ => return None,
        };
        let is_direct = host.program.as_ref().is_some_and(|program| program.ends_with(PAL));
        pal.ends_with(PAL).then_some(Self { pal, application, is_direct })
    }

    fn pal_address(&self, host: &HostProcess, enclave: Option<&DebugInfo>) -> Option<Addr> {
        match self.is_direct {
            true => host.mapped_file(|path| path.ends_with(PAL)).map(|(_, header)| header),
            false => enclave?.field(host, GS_HEAP_END).map(Addr),
        }
    }

    fn manifest(&self) -> Option<PathBuf> {
        let mut path = self.application?.as_os_str().to_owned();
        path.push(if self.is_direct { ".manifest" } else { ".manifest.sgx" });
        Some(path.into())
    }

    /// The LibOS at its usual place, and what the manifest names.
    fn likely_files(&self, host: &HostProcess, enclave: Option<&DebugInfo>) -> Vec<PathBuf> {
        let on_disk = self.manifest().and_then(|path| host.files.read(&path, MAX_MANIFEST_BYTES));
        let manifest = on_disk.or_else(|| enclave?.manifest(host)).unwrap_or_default();
        let strings = manifest.split(|byte| matches!(byte, b'"' | b'\''));
        let named = strings.filter_map(host_path).take(MAX_MANIFEST_FILES);
        let libos = self.pal.ancestors().nth(2).map(|folder| folder.join("libsysdb.so"));
        libos.into_iter().chain(named).collect()
    }
}

fn host_path(uri: &[u8]) -> Option<PathBuf> {
    uri.strip_prefix(FILE_URI)
        .filter(|path| !path.is_empty())
        .map(|path| OsStr::from_bytes(path).into())
}

struct DebugInfo {
    listed: ListedEnclave,
    /// The first thread's GS base, which a production enclave does not show.
    thread_page: Option<Addr>,
}

impl DebugInfo {
    /// Returns `None` until the enclave is initialised.
    fn of(host: &HostProcess) -> Option<Self> {
        let [_, base, size] = host.words(DBGINFO).ok()?;
        let tcss: [u64; MAX_TCSS] = host.words(DBGINFO.plus(DBGINFO_TCSS)).ok()?;
        let base = Addr(base);
        let inside =
            |tcs: &&u64| **tcs != 0 && Addr(**tcs).above(base).is_some_and(|offset| offset < size);
        let first = Addr(*tcss.first().filter(inside)?);
        let thread_page = host.word(first.plus(TCS_OGSBASE)).ok().map(|offset| base.plus(offset));
        let threads = Some(tcss.iter().filter(inside).count() as u32);
        let debug = Some(thread_page.is_some());
        Some(Self { listed: ListedEnclave { base, size: Some(size), debug, threads }, thread_page })
    }

    fn field(&self, host: &HostProcess, offset: u64) -> Option<u64> {
        host.word(self.thread_page?.plus(offset)).ok()
    }

    /// Reads the start of the manifest's copy in the enclave's last pages.
    fn manifest(&self, host: &HostProcess) -> Option<Vec<u8>> {
        let size = self.field(host, GS_MANIFEST_SIZE)?;
        let start = self.listed.base.plus(self.listed.size?).minus(size).page_start();
        let mut text = vec![0; size.min(MAX_MANIFEST_BYTES_IN_ENCLAVE) as usize];
        let len = host.read_until_unreadable(start, &mut text);
        text.truncate(len);
        Some(text)
    }
}
