//! Encodes the event's attribute and its records, as tools/perf/Documentation/perf.data-file-format.txt
//! and perf_event_open(2) lay them out.

use std::ffi::OsString;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use perf_event_open_sys::bindings as sys;
use sgxprof_core::addr::{Addr, FileOffset};
use sgxprof_core::event::{Event, EventSet};
use sgxprof_core::ids::{Cpu, Pid, Task, ThreadName, Tid, Time};
use sgxprof_core::image::BuildId;
use sgxprof_core::place::CallGraph;
use sgxprof_core::sampler::RawStack;
use sgxprof_core::sampler::record::{USER_REGISTERS, user_register_order};
use sgxprof_os::kernel::Kernel;

/// The largest attribute that every reader accepts: perf 6.1 refuses a longer one.
pub const ATTR_LEN: usize = 128;

/// Our other events are raw ones, which mean nothing to a reader. samply refuses a software event
/// that it does not know.
pub const FIRST_CONFIG: u64 = 0x5300;

/// A record's length is a 16-bit multiple of 8.
const MAX_RECORD_LEN: usize = 0xfff8;

pub const RECORD_FINISHED_ROUND: u32 = 68;

/// What a file's samples hold.
#[derive(Clone, Copy, Debug)]
pub struct Format {
    pub call_graph: CallGraph,
    pub frequency: u32,
    pub events: EventSet,
    /// Whether the samples of `cpu` have room for a label or a file, as all others do.
    pub has_tick_notes: bool,
}

impl Format {
    pub(super) fn has_notes(self, event: Event) -> bool {
        event != Event::Cpu || self.has_tick_notes
    }
}

pub fn event_id(event: Event) -> u64 {
    event as u64 + 1
}

/// A little-endian byte string under construction.
#[derive(Default)]
pub struct Bytes(pub Vec<u8>);

impl Bytes {
    pub fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend_from_slice(bytes);
        self
    }

    pub fn u32(&mut self, value: u32) -> &mut Self {
        self.raw(&value.to_le_bytes())
    }

    pub fn u64(&mut self, value: u64) -> &mut Self {
        self.raw(&value.to_le_bytes())
    }

    pub fn padded(&mut self, bytes: &[u8], len: usize) -> &mut Self {
        self.raw(bytes).0.extend(std::iter::repeat_n(0, len - bytes.len()));
        self
    }

    /// Writes text and a NUL, padded to 8 bytes.
    pub fn text(&mut self, text: &[u8]) -> &mut Self {
        self.padded(text, (text.len() + 1).next_multiple_of(8))
    }

    /// Writes text after its length, as in a feature section.
    pub fn string(&mut self, text: &[u8]) -> &mut Self {
        self.u32((text.len() + 1).next_multiple_of(8) as u32).text(text)
    }

    pub fn strings(&mut self, all: &[OsString]) -> &mut Self {
        all.iter().fold(self.u32(all.len() as u32), |out, text| out.string(text.as_bytes()))
    }

    fn task(&mut self, task: Task) -> &mut Self {
        self.u32(task.pid.0).u32(task.tid.0)
    }

    /// What `sample_id_all` adds to every record that is no sample. Id 0 is the file's first event.
    fn trailer(&mut self, stamp: Stamp) {
        self.task(stamp.task).u64(stamp.time.0).u64(stamp.cpu.0.into()).u64(0);
    }

    pub fn record(&mut self, kind: u32, misc: u32, fields: impl FnOnce(&mut Self)) {
        let start = self.0.len();
        fields(self.u32(kind).u32(misc));
        let len = u16::try_from(self.0.len() - start).expect("every field is bounded");
        self.0[start + 6..start + 8].copy_from_slice(&len.to_le_bytes());
    }
}

/// The thread, time and CPU of a record.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stamp {
    pub task: Task,
    pub time: Time,
    pub cpu: Cpu,
}

impl Stamp {
    /// The stamp of the kernel's own mappings, which come before all else.
    pub const KERNEL: Self =
        Self { task: Task { pid: Pid(u32::MAX), tid: Tid(0) }, time: Time(0), cpu: Cpu(0) };
}

