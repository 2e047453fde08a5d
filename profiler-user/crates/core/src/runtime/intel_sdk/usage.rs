//! How much of its heap, its stacks and its threads an enclave of the Intel SDK has used.
//!
//! `sbrk` keeps the heap's peak in `g_peak_heap_used`. A stack is filled with 0xcc, and with EDMM a
//! thread's record tells how far its stack has grown. That record is empty until the thread's first
//! entry. The uRTS gives each new thread an unused TCS for as long as there is one, so more of them
//! can have been used than were needed. It also counts the calls that are on each TCS.

use std::path::Path;

use super::NAME;
use super::layout::Layout;
use super::list::{self, Node};
use crate::addr::{Addr, PAGE};
use crate::memory::Memory;
use crate::runtime::HostProcess;
use crate::runtime::gauge::{
    Gauge, GaugedEnclave, NO_FILE, PRODUCTION, SIMULATED, Stack, file_name, resource,
};
use crate::usage::{EnclaveUsage, Figure, Resource};

const PEAK: &str = "g_peak_heap_used";
const MAX_ENCLAVES: usize = 64;
const MAX_THREADS: usize = 4096;

/// These are fields of a thread's record. One thread's flags say whether there is EDMM.
const RECORD_FLAGS: u64 = 48;
const RECORD_STACK_START: u64 = 176;

/// A node of the list of threads is a member of the uRTS's `CTrustThread`, which has the TCS, the
/// enclave and the number of calls this far below it.
const OWNER_BYTES: u64 = 32;

const NO_PEAK: &str = "the enclave is stripped, and does not export g_peak_heap_used";
const SPARE_SLOTS: &str = "the SDK gives each new thread an unused TCS for as long as there is one";

pub fn gauges(
    host: &HostProcess,
    is_urts: fn(&Path) -> bool,
    simulated: bool,
) -> Vec<GaugedEnclave> {
    let nodes = list::nodes(host, is_urts);
    nodes.iter().take(MAX_ENCLAVES).map(|node| gauged(host, node, simulated)).collect()
}

fn gauged(host: &HostProcess, node: &Node, is_simulated: bool) -> GaugedEnclave {
    let (path, is_readable) = (host.path_at(node.path), node.debug || is_simulated);
    let listed = listed_threads(host, node.threads);
    // Any change to the heap or the stacks would have moved the threads.
    let is_loaded = |layout: &Layout| {
        let has = |tcs| layout.threads.iter().any(|thread| node.image.plus(thread.tcs) == tcs);
        !listed.is_empty() && listed.iter().all(|(_, tcs)| has(*tcs))
    };
    let layout = path.as_ref().and_then(|path| Layout::of_file(&*host.files.image(path)?));
    let layout = layout
        .filter(is_loaded)
        .map(|layout| Layout { allows_edmm: layout.allows_edmm && !is_simulated, ..layout });
    let by_symbol = || Some(node.image.plus(host.files.symbol(path.as_ref()?, PEAK)?));
    let peak = node.heap_peak.or_else(|| layout.as_ref().and_then(|_| by_symbol()));
    let gauge = SdkGauge { image: node.image, peak, layout, listed };

    let mut usage = EnclaveUsage {
        base: Some(node.base),
        runtime: Some(NAME.into()),
        name: path.and_then(|path| file_name(&path)),
        size: node.size(host).map(Figure::exact).unwrap_or_default(),
        ..EnclaveUsage::default()
    };
    let has_edmm = gauge.has_edmm(host);
    [usage.heap, usage.stack, usage.threads] = configured(gauge.layout.as_ref(), has_edmm);
    if is_simulated {
        usage.explain_missing_pages(SIMULATED);
    }
    if !is_readable {
        usage.explain_missing_peaks(PRODUCTION);
    } else if gauge.layout.is_none() {
        usage.stack.peak = Figure::unknown(NO_FILE);
        usage.threads.peak = Figure::unknown(NO_FILE);
    }
    if is_readable && peak.is_none() {
        usage.heap.peak = Figure::unknown(if gauge.layout.is_some() { NO_PEAK } else { NO_FILE });
    }
    let range = node.image_size(host).map(|size| node.image..node.image.plus(size));
    let range = range.filter(|_| node.debug && !is_simulated);
    GaugedEnclave { usage, range, is_replaceable: true, gauge: Box::new(gauge) }
}

/// The heap, the stack and the threads. Where two settings have one value, this names the one from
/// which the other has its default.
fn configured(layout: Option<&Layout>, has_edmm: Option<bool>) -> [Resource; 3] {
    let Some(layout) = layout else {
        let unknown = |setting| resource(setting, Figure::unknown(NO_FILE));
        return ["HeapMaxSize", "StackMaxSize", "TCSNum"].map(unknown);
    };
    let heap = match has_edmm == Some(false) && layout.initial_heap < layout.max_heap {
        true => ("HeapInitSize", layout.initial_heap),
        false => ("HeapMaxSize", layout.max_heap),
    };
    let [fixed, most] = [false, true]
        .map(|edmm| (layout.threads_if(edmm).count() - layout.utility_threads(edmm)) as u64);
    let threads = match has_edmm != Some(false) && most != fixed {
        true => ("TCSMaxNum", most),
        false => ("TCSNum", fixed),
    };
    [heap, ("StackMaxSize", layout.stack_bytes), threads]
        .map(|(setting, amount)| resource(setting, Figure::exact(amount)))
}

