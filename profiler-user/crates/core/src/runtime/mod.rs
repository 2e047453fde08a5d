//! What each enclave runtime can tell: where its images are, which files they came from, and which
//! of its assembly has wrong unwind rules.
//!
//! Nothing here is needed for a sample. An image or a file that is named here is used only once it
//! has been matched with memory, so a wrong hint costs only names. The target can forge everything
//! in a [`HostProcess`], so every walk must be bounded.

pub mod boundary;
pub mod edl;
mod fortanix;
pub mod gauge;
mod go;
mod gramine;
mod intel_sdk;
mod occlum;
mod open_enclave;
mod routine;

use std::ffi::OsString;
use std::ops::Range;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use boundary::{BoundarySites, CallNames, SuspendedThread};
use gauge::GaugedEnclave;
pub use gramine::{
    IMAGES as GRAMINE_IMAGES, LibraryOs, Mounts as GramineMounts, NAME as GRAMINE, program_name,
};
pub use open_enclave::NAME as OPEN_ENCLAVE;
#[cfg(any(test, feature = "testing"))]
pub use routine::fake::assemble;

use crate::addr::{Addr, Bias, ElfAddr, PAGE, find_in_ranges};
use crate::image::{Image, MappedImage};
use crate::mapping::{Backing, Mapping, Permissions};
use crate::memory::{Memory, ReadError};
use crate::unwind::Correction;

/// The Intel SDK comes last: Occlum is built on it, and the others load its uRTS to get quotes.
const RUNTIMES: [&dyn Runtime; 6] = [
    &gramine::Gramine,
    &occlum::Occlum,
    &open_enclave::OpenEnclave,
    &fortanix::Fortanix,
    &go::Go,
    &intel_sdk::IntelSdk,
];

/// Where corrections overlap, the first holds.
pub type Corrections = Vec<(Range<ElfAddr>, Correction)>;

pub trait Runtime: Sync {
    /// What the runtime knows of the process now, or `None` if the process does not use this
    /// runtime. It is asked again whenever a sample lands in code that no hint has covered.
    fn inspect(&self, host: &HostProcess) -> Option<Hints>;

    /// Whether an executable mapping hints at a simulated enclave, which makes `record -a` ask
    /// [`Self::inspect`]. This is asked of every mapping on the machine.
    fn suggests_simulation(&self, _mapping: &Mapping) -> bool {
        false
    }

    /// This is asked of every image, the host's too.
    fn corrections(&self, _image: &Image) -> Corrections {
        Corrections::new()
    }

    /// The enclaves whose peaks it can tell of, or `None` if the process does not use this runtime.
    /// A page of an enclave may be refused, since this must page nothing in.
    fn gauges(&self, _host: &HostProcess) -> Option<Vec<GaugedEnclave>> {
        None
    }

    /// The values of [`Hints::runtime`] for which the methods below are asked.
    fn names(&self) -> &'static [&'static str] {
        &[]
    }

    /// This is asked as soon as the process maps an enclave, which may be before the enclave is
    /// built or listed. Calls go uncounted until the answer is there, so it must be fast.
    fn boundary_sites(&self, _host: &HostProcess) -> Option<BoundarySites> {
        None
    }

    /// This is asked after [`Self::boundary_sites`], and again when a call has no name. Later
    /// answers win.
    fn call_names(&self, _host: &HostProcess) -> Vec<CallNames> {
        Vec::new()
    }

    /// The state of the thread of `tcs`, if that is in an OCALL. A reader asks, so this allocates
    /// nothing and reads few words.
    fn suspended(&self, _tcs: Addr, _memory: &dyn Memory) -> Option<SuspendedThread> {
        None
    }

    /// Whether the host's rsp at an entry lies in a frame that stays during the OCALLs that follow.
    fn keeps_entry_frame(&self) -> bool {
        true
    }

    /// Whether a forked child may enter the enclave that it has inherited.
    fn shares_enclave_with_children(&self) -> bool {
        true
    }
}

/// What a runtime knows of a process. Paths are as the process would write them: within its root,
/// and from its working folder.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Hints {
    /// The runtime, in lower case with hyphens. It is part of the JSON output.
    pub runtime: &'static str,
    /// Whether enclave code runs, or is about to run, from ordinary anonymous memory.
    pub simulated: bool,
    /// Whether the simulation is the whole process, so that no host program has code of its own.
    pub has_no_host: bool,
    pub enclaves: Vec<ListedEnclave>,
    pub images: Vec<ListedImage>,
    /// Further files, and folders of them, that an enclave may have loaded.
    pub files: Vec<PathBuf>,
}