#[derive(Clone, Debug)]
pub struct Map<'a> {
    pub range: Range<Addr>,
    pub offset: FileOffset,
    pub path: &'a Path,
    pub build_id: Option<&'a BuildId>,
    pub is_code: bool,
    pub in_enclave: bool,
}

/// A sample that is to be written. The frames go from the leaf to the root. A caller in user space is an address within its call.
#[derive(Clone, Copy, Debug)]
pub struct NewSample<'a> {
    pub stamp: Stamp,
    pub event: Event,
    pub period: u64,
    /// A JSON object, if the event has those.
    pub notes: &'a [u8],
    pub kernel: &'a [Addr],
    pub user: &'a [Addr],
    pub raw: Option<RawStack<'a>>,
}

pub fn attribute(format: Format, event: Event) -> Vec<u8> {
    let Format { call_graph, frequency, .. } = format;
    let mut attr = sys::perf_event_attr::default();
    attr.set_freq(1);
    attr.set_sample_id_all(1);
    attr.set_mmap(1);
    attr.set_mmap2(1);
    attr.set_comm(1);
    attr.set_use_clockid(1);
    attr.set_exclude_guest(1);
    let mut sample_type = sys::PERF_SAMPLE_IDENTIFIER
        | sys::PERF_SAMPLE_IP
        | sys::PERF_SAMPLE_TID
        | sys::PERF_SAMPLE_TIME
        | sys::PERF_SAMPLE_CPU
        | sys::PERF_SAMPLE_PERIOD;
    if call_graph != CallGraph::None {
        sample_type |= sys::PERF_SAMPLE_CALLCHAIN;
    }
    if format.has_notes(event) {
        sample_type |= sys::PERF_SAMPLE_RAW;
    }
    let (mut registers, mut stack_bytes) = (0, 0);
    if let CallGraph::Dwarf(bytes) = call_graph {
        sample_type |= sys::PERF_SAMPLE_REGS_USER | sys::PERF_SAMPLE_STACK_USER;
        (registers, stack_bytes) = (USER_REGISTERS, bytes);
        attr.set_exclude_callchain_user(1);
    }

    let mut out = Bytes::default();
    let (kind, config) = match event {
        Event::Cpu => (sys::PERF_TYPE_SOFTWARE, sys::PERF_COUNT_SW_CPU_CLOCK.into()),
        _ => (sys::PERF_TYPE_RAW, FIRST_CONFIG + event as u64),
    };
    out.u32(kind).u32(ATTR_LEN as u32).u64(config);
    out.u64(frequency.into()).u64(sample_type.into()).u64(0).u64(attr._bitfield_1.get(0, 64));
    // Wake-ups, breakpoints and branches.
    out.padded(&[], 32);
    out.u64(registers).u32(stack_bytes.into()).u32(libc::CLOCK_MONOTONIC as u32);
    out.0.resize(ATTR_LEN, 0);
    out.0
}

fn cpumode(in_kernel: bool) -> u32 {
    if in_kernel { sys::PERF_RECORD_MISC_KERNEL } else { sys::PERF_RECORD_MISC_USER }
}

pub fn comm(out: &mut Bytes, stamp: Stamp, name: &ThreadName) {
    out.record(sys::PERF_RECORD_COMM, 0, |out| {
        out.task(stamp.task).text(name.bytes()).trailer(stamp)
    });
}

/// The build id goes into the record itself, so that it survives a recording that is killed.
pub fn map(out: &mut Bytes, stamp: Stamp, map: &Map) {
    let mut misc = cpumode(stamp.task == Stamp::KERNEL.task);
    misc |= if map.is_code { 0 } else { sys::PERF_RECORD_MISC_MMAP_DATA };
    misc |= map.build_id.map_or(0, |_| sys::PERF_RECORD_MISC_MMAP_BUILD_ID);
    let build_id = map.build_id.map_or(&[][..], BuildId::bytes);
    let protection = libc::PROT_READ | if map.is_code { libc::PROT_EXEC } else { 0 };
    out.record(sys::PERF_RECORD_MMAP2, misc, |out| {
        let Range { start, end } = map.range;
        out.task(stamp.task).u64(start.0).u64(end.above(start).unwrap_or(0)).u64(map.offset.0);
        out.u32(build_id.len() as u32).padded(build_id, BuildId::MAX_LEN);
        // An enclave's pages are shared ones, and no other code is written as that.
        let sharing = if map.in_enclave { libc::MAP_SHARED } else { libc::MAP_PRIVATE };
        out.u32(protection as u32).u32(sharing as u32);
        out.text(path_bytes(map.path)).trailer(stamp);
    });
}

