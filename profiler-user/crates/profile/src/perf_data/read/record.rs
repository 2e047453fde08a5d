//! Decodes the records that sgxprof and Gramine write. Gramine's are not padded to eight bytes.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use perf_event_open_sys::bindings as sys;
use sgxprof_core::addr::{Addr, FileOffset};
use sgxprof_core::event::Event;
use sgxprof_core::ids::{Pid, Task, Time};
use sgxprof_core::image::BuildId;
use sgxprof_core::sampler::record::{Fields, USER_REGISTERS, user_register_order};
use sgxprof_core::unwind::{FrameState, Pc, Slot};

use super::header::RawRecord;
use crate::perf_data::records::{Stamp, event_id};

/// What the samples of one event hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SampleLayout {
    pub event: Event,
    pub frequency: u32,
    pub sample_type: u64,
    pub registers: u64,
    pub stack_bytes: u16,
}

impl SampleLayout {
    pub fn has(self, field: sys::perf_event_sample_format) -> bool {
        self.sample_type & u64::from(field) != 0
    }
}

pub enum Record<'a> {
    Name(Task, &'a [u8]),
    Mapping(MappingRecord<'a>),
    Sample(SampleRecord<'a>),
    Other,
}

pub struct MappingRecord<'a> {
    pub pid: Pid,
    pub range: Range<Addr>,
    pub offset: FileOffset,
    pub path: &'a Path,
    pub build_id: Option<BuildId>,
    pub is_code: bool,
    pub in_enclave: bool,
}

pub struct SampleRecord<'a> {
    pub event: Event,
    pub task: Task,
    pub time: Option<Time>,
    pub period: u64,
    pub ip: Addr,
    chain: &'a [[u8; 8]],
    /// A JSON object, or nothing.
    pub notes: &'a [u8],
    pub raw_stack: Option<(FrameState, &'a [u8])>,
}

impl SampleRecord<'_> {
    /// The kernel has the upper half of the address space.
    pub fn is_in_kernel(&self) -> bool {
        (self.ip.0 as i64) < 0
    }

    /// Returns the addresses from the leaf to the root, without the words that switch between kernel and user.
    pub fn chain(&self) -> impl DoubleEndedIterator<Item = Addr> {
        let words = self.chain.iter().map(|word| u64::from_le_bytes(*word));
        words.filter(|word| *word < sys::PERF_CONTEXT_MAX).map(Addr)
    }
}

impl<'a> Record<'a> {
    /// Returns `None` if the record is damaged.
    pub fn parse(raw: RawRecord<'a>, layouts: &[SampleLayout]) -> Option<Self> {
        let mut fields = Fields(raw.fields);
        Some(match raw.kind {
            sys::PERF_RECORD_COMM => Self::Name(fields.task()?, fields.text()),
            sys::PERF_RECORD_MMAP | sys::PERF_RECORD_MMAP2 => {
                Self::Mapping(MappingRecord::parse(raw)?)
            }
            sys::PERF_RECORD_SAMPLE => Self::Sample(sample(raw, layouts)?),
            _ => Self::Other,
        })
    }
}

impl<'a> MappingRecord<'a> {
    /// Whether it is of the kernel or of one of its modules.
    pub fn is_kernels(&self) -> bool {
        self.pid == Stamp::KERNEL.task.pid
    }

    pub fn parse(raw: RawRecord<'a>) -> Option<Self> {
        let mut fields = Fields(raw.fields);
        let (pid, start, len, offset) =
            (fields.task()?.pid, fields.u64()?, fields.u64()?, fields.u64()?);
        let (mut build_id, mut in_enclave) = (None, false);
        if raw.kind == sys::PERF_RECORD_MMAP2 {
            let (id_len, id) = (fields.u32()? & 0xff, fields.bytes(BuildId::MAX_LEN as u64)?);
            if raw.misc & sys::PERF_RECORD_MISC_MMAP_BUILD_ID != 0 {
                build_id =
                    Some(BuildId::new(id.get(..id_len as usize).filter(|id| id.len() >= 2)?));
            }
            let (_protection, flags) = (fields.u32()?, fields.u32()?);
            in_enclave = flags & libc::MAP_SHARED as u32 != 0;
        }
        Some(Self {
            pid,
            range: Addr(start)..Addr(start.checked_add(len)?),
            offset: FileOffset(offset),
            path: OsStr::from_bytes(fields.text()).as_ref(),
            build_id,
            is_code: raw.misc & sys::PERF_RECORD_MISC_MMAP_DATA == 0,
            in_enclave,
        })
    }
}

fn sample<'a>(raw: RawRecord<'a>, layouts: &[SampleLayout]) -> Option<SampleRecord<'a>> {
    let mut fields = Fields(raw.fields);
    let mut layout = *layouts.first()?;
    if layout.has(sys::PERF_SAMPLE_IDENTIFIER) {
        let id = fields.u64()?;
        layout = *layouts.iter().find(|candidate| event_id(candidate.event) == id)?;
    }
    let (ip, task) = (Addr(fields.u64()?), fields.task()?);
    let mut optional = |field| if layout.has(field) { fields.u64().map(Some) } else { Some(None) };
    let (time, _cpu) =
        (optional(sys::PERF_SAMPLE_TIME)?.map(Time), optional(sys::PERF_SAMPLE_CPU)?);
    let period = optional(sys::PERF_SAMPLE_PERIOD)??;
    let depth = optional(sys::PERF_SAMPLE_CALLCHAIN)?.unwrap_or(0);
    let chain = fields.bytes(depth.checked_mul(8)?)?.as_chunks().0;
    let notes_len = if layout.has(sys::PERF_SAMPLE_RAW) { fields.u32()? } else { 0 };
    let notes = Fields(fields.bytes(notes_len.into())?).text();
    let has_registers = layout.has(sys::PERF_SAMPLE_STACK_USER)
        && fields.u64()? != u64::from(sys::PERF_SAMPLE_REGS_ABI_NONE);
    let raw_stack = if has_registers { Some(raw_stack(fields, layout.registers)?) } else { None };
    Some(SampleRecord { event: layout.event, task, time, period, ip, chain, notes, raw_stack })
}

/// Takes the values of the `registers`, and the copy of the stack that follows them.
pub fn raw_stack(mut fields: Fields<'_>, registers: u64) -> Option<(FrameState, &[u8])> {
    let mut frame = FrameState::new(Pc::Interrupted(Addr(0)));
    let mut order = user_register_order();
    for bit in (0..u64::BITS).map(|bit| 1 << bit) {
        let meaning = (USER_REGISTERS & bit != 0).then(|| order.next()).flatten();
        if registers & bit == 0 {
            continue;
        }
        let value = fields.u64()?;
        match meaning {
            Some(Some(register)) => frame.set(register, Slot::Value(value)),
            Some(None) => frame.pc = Pc::Interrupted(Addr(value)),
            None => {}
        }
    }
    let len = fields.u64()?;
    let bytes = fields.bytes(len)?;
    let filled = if len == 0 { 0 } else { fields.u64()?.min(len) };
    Some((frame, &bytes[..filled as usize]))
}