impl Hints {
    /// Whether anonymous code at `address` is a simulated enclave's. A host may generate code too.
    pub fn simulates(&self, address: Addr) -> bool {
        let holds = |enclave: &ListedEnclave| {
            address.above(enclave.base).zip(enclave.size).is_some_and(|(at, size)| at < size)
        };
        self.simulated && (self.has_no_host || self.enclaves.iter().any(holds))
    }

    /// The module that knows this runtime's calls.
    pub fn module(&self) -> Option<&'static dyn Runtime> {
        self.position().map(|position| RUNTIMES[position])
    }

    fn position(&self) -> Option<usize> {
        RUNTIMES.iter().position(|runtime| runtime.names().contains(&self.runtime))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ListedEnclave {
    pub base: Addr,
    pub size: Option<u64>,
    pub debug: Option<bool>,
    /// The number of TCSs.
    pub threads: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ListedImage {
    /// Where its ELF header lies.
    pub header: Addr,
    pub path: Option<PathBuf>,
}

/// The files of a process, by the paths that it would use.
pub trait ProcessFiles {
    /// Reads the start of a regular file.
    fn read(&self, path: &Path, most: u64) -> Option<Vec<u8>>;

    fn image(&self, path: &Path) -> Option<Arc<Image>>;

    /// How far a symbol of any type lies from the ELF header, once the file is loaded.
    fn symbol(&self, path: &Path, name: &str) -> Option<u64> {
        let image = self.image(path)?;
        image.symbol(name)?.start.above(image.headers.header_address()?)
    }
}

/// A process, as a runtime sees it. Its memory includes that of debug enclaves.
pub struct HostProcess<'a> {
    pub memory: &'a dyn Memory,
    pub files: &'a dyn ProcessFiles,
    pub program: Option<PathBuf>,
    pub arguments: Vec<PathBuf>,
    /// All mappings, in the order of their addresses.
    pub mappings: Vec<(Mapping, Permissions)>,
}

impl Memory for HostProcess<'_> {
    fn read(&self, at: Addr, into: &mut [u8]) -> Result<(), ReadError> {
        self.memory.read(at, into)
    }
}

impl HostProcess<'_> {
    fn is_program(&self, path: &Path) -> bool {
        Some(path) == self.program.as_deref()
    }

    pub fn program_image(&self) -> Option<MappedImage> {
        self.image(|path| self.is_program(path))
    }

    /// The mappings that begin with the first byte of a file.
    fn file_starts(&self) -> impl Iterator<Item = (&Path, &Range<Addr>)> {
        self.mappings.iter().filter_map(|(Mapping { range, backing }, _)| match backing {
            Backing::File { path, zero, .. } if *zero == range.start => Some((&**path, range)),
            _ => None,
        })
    }

    /// The first mapped file whose path is `wanted`, and the address of its ELF header.
    pub fn mapped_file(&self, wanted: impl Fn(&Path) -> bool) -> Option<(&Path, Addr)> {
        self.file_starts().find(|(path, _)| wanted(path)).map(|(path, range)| (path, range.start))
    }

    /// The words in the first `max_bytes` of `data` that point at anonymous writable memory, as
    /// pointers into a heap do. They lead to a runtime's list if its head has no symbol.
    fn heap_pointers(
        &self,
        data: impl Iterator<Item = Range<Addr>>,
        max_bytes: u64,
    ) -> impl Iterator<Item = Addr> {
        let is_in_heap = |at: &Addr| {
            find_in_ranges(&self.mappings, *at, |(mapping, _)| mapping.range.clone()).is_some_and(
                |(mapping, permissions)| {
                    permissions.writable && mapping.backing == Backing::Anonymous
                },
            )
        };
        data.flat_map(|range| (range.start.0..range.end.0).step_by(PAGE as usize))
            .take((max_bytes / PAGE) as usize)
            .filter_map(|page| self.words::<{ PAGE as usize / 8 }>(Addr(page)).ok())
            .flatten()
            .map(Addr)
            .filter(is_in_heap)
    }

    /// The address of a symbol of the first mapped file whose path is `wanted`.
    pub fn symbol(&self, wanted: impl Fn(&Path) -> bool, name: &str) -> Option<Addr> {
        let (path, header) = self.mapped_file(wanted)?;
        Some(header.plus(self.files.symbol(path, name)?))
    }

    /// The first mapped file whose path is `wanted`, at its place.
    pub fn image(&self, wanted: impl Fn(&Path) -> bool) -> Option<MappedImage> {
        let (path, header) = self.mapped_file(wanted)?;
        let image = self.files.image(path)?;
        let bias = Bias::between(image.headers.header_address()?, header);
        Some(MappedImage::new(image, bias))
    }

    /// Reads a path that ends in a NUL. It reads in small steps, since the path may lie in an
    /// enclave.
    pub(crate) fn path_at(&self, at: Addr) -> Option<PathBuf> {
        let mut path = Vec::new();
        while path.len() < libc::PATH_MAX as usize {
            let (next, mut piece) = (at.plus(path.len() as u64), [0; 64]);
            let piece = &mut piece[..next.left_in_page().min(64) as usize];
            self.read(next, piece).ok()?;
            path.extend(piece.iter().take_while(|byte| **byte != 0));
            if piece.contains(&0) {
                return (!path.is_empty()).then(|| OsString::from_vec(path).into());
            }
        }
        None
    }
}

