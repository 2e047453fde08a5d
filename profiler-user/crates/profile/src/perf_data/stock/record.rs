//! The kernel's records, as far as a report needs them.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use linux_perf_data::linux_perf_event_reader::{
    CpuMode, EventRecord, Mmap2FileId, RawData, RawEventRecord,
};
use perf_event_open_sys::bindings as sys;
use sgxprof_core::addr::{Addr, FileOffset};
use sgxprof_core::ids::{Pid, Task, Tid, Time};
use sgxprof_core::image::BuildId;
use sgxprof_core::sampler::record::Fields;

use super::Facts;
use super::sample::{PerfSample, SampleDecoder};

/// The kinds that are decoded.
pub const KINDS: [u32; 10] = [
    sys::PERF_RECORD_SAMPLE,
    sys::PERF_RECORD_MMAP,
    sys::PERF_RECORD_MMAP2,
    sys::PERF_RECORD_COMM,
    sys::PERF_RECORD_FORK,
    sys::PERF_RECORD_EXIT,
    sys::PERF_RECORD_LOST,
    sys::PERF_RECORD_LOST_SAMPLES,
    sys::PERF_RECORD_THROTTLE,
    sys::PERF_RECORD_KSYMBOL,
];

/// It marks samples that a filter has dropped on purpose.
const DROPPED_BY_FILTER: u32 = 1 << 15;
/// Where a mapping's record has the length of its build id.
const ID_LEN_AT: usize = 32;

pub enum PerfRecord<'a> {
    Sample(PerfSample<'a>),
    Mapping(PerfMapping<'a>),
    Name {
        task: Task,
        name: &'a [u8],
        is_exec: bool,
    },
    /// `is_earlier` says that perf found the child running, and lists its mappings next.
    Fork {
        child: Task,
        parent: Task,
        is_earlier: bool,
    },
    Exit(Task),
    /// Code that the kernel has made, such as an eBPF program.
    KernelCode(Range<Addr>, &'a [u8]),
    /// Records of any kind that found a CPU's buffer full.
    LostRecords(u64),
    LostSamples(u64),
    Throttle,
    Other,
}

pub struct PerfMapping<'a> {
    pub mode: CpuMode,
    pub pid: Pid,
    pub range: Range<Addr>,
    /// For a kernel, this is the address of the symbol whose name ends the path.
    pub offset: FileOffset,
    pub path: &'a Path,
    pub file: Option<FileId>,
    /// It is zero if perf found the mapping at its start.
    pub time: Option<Time>,
}

/// What the kernel said of a file when it was mapped.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum FileId {
    Build(BuildId),
    Inode { device: u64, number: u64, generation: u64 },
}

pub struct Decoder<'a> {
    /// The event of each description in the pipe.
    events: Vec<usize>,
    samples: SampleDecoder<'a>,
}

impl<'f> Decoder<'f> {
    pub fn new(facts: &'f Facts, events: Vec<usize>) -> Self {
        Self { events, samples: SampleDecoder::new(facts) }
    }

    /// Returns `None` if the record is damaged.
    pub fn decode<'a>(
        &'a mut self,
        description: usize,
        raw: &RawEventRecord<'a>,
    ) -> Option<PerfRecord<'a>> {
        let (mut fields, misc) = (Fields(bytes(raw.data)), u32::from(raw.misc));
        let has = |flag| misc & flag != 0;
        Some(match raw.record_type.0 {
            sys::PERF_RECORD_SAMPLE => {
                PerfRecord::Sample(self.samples.decode(self.events[description], raw)?)
            }
            sys::PERF_RECORD_LOST_SAMPLES if has(DROPPED_BY_FILTER) => PerfRecord::Other,
            sys::PERF_RECORD_LOST_SAMPLES => PerfRecord::LostSamples(fields.u64()?),
            sys::PERF_RECORD_KSYMBOL => {
                let (start, len, kind) = (Addr(fields.u64()?), fields.u32()?, fields.u32()?);
                match kind >> 16 & sys::PERF_RECORD_KSYMBOL_FLAGS_UNREGISTER {
                    0 => PerfRecord::KernelCode(range(start.0, len.into()), fields.text()),
                    _ => PerfRecord::Other,
                }
            }
            sys::PERF_RECORD_MMAP | sys::PERF_RECORD_MMAP2
                if has(sys::PERF_RECORD_MISC_MMAP_DATA) =>
            {
                PerfRecord::Other
            }
            // The crate panics at this.
            sys::PERF_RECORD_MMAP2
                if has(sys::PERF_RECORD_MISC_MMAP_BUILD_ID)
                    && usize::from(*fields.0.get(ID_LEN_AT)?) > BuildId::MAX_LEN =>
            {
                return None;
            }
            _ => {
                let is_earlier = has(sys::PERF_RECORD_MISC_FORK_EXEC);
                of_parsed(raw.parse().ok()?, raw.timestamp().map(Time), is_earlier)
            }
        })
    }
}

fn of_parsed(record: EventRecord, time: Option<Time>, is_earlier: bool) -> PerfRecord {
    let mapping = |mode, pid: i32, range, offset, path, file| {
        let (pid, offset) = (Pid(pid as u32), FileOffset(offset));
        let path = OsStr::from_bytes(bytes(path)).as_ref();
        PerfRecord::Mapping(PerfMapping { mode, pid, range, offset, path, file, time })
    };
    match record {
        EventRecord::Mmap(it) => mapping(
            it.cpu_mode,
            it.pid,
            range(it.address, it.length),
            it.page_offset,
            it.path,
            None,
        ),
        EventRecord::Mmap2(it) => {
            let file = match it.file_id {
                Mmap2FileId::BuildId(id) => {
                    (id.len() >= 2).then(|| FileId::Build(BuildId::new(&id)))
                }
                Mmap2FileId::InodeAndVersion(file) => (file.inode != 0).then(|| FileId::Inode {
                    device: libc::makedev(file.major, file.minor),
                    number: file.inode,
                    generation: file.inode_generation,
                }),
            };
            mapping(
                it.cpu_mode,
                it.pid,
                range(it.address, it.length),
                it.page_offset,
                it.path,
                file,
            )
        }
        EventRecord::Comm(it) => {
            let (task, name) = (task(it.pid, it.tid), bytes(it.name));
            PerfRecord::Name { task, name, is_exec: it.is_execve }
        }
        EventRecord::Fork(it) => {
            let (child, parent) = (task(it.pid, it.tid), task(it.ppid, it.ptid));
            PerfRecord::Fork { child, parent, is_earlier }
        }
        EventRecord::Exit(it) => PerfRecord::Exit(task(it.pid, it.tid)),
        EventRecord::Lost(it) => PerfRecord::LostRecords(it.count),
        EventRecord::Throttle(_) => PerfRecord::Throttle,
        _ => PerfRecord::Other,
    }
}

pub fn task(pid: i32, tid: i32) -> Task {
    Task { pid: Pid(pid as u32), tid: Tid(tid as u32) }
}

fn range(start: u64, len: u64) -> Range<Addr> {
    Addr(start)..Addr(start.saturating_add(len))
}

/// Only a record in a ring buffer has two parts.
pub fn bytes(data: RawData<'_>) -> &[u8] {
    match data {
        RawData::Single(bytes) | RawData::Split(bytes, _) => bytes,
    }
}