/// Each node of the host's list of threads, with its TCS.
fn listed_threads(host: &HostProcess, first: Addr) -> Vec<(Addr, Addr)> {
    let node = |at: u64| Some((Addr(at), host.words::<2>(Addr(at)).ok().filter(|_| at != 0)?));
    let nodes = std::iter::successors(node(first.0), |(_, [next, _])| node(*next));
    nodes.take(MAX_THREADS).map(|(at, [_, tcs])| (at, Addr(tcs))).collect()
}

struct SdkGauge {
    image: Addr,
    peak: Option<Addr>,
    layout: Option<Layout>,
    listed: Vec<(Addr, Addr)>,
}

impl SdkGauge {
    /// The record of a thread that has entered. It begins with its own address, which for a moment
    /// at each entry counts from the TCS.
    fn record(&self, tcs: Addr, memory: &dyn Memory) -> Option<Addr> {
        let offset = self.layout.as_ref()?.record_above_tcs;
        let (record, first) = (tcs.plus(offset), memory.word(tcs.plus(offset)).ok()?);
        (first == record.0 || first == offset).then_some(record)
    }

    fn first_tcs(&self) -> Option<Addr> {
        Some(self.image.plus(self.layout.as_ref()?.threads.first()?.tcs))
    }

    /// The thread that has started the enclave knows. That is the utility thread, or else the last.
    fn has_edmm(&self, memory: &dyn Memory) -> Option<bool> {
        let layout = self.layout.as_ref()?;
        if !layout.allows_edmm {
            return Some(false);
        }
        let mut fixed = layout.threads_if(false).map(|thread| self.image.plus(thread.tcs));
        let first = fixed.next()?;
        let flag = |tcs| {
            let flags = memory.word(self.record(tcs, memory)?.plus(RECORD_FLAGS)).ok()?;
            Some(flags & 1 != 0)
        };
        memory.word(first.plus(layout.record_above_tcs)).ok()?;
        flag(first).max(fixed.last().and_then(flag))
    }

    /// The threads that have entered, with their records. The first thread's record always exists.
    fn used_threads(&self, memory: &dyn Memory) -> Option<Vec<(Addr, Addr)>> {
        let layout = self.layout.as_ref()?;
        memory.word(self.first_tcs()?.plus(layout.record_above_tcs)).ok()?;
        let tcss = layout.threads.iter().map(|thread| self.image.plus(thread.tcs));
        Some(tcss.filter_map(|tcs| Some((tcs, self.record(tcs, memory)?))).collect())
    }
}

impl Gauge for SdkGauge {
    fn heap(&self, memory: &dyn Memory) -> Option<u64> {
        let most = self.layout.as_ref().map_or(u64::MAX, |layout| layout.max_heap);
        memory.word(self.peak?).ok().filter(|peak| *peak <= most)
    }

    fn stacks(&self, memory: &dyn Memory) -> Option<Vec<Stack>> {
        let layout = self.layout.as_ref()?;
        let stack = |(tcs, record): (Addr, Addr)| {
            let end = tcs.minus(layout.stack_below_tcs);
            let start = Addr(memory.word(record.plus(RECORD_STACK_START)).ok()?);
            let fits =
                |len: &u64| (PAGE..=layout.stack_bytes).contains(len) && len.is_multiple_of(PAGE);
            end.above(start).filter(fits)?;
            let is_filled = Stack::FILLED.contains(&memory.word(start).ok()?);
            let fill = if is_filled { Stack::FILLED } else { Stack::GROWN };
            Some(Stack { range: start..end, fill, doubt: None })
        };
        self.used_threads(memory)?.into_iter().map(stack).collect()
    }

    fn threads(&self, memory: &dyn Memory) -> Option<Figure> {
        let utility = self.layout.as_ref()?.utility_threads(self.has_edmm(memory)?);
        Some(match self.used_threads(memory)?.len().checked_sub(utility)? as u64 {
            used @ ..=1 => Figure::exact(used),
            used => Figure::upper_bound(used, SPARE_SLOTS),
        })
    }

    fn threads_now(&self, memory: &dyn Memory) -> Option<u64> {
        // The first may be the utility thread. Otherwise it is the last that the uRTS hands out.
        let others = self.listed.iter().filter(|(_, tcs)| Some(*tcs) != self.first_tcs());
        let is_busy = |(node, tcs): &(Addr, Addr)| {
            let [own, _, calls] = Memory::words(&memory, node.minus(OWNER_BYTES)).ok()?;
            (own == tcs.0).then_some(u64::from(calls as i32 > 0))
        };
        self.layout.as_ref()?;
        others.map(is_busy).sum()
    }
}
