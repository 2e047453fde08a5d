//! Reads the files of sgxprof and of Gramine's own profiler. One may be damaged, or still growing.
//!
//! Both have their records in the order of time, so nothing is sorted or held back.

mod header;
mod record;

use std::io::{Read, Seek, SeekFrom};
use std::ops::ControlFlow;

use anyhow::{Context, Result, ensure};
pub use header::{Header, RawRecord, WalkEnd};
use perf_event_open_sys::bindings as sys;
use record::SampleLayout;
pub(super) use record::raw_stack;
pub use record::{MappingRecord, Record, SampleRecord};
use serde::Serialize;
use sgxprof_core::event::Event;
use sgxprof_core::place::CallGraph;
use sgxprof_core::sampler::record::{Fields, USER_REGISTERS};
use sgxprof_core::text::memory_size;
use sgxprof_core::unwind::UnwindMethod;

use super::machine::{Machine, string, strings};
use super::records::{ATTR_LEN, FIRST_CONFIG, Format, RECORD_FINISHED_ROUND, attribute};
use super::writer::{ATTR_ENTRY_LEN, FEATURE_BITS_AT, Feature, TOTALS_MAGIC, event_names};

/// The totals of 10,000 enclaves with 100,000 images take about 30 MB.
const MAX_TOTALS_BYTES: u64 = 128 << 20;
/// The limit for any other part of the file but the records. Linux allows a command line 6 MiB.
const MAX_SECTION_BYTES: u64 = 16 << 20;

/// The header holds the offset of the attributes here, and their length after it.
const ATTRS_AT: u64 = 24;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Producer {
    #[default]
    Sgxprof,
    Gramine,
    /// `perf record`, which sees an enclave's time as the host's.
    Perf,
}

pub struct Reader<F> {
    file: F,
    pub header: Header,
    pub producer: Producer,
    layouts: Vec<SampleLayout>,
}

impl<F: Read + Seek> Reader<F> {
    pub fn new(mut file: F) -> Result<Self> {
        let header = Header::read(&mut file)?;
        let mut reader = Self { file, header, producer: Producer::Sgxprof, layouts: Vec::new() };
        let attrs =
            reader.section(reader.header.field(ATTRS_AT), reader.header.field(ATTRS_AT + 8));
        let attrs = attrs.filter(|_| reader.header.data.start <= reader.header.file_len);
        let attrs = attrs.context("its header is damaged or cut short; copy it again")?;
        let first = reader.section(reader.header.data.start, 4);
        let layouts = if first.is_none_or(|kind| kind == RECORD_FINISHED_ROUND.to_le_bytes()) {
            attrs.chunks(ATTR_ENTRY_LEN as usize).map(layout).collect()
        } else {
            reader.producer = Producer::Gramine;
            let untimed = layout(&attrs).filter(|layout| !layout.has(sys::PERF_SAMPLE_TIME));
            untimed.map(|layout| vec![layout])
        };
        reader.layouts = layouts.unwrap_or_default();
        ensure!(
            (1..=Event::ALL.len()).contains(&reader.layouts.len()),
            "neither sgxprof nor Gramine wrote it, or its header is damaged; try `perf report`"
        );
        Ok(reader)
    }

    fn section(&mut self, at: u64, len: u64) -> Option<Vec<u8>> {
        self.bytes(at, len, MAX_SECTION_BYTES)
    }

    fn bytes(&mut self, at: u64, len: u64, most: u64) -> Option<Vec<u8>> {
        at.checked_add(len).filter(|end| *end <= self.header.file_len && len <= most)?;
        let mut bytes = vec![0; len as usize];
        self.file.seek(SeekFrom::Start(at)).and_then(|_| self.file.read_exact(&mut bytes)).ok()?;
        Some(bytes)
    }

    pub fn events(&self) -> impl Iterator<Item = Event> {
        self.layouts.iter().map(|layout| layout.event)
    }

    pub fn has_stacks(&self) -> bool {
        self.layouts[0].has(sys::PERF_SAMPLE_CALLCHAIN)
    }

    pub fn has_times(&self) -> bool {
        self.layouts[0].has(sys::PERF_SAMPLE_TIME)
    }

    /// Returns the format that sgxprof wrote the file in, as far as its first event tells.
    pub(super) fn format(&self) -> Format {
        let first = self.layouts[0];
        let call_graph = match first.has(sys::PERF_SAMPLE_CALLCHAIN) {
            _ if first.has(sys::PERF_SAMPLE_STACK_USER) => CallGraph::Dwarf(first.stack_bytes),
            true => CallGraph::Unwind(UnwindMethod::Auto),
            false => CallGraph::None,
        };
        let has_tick_notes = first.event == Event::Cpu && first.has(sys::PERF_SAMPLE_RAW);
        let events = self.events().collect();
        Format { call_graph, frequency: first.frequency, events, has_tick_notes }
    }

    /// Whether [`Self::format`] describes every event.
    pub(super) fn has_one_format(&self) -> bool {
        let format = self.format();
        let expected = format.events.iter().map(|event| layout(&attribute(format, event)));
        expected.eq(self.layouts.iter().copied().map(Some))
    }

    fn feature(&mut self, feature: Feature) -> Option<Vec<u8>> {
        let (bits, bit) = (self.header.field(FEATURE_BITS_AT), 1u64 << feature as u32);
        let before = (bits & bit != 0).then(|| u64::from((bits & (bit - 1)).count_ones()))?;
        let entry = self.section(self.header.data.end.checked_add(16 * before)?, 16)?;
        let mut entry = Fields(&entry);
        self.section(entry.u64()?, entry.u64()?)
    }

