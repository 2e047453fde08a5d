//! One event of a file: what it counts, and what its samples hold.

use std::mem::offset_of;

use linux_perf_data::linux_perf_event_reader::{AttrFlags, SampleFormat};
use perf_event_open_sys::bindings as sys;
use sgxprof_core::sampler::record::Fields;

use crate::perf_data::records::ATTR_LEN;

pub const FLAGS_AT: usize = offset_of!(sys::perf_event_attr, _bitfield_1);
const FIRST_ATTR_LEN: u32 = sys::PERF_ATTR_SIZE_VER0;

/// perf's names for the events of each type, by their numbers.
const HARDWARE: &str = "cycles instructions cache-references cache-misses branches branch-misses \
    bus-cycles stalled-cycles-frontend stalled-cycles-backend ref-cycles";
const SOFTWARE: &str = "cpu-clock task-clock page-faults context-switches cpu-migrations \
    minor-faults major-faults alignment-faults emulation-faults dummy bpf-output cgroup-switches";

#[derive(Clone, Debug)]
pub struct PerfEvent {
    /// Its `perf_event_attr`, cut or padded to one length.
    attr: Vec<u8>,
    /// Each CPU or thread has one, by which a record names its event.
    pub(super) ids: Vec<u64>,
    pub(super) stated_name: Option<String>,
}

impl PerfEvent {
    /// Takes an attribute from the start of `fields`.
    pub(super) fn parse(fields: &mut Fields) -> Option<Self> {
        let len = Fields(fields.0.get(4..)?).u32()?.max(FIRST_ATTR_LEN);
        let attr = fields.bytes(len.into())?.iter().copied().chain(std::iter::repeat(0));
        Some(Self { attr: attr.take(ATTR_LEN).collect(), ids: Vec::new(), stated_name: None })
    }

    pub(super) fn with_ids(self, ids: &[u8]) -> Self {
        Self { ids: ids.as_chunks().0.iter().map(|id| u64::from_le_bytes(*id)).collect(), ..self }
    }

    fn word(&self, at: usize) -> u64 {
        u64::from_le_bytes(self.attr.as_chunks().0[at / 8])
    }

    /// Its type, and its number within that.
    pub(super) fn code(&self) -> (u32, u64) {
        (self.word(0) as u32, self.word(offset_of!(sys::perf_event_attr, config)))
    }

    /// What a sample stands for if it does not say.
    pub(super) fn period(&self) -> u64 {
        self.word(offset_of!(sys::perf_event_attr, __bindgen_anon_1))
    }

    pub(super) fn read_format(&self) -> u32 {
        self.word(offset_of!(sys::perf_event_attr, read_format)) as u32
    }

    pub(super) fn branch_format(&self) -> u32 {
        self.word(offset_of!(sys::perf_event_attr, branch_sample_type)) as u32
    }

    pub(super) fn has(&self, fields: SampleFormat) -> bool {
        self.word(offset_of!(sys::perf_event_attr, sample_type)) & fields.bits() != 0
    }

    pub(super) fn is(&self, flag: AttrFlags) -> bool {
        self.word(FLAGS_AT) & flag.bits() != 0
    }

    pub fn has_times(&self) -> bool {
        self.has(SampleFormat::TIME)
    }

    pub fn has_stacks(&self) -> bool {
        self.has(SampleFormat::CALLCHAIN | SampleFormat::STACK_USER)
    }

    pub fn sees_kernel(&self) -> bool {
        !self.is(AttrFlags::EXCLUDE_KERNEL)
    }

    pub fn sees_user(&self) -> bool {
        !self.is(AttrFlags::EXCLUDE_USER)
    }

    /// Whether it began with a command that perf started.
    pub fn begins_at_exec(&self) -> bool {
        self.is(AttrFlags::ENABLE_ON_EXEC)
    }

    /// Whether perf has asked the kernel at the end how many samples were lost.
    pub fn counts_losses(&self) -> bool {
        self.read_format() & sys::PERF_FORMAT_LOST != 0
    }

    /// The most frames that the kernel puts into a chain.
    pub(super) fn max_depth(&self) -> usize {
        match (self.word(offset_of!(sys::perf_event_attr, aux_watermark)) >> 32) as u16 {
            0 => sys::PERF_MAX_STACK_DEPTH as usize,
            depth => depth.into(),
        }
    }

    pub(super) fn times_every_record(&self) -> bool {
        self.has_times() && self.is(AttrFlags::SAMPLE_ID_ALL)
    }

    fn is_software(&self, number: u32) -> bool {
        self.code() == (sys::PERF_TYPE_SOFTWARE, number.into())
    }

    /// Whether its periods are nanoseconds of CPU time.
    pub fn is_cpu_time(&self) -> bool {
        self.is_software(sys::PERF_COUNT_SW_CPU_CLOCK)
            || self.is_software(sys::PERF_COUNT_SW_TASK_CLOCK)
    }

    /// Whether it is there only for the kernel's reports of processes and mappings.
    pub fn is_dummy(&self) -> bool {
        self.is_software(sys::PERF_COUNT_SW_DUMMY)
    }

    pub fn name(&self) -> String {
        let (kind, number) = self.code();
        let listed = |names: &str| names.split(' ').nth(number as u32 as usize).map(String::from);
        let usual = match kind {
            sys::PERF_TYPE_HARDWARE => listed(HARDWARE),
            sys::PERF_TYPE_SOFTWARE => listed(SOFTWARE),
            sys::PERF_TYPE_TRACEPOINT => Some(format!("tracepoint {number}")),
            sys::PERF_TYPE_RAW => Some(format!("r{number:x}")),
            _ => None,
        };
        let stated = self.stated_name.clone().filter(|name| !name.is_empty());
        stated.or(usual).unwrap_or_else(|| format!("type {kind} config {number:#x}"))
    }

    /// The same layout for a raw event on the usual clock, since the crate refuses an event or a
    /// clock that it does not know.
    pub(super) fn plain_attr(&self) -> Vec<u8> {
        let mut attr = self.attr.clone();
        let words = attr.as_chunks_mut().0;
        words[0] = (u64::from(sys::PERF_TYPE_RAW) | (ATTR_LEN as u64) << 32).to_le_bytes();
        words[FLAGS_AT / 8] = (self.word(FLAGS_AT) & !AttrFlags::USE_CLOCKID.bits()).to_le_bytes();
        attr
    }
}
