//! How much of its enclave a program under Gramine has used.
//!
//! The loader keeps the enclave's size, its number of threads and the manifest in `g_pal_enclave`.
//! Those give the layout from the top down: the manifest, the SSAs, the TCSs, and a page for each
//! thread. A new thread takes the first free slot, and its page shows that for good.
//!
//! All that lies below the PAL is the LibOS's to hand out, and it counts the peak of that for
//! `VmPeak`. It clears the main thread's stack, which has `sys.stack.size`. glibc gives other threads
//! the same size unless the program asks for another.

mod manifest;

use std::cell::Cell;
use std::ops::Range;
use std::path::Path;

use self::manifest::Settings;
use super::{
    DBGINFO, DBGINFO_TCSS, GS_HEAP_END, Launch, MAX_MANIFEST_BYTES, MAX_TCSS, NAME, PAL, host_path,
    images,
};
use crate::addr::{Addr, PAGE};
use crate::memory::Memory;
use crate::runtime::HostProcess;
use crate::runtime::gauge::{Gauge, GaugedEnclave, PRODUCTION, Stack, file_name, resource};
use crate::usage::{EnclaveUsage, Figure};

/// The enclave has no page below this.
const HEAP_START: Addr = Addr(0x10000);
const SSA_FRAMES: u64 = 2;
/// Where `enclave_dbginfo` has the id of each slot's thread.
const DBGINFO_TIDS: u64 = 48;

/// These are fields of a thread's page. The last is set at each entry.
const GS_SYSCALL_ENTRY: u64 = 24;
const GS_HOST_STACK: u64 = 368;

/// glibc rounds the size of a thread's stack by no more than this.
const STACK_SIZE_SLACK: u64 = 2 * PAGE;

const NO_SYMBOLS: &str = "Gramine's LibOS is stripped, or is not found";
const NO_ENCLAVE: &str = "gramine-direct has no enclave";
const NO_THREAD_LIMIT: &str = "with EDMM, Gramine adds threads beyond sgx.max_threads";
const ADDED_THREADS: &str = "the threads that EDMM has added are known only while the process runs";
const CLEARED_STACKS: &str = "glibc clears a thread's stack when the thread ends";

/// The list is empty until the enclave is far enough.
pub fn gauges(host: &HostProcess) -> Option<Vec<GaugedEnclave>> {
    let launch = Launch::of(host)?;
    Some(Vec::from_iter(match launch.is_direct {
        true => without_enclave(host, &launch),
        false => of_enclave(host, host.symbol(|path| host.is_program(path), "g_pal_enclave")?),
    }))
}

fn of_enclave(host: &HostProcess, record: Addr) -> Option<GaugedEnclave> {
    let [_, application, manifest, 0, size, slots, _, frame_size] = host.words(record).ok()? else {
        return None;
    };
    let is_created = frame_size > 0 && frame_size.is_multiple_of(PAGE) && frame_size < 1 << 20;
    if !is_created || !size.is_power_of_two() || !(1..=MAX_TCSS as u64).contains(&slots) {
        return None;
    }
    let manifest = text_at(host, Addr(manifest))?;
    let Settings { is_debug, has_edmm, stack_bytes, libos } = Settings::parse(&manifest)?;
    let manifest_start = Addr(size).minus(manifest.len() as u64 + 1).page_start();
    let first_page = manifest_start.minus(slots * (SSA_FRAMES * frame_size + 2 * PAGE));
    let libos = libos.and_then(|uri| LibOs::of(host, &host_path(uri.as_bytes())?));

    let limit = if has_edmm { Figure::unknown(NO_THREAD_LIMIT) } else { Figure::exact(slots) };
    let mut usage = EnclaveUsage {
        base: Some(Addr(0)),
        runtime: Some(NAME.into()),
        name: host.path_at(Addr(application)).and_then(|path| file_name(&path)),
        size: Figure::exact(size),
        heap: resource("sgx.enclave_size", Figure::exact(size)),
        stack: resource("sys.stack.size", Figure::exact(stack_bytes)),
        threads: resource("sgx.max_threads", limit),
        ..EnclaveUsage::default()
    };
    if !is_debug {
        usage.explain_missing_peaks(PRODUCTION);
    } else if libos.is_none() {
        usage.heap.peak = Figure::unknown(NO_SYMBOLS);
        usage.stack.peak = Figure::unknown(NO_SYMBOLS);
    }
    let enclave = Some(Enclave { size, slots, has_edmm, first_page });
    Some(GaugedEnclave {
        usage,
        range: is_debug.then_some(HEAP_START..Addr(size)),
        is_replaceable: false,
        gauge: Box::new(GramineGauge { enclave, libos, stack_bytes: Some(stack_bytes) }),
    })
}