    /// Whether a file of ours has its feature sections, up to the last.
    pub fn has_event_names(&mut self) -> bool {
        let expected = event_names(self.format());
        self.feature(Feature::EventNames).is_some_and(|section| section == expected.0)
    }

    /// A field that the file does not store stays empty.
    pub fn machine(&mut self) -> Machine {
        let at = self.header.field(ATTRS_AT).saturating_add(self.header.field(ATTRS_AT + 8));
        let preface = self.section(at, self.header.data.start.saturating_sub(at));
        preface.and_then(|bytes| Machine::of_preface(&bytes)).unwrap_or_else(|| {
            let features =
                [Feature::Hostname, Feature::OsRelease, Feature::CpuCount, Feature::CommandLine];
            let sections = features.map(|feature| self.feature(feature).unwrap_or_default());
            let [mut host, mut release, mut cpus, mut words] =
                sections.each_ref().map(|section| Fields(section));
            Machine {
                hostname: string(&mut host).unwrap_or_default(),
                kernel_release: string(&mut release).unwrap_or_default(),
                cpus_available: cpus.u32().unwrap_or(0),
                cpus_online: cpus.u32().unwrap_or(0),
                command_line: strings(&mut words).unwrap_or_default(),
            }
        })
    }

    /// Returns the JSON at the file's end, if it has any.
    pub fn totals(&mut self) -> Option<Result<Vec<u8>>> {
        let end = self.header.file_len.checked_sub(16).filter(|_| self.header.is_finished())?;
        let last = self.section(end, 16).filter(|bytes| bytes.ends_with(TOTALS_MAGIC))?;
        let len = Fields(&last).u64()?;
        let json = end.checked_sub(len).and_then(|at| self.bytes(at, len, MAX_TOTALS_BYTES));
        let limit = memory_size(MAX_TOTALS_BYTES);
        Some(json.with_context(|| format!("their length is wrong, or above the limit of {limit}")))
    }

    /// Visits each record both raw and parsed, up to the first that `visit` refuses.
    pub(super) fn walk_raw(
        &mut self,
        mut visit: impl FnMut(RawRecord, Record) -> Result<bool>,
    ) -> Result<WalkEnd> {
        self.header.walk(&mut self.file, |raw| {
            Record::parse(raw, &self.layouts).map_or(Ok(false), |record| visit(raw, record))
        })
    }

    /// Visits the records up to the first that is damaged.
    pub fn walk(&mut self, mut visit: impl FnMut(Record) -> Result<()>) -> Result<WalkEnd> {
        self.walk_raw(|_, record| visit(record).map(|()| true))
    }

    /// It breaks with the position of the first record that `stops`, which is not visited.
    pub fn walk_until(
        &mut self,
        stops: impl Fn(&Record) -> bool,
        mut visit: impl FnMut(Record) -> Result<()>,
    ) -> Result<ControlFlow<u64, WalkEnd>> {
        let mut has_stopped = false;
        let end = self.walk_raw(|_, record| {
            has_stopped = stops(&record);
            if has_stopped { Ok(false) } else { visit(record).map(|()| true) }
        })?;
        Ok(match end {
            WalkEnd::Damaged(at) if has_stopped => ControlFlow::Break(at),
            end => ControlFlow::Continue(end),
        })
    }

    /// `at` must be the position of a record.
    pub fn walk_from(
        &mut self,
        at: u64,
        visit: impl FnMut(Record) -> Result<()>,
    ) -> Result<WalkEnd> {
        let start = std::mem::replace(&mut self.header.data.start, at);
        let end = self.walk(visit);
        self.header.data.start = start;
        end
    }
}

/// Returns `None` for an event that neither producer writes.
fn layout(attr: &[u8]) -> Option<SampleLayout> {
    const ALWAYS: u32 = sys::PERF_SAMPLE_IP | sys::PERF_SAMPLE_TID | sys::PERF_SAMPLE_PERIOD;
    const RAW_STACK: u32 = sys::PERF_SAMPLE_REGS_USER | sys::PERF_SAMPLE_STACK_USER;
    const OPTIONAL: u32 = sys::PERF_SAMPLE_IDENTIFIER
        | sys::PERF_SAMPLE_TIME
        | sys::PERF_SAMPLE_CPU
        | sys::PERF_SAMPLE_CALLCHAIN
        | sys::PERF_SAMPLE_RAW;
    const REGISTERS_AT: usize = std::mem::offset_of!(sys::perf_event_attr, sample_regs_user);

    let mut fields = Fields(&attr[..attr.len().min(ATTR_LEN)]);
    let (kind, _len, config) = (fields.u32()?, fields.u32()?, fields.u64()?);
    let (frequency, sample_type) = (fields.u64()? as u32, fields.u64()?);
    let mut fields = Fields(attr.get(REGISTERS_AT..)?);
    let (registers, stack_bytes) = (fields.u64()?, fields.u32().unwrap_or(0) as u16);
    let event = match kind {
        sys::PERF_TYPE_SOFTWARE if config == u64::from(sys::PERF_COUNT_SW_CPU_CLOCK) => Event::Cpu,
        sys::PERF_TYPE_RAW => Event::of(config.checked_sub(FIRST_CONFIG)?)?,
        _ => return None,
    };
    let required = u32::try_from(sample_type).ok()? & !OPTIONAL;
    let has_stack = required == ALWAYS | RAW_STACK && registers & USER_REGISTERS == USER_REGISTERS;
    let layout = SampleLayout { event, frequency, sample_type, registers, stack_bytes };
    (required == ALWAYS || has_stack).then_some(layout)
}