pub fn inspect(host: &HostProcess) -> Option<Hints> {
    RUNTIMES.iter().find_map(|runtime| runtime.inspect(host))
}

/// The runtimes before that of the `hints` have declined the process, and are not asked again. For
/// Open Enclave, that takes a search of all its static data.
pub fn gauges(host: &HostProcess, hints: Option<&Hints>) -> Option<Vec<GaugedEnclave>> {
    let first = hints.and_then(Hints::position).unwrap_or(0);
    RUNTIMES[first..].iter().find_map(|runtime| runtime.gauges(host))
}

pub fn suggests_simulation(mapping: &Mapping) -> bool {
    RUNTIMES.iter().any(|runtime| runtime.suggests_simulation(mapping))
}

pub fn corrections(image: &Image) -> Corrections {
    RUNTIMES.iter().flat_map(|runtime| runtime.corrections(image)).collect()
}

#[cfg(any(test, feature = "testing"))]
pub mod fake {
    use std::collections::HashMap;

    use super::*;
    use crate::ids::Pid;
    use crate::memory::fake::FakeMemory;

    /// A process for a runtime's tests.
    #[derive(Default)]
    pub struct FakeHost {
        pub memory: FakeMemory,
        /// The first is the program too.
        pub arguments: Vec<&'static str>,
        /// Lines of `/proc/pid/maps`.
        pub maps: Vec<String>,
        pub contents: HashMap<&'static str, Vec<u8>>,
        /// The offsets of symbols, by path and name.
        pub symbols: HashMap<(&'static str, &'static str), u64>,
        pub images: HashMap<&'static str, Arc<Image>>,
    }

    impl FakeHost {
        pub const PID: Pid = Pid(77);

        pub fn inspect(&self) -> Option<Hints> {
            inspect(&self.host())
        }

        pub fn host(&self) -> HostProcess<'_> {
            HostProcess {
                memory: &self.memory,
                files: self,
                program: self.arguments.first().map(PathBuf::from),
                arguments: self.arguments.iter().map(PathBuf::from).collect(),
                mappings: self
                    .maps
                    .iter()
                    .map(|line| Mapping::parse(line.as_bytes()).unwrap())
                    .collect(),
            }
        }
    }

    impl ProcessFiles for FakeHost {
        fn read(&self, path: &Path, most: u64) -> Option<Vec<u8>> {
            Some(self.contents.get(path.to_str()?)?.iter().copied().take(most as usize).collect())
        }

        fn image(&self, path: &Path) -> Option<Arc<Image>> {
            self.images.get(path.to_str()?).cloned()
        }

        fn symbol(&self, path: &Path, name: &str) -> Option<u64> {
            let is_wanted =
                |(key, _): &(&(&str, &str), _)| Path::new(key.0) == path && key.1 == name;
            self.symbols.iter().find(is_wanted).map(|(_, offset)| *offset)
        }
    }
}