/// Only the first process names its manifest.
fn without_enclave(host: &HostProcess, launch: &Launch) -> Option<GaugedEnclave> {
    let (_, pal) = host.mapped_file(|path| path.ends_with(PAL))?;
    let image = images::libos(host, pal, launch.pal)?;
    let libos = LibOs::of(host, &image.path?)?;
    libos.header.set(Some(image.header));
    let manifest = launch.manifest().and_then(|path| host.files.read(&path, MAX_MANIFEST_BYTES));
    let stack_bytes = manifest.and_then(|text| Some(Settings::parse(&text)?.stack_bytes));
    let mut usage = EnclaveUsage {
        runtime: Some(NAME.into()),
        name: launch.application.and_then(file_name),
        heap: resource("sgx.enclave_size", Figure::unknown(NO_ENCLAVE)),
        stack: resource("sys.stack.size", stack_bytes.map(Figure::exact).unwrap_or_default()),
        ..EnclaveUsage::default()
    };
    usage.threads.peak = Figure::unknown(NO_ENCLAVE);
    usage.explain_missing_pages(NO_ENCLAVE);
    let gauge = Box::new(GramineGauge { enclave: None, libos: Some(libos), stack_bytes });
    Some(GaugedEnclave { usage, range: None, is_replaceable: false, gauge })
}

/// Reads a long text that ends in a NUL.
fn text_at(host: &HostProcess, at: Addr) -> Option<Vec<u8>> {
    let (mut text, mut piece) = (Vec::new(), [0; PAGE as usize]);
    while text.len() < MAX_MANIFEST_BYTES as usize {
        let next = at.plus(text.len() as u64);
        let piece = &mut piece[..next.left_in_page() as usize];
        host.read(next, piece).ok()?;
        let end = memchr::memchr(0, piece);
        text.extend(&piece[..end.unwrap_or(piece.len())]);
        if end.is_some() {
            return Some(text);
        }
    }
    None
}

/// The distances of some symbols from the LibOS's header.
struct LibOs {
    peak: u64,
    vma_tree: u64,
    syscall_entry: u64,
    header: Cell<Option<Addr>>,
}

impl LibOs {
    fn of(host: &HostProcess, file: &Path) -> Option<Self> {
        let symbol = |name| host.files.symbol(file, name);
        Some(Self {
            peak: symbol("g_peak_total_memory_size")?,
            vma_tree: symbol("vma_tree")?,
            syscall_entry: symbol("libos_syscall_entry")?,
            header: Cell::new(None),
        })
    }
}

struct Enclave {
    size: u64,
    slots: u64,
    has_edmm: bool,
    first_page: Addr,
}

impl Enclave {
    /// A thread's page begins with its own address.
    fn field(&self, slot: u64, offset: u64, memory: &dyn Memory) -> Option<u64> {
        let page = self.first_page.plus(slot * PAGE);
        (memory.word(page).ok()? == page.0).then(|| memory.word(page.plus(offset)).ok())?
    }
}

struct GramineGauge {
    enclave: Option<Enclave>,
    libos: Option<LibOs>,
    stack_bytes: Option<u64>,
}