/// An entry of the `BUILD_ID` feature.
pub fn build_id(out: &mut Bytes, path: &Path, id: &BuildId, in_kernel: bool) {
    const MISC_BUILD_ID_SIZE: u32 = 1 << 15;
    out.record(0, cpumode(in_kernel) | MISC_BUILD_ID_SIZE, |out| {
        out.u32(u32::MAX).padded(id.bytes(), BuildId::MAX_LEN).u32(id.bytes().len() as u32);
        out.text(path_bytes(path));
    });
}

/// perf holds a path in `PATH_MAX` bytes.
fn path_bytes(path: &Path) -> &[u8] {
    let bytes = path.as_os_str().as_bytes();
    &bytes[..bytes.len().min(libc::PATH_MAX as usize - 64)]
}

pub fn sample(out: &mut Bytes, format: Format, sample: &NewSample) {
    let call_graph = format.call_graph;
    let NewSample { stamp, event, period, notes, kernel, user, raw } = *sample;
    let leaf = kernel.first().or(user.first()).copied().or(raw.map(|raw| raw.frame.pc.addr()));
    let start = out.0.len();
    out.record(sys::PERF_RECORD_SAMPLE, cpumode(!kernel.is_empty()), |out| {
        out.u64(event_id(event)).u64(leaf.unwrap_or_default().0).task(stamp.task).u64(stamp.time.0);
        out.u64(stamp.cpu.0.into()).u64(period);
        if call_graph != CallGraph::None {
            let contexts = [(sys::PERF_CONTEXT_KERNEL, kernel), (sys::PERF_CONTEXT_USER, user)];
            let contexts = contexts.iter().filter(|(_, frames)| !frames.is_empty());
            out.u64(contexts.clone().map(|(_, frames)| frames.len() as u64 + 1).sum());
            for (context, frames) in contexts {
                out.u64(*context).0.extend(frames.iter().flat_map(|frame| frame.0.to_le_bytes()));
            }
        }
        if format.has_notes(event) {
            let len = (notes.len() + 4).next_multiple_of(8) - 4;
            out.u32(len as u32).padded(notes, len);
        }
        if matches!(call_graph, CallGraph::Dwarf(_)) {
            raw_stack(out, raw, start + MAX_RECORD_LEN);
        }
    });
}

/// The stack is cut so that the record ends by `limit`.
fn raw_stack(out: &mut Bytes, raw: Option<RawStack>, limit: usize) {
    let Some(RawStack { frame, bytes }) = raw else {
        out.u64(sys::PERF_SAMPLE_REGS_ABI_NONE.into()).u64(0);
        return;
    };
    out.u64(sys::PERF_SAMPLE_REGS_ABI_64.into());
    for register in user_register_order() {
        out.u64(register.map_or(frame.pc.addr().0, |register| frame.known(register).unwrap_or(0)));
    }
    let len = bytes.len().min(limit - out.0.len() - 16) & !7;
    out.u64(len as u64).raw(&bytes[..len]);
    if len > 0 {
        out.u64(len as u64);
    }
}

/// Lets a reader sort and release all that came before.
pub fn finished_round(out: &mut Bytes) {
    out.record(RECORD_FINISHED_ROUND, 0, |_| {});
}

impl<'a> Map<'a> {
    /// Code in the host that has no build id, and begins at offset 0.
    pub(super) fn bare(range: Range<Addr>, path: &'a Path) -> Self {
        Self {
            range,
            offset: FileOffset(0),
            path,
            build_id: None,
            is_code: true,
            in_enclave: false,
        }
    }

    /// perf takes the name's suffix as a symbol and the offset as its address, and so copes
    /// with a symbol list from another boot.
    pub fn of_kernel(kernel: &'a Kernel) -> Self {
        let map = Self::bare(kernel.text..kernel.modules, "[kernel.kallsyms]_text".as_ref());
        Self { offset: FileOffset(kernel.text.0), build_id: kernel.build_id.as_ref(), ..map }
    }
}
