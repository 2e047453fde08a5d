//! What must be known of a recording before its samples are named.

use std::cell::RefCell;
use std::ffi::OsString;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{Read, Seek};
use std::ops::ControlFlow::Continue;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use sgxprof_core::addr::Addr;
use sgxprof_core::ids::{Task, Time};
use sgxprof_core::place::Place;
use sgxprof_core::process_history::ProcessHistory;

use crate::model::Origin;
use crate::model::inputs::Input;
use crate::model::perf::MappedFiles;
use crate::model::recording::{Recording, Records};
use crate::perf_data::stock::{PerfRecord, StockFile};
use crate::perf_data::{Machine, Producer, Reader, Record};
use crate::schema::{Enclave, Totals};

/// So many samples tell a recording from any other, since they have times in nanoseconds.
const KNOWN_SAMPLES: usize = 32;

pub struct Outline {
    pub path: PathBuf,
    pub name: PathBuf,
    pub origin: Origin,
    pub has_times: bool,
    pub start: Time,
    /// It is zero if the file does not tell.
    pub length: Duration,
    pub modified: SystemTime,
    /// A pack of the same recording, for the images that are not on this machine.
    pub pack: Option<PathBuf>,
    pub mapped: MappedFiles,
    pub(super) is_pack: bool,
    /// Of its totals, what the phases of a start need before the first sample.
    pub(super) processes: Option<(Vec<Enclave>, Vec<ProcessHistory>)>,
    pub(super) bytes: u64,
    /// Hashes of its first samples, or else one of its times.
    pub(super) beginning: Vec<u64>,
}

#[derive(Default)]
struct SampleScan {
    beginning: Vec<u64>,
    span: Option<(Time, Time)>,
}

impl SampleScan {
    fn add(&mut self, task: Task, time: Option<Time>, ip: Addr, period: u64) {
        if self.beginning.len() < KNOWN_SAMPLES {
            self.beginning.push(hash((task.pid, task.tid, time.map(|time| time.0), ip.0, period)));
        }
        // Only the samples of one process are in order, so the first need not be the earliest.
        let wider = |time| self.span.map_or((time, time), |(a, b)| (a.min(time), b.max(time)));
        self.span = time.map(wider).or(self.span);
    }
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

impl Outline {
    pub fn of(input: &Input, recording: &mut Recording) -> Result<Self> {
        let mut outline = Self {
            path: input.path.clone(),
            name: input.name.clone(),
            origin: Origin::default(),
            has_times: false,
            start: Time::default(),
            length: Duration::ZERO,
            modified: recording.modified,
            pack: None,
            mapped: MappedFiles::default(),
            is_pack: recording.symbols.is_some(),
            processes: None,
            bytes: recording.bytes,
            beginning: Vec::new(),
        };
        let SampleScan { mut beginning, span } = match &mut recording.records {
            Records::Own(reader) => outline.scan_own(reader)?,
            Records::Perf(file) => outline.scan_perf(file)?,
        };
        let (start, end) = span.unwrap_or_default();
        if beginning.is_empty() {
            beginning.push(hash((start.0, end.0, outline.bytes)));
        }
        Ok(Self { start, length: end.since(start), beginning, ..outline })
    }

    /// With totals, it reads no further than the first samples.
    fn scan_own(&mut self, reader: &mut Reader<impl Read + Seek>) -> Result<SampleScan> {
        let totals = reader.totals().and_then(|json| Totals::parse(&json.ok()?).ok());
        self.has_times = reader.has_times();
        self.origin = origin(reader.producer, reader.has_stacks(), &reader.machine());
        let (scan, needs_all) =
            (RefCell::new(SampleScan::default()), self.has_times && totals.is_none());
        let is_enough = |_: &Record| !needs_all && scan.borrow().beginning.len() == KNOWN_SAMPLES;
        let _ = reader.walk_until(is_enough, |record| {
            if let Record::Sample(sample) = record {
                scan.borrow_mut().add(sample.task, sample.time, sample.ip, sample.period);
            }
            Ok(())
        })?;
        let mut scan = scan.into_inner();
        if let Some(Totals {
            started_nanos: start,
            duration_nanos: length,
            enclaves,
            processes,
            ..
        }) = totals
        {
            let bare = |enclave| Enclave { images: Vec::new(), container: None, ..enclave };
            self.processes = Some((enclaves.into_iter().map(bare).collect(), processes));
            scan.span = Some((Time(start), Time(start.saturating_add(length))));
        }
        Ok(scan)
    }

    fn scan_perf(&mut self, file: &mut StockFile<impl Read + Seek>) -> Result<SampleScan> {
        let mut events = file.facts.events.iter().filter(|event| !event.is_dummy());
        self.has_times = events.clone().all(|event| event.has_times());
        self.origin = origin(Producer::Perf, events.any(|it| it.has_stacks()), &file.facts.machine);
        let all = || file.facts.events.iter().filter(|event| !event.is_dummy());
        self.origin.excluded.extend(all().any(|it| !it.sees_user()).then_some(Place::Host));
        self.origin.excluded.extend(all().any(|it| !it.sees_kernel()).then_some(Place::Kernel));
        let mut scan = SampleScan::default();
        file.walk(|_, record| {
            match record {
                PerfRecord::Sample(sample) => {
                    let period = sample.periods.first().map_or(0, |(_, period)| *period);
                    scan.add(sample.task, sample.time, sample.frames[0].1, period);
                }
                PerfRecord::Mapping(mapping) => self.mapped.add(&mapping)?,
                _ => {}
            }
            Ok(Continue(()))
        })?;
        self.mapped.shrink();
        Ok(scan)
    }

    /// Whether `next` begins where this ends, as the files of a series do.
    pub fn is_continued_by(&self, next: &Self) -> bool {
        [self, next].iter().all(|file| file.processes.is_some())
            && (&self.origin.hostname, self.end()) == (&next.origin.hostname, next.start)
    }

    pub fn end(&self) -> Time {
        self.start.plus(self.length)
    }
}

fn origin(producer: Producer, has_stacks: bool, machine: &Machine) -> Origin {
    let text = |word: &OsString| word.to_string_lossy().into_owned();
    Origin {
        producer,
        has_stacks,
        hostname: Some(text(&machine.hostname)).filter(|name| !name.is_empty()),
        kernel: Some(text(&machine.kernel_release)).filter(|name| !name.is_empty()),
        command_line: machine.command_line.iter().map(text).collect(),
        ..Origin::default()
    }
}