impl GramineGauge {
    /// Returns `None` until the LibOS runs.
    fn libos(&self, memory: &dyn Memory) -> Option<(&LibOs, Addr)> {
        let libos = self.libos.as_ref()?;
        let header = libos.header.get().or_else(|| {
            let entry = Addr(self.enclave.as_ref()?.field(0, GS_SYSCALL_ENTRY, memory)?);
            let header = Addr(entry.0.checked_sub(libos.syscall_entry)?);
            // With the symbols of another build, this would hardly be the start of a page.
            Some(header).filter(|header| *header == header.page_start())
        })?;
        libos.header.set(Some(header));
        Some((libos, header))
    }
}

impl Gauge for GramineGauge {
    /// The setting is the whole enclave's size, so this includes what the PAL takes.
    fn heap(&self, memory: &dyn Memory) -> Option<u64> {
        let (libos, header) = self.libos(memory)?;
        let peak = memory.word(header.plus(libos.peak)).ok();
        let peak = peak.filter(|peak| *peak > 0 && peak.is_multiple_of(PAGE))?;
        let Some(enclave) = &self.enclave else { return Some(peak) };
        let heap_bytes = Addr(enclave.field(0, GS_HEAP_END, memory)?).above(HEAP_START)?;
        enclave.size.checked_sub(heap_bytes.checked_sub(peak)?)
    }

    fn stacks(&self, memory: &dyn Memory) -> Option<Vec<Stack>> {
        let (libos, header) = self.libos(memory)?;
        let root = Addr(memory.word(header.plus(libos.vma_tree)).ok()?);
        let vmas = images::vmas(&memory, root);
        let len = |range: &Range<Addr>| range.end.0.saturating_sub(range.start.0);
        let main = writable_runs(&vmas, libc::MAP_GROWSDOWN);
        let size = match (self.stack_bytes, &main[..]) {
            (Some(size), _) => size,
            (None, [only]) => len(only),
            _ => return None,
        };
        let stacks = |runs: Vec<Range<Addr>>, doubt| {
            let configured =
                runs.into_iter().filter(|run| len(run).abs_diff(size) <= STACK_SIZE_SLACK);
            Vec::from_iter(configured.map(|range| Stack { range, fill: Stack::ZEROS, doubt }))
        };
        let main = Some(stacks(main, None)).filter(|main| !main.is_empty())?;
        Some([main, stacks(writable_runs(&vmas, libc::MAP_STACK), Some(CLEARED_STACKS))].concat())
    }

    fn threads(&self, memory: &dyn Memory) -> Option<Figure> {
        let enclave = self.enclave.as_ref()?;
        let (mut used, mut unused) = (0, enclave.slots);
        while used < unused {
            let middle = used.midpoint(unused);
            match enclave.field(middle, GS_HOST_STACK, memory)? {
                0 => unused = middle,
                _ => used = middle + 1,
            }
        }
        if !enclave.has_edmm || used < enclave.slots {
            return Some(Figure::exact(used));
        }
        Some(match Memory::words::<MAX_TCSS>(&memory, DBGINFO.plus(DBGINFO_TCSS)) {
            Ok(tcss) => Figure::exact(tcss.iter().filter(|tcs| **tcs != 0).count() as u64),
            Err(_) => Figure::lower_bound(used, ADDED_THREADS),
        })
    }

    fn threads_now(&self, memory: &dyn Memory) -> Option<u64> {
        self.enclave.as_ref()?;
        let mut tids = [[0; 4]; MAX_TCSS];
        memory.read(DBGINFO.plus(DBGINFO_TIDS), tids.as_flattened_mut()).ok()?;
        Some(tids.iter().rposition(|tid| *tid != [0; 4])? as u64 + 1)
    }
}

/// The writable memory that was mapped with this flag. `mprotect` can have split a mapping.
fn writable_runs(vmas: &[images::Vma], flag: libc::c_int) -> Vec<Range<Addr>> {
    let wanted = vmas.iter().filter(|vma| vma.is_writable && vma.flags & flag as u32 != 0);
    let mut ranges = Vec::from_iter(wanted.map(|vma| vma.start..vma.end));
    ranges.sort_unstable_by_key(|range| range.start);
    let runs = ranges.chunk_by(|lower, upper| lower.end == upper.start);
    runs.map(|run| run[0].start..run[run.len() - 1].end).collect()
}
