//! How much of its heap, its stacks and its threads an enclave of Open Enclave has used.
//!
//! The section `.oeinfo` has the sizes. After the image come the heap, and for each thread a guard
//! page, a stack, a guard page, the TCS and some more pages. A stack is filled with 0xcc. A call takes
//! the first free TCS, so the used stacks are as many as the calls that ran at once. The default
//! allocator, dlmalloc, keeps its peak in `_gm_`.

use std::ops::Range;
use std::path::PathBuf;

use super::{NAME, is_ego_image, list, names};
use crate::addr::{Addr, PAGE};
use crate::image::Image;
use crate::memory::Memory;
use crate::runtime::HostProcess;
use crate::runtime::gauge::{
    Gauge, GaugedEnclave, NO_FILE, PRODUCTION, SIMULATED, Stack, file_name, resource,
};
use crate::usage::{EnclaveUsage, Figure};

const MAX_ENCLAVES: usize = 64;
pub const MAX_THREADS: u64 = 1024;

/// The section ends in a SIGSTRUCT and a word. The enclave's hash lies this far before its end.
const HASH_BEFORE_END: usize = 8 + 1808 - 960;

/// Where dlmalloc's state has the heap's start, and the most that it has taken from there.
const HEAP_START_AT: u64 = 24;
const HEAP_PEAK_AT: u64 = 864;

const NO_PEAK: &str = "the enclave is stripped, or its allocator is not dlmalloc";

/// An enclave, as one of the host's lists has it.
pub struct Loaded {
    pub base: Addr,
    pub image: Range<Addr>,
    pub path: Option<PathBuf>,
    /// A production enclave's are not known.
    pub tcss: Vec<Addr>,
    pub is_simulated: bool,
    /// The host's `oe_enclave_t`, if that has been found.
    pub instance: Option<Addr>,
}

/// Returns `None` if the process has no list. EGo divides its heap in another way.
pub fn gauges(host: &HostProcess) -> Option<Vec<GaugedEnclave>> {
    let (debug, all) = (list::loaded(host), names::loaded(host));
    let mut enclaves = debug.or_else(|| all.as_ref().map(|_| Vec::new()))?;
    for listed in all.unwrap_or_default() {
        match enclaves.iter_mut().find(|debug| debug.image == listed.image) {
            Some(debug) => debug.instance = listed.instance,
            None => enclaves.push(listed),
        }
    }
    if enclaves.iter().any(|enclave| enclave.path.as_deref().is_some_and(is_ego_image)) {
        return None;
    }
    Some(enclaves.iter().take(MAX_ENCLAVES).map(|enclave| gauged(host, enclave)).collect())
}

fn gauged(host: &HostProcess, enclave: &Loaded) -> GaugedEnclave {
    let Loaded { base, image, path, tcss, is_simulated, .. } = enclave;
    let file = path.as_ref().and_then(|path| host.files.image(path));
    let sizes = file.as_ref().and_then(|file| Sizes::of(host, enclave, file));
    let allocator = path.as_ref().and_then(|path| host.files.symbol(path, "_gm_"));
    let amount =
        |of: fn(Sizes) -> u64| sizes.map_or(Figure::unknown(NO_FILE), |it| Figure::exact(of(it)));
    let size = image.end.above(*base).filter(|_| image.start == *base);
    let mut usage = EnclaveUsage {
        base: Some(*base),
        runtime: Some(NAME.into()),
        name: path.as_deref().and_then(file_name),
        size: size.map(Figure::exact).unwrap_or_default(),
        heap: resource("NumHeapPages", amount(|sizes| sizes.heap)),
        stack: resource("NumStackPages", amount(|sizes| sizes.stack)),
        threads: resource("NumTCS", amount(|sizes| sizes.threads)),
        ..EnclaveUsage::default()
    };
    if *is_simulated {
        usage.explain_missing_pages(SIMULATED);
    }
    if tcss.is_empty() {
        usage.explain_missing_peaks(PRODUCTION);
    } else if sizes.is_none() {
        usage.explain_missing_peaks(NO_FILE);
    } else if allocator.is_none() {
        usage.heap.peak = Figure::unknown(NO_PEAK);
    }
    let gauge = OpenEnclaveGauge {
        sizes: sizes.unwrap_or_default(),
        allocator: allocator.map(|offset| image.start.plus(offset)),
        tcss: tcss.clone(),
    };
    let range = (!tcss.is_empty() && !is_simulated).then(|| image.clone());
    GaugedEnclave { usage, range, is_replaceable: true, gauge: Box::new(gauge) }
}

/// The first two are in bytes.
#[derive(Clone, Copy, Default)]
struct Sizes {
    heap: u64,
    stack: u64,
    threads: u64,
}

impl Sizes {
    /// Takes them from the file if that has the enclave's hash, and otherwise from the enclave.
    fn of(host: &HostProcess, enclave: &Loaded, file: &Image) -> Option<Self> {
        let source = file.content.source()?;
        let section = file.headers.sections(source).ok()?.named(".oeinfo")?.first(PAGE);
        let stated = section.read(source).ok()?;
        let hash = stated.get(stated.len().checked_sub(HASH_BEFORE_END)?..)?.first_chunk::<32>()?;
        let is_loaded = *hash != [0; 32]
            && enclave.instance.is_some_and(|instance| {
                memchr::memmem::find(&names::instance_bytes(host, instance), hash).is_some()
            });
        let stated: [u64; 4] = bytemuck::cast(*stated.first_chunk::<32>()?);
        let offset = section.address.above(file.headers.header_address()?)?;
        let [header, heap, stack, threads] =
            if is_loaded { stated } else { host.words(enclave.image.start.plus(offset)).ok()? };
        let size = enclave.image.end.above(enclave.image.start)?;
        let bytes = |pages: u64| pages.checked_mul(PAGE).filter(|bytes| *bytes < size);
        (header == stated[0]).then_some(Self { heap: bytes(heap)?, stack: bytes(stack)?, threads })
    }
}

struct OpenEnclaveGauge {
    sizes: Sizes,
    allocator: Option<Addr>,
    tcss: Vec<Addr>,
}

impl OpenEnclaveGauge {
    fn stack(&self, tcs: Addr) -> Range<Addr> {
        tcs.minus(PAGE + self.sizes.stack)..tcs.minus(PAGE)
    }
}

impl Gauge for OpenEnclaveGauge {
    fn heap(&self, memory: &dyn Memory) -> Option<u64> {
        let field = |offset| memory.word(self.allocator?.plus(offset)).ok();
        let start = self.stack(*self.tcss.first()?).start.minus(PAGE + self.sizes.heap);
        let (stated, peak) = (field(HEAP_START_AT)?, field(HEAP_PEAK_AT)?);
        let is_unused = (stated, peak) == (0, 0);
        (is_unused || (stated == start.0 && peak <= self.sizes.heap)).then_some(peak)
    }

    fn stacks(&self, memory: &dyn Memory) -> Option<Vec<Stack>> {
        let mut used = Vec::new();
        for range in self.tcss.iter().map(|tcs| self.stack(*tcs)) {
            // Each entry begins with a push.
            if Stack::FILLED.contains(&memory.word(range.end.minus(8)).ok()?) {
                break;
            }
            used.push(Stack { range, fill: Stack::FILLED, doubt: None });
        }
        Some(used)
    }

    fn threads(&self, memory: &dyn Memory) -> Option<Figure> {
        Some(Figure::exact(self.stacks(memory)?.len() as u64))
    }
}
